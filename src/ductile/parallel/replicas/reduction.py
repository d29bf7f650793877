"""Reducing gradients over replicas in stages that can fail and be resumed.

The protocol, over the coordinator:

1. Before each stage, and on entry, ranks exchange their position and any objection. Ranks one stage ahead step back.
2. Each rank runs the stage, and writes its results to new tensors.
3. They exchange the outcome. Only if all succeeded do the results replace the inputs.

An exchange can fail on some ranks only. Those ranks stay before the stage while the others pass it, which is why
the progress keeps the last stage's input. No rank gets further ahead, since the next exchange needs all of them.
"""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ductile.errors import DuctileError, InputError, nearest
from ductile.parallel.replicas.stage import Stage
from ductile.state.progress import (
    Contract,
    ReductionProgress,
    Schema,
    Share,
    StageContract,
    require_same_schema,
    schema_of,
    trained_tensors,
)
from ductile.transport.device import synchronize
from ductile.transport.group import Group


class ReductionFailure(DuctileError):
    """Its `progress` is at an exact boundary between stages, and resuming it gives the bits of an unbroken run."""

    def __init__(self, message: str, progress: ReductionProgress) -> None:
        super().__init__(message)
        self.progress = progress


class StageFailure(ReductionFailure):
    """The stage failed on this rank."""


class PeerFailure(ReductionFailure):
    """A rank objected before a stage, or the stage failed on another rank. `rank` is the lowest such rank."""

    def __init__(self, rank: int, message: str, progress: ReductionProgress) -> None:
        super().__init__(f"on rank {rank}: {message}", progress)
        self.rank, self.message = rank, message


class CoordinatorFailure(ReductionFailure):
    """The ranks could not be reached, or could not be brought to one position."""


