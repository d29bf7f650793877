"""The replica count that `layout.replicas: auto` gives."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ductile.launch.elastic import fit_layout
from ductile.layout.hosts import Hosts
from ductile.recipe.keys import Layout
from ductile.recipe.ownership import grid_of


def hosts_with(sizes):
    names = [host for host, size in enumerate(sizes) for _ in range(size)]
    return Hosts.of(names, [100.0] * len(names))


@pytest.mark.parametrize(
    ("sizes", "state", "multiple", "replicas"),
    [
        ([8] * 6, 400, 1, 6),
        ([8] * 6, 401, 1, 3),
        ([8] * 5, 401, 1, 1),
        ([8] * 6, 1e9, 1, 1),
        ([8] * 6, 1, 16, 3),
        ([8, 4], 1, 1, 3),
        ([8], 1, 1, 1),
    ],
)
def test_a_replica_is_the_fewest_hosts_that_hold_the_state_in_half_their_memory(sizes, state, multiple, replicas):
    assert hosts_with(sizes).replicas(sum(sizes), state, multiple) == replicas


@given(st.integers(1, 12), st.sampled_from([2, 4, 8]), st.integers(1, 2), st.integers(1, 9), st.floats(0, 3000))
def test_any_number_of_hosts_gives_a_valid_layout_with_no_spare(count, size, tensor, expert, state):
    fit = fit_layout(Layout(replicas="auto", tensor=tensor, expert=expert), count * size)
    assert (fit.ranks, fit.layout.replicas, fit.layout.tensor) == (count * size, "auto", tensor)
    replicas = hosts_with([size] * count).replicas(fit.ranks, state, tensor * fit.layout.expert)
    grid = grid_of(fit.layout.model_copy(update={"replicas": replicas}), fit.ranks)
    assert grid.replica_ranks % size == 0 and (replicas == 1 or state <= 50 * grid.replica_ranks)
