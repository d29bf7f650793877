"""Rows as the tensors of one forward pass."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ductile.data.rows import Row
from ductile.nn.loss import IGNORED
from ductile.transport.device import upload


@dataclass(frozen=True, eq=False)
class Microbatch:
    """Right-padded sequences, as host tensors of shape [sequences, length].

    A row is one sequence, except that a pair is two. All the chosen ones come first, and then all the rejected ones.
    """

    input_ids: Tensor
    labels: Tensor  # not shifted, and -100 where a token is no target
    weights: Tensor
    tokens: Tensor  # False at padding
    count: int  # the number of targets. A labelled row has one
    weight: float  # the targets' total weight; or for pairs and labelled rows, the rows'
    positions: Tensor | None = None  # for packed rows, each token's position in its document
    row_weights: Tensor | None = None  # [rows], for pairs and labelled rows
    values: Tensor | None = None  # [rows, values]: a margin, a class's number, a multi-hot vector, or numbers

    @property
    def targets(self) -> Tensor:
        """True at each token that is predicted."""
        targets = self.labels != IGNORED
        targets[:, 0] = False
        return targets if self.positions is None else targets & (self.positions != 0)

    def to(self, device: torch.device) -> "Microbatch":
        """Return a copy on `device` to compute a loss with. Its floating-point tensors are fp32."""
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        moved = {name: upload(t.float() if t.is_floating_point() else t, device) for name, t in tensors.items()}
        return replace(self, **moved)  # type: ignore[arg-type]


def collate(rows: Sequence[Row]) -> Microbatch:
    """Pad rows of one kind into a microbatch."""
    if not rows[0].values:
        return _padded(rows)
    if rows[0].paired:
        chosen = [row.part(0, row.documents[0]) for row in rows]
        batch = _padded([*chosen, *(row.part(row.documents[0], len(row)) for row in rows)])
    else:
        batch = replace(_padded(rows), count=len(rows))
    weights = [float(row.weights[0]) for row in rows]
    row_weights, values = (torch.tensor(each, dtype=torch.float64) for each in (weights, [row.values for row in rows]))
    return replace(batch, weight=math.fsum(weights), row_weights=row_weights, values=values)


def _padded(rows: Sequence[Row]) -> Microbatch:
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
        _positions(rows, shape[1]) if any(row.documents for row in rows) else None,
    )


def _positions(rows: Sequence[Row], length: int) -> Tensor:
    """Return position ids that restart at each document. The padding counts as one more document."""
    parts = ((*(row.documents or [len(row)]), length - len(row)) for row in rows)
    return torch.from_numpy(np.stack([np.concatenate([np.arange(size) for size in sizes]) for sizes in parts]))
