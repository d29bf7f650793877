"""Choosing the checkpoint to resume from: the newest that is not known to be damaged."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ductile.checkpoint.history import History, find_checkpoint
from ductile.checkpoint.manifest import MANIFEST
from ductile.checkpoint.reader import Checkpoint
from ductile.errors import DamagedError
from ductile.files.durable import Location, exists
from ductile.recipe.keys import Recipe


@dataclass(frozen=True)
class Choice:
    checkpoint: Checkpoint | None
    attachments: dict[str, bytes]
    own: bool  # it is in the run's own folder
    damaged: dict[str, str]  # what is wrong with each that was passed over, by its path


def choose_checkpoint(recipe: Recipe, damaged: Mapping[str, str]) -> Choice:
    """Damage to values shows only when they are loaded, and is then passed back in `damaged`."""
    damaged = dict(damaged)
    for path, own in _candidates(recipe):
        if str(path) not in damaged:
            try:
                if not exists(path / MANIFEST):
                    raise DamagedError(f"{path / MANIFEST} is missing")
                checkpoint = Checkpoint(path)
                return Choice(checkpoint, checkpoint.attachments(), own, damaged)
            except DamagedError as error:
                damaged[str(path)] = str(error)
    if damaged:  # To start from nothing might throw a month away, where a copy can still be put back.
        raise DamagedError(f"no checkpoint is whole: {'; '.join(damaged.values())}")
    return Choice(None, {}, False, {})


def _candidates(recipe: Recipe) -> Iterator[tuple[Location, bool]]:
    yield from ((path, True) for path in reversed(History(recipe.output).ever_whole()))
    if source := recipe.checkpoint.resume_from:
        newest = find_checkpoint(source)
        yield from ((path, False) for path in reversed(History(source).ever_whole() or [newest]))
