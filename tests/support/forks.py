"""Starting processes quickly. Importing torch and transformers takes seconds, so a server does it once, and forks.

A fork takes the environment, folder and output of whoever asks for it, as a subprocess would. It does not show what
only a fresh interpreter does: the imports, Python's shutdown, and a hash seed of its own.
"""

import ctypes
import gc
import importlib
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from tests.support.paths import ROOT

_PR_SET_CHILD_SUBREAPER = 36  # from Linux's prctl.h
_ENVIRONMENT = dict(os.environ)  # before any test has changed it, since libraries read it as they are imported
_MODULES = (
    "pytest",
    "ductile.cli.main",
    "ductile.check.launch",
    "torch.distributed.launcher.api",
    "transformers.models.auto.tokenization_auto",
    *(f"transformers.models.{kind}.modeling_{kind}" for kind in ("llama", "qwen3", "qwen3_moe", "deepseek_v3")),
)


def import_libraries():
    for name in _MODULES:
        importlib.import_module(name)


def import_bitsandbytes():
    """It imports torch's compiler, which would cost each rank that decodes NF4 five seconds."""
    import torch

    from ductile.kernels.cpu.bitsandbytes import import_quietly

    if torch.version.cuda is None:  # With a CUDA build it would touch the GPU.
        with suppress(ImportError):
            import_quietly()


class Fork:
    """A forked process, with the members of `Popen` that launchers use. `connection` leads to its function."""

    def __init__(self, connection, status):
        self.connection, self._status = connection, status
        self.pid, self.returncode = status.recv(), None

    def poll(self):
        if self.returncode is None:
            self.returncode = self._exit_code()
        return self.returncode

    def _exit_code(self):
        return self._status.recv() if self._status.poll() else None

    def wait(self, timeout=None):
        started = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - started > timeout:
                raise subprocess.TimeoutExpired(str(self.pid), timeout)
            time.sleep(0.005)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class _AdoptedFork(Fork):
    """A fork that has become a child of this process. Ranks must be, because they end with their parent."""

    def __init__(self, connection, status):
        super().__init__(connection, status)
        while True:
            with suppress(ChildProcessError):  # until the process between the server and the fork has gone
                self.poll()
                return
            time.sleep(0.001)

    def _exit_code(self):
        pid, status = os.waitpid(self.pid, os.WNOHANG)
        return os.waitstatus_to_exitcode(status) if pid else None


class ForkServer:
    """It starts at its first use, calls each of `preparations`, and ends with the process that started it.

    The preparations must not start a thread pool or touch a real GPU, since neither survives a fork.
    """

    def __init__(self, *preparations):
        self._preparations, self._socket, self._adopts = preparations, None, False

    @classmethod
    def from_this_process(cls):
        """A server that is a copy of this process as it is now, and whose forks become its children. Linux only."""
        assert ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1)) == 0
        server = cls()
        (server._socket, theirs), server._adopts = socket.socketpair(), True
        with theirs:
            if not os.fork():
                server._socket.close()
                _exit_after(_serve, theirs, False)
        return server

    def start(self):
        """Returns at once, so that the caller can work while the server imports."""
        if self._socket is None:
            self._socket, theirs = socket.socketpair()
            code = f"import sys; sys.path[:] = {[str(ROOT), *sys.path]!r}; import {__name__} as forks; forks._main()"
            command = [sys.executable, "-c", code, str(theirs.fileno()), pickle.dumps(self._preparations).hex()]
            with theirs:
                self._process = subprocess.Popen(command, cwd=ROOT, env=_ENVIRONMENT, pass_fds=[theirs.fileno()])

    def fork(self, function, *arguments, environment=None, stdout=1, stderr=2):
        """Run `function(connection, *arguments)` in a new process, whose output goes to these file descriptors."""
        self.start()
        (connection, their_connection), (status, their_status) = Pipe(), Pipe()
        with their_connection, their_status:
            socket.send_fds(self._socket, [b"."], [their_connection.fileno(), their_status.fileno(), stdout, stderr])
        process = (_AdoptedFork if self._adopts else Fork)(connection, status)
        connection.send((os.getcwd(), sys.path, dict(os.environ if environment is None else environment)))
        connection.send((function, arguments))
        return process


PRELOADED = ForkServer(import_libraries, import_bitsandbytes)


def run_module(command):
    """In this process, do what a command of the form `python -m module ...` does."""
    sys.argv[:] = command[command.index("-m") + 1 :]
    if "RANK" in os.environ:  # /proc does not show changes to the environment, so `Job.ranks` reads this name.
        with suppress(OSError):
            Path("/proc/self/comm").write_text(f"rank-{os.environ['RANK']}")
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


def _main():
    gc.disable()
    for prepare in pickle.loads(bytes.fromhex(sys.argv[2])):
        prepare()
    gc.freeze()  # A collection in a fork would otherwise visit, and so copy, all that has been imported.
    gc.enable()
    _exit_after(_serve, socket.socket(fileno=int(sys.argv[1])), True)


def _serve(requests, report_exits):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that the monitors leave no zombies
    while descriptors := socket.recv_fds(requests, 1, 4)[1]:
        if not os.fork():
            requests.close()
            _exit_after(_monitor, report_exits, *descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def _monitor(report_exit, connection, status, stdout, stderr):
    """The parent of one fork, which sends its process id and then its exit code."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if not (pid := os.fork()):
        os.close(status)
        _exit_after(_run, Connection(connection), stdout, stderr)
    for descriptor in (connection, stdout, stderr):
        os.close(descriptor)
    with Connection(status) as client, suppress(OSError):
        client.send(pid)
        if report_exit:
            client.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _run(connection, stdout, stderr):
    for descriptor, standard in ((stdout, 1), (stderr, 2)):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # also if the tests themselves run under nohup
    try:
        folder, sys.path[:], environment = connection.recv()
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)
        function, arguments = connection.recv()
    except EOFError:  # A test has killed the launcher that asked for this fork.
        return
    if torch := sys.modules.get("torch"):  # Forks that drew the same random numbers would agree by accident.
        torch.default_generator.seed()
        sys.modules["numpy"].random.seed()
    function(connection, *arguments)


def _exit_after(function, *arguments):
    """A fork must never return into the code of the process that it is a copy of."""
    code = 1
    try:
        function(*arguments)
        code = 0
    except SystemExit as exit_:
        code = int(exit_.code or 0)
    except BaseException:
        traceback.print_exc()
    finally:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(code)
