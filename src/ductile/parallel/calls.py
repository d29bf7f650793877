"""Keeping the ranks in step when they share several sharded models.

A round's collectives do not say which model they are for. An idle rank runs a trained round in one call, while the
others make two calls: forward and backward. Another model's round between those two would be mistaken for a part of the
first. Ranks that have several models therefore compare each call before they make it. With one model, nothing is sent.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Protocol

from ductile.errors import InputError
from ductile.transport.group import Group
from ductile.transport.vote import Vote

_ADVICE = (
    "Run other models before the forward pass that is trained, or after Window.backward. "
    "A rank with nothing to run calls their idle() at the same point"
)


class _Runner(Protocol):
    def end(self) -> None:
        """Close the open round, if there is one."""


class Calls:
    """The state that all sharded models on one process group share."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._names: weakref.WeakKeyDictionary[_Runner, str] = weakref.WeakKeyDictionary()
        self._count = 0  # It counts freed models too, because ranks do not free a model at the same moment.
        self._running: str | None = None  # the model whose forward pass this rank is inside

    @staticmethod
    def join(runner: _Runner, module_class: str, group: Group) -> "Calls":
        """Collective. Register a model, and return the `Calls` of its process group."""
        if group.world == 1:
            calls = Calls(group)
        else:
            found = _LATEST.get(id(group.process_group))
            alive = group.gather(found is not None and found._group.process_group is group.process_group)
            calls = _LATEST[id(group.process_group)] = found if found and all(alive) else Calls(group)
        calls._count += 1
        calls._names[runner] = f"model {calls._count} ({module_class})"
        return calls

    def agree(self, runner: _Runner, call: str) -> None:
        """Collective. Refuse unless all ranks are about to make this call of this model."""
        if self._count == 1:
            return
        name = self._names[runner]
        if self._running not in (None, name):
            self.refuse(f"the sharded {name} was called inside the forward pass of {self._running}. {_ADVICE}")
        with self._ending_rounds():
            with self._group.together(f"{call} of {name}") as vote:
                pass
            for rank, theirs in enumerate(vote.values):
                if theirs != vote.values[0]:
                    raise InputError(f"rank 0 is at {vote.values[0]}, and rank {rank} at {theirs}. {_ADVICE}")

    def refuse(self, message: str) -> None:
        """Raise an `InputError` on all ranks, including those that never made the call, and end every open round."""
        # Inside a forward pass the ranks are at different collectives, so the pass tells the others when it ends.
        with nullcontext() if self._running else self.together():
            raise InputError(message)

    @contextmanager
    def inside(self, runner: _Runner) -> Iterator[None]:
        """Mark this rank as being inside that model's forward pass."""
        self._running = self._names[runner]
        try:
            yield
        finally:
            self._running = None

    @contextmanager
    def together(self) -> Iterator[Vote]:
        """Collective. Like `Group.together`. The other ranks may meet it in `agree`, or in their window's vote."""
        with self._ending_rounds(), self._group.together() as vote:
            yield vote

    @contextmanager
    def _ending_rounds(self) -> Iterator[None]:
        """End every model's open round after an error, so that all ranks can start again."""
        try:
            yield
        except BaseException:
            for runner in self._names:
                runner.end()
            raise


_LATEST: weakref.WeakValueDictionary[int, Calls] = weakref.WeakValueDictionary()
