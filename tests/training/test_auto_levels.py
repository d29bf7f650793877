"""`recompute: auto` and `offload: auto`, as a job settles them at its start."""

import gc
import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch

import ductile
from ductile.errors import InputError
from ductile.estimates.room import Room
from ductile.launch import elastic
from ductile.layout.hosts import Hosts
from ductile.recipe.parser import read_recipe
from ductile.training import prepare as preparing
from ductile.training.fitting import demand, room
from ductile.training.job import Request
from tests.gpu.runs import GpuRuns
from tests.models.architectures import ROWS, stock_model
from tests.support import tiny
from tests.support.runs import Runs, assert_same_run, train_here

CPU, LENGTH = torch.device("cpu"), 4096
SIZES = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 16, "max_position_embeddings": 2**17}


def room_of(size, ranks=1):
    return Room(ranks, size, size, size, size)


@pytest.fixture
def job(tmp_path):
    """Prepares a model whose state takes 0.9 GB, and its activations 3 GB for a row of `LENGTH`. It has no weights."""
    tiny.config_of("llama", **SIZES).save_pretrained(tmp_path / "model")

    def prepare(memory, *overrides, lengths=(LENGTH,), ranks=1, objective=None, **request):
        runs = Runs(None, tmp_path, tmp_path / "model", [{"input_ids": [5] * length} for length in lengths])
        recipe = read_recipe(runs.recipe, ["init=random", "checkpoint.background=false", *overrides])
        request = Request(recipe, room=room_of(memory, ranks), **request)
        return preparing.prepare(request, ranks, CPU, own_objective=objective)

    return prepare


def line_of(job):
    (line,) = [notice for notice in job.notices if notice.startswith("Memory: ")]
    return line


@pytest.mark.parametrize(("memory", "level"), [(6e9, False), (3.4e9, "selective"), (2e9, True)])
def test_the_fastest_level_that_fits_is_chosen_and_named(job, memory, level):
    prepared = job(memory)
    assert (prepared.recipe.recompute, prepared.recipe.offload) == (level, "none")
    assert f"recompute={str(level).lower()} offload=none is the fastest setting that fits" in line_of(prepared)


def test_the_longest_row_counts_and_not_a_limit_that_none_reaches(job):
    assert job(2e9, "data.max_length=100000", lengths=[64, 100]).recipe.recompute is False
    assert job(2e9, "data.max_length=100000", lengths=[64] * 50 + [LENGTH]).recipe.recompute is True
    assert job(6e9, "batch.micro_rows=6").recipe.recompute is False  # There is only one row.
    assert job(6e9, "batch.micro_rows=6", lengths=[LENGTH] * 6).recipe.recompute is True


def test_a_background_save_needs_room_too(job):
    assert job(3.4e9, "checkpoint.background=true").recipe.recompute is True


def test_a_job_that_cannot_fit_is_refused_before_its_weights_are_looked_for(job):
    with pytest.raises(InputError, match="does not fit on 1 rank") as refusal:
        job(1e9, "init=pretrained")
    advice = str(refusal.value).partition("The smallest layout that fits is ")[2]
    ranks, overrides = int(advice.split()[0]), advice.partition(", and ")[2].partition(". ")[0].split()
    assert ranks > 1 and "to start anyway, set recompute=true offload=none" in advice
    layout = [override for override in overrides if override.startswith("layout.")]
    assert "fastest setting that fits" in line_of(job(1e9, *layout, ranks=ranks))
    assert job(1e9, "recompute=true", "offload=none").recipe.recompute is True


def test_a_job_is_not_refused_on_a_doubt(job):
    class FirstTokens(ductile.Objective):
        def loss(self, batch, model):
            raise NotImplementedError

    assert "no setting fits with room to spare, and recompute=true" in line_of(job(1.6e9))
    rare = [64] * 50 + [8 * LENGTH]
    assert job(2e9, "data.max_length=100000", lengths=rare).recipe.recompute is True
    with pytest.raises(InputError, match="does not fit"):
        job(2e9, "data.max_length=100000", "steps=9", lengths=rare)
    assert job(2e9, "data.max_length=100000", lengths=rare[-1:], objective=FirstTokens()).recipe.recompute is True


def test_a_model_that_cannot_be_estimated_tries_the_levels_in_turn(job, monkeypatch):
    monkeypatch.setattr(demand, "measure", mock.Mock(side_effect=AttributeError("no hidden_size")))
    assert "recompute=false offload=none is tried first" in line_of(job(1e9))
    assert job(1e9, too_large=((False, "none"),)).recipe.recompute == "selective"


