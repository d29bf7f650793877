"""What is said after running out of memory, and what the launcher does about it, for settings that need a GPU."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from ductile.errors import InputError
from ductile.launch import oom_killer, start
from ductile.parallel.replicas.reduction import ReductionFailure
from ductile.recipe.parser import read_recipe
from ductile.training.job import Request
from ductile.training.outcome import Outcome
from ductile.training.shortage import LOADING, MICROBATCH, MemorySettings, Shortage
from tests.support.runs import Lines, Runs

GPUS = MemorySettings(False, "none", ("recompute", "offload"), True, 8, 8, 1, 1, False, True, True, loaded=True)
LEANEST = replace(GPUS, recompute="offload", offload="all")
CUDA = (
    "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 3 has a total capacity of 79.10 GiB of which 512.00 MiB is "
    "free. Including non-PyTorch memory, this process has 78.58 GiB memory in use."
)


def test_the_message_has_the_allocators_figures_and_every_leaner_level():
    shortage = Shortage.behind(torch.OutOfMemoryError(CUDA), 3, replace(GPUS, recompute="selective", micro_rows=2))
    assert shortage.message() == (
        "rank 3 ran out of GPU memory (it asked for 2.00 GiB, and 512.00 MiB was free), with recompute: selective and "
        "offload: none. To need less and keep the bits, set recompute to true or offload; or set offload to optimizer "
        "or all; or set prefetch to false; or use more GPUs. Otherwise lower batch.micro_rows, lower data.max_length "
        "or raise layout.context"
    )


@pytest.mark.parametrize(
    ("shortage", "named", "left_out"),
    [
        (Shortage(0, "GPU", LEANEST, MICROBATCH), "data.max_length", ["set recompute", "set offload", "micro_rows"]),
        (Shortage(0, "GPU", GPUS, "in the optimizer step"), "set offload", ["set recompute", "max_length"]),
        (Shortage(0, "GPU", GPUS, "in an evaluation"), "data.max_length", ["set recompute"]),
        (Shortage(0, "GPU", replace(GPUS, keep_gathered=True), LOADING), "set offload", ["set recompute", "keep_g"]),
        (Shortage(0, "host", LEANEST), "set offload to none or optimizer; or set recompute to true", ["more GPUs"]),
        (Shortage(0, "host", GPUS), "checkpoint.background", ["set offload", "set recompute"]),
    ],
)
def test_only_keys_that_can_still_help_are_named(shortage, named, left_out):
    assert named in shortage.message()
    assert [words for words in left_out if words in shortage.message()] == []


def test_a_reduction_between_replicas_that_failed_for_memory_is_a_shortage():
    assert (
        Shortage.behind(ReductionFailure(f"stage 0 failed: {CUDA}", None), 1, GPUS).message().startswith("a rank ran")
    )
    assert Shortage.behind(ReductionFailure("stage 0 failed: connection reset", None), 1, GPUS) is None


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Attempts that end in these shortages and then succeed. Gives the outcome, each `too_large`, and what was said."""

    def run(*shortages, choice=(True, "optimizer"), saving=False):
        requests, endings = [], [Outcome(1, each.message(), True, shortage=each) for each in shortages] + [Outcome()]

        def prepare(request, *_):
            if choice is None:
                raise InputError("nothing fits")
            return SimpleNamespace(recipe=SimpleNamespace(recompute=choice[0], offload=choice[1]))

        def attempt(ranks, path, *_):
            requests.append(start.take_over(Request, path))
            return endings.pop(0)

        monkeypatch.setattr(start, "prepare", prepare)
        monkeypatch.setattr(start, "attempt", attempt)
        monkeypatch.setattr(start.History, "newest", lambda _: saving and len(requests))
        request, said = Request(read_recipe(Runs(None, tmp_path, "model").recipe)), Lines()
        return start._keep_running(request, 2, 1, said), [each.too_large for each in requests], said.lines

    return run


def test_where_no_activations_are_held_every_level_of_recompute_is_ruled_out(launch):
    outcome, too_large, said = launch(Shortage(0, "GPU", replace(GPUS, recompute=True), "in the optimizer step"))
    assert (outcome, too_large) == (Outcome(), [(), ((True, "none"), ("offload", "none"))])
    assert said == [
        "rank 0 ran out of GPU memory in the optimizer step, with recompute: true and offload: none. "
        "Starting again with recompute: true and offload: optimizer"
    ]


@pytest.mark.parametrize(
    ("shortage", "choice"),
    [
        (Shortage(0, "host", replace(GPUS, offload="optimizer")), (True, "all")),
        (Shortage(0, "GPU", replace(GPUS, automatic=("recompute",)), "in an evaluation"), (True, "none")),
        (Shortage(0, "GPU", GPUS, MICROBATCH), None),
    ],
    ids=["leaner is the wrong way", "the key that helps is explicit", "the plan has nothing left"],
)
def test_a_job_is_not_started_again_in_vain(launch, shortage, choice):
    assert launch(shortage, choice=choice) == (Outcome(1, shortage.message()), [()], [])


@pytest.mark.parametrize("saving", [False, True])
@pytest.mark.parametrize("shortage", [Shortage(0, "host", GPUS, killed=True), Shortage(0, "GPU", LEANEST, MICROBATCH)])
def test_with_nothing_leaner_it_is_a_fault_like_any_other_if_the_job_had_saved(launch, shortage, saving):
    outcome, too_large, _ = launch(shortage, saving=saving)
    assert (outcome.code, too_large) == ((0, [(), ()]) if saving else (1, [()]))


def test_an_old_kill_by_the_kernel_does_not_explain_a_ranks_death(monkeypatch):
    now, count = [0.0], [5]
    monkeypatch.setattr(oom_killer, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(oom_killer, "kill_count", lambda: count[0])
    killer = oom_killer.OomKiller()
    assert not killer.has_just_killed()
    now[0], count[0] = 2.0, 6
    killer.look()
    assert killer.has_just_killed()
    now[0] = 3600.0
    assert not killer.has_just_killed()
