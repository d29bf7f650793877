"""Rows on disk, written as a stream and read by memory map.

`rows.bin` holds, for each row:
- six int32: its length, its numbers of documents and of values, and whether it has its own labels, has per-token
  weights, and is a pair
- float64: one weight, or one for each token; then its values
- int32: its tokens, its labels if they differ from the tokens, and its documents' lengths

`index.bin` holds each row's end offset and checksum (two uint64). `continued.bin` holds the numbers of the rows that
continue a record (int64).
"""

import os
import struct
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from ductile.data.row_sequences import LazyRows
from ductile.data.rows import Row
from ductile.errors import DamagedError

FILES = _ROWS, _INDEX, _CONTINUED = "rows.bin", "index.bin", "continued.bin"
_HEADER, _ENTRY = struct.Struct("=6i"), struct.Struct("=2Q")


def write_rows(folder: Path, rows: Iterable[Row]) -> str:
    """Write the rows and return their fingerprint. Checkpoints store it, so its definition must never change."""
    digest, end = xxhash.xxh3_128(), 0
    with ExitStack() as stack:
        files = data, index, continued = [stack.enter_context((folder / name).open("wb")) for name in FILES]
        for number, row in enumerate(rows):
            continued.write(struct.pack("=q", number) * row.continues)
            ids, labels, weights = row.input_ids.tobytes(), row.labels.tobytes(), row.weights.tobytes()
            documents = np.array(row.documents, np.int32).tobytes()
            values = np.array(row.values, np.float64).tobytes()
            for part in (len(row).to_bytes(8, "little"), ids, labels, weights, documents, values):
                digest.update(part)
            labelled, weighted = labels != ids, weights != weights[:8] * len(row)
            header = _HEADER.pack(len(row), len(row.documents), len(row.values), labelled, weighted, row.paired)
            record = b"".join((header, weights if weighted else weights[:8], values, ids, labels * labelled, documents))
            end += data.write(record)
            index.write(_ENTRY.pack(end, xxhash.xxh3_64_intdigest(record)))
        for file in files:
            file.flush()
            os.fsync(file.fileno())
    return digest.hexdigest()


class StoredRows(LazyRows):
    """The rows in a cache folder. Opening raises OSError or ValueError unless it holds exactly `count` rows."""

    def __init__(self, folder: Path, count: int) -> None:
        self._folder = folder
        self._index = np.memmap(folder / _INDEX, np.uint64, "r").reshape(count, 2)
        self._data = np.memmap(folder / _ROWS, np.uint8, "r")
        if self._index[-1, 0] != len(self._data):
            raise ValueError(f"{folder / _ROWS} is cut short")

    def __len__(self) -> int:
        return len(self._index)

    def record_starts(self) -> NDArray[np.intp]:
        """Return the number of each record's first row."""
        return np.delete(np.arange(len(self)), np.fromfile(self._folder / _CONTINUED, np.int64))

    def row(self, number: int) -> Row:
        end, checksum = self._index[number].tolist()
        record = self._data[int(self._index[number - 1, 0]) if number else 0 : end].tobytes()
        if xxhash.xxh3_64_intdigest(record) != checksum:
            raise DamagedError(f"the cached tokens in {self._folder} are damaged. Remove that folder, and run again")
        length, documents, count, labelled, weighted, paired = _HEADER.unpack_from(record)
        weights = np.frombuffer(record, np.float64, length if weighted else 1, _HEADER.size)
        values = np.frombuffer(record, np.float64, count, _HEADER.size + weights.nbytes)
        numbers = np.frombuffer(record, np.int32, offset=_HEADER.size + weights.nbytes + values.nbytes)
        labels = numbers[length : 2 * length] if labelled else numbers[:length]
        lengths = tuple(numbers[len(numbers) - documents :].tolist())
        weights = np.broadcast_to(weights, length)
        return Row(numbers[:length], labels, weights, lengths, tuple(values.tolist()), bool(paired))
