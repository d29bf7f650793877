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
    own: bool  # True if it is in the run's own folder, False if it comes from `checkpoint.resume_from`
    damaged: dict[str, str]  # the error of each skipped checkpoint, by its path


def choose_checkpoint(recipe: Recipe, damaged: Mapping[str, str]) -> Choice:
    """Return the newest checkpoint whose manifest and attachments can be read and that is not in `damaged`.

    Damage to tensors is found only when they are loaded. The caller then adds it to `damaged` and calls again.
    """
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
    if damaged:  # Starting from scratch would discard progress that the user may be able to restore from a backup.
        raise DamagedError(f"no checkpoint is whole: {'; '.join(damaged.values())}")
    return Choice(None, {}, False, {})


def _candidates(recipe: Recipe) -> Iterator[tuple[Location, bool]]:
    yield from ((path, True) for path in reversed(History(recipe.output).ever_whole()))
    if source := recipe.checkpoint.resume_from:
        newest = find_checkpoint(source)
        yield from ((path, False) for path in reversed(History(source).ever_whole() or [newest]))
