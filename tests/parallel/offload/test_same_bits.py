"""Every offload level gives the bytes of a run without offload, also if it changes inside a window."""

import pytest
import torch

import ductile
from tests.parallel.offload.scenario import CHANGING, UNCHANGED, Setup, train
from tests.support.runs import slow_except
from tests.support.sharded import run_rounds, whole
from tests.support.toy import Toy, assert_same_bits, gradient_sums, microbatches

HALF = {"compute_dtype": torch.bfloat16, "storage_dtype": torch.bfloat16}
FP16 = {"compute_dtype": torch.float16, "keep_gathered": True}
ADAMW = ductile.AdamW(amsgrad=True, weight_decay=0.1)
CASES = {
    "dense, AdamW": (1, Setup()),
    "mixture, Muon": (1, Setup(mixture=True, muon=True)),
    "mixture, AdamW, uneven owners": (3, Setup(mixture=True, owners=[0, 1, 1, 5])),
    "borrowed sums, fixed": (4, Setup(mixture=True, owners=[0, 3, 5], window={"sums": "fixed"})),
    "masters in the optimizer": (1, Setup(muon=True, sharding=HALF, optimizer={"adamw": ADAMW})),
    "no masters": (2, Setup(muon=True, sharding=HALF, optimizer={"masters": False})),
    "fp32, clipped by value": (1, Setup(sharding={}, optimizer={"clip": ductile.Clip(norm=0.1, value=0.01)})),
    "fp16, kept, fp64 sums": (1, Setup(sharding=FP16, window={"scale": 8, "dtype": torch.float64})),
    "replicas, fixed sums": (2, Setup(sharding={"replicas": 2})),
    "replicas, float sums": (2, Setup(sharding={"replicas": 2}, window={"sums": "float"})),
    "gathered experts, kept": (2, Setup(mixture=True, sharding=FP16 | {"recompute": True})),
    "no prefetch, inexact": (2, Setup(sharding={"compute_dtype": torch.bfloat16, "prefetch": False, "exact": False})),
}


@pytest.mark.parametrize(["name"], slow_except([("dense, AdamW",), ("mixture, Muon",)], zip(CASES)))
def test_the_level_changes_no_bit_even_inside_a_window(gpu_ranks, tmp_path, name):
    world, setup = CASES[name]
    results = (gpu_ranks.run(world, train, setup, levels, tmp_path) for levels in (CHANGING, UNCHANGED))
    for actual, expected in zip(*results, strict=True):
        assert_same_bits(actual, expected)


def sums_beside_plain_pytorch(group):
    batches = microbatches([1, 7, 4])
    model = ductile.shard(Toy(dropout=0.2), group, compute_dtype=torch.bfloat16, offload="all")
    run_rounds(model, window := ductile.Window(model), batches)
    plain = Toy(dropout=0.2).to(group.device, torch.bfloat16)
    expected, _ = gradient_sums(plain, [(tokens.to(group.device), use, seed) for tokens, use, seed in batches])
    assert_same_bits(whole(model, window.finish_sums().pieces), expected)


@pytest.mark.parametrize("world", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_offloaded_sums_have_the_bits_of_plain_pytorch(gpu_ranks, world):
    gpu_ranks.run(world, sums_beside_plain_pytorch)
