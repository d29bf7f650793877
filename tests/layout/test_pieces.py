import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ductile import Box, Piece, Span, StateError, copy_overlap
from ductile.layout.overlap import source_ranks

shapes = st.lists(st.integers(0, 5), max_size=4).map(tuple)


@st.composite
def partitions(draw, shape):
    """The whole tensor, cut along one dim and dealt out to groups: owners, tensor slices, fused halves."""
    if not shape or draw(st.booleans()):
        return [(Box.whole(shape),)]
    dim = draw(st.integers(0, len(shape) - 1))
    edges = [0, *sorted(draw(st.lists(st.integers(0, shape[dim]), max_size=3))), shape[dim]]
    boxes = [
        Box(tuple(a if d == dim else 0 for d in range(len(shape))), (*shape[:dim], b - a, *shape[dim + 1 :]))
        for a, b in itertools.pairwise(edges)
    ]
    groups = draw(st.integers(1, len(boxes)))
    return [tuple(boxes[group::groups]) for group in range(groups)]


def values_of(tensor, piece):
    parts = [
        tensor[tuple(slice(a, a + n) for a, n in zip(b.start, b.size, strict=True))].flatten() for b in piece.boxes
    ]
    flat = torch.cat(parts)
    slots = math.ceil(len(flat) / piece.world)
    return torch.cat([flat, flat.new_zeros(slots * piece.world - len(flat))])[piece.rank * slots :][:slots]


@given(st.data(), shapes, st.integers(1, 5), st.integers(1, 5), st.booleans())
def test_any_piece_is_the_sum_of_its_overlaps_with_any_layout(data, shape, old_world, new_world, by_reading):
    tensor = torch.arange(1, math.prod(shape) + 1).view(shape)
    sources = data.draw(partitions(shape))
    for boxes in data.draw(partitions(shape)):
        for target in (Piece(shape, rank, new_world, boxes) for rank in range(new_world)):
            out = torch.zeros(target.slots, dtype=torch.int64)
            for source_boxes in sources:
                for rank in source_ranks(Piece(shape, 0, old_world, source_boxes), target.span):
                    source = Piece(shape, rank, old_world, source_boxes)
                    held = values_of(tensor, source)
                    held[len(source.span) :] = -1  # padding must never be copied

                    def read(offset, into, held=held):
                        into.copy_(held[offset : offset + len(into)])

                    copy_overlap(source.span, read if by_reading else held, target.span, out)
            assert torch.equal(out, values_of(tensor, target))


@given(shapes, st.integers(1, 40))
def test_the_ranks_spans_tile_the_tensor_in_order(shape, world):
    spans = [Piece(shape, rank, world).span for rank in range(world)]
    assert [span.start for span in spans] == [0, *(span.stop for span in spans[:-1])]
    assert spans[-1].stop == math.prod(shape)


def test_finding_sources_visits_only_those_that_overlap():
    target = Piece((10**6, 10**6), 500_000, 10**6).span
    assert source_ranks(Piece((10**6, 10**6), 0, 2 * 10**6), target) == [10**6, 10**6 + 1]
    assert source_ranks(Piece((4, 4), 0, 4), Span.of(Box((1, 0), (2, 4)))) == [1, 2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (((3,), 2, 2), "rank 2"),
        (((3,), 0, 0), "world of 0"),
        (((-1,),), "negative"),
        (((2**40, 2**40),), "64 bits"),
        (((4,), 0, 1, (Box((2,), (3,)),)), "inside"),
        (((4,), 0, 1, (Box((0,), (3,)), Box((2,), (2,)))), "overlaps"),
    ],
)
def test_an_impossible_piece_is_refused(arguments, message):
    with pytest.raises(StateError, match=message):
        Piece(*arguments)
