"""What a checkpoint remembers of the published model, so that an export can give it back whole."""

import base64
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import torch
import xxhash

from ductile.errors import InputError, some
from ductile.layout.piece import Shape
from ductile.models.description import Description, lasting_name, refusing
from ductile.models.formats.stored import StoredTensors
from ductile.models.source.companions import BASE_CARD, CARD, find_companions
from ductile.state.schema import DType, from_json, to_json

SOURCE = "source.json"

CARRIED_BYTES = 4 << 20  # of companion files, in each checkpoint
_SAMPLES, _SAMPLE_BYTES = 4, 256  # of each tensor
# Older models, such as GPT-2 and Llama 2, store buffers that every loader now computes.
_RECOMPUTED = re.compile(r"\.(inv_freq|position_ids|masked_bias|(attn|attention)\.bias)$")


@dataclass(frozen=True)
class SourceRecord:
    """Checkpoints carry this as `source.json`. Only `unread` and `large` need the model's folder again."""

    model: str  # an absolute path, or `owner/name@commit`
    tensors: dict[str, dict[str, tuple[DType, Shape]]]  # by file and then by key; none if the weights were random
    unread: tuple[str, ...]  # the stored tensors that training has no use for
    sample: str  # a digest of bytes from each of those
    carried: dict[str, str]  # the smaller companion files, in base64
    large: dict[str, int]  # the size of each other one

    @staticmethod
    def of(description: Description) -> "SourceRecord | None":
        if (data := description.files.get(SOURCE)) is None:
            return None
        with refusing(f"the {SOURCE} of {description.origin} cannot be used"):
            record = from_json(SourceRecord, json.loads(data))
            for path in map(PurePosixPath, (*record.tensors, *record.carried, *record.large)):
                if path.is_absolute() or ".." in path.parts:
                    raise ValueError(f"{path} is outside the model's folder")
        return record

    def attached_to(self, description: Description) -> Description:
        return replace(description, files={**description.files, SOURCE: json.dumps(to_json(self)).encode()})

    def files(self) -> dict[str, bytes]:
        with refusing(f"the {SOURCE} of the checkpoint cannot be used"):
            return {name: base64.b64decode(text) for name, text in self.carried.items()}

    def needs(self) -> str:
        """The weights that only the model's folder has, for a message. It is empty if an export can do without it."""
        weights = [key for key in self.unread if not _RECOMPUTED.search(key)]
        count = "1 untrained tensor" if len(weights) == 1 else f"{len(weights):,} untrained tensors"
        return f"{count}, such as {weights[0]}" if weights else ""

    def require_same(self, name: str, stored: StoredTensors) -> None:
        """Refuse weight files that do not have the untrained tensors of the run's model."""
        if lacking := [key for key in self.unread if key not in stored.specs]:
            raise InputError(f"{name} is not the model that the run began with: it lacks {some(lacking, 3)}")
        if _sample(stored, self.unread) != self.sample:
            raise InputError(f"{name} is not the model that the run began with: its untrained tensors differ")

    def large_in(self, folder: Path) -> list[str]:
        """The `large` files that a folder still has."""
        paths = {name: folder / name for name in self.large}
        return [name for name, path in paths.items() if path.is_file() and path.stat().st_size == self.large[name]]


def record_source(model: str, folder: Path, stored: StoredTensors | None, unread: Iterable[str] = ()) -> SourceRecord:
    """Read the companion files, or check that they can be read. `stored` is None if the weights are random."""
    carried, large, room = {}, {}, CARRIED_BYTES
    with refusing(f"an export would need the files of {model}, which cannot be read"):
        for size, name in sorted(((folder / name).stat().st_size, name) for name in find_companions(model, folder)):
            with (folder / name).open("rb") as file:
                if (room := room - size) >= 0 or name in (CARD, BASE_CARD):
                    carried[name] = base64.b64encode(file.read()).decode()
                else:
                    large[name] = size
    if stored is None:
        return SourceRecord(lasting_name(model, folder), {}, (), "", carried, large)
    tensors: dict[str, dict[str, tuple[DType, Shape]]] = {}
    for name, spec in stored.specs.items():
        tensors.setdefault(stored.file_of(stored.keys_of(name)[0]).path.name, {})[name] = spec.dtype, spec.shape
    keys = set(unread)
    names = tuple(sorted(name for name in stored.specs if not keys.isdisjoint(stored.keys_of(name))))
    return SourceRecord(lasting_name(model, folder), tensors, names, _sample(stored, names), carried, large)


def _sample(stored: StoredTensors, names: Iterable[str]) -> str:
    digest = xxhash.xxh3_128()
    for key in (key for name in names for key in sorted(stored.keys_of(name))):
        for data in _samples_of(stored, key):
            digest.update(data)
    return digest.hexdigest()


def _samples_of(stored: StoredTensors, key: str) -> Iterator[bytes]:
    file = stored.file_of(key)
    spec = file.header.entries[key].spec
    yield repr(spec).encode()
    for start in sorted({spec.nbytes * sample // _SAMPLES for sample in range(_SAMPLES)}):
        out = torch.empty(min(_SAMPLE_BYTES, spec.nbytes - start), dtype=torch.uint8, device="cpu")
        file.read_bytes(key, start, out)
        yield out.numpy().tobytes()
