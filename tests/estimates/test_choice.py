"""What `auto` chooses on GPUs, for Llama-3-8B."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ductile.errors import InputError
from ductile.estimates.choice import choose, describe, last_resort
from ductile.estimates.levels import Levels, all_levels
from ductile.estimates.rank import Rank
from ductile.estimates.room import Room
from ductile.estimates.search import estimates_at
from ductile.estimates.sizes import sizes_of
from ductile.estimates.speed import Rates
from ductile.layout.grid import Grid
from ductile.layout.owners import Ownership
from ductile.models.build import build_on_meta
from ductile.recipe.keys import Recipe
from tests.gpu.footprint.jobs import llama_8b

RATES = Rates.assumed(on_cpu=False)


@functools.cache
def sizes(**keys):
    fields = {"model": "m", "output": "o", "steps": 1, "precision": "bf16", "data": {"train": "t"}}
    recipe = Recipe.model_validate(fields | {"batch": {"step_rows": 64}} | keys)
    return sizes_of(build_on_meta(llama_8b(), torch.bfloat16), None, {}, recipe, torch.device("meta"), (1, 4096))


def rank_of(ranks, length, **keys):
    return Rank.of(sizes(**keys).with_length(length), Grid(ranks), Ownership())


def chosen(ranks, length, memory, host=1e12, free=None, too_large=(), **keys):
    room = Room(ranks, memory, free or memory, host / ranks, host / ranks)
    return choose([rank_of(ranks, length, **keys)], room, RATES, [Levels(*pair) for pair in too_large])


def test_longer_rows_and_smaller_gpus_get_leaner_levels():
    assert chosen(8, 8192, 80e9).levels == Levels(False, "none")
    assert chosen(8, 12288, 80e9).levels == Levels("selective", "none")
    assert chosen(8, 65536, 80e9).levels == Levels(True, "none")
    assert chosen(8, 131072, 80e9, offload="none").levels == Levels("offload", "none")
    assert chosen(1, 4096, 24e9).levels.offload == "all"


def test_room_is_left_for_cuda_and_for_other_processes():
    peak = chosen(8, 8192, 80e9).memory.peak
    assert chosen(8, 8192, 1.05 * peak).levels != Levels(False, "none")
    assert chosen(8, 8192, 80e9, free=50e9).memory.peak < 46e9


def test_either_key_may_be_explicit():
    assert chosen(8, 12288, 80e9, recompute=False).levels == Levels(False, "optimizer")
    assert chosen(8, 4096, 80e9, offload="all").levels == Levels(False, "all")


def test_levels_that_the_recipe_forbids_do_not_count_as_tried():
    in_the_update = [(each.recompute, "none") for each in all_levels(on_cpu=False)]
    assert chosen(8, 8192, 80e9, too_large=in_the_update, recompute=False).levels == Levels(False, "optimizer")


def test_offloading_needs_the_hosts_memory_for_all_its_ranks_and_their_saves():
    roomy = chosen(8, 12288, 80e9, recompute=False)
    assert roomy.fits and 8 * roomy.memory.offloaded == pytest.approx(16 * 8.03e9, rel=0.01)
    assert 8 * roomy.memory.staging == pytest.approx(4 * 8.03e9, rel=0.01)
    cramped = chosen(8, 12288, 80e9, host=170e9, recompute=False)
    assert not cramped.fits and cramped.levels.offload == "none"


def test_a_refusal_names_the_memory_that_is_short():
    with pytest.raises(InputError, match=r"usable .*; and with .*offload=all .* host memory\. The smallest layout"):
        last_resort(chosen(1, 4096, 24e9, host=64e9), RATES, 4096)


def test_auto_keeping_gives_way_before_anything_slower_does():
    kept = chosen(8, 28672, 200e9)
    assert not kept.declines_keeping
    tight = chosen(8, 28672, 200e9, free=kept.memory.peak + 10e9)
    assert tight.levels == kept.levels and "keep_gathered=false is the fastest" in describe(tight)


@settings(max_examples=30)
@given(st.sampled_from([1, 2, 8]), st.integers(1, 200_000), st.floats(8e9, 200e9))
def test_after_each_failure_the_next_choice_needs_less_until_none_is_left(ranks, length, memory):
    failed, needs = [], []
    with pytest.raises(InputError, match="no setting left"):
        for _ in range(len(all_levels(on_cpu=False)) + 1):
            found = chosen(ranks, length, memory, too_large=failed)
            failed.append((found.levels.recompute, found.levels.offload))
            needs.append(found.memory.state + found.memory.buffers + found.memory.activations)
    assert needs == sorted(set(needs), reverse=True)


@settings(max_examples=30)
@given(st.sampled_from([1, 2, 8]), st.integers(1, 200_000), st.floats(8e9, 200e9))
def test_nothing_that_fits_is_faster_than_the_choice(ranks, length, memory):
    found = chosen(ranks, length, memory)
    others = [each for each in estimates_at(found.rank, all_levels(on_cpu=False), found.room, RATES) if each.fits]
    assert found.fits == bool(others) and all(found.seconds <= other.seconds for other in others)
    assert found.levels == Levels(False, "none") or Levels(False, "none") not in [other.levels for other in others]
