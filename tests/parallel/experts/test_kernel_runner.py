"""The experts' kernel, against transformers and against the graphs of autograd that it stands in for."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch

import ductile
from ductile.kernels.cpu.native import matmul
from ductile.parallel.experts.kernel_runner import KernelRunner
from tests.support import tiny
from tests.support.sharded import whole
from tests.support.toy import assert_close, assert_same_bits

pytestmark = pytest.mark.skipif(not matmul.in_use(), reason="our matmuls need AVX-512 bf16 and a compiler")

ROWS = [row["input_ids"] for row in tiny.random_rows(5)]
LORA = {"lora": ductile.Lora(rank=3, targets=("attention", "experts"))}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Every token visits all experts in `dense`, so that no rounding can change a choice."""
    folder, even = tmp_path_factory.mktemp("models"), {"hidden_size": 64, "moe_intermediate_size": 32}
    kinds = {"odd": {}, "even": even, "dense": {"num_experts_per_tok": 5}}
    return {name: str(tiny.save_mixture(folder / name, "qwen3_moe", **sizes)) for name, sizes in kinds.items()}


def sums_of(group, folder, adaptation, layout, *, kernel=True, dtype=torch.float32):
    opened = ductile.open_model(folder, torch.bfloat16, **adaptation)
    options = {"compute_dtype": torch.bfloat16, "storage_dtype": torch.float32, **layout}
    model = ductile.shard(opened.module, group, weights=opened.weights, **options)
    for name, piece in model.pieces.items():
        if name.endswith("lora_B"):
            piece.fill_(0.05)
    window, loss_of = ductile.Window(model, dtype=dtype), ductile.CausalLoss(model)
    watched = mock.patch.object(KernelRunner, "forward", autospec=True, side_effect=KernelRunner.forward)
    with watched as forward, nullcontext() if kernel else mock.patch.object(KernelRunner, "of", return_value=None):
        for first in range(0, len(ROWS), group.world):
            if first + group.rank < len(ROWS):
                ids = torch.tensor([ROWS[first + group.rank]])
                window.backward(loss_of(ids, ids), count=ids.shape[1] - 1)
            else:
                loss_of(ids, ids)  # which `idle` drops
                window.idle()
    assert forward.called == kernel
    return whole(model, window.finish().pieces)


def with_graphs(group, *arguments):
    return sums_of(group, *arguments, kernel=False)


def in_fp64(group, *arguments):
    return [sums_of(group, *arguments, kernel=kernel, dtype=torch.float64) for kernel in (True, False)]


def test_the_gradients_are_those_of_transformers(alone, models):
    expected = tiny.gradients(tiny.load_model(models["dense"]), [{"input_ids": ids} for ids in ROWS])[1]
    assert_close(sums_of(alone, models["dense"], {}, {}), expected, 0.03)


CASES = [("odd", {}), ("odd", LORA), ("even", LORA | {"quantize": "nf4"})]
LAYOUTS = [
    (4, {"expert_degree": 2, "owners": [0, 3, 5], "recompute": True}),
    (3, {"expert_degree": 3, "owners": [0, 1, 1, 5]}),
    (2, {"keep_gathered": True}),
]


@pytest.mark.parametrize(
    ("sizes", "adaptation", "layouts"),
    [
        *((*case, [layout]) for case, layout in zip(CASES, LAYOUTS, strict=True)),
        *(pytest.param(*case, LAYOUTS[:i] + LAYOUTS[i + 1 :], marks=pytest.mark.slow) for i, case in enumerate(CASES)),
    ],
)
def test_any_owners_give_the_bits_of_one_rank_without_the_kernel(ranks, models, sizes, adaptation, layouts):
    (expected,) = ranks.run(1, with_graphs, models[sizes], adaptation, {})
    for world, layout in layouts:
        assert_same_bits(ranks.run(world, sums_of, models[sizes], adaptation, layout)[0], expected)


def test_merged_groups_leave_out_an_idle_ranks_rows(ranks, models):
    arguments = models["odd"], LORA, {"expert_degree": 2, "exact": False}
    assert_same_bits(ranks.run(2, sums_of, *arguments)[0], ranks.run(2, with_graphs, *arguments)[0])


def test_sums_may_be_fp64(ranks, models):
    assert_same_bits(*ranks.run(2, in_fp64, models["odd"], {}, {"expert_degree": 2})[0])
