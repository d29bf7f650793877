"""Running all of an owner's groups of rows in one call of our CPU kernel, which knows gated experts only."""

import itertools
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from ductile.kernels.cpu.library import call, integers
from ductile.kernels.cpu.matrices import Matrix
from ductile.kernels.cpu.products import in_use
from ductile.nn.experts import Routing
from ductile.nn.projection import Projection, projections_of
from ductile.parallel.route import Route, Rows, by_expert


class KernelRunner:
    """For one forward and its backward. It has the methods of `GraphRunner`."""

    def __init__(self, projections: Sequence[Projection], matrices: Sequence[Matrix]) -> None:
        self._projections, self._matrices = projections, matrices

    @classmethod
    def of(cls, routing: Routing, stacks: Mapping[str, Tensor], dtype: torch.dtype) -> "KernelRunner | None":
        """Keeps the bits: whether there is one follows from the model and the CPU, never from the layout."""
        if not (routing.gated and dtype == torch.bfloat16 and all(s.is_cpu for s in stacks.values()) and in_use()):
            return None
        projections = [*projections_of(routing.module).values()]
        matrices = [matrix for p in projections if (matrix := p.stack(stacks, routing.module.training))]
        return cls(projections, matrices) if len(matrices) == 2 else None

    def forward(self, route: Route, keep: bool) -> Tensor:
        self._tokens, sources = route.sources()
        gate_up, down = self._matrices
        if route.groups and self._tokens.shape[1] != gate_up.shape[1]:
            raise RuntimeError(f"tokens of width {self._tokens.shape[1]} do not fit experts of {gate_up.shape}")
        self._spans: dict[Rows, tuple[int, int, int]] = {}  # the kernel's groups: an expert, a first row and a count
        parts, first = [torch.arange(0, device="cpu")], 0
        for expert, groups in by_expert(route.groups):
            for group in groups:
                parts += [torch.arange(part.start, part.stop, device="cpu") for part in group.slices.values()]
                count = sum(part.stop - part.start for part in group.slices.values())
                self._spans[group], first = (expert, first, count), first + count
        order = torch.cat(parts)
        self._sources, self._places = sources[order], route.places()[order]
        self._kept = self._tokens.new_empty(len(order) * (gate_up.shape[0] + gate_up.rank + down.rank))
        results = route.new_rows()
        self._call("experts", route.groups, {}, results)
        return results

    def backward(
        self,
        route: Route,
        groups: Sequence[Rows],
        d_results: Tensor,
        d_rows: Tensor,
        gradients: Mapping[str, Tensor],
        *,
        adding: bool,
        idle: Collection[int],
    ) -> None:
        if adding and any(sums.dtype != torch.float32 for sums in gradients.values()):  # The kernel adds in fp32 only.
            parts = {name: torch.empty_like(sums, dtype=torch.bfloat16) for name, sums in gradients.items()}
            for source in sorted({group.source for group in groups}):
                its_groups = [group for group in groups if group.source == source]
                self.backward(route, its_groups, d_results, d_rows, parts, adding=False, idle=idle)
                for name, sums in gradients.items():
                    sums.add_(parts[name])
            return
        self._drop(groups, idle, d_rows)
        self._call("experts_backward", groups, gradients, d_results, d_rows)
        visited = {group.expert for group in groups}
        for stack in () if adding else gradients.values():
            for expert in set(range(len(stack))) - visited:
                stack[expert].zero_()

    def _drop(self, groups: Sequence[Rows], idle: Collection[int], scratch: Tensor) -> None:
        """A merged group may hold an idle rank's rows. Run it again with zeros: zero times their NaN would be NaN."""
        tainted = [group for group in groups if any(source in idle for source in group.slices)]
        for group in tainted:
            _, first, count = self._spans[group]
            lengths = [part.stop - part.start for part in group.slices.values()]
            for source, rows in zip(group.slices, self._sources[first : first + count].split(lengths), strict=True):
                if source in idle:
                    rows.fill_(-1)
        self._call("experts", tainted, {}, scratch)

    def _call(self, name: str, groups: Sequence[Rows], gradients: Mapping[str, Tensor], *rows: Tensor) -> None:
        if groups:
            spans = integers(*itertools.chain.from_iterable(sorted(self._spans[group] for group in groups)))
            pairs = zip(self._matrices, self._projections, strict=True)
            matrices = [matrix.described(projection.stack_gradients(gradients)) for matrix, projection in pairs]
            call(name, *matrices, spans, len(groups), self._tokens, self._sources, self._places, self._kept, *rows)
