"""Every offload level gives the bytes of a run without offload, also if it changes inside a window."""

import pytest
import torch

import ductile
from tests.parallel.offload.scenario import CHANGING, UNCHANGED, Setup, train
from tests.support.runs import slow_except
from tests.support.toy import assert_same_bits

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
