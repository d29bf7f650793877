"""What the loop does about damage, failed saves, other jobs and stops, on the pool's ranks."""

import errno
import json
import os
import shutil
import signal
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ductile
from ductile import DamagedError, DuctileError, StorageError
from ductile.checkpoint import save as saving
from ductile.launch.elastic import fit_layout
from ductile.objectives.causal import Causal
from ductile.recipe.keys import Layout
from ductile.recipe.ownership import resolve_owners
from ductile.recipe.parser import read_recipe
from ductile.run.folder import RunFolder
from ductile.run.metrics import Metrics
from ductile.training import trainer
from ductile.transport.roll_call import RollEntry, judge
from tests.checkpoint.scenario import files_of, flip
from tests.support import tiny
from tests.support.runs import TIMINGS, assert_same_run, train_here
from tests.support.s3 import s3, s3_server  # noqa: F401

EACH_STEP = "checkpoint={every_steps: 1, keep: 9}"


@pytest.fixture
def runs(runs):
    """Four steps of three microbatches."""
    runs.recipe.write_text(runs.recipe.read_text().replace("step_rows: 6", "step_rows: 3"))
    return runs


@pytest.mark.parametrize(
    ("name", "offset"),
    [("shard-00001.safetensors", 50_000), ("manifest.json", 900), ("attachments/config.json", 9)],
)
def test_a_resume_skips_a_damaged_checkpoint_loudly_and_keeps_it(runs, name, offset):
    runs.train_once("unbroken", 1)
    runs.train_once("run", 2, EACH_STEP, stop=8)
    history = ductile.History(runs.folder / "run")
    flip(history.path(2, 2) / name, offset)
    (history.path(2) / "shard-00000.safetensors").unlink()
    before = files_of(history.path(2, 2))
    said = runs.train("run", 3, "checkpoint={every_steps: 1, keep: 1}")
    assert f"{history.path(2, 2) / name} is damaged" in said and "shard-00000.safetensors is missing" in said
    assert "Resuming after step 1" in said
    assert files_of(history.folder / f"{history.path(2, 2).name}.damaged-1") == before
    assert_same_run(runs, "run")


def test_a_finished_run_whose_checkpoint_is_damaged_is_finished_again(runs):
    runs.train_once("unbroken", 1)
    runs.train("run", 2, EACH_STEP)
    flip(ductile.History(runs.folder / "run").newest() / "shard-00001.safetensors", 50_000)
    assert "Resuming after step 3" in runs.train("run", 2)
    assert_same_run(runs, "run")


def test_a_run_with_no_whole_checkpoint_is_refused_and_a_damaged_source_is_left_alone(runs):
    runs.train("run", 2, EACH_STEP, stop=6)
    older, newer = ductile.History(runs.folder / "run").all()
    flip(newer / "shard-00001.safetensors", 50_000)
    before = files_of(runs.folder / "run")
    assert "Resuming after step 1" in runs.train("other", 1, f"checkpoint.resume_from={runs.folder / 'run'}", stop=1)
    assert files_of(runs.folder / "run") == before
    flip(older / "manifest.json", 900)
    before = files_of(runs.folder / "run")
    with pytest.raises(DamagedError, match=r"no checkpoint is whole: .*shard-00001.*manifest\.json"):
        runs.train("run", 2)
    assert files_of(runs.folder / "run") == before


def with_a_held_writer(group, recipe, overrides):
    """The first save is let through only once two more steps are done."""
    released, write, step = threading.Event(), saving.write_tensors, trainer.Trainer._step

    def held(*arguments):
        assert released.wait(60), "training has waited for the writer"
        return write(*arguments)

    def stepping(self, stop):
        step(self, stop)
        if self.position.step == 4:
            released.set()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(saving, "write_tensors", held)
        patch.setattr(trainer.Trainer, "_step", stepping)
        return train_here(group, recipe, overrides)


def test_training_goes_on_while_a_checkpoint_is_written(runs):
    runs.train("unbroken", 1, "checkpoint={every_steps: 2, background: false}")
    said = runs.ranks.run(2, with_a_held_writer, runs.recipe, ["checkpoint.every_steps=2"])[0]
    assert said.count("Saved") == 2
    first = (ductile.History(runs.folder / name).path(2) for name in ("run", "unbroken"))
    assert ductile.diff(*first) == []


def with_a_disk_that_fills(group, recipe, overrides, until=99):
    write, calls = saving.write_tensors, []

    def filling(*arguments):
        calls.append(None)
        if group.rank == 1 and 1 < len(calls) <= until:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(saving, "write_tensors", filling)
        return train_here(group, recipe, overrides)


