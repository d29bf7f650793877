"""A pytest plugin that notes each test's outcome as it comes, and replaces a worker whose CUDA context is broken."""

import os
from contextlib import suppress

import pytest
import torch

from benchmarks.gpu.findings import note

_REASON_CHARACTERS = 2500


def _is_worker() -> bool:
    return "PYTEST_XDIST_WORKER" in os.environ


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.failed and not _is_worker():
        note(name=report.nodeid, outcome="failed", seconds=0.0, reason=report.longreprtext[-_REASON_CHARACTERS:])


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if not _is_worker() and (report.when == "call" or not report.passed):
        skipped = isinstance(report.longrepr, tuple)  # of a file, a line and a message
        reason = report.longrepr[2] if skipped else report.longreprtext[-_REASON_CHARACTERS:]
        note(name=report.nodeid, outcome=report.outcome, seconds=round(report.duration, 1), reason=reason)


@pytest.hookimpl(trylast=True)
def pytest_runtest_logfinish() -> None:
    """After an illegal memory access every later test of the process would fail too. xdist starts another."""
    if _is_worker() and torch.cuda.is_initialized():
        with suppress(RuntimeError):
            return torch.cuda.synchronize()
        os._exit(1)
