"""An optimizer's settings and each parameter's role. They are saved with its state."""

import math
from dataclasses import dataclass
from typing import Literal

import torch

from ductile.errors import InputError, StateError
from ductile.state.placement import Placement
from ductile.state.schema import DType

Coefficients = tuple[float, float, float]

JORDAN: Coefficients = (3.4445, -4.775, 2.0315)

_MUON_DTYPES = (torch.bfloat16, torch.float32, torch.float64)  # small gradients would underflow in fp16


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise InputError(message)


def _require_non_negative(**values: float) -> None:
    for name, value in values.items():
        _require(math.isfinite(value) and value >= 0, f"{name} must be finite and not negative, not {value}")


@dataclass(frozen=True)
class AdamW:
    """As `torch.optim.AdamW`. `cautious` decays an element only where the update also moves it towards zero."""

    lr: float = 1e-4
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    amsgrad: bool = False
    cautious: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "betas", tuple(self.betas))
        _require_non_negative(lr=self.lr, eps=self.eps, weight_decay=self.weight_decay)
        valid = len(self.betas) == 2 and all(0 <= beta < 1 for beta in self.betas)
        _require(valid, f"betas must be two numbers in [0, 1), not {self.betas}")


@dataclass(frozen=True)
class Muon:
    """Momentum, orthogonalised by Newton-Schulz iterations on each whole matrix. See docs/optimizers.md."""

    lr: float = 1e-4
    weight_decay: float = 0.0
    cautious: bool = False
    momentum: float = 0.95
    nesterov: bool = True
    form: Literal["ema", "sgd"] = "ema"
    dampening: float = 0.0  # only for the sgd form
    scaling: Literal["adamw", "shape"] = "adamw"
    steps: int = 5
    coefficients: tuple[Coefficients, ...] = (JORDAN,)  # one for each step; the last serves the remaining steps
    dtype: DType = torch.bfloat16  # the dtype of the Newton-Schulz iterations
    gram: bool = False  # iterate on the Gram matrix

    def __post_init__(self) -> None:
        object.__setattr__(self, "coefficients", tuple(map(tuple, self.coefficients)))
        _require_non_negative(lr=self.lr, weight_decay=self.weight_decay)
        _require(0 <= self.momentum < 1, f"momentum must be in [0, 1), not {self.momentum}")
        _require(self.form in ("ema", "sgd"), f"form must be ema or sgd, not {self.form}")
        _require(0 <= self.dampening < 1, f"dampening must be in [0, 1), not {self.dampening}")
        _require(self.form == "sgd" or not self.dampening, "dampening belongs to the sgd form of momentum")
        _require(self.scaling in ("adamw", "shape"), f"scaling must be adamw or shape, not {self.scaling}")
        _require(1 <= self.steps <= 100, f"steps must be from 1 to 100, not {self.steps}")
        valid = all(len(triple) == 3 and all(map(math.isfinite, triple)) for triple in self.coefficients)
        _require(valid and bool(self.coefficients), "coefficients must be one or more triples of finite numbers")
        _require(self.dtype in _MUON_DTYPES, f"Muon iterates in bf16, fp32 or fp64, not {self.dtype}")


@dataclass(frozen=True)
class Clip:
    """Limits on the gradient, applied in the order of the fields."""

    value: float | None = None
    tensor_norm: float | None = None
    norm: float | None = None

    def __post_init__(self) -> None:
        for limit in (self.value, self.tensor_norm, self.norm):
            _require(limit is None or 0 < limit < math.inf, f"a clipping limit must be positive and finite: {limit}")


@dataclass(frozen=True)
class Role:
    """Which rule updates a parameter, and for Muon which matrices the parameter holds."""

    kind: Literal["adamw", "muon"] = "adamw"
    decay: bool = True
    stack: bool = False  # the leading dims index a stack of matrices, such as experts
    transposed: bool = False  # a matrix is [in, out] instead of [out, in]
    parts: int = 1  # equal matrices fused along the out dim, such as gate and up
    interleaved: bool = False  # the parts alternate, instead of following each other

    def check(self, placement: Placement) -> None:
        name, shape = placement.name, placement.piece.shape
        if self.kind not in ("adamw", "muon"):
            raise StateError(f"{name}: a role is adamw or muon, not {self.kind}")
        if self.kind == "adamw":
            return
        if not placement.trainable:
            raise StateError(f"{name} is frozen, so its role cannot be muon")
        if placement.layer is not None and not self.stack:
            raise StateError(f"{name} holds experts, so Muon can take it only as a stack of matrices")
        if len(shape) < 3 if self.stack else len(shape) != 2:
            needed = "a stack of matrices" if self.stack else "a matrix or a declared stack"
            raise StateError(f"{name}: Muon needs {needed}, and its shape is {shape}")
        if any(box.size[-2:] != shape[-2:] for box in placement.piece.boxes):
            raise StateError(f"{name}: Muon needs whole matrices, and its piece holds only a slice of them")
        if self.parts < 1 or shape[-1 if self.transposed else -2] % self.parts:
            raise StateError(f"{name}: the shape {shape} does not hold {self.parts} equal matrices")


@dataclass(frozen=True)
class OptimizerOptions:
    adamw: AdamW = AdamW()
    muon: Muon | None = None
    clip: Clip = Clip()
    masters: bool = True  # keep an fp32 copy of each parameter that is stored in 16 bits

    def has_master(self, placement: Placement) -> bool:
        return self.masters and placement.dtype != torch.float32

    def state_dtypes(self, placement: Placement, role: Role) -> dict[str, torch.dtype]:
        """Return the dtype of each state tensor that a parameter has from its first update on."""
        if role.kind == "adamw":
            kinds = ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if self.adamw.amsgrad else [])]
        elif self.muon is None:
            raise StateError(f"{placement.name} has the role muon, and the optimizer has no Muon settings")
        else:
            # Named by form, because the two forms' buffers are not interchangeable.
            kinds = [f"{self.muon.form}_momentum"]
        if self.has_master(placement):
            return dict.fromkeys([*kinds, "master"], torch.float32)
        return dict.fromkeys(kinds, placement.dtype)
