"""A short run with every kind of state: Muon, AMSGrad, masters, a buffer, a frozen and an unused parameter."""

import torch

import ductile
from tests.support.sharded import run_rounds, whole_state
from tests.support.toy import Toy, microbatches

FIRST = microbatches([4, 6], uses=[[0], [0]])
SECOND = microbatches([3, 5, 2, 7, 4], seed=1, uses=[[0, 1], [1], [0], [0, 1, 2], [2]])


def build(group, seed=0):
    module = Toy(dropout=0.1, seed=seed)
    module.blocks[1].to(torch.bfloat16)
    module.blocks[0].norm.requires_grad_(False)
    module.register_buffer("counts", torch.arange(7) + seed)
    model = ductile.shard(module, group, compute_dtype=torch.float32)
    roles = {name: ductile.Role("muon") for name in model.placements if name.endswith("up.weight")}
    adamw = ductile.AdamW(0.01, weight_decay=0.1, amsgrad=True)
    return model, ductile.Optimizer(model, adamw, muon=ductile.Muon(0.01), roles=roles, clip=1.0), ductile.Window(model)


def train_to_the_middle(group):
    model, optimizer, window = build(group)
    run_rounds(model, window, FIRST)
    optimizer.step(window.finish())
    window.scale = 4.0
    run_rounds(model, window, SECOND[:3])
    return model, optimizer, window


def train_to_the_end(model, optimizer, window):
    run_rounds(model, window, SECOND[3:])
    optimizer.step(window.finish())
    return whole_state(model, optimizer) | {"counts": model.module.counts}


def train_and_save(group, path):
    state = train_to_the_middle(group)
    ductile.save(path, *state, extra={"row": 5}, attachments={"notes/a.txt": b"hello"})
    return train_to_the_end(*state)


def load_and_train(group, path):
    state = build(group, seed=9)
    assert ductile.load(path, *state) == {"row": 5}
    return train_to_the_end(*state)


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x40
    path.write_bytes(data)
