"""Running a GPU's kernels on tensors in host memory, a batch at a time.

While the kernels of one batch run, the next batch is uploaded and the previous one is downloaded.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ductile.parallel.offload.link import HostLink, Transfer

BATCH_ELEMENTS = 1 << 24
"""The length of a batch, over all its rows. A copy of this size takes far longer than its launch."""

BATCHES_ON_GPU = 3
"""The most batches that take GPU memory at once. Batches that are only read take that of two."""

Access = Literal["read", "write", "update"]
Row = Sequence[Any]
"""Flat tensors of one length, and None for any that is absent. A tensor that is on the GPU is used where it is."""


def batches(lengths: Sequence[int], elements: int) -> Iterator[list[tuple[int, slice]]]:
    """Cut rows of these lengths into batches of (row, part). Short rows share a batch, and long ones span several."""
    batch, room = [], elements
    for index, total in enumerate(lengths):
        start = 0
        while length := min(room, total - start):
            batch.append((index, slice(start, start + length)))
            start, room = start + length, room - length
            if not room:
                yield batch
                batch, room = [], elements
    if batch:
        yield batch


def stream_batches(
    link: HostLink | None,
    batched: Sequence[Sequence[Row]],
    access: Sequence[Access],
    work: Callable[[int, Sequence[Row]], None],
) -> None:
    """Call `work(number, rows)` for each batch, with its tensors on the GPU. The host must `settle` to see the results.

    `access` says what the work does to each column. No batch may read host memory that an earlier one writes.
    """
    if link is None:
        for number, rows in enumerate(batched):
            work(number, rows)
        return
    link.retire()
    leaving = None
    arriving = [_upload(link, rows, access) for rows in batched[:1]]
    for number, rows in enumerate(batched):
        arriving += [_upload(link, later, access) for later in batched[number + 1 : number + 2]]
        copies, transfer = arriving.pop(0)
        transfer.wait()
        work(number, copies)
        if written := _pairs(rows, copies, access, skip="read"):
            earlier, leaving = leaving, link.download(written)
            if earlier:
                earlier.wait()
        del copies, written  # before the next batch is allocated
    link.retire()


def stream_rows(
    link: HostLink | None,
    rows: Sequence[Row],
    access: Sequence[Access],
    work: Callable[[Sequence[int], Sequence[Row]], None],
) -> None:
    """`stream_batches` for elementwise work. `work(indices, parts)` gets parts of the rows that have these indices."""
    if link is None:
        return work(range(len(rows)), rows)
    cuts = [*batches([len(row[0]) for row in rows], BATCH_ELEMENTS)]
    batched = [[part_of(rows[index], part) for index, part in cut] for cut in cuts]
    stream_batches(link, batched, access, lambda number, parts: work([index for index, _ in cuts[number]], parts))


def part_of(row: Row, part: slice) -> Row:
    return [None if tensor is None else tensor[part] for tensor in row]


def _upload(link: HostLink, rows: Sequence[Row], access: Sequence[Access]) -> tuple[Sequence[Row], Transfer]:
    copies = [[torch.empty_like(t, device=link.gpu) if t is not None and t.is_cpu else t for t in row] for row in rows]
    return copies, link.upload([(copy, host) for host, copy in _pairs(rows, copies, access, skip="write")])


def _pairs(
    rows: Sequence[Row], copies: Sequence[Row], access: Sequence[Access], *, skip: Access
) -> list[tuple[Tensor, Tensor]]:
    """Each host tensor with its copy on the GPU, but for the columns whose access is `skip`."""
    return [
        (tensor, copy)
        for row, copied in zip(rows, copies, strict=True)
        for tensor, copy, kind in zip(row, copied, access, strict=True)
        if copy is not tensor and kind != skip
    ]
