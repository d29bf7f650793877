"""Running all of a rank's experts at once, if its device has a fused kernel for experts of that form."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from ductile.files.dtypes import PRECISIONS
from ductile.kernels.experts import ExpertsKernel, experts_kernel
from ductile.kernels.state import IntegerSums
from ductile.kernels.trials import experts as experts_trials
from ductile.kernels.trials import routing as routing_trials
from ductile.kernels.trials.trial import Trial
from ductile.nn.experts import Routing
from ductile.nn.projection import Projection, projections_of
from ductile.parallel.experts.route import Route


class KernelRunner:
    """Runs this rank's experts for one forward and its backward. It has the same methods as `GraphRunner`."""

    def __init__(self, kernel: ExpertsKernel, stacks: Mapping[str, Tensor]) -> None:
        self._kernel, self._stacks = kernel, stacks

    @classmethod
    def of(cls, routing: Routing, stacks: Mapping[str, Tensor], dtype: torch.dtype) -> "KernelRunner | None":
        """A runner for these experts, or None if there is no kernel for them."""
        experts = routing.stack(stacks, dtype)
        kernel = experts_kernel(experts) if experts else None
        return cls(kernel, stacks) if kernel else None

    def forward(self, route: Route, keep: bool) -> Tensor:
        return self._kernel.forward(route.tokens, route.grouped())

    def backward(
        self,
        route: Route,
        d_results: Tensor,
        gradients: Mapping[str, Tensor | IntegerSums],
        *,
        adding: bool,
        idle: Collection[int],
    ) -> Tensor:
        by_weight = {self._stacks[name]: gradient for name, gradient in gradients.items()}
        return self._kernel.backward(d_results, by_weight, adding=adding, idle=idle)


def expert_trials(routing: Routing, dtype: torch.dtype) -> list[Trial]:
    """The start-up trials of the GPU kernels that these experts would use."""
    if routing.gate is None:
        return routing_trials.trials()
    parameters = dict(routing.module.named_parameters())

    def form(projection: Projection) -> experts_trials.Form:
        adapters = tuple(
            experts_trials.AdapterForm(a.rank, PRECISIONS[a.dtype] if a.dtype else dtype, a.half, a.dropout > 0)
            for a in projection.adapters
        )
        trained = any(parameters[n].requires_grad for n in (projection.weight, projection.bias) if n in parameters)
        return experts_trials.Form(projection.transposed, projection.bias in parameters, trained, adapters)

    up, down = projections_of(routing.module).values()
    own = experts_trials.trials(dtype, up.inputs, down.inputs, form(up), routing.gate, form(down))
    return [*routing_trials.trials(), *own]
