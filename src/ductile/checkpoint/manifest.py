"""The manifest: everything about a checkpoint but its values. docs/checkpoints.md describes the format."""

import heapq
import itertools
import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import xxhash

from ductile.errors import DamagedError, InputError, StateError
from ductile.files.draft import Contents
from ductile.files.header import MAX_DIMS, Header, Spec, plan_header, require_few_values
from ductile.files.location import Location
from ductile.files.ranges import read_up_to
from ductile.files.writer import Seal
from ductile.layout.grid import Grid
from ductile.layout.owners import Ownership
from ductile.layout.piece import Box, Piece, Shape, Span
from ductile.state.adapter_record import Base
from ductile.state.fixed_point import FixedPoint
from ductile.state.optimizer_record import check_roles
from ductile.state.options import OptimizerOptions, Role
from ductile.state.placement import Placement, expert_counts
from ductile.state.schema import DType, from_json, to_json
from ductile.state.window_record import Totals, check_window

FORMAT = "ductile-checkpoint"
VERSIONS = 1, 2
MANIFEST = "manifest.json"
ATTACHMENTS = "attachments"
MAX_MANIFEST_BYTES = 64 << 20
# This bounds the tensors of all replicas' windows, since a small manifest could claim billions.
MAX_PENDING_SUMS = 1 << 20

# One flipped bit turns the digit 1 or 2 into these. No checksum covers the version, so they count as damage, and no
# release uses them.
_ONE_BIT_FROM_VERSION = (3, 5, 6, 9)


@dataclass(frozen=True)
class TensorEntry:
    shape: Shape
    dtype: DType
    trainable: bool = False
    aliases: tuple[str, ...] = ()
    layer: int | None = None  # set if its first dim counts that layer's experts


@dataclass(frozen=True)
class OptimizerEntry:
    options: OptimizerOptions
    roles: dict[str, Role]
    clocks: dict[str, int]  # the step count of each parameter that has state


@dataclass(frozen=True)
class WindowEntry:
    dtype: DType
    scale: float
    totals: Totals
    present: tuple[str, ...]
    fixed: FixedPoint | None = None  # set if the sums are int64

    @property
    def stored_dtype(self) -> torch.dtype:
        return torch.int64 if self.fixed else self.dtype


@dataclass(frozen=True)
class Stored:
    """One logical tensor of a checkpoint."""

    shape: Shape
    dtype: torch.dtype
    layer: int | None = None
    replica: int = 0  # the replica whose files hold it

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def whole(self) -> Span:
        return Span.of(Box.whole(self.shape))


@dataclass(frozen=True)
class Manifest:
    ranks: int
    parameters: dict[str, TensorEntry]
    buffers: dict[str, TensorEntry]
    optimizer: OptimizerEntry | None
    window: WindowEntry | None
    extra: dict[str, Any]
    attachments: dict[str, Seal] = field(default_factory=dict)
    shards: tuple[Seal, ...] = ()
    ownership: Ownership = field(default_factory=Ownership)
    base: Base | None = None  # set if the frozen parameters are only listed, and the buffers are left out
    replicas: int = 1

    @property
    def grid(self) -> Grid:
        return Grid(self.ranks, self.replicas)

    @property
    def version(self) -> int:
        """The oldest format version that can hold this checkpoint, which is the one that it is written in."""
        return 2 if self.window and self.window.fixed else 1

    def placements(self) -> dict[str, Placement]:
        """The placements of the whole tensors, as a single rank would hold them."""
        return {
            name: Placement(name, Piece(entry.shape), entry.dtype, entry.trainable, entry.aliases, entry.layer)
            for name, entry in self.parameters.items()
        }

    def tensors(self) -> dict[str, Stored]:
        """Every logical tensor, by its key in the shard files."""
        placements = self.placements()

        def like(name: str, dtype: torch.dtype) -> Stored:
            return Stored(self.parameters[name].shape, dtype, self.parameters[name].layer)

        tensors = {
            f"weights/{name}": like(name, p.dtype) for name, p in placements.items() if p.trainable or not self.base
        }
        for name, entry in self.buffers.items():
            tensors[f"buffers/{name}"] = Stored(Piece(entry.shape).shape, entry.dtype)
        if optimizer := self.optimizer:
            for name in optimizer.clocks:
                for kind, dtype in optimizer.options.state_dtypes(placements[name], optimizer.roles[name]).items():
                    tensors[f"optimizer/{kind}/{name}"] = like(name, dtype)
        if self.replicas > 1:  # Each tensor is written once, by the replica that has the fewest bytes so far.
            loads = [(0, replica) for replica in range(self.replicas)]
            for key, stored in tensors.items():
                load, replica = loads[0]
                heapq.heapreplace(loads, (load + stored.nbytes, replica))
                tensors[key] = replace(stored, replica=replica)
        if window := self.window:
            if self.replicas * len(window.present) > MAX_PENDING_SUMS:
                raise StateError(f"{self.replicas:,} replicas have over {MAX_PENDING_SUMS:,} pending sums together")
            for replica, name in itertools.product(range(self.replicas), window.present):
                tensors[window_key(name, replica)] = replace(like(name, window.stored_dtype), replica=replica)
        return tensors

    def piece(self, stored: Stored, rank: int) -> Piece:
        grid = self.grid
        return self.ownership.piece(stored.shape, stored.layer, grid.rank_in_replica(rank), grid.replica_ranks)

    def owner_of(self, rank: int) -> range:
        """The ranks of this rank's owner, whose files all have one header."""
        return self.grid.owner_ranks(rank, self.ownership.degree)

    def shard_header(self, rank: int = 0) -> Header:
        return plan_header(Spec(key, s.dtype, (self.piece(s, rank).slots,)) for key, s in self.held_by(rank).items())

    def held_by(self, rank: int) -> dict[str, Stored]:
        """The tensors of which this rank's file holds a piece."""
        replica = self.grid.replica_of(rank)
        return {key: stored for key, stored in self.tensors().items() if stored.replica == replica}

    def check(self) -> None:
        if len(self.shards) != self.ranks or not self.shards:
            raise StateError(f"it lists {len(self.shards)} shard files for {self.ranks} ranks")
        for name in self.attachments:
            check_attachment_name(name)
        for name, entry in (*self.parameters.items(), *self.buffers.items()):
            if len(entry.shape) > MAX_DIMS:
                raise StateError(f"{name} has {len(entry.shape)} dims")
        if not all(0 <= seal.size < 2**63 for seal in (*self.shards, *self.attachments.values())):
            raise StateError("it lists a file of an impossible size")
        if self.base and self.buffers:
            raise StateError("it holds only adapters, and yet lists buffers")
        placements = self.placements()
        self.ownership.check(expert_counts(placements.values()), self.grid.replica_ranks)
        if self.base:
            self.base.check(placements.values())
        if optimizer := self.optimizer:
            listed = {name: p for name, p in placements.items() if p.trainable or name in optimizer.roles}
            check_roles(optimizer.options, listed, optimizer.roles, optimizer.clocks)
        if window := self.window:
            check_window(window.dtype, window.scale, window.totals, bool(window.present), window.fixed)
            for name in window.present:
                if name not in placements or not placements[name].trainable:
                    raise StateError(f"{name} has a pending gradient, but is no trainable parameter")
        if (needed := sum(s.nbytes for s in self.tensors().values())) > sum(seal.size for seal in self.shards):
            raise StateError(f"its shard files are too small for the {needed:,} bytes of its tensors")

    def encode(self) -> bytes:
        try:
            contents = to_json(self)
            envelope = {
                "format": FORMAT,
                "version": self.version,
                "checksum": _checksum(contents),
                "contents": contents,
            }
            _require_small(data := json.dumps(envelope, indent=1).encode() + b"\n")
        except ValueError as error:
            raise InputError(f"the manifest could not be read back: {error}. Attach such data as a file") from None
        return data


