"""Taking rows out of the training data to evaluate on. Which they are depends on the data, and on no seed."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import xxhash
from numpy.typing import NDArray

from ductile.data.corpus import Corpus
from ductile.data.order import permutation
from ductile.data.row_sequences import Chosen
from ductile.data.stored_rows import StoredRows
from ductile.data.summary import Summary
from ductile.data.token_files.corpus import hold_out_spaced
from ductile.data.token_files.rows import TokenRows
from ductile.errors import InputError
from ductile.nn.seeds import derive_seed
from ductile.recipe.values import exactly
from ductile.training.inputs.mixture import MixturePart


def split_holdout(
    train: Sequence[MixturePart], holdout: float, label: str
) -> tuple[list[MixturePart], list[MixturePart]]:
    """Return the parts without their held-out rows, and those rows. Each part gives in proportion to its size.

    Cached rows must not be packed yet.
    """
    ends = [0, *itertools.accumulate(len(part.corpus.rows) for part in train)]
    total = math.ceil(exactly(holdout) * ends[-1]) if holdout < 1 else int(holdout)
    rest, held = [], []
    for part, (start, end) in zip(train, itertools.pairwise(ends), strict=True):
        count = total * end // ends[-1] - total * start // ends[-1]
        left, taken = _hold_out(part.corpus, count, part.name) if count else (part.corpus, None)
        rest.append(replace(part, corpus=left))
        if taken:
            held.append(MixturePart(f"held out of {part.name}", 1.0, taken, part.max_length, part.label or label))
    return rest, held


def _hold_out(corpus: Corpus, count: int, name: str) -> tuple[Corpus, Corpus]:
    _require_rows_left(count, len(rows := corpus.rows), name)
    if isinstance(rows, TokenRows):
        return _hold_out_of_token_files(corpus, rows, count)
    assert isinstance(rows, StoredRows)
    _require_rows_left(len(held := _whole_records(rows, count)), len(rows), name)
    return _hold_out_of_cache(corpus, held)


def _require_rows_left(count: int, total: int, name: str) -> None:
    if count >= total:
        raise InputError(f"data.holdout takes {count:,} rows of {name}, which has {total:,}")


def _fingerprints(whole: Summary, chosen: str) -> list[str]:
    """The fingerprints of the rows that are left, and of those that are held out."""
    return [xxhash.xxh3_128_hexdigest(f"{whole.fingerprint} {part} {chosen}".encode()) for part in "-+"]


def _hold_out_of_token_files(corpus: Corpus, rows: TokenRows, count: int) -> tuple[Corpus, Corpus]:
    (others, left), (spaced, taken) = hold_out_spaced(rows, corpus.summary, count)
    left.fingerprint, taken.fingerprint = _fingerprints(corpus.summary, str(count))
    return replace(corpus, rows=others, summary=left), replace(corpus, rows=spaced, summary=taken, skipped=[])


def _hold_out_of_cache(corpus: Corpus, held: NDArray[np.intp]) -> tuple[Corpus, Corpus]:
    rows, whole = corpus.rows, corpus.summary
    fingerprints = _fingerprints(whole, xxhash.xxh3_128_hexdigest(held.astype("<i8").tobytes()))
    taken = Summary(fingerprints[1])
    for row in Chosen(rows, held):
        taken.count(row)
    lengths = dict(Counter(whole.lengths) - Counter(taken.lengths))
    left = replace(whole, fingerprint=fingerprints[0], lengths=lengths, targets=whole.targets - taken.targets)
    rest = replace(corpus, rows=Chosen(rows, np.delete(np.arange(len(rows)), held)), summary=left)
    return rest, Corpus(Chosen(rows, held), taken, corpus.names, [])


def _whole_records(rows: StoredRows, count: int) -> NDArray[np.intp]:
    """Return the numbers of about `count` rows, in order, so that no record has rows on both sides.

    If every record has more rows than that, the shortest is taken. Of a plain text, such as a book, only its end is.
    """
    starts = rows.record_starts()
    sizes, taken, left = np.diff(starts, append=len(rows)), [], count
    for record in permutation(len(starts), derive_seed("holdout")):
        if sizes[record] <= left:
            taken.append(record)
            if not (left := left - sizes[record]):
                break
    if not taken:
        start, size = starts[sizes.argmin()], sizes.min()
        plain = np.array_equal((first := rows[start]).input_ids, first.labels)
        return np.arange(start + (size - count if plain else 0), start + size)
    return np.concatenate([np.arange(starts[record], starts[record] + sizes[record]) for record in sorted(taken)])