def test_a_background_save_that_fails_on_one_rank_stops_all_and_prunes_nothing(runs):
    errors = runs.ranks.run(3, with_a_disk_that_fills, runs.recipe, ["checkpoint={every_steps: 1, keep: 1}"])
    assert all(isinstance(error, StorageError) and "No space left on device" in str(error) for error in errors)
    history = ductile.History(runs.folder / "run")
    assert [*history.folder.iterdir()] == [history.path(1)]
    runs.train("run", 2)
    runs.train_once("unbroken", 1)
    assert_same_run(runs, "run")


def test_a_background_save_that_fails_once_is_reported_and_made_again(runs):
    said = runs.ranks.run(2, with_a_disk_that_fills, runs.recipe, [EACH_STEP], until=2)[0]
    assert "No space left on device. Training waits" in said and "Finished" in said
    assert said.count("Saved") == len(ductile.History(runs.folder / "run").all()) >= 3


def test_a_checkpoint_that_cannot_be_pruned_does_not_stop_the_run(runs, alone, monkeypatch):
    def refusing(*_):
        raise StorageError("no permission")

    monkeypatch.setattr("ductile.files.draft.remove_own", refusing)
    said = train_here(alone, runs.recipe, ["checkpoint.every_steps=1"])
    assert "older checkpoints were not pruned: no permission" in said and "Finished" in said


def test_pruning_never_counts_on_checkpoints_beyond_the_one_just_saved(runs):
    runs.train("run", 1, EACH_STEP)
    history = ductile.History(runs.folder / "run")
    history.prune(1, history.path(2))
    assert history.all() == [history.path(step) for step in (2, 3, 4)]


def test_a_lost_manifest_is_damage_and_never_a_reason_to_start_from_nothing(runs):
    runs.train("run", 1, stop=6)
    (ductile.History(runs.folder / "run").newest() / "manifest.json").unlink()
    with pytest.raises(DamagedError, match=r"no checkpoint is whole: .*manifest\.json is missing"):
        runs.train("run", 2)
    assert len(runs.metrics("run")) == 2


def test_the_lines_of_a_rescued_last_step_are_taken_in(runs):
    runs.train_once("unbroken", 1)
    shutil.copytree(runs.folder / "unbroken", run := runs.folder / "run")
    lines = (run / "metrics.jsonl").read_text().splitlines(keepends=True)
    (run / "metrics.jsonl").write_text("".join(lines[:2]))
    Metrics(run).rescue(map(json.loads, lines[1:]), 4)
    runs.train("run", 2)
    assert_same_run(runs, "run")
    assert "is finished" in runs.train("run", 1)


@pytest.mark.parametrize("name", ["metrics.jsonl", "events.jsonl"])
def test_another_programs_records_are_not_written_over(runs, name):
    (runs.folder / "run").mkdir()
    for file in (name, ".lock"):
        (runs.folder / "run" / file).write_text("theirs")
    with pytest.raises(ductile.InputError, match=f"holds a {name} that is not of a Ductile run"):
        runs.train("run", 1)


def with_a_signal_in_the_evaluation(group, recipe, overrides):
    loss_of, evaluated = Causal.loss, []

    def signalling(self, batch, model):
        if not model.module.training:
            evaluated.append(batch)
            if group.rank == 1:
                signal.raise_signal(signal.SIGUSR1)
        return loss_of(self, batch, model)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Causal, "loss", signalling)
        return train_here(group, recipe, overrides), len(evaluated)


@pytest.mark.parametrize("every", [0, 2, 4])
def test_a_signal_does_not_wait_for_an_evaluation_and_the_resume_makes_up_for_it(runs, every):
    rows = tiny.write_rows(runs.folder / "eval.jsonl", tiny.random_rows(5, 1))
    settings = f"data.eval={rows}", "batch.step_rows=2", f"logging.eval_at_start={not every}"
    settings += (f"logging.eval_every_steps={every or 'null'}",)
    runs.train("unbroken", 1, *settings)
    said, evaluated = runs.ranks.run(2, with_a_signal_in_the_evaluation, runs.recipe, settings)[0]
    assert ((f"Stopped after step {every}" if every else "Stopped") in said, evaluated) == (True, 1)
    assert "Finished" in runs.train("run", 3, *settings)
    assert_same_run(runs, "run")
    assert "is finished" in runs.train("run", 1, *settings)


