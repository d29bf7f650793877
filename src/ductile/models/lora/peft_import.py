"""Reading a LoRA adapter that PEFT saved."""

import functools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ductile.errors import InputError, some
from ductile.files.reader import TensorFile
from ductile.layout.piece import Shape
from ductile.models.description import find_folder, refusing
from ductile.models.formats.conversion import on_disk_form
from ductile.models.lora.adaptation import Lora
from ductile.models.lora.peft_fields import require_plain_lora
from ductile.models.lora.peft_full import PEFT_PREFIX, FullTensors, own_names
from ductile.models.matrices import Matrix, short_names
from ductile.models.tokens.vocabulary import TOKENIZER
from ductile.nn.projection import Adapter

PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_MAX_CONFIG_BYTES = 1 << 24


def read_peft(
    lora: Lora, module: nn.Module, matrices: Mapping[str, Matrix]
) -> tuple[dict[str, tuple[Adapter, ...]], dict[str, Callable[[], Tensor]], FullTensors]:
    """Each matrix's adapters, the value of each A and each B by its name in the model, and all other tensors."""
    assert lora.adapter
    origin = f"the adapter {lora.adapter}"
    folder = find_folder(lora.adapter, "adapter", [PEFT_CONFIG, PEFT_WEIGHTS])
    for name in (name for name in (PEFT_CONFIG, PEFT_WEIGHTS) if not (folder / name).is_file()):
        raise InputError(f"{origin} has no {name}. Pickled adapters are never read")
    with refusing(f"the {PEFT_CONFIG} of {origin} cannot be used"):
        with (folder / PEFT_CONFIG).open("rb") as stream:
            config = json.loads(stream.read(_MAX_CONFIG_BYTES))
        _check(config, lora, origin)
        file = TensorFile(folder / PEFT_WEIGHTS, checked=False)
        adapters: dict[str, list[Adapter]] = defaultdict(list)
        values: dict[str, Callable[[], Tensor]] = {}
        full = FullTensors(file, module, config, origin)
        entries = {key: entry for key, entry in file.header.entries.items() if key not in full.keys}
        for matrix, half, stems in _Keys(entries, module, matrices, config, origin).targets():
            if matrix.tied and config.get("ensure_weight_tying"):
                raise InputError(f"{origin} sets ensure_weight_tying, so its {matrix.name} also adapts the embedding")
            projection, count = matrix.projection, 1 if len(stems) > 1 else sum(matrix.projection.experts) or 1
            rank = file.header.entries[_key(stems[0], "A")].spec.shape[0] // count
            target = _target_of(stems[0]) + (f".{projection.weight}" if count > 1 else "")
            patterns = config.get("alpha_pattern") or {}
            alphas = (alpha for pattern, alpha in patterns.items() if _matches(pattern, target))
            settings = {"alpha": next(alphas, config.get("lora_alpha", 8)), "rslora": bool(config.get("use_rslora"))}
            ranks = (r for pattern, r in (config.get("rank_pattern") or {}).items() if _matches(pattern, target))
            if rank != (stated := next(ranks, config.get("r", 8))) or type(settings["alpha"]) not in (int, float):
                raise InputError(
                    f"{origin} gives {target} the r {stated!r:.20} and the lora_alpha {settings['alpha']!r:.20}, "
                    f"and its tensors have the rank {rank}"
                )
            adapter = replace(lora, rank=max(rank, 1), **settings).for_target(half)
            adapters[matrix.name].append(adapter)
            for which, name, shape in zip(
                "AB", projection.names_of(adapter), projection.shapes_of(adapter), strict=True
            ):
                rows, columns = shape[-2:]
                needed = (count * rows, columns) if which == "A" else (rows, columns * count)
                for key in (_key(stem, which) for stem in stems):
                    if (found := file.header.entries[key].spec.shape) != needed:
                        raise InputError(f"{key} of {origin} has the shape {found}, and this model needs {needed}")
                values[matrix.full(name)] = functools.partial(_value, file, stems, which, shape)
    return {name: tuple(sorted(held, key=lambda a: a.half or 0)) for name, held in adapters.items()}, values, full


def added_tokens_of(adapter: str) -> dict[int, str]:
    """Return the added tokens of an adapter's tokenizer by id, if the adapter holds more than LoRA matrices."""
    weights = find_folder(adapter, "adapter", [PEFT_CONFIG, PEFT_WEIGHTS]) / PEFT_WEIGHTS
    if not weights.is_file() or all(".lora_" in key for key in TensorFile(weights, checked=False).header.entries):
        return {}
    if not (path := find_folder(adapter, "adapter", [PEFT_CONFIG, TOKENIZER]) / TOKENIZER).is_file():
        return {}
    with refusing(f"the {TOKENIZER} of the adapter {adapter} cannot be used"):
        added = json.loads(path.read_bytes())["added_tokens"]
        return {int(token["id"]): str(token["content"]) for token in added}


def _check(config: Any, lora: Lora, origin: str) -> None:
    require_plain_lora(config, origin)
    for ours, theirs in (("rank", "r"), ("alpha", "lora_alpha"), ("rslora", "use_rslora")):
        if getattr(lora, ours) not in (getattr(Lora, ours), config.get(theirs)):
            raise InputError(f"lora.{ours} is {getattr(lora, ours)}, and {origin} has {config.get(theirs)}")


