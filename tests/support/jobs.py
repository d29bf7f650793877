"""`ductile train` as a real process, watched and harmed from outside. Linux only."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

DUCTILE = [sys.executable, "-m", "ductile"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
DEADLINE_SECONDS = 240


class Job:
    def __init__(self, command, output, environment=None):
        self.output = Path(output)
        self._logs = tempfile.TemporaryFile("a+"), tempfile.TemporaryFile("a+")  # noqa: SIM115
        self._seen = set()
        self.process = subprocess.Popen(
            [*map(str, command), f"output={output}"],
            stdout=self._logs[0],
            stderr=self._logs[1],
            env=os.environ | (environment or {}),
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background jobs ignore it
        )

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
                    found |= {int(text[5:]): int(pid) for text in variables if text.startswith(b"RANK=")}
        self._seen |= {*found.values()}
        return found

    def steps(self):
        """Of the lines in the metrics."""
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
        """And has then finished that many steps."""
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


def send(pid, number):
    with suppress(ProcessLookupError):
        os.kill(pid, number)


def is_alive(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False
