"""Runs of the real trainer on a GPU's ranks, which note the kernels that they tried and launched."""

from collections import Counter
from dataclasses import dataclass, field
from unittest import mock

from tests.support.runs import Runs

# The kernels that each kind of run must launch, by their own names or their operations'.
EVERY_RUN = {"add_in_order", "divide", "largest_magnitudes", "sum_squares", "adamw"}
LAYERS = EVERY_RUN | {"rms_norm", "rotate", "attention", "cross_entropy"}
ROUTING = {"sort_choices", "_grouped_matmul", "_grouped_gradient", "combine", "sum_of_choices"}
DENSE, MIXTURE = LAYERS | {"swiglu"}, LAYERS | ROUTING


@dataclass
class Kernels:
    faults: dict = field(default_factory=dict)  # by operation: why it failed a trial, or None
    launched: set = field(default_factory=set)  # outside the trials: Triton kernels and their operations, by name

    def assert_all_passed(self):
        assert self.faults
        assert [fault for fault in self.faults.values() if fault] == []


class GpuRuns(Runs):
    def __init__(self, pool, folder, model, rows=None):
        super().__init__(_Noting(pool), folder, model, rows)

    def train(self, name, world, *overrides, **request):
        """Gives what rank 0 launched. No trial may fail on any rank."""
        super().train(name, world, "device=cuda", *overrides, **request)
        for kernels in self.ranks.noted:
            kernels.assert_all_passed()
        return self.ranks.noted[0].launched


class _Noting:
    """A pool that keeps the `Kernels` of each rank's last job."""

    def __init__(self, pool):
        self._pool, self.noted = pool, []

    def run(self, world, *job, **options):
        results, self.noted = zip(*self._pool.run(world, noting_kernels, *job, **options), strict=True)
        return results


def noting_kernels(group, function, *args, **kwargs):
    """On a rank: the function's result, and its `Kernels`."""
    from triton.runtime.jit import KernelInterface

    from ductile.kernels.choice import Operation
    from ductile.kernels.trials import proof

    kernels, launches = Kernels(), Counter()
    run_trial, run_kernel, launcher = proof._fault, Operation.kernel, KernelInterface.__getitem__

    def trying(trial, device):
        launched, fault = set(kernels.launched), run_trial(trial, device)
        kernels.launched, kernels.faults[trial.kernel] = launched, kernels.faults.get(trial.kernel) or fault
        return fault

    def running(operation, *args, **kwargs):
        before = launches.total()
        result = run_kernel(operation, *args, **kwargs)
        if launches.total() > before:
            kernels.launched.add(operation.name)
        return result

    def launching(kernel, grid):
        launches[kernel] += 1
        kernels.launched.add(kernel.__name__)
        return launcher(kernel, grid)

    with (
        mock.patch.object(proof, "_fault", trying),
        mock.patch.object(Operation, "kernel", running),
        mock.patch.object(KernelInterface, "__getitem__", launching),
    ):
        return function(group, *args, **kwargs), kernels
