"""Starting local ranks through torch's elastic launcher."""

import logging
import os
import signal
import tempfile
import uuid
from collections.abc import Callable

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from ductile.errors import InputError
from ductile.training.job import Request, prepare
from ductile.training.reporter import Reporter
from ductile.training.run_folder import RunFolder
from ductile.training.signals import STOP_SIGNALS
from ductile.training.worker import Outcome, finished_line, quieten_libraries, work
from ductile.transport.process import choose_device

MAX_LOCAL_RANKS = 256
_GRACE_SECONDS = 600  # between passing a signal on and killing a rank that is still saving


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
        job = prepare(request, ranks, choose_device(request.recipe.device, ranks))
    if job.finished:
        make_reporter().say(finished_line(job))
        return Outcome()
    del job
    return _launch(request, ranks, make_reporter)


def _launch(request: Request, ranks: int, make_reporter: Callable[[], Reporter]) -> Outcome:
    logging.disable(logging.ERROR)  # the launcher narrates every signal and exit; the outcome says it in one line
    with tempfile.TemporaryDirectory(prefix="ductile-") as logs:
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=ranks,
            run_id=uuid.uuid4().hex,
            rdzv_backend="c10d",
            rdzv_endpoint="localhost:0",
            local_addr="localhost",
            max_restarts=0,
            logs_specs=DefaultLogsSpecs(logs),
        )
        # Set as attributes, which older releases of torch ignore.
        config.signals_to_handle = ",".join(number.name for number in (*STOP_SIGNALS, signal.SIGHUP, signal.SIGQUIT))
        config.shutdown_timeout = _GRACE_SECONDS
        try:
            return elastic_launch(config, work)(request, make_reporter)[0]
        except SignalException as error:
            return Outcome(128 + error.sigval)
        except ChildFailedError as error:
            rank, failure = error.get_first_failure()
            details = (
                failure.message["extraInfo"]["py_callstack"] if isinstance(failure.message, dict) else failure.message
            )
            return Outcome(
                1, f"rank {rank} failed. Run the same command to go on from the newest checkpoint.\n{details}"
            )
