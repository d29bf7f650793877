"""Every offload level gives the bytes of a run without offload, also if it changes inside a window."""

import pytest
import torch

import ductile
from tests.parallel.offload.scenario import Setup, train
from tests.support.runs import slow_except
from tests.support.toy import assert_same_bits

HALF = {"compute_dtype": torch.bfloat16, "storage_dtype": torch.bfloat16}
ADAMW = ductile.AdamW(amsgrad=True, weight_decay=0.1)
CASES = {
    "dense, AdamW": (1, Setup()),
    "mixture, Muon": (1, Setup(mixture=True, muon=True)),
    "dense, Muon, 2 ranks": (2, Setup(muon=True)),
    "mixture, AdamW, uneven owners": (3, Setup(mixture=True, owners=[0, 1, 1, 5])),
    "experts that are gathered whole": (2, Setup(mixture=True, muon=True)),
    "borrowed sums, fixed": (4, Setup(mixture=True, owners=[0, 3, 5], window={"sums": "fixed"})),
    "masters in the optimizer": (1, Setup(muon=True, sharding=HALF, optimizer={"adamw": ADAMW})),
    "no masters": (2, Setup(muon=True, sharding=HALF, optimizer={"masters": False})),
    "fp32, clipped by value": (1, Setup(sharding={}, optimizer={"clip": ductile.Clip(norm=0.1, value=0.01)})),
    "fp16, fp64 sums": (
        1,
        Setup(sharding={"compute_dtype": torch.float16}, window={"scale": 8, "dtype": torch.double}),
    ),
    "replicas, fixed sums": (2, Setup(sharding={"replicas": 2})),
    "replicas, float sums": (2, Setup(sharding={"replicas": 2}, window={"sums": "float"})),
    "kept, recomputed": (2, Setup(mixture=True, sharding=HALF | {"keep_gathered": True, "recompute": True})),
    "kept on one rank": (1, Setup(sharding={"compute_dtype": torch.bfloat16, "keep_gathered": True})),
    "no prefetch, inexact": (2, Setup(sharding={"compute_dtype": torch.bfloat16, "prefetch": False, "exact": False})),
}


@pytest.mark.parametrize(["name"], slow_except([("dense, AdamW",), ("mixture, Muon",)], zip(CASES)))
def test_the_level_changes_no_bit_even_inside_a_window(gpu_ranks, tmp_path, name):
    world, setup = CASES[name]
    expected = gpu_ranks.run(world, train, setup, "none")
    for levels in (("all", "optimizer"), ("optimizer", "all")):
        for actual, reference in zip(gpu_ranks.run(world, train, setup, *levels, tmp_path), expected, strict=True):
            assert_same_bits(actual, reference)
