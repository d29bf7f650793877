"""Which rows make each window and microbatch. No rank appears here: the position in the data is one number."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ductile.data.rows import Row
from ductile.nn.loss import IGNORED
from ductile.nn.seeds import derive_seed


@dataclass(frozen=True)
class Order:
    """Positions count rows from the start of the run, across epochs. A window never crosses an epoch's end."""

    rows: int
    step_rows: int
    micro_rows: int
    seed: int
    shuffle: bool

    @property
    def steps_an_epoch(self) -> int:
        return -(-self.rows // self.step_rows)

    def rest_of_window(self, position: int) -> list[range]:
        """The positions of each microbatch from `position` to the end of its window."""
        offset = position % self.rows
        end = position + min(self.step_rows - offset % self.step_rows, self.rows - offset)
        return [range(start, min(start + self.micro_rows, end)) for start in range(position, end, self.micro_rows)]

    def row_at(self, position: int) -> int:
        epoch, offset = divmod(position, self.rows)
        return int(_permutation(self.rows, derive_seed("order", self.seed, epoch))[offset]) if self.shuffle else offset


@functools.lru_cache(maxsize=1)
def _permutation(length: int, seed: int) -> NDArray[np.intp]:
    """Keeps the bits: sorting by a fixed hash (SplitMix64), which no library's new release can change."""
    keys = np.arange(1, length + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.argsort(keys ^ (keys >> np.uint64(31)), kind="stable")


@dataclass(frozen=True, eq=False)
class Microbatch:
    """Rows padded on the right, as [rows, length], with their number of targets and the targets' total weight."""

    input_ids: Tensor
    labels: Tensor
    weights: Tensor
    tokens: Tensor  # false at padding
    count: int
    weight: float


def collate(rows: Sequence[Row]) -> Microbatch:
    shape = len(rows), max(len(row.input_ids) for row in rows)
    input_ids, labels, weights = np.zeros(shape, np.int64), np.full(shape, IGNORED, np.int64), np.zeros(shape)
    for index, row in enumerate(rows):
        length = len(row.input_ids)
        input_ids[index, :length], labels[index, :length], weights[index, :length] = (
            row.input_ids,
            row.labels,
            row.weights,
        )
    targets = weights[:, 1:][labels[:, 1:] != IGNORED]
    return Microbatch(
        torch.from_numpy(input_ids),
        torch.from_numpy(labels),
        torch.from_numpy(weights),
        torch.arange(shape[1]) < torch.tensor([[len(row.input_ids)] for row in rows]),
        len(targets),
        math.fsum(targets),
    )
