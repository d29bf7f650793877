"""Agreeing to stop. Clocks and signals differ between ranks, so they vote."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from ductile.errors import RowError
from ductile.transport.group import Group


class Stop:
    """Whether any rank has received a stop signal or passed the deadline. After a vote, all ranks agree on it."""

    def __init__(self, group: Group, signals: list[int], deadline: float | None) -> None:
        self._group, self._signals, self._deadline = group, signals, deadline
        self.signal = 0
        self.wanted = False
        self.refusal: RowError | None = None  # to raise once the job has saved

    def vote(self, *flags: bool) -> list[bool]:
        """Collective. Updates `wanted` and `signal`. Returns, for each of `flags`, whether any rank has it set."""
        late = self._deadline is not None and time.time() >= self._deadline
        votes = self._group.gather([max(self._signals, default=0), late, *flags])
        self.signal, late, *results = (max(column) for column in zip(*votes, strict=True))
        self.wanted = self.wanted or bool(self.signal or late)
        return results

    @contextmanager
    def at_a_bad_row(self) -> Iterator[None]:
        """Turn a `RowError`, which all ranks raise together and between rounds, into a reason to stop."""
        try:
            yield
        except RowError as error:
            self.wanted, self.refusal = True, error

    def now(self) -> bool:
        """Collective. Vote, and return whether to stop."""
        self.vote()
        return self.wanted
