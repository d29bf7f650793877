import itertools
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ductile import InputError
from ductile.layout.owners import balanced, choose_owners, even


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
