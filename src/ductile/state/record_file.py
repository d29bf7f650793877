"""Saving and loading a record as one checksummed safetensors file."""

import json
from collections.abc import Mapping
from typing import TypeVar

from torch import Tensor

from ductile.errors import DamagedError, StateError
from ductile.files.durable import PathLike, locate, new_file
from ductile.files.header import CHECKSUMS
from ductile.files.reader import TensorFile
from ductile.files.writer import write_tensors
from ductile.state.schema import from_json, to_json

T = TypeVar("T")

RECORD_VERSION = 1


def require_known_version(version: object) -> None:
    if version != RECORD_VERSION:
        raise StateError(f"the record has version {version}, and this release reads version {RECORD_VERSION}")


def save_record(path: PathLike, kind: str, description: object, tensors: Mapping[str, Tensor]) -> None:
    metadata = {"record": kind, "version": str(RECORD_VERSION), "description": json.dumps(to_json(description))}
    with new_file(locate(path)) as partial:
        write_tensors(partial, tensors, metadata)


def load_record(path: PathLike, kind: str, description: type[T]) -> tuple[T, dict[str, Tensor]]:
    file = TensorFile(locate(path))
    metadata = file.header.metadata
    if metadata.get("record") != kind:
        raise StateError(f"{path} is not a record of the kind {kind!r}")
    try:
        version = int(metadata["version"])
        described = from_json(description, json.loads(metadata["description"])) if version == RECORD_VERSION else None
    except (KeyError, ValueError, RecursionError) as error:
        raise DamagedError(f"{path} is damaged: {error}") from None
    require_known_version(version)
    assert described is not None
    return described, {name: file.tensor(name) for name in file.header.entries if name != CHECKSUMS}
