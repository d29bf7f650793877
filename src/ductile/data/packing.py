"""Sequence packing: several documents in one row. The grouping depends only on their lengths and order."""

import bisect
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ductile.data.rows import Row
from ductile.nn.loss import IGNORED

# Keeps the bits: other values would give other rows, and a saved run could not resume.
_POOL_DOCUMENTS = 4096
_POOL_TOKENS = 1 << 22


def pack(documents: Iterable[Row], length: int) -> Iterator[Row]:
    """Pack documents into rows without cutting any. Packing one pool at a time bounds the memory."""
    pool: list[Row] = []
    tokens = 0
    for document in documents:
        pool.append(document)
        if (tokens := tokens + len(document)) >= _POOL_TOKENS or len(pool) == _POOL_DOCUMENTS:
            yield from _packed(pool, length)
            pool, tokens = [], 0
    yield from _packed(pool, length)


def best_fit(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Best-fit decreasing: each document, longest first, goes into the fullest row that has room for it.

    Returns the indices of each row's documents.
    """
    rows: list[list[int]] = []
    room: list[tuple[int, int]] = []  # (free tokens, row index), sorted
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if (at := bisect.bisect_left(room, (lengths[index], 0))) < len(room):
            left, row = room.pop(at)
        else:
            left, row = capacity, len(rows)
            rows.append([])
        rows[row].append(index)
        bisect.insort(room, (left - lengths[index], row))
    return sorted(map(sorted, rows))


def _packed(pool: Sequence[Row], length: int) -> Iterator[Row]:
    for members in best_fit(list(map(len, pool)), length):
        documents = [pool[index] for index in members]
        yield documents[0] if len(documents) == 1 else _joined(documents)


def _joined(documents: Sequence[Row]) -> Row:
    lengths = tuple(map(len, documents))
    labels = np.concatenate([document.labels for document in documents])
    labels[np.cumsum(lengths[:-1])] = IGNORED  # no document predicts the next one's first token
    ids = np.concatenate([document.input_ids for document in documents])
    return Row(ids, labels, np.concatenate([document.weights for document in documents]), lengths)
