"""A rank's LoRA adapters without the base weights, and the hash that identifies those weights."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
import xxhash
from torch import Tensor

from ductile.errors import StateError, require_same
from ductile.files.durable import PathLike
from ductile.files.writer import bytes_of
from ductile.state.placement import Placement
from ductile.state.record_file import load_record, save_record
from ductile.state.storage_record import StorageHeader


@dataclass(frozen=True)
class Base:
    """What saved adapters depend on: the base model's weights, and the LoRA scales."""

    identity: str  # a hash of the frozen parameters and the buffers, the same on every layout
    scales: dict[str, float]  # by the name of each LoRA A and B, and 1 for each parameter trained in full beside them

    def check(self, placements: Iterable[Placement]) -> None:
        if not self.scales:
            raise StateError("there are no adapters")
        trained = {placement.name for placement in placements if placement.trainable}
        for name in sorted(trained - self.scales.keys()):
            raise StateError(f"{name} is trained and is no adapter, so the adapters alone would lose it. Save it all")
        for name in sorted(self.scales.keys() - trained):
            raise StateError(f"the adapter {name} is not a trainable floating parameter")

    def require_same_adapters(self, live: "Base") -> None:
        for name in sorted(self.scales.keys() ^ live.scales.keys()):
            where = "what was saved" if name in self.scales else "the model"
            raise StateError(f"the sets of adapters differ: only {where} has {name}")
        for name, scale in self.scales.items():
            require_same(name, "the adapter's scale", scale, live.scales[name])

    def require_identity(self, identity: str) -> None:
        if identity != self.identity:
            raise StateError(
                f"the adapters were trained on another base: its weights had the hash {self.identity}, "
                f"and these have {identity}. If it is on huggingface.co, name its commit, as in owner/name@commit"
            )


def base_term(name: str, expert: int | None, parts: Iterable[Tensor]) -> int:
    """Hash one tensor, or one expert of it. The identity is the sum of such terms, so any rank can compute any term."""
    digest = xxhash.xxh3_128(json.dumps([name, expert]).encode())
    for part in parts:
        digest.update(bytes_of(part.detach().cpu().contiguous()))
    return digest.intdigest()


def identity_of(terms: Iterable[int]) -> str:
    return f"{sum(terms) % 2**128:032x}"


@dataclass(frozen=True)
class _Description:
    header: StorageHeader
    base: Base


@dataclass(frozen=True, eq=False)
class AdapterRecord:
    """One rank's flat piece of each LoRA A and B, and of what is trained in full beside them.

    Its header lists the whole model, the base included.
    """

    header: StorageHeader
    base: Base
    pieces: Mapping[str, Tensor]

    def check(self) -> None:
        placements = self.header.check()
        self.base.check(placements.values())
        for name in sorted(self.pieces.keys() ^ self.base.scales.keys()):
            raise StateError(f"{name} is no adapter" if name in self.pieces else f"the adapter {name} has no piece")
        for name, piece in self.pieces.items():
            placements[name].require_fits("piece", piece, placements[name].dtype)

    def to(self, device: torch.device | str) -> "AdapterRecord":
        """A copy on that device."""
        return AdapterRecord(self.header, self.base, {n: t.to(device, copy=True) for n, t in self.pieces.items()})

    def save(self, path: PathLike) -> None:
        self.check()
        save_record(path, "adapter", _Description(self.header, self.base), self.pieces)

    @staticmethod
    def load(path: PathLike) -> "AdapterRecord":
        described, pieces = load_record(path, "adapter", _Description)
        record = AdapterRecord(described.header, described.base, pieces)
        record.check()
        return record
