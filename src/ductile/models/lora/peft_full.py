"""Reading the tensors of a PEFT adapter that are not LoRA matrices: saved modules, token rows and whole embeddings."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ductile.errors import InputError
from ductile.files.reader import TensorFile
from ductile.layout.copy import Fill, copy_from_whole, copy_overlap
from ductile.layout.piece import Box, Span
from ductile.models.lora.full import first_names
from ductile.models.tokens.tables import TokenTable, tables_of

PEFT_PREFIX, PEFT_ROWS = "base_model.model.", "token_adapter.trainable_tokens_delta"

# After a resize PEFT also saves the embedding and the head, under the names that they have in its wrappers.
_WRAPPERS = re.compile(r"(token_adapter\.)?(base_layer\.)?")
_COPIES = ("original_module.", "modules_to_save.", "token_adapter.trainable_tokens_original")
_LANGUAGE_MODEL = re.compile(r"\b(language|text)_model\.")
_PART_ELEMENTS = 1 << 22


def own_names(names: Iterable[str]) -> Callable[[str], str]:
    """Return a map from an adapter's names to the model's `names`, which may be of a multimodal model's text part."""
    return str if any(map(_LANGUAGE_MODEL.search, names)) else functools.partial(_LANGUAGE_MODEL.sub, "")


