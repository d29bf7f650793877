"""A window's pending gradients and totals, as plain data."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ductile.errors import InputError, StateError, require_same
from ductile.files.durable import PathLike
from ductile.state.fixed_point import FixedPoint
from ductile.state.placement import Placement, by_name, require_same_placements
from ductile.state.record_file import RECORD_VERSION, load_record, require_known_version, save_record
from ductile.state.schema import AnyFloat, DType

WORK_DTYPES = (torch.float32, torch.float64)


@dataclass(frozen=True)
class Totals:
    """Sums over all ranks' microbatches so far."""

    weight: float = 0.0
    count: int = 0
    microbatches: int = 0
    loss: AnyFloat = 0.0  # the summed loss, without the loss scale
    auxiliary: AnyFloat = 0.0  # the summed auxiliary losses, which are trained on but logged separately
    tally: tuple[int, ...] = ()  # whatever the caller counts, such as each expert's tokens
    terms: tuple[AnyFloat, ...] = ()  # the parts of `auxiliary`, where it was given as a vector
    metrics: dict[str, tuple[AnyFloat, AnyFloat]] = field(default_factory=dict, hash=False)  # each sum, and its weight

    def __add__(self, other: "Totals") -> "Totals":
        """Keeps the bits only if microbatches are added one at a time, in order. The tally stays this one's."""
        sums = {key: getattr(self, key) + getattr(other, key) for key in ("weight", "count", "microbatches", "loss")}
        terms = tuple(a + b for a, b in itertools.zip_longest(self.terms, other.terms, fillvalue=0.0))
        metrics = dict(self.metrics)
        for name, (total, weight) in other.metrics.items():
            before = metrics.get(name, (0.0, 0.0))
            metrics[name] = before[0] + total, before[1] + weight
        return replace(self, **sums, auxiliary=self.auxiliary + other.auxiliary, terms=terms, metrics=metrics)

    @property
    def means(self) -> dict[str, float | None]:
        """Each metric's sum over its weight."""
        return {name: total / weight if weight else None for name, (total, weight) in self.metrics.items()}

    @property
    def mean_loss(self) -> float | None:
        return self.loss / self.weight if self.weight else None


@dataclass(frozen=True, eq=False)
class Gradients:
    """A finished window: this rank's flat piece of each gradient that is present, and the totals."""

    pieces: Mapping[str, Tensor]
    totals: Totals
    scale: float = 1.0  # the loss scale that has not been divided out yet
    too_small: tuple[str, ...] = ()  # the parameters whose gradients the grid of fixed sums has mostly rounded away


def check_sums(sums: str, dtype: torch.dtype, replicas: int) -> None:
    """Refuse an unknown kind of sums, or a work dtype that they cannot have."""
    if sums not in ("auto", "float", "fixed"):
        raise InputError(f"sums must be auto, float or fixed, not {sums!r}")
    if sums == "fixed" and dtype != torch.float32:
        raise InputError(f"fixed sums give fp32 gradients, so their window cannot be {dtype}")
    if replicas > 1 and dtype != torch.float32:
        raise InputError(f"replicas are added in fp32, so their window cannot be {dtype}")


def check_window(
    dtype: torch.dtype, scale: float, totals: Totals, has_gradients: bool = False, fixed: FixedPoint | None = None
) -> None:
    if dtype not in WORK_DTYPES:
        raise StateError(f"the work dtype must be fp32 or fp64, not {dtype}")
    if fixed:
        fixed.check()
        if dtype != torch.float32:
            raise StateError(f"fixed sums give fp32 gradients, so their window cannot be {dtype}")
    if not (math.isfinite(scale) and scale > 0):
        raise StateError(f"the loss scale must be positive and finite, not {scale}")
    if not (math.isfinite(totals.weight) and totals.weight >= 0):
        raise StateError(f"the weight must be finite and not negative, not {totals.weight}")
    if not (0 <= totals.count < 2**63 and 0 <= totals.microbatches < 2**63):
        raise StateError(f"the count and the microbatches must not be negative and must fit in 64 bits: {totals}")
    if not totals.microbatches and (totals.count or totals.weight or totals.tally or has_gradients):
        raise StateError("a window of no microbatches can have no count, no weight and no gradients")


@dataclass(frozen=True)
class WindowHeader:
    """A window's record without its gradients."""

    placements: tuple[Placement, ...]
    totals: Totals
    dtype: DType = torch.float32
    scale: float = 1.0
    replica: int | None = None  # set if the gradient sums are one replica's partial sums
    version: int = RECORD_VERSION
    replicas: int | None = None  # the number of replicas, if `replica` is set
    fixed: FixedPoint | None = None  # set if the gradient sums are int64

    def require_fits(self, live: "WindowHeader") -> None:
        """Refuse a record that cannot be loaded into the window whose header is `live`."""
        if self.replica is not None and live.replica is None:
            raise StateError(f"the record holds only replica {self.replica}'s part of the window")
        places = ((header.replica, header.replicas) for header in (self, live))
        require_same("the record and the window", "the replica and the number of replicas", *places)
        require_same("the record and the window", "the work dtype", self.dtype, live.dtype)
        require_same_placements(self.placements, live.placements)

    def join(self, gradients: Mapping[str, Tensor]) -> "WindowRecord":
        """Return a validated record of this header and these scaled gradient sums, which are not copied."""
        record = WindowRecord(self, dict(gradients))
        record.check()
        return record


@dataclass(frozen=True, eq=False)
class WindowRecord:
    """One rank's window. `gradients` holds its flat piece of each accumulated gradient, with the loss scale applied."""

    header: WindowHeader
    gradients: Mapping[str, Tensor]

    def check(self) -> None:
        header = self.header
        require_known_version(header.version)
        check_window(header.dtype, header.scale, header.totals, bool(self.gradients), header.fixed)
        placements = by_name(header.placements)
        for name, gradient in self.gradients.items():
            if name not in placements:
                raise StateError(f"{name} has a gradient but no placement")
            if not placements[name].trainable:
                raise StateError(f"{name} has a gradient but is frozen")
            placements[name].require_fits("gradient", gradient, torch.int64 if header.fixed else header.dtype)

    def to(self, device: torch.device | str) -> "WindowRecord":
        """A copy on that device."""
        return WindowRecord(self.header, {name: g.to(device, copy=True) for name, g in self.gradients.items()})

    def save(self, path: PathLike) -> None:
        self.check()
        save_record(path, "window", self.header, {f"window/{name}": g for name, g in self.gradients.items()})

    @staticmethod
    def load(path: PathLike) -> "WindowRecord":
        header, tensors = load_record(path, "window", WindowHeader)
        return header.join({key.removeprefix("window/"): tensor for key, tensor in tensors.items()})
