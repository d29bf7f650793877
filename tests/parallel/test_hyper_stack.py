"""An mHC model of a user's own modules: layer 0 is dense, 1 has experts and a shared feed-forward, 2 has experts."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ductile
from tests.state.support import Gated
from tests.support import moe
from tests.support.sharded import run_rounds, whole, whole_state
from tests.support.toy import VOCABULARY, WIDTH, assert_close, assert_same_bits, gradient_sums, microbatches

BATCHES = microbatches([5, 9, 2, 7, 4, 6, 8, 3, 11, 1])


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inputs = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x, dropout):
        return F.scaled_dot_product_attention(*self.inputs(x)[None].chunk(3, -1), dropout_p=dropout, is_causal=True)[0]


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 5), Gated()

    def forward(self, x):
        weights, chosen = (self.router(x) * 3).softmax(dim=1).topk(2)
        return self.experts(x, chosen, weights)


class Model(ductile.HyperModel):
    def __init__(self, collapse="learned", dropout=0.1):
        torch.manual_seed(0)
        dense = [nn.Sequential(nn.Linear(WIDTH, 22), nn.SiLU(), nn.Linear(22, WIDTH)) for _ in range(2)]
        parts = [(dense[0], None), (Routed(), dense[1]), (Routed(), None)]
        layers = [ductile.HyperLayer(WIDTH, Mixer(), *part, streams=3) for part in parts]
        super().__init__(VOCABULARY, ductile.HyperStack(layers, collapse), tied=True)
        self.dropout = dropout

    def forward(self, tokens, use=None):
        return F.cross_entropy(super().forward(tokens[:-1], self.dropout).float(), tokens[1:], reduction="sum")


def sums(group, collapse):
    model = moe.shard(Model(collapse, 0.0), group, {1: "local", 2: [0, 1, 1, 5]})
    run_rounds(model, window := ductile.Window(model), BATCHES)
    return whole(model, window.finish_sums().pieces), model.inventory()


@pytest.mark.parametrize("collapse", ["mean", "learned"])
def test_gradients_equal_those_of_the_unsharded_model_and_ownership_is_reported(ranks, collapse):
    gradients, inventory = ranks.run(3, sums, collapse)[0]
    assert_close(gradients, gradient_sums(Model(collapse, 0.0), BATCHES)[0], 1e-5)
    assert (inventory.layers, inventory.ownership.layers) == (3, {1: None, 2: (0, 1, 1, 5)})
    assert inventory.owned_state == tuple(f"stack.layers.2.feed_forward.experts.{n}" for n in ("down", "gate", "up"))


def train(group, owners, dtype, lora, parts, records=None, **options):
    module = Model()
    if lora:
        ductile.adapt(module, ductile.Lora(3, dropout=0.1), {"experts": "nf4"})
    roles = ductile.muon_roles(module)
    model = moe.shard(module, group, owners, compute_dtype=dtype, **options)
    assert module.stack.layers[0].attention_connection.fn.dtype == torch.float32
    window, optimizer = ductile.Window(model), ductile.Optimizer(model, muon=ductile.Muon(0.02), roles=roles, clip=1.0)
    for target, held in zip((model, optimizer, window), records or (), strict=False):
        target.load(ductile.change_owners(held, model.ownership, rank=group.rank, world=group.world))
    for part in parts:
        run_rounds(model, window, part)
        if window.totals.microbatches == 5:
            optimizer.step(window.finish())
    weights = model.adapter_record() if lora else model.record()
    return weights, optimizer.record(), window.record(), whole_state(model, optimizer)


@pytest.mark.parametrize(
    ("dtype", "lora"),
    [
        (torch.float32, True),
        pytest.param(torch.bfloat16, False, marks=pytest.mark.slow),
        pytest.param(torch.float32, False, marks=pytest.mark.slow),
        pytest.param(torch.bfloat16, True, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_any_ranks_and_owners_and_a_mid_window_move_give_the_same_bits(ranks, dtype, lora):
    expected = ranks.run(1, train, None, dtype, lora, [BATCHES[:5], BATCHES[5:]])[0][-1]
    assert any("attention.inputs.lora_B" in name for name in expected) == lora
    first = ranks.run(4, train, {1: "local", 2: [0, 3, 5]}, dtype, lora, [BATCHES[:5], BATCHES[5:8]], recompute=True)
    records = list(zip(*first, strict=True))[:3]
    assert_same_bits(ranks.run(3, train, [0, 1, 1, 5], dtype, lora, [BATCHES[8:]], records)[0][-1], expected)


@pytest.mark.parametrize(
    ("dtype", "lora"), [(torch.bfloat16, True), pytest.param(torch.float32, False, marks=pytest.mark.slow)]
)
def test_selective_recompute_gives_the_same_bits(ranks, dtype, lora):
    expected = ranks.run(1, train, None, dtype, lora, [BATCHES[:5]])[0][-1]
    assert_same_bits(ranks.run(2, train, [0, 3, 5], dtype, lora, [BATCHES[:5]], recompute="selective")[0][-1], expected)
