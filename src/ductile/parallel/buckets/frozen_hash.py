"""Identifying the frozen part of a sharded model, whatever its layout."""

from collections.abc import Iterable, Iterator, Mapping

from torch import Tensor

from ductile.parallel.buckets.bucket import Bucket
from ductile.state.adapter_record import base_term
from ductile.transport.group import Group


def buffer_terms(buffers: Mapping[str, Tensor]) -> dict[str, int]:
    return {name: base_term(name, None, [buffer]) for name, buffer in buffers.items()}


def frozen_terms(buckets: Iterable[Bucket], group: Group) -> int:
    """Collective. It gathers one bucket at a time, and the ranks share the hashing."""
    return sum(group.gather(sum(term for bucket in buckets if not bucket.trainable for term in _terms(bucket))))


def _terms(bucket: Bucket) -> Iterator[int]:
    group = bucket.group
    pieces = [bucket.pieces(row) for row in group.all_gather(bucket.flat).wait()]
    for placement in bucket.placements[group.rank :: group.world]:
        name, piece = placement.name, placement.piece
        if placement.layer is None:
            yield base_term(name, None, (held[name][: len(piece.span_of(r))] for r, held in enumerate(pieces)))
            continue
        (box,) = piece.boxes
        size = box.numel // max(box.size[0], 1)
        for index in range(box.size[0]):
            start, stop = index * size, (index + 1) * size
            ranges = ((r, r * piece.slots) for r in piece.holders(start, stop))
            parts = (pieces[r][name][max(start - first, 0) : stop - first] for r, first in ranges)
            yield base_term(name, box.start[0] + index, parts)
