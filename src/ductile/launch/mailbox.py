"""Messages from the ranks of `--ranks` to their launcher. They go through its TCP store, since a disk may be full."""

import json
import os
from contextlib import suppress
from typing import NoReturn, Self, TypeVar

import torch.distributed as dist

from ductile.state.schema import from_json, to_json
from ductile.training.outcome import Outcome

T = TypeVar("T")


class Mailbox:
    def __init__(self, store: dist.TCPStore) -> None:
        self._store, self.port = store, store.port

    @classmethod
    def new(cls) -> Self:
        """Start the store on a free port. The launcher calls this, and the ranks also use it for rendezvous."""
        return cls(dist.TCPStore("localhost", 0, is_master=True, wait_for_workers=False))

    @classmethod
    def of_launcher(cls) -> Self:
        """Connect a rank to its launcher's store."""
        return cls(dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))

    def note(self, topic: str, text: str = "") -> None:
        with suppress(RuntimeError):  # With the launcher gone, there is nobody to tell.
            self._store.set(f"mailbox/{topic}", text)

    def has(self, topic: str) -> bool:
        return self._store.check([f"mailbox/{topic}"])

    def leave(self, outcome: Outcome) -> NoReturn:
        """Report the outcome and exit at once. All files are synced, and Python's own shutdown would take a second."""
        self.note(topic := f"outcome/{os.environ['RANK']}", json.dumps(to_json(outcome)))
        with suppress(RuntimeError):
            self.has(topic)  # A write gets no reply. This read does, which shows that the write has arrived.
        os._exit(outcome.code)

    def outcome(self, rank: int) -> Outcome | None:
        """What that rank reported when it exited, or None if it has reported nothing."""
        return self.read(Outcome, f"outcome/{rank}")

    def read(self, kind: type[T], topic: str) -> T | None:
        return from_json(kind, json.loads(self._store.get(f"mailbox/{topic}"))) if self.has(topic) else None