class ReductionPlan:
    """Stages in order, for a module or a sharded model, and a coordinator group that covers all their ranks.

    All ranks have the same number of stages, but each rank chooses its own group and parameters for each. A plan never
    retries, clips, steps or runs backward. After a broken connection, make the plan again on new groups, and resume.
    """

    def __init__(self, model: Any, stages: Sequence[Stage], coordinator: Group) -> None:
        self._model, self._stages, self._coordinator = model, (*stages,), coordinator
        self._schema, self._run = schema_of(model), 0
        contracts = (
            StageContract(s.group.rank, s.group.world, self._schema_of(s), s.mode, s.fp32, s.missing) for s in stages
        )
        self.contract = Contract(coordinator.rank, coordinator.world, (*contracts,))
        self.contract.check()

    def run(self, shares: Sequence[Share], gradients: Mapping[str, Tensor] | None = None) -> ReductionProgress:
        """Collective. Reduce `gradients`, by default the module's own, which are not changed.

        `shares` has one entry for each stage: whether this rank is active in a sum, or its weight in a mean.
        """
        if gradients is None:
            gradients = {name: t.grad for name, t in trained_tensors(self._model).items() if t.grad is not None}
        plain = tuple(map(_plain, shares)) if isinstance(shares, Sequence) else (shares,)
        return self.resume(ReductionProgress(self.contract, self._schema, plain, dict(gradients), run=self._run + 1))

    def resume(self, progress: ReductionProgress) -> ReductionProgress:
        """Collective. Continue from a failure's progress. A rank that had finished passes its result instead."""
        objection, self._run = self._objection(progress), progress.run
        while True:
            progress = self._agree(progress, objection)
            if progress.position < len(self._stages):
                progress = self._run_stage(progress)
            if progress.position == len(self._stages):
                return progress

    def _agree(self, progress: ReductionProgress, objection: str | None) -> ReductionProgress:
        mine = [len(self._stages), progress.position, progress.previous is not None, objection, progress.run]
        counts, positions, reversible, objections, runs = zip(*self._exchange("position", mine, progress), strict=True)
        if len(set(counts)) > 1:
            raise CoordinatorFailure(f"the ranks' plans have {sorted(set(counts))} stages", progress)
        for rank, message in enumerate(objections):
            if message is not None:
                raise PeerFailure(rank, message, progress)
        if len(set(runs)) > 1:
            raise CoordinatorFailure("some ranks went on to another reduction while others had not finished", progress)
        lowest = min(positions)
        if any(position - lowest > able for position, able in zip(positions, reversible, strict=True)):
            raise CoordinatorFailure(f"the positions {sorted(set(positions))} cannot be reconciled", progress)
        if progress.position > lowest:
            return progress.stepped_back()
        return progress if lowest == len(self._stages) else replace(progress, previous=None)

    def _run_stage(self, progress: ReductionProgress) -> ReductionProgress:
        index = progress.position
        schema, devices = self.contract.stages[index].schema, trained_tensors(self._model)
        selected = {name for name, _, _ in schema}
        inputs = {name: gradient for name, gradient in progress.gradients.items() if name in selected}
        failure, after = None, progress
        try:
            results, total = self._stages[index].reduce(dict(inputs), progress.shares[index], schema)
            for name in results.keys() - selected:
                raise InputError(f"it gave a gradient for {name}, which is not one of its parameters")
            gradients = {name: gradient for name, gradient in progress.gradients.items() if name not in selected}
            gradients |= {name: result.to(devices[name].device) for name, result in results.items()}
            after = replace(progress, gradients=gradients, totals=(*progress.totals, total), previous=inputs)
            after.check()
            for device in {result.device for result in results.values()}:
                synchronize(device)  # Otherwise success would be reported before the collectives have run.
        except Exception as error:
            failure = error
        message = None if failure is None else f"stage {index} failed: {failure or type(failure).__name__}"
        outcomes = self._exchange("outcome", message, progress)
        if message is not None:
            raise StageFailure(message, progress) from failure
        for rank, theirs in enumerate(outcomes):
            if theirs is not None:
                raise PeerFailure(rank, theirs, progress)
        return after

    def _exchange(self, topic: str, value: Any, progress: ReductionProgress) -> Sequence[Any]:
        try:
            topics, values = zip(*self._coordinator.gather([topic, value]), strict=True)
        except Exception as error:
            raise CoordinatorFailure(f"the ranks could not exchange their {topic}: {error}", progress) from error
        if set(topics) != {topic}:
            raise CoordinatorFailure("the ranks are at different points of their plans", progress)
        return values

    def _objection(self, progress: ReductionProgress) -> str | None:
        try:
            require_same_schema(self._schema, schema_of(self._model))
            require_same_schema(progress.schema, self._schema)
            progress.contract.require_same(self.contract)
            progress.check()
        except InputError as error:
            return str(error)
        return None

    def _schema_of(self, stage: Stage) -> Schema:
        model = self._model
        if isinstance(model, nn.Module):
            first = {parameter: name for name, parameter in model.named_parameters()}
            names = {name: first[parameter] for name, parameter in model.named_parameters(remove_duplicate=False)}
        else:
            names = {alias: p.name for p in model.placements.values() for alias in (p.name, *p.aliases)}
        entries, seen = {entry[0]: entry for entry in self._schema}, set()
        for name in stage.parameters:
            if names.get(name) not in entries:
                raise InputError(f"{name} is no trainable parameter of the model.{nearest(name, entries)}")
            if name in seen:
                raise InputError(f"{name} is listed twice in one stage")
            seen.add(name)
        return tuple(entries[name] for name in dict.fromkeys(names[name] for name in stage.parameters))


def _plain(share: Any) -> Any:
    """Convert a one-element tensor or a NumPy number to a Python number."""
    if (
        isinstance(share, Tensor | numbers.Number)
        and hasattr(share, "item")
        and math.prod(getattr(share, "shape", ())) == 1
    ):
        return share.item()
    return share