def _matches(pattern: str, target: str) -> bool:
    return bool(re.fullmatch(rf"(.*\.)?({pattern})", target))


def _key(stem: str, which: str) -> str:
    return f"{stem}.lora_{which}.weight"


def _target_of(stem: str) -> str:
    return stem.removeprefix(PEFT_PREFIX).replace(".base_layer", "")


def _value(file: TensorFile, stems: list[str], which: str, shape: Shape) -> Tensor:
    """Read A or B. Where one tensor holds all experts, they are the slowest index of A and the fastest of B."""
    parts = [file.tensor(_key(stem, which)) for stem in stems]
    if which == "B" and len(parts) == 1 and len(shape) == 3:
        return parts[0].view(*shape[1:], shape[0]).permute(2, 0, 1)
    return torch.cat(parts).view(shape)


class _Keys:
    """Works out which matrix of the model each pair of A and B keys in the file adapts."""

    def __init__(
        self, entries: Mapping[str, Any], module: Any, matrices: Mapping[str, Matrix], config: Any, origin: str
    ) -> None:
        self._entries, self._module, self._matrices = entries, module, matrices
        self._config, self._origin = config, origin

    def targets(self) -> Iterator[tuple[Matrix, int | None, list[str]]]:
        """Yields a matrix, its adapted half, and the prefixes of its keys: one, or one for each expert."""
        stems = [key.removesuffix(".lora_A.weight") for key in self._entries if key.endswith(".lora_A.weight")]
        expected = {_key(stem, which) for stem in stems for which in "AB"}
        if odd := sorted(expected ^ self._entries.keys()):
            raise InputError(f"{self._origin} is not only pairs of LoRA matrices: see {some(odd, 3)}")
        if not stems or any(len(entry.spec.shape) != 2 for entry in self._entries.values()):
            raise InputError(f"{self._origin} holds no LoRA matrices, or other tensors too")
        by_module, by_expert = defaultdict(list), defaultdict(dict)  # type: ignore[var-annotated]
        own = own_names(self._matrices)
        for stem in stems:
            by_module[own(_target_of(stem))].append(stem)
        stacks = defaultdict(list)
        for matrix in (matrix for matrix in self._matrices.values() if matrix.projection.experts):
            stacks[matrix.path].append(matrix)
        for path, nested in by_module.items():
            if path in stacks:
                yield from self._stacks(stacks[path], nested)
            elif path in self._matrices and not self._matrices[path].projection.experts:
                yield self._matrices[path], None, nested[:1]
            elif place := self._older_names.get(path):
                by_expert[place[:2]][place[2]] = nested[0]
            else:
                known = some(short_names(self._matrices), 20)
                raise InputError(f"{self._origin} adapts {path}, and this model can have adapters only on {known}")
        for (matrix, half), experts in by_expert.items():
            if len(experts) != (sum(matrix.projection.experts) or 1):
                raise InputError(f"{self._origin} adapts only some of the experts of {matrix.name}")
            yield matrix, half, [experts[expert] for expert in sorted(experts)]

    def _stacks(self, stacks: list[Matrix], nested: list[str]) -> Iterator[tuple[Matrix, None, list[str]]]:
        """Match keys, which name no parameter, by depth: PEFT wraps a module once for each, the first one innermost."""
        listed = self._config.get("target_parameters") or ()
        named = [m for m in stacks if any(f".{m.name}".endswith(f".{target}") for target in listed)]
        chosen = stacks if len(nested) == len(stacks) else named
        if len(chosen) != len(nested):
            raise InputError(f"the target_parameters of {self._origin} do not say what {nested[0]} adapts")
        if re.match(r"0\.1[0-8]\.", str(self._config.get("peft_version"))) and not stacks[0].projection.transposed:
            raise InputError(f"{self._origin} is from PEFT before 0.19, which swapped the A and B of fused experts")
        for matrix, stem in zip(chosen, sorted(nested, key=len, reverse=True), strict=True):
            yield matrix, None, [stem]

    @functools.cached_property
    def _older_names(self) -> dict[str, tuple[Matrix, int | None, int]]:
        """The matrix, half and expert of each name that adapters had before transformers fused its experts."""
        if not isinstance(self._module, transformers.PreTrainedModel):
            return {}
        by_weight = {matrix.full(matrix.projection.weight): matrix for matrix in self._matrices.values()}
        places = {}
        for key, conversion in on_disk_form(self._module, self._module.state_dict())[1].items():
            matrix = by_weight.get(next(iter(conversion.shapes)))
            if matrix and conversion.boxes and not matrix.projection.transposed:
                box, projection = conversion.boxes[key], matrix.projection
                whole = box.size[-2] == projection.outputs
                if box.size[:-2] in ((), (1,)) and (whole or projection.halves):
                    half = None if whole else box.start[-2] // box.size[-2]
                    places[key.removesuffix(".weight")] = matrix, half, sum(box.start[:-2])
        return places
