"""The standby writer: a process that holds a snapshot of a rank's last step, and writes it if the rank is killed.

It has a session of its own, so torchrun's signals to the rank's process group do not reach it. It uses no GPU, and
imports torch only if it has to write.
"""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from typing import IO

from ductile.errors import DuctileError
from ductile.files.location import Location, Remote, locate
from ductile.redaction import redact
from ductile.run.writers import Writers
from ductile.training.signals import stop_signals

_POLL_SECONDS = 0.05


def start_writer(snapshot: IO[bytes], run: Location, job: str, rank: int, deadline: float) -> subprocess.Popen[bytes]:
    """Start this rank's writer. It ends at `deadline`, by the monotonic clock, whether or not it has finished."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    if isinstance(run, Remote):  # The calling program may have configured the store in its own code.
        from fsspec.config import conf

        environment |= {f"FSSPEC_{name.upper()}": json.dumps(options, default=str) for name, options in conf.items()}
    request = json.dumps([snapshot.fileno(), str(run), job, rank, os.getpid(), deadline])
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, request],
        env=environment,
        stdin=subprocess.DEVNULL,
        pass_fds=[snapshot.fileno()],
        start_new_session=True,
    )


def warn(message: str) -> None:
    with suppress(OSError):  # Whatever read the job's output may have gone.
        print(f"ductile: {redact(message)}", file=sys.stderr, flush=True)


def _main(snapshot: int, run: str, job: str, rank: int, parent: int, deadline: float) -> None:
    if (seconds := deadline - time.monotonic()) <= 0:  # A host's processes share that clock.
        return
    for number in stop_signals():  # Slurm may signal every process of a job.
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # which ends the process even while it waits for storage
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.setitimer(signal.ITIMER_REAL, max(seconds, 1e-3))
    writers = Writers(locate(run))
    with writers.announcing(job, rank, standby=True):
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        writers.forget(job, rank, standby=False)

        from ductile.run.folder import RunFolder
        from ductile.training.rescue.snapshot import read_snapshot

        last = read_snapshot(snapshot)
        try:
            if last.write(RunFolder(run, job), deadline):
                warn(f"the ranks were killed while they saved. Their standby writers saved step {last.step}")
        except DuctileError as error:
            warn(f"the standby writer of rank {rank} could not save step {last.step}: {error}")


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
    os._exit(0)  # All files are synced, and Python's own shutdown would hold the snapshot's memory for longer.
