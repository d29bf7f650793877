"""Each of `Group`'s collectives on a GPU's tensors. These come first on new hardware, as all else rests on them."""

import pytest
import torch
import torch.distributed as dist


def collectives(group, dtype):
    rank, world = group.rank, group.world

    def values(source, *shape):
        return (torch.arange(torch.Size(shape).numel()).view(shape) % 7 + 10 * source).to(dtype)

    def mine(*shape):
        return values(rank, *shape).to(group.device)

    everyone = range(world)
    gathered = group.all_gather(mine(1031)).wait()
    assert torch.equal(gathered.cpu(), torch.stack([values(source, 1031) for source in everyone]))
    exchanged = group.all_to_all(mine(world, 1031)).wait()
    assert torch.equal(exchanged.cpu(), torch.stack([values(source, world, 1031)[rank] for source in everyone]))
    # Rank r sends r rows to each, so rank 0 sends nothing.
    uneven = group.all_to_all(mine(rank, 5).repeat(world, 1), [rank] * world, [*everyone]).wait()
    assert torch.equal(uneven.cpu(), torch.cat([values(source, source, 5) for source in everyone]))
    reduced = group.reduce_scatter(mine(world, 1031)).wait()
    assert torch.equal(reduced.cpu()[0], sum(values(source, world, 1031)[rank] for source in everyone))
    assert torch.equal(group.all_reduce(mine(9), dist.ReduceOp.MAX).cpu(), values(world - 1, 9))
    assert torch.equal(group.broadcast(mine(9), world - 1).cpu(), values(world - 1, 9))
    assert group.gather(rank) == [*everyone]
    again = group.split([everyone], label="another")
    assert torch.equal(again.all_gather(mine(1031)).wait().cpu(), gathered.cpu())
    return group.device.type


@pytest.mark.parametrize("world", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_collectives_move_a_gpus_tensors(gpu_ranks, world):
    for dtype in (torch.bfloat16, torch.float32, torch.uint8, torch.int64):
        assert "cpu" not in gpu_ranks.run(world, collectives, dtype)
