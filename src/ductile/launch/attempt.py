"""Starting local ranks once, and seeing all of them to their end.

They are started by torch's elastic launcher, but not watched by its agent. Whatever the grace, that kills the survivors
30 s after a death, which may be in the middle of a rescue; and it cannot tell bad input from a fault.
"""

import logging
import os
import signal
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from subprocess import Popen
from typing import Any

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

from ductile.launch.mailbox import Mailbox
from ductile.training.outcome import Outcome
from ductile.training.signals import stop_signals
from ductile.training.watchdog import out_of_grace

# Small freed blocks that glibc keeps aside pin the holes between tensors. That added a half to a mixture's memory.
HEAP_SETTINGS = "glibc.malloc.hugetlb=1:glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
_POLL_SECONDS = 0.02
_LAST_WORDS_SECONDS = 10


def attempt(ranks: int, request: Path, grace: float, signals: list[int], verb: str = "rank") -> Outcome:
    """`signals` is the list of those that the launcher receives. `verb` is the hidden command that the ranks run."""
    mailbox = Mailbox.new()
    processes = _start(ranks, verb, request, mailbox.port)
    try:
        ended = _supervise(processes, mailbox, grace, signals)
    finally:
        for process in processes.values():
            process.kill()
        for process in processes.values():
            process.wait()
    outcome = _judge(ended, {rank: mailbox.outcome(rank) for rank in processes}, grace)
    if outcome.retry and (signals or mailbox.has("signal")):
        return Outcome(1, outcome.message)
    return outcome


def _start(ranks: int, verb: str, request: Path, port: int) -> dict[int, Popen[bytes]]:
    # Huge pages for the heap, which save a CPU rank about a tenth of its time. glibc reads this only at start-up.
    os.environ.setdefault("GLIBC_TUNABLES", HEAP_SETTINGS)
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    shared = {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    shared |= {"MASTER_ADDR": "localhost", "MASTER_PORT": str(port)}
    command = "-P", "-m", "ductile", verb, str(request), str(os.getpid())
    handlers = {number: signal.getsignal(number) for number in (*stop_signals(), signal.SIGHUP, signal.SIGQUIT)}
    os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = "SIGQUIT"  # It puts its own handlers on these, which raise.
    try:
        context: Any = start_processes(
            "ductile",
            sys.executable,
            args=dict.fromkeys(range(ranks), command),
            envs={rank: shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)},
            logs_specs=DefaultLogsSpecs(str(request.parent)),
        )
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return {rank: handler.proc for rank, handler in context.subprocess_handlers.items()}


def _supervise(
    processes: Mapping[int, Popen[bytes]], mailbox: Mailbox, grace: float, signals: list[int]
) -> dict[int, int]:
    """Until no rank is worth waiting for. Returns the exit codes of those that ended, in that order."""
    ended: dict[int, int] = {}
    silent: set[int] = set()
    deadline, passed_on = float("inf"), False
    while (now := time.monotonic()) < deadline and processes.keys() - ended.keys() - silent:
        if signals and not passed_on:
            passed_on, deadline = True, min(deadline, now + grace)
            for process in processes.values():
                process.send_signal(signals[0])
        for rank, process in processes.items():
            if rank not in ended and (code := process.poll()) is not None:
                ended[rank], outcome = code, mailbox.outcome(rank)
                silent.update(outcome.silent if outcome else ())
                if mailbox.has("rescue") or (outcome and not outcome.retry):
                    deadline = min(deadline, now + grace)
                else:  # There is nothing to save. Wait only for the one that names the cause.
                    deadline = min(deadline, now + (_LAST_WORDS_SECONDS if outcome else 0))
        time.sleep(_POLL_SECONDS)
    return ended


def _judge(ended: Mapping[int, int], outcomes: Mapping[int, Outcome | None], grace: float) -> Outcome:
    told = [outcome for outcome in outcomes.values() if outcome]
    if settled := [outcome for outcome in told if not outcome.retry]:
        return next((outcome for outcome in settled if outcome.message), settled[0])
    if not ended:
        return Outcome(1, out_of_grace(grace))
    cause = next((outcome.message for outcome in told if outcome.message), "the ranks lost contact")
    for rank, code in ended.items():
        if outcomes[rank] is None:
            if -code in stop_signals():  # It had not begun to train.
                return Outcome(128 - code)
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with the code {code}"
            cause = f"rank {rank} {how}"
            break
    rescued = [outcome.rescued for outcome in told if outcome.rescued][:1]
    return Outcome(1, ". ".join([cause, *rescued]), retry=True)
