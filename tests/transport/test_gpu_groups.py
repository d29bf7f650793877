"""Groups of GPU ranks: on the simulated device, or on a real one where the fixture has it."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ductile
from ductile.parallel import kernel_setup
from ductile.transport import nccl
from ductile.transport.device import describe
from ductile.transport.group import Group
from tests.gpu import simulated


def _all_collectives(group):
    rank, world, device = group.rank, group.world, group.device
    rows = (torch.arange(world * 5.0).view(world, 5) + 100 * rank).to(device)
    uneven = rows.view(-1)[: (rank + 1) * world].bfloat16()
    results = [
        group.all_gather(rows[0]).wait(),
        group.all_to_all(rows).wait(),
        group.all_to_all(uneven, [rank + 1] * world, [*range(1, world + 1)]).wait(),
        group.reduce_scatter(rows).wait(),
        group.all_reduce(rows.long(), dist.ReduceOp.MAX),
        group.broadcast(rows.clone(), world - 1),
        group.sum_in_order(rows.view(-1)),
    ]
    assert {result.device for result in results} == {device}
    return [result.tolist() for result in results]


def _through_gloo(group):
    return _all_collectives(Group(dist.new_group(backend="gloo"), group.device))


def test_ranks_that_share_a_gpu_through_gloo_get_what_cpu_ranks_get(ranks, gpu_ranks):
    assert gpu_ranks.run(2, _through_gloo) == ranks.run(2, _all_collectives)


def _collectives_of_splitting(group):
    seen = []
    for options in ({}, {}, {"label": "other"}, {"label": "messages", "connect": False}):
        with simulated.counting() as counts:
            group.split([range(group.world)], **options)
        seen.append(set(counts.collectives))
    return seen


def test_each_group_connects_once_as_it_is_made(simulated_ranks):
    every = {"all_gather", "all_reduce", "broadcast", "all_to_all"}
    assert simulated_ranks.run(2, _collectives_of_splitting) == [[every, set(), every, set()]] * 2


def _shard(group, exact=True):
    with mock.patch.object(kernel_setup, "prove", lambda *_: {}):
        return ductile.shard(nn.Linear(3, 2), group, exact=exact)


def _shard_on_unlike_gpus(group, fact):
    facts = describe(group.device)
    with mock.patch.object(kernel_setup, "describe", lambda _: facts | {fact: f"{group.rank}"}):
        _shard(group, exact=False)
        with pytest.raises(ductile.InputError) as caught:
            _shard(group)
    return fact in facts, str(caught.value)


@pytest.mark.parametrize("fact", ["processor", "multiprocessors", "Triton"])
def test_ranks_on_unlike_gpus_are_refused_only_if_the_run_is_exact(gpu_ranks, fact):
    message = f"ranks 0 and 1 disagree on {fact}, which the bits depend on: 0 and 1"
    assert gpu_ranks.run(2, _shard_on_unlike_gpus, fact) == [(True, message)] * 2


def _determinism_after_sharding(group):
    found = []
    for exact in (False, True):
        torch.use_deterministic_algorithms(False)
        torch.backends.cudnn.benchmark = True
        _shard(Group(dist.group.WORLD, group.device), exact)
        found.append((torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark))
    return found


def test_an_exact_model_on_the_users_own_process_group_is_deterministic(gpu_ranks):
    assert gpu_ranks.run(1, _determinism_after_sharding) == [[(False, True), (True, False)]]


def _save_after_a_failure(group, path):
    model, part = _shard(group), group.split([range(group.world)], label="part")
    assert not group.has_failed()
    failing = mock.patch.object(nccl, "has_failed", lambda made: group.rank == 1 and made is part.process_group)
    with failing, pytest.raises(ductile.DuctileError) as caught:
        ductile.save(path, model)
    return str(caught.value)


def test_nothing_is_saved_once_nccl_has_failed_in_any_group_of_any_rank(gpu_ranks, tmp_path):
    for message in gpu_ranks.run(2, _save_after_a_failure, tmp_path / "saved"):
        assert message.startswith("on rank 1: an NCCL collective has failed")
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize(("error", "failed"), [("SUCCESS", False), ("TIMEOUT", True), ("COMM_ERROR", True)])
def test_a_failure_is_read_from_the_nccl_backend_alone(error, failed):
    state = getattr(torch._C._distributed_c10d.ErrorType, error)
    backends = {
        "cpu": SimpleNamespace(name=lambda: "gloo"),
        "cuda": SimpleNamespace(name=lambda: "nccl", get_error=lambda: state),
    }
    assert nccl.has_failed(SimpleNamespace(_device_types=[*backends], _get_backend=backends.get)) == failed
