"""The index of a Megatron data set. The `.bin` beside it holds the sequences' tokens, one after another.

All numbers are little-endian. An index holds:
- the magic bytes, a version (uint64), a code for the tokens' dtype (uint8), and the lengths S and D (uint64)
- each sequence's length in tokens (S int32), and then each one's offset in bytes (S int64)
- the sequence at which each document starts, and after the last document, S (D int64)
- only in a multimodal data set, each sequence's mode (S int8)
"""

import bisect
import struct

import numpy as np
from numpy.typing import NDArray

from ductile.data.token_files.mapped import MappedFile

_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\x00\x00"
_DTYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # 6 and 7 are floating-point
_INT32, _INT64 = np.dtype("<i4"), np.dtype("<i8")
_DAMAGED = "its index is damaged"


class MegatronIndex:
    """Reads only the entries that it needs. Raises ValueError for a bad one."""

    def __init__(self, file: MappedFile, data_bytes: int) -> None:
        header = file.bytes(0, _HEADER.size)
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            raise ValueError("the .idx beside it is not an index of Megatron's memory-mapped format")
        _, version, code, self._sequences, self._documents = _HEADER.unpack(header)
        if version != 1 or code not in _DTYPES:
            raise ValueError(f"its index has the version {version} and the dtype code {code}, which are not supported")
        self.file, self.dtype = file, np.dtype(_DTYPES[code])
        self._offsets_at = _HEADER.size + 4 * self._sequences
        self._documents_at = self._offsets_at + 8 * self._sequences
        if file.size != (size := self._documents_at + 8 * self._documents):
            if file.size == size + self._sequences:
                raise ValueError("it is multimodal, and only text is supported")
            raise ValueError(f"its index has {file.size:,} bytes, and the index's header says {size:,}")
        last = self._sequences - 1
        self._end = self._offset(last) + int(self._lengths(last, last + 1)[0]) * self.dtype.itemsize if last >= 0 else 0
        if self._end != data_bytes:
            raise ValueError(f"it has {data_bytes:,} bytes, and its index describes {self._end:,}")

    def document_starts(self, start: int, stop: int) -> NDArray[np.int64]:
        """Return the positions after `start` and before `stop` at which a document starts. They count tokens."""
        size, numbers = self.dtype.itemsize, range(self._documents)
        first = bisect.bisect_right(numbers, start * size, key=self._document_offset)
        last = bisect.bisect_left(numbers, stop * size, first, key=self._document_offset)
        if first == last:
            return np.empty(0, np.int64)
        sequences = self.file.array(self._documents_at, _INT64, first, last)
        low, high = int(sequences[0]), int(sequences[-1]) + 1
        if (np.diff(sequences) < 0).any() or not 0 <= low < high <= self._sequences:
            raise ValueError(_DAMAGED)
        before = max(low - 1, 0)
        offsets = self.file.array(self._offsets_at, _INT64, before, high)
        lengths = self._lengths(before, high)[:-1].astype(np.int64)
        if (np.diff(offsets) != lengths * size).any() or (lengths < 0).any():
            raise ValueError(_DAMAGED)
        return np.unique(offsets[sequences - before] // size)  # An empty document starts where the next one does.

    def _lengths(self, start: int, stop: int) -> NDArray[np.int32]:
        return self.file.array(_HEADER.size, _INT32, start, stop)

    def _offset(self, sequence: int) -> int:
        return int.from_bytes(self.file.bytes(self._offsets_at + 8 * sequence, 8), "little", signed=True)

    def _document_offset(self, document: int) -> int:
        sequence = int.from_bytes(self.file.bytes(self._documents_at + 8 * document, 8), "little", signed=True)
        if not 0 <= sequence <= self._sequences:
            raise ValueError(_DAMAGED)
        return self._offset(sequence) if sequence < self._sequences else self._end
