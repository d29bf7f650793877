"""The simulated device catches the bugs that it is there for, and counts what CUDA would do."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.gpu import simulated


def on_ranks(world=1):
    """Makes a test of a function that takes a rank's group, and asserts on that rank."""

    def decorate(function):
        def test(simulated_ranks):
            simulated_ranks.run(world, _call, function.__name__)

        test.body = function
        return test

    return decorate


def _call(group, name):
    globals()[name].body(group)


def cost(function):
    with simulated.counting() as counts:
        function()
    return counts.launches, counts.syncs


@on_ranks()
def test_a_module_trains_as_on_the_cpu(group):
    results = []
    for device in ("cpu", group.device):
        torch.manual_seed(0)
        module = torch.nn.Sequential(torch.nn.Embedding(9, 5), torch.nn.Linear(5, 7), torch.nn.LayerNorm(7)).to(device)
        ids = torch.tensor([1, 4, 4, 6], device=device)
        F.cross_entropy(module(ids), ids).backward()
        results.append([parameter.grad.cpu() for parameter in module.parameters()])
    torch.testing.assert_close(*results)


@on_ranks()
def test_tensors_on_the_host_are_refused(group):
    x = torch.ones(3, device=group.device)
    for bug in (
        lambda: x + torch.ones(3),
        lambda: torch.ones(()).add_(x.sum()),
        lambda: torch.ones(3)[x.long()],
        lambda: torch.stack([x.sum(), torch.ones(())]),
        lambda: x.index_select(0, torch.tensor([0])),
    ):
        with pytest.raises(RuntimeError, match="same device"):
            bug()
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()
    assert (x * torch.tensor(2.0))[torch.tensor([0, 2])].tolist() == [2, 2]


@on_ranks()
def test_what_cuda_cannot_do_is_refused(group):
    x = torch.ones(2, 2, device=group.device)
    with pytest.raises(RuntimeError, match="deterministic"):
        x.histc(4, 0, 3)
    with pytest.raises(RuntimeError, match="not implemented"):
        x.long() @ x.long()
    assert x.int().histc(4, 0, 3).tolist() == [0, 4, 0, 0]


@on_ranks()
def test_new_and_freed_memory_cannot_be_used(group):
    assert torch.empty(5, device=group.device).isnan().all()
    x = torch.ones(64, device=group.device)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        x[3:].sum()
    x.untyped_storage().resize_(256)
    assert x.isnan().all()


@on_ranks()
def test_the_device_has_a_generator_of_its_own(group):
    x, state = torch.ones(64, device=group.device), torch.get_rng_state()
    torch.sim.manual_seed(1)
    first, second = F.dropout(x), F.dropout(x)
    torch.sim.manual_seed(1)
    assert torch.equal(F.dropout(x), first)
    assert not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), state)


@on_ranks()
def test_a_copy_to_the_host_is_wrong_until_it_is_waited_for(group):
    x = torch.ones(3, device=group.device)
    early, event = x.to("cpu", non_blocking=True), torch.sim.current_stream().record_event()
    late = x.add_(1).to("cpu", non_blocking=True)
    assert early.isnan().all()
    event.synchronize()
    assert early.tolist() == [1, 1, 1]
    assert late.isnan().all()
    torch.sim.synchronize()
    assert late.tolist() == [2, 2, 2]


def copy_aside(target, source, *, after):
    """Start a copy on a new stream, which first waits for the streams in `after`. Returns that stream."""
    side = torch.sim.Stream()
    for stream in after:
        side.wait_stream(stream)
    with torch.sim.stream(side):
        target.copy_(source, non_blocking=True)
    return side


@on_ranks()
def test_a_copy_on_a_side_stream_is_wrong_for_streams_that_have_not_waited(group):
    main, host = torch.sim.current_stream(), torch.zeros(3)
    x, early, late = (torch.ones(3, device=group.device) for _ in range(3))
    down = copy_aside(host, x, after=[main])
    ups = copy_aside(early, host, after=[main]), copy_aside(late, host, after=[main, down])
    assert late.isnan().all()
    for up in ups:
        main.wait_stream(up)
    assert host.isnan().all() and early.isnan().all() and late.tolist() == [1, 1, 1]


@on_ranks()
def test_a_side_streams_memory_must_be_ready_and_stay_as_it_is(group):
    main, host, x = torch.sim.current_stream(), torch.zeros(3), torch.ones(3, device=group.device)
    with pytest.raises(RuntimeError, match="without waiting for the kernels"):
        copy_aside(host, x, after=[])
    side = copy_aside(host, x, after=[main])
    x.add_(1)
    with pytest.raises(RuntimeError, match="changed while a side stream"):
        main.wait_stream(side)
    side = copy_aside(x, torch.zeros(3), after=[main])
    del x
    with pytest.raises(RuntimeError, match="freed while a side stream"):
        main.wait_stream(side)


