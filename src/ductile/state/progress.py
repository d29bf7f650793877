"""One rank's progress through a reduction plan, as plain data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ductile.errors import StateError, require_same
from ductile.files.durable import PathLike
from ductile.layout.piece import Shape
from ductile.state.record_file import RECORD_VERSION, load_record, require_known_version, save_record
from ductile.state.schema import DType

Schema = tuple[tuple[str, Shape, DType], ...]
"""The name, shape and dtype of each trainable parameter, or of this rank's piece if the model is sharded."""

Share = bool | int | float
"""A rank's contribution to a stage: whether it takes part in a sum, or its weight in a mean."""


@dataclass(frozen=True)
class StageContract:
    rank: int
    world: int
    schema: Schema
    mode: Literal["sum", "weighted_mean"]
    fp32: bool
    missing: Literal["error", "zero"]


@dataclass(frozen=True)
class Contract:
    """A plan as one rank sees it, without its process groups. A plan resumes only progress with an equal contract."""

    rank: int
    world: int
    stages: tuple[StageContract, ...]

    def check(self) -> None:
        for subject, part in (("the coordinator", self), *((f"stage {n}", s) for n, s in enumerate(self.stages))):
            assert isinstance(part, Contract | StageContract)
            if not 0 <= part.rank < part.world:
                raise StateError(f"{subject}: rank {part.rank} is not one of a world of {part.world}")
            if part.world > self.world:
                raise StateError(f"{subject} has {part.world} ranks, and the coordinator only {self.world}")

    def check_shares(self, shares: tuple[Share, ...]) -> None:
        if len(shares) != len(self.stages):
            raise StateError(f"there are {len(shares)} contributions for {len(self.stages)} stages")
        for index, (stage, share) in enumerate(zip(self.stages, shares, strict=True)):
            if stage.mode == "sum" and type(share) is not bool:
                raise StateError(f"stage {index} is a sum, and takes True or False, not {share!r}")
            if stage.mode != "sum" and not (type(share) in (int, float) and 0 <= share < math.inf):
                raise StateError(f"stage {index} is a mean, and takes a finite weight of 0 or more, not {share!r}")

    def require_same(self, live: "Contract") -> None:
        subject = "the progress and the plan"
        require_same(subject, "the coordinator's rank and world", (self.rank, self.world), (live.rank, live.world))
        require_same(subject, "the number of stages", len(self.stages), len(live.stages))
        for index, (saved, stage) in enumerate(zip(self.stages, live.stages, strict=True)):
            for key, value in vars(saved).items():
                require_same(subject, f"the {key} of stage {index}", value, getattr(stage, key))


@dataclass(frozen=True)
class _Description:
    contract: Contract
    schema: Schema
    shares: tuple[Share, ...]
    totals: tuple[int | float, ...]
    can_step_back: bool
    run: int


@dataclass(frozen=True, eq=False)
class ReductionProgress:
    """The gradients after the first `len(totals)` stages, and each of those stages' totals."""

    contract: Contract
    schema: Schema  # of the whole model
    shares: tuple[Share, ...]
    gradients: Mapping[str, Tensor]
    totals: tuple[int | float, ...] = ()
    # The last stage's input, kept in case other ranks must repeat that stage.
    previous: Mapping[str, Tensor] | None = None
    run: int = 0  # the number of this reduction among those that its plan has run
    version: int = RECORD_VERSION

    @property
    def position(self) -> int:
        return len(self.totals)

    def stepped_back(self) -> "ReductionProgress":
        assert self.previous is not None
        reduced = {name for name, _, _ in self.contract.stages[self.position - 1].schema}
        gradients = {name: gradient for name, gradient in self.gradients.items() if name not in reduced}
        return replace(self, gradients={**gradients, **self.previous}, totals=self.totals[:-1], previous=None)

    def check(self) -> None:
        require_known_version(self.version)
        self.contract.check()
        if self.position > len(self.contract.stages) or (self.previous is not None and not self.position):
            raise StateError(f"a plan of {len(self.contract.stages)} stages cannot be at position {self.position}")
        self.contract.check_shares(self.shares)
        shapes = {name: shape for name, shape, _ in self.schema}
        for name, gradient in (*self.gradients.items(), *(self.previous or {}).items()):
            # A stage of one's own may take the int64 sums of a fixed-point window.
            summable = isinstance(gradient, Tensor) and (gradient.is_floating_point() or gradient.dtype == torch.int64)
            if name not in shapes or not summable:
                raise StateError(f"{name} is not the floating gradient of a trainable parameter")
            require_same(name, "the shape of its gradient and its own", tuple(gradient.shape), shapes[name])

    def assign(self, module: nn.Module) -> None:
        """Set each parameter's `grad`, in its own dtype, or to None if it is absent."""
        require_same_schema(self.schema, schema_of(module))
        for name, parameter in trained_tensors(module).items():
            parameter.grad = self.gradients[name].to(parameter.dtype) if name in self.gradients else None

    def to(self, device: torch.device | str) -> "ReductionProgress":
        """A copy on that device."""
        return self._moved(dict.fromkeys((name for name, _, _ in self.schema), device))

    def save(self, path: PathLike) -> None:
        self.check()
        kinds = {"gradients": self.gradients, "previous": self.previous or {}}
        description = _Description(
            self.contract, self.schema, self.shares, self.totals, self.previous is not None, self.run
        )
        save_record(
            path, "reduction", description, {f"{k}/{n}": t for k, held in kinds.items() for n, t in held.items()}
        )

    @staticmethod
    def load(path: PathLike, model: Any) -> "ReductionProgress":
        """Load progress for a module or a sharded model, with each gradient on its parameter's device."""
        saved, tensors = load_record(path, "reduction", _Description)
        gradients, previous = (
            {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
            for prefix in ("gradients/", "previous/")
        )
        progress = ReductionProgress(
            saved.contract,
            saved.schema,
            saved.shares,
            gradients,
            saved.totals,
            previous if saved.can_step_back else None,
            saved.run,
        )
        progress.check()
        require_same_schema(progress.schema, schema_of(model))
        return progress._moved({name: tensor.device for name, tensor in trained_tensors(model).items()})

    def _moved(self, devices: Mapping[str, torch.device | str]) -> "ReductionProgress":
        gradients, previous = (
            {name: t.to(devices[name], copy=True) for name, t in held.items()}
            for held in (self.gradients, self.previous or {})
        )
        return replace(self, gradients=gradients, previous=None if self.previous is None else previous)


def trained_tensors(model: Any) -> dict[str, Tensor]:
    """A module's trainable parameters, or a sharded model's pieces of them. A tied one has its first name."""
    if isinstance(model, nn.Module):
        return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    return {name: piece for name, piece in model.pieces.items() if model.placements[name].trainable}


def schema_of(model: Any) -> Schema:
    return tuple((name, tuple(tensor.shape), tensor.dtype) for name, tensor in trained_tensors(model).items())


def require_same_schema(saved: Schema, live: Schema) -> None:
    theirs, ours = ({name: rest for name, *rest in schema} for schema in (saved, live))
    for name in {**theirs, **ours}:
        require_same(f"the model's {name}", "the shape and dtype", theirs.get(name, "absent"), ours.get(name, "absent"))
