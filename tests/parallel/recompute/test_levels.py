"""What each level keeps and repeats, with stock layers and with our kernels, and that none changes a bit."""

import pytest
import torch

import ductile
from ductile.kernels.cpu.native import library
from tests.parallel.recompute.counting import TOKENS, measure
from tests.support import tiny
from tests.support.toy import assert_same_bits

slow = pytest.mark.slow
SIZES = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "num_hidden_layers": 3}
ALL = {"rank": 4, "targets": ["all"]}
# The kind of model, changes to its config, and how it is adapted.
CASES = {
    "dense": ("llama", {}, {}),
    "mixture": ("qwen3_moe", {"moe_intermediate_size": 64}, {}),
    "lora": ("llama", {}, {"lora": ductile.Lora(**ALL)}),
    "nf4, fp32 adapters with dropout": (
        "llama",
        {},
        {"lora": ductile.Lora(**ALL, dropout=0.1, dtype=torch.float32), "quantize": "nf4"},
    ),
    "nf4 experts with adapters": (
        "qwen3_moe",
        {"moe_intermediate_size": 64},
        {"lora": ductile.Lora(**ALL, dropout=0.1), "quantize": "nf4"},
    ),
    "a norm after the last matmul": ("gemma3_text", {}, {}),
}


def measured(pool, folder, case, dtype):
    kind, config, adaptation = case
    (tiny.save_mixture if kind in tiny.MIXTURES else tiny.save_model)(folder, kind, **SIZES | config)
    (found,) = pool.run(1, measure, folder, dtype, **adaptation)
    assert all(gradient.any() for gradient in found[False].gradients.values())
    for each in found.values():
        assert_same_bits(each.gradients, found[False].gradients)
    return found


def assert_selective_lies_between(found):
    assert found[False].kept > found["selective"].kept > found[True].kept
    assert found[False].matmuls == found["selective"].matmuls < found[True].matmuls == found["offload"].matmuls


def cases(*quick):
    return [pytest.param(case, id=name, marks=() if name in quick else slow) for name, case in CASES.items()]


@pytest.mark.parametrize("case", cases("mixture", "nf4, fp32 adapters with dropout"))
def test_with_stock_layers_selective_keeps_less_and_repeats_no_matmul(ranks, tmp_path, case):
    found = measured(ranks, tmp_path, case, torch.float32)
    assert_selective_lies_between(found)
    assert found["offload"].kept == found[True].kept


@pytest.mark.skipif(not library.available(), reason="the kernels need AVX-512 bf16 and a compiler")
@pytest.mark.parametrize("case", cases("dense", "mixture", "lora"))
def test_so_it_does_with_the_cpu_kernels(ranks, tmp_path, case):
    assert_selective_lies_between(measured(ranks, tmp_path, case, torch.bfloat16))


@slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", ["lora", "mixture", "nf4, fp32 adapters with dropout"])
def test_so_it_does_on_a_gpu_where_offload_also_drops_the_inputs(gpu_ranks, tmp_path, name):
    found = measured(gpu_ranks, tmp_path, CASES[name], torch.bfloat16)
    assert_selective_lies_between(found)
    assert found[True].kept - found["offload"].kept == (SIZES["num_hidden_layers"] - 1) * TOKENS * 64 * 2


def test_attention_scores_are_recomputed_since_they_are_quadratic_in_the_length(ranks, tmp_path):
    """With dropout, a CPU runs attention as two batched matmuls."""
    found = measured(ranks, tmp_path, ("llama", {"attention_dropout": 0.1}, {}), torch.float32)
    assert found["selective"].matmuls == found[False].matmuls + SIZES["num_hidden_layers"]
