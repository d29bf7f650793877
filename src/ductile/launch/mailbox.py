"""What the ranks of `--ranks` tell their launcher. It goes through its store, since a disk may be full."""

import json
import os
from contextlib import suppress
from typing import NoReturn, Self

import torch.distributed as dist

from ductile.state.schema import from_json, to_json
from ductile.training.outcome import Outcome


class Mailbox:
    def __init__(self, store: dist.TCPStore) -> None:
        self._store, self.port = store, store.port

    @classmethod
    def new(cls) -> Self:
        return cls(dist.TCPStore("localhost", 0, is_master=True, wait_for_workers=False))

    @classmethod
    def of_launcher(cls) -> Self:
        return cls(dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))

    def note(self, word: str, text: str = "") -> None:
        with suppress(RuntimeError):  # With the launcher gone, there is nobody to tell.
            self._store.set(f"mailbox/{word}", text)

    def has(self, word: str) -> bool:
        return self._store.check([f"mailbox/{word}"])

    def leave(self, outcome: Outcome) -> NoReturn:
        """End this rank. All its files are synced, and Python's own shutdown would take a second of the grace."""
        self.note(word := f"outcome/{os.environ['RANK']}", json.dumps(to_json(outcome)))
        with suppress(RuntimeError):
            self.has(word)  # A note gets no reply. This does, and so makes sure that it has arrived.
        os._exit(outcome.code)

    def outcome(self, rank: int) -> Outcome | None:
        if not self.has(f"outcome/{rank}"):
            return None
        return from_json(Outcome, json.loads(self._store.get(f"mailbox/outcome/{rank}")))
