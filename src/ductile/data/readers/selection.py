"""Sorting the files of a folder or pattern into training data, evaluation data, and files that are not data."""

import glob
import os
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from ductile.data.readers.locate import DataFile, Found, find_files
from ductile.errors import InputError, some

# The words in file names from which huggingface.co infers a dataset's splits.
_TRAIN = {"train", "training"}
_HELD_OUT = {"validation", "valid", "val", "dev", "test", "testing", "eval", "evaluation"}
_FILLERS = {"of", "set", "data", "split", "txt", "text", "md", "gz"}
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


@dataclass(frozen=True)
class Selection:
    """Each source's files, by its path."""

    train: dict[str, Found]
    evaluation: dict[str, Found]
    notices: list[str]

    def paths(self) -> list[str]:
        return [file.name for files, _ in (*self.train.values(), *self.evaluation.values()) for file in files]


def select_files(
    train: Sequence[str], evaluation: Sequence[str], others: Iterable[str], marker: str, tokens: Collection[str] = ()
) -> Selection:
    """Choose the files of each source. A file that a source names directly is always read.

    `others` are paths that are not data, such as the run's output. A folder that holds a file called `marker` is not
    data either. `tokens` are the paths that are declared to hold token files.
    """
    not_data = {_identity(path) for path in others}
    learned, held = (
        {path: _without(path, not_data, marker, path in tokens) for path in paths} for paths in (train, evaluation)
    )
    notices: list[str] = []

    def leave_out(found: dict[str, Found], names: Collection[str], use: str, reason: str) -> None:
        for path, (files, skipped) in found.items():
            if not (left := [file for file in files if file.below and _identity(file.name) in names]):
                continue
            listed = some(file.name for file in left)
            if len(left) == len(files):
                raise InputError(f"{path} has no file to be {use}, since {reason}: {listed}. Name the files to read")
            notices.append(f"Not {use}, since {reason}: {listed}.")
            found[path] = sorted({*files} - {*left}, key=lambda file: file.name), skipped

    for_tests = {name for path, (files, _) in learned.items() for name in _held_out(path, files)}
    leave_out(learned, for_tests, "trained on", "by name they are for validation or tests")
    if held:
        # A file that matches both goes to evaluation, unless that would leave a training source with no file.
        whole = [names for files, _ in learned.values() if (names := _identities(files)) <= _all(held)]
        named = _identities(file for files, _ in learned.values() for file in files if not file.below)
        if (trained := named.union(*whole)) and _all(held) - trained:
            leave_out(held, trained, "evaluated on", "they are training data")
        if {*map(_identity, train)} != {*map(_identity, evaluation)}:
            leave_out(learned, _all(held), "trained on", "they are in data.eval")
    return Selection(learned, held, notices)


def refuse_foreign_files(path: str, files: Iterable[str], selection: Selection, others: Iterable[str]) -> None:
    """Raise if the training `files` that `datasets` chose include the run's own files or evaluation data."""
    root = _identity(path)
    foreign = {name for name in map(_identity, others) if name.startswith(f"{root}/")} | _all(selection.evaluation)
    for name in map(_identity, files):
        if name in foreign or not foreign.isdisjoint(map(str, PurePosixPath(name).parents)):
            raise InputError(
                f"`datasets` takes {name} for training data of {path}, and it is the run's own or in data.eval. "
                "Move it, or remove `format: datasets`"
            )


def _without(path: str, not_data: Collection[str], marker: str, tokens: bool) -> Found:
    """Find a source's files, without those under `not_data` or in a marked folder.

    Only folders below the source's own are checked, since the data may be kept inside the output folder.
    """
    files, skipped = find_files(path, tokens)
    marked = {_identity(posixpath.dirname(name)) for name in skipped if posixpath.basename(name) == marker}
    excluded = {*not_data, *marked}

    def is_data(name: str, depth: int) -> bool:
        return not any(_identity(name.rsplit("/", up)[0]) in excluded for up in range(depth))

    kept = [file for file in files if is_data(file.name, file.below.count("/") + bool(file.below))]
    if not kept:
        raise InputError(f"{path} holds no data file, only those of a run or a model: {some(f.name for f in files)}")
    root = files[0].name.count("/") - files[0].below.count("/")
    return kept, [name for name in skipped if is_data(name, name.count("/") - root + 1)]


def _held_out(path: str, files: Sequence[DataFile]) -> Iterator[str]:
    """Yield the files whose path marks them as validation or test data.

    The outermost path component that names a split decides. A split that the pattern itself names is not held out.
    """
    spelled_out = path[len(posixpath.dirname(re.split(r"[*?[]", path)[0])) :] if glob.has_magic(path) else ""
    held_out = _HELD_OUT - _words(spelled_out)
    beside_training = any(_words(file.below) & _TRAIN for file in files)
    for file in files:
        telling = (words for words in map(_words, file.below.split("/")) if words & (_TRAIN | held_out))
        words = next(telling, _TRAIN)
        is_title = file.format == "text" and not beside_training and words - held_out - _FILLERS  # blood-test.txt
        if not (words & _TRAIN or is_title):
            yield _identity(file.name)


def _words(name: str) -> set[str]:
    return {word.lower() for word in _WORDS.findall(name)}


def _all(found: dict[str, Found]) -> set[str]:
    return _identities(file for files, _ in found.values() for file in files)


def _identities(files: Iterable[DataFile]) -> set[str]:
    return {_identity(file.name) for file in files}


def _identity(path: str) -> str:
    """Return a canonical form of a path or URL."""
    scheme, is_url, rest = path.partition("://")
    if is_url and scheme not in ("file", "local"):
        return posixpath.normpath(f"{scheme}/{rest}")
    return os.path.realpath(os.path.expanduser(rest if is_url else path))
