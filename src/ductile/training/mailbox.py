"""The folder through which `--ranks` gives its ranks the request, and hears how each of them ended."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from ductile.state.schema import from_json, to_json
from ductile.training.job import Request
from ductile.training.outcome import Outcome


@dataclass(frozen=True)
class Mailbox:
    folder: Path

    def post(self, request: Request) -> None:
        (self.folder / "request.json").write_text(json.dumps(to_json(request)))

    def request(self) -> Request:
        return from_json(Request, json.loads((self.folder / "request.json").read_text()))

    def note(self, word: str) -> None:
        with suppress(OSError):
            (self.folder / word).touch()

    def has(self, word: str) -> bool:
        return (self.folder / word).exists()

    def leave(self, outcome: Outcome) -> NoReturn:
        """End this rank. All its files are synced, and Python's own shutdown would take a second of the grace."""
        text = json.dumps(to_json(outcome))
        try:
            (self.folder / f"outcome-{os.environ['RANK']}.json").write_text(text)
        except OSError:  # The disk that is full may be this one.
            os.write(2, f"ductile: {outcome.message}\n".encode() if outcome.message else b"")
        os._exit(outcome.code)

    def outcome(self, rank: int) -> Outcome | None:
        with suppress(FileNotFoundError, ValueError):
            return from_json(Outcome, json.loads((self.folder / f"outcome-{rank}.json").read_text()))
        return None
