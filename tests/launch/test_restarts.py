"""When the launcher starts its ranks again, and what it makes of how they ended."""

import signal
from unittest import mock

import pytest

from ductile.launch import start
from ductile.launch.attempt import HEAP_SETTINGS, attempt
from ductile.launch.mailbox import Mailbox
from ductile.recipe.parser import read_recipe
from ductile.training.job import Request
from ductile.training.outcome import Outcome
from tests.support.runs import Lines, Runs

FAULT = Outcome(1, "rank 1 failed", retry=True)


def test_a_new_checkpoint_gives_a_job_its_restarts_back(tmp_path, monkeypatch):
    newest = [None, None, None, "step 3", "step 3", "step 3"]  # at the start, and after each attempt
    monkeypatch.setattr(start.History, "newest", mock.Mock(side_effect=newest))
    monkeypatch.setattr(start, "attempt", lambda *_: FAULT)
    request, reporter = Request(read_recipe(Runs(None, tmp_path, "model").recipe)), Lines()
    outcome = start._keep_running(request, 2, 2, reporter)
    assert reporter.lines == [f"rank 1 failed. Starting again, {count} of 2" for count in (1, 2, 1, 2)]
    assert (outcome.code, "That was after 2 restarts" in outcome.message) == (1, True)


@pytest.fixture
def popen(monkeypatch):
    """Ranks that have been killed by the time that the launcher first looks."""
    monkeypatch.setattr("ductile.launch.attempt.Popen", popen := mock.Mock())
    popen.return_value.poll.return_value = -signal.SIGKILL
    return popen


@pytest.mark.parametrize("signalled", [None, "launcher", "rank"])
def test_a_death_is_not_retried_once_any_process_has_had_a_stop_signal(popen, tmp_path, monkeypatch, signalled):
    monkeypatch.setattr(Mailbox, "new", lambda mailbox=Mailbox.new(): mailbox)  # noqa: B008
    if signalled == "rank":
        Mailbox.new().note("signal")
    outcome = attempt(2, tmp_path, 600, [signal.SIGTERM] * (signalled == "launcher"))
    assert outcome == Outcome(1, "rank 0 was killed by SIGKILL", retry=not signalled)


def test_a_stop_signal_before_training_ends_the_job_with_its_code(popen, tmp_path):
    popen.return_value.poll.return_value = -signal.SIGTERM
    assert attempt(2, tmp_path, 600, []) == Outcome(128 + signal.SIGTERM)


@pytest.mark.parametrize("own", [None, "glibc.malloc.hugetlb=0"])
def test_ranks_get_a_tuned_heap_unless_the_user_has_set_one(popen, tmp_path, monkeypatch, own):
    monkeypatch.setenv("GLIBC_TUNABLES", own) if own else monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    attempt(1, tmp_path, 600, [])
    assert popen.call_args.kwargs["env"]["GLIBC_TUNABLES"] == (own or HEAP_SETTINGS)


def test_ranks_that_have_started_are_ended_if_another_cannot_start(popen, tmp_path):
    popen.side_effect = [first := mock.Mock(), BlockingIOError()]
    with pytest.raises(BlockingIOError):
        attempt(2, tmp_path, 600, [])
    first.kill.assert_called_once()
