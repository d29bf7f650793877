import math
import random

import pytest
import torch

from ductile import InputError
from ductile.layout.grid import Grid


def random_sizes(seed):
    """The numbers of replicas, of microbatches in a replica, of context ranks and of tensor ranks."""
    return random.Random(seed).choices(range(1, 5), k=4) if seed else [1, 1, 1, 1]


@pytest.mark.parametrize("seed", range(20))
def test_coordinates_and_groups_are_those_of_a_reshaped_range(seed):
    replicas, microbatches, context, tensor = sizes = random_sizes(seed)
    by_axis = torch.arange(math.prod(sizes)).view(sizes)
    ranks, shards = by_axis.flatten(1, 2), microbatches * context
    grid = Grid(ranks.numel(), replicas, tensor, context)
    assert (grid.shard_ranks, grid.data_ranks) == (shards, replicas * microbatches)
    for replica, shard, position in (ranks >= 0).nonzero().tolist():
        rank = ranks[replica, shard, position].item()
        assert (grid.replica_of(rank), grid.tensor_rank(rank)) == (replica, position)
        assert (grid.data_rank(rank), grid.context_rank(rank)) == divmod(replica * shards + shard, context)
        assert grid.ranks_of_replica(replica)[grid.rank_in_replica(rank)] == rank
        assert [*grid.owner_ranks(rank, shards)] == ranks[replica, shard].tolist()
    for groups, expected in [
        (grid.replica_groups(), ranks.flatten(1)),
        (grid.tensor_groups(), ranks.flatten(0, 1)),
        (grid.context_groups(), by_axis.mT.flatten(0, 2)),
        (grid.microbatch_groups(), by_axis.flatten(2).flatten(0, 1)),
        (grid.owner_groups(shards), ranks.flatten(0, 1)),
        (grid.shard_groups(), ranks.mT.flatten(0, 1)),
        (grid.cross_replica_groups(), ranks.flatten(1).T),
    ]:
        assert [[*group] for group in groups] == expected.tolist()


@pytest.mark.parametrize("done", range(4))
def test_microbatch_m_goes_to_replica_m_mod_replicas_whose_ranks_take_them_in_order(done):
    grid = Grid(12, replicas=3, tensor=2)
    for replica, ranks in enumerate(grid.replica_groups()):
        first, second = (m for m in range(done, done + 6) if m % 3 == replica)
        assert [done + grid.turn(rank, done) for rank in ranks] == [first, first, second, second]


@pytest.mark.parametrize("seed", range(20))
def test_each_microbatch_of_a_round_goes_to_one_group_of_ranks_whatever_its_size(seed):
    replicas, microbatches, context, tensor = sizes = random_sizes(seed)
    grid, plain = Grid(math.prod(sizes), replicas, tensor, context), Grid(replicas * microbatches, replicas)
    turns = [{grid.turn(rank, seed) for rank in ranks} for ranks in grid.microbatch_groups()]
    assert turns == [{plain.turn(rank, seed)} for rank in range(plain.ranks)]
    assert sorted(turn for (turn,) in turns) == [*range(grid.data_ranks)]


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ((6, 2, 2), "does not divide 6"),
        ((4, 0, 1), "must be positive"),
        ((6, 1, 2, 2), "layout.context x layout.tensor x layout.replicas is 4, which does not divide 6"),
        ((4, 1, 1, 0), "context degree must be a positive integer"),
    ],
)
def test_an_impossible_grid_is_refused(sizes, message):
    with pytest.raises(InputError, match=message):
        Grid(*sizes)
