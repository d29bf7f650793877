"""Hashing the frozen part of a sharded model, with the same result on any layout."""

from collections.abc import Iterable, Iterator, Mapping

from torch import Tensor

from ductile.parallel.buckets.bucket import Bucket
from ductile.state.adapter_record import base_term
from ductile.transport.group import Group


def buffer_terms(buffers: Mapping[str, Tensor]) -> dict[str, int]:
    """Each buffer's term of the hash."""
    return {name: base_term(name, None, [buffer]) for name, buffer in buffers.items()}


def frozen_terms(buckets: Iterable[Bucket], group: Group) -> int:
    """Collective. The sum of the frozen parameters' terms. The ranks all-gather one bucket at a time to hash it."""
    return sum(group.gather(sum(term for bucket in buckets if not bucket.trainable for term in _terms(bucket))))


def _terms(bucket: Bucket) -> Iterator[int]:
    """The terms of this rank's share of a bucket's parameters: one for each tensor, or for each expert in a stack."""
    group = bucket.group
    flat = bucket.stored if group.world == 1 else bucket.stored.to(group.device)
    pieces = [bucket.pieces(row) for row in group.all_gather(flat).wait()]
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
