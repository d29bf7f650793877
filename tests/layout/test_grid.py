import pytest
import torch

from ductile import InputError
from ductile.layout.grid import Grid


@pytest.mark.parametrize(("replicas", "shards", "tensor"), [(1, 1, 1), (1, 3, 2), (3, 1, 2), (2, 3, 1), (2, 4, 3)])
def test_coordinates_and_groups_are_those_of_a_reshaped_range(replicas, shards, tensor):
    ranks = torch.arange(replicas * shards * tensor).view(replicas, shards, tensor)
    grid = Grid(ranks.numel(), replicas, tensor)
    for replica, shard, position in (ranks >= 0).nonzero().tolist():
        rank = ranks[replica, shard, position].item()
        assert (grid.replica_of(rank), grid.tensor_rank(rank)) == (replica, position)
        assert grid.data_rank(rank) == replica * shards + shard
        assert grid.ranks_of_replica(replica)[grid.rank_in_replica(rank)] == rank
        assert [*grid.owner_ranks(rank, shards)] == ranks[replica, shard].tolist()
    for groups, expected in [
        (grid.replica_groups(), ranks.flatten(1)),
        (grid.tensor_groups(), ranks.flatten(0, 1)),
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


@pytest.mark.parametrize(("sizes", "message"), [((6, 2, 2), "does not divide 6"), ((4, 0, 1), "must be positive")])
def test_an_impossible_grid_is_refused(sizes, message):
    with pytest.raises(InputError, match=message):
        Grid(*sizes)