class FullTensors:
    """The constructor reads only the file's header. `keys` are the tensors that it has understood."""

    def __init__(self, file: TensorFile, root: nn.Module, config: Mapping[str, Any], origin: str) -> None:
        self._file, self._root, self._origin = file, root, origin
        self._first, self._tables = first_names(root), tables_of(root)
        own = own_names(self._first)
        self._keys = {own(key.removeprefix(PEFT_PREFIX)): key for key in file.header.entries}
        self.keys: set[str] = set()
        self.modules: list[str] = []
        self._values: dict[str, str] = {}  # the key of each parameter that is trained in full, by its first name
        self._unchanged: dict[str, str] = {}  # the same for buffers and biases, which must be the base's
        self._wholes: dict[str, str] = {}  # the same for frozen embeddings and heads
        self._rows: dict[
            str, tuple[TokenTable, str, list[int]]
        ] = {}  # the key of a table's trained rows, and their ids
        listed = [own(path) for path in config.get("modules_to_save") or ()]
        paths = [table.path for table in self._tables]
        if config.get("ensure_weight_tying") and any(_is_listed(path, listed) for path in paths):
            listed = [*listed, *paths] if self._tables[-1].tied else listed
        self._find_modules(listed)
        for table in self._tables:
            self._find_rows(table, config.get("trainable_token_indices"))

    def overwrite(self, name: str, span: Span, out: Tensor) -> None:
        """Replace the base's values in a span of a parameter by any that the adapter has."""
        if key := self._values.get(name) or self._wholes.get(name):
            self._read(key, span, out)
        if name in self._rows:
            table, key, ids = self._rows[name]
            copy_overlap(table.span_of(ids), functools.partial(self._file.read, key), span, out)

    def changed_tokens(self, base: Fill) -> set[int]:
        """Return the tokens whose rows are not the base's, and refuse any other change to the base."""
        buffers = dict(self._root.named_buffers(remove_duplicate=False))
        for name, key in self._unchanged.items():
            saved = self._file.tensor(key)
            ours = torch.empty(saved.shape, dtype=torch.float64 if name in buffers else torch.float32, device="cpu")
            fill = (
                functools.partial(copy_from_whole, buffers[name]) if name in buffers else functools.partial(base, name)
            )
            fill(Span.of(Box.whole(tuple(saved.shape))), ours.view(-1))
            if not torch.allclose(ours.to(saved.dtype), saved, rtol=2**-7, atol=1e-6):
                raise InputError(f"{self._origin} changes {name}, which LoRA does not train")
        tokens = {id_ for *_, ids in self._rows.values() for id_ in ids}
        for table in (table for table in self._tables if table.name in self._wholes and not table.tied):
            key, step = self._wholes[table.name], max(_PART_ELEMENTS // table.width, 1)
            dtype = self._file.header.entries[key].spec.dtype
            for start in range(0, table.rows, step):
                ids = range(start, min(start + step, table.rows))
                differs = (table.read(base, ids).to(dtype) != self._rows_in(key, table, ids).to(dtype)).any(dim=1)
                tokens.update((differs.nonzero()[:, 0] + start).tolist())
        return tokens

    def _find_modules(self, listed: Sequence[str]) -> None:
        seen: dict[str, list[str]] = {}
        for path, module in self._root.named_modules():
            if not _is_listed(path, listed):
                continue
            tensors = module.state_dict(prefix=f"{path}.", keep_vars=True)
            for name in tensors.keys() - self._keys.keys():
                raise InputError(f"{self._origin} lists {path} in modules_to_save, and lacks {name}")
            self.modules.append(path)
            for name, tensor in tensors.items():
                key = self._take(name, tuple(tensor.shape))
                if name in self._first:
                    seen.setdefault(self._first[name], []).append(key)
                else:
                    self._unchanged[name] = key
        for first, keys in seen.items():
            names = [name for name in self._first if self._first[name] == first]
            if len(set(keys)) < len(names) or not all(self._equal(keys[0], other) for other in set(keys) - {keys[0]}):
                raise InputError(f"{self._origin} has trained {' and '.join(names)} apart, and this model ties them")
            self._values[first] = keys[0]

    def _find_rows(self, table: TokenTable, indices: Any) -> None:
        for name in [name for name in self._keys if name.startswith(f"{table.path}.")]:
            inner = name.removeprefix(f"{table.path}.")
            if self._keys[name] in self.keys or inner.startswith(_COPIES):
                self.keys.add(self._keys[name])
            elif inner == PEFT_ROWS and table.tied:  # After a resize PEFT saves the shared rows twice.
                if table.name not in self._rows or not self._equal(self._rows[table.name][1], self._keys[name]):
                    raise InputError(f"{self._origin} has trained rows of {table.path} alone, and this model ties it")
                self.keys.add(self._keys[name])
            elif inner == PEFT_ROWS:
                ids = self._indices(table, indices)
                self._rows[table.name] = table, self._take(name, (len(ids), table.width)), ids
            elif (bare := _WRAPPERS.sub("", inner)) == "weight":
                self._wholes.setdefault(table.name, self._take(name, (table.rows, table.width)))
            elif bare == "bias" and f"{table.path}.bias" in self._first:
                self._unchanged[f"{table.path}.bias"] = self._take(name, (table.rows,))

    def _indices(self, table: TokenTable, indices: Any) -> list[int]:
        if isinstance(indices, dict):
            last = table.path.rpartition(".")[2]
            indices = next((ids for path, ids in indices.items() if path.rpartition(".")[2] == last), None)
        if not isinstance(indices, list) or any(type(id_) is not int or id_ < 0 for id_ in indices):
            raise InputError(f"the trainable_token_indices of {self._origin} do not list the tokens of {table.path}")
        if (most := max(indices, default=0)) >= table.rows:
            raise InputError(
                f"{self._origin} has trained the token {most}, and this model has only {table.rows:,}. "
                "List the adapter's new tokens in tokens.add"
            )
        return indices

    def _take(self, name: str, shape: tuple[int, ...]) -> str:
        key = self._keys[name]
        if (found := self._file.header.entries[key].spec.shape) != shape:
            raise InputError(f"{key} of {self._origin} has the shape {found}, and this model needs {shape}")
        self.keys.add(key)
        return key

    def _read(self, key: str, span: Span, out: Tensor) -> None:
        whole = Span.of(Box.whole(self._file.header.entries[key].spec.shape))
        copy_overlap(whole, functools.partial(self._file.read, key), span, out)

    def _rows_in(self, key: str, table: TokenTable, ids: Sequence[int]) -> Tensor:
        return table.read(lambda _, span, out: self._read(key, span, out), ids)

    def _equal(self, key: str, other: str) -> bool:
        shapes = {self._file.header.entries[one].spec.shape for one in (key, other)}
        return len(shapes) == 1 and all(map(torch.equal, self._parts(key), self._parts(other)))

    def _parts(self, key: str) -> Iterator[Tensor]:
        size = math.prod(self._file.header.entries[key].spec.shape)
        for offset in range(0, size, _PART_ELEMENTS):
            self._file.read(key, offset, part := torch.empty(min(_PART_ELEMENTS, size - offset), device="cpu"))
            yield part


def _is_listed(path: str, suffixes: Sequence[str]) -> bool:
    return any(f".{path}".endswith(f".{suffix}") for suffix in suffixes)
