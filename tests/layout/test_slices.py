"""The slices of tensor ranks, against indexing."""

import random

import torch

from ductile.layout.piece import Piece
from ductile.layout.slices import Slicing, reaches_every_rank, slice_of


def test_slices_cover_a_dim_once_and_in_order():
    for length in range(40):
        for degree in range(1, 9):
            slices = [
                range(start, start + size) for start, size in (slice_of(length, r, degree) for r in range(degree))
            ]
            assert [index for one in slices for index in one] == [*range(length)]
            assert reaches_every_rank(length, degree) == all(slices)


def test_ranks_repeat_the_slices_of_a_part_that_has_too_few():
    fused = Slicing(0, (8, 4, 2), (4, 2, 1))
    assert [fused.ranges(rank, 4) for rank in (0, 1, 3)] == [
        ((0, 2), (8, 2), (12, 2)),
        ((2, 2), (8, 2), (12, 2)),
        ((6, 2), (10, 2), (12, 2)),
    ]


def test_the_overlaps_with_all_pieces_assemble_a_ranks_slice_of_each_part():
    draw = random.Random(0)
    for _ in range(200):
        degree, world, shape = draw.randint(2, 4), draw.randint(1, 7), [draw.randint(1, 5) for _ in range(3)]
        parts = tuple(draw.randint(1, 3) * degree**2 - draw.randint(0, 1) for _ in range(draw.randint(1, 3)))
        shape, rank = shape[: draw.randint(1, 3)], draw.randrange(degree)
        shape[dim := draw.randrange(len(shape))] = sum(parts)
        whole, slicing = torch.arange(torch.Size(shape).numel()).view(shape), Slicing(dim, parts)
        made = torch.full(slicing.shape_of(tuple(shape), rank, degree), -1)
        for span in map(Piece(tuple(shape), 0, world).span_of, range(world)):
            for source, target in slicing.overlaps(span, tuple(shape), rank, degree):
                target.of(made.view(-1)).copy_(source.of(whole.view(-1)[span.start : span.stop]))
        assert torch.equal(made, torch.cat([part.chunk(degree, dim)[rank] for part in whole.split(parts, dim)], dim))
