"""Real jobs in which a rank runs out of memory."""

import os
import signal
from functools import partial
from unittest import mock

import pytest
import torch

import ductile
from ductile.launch import oom_killer
from ductile.parallel.round import Round
from ductile.run.journal import read_starts
from ductile.training.trainer import Trainer
from tests.support.jobs import DUCTILE, TORCHRUN, Job
from tests.support.runs import assert_same_run

SAVING = "checkpoint={every_steps: 1, background: false}"


def allocate_too_much():
    torch.empty(2**60, dtype=torch.uint8)


def be_killed(counter):
    """As the kernel does, count the kill first."""
    counter.write_text(f"oom 0\noom_kill {oom_killer.kill_count() + 1}\n")
    os.kill(os.getpid(), signal.SIGKILL)


def plant_faults(faults, counter=None):
    """`faults` has, by level of recompute, when the last rank fails: after which step, and in which pass."""
    trainers, plain = [], Trainer.load
    mock.patch.object(Trainer, "load", lambda self: (trainers.append(self), check("load"), plain(self))).start()
    mock.patch.multiple(oom_killer, _COUNTERS={}, _HOST_COUNTER=str(counter)).start()

    def check(where):
        trainer = trainers[-1]
        step, its_pass = faults.get(trainer.job.recipe.recompute, (None, None))
        if its_pass == where and trainer.position.step >= step and trainer.group.rank == trainer.group.world - 1:
            be_killed(counter) if counter else allocate_too_much()

    for method, where in (("enter", "forward"), ("leave", "backward")):

        def faulty(self, index, *rest, where=where, method=getattr(Round, method)):  # noqa: B008
            if index == 2:
                check(where)
            return method(self, index, *rest)

        mock.patch.object(Round, method, faulty).start()


def train(runs, faults, *arguments, counter=None, launcher=DUCTILE):
    command = [*launcher, "train", runs.recipe, SAVING, *arguments]
    with Job(command, runs.folder / "run", plant=partial(plant_faults, faults, counter)) as job:
        job.wait()
    return job


def test_a_job_starts_again_one_level_leaner_without_using_a_restart_and_ends_on_the_same_bytes(runs):
    job = train(runs, {False: (1, "forward"), "selective": (3, "backward")}, "--ranks", 2, "--max-restarts", 0)
    assert job.process.returncode == 0, job.err
    what = f"rank 1 ran out of host memory in a microbatch (it asked for {2**60} bytes), with recompute:"
    lines = [f"{what} false. Starting again with recompute: selective"]
    lines += [f"{what} selective. Starting again with recompute: true"]
    assert job.err.splitlines() == [f"ductile: {line}" for line in lines]
    starts = read_starts(str(runs.folder / "run"))
    assert [(start.step, [n for n in start.notices if n in lines]) for start in starts] == [
        (0, []),
        (1, lines[:1]),
        (3, lines),
    ]
    runs.train_once("unbroken", 1)
    assert_same_run(runs, "run")


def test_an_explicit_level_is_kept_and_one_line_names_what_helps(runs):
    job = train(runs, {"selective": (0, "backward")}, "recompute=selective", "--ranks", 2)
    assert (job.process.returncode, job.starts(), job.err.count("\n")) == (1, 1, 1)
    assert "with recompute: selective. To need less and keep the bits, set recompute to true, " in job.err


@pytest.mark.slow
def test_with_replicas_it_goes_on_from_the_rescued_step(runs):
    settings = "layout.replicas=2", "checkpoint.every_steps=null"
    job = train(runs, {False: (2, "backward")}, *settings, "--ranks", 2, "--max-restarts", 0)
    assert job.process.returncode == 0, job.err
    assert job.err.endswith("false. The survivors saved step 2. Starting again with recompute: selective\n")
    runs.train_once("unbroken", 2, *settings)
    assert_same_run(runs, "run")


@pytest.mark.slow
def test_a_rank_that_the_kernel_kills_counts_too_until_nothing_is_leaner(runs):
    faults = {False: (1, "forward"), "selective": (1, "forward"), True: (1, "forward")}
    job = train(runs, faults, "--ranks", 2, counter=runs.folder / "counter")
    *restarts, last = job.err.splitlines()
    assert [line.rpartition(": ")[2] for line in restarts] == ["selective", "true"]
    assert last.startswith(
        "ductile: rank 1 was killed by the kernel when its host ran out of memory, with recompute: t"
    )
    assert (job.process.returncode, job.starts(), "set recompute" in last) == (1, 3, False)


@pytest.mark.slow
def test_no_level_of_recompute_is_tried_for_a_model_that_cannot_be_loaded(runs):
    job = train(runs, {False: (0, "load")}, "--ranks", 2)
    assert (job.process.returncode, job.err.count("\n")) == (1, 1)
    assert "while loading the model" in job.err and job.err.endswith("keep the bits, use more hosts\n")


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [DUCTILE, [*TORCHRUN, "--standalone", "--nproc-per-node=2", "-m", "ductile"]])
def test_alone_or_under_torchrun_it_is_said_once_without_our_traceback(runs, launcher):
    job = train(runs, {False: (1, "forward")}, launcher=launcher)
    assert (job.process.returncode, job.starts(), job.err.count("ran out of host memory")) == (1, 1, 1)
    assert "set recompute to selective or true" in job.err and "allocate_too_much" not in job.err


def test_from_python_the_error_keeps_its_type_and_gets_a_note(runs):
    with (
        mock.patch.object(Round, "leave", side_effect=MemoryError),
        pytest.raises(MemoryError, match="set recompute to selective or true"),
    ):
        ductile.train(runs.recipe)