@on_ranks()
def test_launches_and_syncs_are_counted(group):
    x, host = torch.ones(4, 6, device=group.device), torch.ones(3)
    assert cost(lambda: (x.view(-1)[2:], x.T, x.chunk(2), torch.empty_like(x), x[:0] + 1, host + 1)) == (0, 0)
    assert cost(lambda: (x * 2).sum().item()) == (2, 1)
    assert cost(lambda: x[x > 0]) == (2, 1)
    assert cost(x.tolist) == cost(lambda: host.to(x.device)) == (0, 1)
    assert cost(lambda: torch.tensor([1, 2], device=x.device)) == (0, 1)
    assert cost(lambda: host.to(x.device, non_blocking=True)) == (1, 0)
    with simulated.counting() as counts:
        x.nonzero()
    (site,) = counts.sync_sites
    assert site.startswith("gpu/test_simulated.py:")


@on_ranks()
def test_an_operator_on_lists_is_one_launch_only_on_its_fast_path(group):
    x = torch.ones(4, 6, device=group.device)
    rows, columns, halves = [*x], [*x.T[:4]], [*x.bfloat16()]
    assert cost(lambda: torch._foreach_mul(rows, 2)) == cost(lambda: torch._foreach_copy_(halves, rows)) == (1, 0)
    assert cost(lambda: torch._foreach_mul(columns, 2)) == cost(lambda: torch._foreach_add_(rows, halves)) == (4, 0)
    dense, strided = [x.new_empty(4, 3) for _ in range(2)], [x.new_empty(3, 4).T for _ in range(2)]
    assert cost(lambda: torch.split_with_sizes_copy(x, [3, 3], 1, out=dense)) == (1, 0)
    assert cost(lambda: torch.split_with_sizes_copy(x, [3, 3], 1, out=strided)) == (2, 0)
    assert cost(lambda: torch._chunk_cat(dense, 0, 2)) == (1, 0)
    assert cost(lambda: torch._chunk_cat(strided, 0, 2)) == (3, 0)


@on_ranks()
def test_triton_kernels_run_on_device_tensors_alone(group):
    from tests.gpu import samples

    x, out = torch.arange(50.0, device=group.device), torch.empty(50, device=group.device)
    assert cost(lambda: samples.scale[(2,)](x, out, 3.0, 50, 32)) == (1, 0)
    assert torch.equal(out, 3 * x)
    with pytest.raises(ValueError, match="cpu tensor"):
        samples.scale[(2,)](x.cpu(), out, 3.0, 50, 32)

    out.untyped_storage().resize_(0).resize_(200)
    out.fill_(1)
    samples.double_through_table[(2,)](torch.tensor([out.data_ptr(), out[8:].data_ptr()], device=x.device), 4)
    assert out[:13].tolist() == [2] * 4 + [1] * 4 + [2] * 4 + [1]


@on_ranks()
def test_counting_skips_only_kernels_that_write_floats(group):
    from tests.gpu import samples

    x = torch.arange(50, device=group.device)
    with simulated.only_counting():
        floats, integers = x.new_empty(50, dtype=torch.float32), torch.empty_like(x)
        for out in (floats, integers) * 2:
            assert cost(lambda out=out: samples.scale[(2,)](x, out, 3, 50, 32)) == (1, 0)
    assert torch.equal(integers, 3 * x)
    assert floats[32:].abs().max() < 1


@on_ranks(2)
def test_a_collective_is_wrong_until_it_is_waited_for(group):
    pending = group.all_gather(torch.full((2,), float(group.rank), device=group.device))
    assert pending.result.isnan().all()
    assert cost(pending.wait) == (0, 0)
    assert pending.result.tolist() == [[0, 0], [1, 1]]

    pending = group.all_to_all(data := torch.ones(2, 3, device=group.device))
    data.zero_()
    with pytest.raises(RuntimeError, match="changed while it was in flight"):
        pending.wait()


@on_ranks(2)
def test_nccl_takes_only_contiguous_tensors_on_the_device(group):
    with pytest.raises(RuntimeError, match="on nccl got a tensor on cpu"):
        dist.all_reduce(torch.ones(2))
    with pytest.raises(ValueError, match="contiguous"):
        group.all_to_all(torch.ones(3, 2, device=group.device).T)
    assert group.all_reduce(torch.tensor([group.rank + 1], device=group.device), dist.ReduceOp.SUM).item() == 3
    assert group.gather(group.rank) == [0, 1]
