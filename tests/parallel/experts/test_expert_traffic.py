"""What an owner's ranks send each other of their experts' weights and gradients, and that it changes no bit."""

from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ductile
from tests.support.moe import mixture, shard
from tests.support.sharded import run_rounds, whole
from tests.support.toy import assert_same_bits, microbatches

WIDTH = 8


class Layers(ductile.Experts):
    def __init__(self, count, inner):
        super().__init__()
        self.up, self.down = (nn.Parameter(torch.randn(count, inner, WIDTH)) for _ in range(2))

    def expert(self, weights, rows):
        return rows @ weights["up"].T @ weights["down"]


class Mixture(nn.Module):
    """Its only parameters are experts', and each gets one token."""

    def __init__(self, count, inner):
        super().__init__()
        self.count, self.blocks = count, nn.ModuleList([Layers(count, inner)])

    def forward(self):
        chosen = torch.arange(self.count)[:, None]
        return self.blocks[0](torch.ones(self.count, WIDTH), chosen, torch.ones(self.count, 1)).sum()


def bytes_sent(group, count, inner, degree):
    """To other ranks, in one round's forward and in its backward, by the calls that reach gloo."""
    sent, phase = Counter(), "forward"
    all_to_all, isend = dist.all_to_all_single, dist.isend

    def counting_all_to_all(out, data, received, sizes, process_group, **options):
        sizes = sizes or [1] * len(data)
        sent[phase] += data.nbytes // max(len(data), 1) * (sum(sizes) - sizes[dist.get_rank(process_group)])
        return all_to_all(out, data, received, sizes, process_group, **options)

    def counting_isend(data, **options):
        sent[phase] += data.nbytes
        return isend(data, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ductile.parallel.buckets.transports.shared_memory", lambda group: None)
        model = ductile.shard(Mixture(count, inner), group, compute_dtype=torch.bfloat16, expert_degree=degree)
        patch.setattr(dist, "all_to_all_single", counting_all_to_all)
        patch.setattr(dist, "isend", counting_isend)
        loss = model()
        phase = "backward"
        ductile.Window(model).backward(loss, count=1)
    return sent


def bytes_for_each_element(group, count, degree):
    """Of one expert. Tokens and messages do not grow with the experts' inner width, so a difference leaves them out."""
    narrow, wide = (bytes_sent(group, count, inner, degree) for inner in (8, 16))
    return [(wide[phase] - narrow[phase]) / (2 * 8 * WIDTH) for phase in ("forward", "backward")]


@pytest.mark.parametrize(
    ("count", "degree", "weights", "gradients"),
    [
        (8, 1, 3 * 8 * 2, 3 * 8 * 2),  # each expert to three ranks, and its gradient from three, in bf16
        (6, 1, 3 * 6 * 2, 3 * 6 * 2),
        (8, 2, 0, 0),
        (6, 2, 2 * 0.5 * 2, 2 * 0.5 * 8),  # in each owner half an expert, and its fp32 sums there and back
        (7, 2, 0.5 * 2, 0.5 * 8),  # only the owner of three
        (1, 2, 0.5 * 2, 0.5 * 8),  # an owner of fewer experts than ranks, and one of none
        (8, 4, 0, 0),
        (6, 4, 0, 0),
    ],
)
def test_only_the_parts_of_boundary_experts_travel(ranks, count, degree, weights, gradients):
    sent = ranks.run(4, bytes_for_each_element, count, degree)
    assert [sum(phase) for phase in zip(*sent, strict=True)] == [weights, gradients]


def sums_of_two_windows(group, owners, dtype, options):
    module = mixture()
    module.blocks[0].experts.bias.requires_grad_(False)
    module.blocks[2].experts.packed.data = module.blocks[2].experts.packed.int()
    model = shard(module, group, owners, compute_dtype=torch.bfloat16, **options)
    window = ductile.Window(model, dtype=dtype)
    for seed in range(2):
        run_rounds(model, window, microbatches([9, 30, 4, 15, 7, 2], seed))
        sums = window.finish_sums().pieces
        for name, piece in sums.items():
            assert not piece[len(model.placements[name].piece.span) :].any()
            model.pieces[name].sub_(piece / 64)
    return whole(model, sums)


@pytest.mark.parametrize(
    ("world", "owners", "dtype", "options"),
    [
        (4, [0, 1, 5], torch.float64, {"keep_gathered": True}),
        pytest.param(6, [0, 4, 5], torch.float32, {"recompute": True, "prefetch": False}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_borrowed_sums_keep_the_bits_of_one_rank(ranks, world, owners, dtype, options):
    (expected,) = ranks.run(1, sums_of_two_windows, None, dtype, {})
    assert_same_bits(ranks.run(world, sums_of_two_windows, owners, dtype, options)[0], expected)
