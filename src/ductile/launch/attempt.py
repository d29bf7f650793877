"""Starting local ranks once, and supervising them until all have ended.

torch's elastic agent is not used. It kills the survivors 30 s after a death, whatever the grace period, which may be in
the middle of a rescue checkpoint. It also cannot tell bad input from a hardware fault.
"""

import os
import signal
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from subprocess import Popen

from ductile.launch.mailbox import Mailbox
from ductile.launch.oom_killer import OomKiller
from ductile.training.outcome import Outcome
from ductile.training.shortage import LOADING, MemorySettings, Shortage
from ductile.training.signals import stop_signals
from ductile.training.watchdog import out_of_grace

# Huge pages for the heap save a CPU rank about a tenth of its time. glibc's caches of small freed blocks are off,
# because those blocks keep the holes between tensors from merging, which adds a half to a mixture of experts' memory.
HEAP_SETTINGS = "glibc.malloc.hugetlb=1:glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
_POLL_SECONDS = 0.02
_DIAGNOSIS_SECONDS = 10


def attempt(ranks: int, request: Path, grace: float, signals: list[int], verb: str = "rank") -> Outcome:
    """Run the hidden subcommand `verb` on that many ranks, and return how the job ended. No rank outlives the call.

    The caller appends the signals that it receives to `signals`, and the first is forwarded to the ranks.
    """
    mailbox, killer = Mailbox.new(), OomKiller()
    processes: dict[int, Popen[bytes]] = {}
    try:
        for rank in range(ranks):
            processes[rank] = _start_rank(rank, ranks, verb, request, mailbox.port)
        ended = _supervise(processes, mailbox, killer, grace, signals)
    finally:
        for process in processes.values():
            process.kill()
        for process in processes.values():
            process.wait()
    outcomes = {rank: mailbox.outcome(rank) for rank in processes}
    for rank, code in ended.items():
        if code == -signal.SIGKILL and outcomes[rank] is None and killer.has_just_killed():
            outcomes[rank] = _killed_for_memory(rank, mailbox.read(MemorySettings, "memory"))
    outcome = _job_outcome(ended, outcomes, grace)
    if outcome.retry and (signals or mailbox.has("signal")):
        return Outcome(1, outcome.message)
    return outcome


def _start_rank(rank: int, ranks: int, verb: str, request: Path, port: int) -> Popen[bytes]:
    environment = {
        "GLIBC_TUNABLES": HEAP_SETTINGS,  # glibc reads it only when a process starts. The user's own value wins.
        **os.environ,
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "MASTER_ADDR": "localhost",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",  # The launcher hosts the store, so rank 0 must not start one.
    }
    command = [sys.executable, "-P", "-m", "ductile", verb, str(request), str(os.getpid())]
    # In its own session, a rank gets a terminal's Ctrl-C only from the launcher, which then knows not to restart it.
    return Popen(command, env=environment, start_new_session=True)


def _supervise(
    processes: Mapping[int, Popen[bytes]], mailbox: Mailbox, killer: OomKiller, grace: float, signals: list[int]
) -> dict[int, int]:
    """Wait until every rank has ended, is reported as silent, or is out of time. Returns exit codes, earliest first."""
    ended: dict[int, int] = {}
    silent: set[int] = set()
    deadline, forwarded = float("inf"), False
    while (now := time.monotonic()) < deadline and processes.keys() - ended.keys() - silent:
        if signals and not forwarded:
            forwarded, deadline = True, min(deadline, now + grace)
            for process in processes.values():
                process.send_signal(signals[0])
        for rank, process in processes.items():
            if rank not in ended and (code := process.poll()) is not None:
                ended[rank], outcome = code, mailbox.outcome(rank)
                silent.update(outcome.silent if outcome else ())
                if mailbox.has("rescue") or (outcome and not outcome.retry):
                    deadline = min(deadline, now + grace)
                else:  # The others have nothing to save. They get time only if one of them is to name the cause.
                    deadline = min(deadline, now + (_DIAGNOSIS_SECONDS if outcome else 0))
        killer.look()
        time.sleep(_POLL_SECONDS)
    return ended


def _killed_for_memory(rank: int, settings: MemorySettings | None) -> Outcome:
    """The report that the rank could not make itself."""
    during = LOADING if settings and not settings.loaded else None
    return Outcome(1, retry=True, shortage=Shortage(rank, "host", settings, during, killed=True))


def _job_outcome(ended: Mapping[int, int], outcomes: Mapping[int, Outcome | None], grace: float) -> Outcome:
    """Combine the ranks' exit codes and reports. A rank that ended without a report is taken to be the cause."""
    reported = [outcome for outcome in outcomes.values() if outcome]
    if final := [outcome for outcome in reported if not outcome.retry]:
        return next((outcome for outcome in final if outcome.message), final[0])
    if not ended:
        return Outcome(1, out_of_grace(grace))
    rescued = next((outcome.rescued for outcome in reported if outcome.rescued), None)
    if shortage := next((outcome.shortage for outcome in reported if outcome.shortage), None):
        return Outcome(1, sentences(shortage.message(), rescued), retry=True, rescued=rescued, shortage=shortage)
    cause = next((outcome.message for outcome in reported if outcome.message), "the ranks lost contact")
    for rank, code in ended.items():
        if outcomes[rank] is None:
            if -code in stop_signals():  # A stop signal kills a rank only before training has begun.
                return Outcome(128 - code)
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with the code {code}"
            cause = f"rank {rank} {how}"
            break
    return Outcome(1, sentences(cause, rescued), retry=True)


def sentences(*texts: str | None) -> str:
    return ". ".join(filter(None, texts))