def window_key(name: str, replica: int) -> str:
    """The key of one replica's part of a pending sum."""
    return f"window-{replica}/{name}" if replica else f"window/{name}"


def shard_name(rank: int) -> str:
    return f"shard-{rank:05d}.safetensors"


def seal_of(data: bytes) -> Seal:
    return Seal(len(data), xxhash.xxh3_128_hexdigest(data))


def is_attachment_name(name: str) -> bool:
    return len(name) <= 255 and bool(re.fullmatch(r"\w[\w.+-]*(/\w[\w.+-]*)*", name, re.ASCII))


def check_attachment_name(name: str) -> None:
    if not is_attachment_name(name):
        raise InputError(f"the attachment name {name!r} is not a plain relative path")


def contents_of(attachments: Iterable[str] | None) -> Contents:
    """The files of a checkpoint with these attachments. None stands for any attachments."""
    names = ("*",) if attachments is None else attachments
    return Contents(MANIFEST, (f"shard-{'[0-9]' * 5}.safetensors", *(f"{ATTACHMENTS}/{name}" for name in names)))


def read_manifest(folder: Location) -> Manifest:
    path = folder / MANIFEST
    if (data := read_up_to(path, MAX_MANIFEST_BYTES)) is None:
        raise DamagedError(f"{path} is over the limit of {MAX_MANIFEST_BYTES >> 20} MiB for a manifest")
    return decode_manifest(data, path)


def decode_manifest(data: bytes, path: Location) -> Manifest:
    try:
        _require_small(data)
        envelope = json.loads(data.decode())
        if not isinstance(envelope, dict) or envelope.get("format") != FORMAT:
            raise ValueError("it is not the manifest of a Ductile checkpoint")
        version = envelope.get("version")
        if type(version) is not int or version < 1 or version in _ONE_BIT_FROM_VERSION:
            raise ValueError(f"no release writes the format version {version!r:.40}")
        if version in VERSIONS:
            if envelope.get("checksum") != _checksum(envelope.get("contents")):
                raise ValueError("it fails its checksum")
            manifest = from_json(Manifest, envelope["contents"])
            manifest.check()
            if manifest.version != version:
                raise ValueError(f"it claims format version {version}, and has the contents of {manifest.version}")
            to_json(manifest)  # JSON can hold text that cannot be written or shown, such as a lone surrogate.
            return manifest
    except (ValueError, KeyError, RecursionError) as error:
        raise DamagedError(f"{path} is damaged: {error!s:.500}") from None
    raise InputError(f"{path} has the unknown format version {version!r:.40}. This release reads up to {VERSIONS[-1]}")


def _require_small(data: bytes) -> None:
    if len(data) > MAX_MANIFEST_BYTES:
        raise ValueError(f"it is over {MAX_MANIFEST_BYTES >> 20} MiB")
    require_few_values(data)


def _checksum(contents: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(contents, separators=(",", ":")).encode())
