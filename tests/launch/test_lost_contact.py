"""The watchdog must tell an error that another rank's death has caused from one of this rank's own."""

import pytest
import torch
import torch.distributed as dist

from ductile.training.watchdog import _is_lost_contact
from tests.support.ranks import cut_connections

COLLECTIVES = {
    "gather": lambda group, data: group.gather(None),
    "all_gather": lambda group, data: group.all_gather(data).wait(),
    "all_to_all": lambda group, data: group.all_to_all(data).wait(),
    "reduce_scatter": lambda group, data: group.reduce_scatter(data.view(2, 1)).wait(),
    "all_reduce": lambda group, data: group.all_reduce(data, dist.ReduceOp.MAX),
    "broadcast": lambda group, data: group.broadcast(data, root=1),
}


def _misjudged_without_rank_1(group):
    misjudged = []
    for name, collective in COLLECTIVES.items():
        pair = group.split([range(2)], label=name)
        group.gather(None)
        if group.rank == 1:
            cut_connections(pair)
            continue
        with pytest.raises(RuntimeError) as caught:
            collective(pair, torch.ones(2))
        if not _is_lost_contact(caught.value):
            misjudged.append(name)
    return misjudged


def test_every_collective_that_loses_its_peer_has_lost_contact(ranks):
    assert ranks.run(2, _misjudged_without_rank_1)[0] == []


def _misshapen_collective(group):
    with pytest.raises(RuntimeError, match="view size is not compatible") as caught:
        group.reduce_scatter(torch.ones(3, 2).T)
    return _is_lost_contact(caught.value)


def test_a_bug_in_the_use_of_a_collective_has_not(ranks):
    assert ranks.run(2, _misshapen_collective) == [False, False]
