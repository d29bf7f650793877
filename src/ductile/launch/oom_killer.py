"""Telling a rank that Linux's OOM killer took from one that somebody else killed. Both end with SIGKILL."""

import math
import re
import time
from contextlib import suppress
from pathlib import Path

_COUNTERS = {"": "/sys/fs/cgroup{}/memory.events", "memory": "/sys/fs/cgroup/memory{}/memory.oom_control"}
_HOST_COUNTER = "/proc/vmstat"
_LOOK_SECONDS = 1.0
_DYING_SECONDS = 120.0  # The kernel counts a kill at once, but a large process takes a while to give its memory back.


class OomKiller:
    """Follows the kernel's count of kills. Call `look` often, so that an old kill is not taken for a rank's."""

    def __init__(self) -> None:
        self._count, self._looked_at, self._killed_at = kill_count(), time.monotonic(), -math.inf

    def look(self) -> None:
        if time.monotonic() > self._looked_at + _LOOK_SECONDS:
            self._read()

    def has_just_killed(self) -> bool:
        self._read()
        return self._looked_at < self._killed_at + _DYING_SECONDS

    def _read(self) -> None:
        before, self._count, self._looked_at = self._count, kill_count(), time.monotonic()
        if self._count > before:
            self._killed_at = self._looked_at


def kill_count() -> int:
    """How many processes it has killed in this process's cgroup, or else on the whole host. 0 if that is not known."""
    files = []
    with suppress(OSError, ValueError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            files += [_COUNTERS[controller].format(group)] if controller in _COUNTERS else []
    for file in (*files, _HOST_COUNTER):
        with suppress(OSError):
            if found := re.search(r"^oom_kill (\d+)$", Path(file).read_text(), re.MULTILINE):
                return int(found[1])
    return 0