def with_a_later_job(group, recipe, folder):
    write = saving.write_tensors

    def overtaken(*arguments):
        (folder / ".jobs/2").write_text("a later one")
        return write(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(saving, "write_tensors", overtaken)
        return train_here(group, recipe, [EACH_STEP])


def test_a_job_that_another_replaces_in_the_middle_of_a_save_commits_nothing(runs):
    errors = runs.ranks.run(2, with_a_later_job, runs.recipe, runs.folder / "run")
    assert all(type(error) is DuctileError and "has taken the run folder" in str(error) for error in errors)
    assert ductile.History(runs.folder / "run").all() == []


def test_a_job_that_was_loading_while_another_saved_and_ended_writes_nothing(runs):
    with RunFolder(str(run := runs.folder / "run"), "slow to load") as folder:
        folder.claim()
        runs.train_once("run", 1)
        before = files_of(run)
        with pytest.raises(ductile.InputError, match="another job is using the run folder"):
            folder.begin(read_recipe(runs.recipe), 0, ())
    assert files_of(run) == before


def test_a_run_lives_in_a_bucket_through_stops_and_damage(runs, s3):  # noqa: F811
    runs.train_once("unbroken", 1)
    settings = f"output={s3.url}/run", "checkpoint={every_steps: 1, keep: 2}"
    runs.train("", 2, *settings, stop=8)
    key = "run/checkpoints/step-00000002-microbatch-0002/shard-00001.safetensors"
    s3.put(key, s3.get(key)[:-1])
    said = runs.train("", 3, *settings)
    assert f"{s3.url}/{key} is damaged" in said and "Resuming after step 2" in said
    assert ductile.diff(f"{s3.url}/run", runs.folder / "unbroken") == []
    lines = map(json.loads, s3.get("run/metrics.jsonl").splitlines())
    assert [{k: v for k, v in line.items() if k not in TIMINGS} for line in lines] == runs.metrics("unbroken")
    assert sorted({name.split("/")[2] for name in s3.names("run/checkpoints/")}) == [
        "step-00000002-microbatch-0002.damaged-1",
        "step-00000003-microbatch-0000",
        "step-00000004-microbatch-0000",
    ]
    assert "is finished" in runs.train("", 1, *settings)
    with pytest.raises(ductile.InputError, match="no-such-bucket"):
        runs.train("", 2, "output=s3://no-such-bucket/run")


@given(
    st.integers(1, 40),
    st.integers(1, 8),
    st.integers(1, 8),
    st.sampled_from([(1, None), ("all", None), (4, "balanced"), (2, (0, 2, 5)), (3, {0: "local", 1: (0, 0, 1, 5)})]),
)
def test_a_fitted_layout_is_valid_and_keeps_the_bits_if_any_does(ranks_there, tensor, replicas, experts):
    asked = Layout(tensor=tensor, replicas=replicas, expert=experts[0], owners=experts[1])
    fit = fit_layout(asked, ranks_there)
    resolve_owners(fit.layout, fit.ranks, {0: 5, 1: 5}, {})
    assert tensor % fit.layout.tensor == 0 and 0 <= ranks_there - fit.ranks < fit.layout.tensor * fit.layout.replicas
    assert ((fit.layout.tensor, fit.layout.replicas) == (tensor, replicas)) == (ranks_there >= tensor * replicas)
    assert (fit.notice is None) == ((fit.layout, fit.ranks) == (asked, ranks_there))


@given(*[st.integers(1, 4)] * 4, st.integers(1, 40))
def test_a_layout_is_fitted_with_spare_ranks_before_its_context_degree_falls(context, tensor, replicas, expert, there):
    fit = fit_layout(Layout(context=context, tensor=tensor, replicas=replicas, expert=expert), there)
    resolve_owners(fit.layout, fit.ranks, {0: 5}, {})
    assert 0 <= there - fit.ranks < fit.layout.context * fit.layout.tensor * fit.layout.replicas
    assert fit.layout.context == min(context, there // fit.layout.tensor)
    assert (fit.layout.context < context) == ("layout.context is" in (fit.notice or ""))


@pytest.mark.parametrize(
    ("states", "whom"),
    [
        (["waiting", "busy", None, None], "ranks 2, 3, which do not answer"),
        (["waiting", "busy", "failed"], "rank 2, which failed with X"),
        (["waiting", "busy", "busy"], "ranks 1, 2: rank 1 is in X"),
        (["waiting", "waiting"], "each other: all of them answer, so a connection between them is broken"),
    ],
)
def test_the_roll_call_blames_the_dead_before_the_busy(states, whom):
    assert judge([RollEntry(rank, state, "X") for rank, state in enumerate(states) if state], len(states)).whom == whom
