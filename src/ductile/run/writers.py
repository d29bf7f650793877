"""The processes that are writing, or may yet write, a rescue checkpoint into a run folder.

Each keeps a heartbeat file there. The next job waits for them, so that it resumes from what they write.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from ductile.errors import DuctileError
from ductile.files.durable import names_in, remove_file
from ductile.files.heartbeat import Heartbeat, Observer
from ductile.files.location import Location

POLL_SECONDS = 0.5


class Writers:
    """A rank has up to two heartbeats: its own, and that of the standby writer which holds a copy of its state."""

    def __init__(self, run: Location) -> None:
        self._folder, self._observer = run / ".writers", Observer()

    @contextmanager
    def announcing(self, job: str, rank: int, *, standby: bool) -> Iterator[None]:
        """Keep a heartbeat during the block."""
        heartbeat = Heartbeat(self._path(job, rank, standby))
        try:
            yield
        finally:
            heartbeat.stop()
            self.forget(job, rank, standby=standby)

    def forget(self, job: str, rank: int, *, standby: bool) -> None:
        """Remove the heartbeat of a process that has ended, so that nobody waits for it to expire."""
        with suppress(DuctileError):
            remove_file(self._path(job, rank, standby))

    def any_alive(self) -> bool:
        """Whether any writer may be alive. Ask repeatedly: only time shows that one on another host has died."""
        names = (name for name in names_in(self._folder) if not name.startswith("."))
        alive = [self._observer.may_be_alive(self._folder / name) for name in names]  # so that all expire together
        return any(alive)

    def wait(self) -> None:
        """Wait until no writer is alive."""
        while self.any_alive():
            time.sleep(POLL_SECONDS)

    def alive_among(self, job: str, ranks: Iterable[int]) -> Iterator[int]:
        """Yield those of the ranks that may have a live writer."""
        for rank in ranks:
            if any(self._observer.may_be_alive(self._path(job, rank, standby)) for standby in (False, True)):
                yield rank

    def clear(self) -> None:
        """Remove what killed writers have left."""
        for name in names_in(self._folder):
            remove_file(self._folder / name)

    def _path(self, job: str, rank: int, standby: bool) -> Location:
        return self._folder / f"{job}-{rank}{'-standby' if standby else ''}"
