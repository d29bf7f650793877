"""What a rank finds out about the torchrun that started it."""

import os
import subprocess
import sys
import time

import pytest

from ductile.launch.elastic import launcher_age, launcher_is_elastic


@pytest.fixture
def torchrun(monkeypatch):
    """Starts an idle process with these arguments, which this one then takes for its launcher."""
    started = []

    def start(*arguments):
        command = [sys.executable, "-S", "-c", "print(flush=True); input()", *arguments]
        started.append(process := subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        process.stdout.readline()
        monkeypatch.setattr(os, "getppid", lambda: process.pid)
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", "run")

    yield start
    for process in started:
        process.communicate(b"\n")


@pytest.mark.parametrize(
    ("arguments", "variables", "elastic"),
    [
        (["--nnodes", "2"], {}, False),
        (["--nnodes", "2:8"], {}, True),
        (["--nnodes=12:16"], {}, True),
        ([], {"PET_NNODES": "2:8"}, True),
        (["--nnodes=2"], {"TORCHELASTIC_MAX_RESTARTS": "3"}, True),
    ],
)
def test_torchrun_is_elastic_with_a_range_of_hosts_or_with_restarts(
    torchrun, monkeypatch, arguments, variables, elastic
):
    torchrun(*arguments)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert launcher_is_elastic() == elastic


def test_the_launchers_age_counts_from_torchruns_start(torchrun):
    assert launcher_age() == 0
    before = time.time()
    torchrun()
    assert 0 < launcher_age() < time.time() - before + 2  # Linux gives its boot time in whole seconds.
