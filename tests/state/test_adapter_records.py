"""Adapter records, and moving packed words, for a library user's own experts."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import ductile
from ductile import AdapterRecord, Lora, Ownership, StateError
from tests.state.support import Gated
from tests.support import moe, packed
from tests.support.sharded import run_rounds, whole
from tests.support.toy import Toy, assert_same_bits, microbatches

LORA = Lora(3, dropout=0.1, targets=["experts", "blocks.1.up"])


def build(group, owners, lora=LORA, seed=0, change=None, **options):
    """In each layer's experts the gate is AWQ and the down NF4. The up is floating in one, and NF4 in the other."""
    module = Toy(seed=seed)
    quantize = {"all": "nf4", "blocks.0.experts.up": None}
    for index in (0, 2):
        block = module.blocks[index] = moe.MoeBlock(nn.Module)
        block.experts = Gated()
        tensors = [packed.awq(gate.detach(), 19)[0] for gate in block.experts.gate]
        quantize[f"{index}.experts.gate"] = ductile.AWQ(*(torch.stack([t[k] for t in tensors]) for k in tensors[0]))
    module.register_buffer("table", torch.arange(3))
    ductile.adapt(module, lora, quantize)
    if change:
        change(module)
    return moe.shard(module, group, owners, **options)


def train(group, owners, batches, records=None):
    model = build(group, owners)
    window, optimizer = ductile.Window(model), ductile.Optimizer(model, ductile.AdamW(lr=0.05))
    frozen = {name: t for name, t in whole(model).items() if not model.placements[name].trainable}
    if records:
        for target, held in zip((model, optimizer, window), records[:3], strict=True):
            target.load(ductile.change_owners(held, model.ownership, rank=group.rank, world=group.world))
    for part in batches:
        run_rounds(model, window, part)
        if window.totals.microbatches == 4:
            optimizer.step(window.finish())
    state = whole(model)
    assert_same_bits({name: state[name] for name in frozen}, frozen)
    return model.adapter_record(), optimizer.record(), window.record(), model.record(), state


def test_records_move_to_other_owners_inside_a_window_and_packed_bytes_never_change(ranks):
    batches = microbatches([5, 9, 2, 7, 4, 6, 8, 3])
    *_, expected = ranks.run(1, train, None, [batches[:4], batches[4:]])[0]
    held = list(zip(*ranks.run(4, train, [0, 3, 5], [batches[:4], batches[4:7]]), strict=True))
    moved = ranks.run(3, train, [0, 1, 1, 5], [batches[7:]], held)
    assert_same_bits(moved[0][-1], expected)
    assert len({record.base.identity for record in (*held[0], *(result[0] for result in moved))}) == 1
    for rank, result in enumerate(moved):
        storage = ductile.change_owners(held[3], result[3].header.ownership, rank=rank, world=3)
        words = [name for name, piece in storage.pieces.items() if not piece.is_floating_point()]
        assert len(words) > 10
        assert_same_bits(*({name: record.pieces[name] for name in words} for record in (storage, result[3])))

    # Fewer ranks keep the ownership, and all the adapters.
    fewer = ductile.move_storage(held[0], rank=1, world=2)
    assert fewer.pieces.keys() == held[0][0].pieces.keys()
    whole_record = ductile.change_owners(held[0], Ownership(1, {0: (0, 5), 2: (0, 5)}), rank=0, world=1)
    name = "blocks.2.experts.down_lora_B"
    assert torch.equal(fewer.pieces[name], whole_record.pieces[name].view(5, -1)[3:].flatten())
    with pytest.raises(StateError, match="needs the records of all 4 ranks"):
        ductile.move_storage(held[0][1:3], rank=0, world=1)
    other = replace(held[0][3], base=replace(held[0][3].base, identity="0"))
    with pytest.raises(StateError, match="another base"):
        ductile.move_storage([*held[0][:3], other], rank=0, world=2)


def test_the_inventory_tells_packed_words_from_parameters(alone):
    found = build(alone, {0: "local", 2: [0, 5]}).inventory()
    assert all(name.startswith("blocks.2.experts.") and "lora" in name for name in found.owned_parameters)
    assert {name.rpartition(".")[2] for name in set(found.owned_state) - set(found.owned_parameters)} == {
        *(f"gate_{part}" for part in ("qweight", "qzeros", "scales")),
        *(f"{name}_{part}" for name in ("up", "down") for part in ("codes", "scales", "offset")),
    }
    assert "blocks.0.experts.down_codes" in set(found.other_state) - set(found.other_parameters)


def test_a_record_holds_only_adapters_and_survives_a_file(alone, tmp_path):
    model = build(alone, None)
    model.pieces["blocks.1.up.lora_B"].fill_(2)
    ductile.background(AdapterRecord.save, model.adapter_record(), tmp_path / "record").result()
    record, fresh = AdapterRecord.load(tmp_path / "record"), build(alone, None)
    assert len(record.pieces) == 14 and len(record.header.placements) == len(model.placements)
    fresh.load(record)
    assert_same_bits(whole(fresh), whole(model))


def test_adapters_compute_in_their_own_dtype(alone):
    model = build(alone, None, replace(LORA, dtype=torch.float32), compute_dtype=torch.bfloat16)
    experts = model.module.blocks[0].experts
    assert (experts.up.dtype, experts.up_lora_A.dtype) == (torch.bfloat16, torch.float32)
    run_rounds(model, window := ductile.Window(model), microbatches([5]))
    gradient = window.finish_sums().pieces["blocks.0.experts.up_lora_B"]
    assert not torch.equal(gradient, gradient.bfloat16().float())


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"lora": None}, "there are no adapters"),
        (
            {"change": lambda module: module.blocks[1].gain.requires_grad_()},
            "blocks.1.gain is trained and is no adapter",
        ),
        ({"seed": 1}, "another base"),
        ({"change": lambda module: module.blocks[2].experts.down_codes.data[4, 0, 0].add_(1)}, "another base"),
        ({"change": lambda module: module.table.add_(1)}, "another base"),
        ({"lora": replace(LORA, targets=["experts"])}, "only what was saved has blocks.1.up.lora_A"),
        ({"lora": replace(LORA, alpha=1)}, "the adapter's scale differs"),
        ({"lora": replace(LORA, rank=6, alpha=32)}, "the logical shape differs"),
        ({"architecture": "other"}, "the architecture differs"),
    ],
)
def test_a_record_that_does_not_fit_is_refused_and_changes_nothing(alone, other, message):
    source, model = build(alone, None), build(alone, None, **other)
    source.pieces["blocks.0.experts.up_lora_B"].fill_(2)
    before = whole(model)
    with pytest.raises(StateError, match=message):
        model.load(source.adapter_record())
    assert_same_bits(whole(model), before)


def test_packed_updates_and_a_changed_buffer_are_refused(alone, tmp_path):
    model, name = build(alone, None), "blocks.0.experts.down_codes"
    record = model.adapter_record()
    with pytest.raises(StateError, match=f"{name} is no adapter"):
        model.load(replace(record, pieces={**record.pieces, name: model.pieces[name]}))
    model.module.table.add_(1)
    with pytest.raises(StateError, match="the buffer table has changed"):
        ductile.save(tmp_path / "saved", model, adapters_only=True)
