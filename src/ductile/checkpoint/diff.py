"""Comparing two checkpoints byte by byte, whatever their layouts."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ductile.checkpoint.manifest import Manifest
from ductile.checkpoint.reader import Checkpoint, Progress, no_progress
from ductile.files.durable import PathLike
from ductile.state.schema import to_json

ABOUT = "about"
"""The key of `extra` that is not compared. It is for notes on a run, such as its folder and its timings."""

_PART_ELEMENTS = 1 << 18


@dataclass(frozen=True)
class Difference:
    key: str
    description: str
    largest: float | None = None  # the largest absolute difference, if the tensors have the same shape


def diff(first: PathLike, second: PathLike, progress: Progress = no_progress) -> list[Difference]:
    """What differs in position, totals, clocks, settings and logical tensors. Empty if the two have the same bits."""
    left, right = Checkpoint(first), Checkpoint(second)
    differences = differing_facts(left, right)
    done, total = 0, sum(stored.nbytes for stored in left.stored.values())
    for key in {**left.stored, **right.stored}:
        if difference := differing_tensor(left, right, key):
            differences.append(difference)
        done += left.stored[key].nbytes if key in left.stored else 0
        progress(done, total)
    return differences


def differing_facts(left: Checkpoint, right: Checkpoint) -> list[Difference]:
    """The differences in everything but the tensors."""
    facts, other = (dict(_flatten("", _facts(checkpoint.manifest))) for checkpoint in (left, right))
    return [
        Difference(key, f"{facts.get(key, 'absent')} and {other.get(key, 'absent')}")
        for key in {**facts, **other}
        if facts.get(key) != other.get(key)
    ]


def differing_tensor(left: Checkpoint, right: Checkpoint, key: str) -> Difference | None:
    if key.startswith("window-") and _has_fixed_sums(left) and _has_fixed_sums(right):
        return None  # It is compared as a part of the total.
    a, b = left.stored.get(key), right.stored.get(key)
    if a is None or b is None:
        return Difference(key, f"only in the {'first' if a else 'second'}")
    if a.shape != b.shape:
        return Difference(key, f"the shapes {a.shape} and {b.shape}")
    return _compare(left, right, key)


def _has_fixed_sums(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.manifest.window and checkpoint.manifest.window.fixed)


def _parts(checkpoint: Checkpoint, key: str) -> Iterator[torch.Tensor]:
    """A tensor in flat parts. For fixed sums it is the replicas' total, since how they share it has no effect."""
    if key.startswith("window/") and _has_fixed_sums(checkpoint):
        return checkpoint.stream_window(key.removeprefix("window/"), 0, 1, checkpoint.stored[key].whole, _PART_ELEMENTS)
    return checkpoint.stream(key, length=_PART_ELEMENTS)


def _compare(left: Checkpoint, right: Checkpoint, key: str) -> Difference | None:
    dtypes = left.stored[key].dtype, right.stored[key].dtype
    count, largest, error_square, square = 0, 0.0, 0.0, 0.0
    for a, b in zip(_parts(left, key), _parts(right, key), strict=True):
        square += torch.linalg.vector_norm(a.double()).item() ** 2
        if a.dtype != b.dtype:
            unequal = a.double() != b.double()
        elif torch.equal(a.view(torch.uint8), b.view(torch.uint8)):
            continue
        else:
            unequal = (a.view(torch.uint8) != b.view(torch.uint8)).view(len(a), -1).any(dim=1)
        error = (a.double() - b.double()).where(unequal, 0.0).abs().nan_to_num(math.inf, math.inf)
        count += int(unequal.sum())
        largest = max(largest, error.max().item())
        error_square += error.square().sum().item()
    if not count and dtypes[0] == dtypes[1]:
        return None
    description = f"{count:,} of {left.stored[key].numel:,} values, by at most {largest:.3g}"
    if square:
        description += f", {math.sqrt(error_square / square):.3g} of the first's norm"
    if dtypes[0] != dtypes[1]:
        description += f"; the dtypes {dtypes[0]} and {dtypes[1]}"
    return Difference(key, description, largest)


def _facts(manifest: Manifest) -> dict[str, Any]:
    data = to_json(manifest)
    if data["window"]:
        del data["window"]["present"]  # Comparing the tensors covers it.
    return {
        **{key: value for key, value in manifest.extra.items() if key != ABOUT},
        "base": data["base"],
        "window": data["window"],
        "optimizer": data["optimizer"],
        "trainable": {name: entry.trainable for name, entry in manifest.parameters.items()},
    }


def _flatten(prefix: str, value: object) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flatten(f"{prefix}.{key}" if prefix else key, item)
    elif value is not None:
        yield prefix, str(value)
