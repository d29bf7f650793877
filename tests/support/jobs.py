"""The `ductile` command as a real process with real ranks, which a test can watch and send signals to. Linux only."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

from tests.support.forks import PRELOADED, ForkServer, run_module

DUCTILE = [sys.executable, "-m", "ductile"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
DEADLINE_SECONDS = 240
_LAUNCHERS = "ductile.launch.attempt", "torch.distributed.elastic.multiprocessing.subprocess_handler.subprocess_handler"


class Job:
    def __init__(self, command, output=None, environment=None, *, cold=False, plant=None, stdout=None):
        """The job and its ranks are forks of a preloaded server. With `cold`, each starts a fresh interpreter.

        A forked job first calls `plant`, and its ranks inherit what that patches. `stdout` is a file descriptor.
        """
        self.output = output and Path(output)
        self._logs = tempfile.TemporaryFile("a+"), tempfile.TemporaryFile("a+")  # noqa: SIM115
        self._seen = set()
        command = [*map(str, command), *([f"output={output}"] if output else [])]
        environment = os.environ | (environment or {})
        streams = {"stdout": stdout or self._logs[0].fileno(), "stderr": self._logs[1].fileno()}
        if cold:
            assert plant is None
            self.process = subprocess.Popen(command, env=environment, preexec_fn=_heed_sigint, **streams)
        else:
            self.process = PRELOADED.fork(_run_job, command, plant, environment=environment, **streams)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pid in (*self.ranks().values(), *self._seen):
            if is_alive(pid):
                send(pid, signal.SIGKILL)
        self.process.kill()
        self.process.wait()
        self._texts = self.out, self.err
        for log in self._logs:
            log.close()

    out = property(lambda self: self._read(0))
    err = property(lambda self: self._read(1))

    def _read(self, which):
        log = self._logs[which]
        return self._texts[which] if log.closed else os.pread(log.fileno(), 1 << 26, 0).decode(errors="replace")

    def ranks(self):
        """Process ids by rank."""
        found = {}
        with suppress(OSError):
            for pid in Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text().split():
                with suppress(OSError):
                    variables = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
                    names = [*variables, Path(f"/proc/{pid}/comm").read_bytes()] if is_alive(pid) else []
                    if b"rescue.writer" in Path(f"/proc/{pid}/cmdline").read_bytes():  # A forked launcher adopts them.
                        continue
                    found |= {int(name[5:]): int(pid) for name in names if name.startswith((b"RANK=", b"rank-"))}
        self._seen |= {*found.values()}
        return found

    def steps(self):
        """The step of each complete line in the metrics."""
        with suppress(FileNotFoundError):
            lines = (self.output / "metrics.jsonl").read_text().splitlines(keepends=True)
            return [json.loads(line)["step"] for line in lines if line.endswith("\n")]
        return []

    def starts(self):
        """How often this job's ranks have begun to train."""
        return self.out.count(" parameters in ")

    def until(self, condition, poll=0.02):
        deadline = time.monotonic() + DEADLINE_SECONDS
        while not condition():
            assert self.process.poll() is None, f"the job ended with {self.process.returncode}:\n{self.out}{self.err}"
            assert time.monotonic() < deadline, f"the job hangs:\n{self.out}{self.err}"
            time.sleep(poll)

    def until_it_trains(self, starts=1, steps=1):
        """Wait until the ranks have started that often, and have then finished that many steps."""
        self.until(lambda: self.starts() >= starts)
        wanted = len(self.steps()) + steps
        self.until(lambda: len(self.steps()) >= wanted)

    def wait(self):
        """The exit code. No rank may be left."""
        self.ranks()
        try:
            code = self.process.wait(DEADLINE_SECONDS)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"the job hangs:\n{self.out}{self.err}") from None
        deadline = time.monotonic() + 60
        while any(map(is_alive, self._seen)):
            assert time.monotonic() < deadline, "a rank has outlived its launcher"
            time.sleep(0.02)
        return code


def run(command, environment=None, **options):
    """Run a `Job` to its end. Returns its exit code, standard output and standard error."""
    with Job(command, environment=environment, **options) as job:
        return job.wait(), job.out, job.err


def _heed_sigint():
    """A shell's background jobs ignore it, and so would their children."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def _run_job(connection, command, plant):
    connection.close()
    if plant:
        plant()
    server = ForkServer.from_this_process()  # The launcher cannot fork later, when it has threads and a store.

    def fork_rank(args, env, start_new_session, stdout=None, stderr=None):
        assert stdout is stderr is None
        return server.fork(_run_rank, args, start_new_session, environment=env)

    for launcher in _LAUNCHERS:
        mock.patch(f"{launcher}.Popen", fork_rank).start()
    run_module(command)


def _run_rank(connection, command, new_session):
    if new_session:
        os.setsid()
    run_module(command)


def forking_ranks():
    """A context in which a launcher in the tests' own process takes its ranks from the preloaded server."""

    def fork_rank(args, env, start_new_session):
        return PRELOADED.fork(_run_foster_rank, args, start_new_session, environment=env)

    return mock.patch(f"{_LAUNCHERS[0]}.Popen", fork_rank)


def _run_foster_rank(connection, command, new_session):
    """The command's last argument names the parent that the rank ends with, which here is not the launcher."""
    _run_rank(connection, [*command[:-1], str(os.getppid())], new_session)


def send(pid, number):
    with suppress(ProcessLookupError):
        os.kill(pid, number)


def is_alive(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False
