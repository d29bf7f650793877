"""Heartbeat files: a process shows that it is alive, to any host that shares its storage, by rewriting a file.

An observer looks only at whether the content changes, so the hosts' clocks need not agree.
"""

import itertools
import os
import secrets
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from ductile.errors import DuctileError
from ductile.files.durable import read_file, replace_file
from ductile.files.location import Location

BEAT_SECONDS = 2.0
STALE_SECONDS = 30.0
"""A process whose file has not changed for this long counts as dead. It is longer than a store's retries."""


class Heartbeat:
    """Rewrites a file from its own thread, until `stop`. The first beat is written before the constructor returns."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self._beats, self._stopped = itertools.count(), threading.Event()
        self._process = f"{_host()} {os.getpid()} {secrets.token_hex(4)}"
        self._beat()
        self._thread = threading.Thread(target=self._keep_beating, name="ductile-heartbeat", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _beat(self) -> None:
        with suppress(DuctileError):  # The next beat may get through.
            replace_file(self.location, f"{self._process} {next(self._beats)}".encode())

    def _keep_beating(self) -> None:
        while not self._stopped.wait(BEAT_SECONDS):
            self._beat()


class Observer:
    """Tells from repeated looks at heartbeat files whether their processes are alive."""

    def __init__(self) -> None:
        self._seen: dict[Location, tuple[bytes, float, bool]] = {}  # the content, since when, and whether it changed

    def look(self, location: Location) -> bool | None:
        """Return whether the file's process is alive, or None if the file has not been watched for long enough."""
        content = read_file(location)
        if content is None or _has_ended_on_this_host(content):
            return False
        if location not in self._seen or self._seen[location][0] != content:
            self._seen[location] = content, time.monotonic(), location in self._seen
        _, since, changed = self._seen[location]
        return False if time.monotonic() - since > STALE_SECONDS else changed or None

    def may_be_alive(self, location: Location) -> bool:
        return self.look(location) is not False


def _host() -> str:
    """Name the set of processes whose ids this one can look up. Containers on one machine each have their own."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return "/".join([*socket.gethostname().split(), boot, os.readlink("/proc/self/ns/pid")])
    return "unknown"


def _has_ended_on_this_host(content: bytes) -> bool:
    match content.decode(errors="replace").split():
        case [host, pid, _, _] if host == _host() != "unknown" and pid.isdecimal() and len(pid) < 10:
            with suppress(psutil.Error):
                return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
            return not psutil.pid_exists(int(pid))
    return False
