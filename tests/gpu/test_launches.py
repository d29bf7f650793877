"""The limits on kernel launches and host syncs. `make launches` shows where they come from."""

import json
import subprocess
import sys

import pytest

from tests.gpu.launches import ours
from tests.gpu.launches.jobs import LIMITS, RANKS, llama, moe_layer, qwen3_moe


def assert_within(limit, counts):
    assert 0 < counts.launches <= LIMITS[limit]["launches"], (counts.operators, counts.kernels)
    assert counts.syncs <= LIMITS[limit]["syncs"], counts.sync_sites


def count_dense(group, *settings):
    return ours.measure(llama(), *settings)


def count_moe_layer(group, degree, experts):
    return moe_layer(ours.measure, f"layout.expert={degree}", experts=experts)


def test_a_dense_microbatch_and_its_step_keep_their_limits(simulated_ranks):
    (measured,) = simulated_ranks.run(1, count_dense)
    assert_within("dense", measured.microbatch)
    assert_within("step", measured.step)


@pytest.mark.slow
def test_fixed_sums_keep_the_limits_with_one_more_sync_a_step(simulated_ranks):
    (measured,) = simulated_ranks.run(1, count_dense, "sums=fixed")
    assert_within("dense", measured.microbatch)
    assert measured.step.launches <= LIMITS["step"]["launches"] and measured.step.syncs == LIMITS["step"]["syncs"] + 1


@pytest.mark.parametrize("degree", [pytest.param(1, marks=pytest.mark.slow), RANKS])
def test_a_layer_of_experts_keeps_its_limits_whatever_their_number(simulated_ranks, degree):
    many, few = (simulated_ranks.run(1, count_moe_layer, degree, experts)[0] for experts in (128, 16))
    assert_within("moe_layer", many)
    assert (few.launches, few.syncs) == (many.launches, many.syncs)


def count_both_ways(group, degree):
    settings = qwen3_moe(layers=2, experts=16), f"layout.expert={degree}"
    return ours.measure(*settings, tokens=24), ours.measure(*settings, tokens=24, skipping=False)


@pytest.mark.slow
@pytest.mark.parametrize("degree", [1, RANKS])
def test_skipping_kernels_changes_no_count(simulated_ranks, degree):
    ((skipping, running),) = simulated_ranks.run(1, count_both_ways, degree)
    assert skipping == running


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_command_ends_with_one_line_of_json():
    command = [sys.executable, "-m", "tests.gpu.launches", "--short"]
    result = json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[-1])
    assert result.keys() == LIMITS.keys()
    for name, counts in result.items():
        assert counts.keys() == {"launches", "syncs", "peer_launches", "peer_syncs"}
        assert counts["peer_launches"] > 0
        assert all(counts[key] <= limit for key, limit in LIMITS[name].items())
