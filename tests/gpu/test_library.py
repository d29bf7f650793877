"""The library on a GPU's ranks, with a model of its own beside plain PyTorch on the same GPU."""

import pytest
import torch

import ductile
from tests.checkpoint import scenario
from tests.gpu.runs import GpuRuns
from tests.support import moe
from tests.support.sharded import run_rounds, whole
from tests.support.toy import Toy, assert_close, assert_same_bits, gradient_sums, microbatches

pytestmark = pytest.mark.slow
BATCHES = [1, 15, 7, 2, 9]


def plain_sums(module, device):
    batches = [(tokens.to(device), use, seed) for tokens, use, seed in microbatches(BATCHES)]
    return {name: total.cpu() for name, total in gradient_sums(module, batches)[0].items()}


def sums_of(model):
    run_rounds(model, window := ductile.Window(model), microbatches(BATCHES))
    return whole(model, window.finish_sums().pieces)


def dense_sums(group, dtype, recompute):
    model = ductile.shard(Toy(dropout=0.2), group, compute_dtype=dtype, recompute=recompute)
    return sums_of(model), plain_sums(Toy(dropout=0.2).to(group.device, dtype), group.device)


@pytest.mark.parametrize(("world", "recompute"), [(1, False), (2, True), (3, False)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_sums_have_the_bits_of_plain_pytorch(gpu_ranks, dtype, world, recompute):
    for actual, expected in gpu_ranks.run(world, dense_sums, dtype, recompute):
        assert_same_bits(actual, expected)


def mixture_sums(group, owners, recompute):
    model = moe.shard(moe.mixture(), group, owners, recompute=recompute)
    return sums_of(model), plain_sums(moe.mixture(moe.PlainExperts).to(group.device), group.device)


def test_experts_equal_plain_pytorch_and_have_the_same_bits_with_any_owners(gpu_ranks):
    ((alone, expected),) = gpu_ranks.run(1, mixture_sums, None, False)
    assert_close(alone, expected, 1e-5)
    for world, owners, recompute in ((2, [0, 3, 5], True), (3, [0, 1, 1, 5], False)):
        assert_same_bits(gpu_ranks.run(world, mixture_sums, owners, recompute)[0][0], alone)


def on_the_host(group, function, path):
    return {name: tensor.cpu() for name, tensor in function(group, path).items()}


def test_a_checkpoint_from_inside_a_window_resumes_on_other_ranks(gpu_ranks, tmp_path):
    unbroken = gpu_ranks.run(2, on_the_host, scenario.train_and_save, tmp_path / "saved")[0]
    for world in (1, 3):
        assert_same_bits(gpu_ranks.run(world, on_the_host, scenario.load_and_train, tmp_path / "saved")[0], unbroken)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_trainer_keeps_its_bits_across_a_stop_with_muon_and_dropout(gpu_ranks, llama, tmp_path, precision):
    runs, settings = GpuRuns(gpu_ranks, tmp_path, llama), (f"precision={precision}", "optimizer.name=muon", "steps=2")
    runs.train("unbroken", 1, *settings)
    runs.train("moved", 2, *settings, "checkpoint.every_steps=1", stop=8)
    runs.train("moved", 1, *settings)
    assert_same_bits(runs.tensors("moved"), runs.tensors("unbroken"))
