"""Cutting token files into rows. A row's place follows from its number, so there is no index to build or to hold."""

import bisect
import itertools
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from ductile.data.row_sequences import LazyRows, RowsInParts
from ductile.data.rows import Row
from ductile.data.source import Settings
from ductile.data.token_files.formats import TokenFile
from ductile.errors import RowError
from ductile.nn.loss import IGNORED

# Keeps the bits: other values would give other fingerprints, and a saved run could not resume.
SAMPLES, _LEAST_SAMPLES, _SAMPLE_TOKENS = 1024, 3, 1 << 14
_MOST_WARNINGS = 10


@dataclass(frozen=True, eq=False)
class FileRows:
    """One file as consecutive rows of `length` tokens. The last may be shorter."""

    file: TokenFile
    length: int
    pack: bool  # whether documents are kept apart
    eos_ids: tuple[int, ...]  # the tokens that end a document, if the file has no index
    samples: int  # this file's share of SAMPLES

    @property
    def count(self) -> int:
        """The number of rows. A last token that is alone is left out, since nothing would predict it."""
        return (self.file.count + self.length - 2) // self.length

    def span(self, row: int) -> tuple[int, int]:
        return row * self.length, min((row + 1) * self.length, self.file.count)

    def document_starts(self, start: int, tokens: NDArray[Any]) -> NDArray[np.int64]:
        """Return where documents start among the tokens that were read from `start` on, not counting the first."""
        if not self.pack:
            return np.empty(0, np.int64)
        if self.file.index:
            return self.file.index.document_starts(start, start + len(tokens)) - start
        return np.flatnonzero(np.isin(tokens[:-1], self.eos_ids)) + 1

    def sample(self) -> Iterator[tuple[int, NDArray[Any]]]:
        """Yield evenly spaced blocks of tokens, with their positions. They are the whole of a small file."""
        count, samples = self.file.count, max(self.samples, _LEAST_SAMPLES)
        starts: Sequence[int] = range(0, count, _SAMPLE_TOKENS)
        if len(starts) > samples:
            starts = [starts[(len(starts) - 1) * n // (samples - 1)] for n in range(samples)]
        return ((start, self.file.tokens(start, min(start + _SAMPLE_TOKENS, count))) for start in starts)

    def digest(self) -> str:
        """Hash the sampled token ids and document boundaries, which are the same in any format and dtype."""
        digest = xxhash.xxh3_128(f"{self.file.count} {min(self.length, self.file.count)}".encode())
        for start, tokens in self.sample():
            digest.update(tokens.astype("<i4").tobytes())
            digest.update(self.document_starts(start, tokens).astype("<i4").tobytes())
        return digest.hexdigest()


def outside_vocabulary(tokens: NDArray[Any], size: int) -> NDArray[np.intp]:
    return np.flatnonzero((tokens < 0) | (tokens >= size))


def describe_outside(file: TokenFile, start: int, tokens: NDArray[Any], size: int) -> str:
    at = int(outside_vocabulary(tokens, size)[0])
    token = f"the token {tokens[at]} at position {start + at:,}"
    return f"{file.name} holds {token}, outside the model's vocabulary of {size}"


class TokenRows(RowsInParts):
    """The rows of several files. Reading one that is bad raises `RowError`."""

    def __init__(self, files: Sequence[FileRows], digests: Sequence[str], settings: Settings) -> None:
        super().__init__([file.count for file in files])
        self._files, self._digests, self._settings = files, digests, settings
        self._intact, self._warned = [True] * len(files), 0

    def row_of_part(self, part: int, number: int) -> Row:
        rows = self._files[part]
        try:
            # Scratch space is often touched, to keep it from being purged, and that must not end a run.
            if rows.file.was_touched():
                self._intact[part] = rows.digest() == self._digests[part]
            if not self._intact[part]:
                raise ValueError("it has changed since the job began")
            start, stop = rows.span(number)
            tokens = rows.file.tokens(start, stop)
            starts = rows.document_starts(start, tokens)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise RowError(f"the token file {rows.file.name} cannot be read: {cause}") from None
        if len(outside_vocabulary(tokens, self._settings.vocabulary)):
            return self._in_place_of_bad_row(describe_outside(rows.file, start, tokens, self._settings.vocabulary))
        ids, labels = tokens.astype(np.int32), tokens.astype(np.int32)
        labels[starts] = IGNORED  # No document predicts the next one's first token.
        documents = tuple(np.diff([0, *starts, len(ids)]).tolist()) if len(starts) else ()
        return Row(ids, labels, np.broadcast_to(1.0, len(ids)), documents)

    def _in_place_of_bad_row(self, problem: str) -> Row:
        """The other rows must keep their numbers, so a skipped row becomes one with no target."""
        if self._settings.bad_rows != "skip":
            raise RowError(f"{problem}. To go on without such rows, set data.bad_rows: skip")
        if (warned := self._warned) < _MOST_WARNINGS:
            self._warned += 1
            more = " Further ones are not reported." * (warned + 1 == _MOST_WARNINGS)
            logging.getLogger("ductile").warning("A row is skipped, since %s.%s", problem, more)
        return Row(np.zeros(2, np.int32), np.full(2, IGNORED, np.int32), np.ones(2))

    def lengths(self, part: "Spaced | None" = None) -> dict[int, int]:
        """Count the rows of each length, among all or those of `part`."""
        before, lengths = part.before if part is not None else int, Counter[int]()
        for rows, (first, end) in zip(self._files, itertools.pairwise(self._starts), strict=True):
            if rows.count:
                start, stop = rows.span(rows.count - 1)
                lengths[rows.length] += before(end - 1) - before(first)
                lengths[stop - start] += before(end) - before(end - 1)
        return dict(+lengths)


class Spaced(LazyRows):
    """`count` evenly spaced rows of a sequence if `taken`, and otherwise all its other rows."""

    def __init__(self, rows: Sequence[Row], count: int, *, taken: bool) -> None:
        self._rows, self._count, self._taken = rows, count, taken

    def before(self, row: int) -> int:
        """Return how many of the sequence's first `row` rows are in this part."""
        taken = (row * self._count + len(self._rows) // 2) // len(self._rows)
        return taken if self._taken else row - taken

    def __len__(self) -> int:
        return self.before(len(self._rows))

    def row(self, number: int) -> Row:
        return self._rows[bisect.bisect_right(range(1, len(self._rows) + 1), number, key=self.before)]
