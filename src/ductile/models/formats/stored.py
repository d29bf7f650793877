"""A model's weight files, seen as the floating-point model would have them. Loading and the export both read this."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ductile.errors import InputError
from ductile.files.header import Spec
from ductile.files.reader import TensorFile
from ductile.models.description import INDEX, QUANTIZATION_KEYS, SINGLE, Description
from ductile.models.formats.prequantized import Published, find_published
from ductile.models.formats.scaled import ScaledTensor
from ductile.models.formats.scaled_keys import ScaledKeys
from ductile.models.formats.schemes import ONLY_SUPPORTED, scheme_of

_FOUR_BIT_PARTS = re.compile(r"\.(weight(\..*)?|qweight|qzeros|scales)$")
_OF_THE_KV_CACHE = re.compile(r"\.(([qkv]|kv|prob)_(scale|zero_point)|[kv]_proj\.[kv]_bias)$")
_QUANTISED_KEY = re.compile(r"\.(q?weight_(packed|scale\w*)|qweight|weight\.absmax|SCB|W_q)$|_(blocks|scales)$")


class StoredTensors:
    """The constructor checks the names and shapes of all quantised tensors, and reads no weights.

    Attributes:
        specs: Every tensor under its floating-point name, in file order. A quantised weight is one fp32 tensor, and
            its scales are not listed. Neither are the scales of its activations or of the key-value cache.
        quantised: The weights among them that are stored quantised.
    """

    def __init__(self, paths: Sequence[Path], origin: str, quantization: Mapping[str, Any]) -> None:
        files = [TensorFile(path, checked=False) for path in paths]
        self._files = {key: file for file in files for key in file.header.entries}
        scheme = scheme_of(quantization)
        if scheme.unsupported:
            raise _unsupported(origin, scheme.unsupported, self._files)
        four_bit = find_published(self._files, scheme, origin)
        if four_bit and not scheme.needs_lora:
            raise InputError(f"{origin} has the packed weight {next(iter(four_bit))}, and its config does not say so")
        self.quantised: dict[str, Published | ScaledTensor] = {**four_bit}
        names = {key: name for key in self._files if (name := _FOUR_BIT_PARTS.sub(".weight", key)) in four_bit}
        for name, tensor, keys in ScaledKeys(self._files, scheme, origin).find():
            self.quantised[name] = tensor
            names |= dict.fromkeys(keys, name)
        self.specs: dict[str, Spec] = {}
        self._keys: dict[str, list[str]] = {}
        for key, file in self._files.items():
            if key in names:
                self.specs[names[key]] = Spec(names[key], torch.float32, self.quantised[names[key]].shape)
                self._keys.setdefault(names[key], []).append(key)
            elif not (scheme.kv_cache and _OF_THE_KV_CACHE.search(key)):
                self.specs[key] = file.header.entries[key].spec
        self._decoded: tuple[str, Tensor] | None = None

    def keys_of(self, name: str) -> list[str]:
        """The tensors in the files that make up one of `specs`."""
        return self._keys.get(name, [name])

    def file_of(self, key: str) -> TensorFile:
        """The file that holds one of the `keys_of` a tensor."""
        return self._files[key]

    def read(self, name: str, offset: int, out: Tensor) -> None:
        """Fill the flat `out` with the elements of one of `specs` from `offset` on, decoding them if need be."""
        source = self.quantised.get(name)
        if source is None:
            self._files[name].read(name, offset, out)
        elif isinstance(source, ScaledTensor):
            source.read(offset, out)
        else:  # NF4 and AWQ are decoded a matrix at a time.
            if self._decoded is None or self._decoded[0] != name:
                self._decoded = name, source.decoded().flatten()
            out.copy_(self._decoded[1][offset : offset + len(out)])

    def tensor(self, name: str) -> Tensor:
        out = torch.empty(self.specs[name].shape, dtype=self.specs[name].dtype, device="cpu")
        self.read(name, 0, out.view(-1))
        return out


def floating_config(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a config.json, without those that say how weights are quantised. It fits the tensors of `specs`.

    A folder with such a config must not have ModelOpt's `hf_quant_config.json` either.
    """
    kept = {key: value for key, value in fields.items() if key not in (*QUANTIZATION_KEYS, "expert_dtype")}
    return {key: floating_config(value) if isinstance(value, dict) else value for key, value in kept.items()}


def require_decodable(description: Description, folder: Path, *, trained: bool) -> None:
    """Refuse a format that cannot be read, or not be `trained` in full, before any weights are downloaded."""
    scheme, keys = scheme_of(description.quantization()), []
    if scheme.unsupported:
        with suppress(InputError, OSError, ValueError, KeyError, TypeError):  # Only the message needs the keys.
            if (folder / SINGLE).exists():
                keys = list(TensorFile(folder / SINGLE, checked=False).header.entries)
            else:
                keys = list(json.loads((folder / INDEX).read_bytes())["weight_map"])
        raise _unsupported(description.origin, scheme.unsupported, keys)
    if trained and scheme.needs_lora:
        raise InputError(
            f"the model {description.origin} is quantised, so it needs `lora`: NF4 and AWQ weights cannot be trained"
        )


def _unsupported(origin: str, name: str, keys: Iterable[str]) -> InputError:
    key = min(filter(_QUANTISED_KEY.search, keys), default="its weights")
    return InputError(f"the model {origin} is quantised as {name}, so {key} cannot be decoded. {ONLY_SUPPORTED}")