def test_a_small_job_is_spared_the_estimate(job, monkeypatch):
    monkeypatch.setattr(demand, "measure", measure := mock.Mock())
    assert "fits easily" in line_of(job(20e9, lengths=[64])) and not measure.called


def test_levels_that_ran_out_of_memory_are_skipped_with_all_that_need_as_much(job):
    assert job(1e12, too_large=((False, "none"),)).recipe.recompute == "selective"
    assert job(1e12, too_large=(("selective", "none"),)).recipe.recompute is True
    with pytest.raises(InputError, match="ran out of memory with recompute=true offload=none"):
        job(1e12, too_large=((True, "none"),))


def test_auto_replicas_give_way_only_if_nothing_fits_and_the_bits_allow_it(job):
    def replicas(memory, *overrides):
        keys = "layout.replicas=auto", "keep_gathered=false", *overrides
        return job(memory, *keys, ranks=4, hosts=Hosts(1, 1e12)).recipe.layout.replicas

    assert (replicas(2.3e9), replicas(1.5e9), replicas(1.7e9, "sums=float")) == (4, 2, 4)


def test_one_rank_is_not_refused_for_copies_of_frozen_weights_that_it_never_makes(job):
    """The weights take 0.2 GB, and the process 0.4."""
    assert "is the fastest setting that fits" in line_of(job(0.72e9, "lora.rank=1", "keep_gathered=true", lengths=[8]))


def test_a_gpus_memory_is_measured_without_the_garbage_of_an_earlier_job(monkeypatch):
    class Earlier:
        pass

    earlier = Earlier()
    earlier.cycle, alive = earlier, weakref.ref(earlier)
    gc.collect()  # It is now in the oldest generation, as a trainer is.
    del earlier
    monkeypatch.setattr(room, "rank_memory", lambda *_: 80e9)
    monkeypatch.setattr(room, "available_memory", lambda _: 10e9 if alive() else 79e9)
    assert room.own_room(torch.device("cuda"), 1).free == 79e9


def test_a_model_whose_layers_differ_in_their_heads_is_estimated_and_trained(tmp_path):
    assert stock_model("gemma4_text", tmp_path / "model")[0].config.is_heterogeneous
    recipe = Runs(None, tmp_path, tmp_path / "model", ROWS).recipe
    with mock.patch.object(elastic, "own_room", return_value=replace(room_of(1e12), free=1e3)):
        assert ductile.train(recipe, overrides=["steps=1"]).finished
    assert "comes nearest" in (tmp_path / "run/events.jsonl").read_text()


def train_with_rank_1_short_of_memory(group, *arguments, **request):
    def own_room(device, host_ranks):
        return replace(room_of(1e12, host_ranks), free=1e6 if group.rank == 1 else 1e12)

    with mock.patch.object(elastic, "own_room", own_room):
        return train_here(group, *arguments, **request)


def test_ranks_agree_and_the_choice_is_made_again_at_each_start_without_changing_a_bit(runs):
    runs.train_once("unbroken", 1)
    said = runs.ranks.run(2, train_with_rank_1_short_of_memory, runs.recipe, (), microbatches=8)[0]
    assert "recompute=true offload=none keep_gathered=false comes nearest" in said
    assert ductile.Checkpoint(runs.folder / "run").extra["about"]["recipe"]["recompute"] is True
    resolved = read_recipe(runs.folder / "run/recipe.resolved.yaml")
    assert (resolved.recompute, resolved.offload, resolved.keep_gathered) == ("auto", "auto", "auto")
    said = runs.train("run", 2)
    assert "recompute=false offload=none is the fastest" in said and "rounding" not in said and "Accepted" not in said
    assert_same_run(runs, "run")


@pytest.mark.slow
def test_gpus_that_have_become_crowded_offload_with_the_same_bits(gpu_ranks, tmp_path):
    model = tiny.save_model(tmp_path / "model", "llama", hidden_size=64, intermediate_size=64, head_dim=16)
    runs, keys = GpuRuns(gpu_ranks, tmp_path, model), ("steps=1", "batch.step_rows=4", "precision=bf16")
    runs.train("unbroken", 1, *keys)
    runs.train("run", 1, *keys, stop=1)
    said = gpu_ranks.run(2, train_with_rank_1_short_of_memory, runs.recipe, (*keys, "device=cuda"))[0]
    assert "comes nearest" in said and "offload=none" not in said
    assert_same_run(runs, "run")
