"""Device memory at real shapes, counted on the simulated device, and what `ductile plan` says of it."""

import psutil
import pytest
import torch

from ductile.transport.device import host_buffer
from tests.gpu.footprint.count import count
from tests.gpu.footprint.jobs import JOBS, TOLERANCE, WHOLE_MODELS
from tests.gpu.simulated.hollow import hollow
from tests.support.runs import slow_except


def follow_a_matmul(group):
    before, seen = psutil.Process().memory_info().rss, []
    with hollow() as (device, host):
        weight = torch.zeros(100_000, 100_000, device=group.device, requires_grad=True)
        loss = (torch.ones(50_000, 100_000, device=group.device) @ weight).sum()
        seen.append(device.now)
        loss.backward()
        seen += [device.now, device.peak]
        weight.untyped_storage().resize_(0)
        host_buffer(weight.grad).copy_(weight.grad)
        seen += [device.now, host.peak, host.now]
    return [round(size / 1e9) for size in seen], psutil.Process().memory_info().rss - before


def test_the_counter_follows_saved_freed_and_offloaded_tensors_and_uses_no_memory(simulated_ranks):
    ((gigabytes, used),) = simulated_ranks.run(1, follow_a_matmul)
    # The weight and its gradient take 40 GB each. The input's 20 GB are saved, and the product's are not.
    assert gigabytes == [60, 80, 100, 40, 40, 0] and used < 0.5e9


def count_job(group, name):
    return count(JOBS[name])


@pytest.mark.parametrize("name", slow_except([("Qwen, one rank",)], [(name,) for name in JOBS]))
def test_a_job_fits_and_the_plan_is_within_a_tenth_of_its_count(simulated_ranks, name):
    (found,) = simulated_ranks.run(1, count_job, name)
    planned = found.planned
    assert found.levels == f"recompute={str(planned['recompute']).lower()} offload={planned['offload']}"
    assert planned["memory"] == pytest.approx(found.device.peak, rel=TOLERANCE), found.device.at_peak.most_common(12)
    assert planned["offloaded"] == pytest.approx(found.host.peak, rel=TOLERANCE)
    if name in WHOLE_MODELS:  # with 2 GB for CUDA and NCCL
        assert planned["fits"] and found.device.peak + 2e9 <= JOBS[name].memory
