import itertools
import re
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ductile import InputError
from ductile.layout.owners import Ownership, balanced, choose_owners, even
from ductile.layout.work import rank_boundaries, shared_part, work_shape
from tests.support.sharded import piece_of


def test_experts_are_split_as_evenly_as_they_can_be():
    assert (even(32, 3), even(2, 4)) == ((0, 11, 22, 32), (0, 1, 2, 2, 2))
    assert choose_owners({1: 5, 2: 5, 4: 8}, 4, 2, {1: [0, 0, 5], 2: "local"}).layers == {
        1: (0, 0, 5),
        2: None,
        4: (0, 4, 8),
    }


@given(st.lists(st.integers(0, 30), min_size=1, max_size=7), st.integers(1, 4))
def test_balanced_owners_have_the_lightest_possible_busiest_owner(loads, degree):
    def busiest(edges):
        return max(sum(loads[a:b]) for a, b in itertools.pairwise(edges))

    edges = balanced(loads, degree)
    choose_owners({0: len(loads)}, degree, degree, edges)
    inner = itertools.combinations_with_replacement(range(len(loads) + 1), degree - 1)
    best = min(busiest((0, *cuts, len(loads))) for cuts in inner)
    assert busiest(edges) == best
    assert edges == even(len(loads), degree) or busiest(even(len(loads), degree)) > best


@pytest.mark.parametrize(
    ("degree", "owners", "message"),
    [
        (3, None, "must divide the 4 shard ranks: 1, 2, 4"),
        (2, [0, 5], "needs 3 boundaries that start at 0, never fall and end at the 5 experts, such as [0, 3, 5]"),
        (2, [1, 3, 5], "are [1, 3, 5]"),
        (2, [0, 6, 5], "are [0, 6, 5]"),
        (2, [0, 3, 4], "are [0, 3, 4]"),
        (2, {0: [0, 3, 5]}, "layer 0 has no experts. The layers that have are 1, 2"),
    ],
)
def test_bad_owners_are_refused_with_values_that_would_work(degree, owners, message):
    with pytest.raises(InputError, match=re.escape(message)):
        choose_owners({1: 5, 2: 5}, 4, degree, owners)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=3).filter(sum), st.integers(1, 7), st.integers(0, 11))
def test_an_owners_ranks_run_each_expert_once_and_find_all_of_it_in_their_pieces(counts, size, each):
    owners, ranks = tuple(itertools.accumulate([0, *counts])), len(counts) * size
    stack, ownership = torch.arange(owners[-1] * each).view(owners[-1], each), Ownership(len(counts), {0: owners})
    edges = rank_boundaries(owners, ranks)
    assert len(edges) == ranks + 1 and edges[::size] == owners
    for rank, (first, last) in enumerate(itertools.pairwise(edges)):
        (owner, inside), piece = divmod(rank, size), ownership.piece(tuple(stack.shape), 0, rank, ranks)
        assert abs(first - owners[owner] - Fraction(counts[owner] * inside, size)) <= Fraction(1, 2)
        assert last - first in (counts[owner] // size, -(-counts[owner] // size))
        assert work_shape(piece) == (last - first, each)

        found, fetched = torch.zeros((last - first) * each, dtype=torch.int64), 0
        for holder in range(size):
            in_piece, in_stack = shared_part(piece, holder, inside)
            found[in_stack] += 1 + piece_of(stack[owners[owner] : owners[owner + 1]], holder, size)[in_piece]
            fetched += len(found[in_stack]) * (holder != inside)
        assert torch.equal(found, 1 + stack[first:last].flatten())
        # Half an expert at each end, and what rounding the pieces' length up has shifted.
        assert fetched <= (each + size if counts[owner] % size else 0)
