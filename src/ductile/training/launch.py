"""Starting local ranks through torch's elastic launcher.

The launcher hides its workers' exit codes. So it leaves them the request in a folder, and rank 0 leaves its outcome
there.
"""

import ctypes
import json
import logging
import os
import signal
import sys
import tempfile
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from ductile.errors import InputError
from ductile.state.schema import from_json, to_json
from ductile.training.job import Request, prepare
from ductile.training.reporter import Reporter
from ductile.training.run_folder import RunFolder
from ductile.training.signals import stop_signals
from ductile.training.worker import Outcome, finished_line, quieten_libraries, work
from ductile.transport.process import choose_device

MAX_LOCAL_RANKS = 256
HUGE_PAGES = "glibc.malloc.hugetlb=1"
_GRACE_SECONDS = 600  # between passing a signal on and killing a rank that is still saving
_REQUEST, _OUTCOME = "request.json", "outcome.json"
_PR_SET_PDEATHSIG = 1


def run(request: Request, ranks: int | None, make_reporter: Callable[[], Reporter]) -> Outcome:
    """Train on `ranks` local ranks; or, with None, as the only rank or as one that torchrun started."""
    if ranks is not None and "TORCHELASTIC_RUN_ID" in os.environ:
        raise InputError("torchrun has already started the ranks. Leave --ranks out")
    if ranks is not None and not 1 <= ranks <= MAX_LOCAL_RANKS:
        raise InputError(f"--ranks must be from 1 to {MAX_LOCAL_RANKS}, not {ranks}")
    if ranks is None or ranks == 1:
        return work(request, make_reporter)

    # Refuse bad input once, here, and download once, before there are several processes to do both.
    quieten_libraries()
    with RunFolder(request.recipe.output) as folder:
        folder.claim()
        job = prepare(request, ranks, choose_device(request.recipe.device, ranks), make_reporter().watch)
    if job.finished:
        make_reporter().say(finished_line(job))
        return Outcome()
    del job
    with tempfile.TemporaryDirectory(prefix="ductile-") as mailbox:
        return _launch(request, ranks, Path(mailbox))


def serve(mailbox: Path, make_reporter: Callable[[], Reporter]) -> None:
    """What each launched process does."""
    if sys.platform == "linux":  # if the launcher is killed, save and stop as for any other signal
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    outcome = work(from_json(Request, json.loads((mailbox / _REQUEST).read_text())), make_reporter)
    if os.environ["RANK"] == "0":
        with suppress(FileNotFoundError):
            (mailbox / _OUTCOME).write_text(json.dumps(to_json(outcome)))


def _launch(request: Request, ranks: int, mailbox: Path) -> Outcome:
    (mailbox / _REQUEST).write_text(json.dumps(to_json(request)))
    # Huge pages for the heap, which save a CPU rank about a tenth of its time. glibc reads this only at start-up.
    os.environ.setdefault("GLIBC_TUNABLES", HUGE_PAGES)
    logging.disable(logging.ERROR)  # the launcher narrates every signal and exit; the outcome says it in one line
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=ranks,
        run_id=uuid.uuid4().hex,
        rdzv_backend="c10d",
        rdzv_endpoint="localhost:0",
        local_addr="localhost",
        max_restarts=0,
        logs_specs=DefaultLogsSpecs(str(mailbox)),
    )
    # Set as attributes, which older releases of torch ignore.
    config.signals_to_handle = ",".join(number.name for number in (*stop_signals(), signal.SIGQUIT))
    config.shutdown_timeout = _GRACE_SECONDS
    outcome = Outcome(1, "the ranks ended without a result")
    try:
        elastic_launch(config, sys.executable)("-P", "-m", "ductile", "rank", str(mailbox))
    except SignalException as error:
        outcome = Outcome(128 + error.sigval)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        how = f"was killed by {failure.signal_name()}" if failure.exitcode < 0 else "failed"
        outcome = Outcome(1, f"rank {rank} {how}. Run the same command to go on from the newest checkpoint")
    with suppress(FileNotFoundError, ValueError):
        outcome = from_json(Outcome, json.loads((mailbox / _OUTCOME).read_text()))
    return outcome
