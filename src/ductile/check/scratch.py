"""A folder for the check's files, which is removed however the check ends."""

import os
import shutil
import signal
import tempfile
from pathlib import Path
from typing import Self

from ductile.errors import InputError
from ductile.training.signals import stop_signals
from ductile.transport.group import Group


class Scratch:
    def __init__(self, parent: str | None) -> None:
        """The folder is made in `parent`, or in the system's temporary folder if that is None."""
        self._parent = parent or tempfile.gettempdir()
        self._path: Path | None = None

    def __enter__(self) -> Self:
        self._handlers = {number: signal.signal(number, self._on_signal) for number in stop_signals()}
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def make(self) -> Path:
        try:
            self._path = Path(tempfile.mkdtemp(prefix="ductile-check-", dir=self._parent)).absolute()
        except OSError as error:
            raise InputError(f"no folder can be made in {self._parent}: {error.strerror}") from None
        return self._path

    def share(self, group: Group) -> Path:
        """Collective. Rank 0 makes the folder, and every rank checks that it sees it. Any rank may remove it."""
        with group.together() as vote:
            vote.value = str(self.make()) if group.rank == 0 else None
        self._path = path = Path(vote.values[0])
        if not all(seen := group.gather(path.is_dir())):
            raise InputError(
                f"rank {seen.index(False)} does not see what rank 0 writes in {path.parent}. The check saves and "
                "resumes, so give --folder, with a folder that all hosts share"
            )
        return path

    def remove(self) -> None:
        if self._path:
            shutil.rmtree(self._path, ignore_errors=True)

    def _on_signal(self, number: int, _: object) -> None:
        self.remove()
        os._exit(128 + number)
