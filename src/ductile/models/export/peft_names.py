"""Naming an adapter's modules as the published class does, where only the language model inside it was built."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

import torch

from ductile.models.architectures import paths_in_wrapper, wrapper_class
from ductile.models.description import Description
from ductile.models.lora.peft_full import PEFT_PREFIX
from ductile.models.meta import meta_model

_NAME_FIELDS = ("target_modules", "target_parameters", "modules_to_save", "trainable_token_indices")
_PATTERN_FIELDS = ("rank_pattern", "alpha_pattern")


@dataclass(frozen=True)
class PeftNames:
    """`paths` has the published path of each child of the built model. Without any, nothing is renamed."""

    paths: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def of(model: Any, description: Description) -> "PeftNames":
        config = description.config()
        if type(model.config) is type(config) or not (architecture := wrapper_class(config)):
            return PeftNames()
        return PeftNames(paths_in_wrapper(model, meta_model(config, torch.float32, architecture=architecture)))

    def key(self, key: str) -> str:
        return PEFT_PREFIX + self._published(key.removeprefix(PEFT_PREFIX))

    def config(self, data: bytes) -> bytes:
        fields = json.loads(data)
        for key in _NAME_FIELDS:
            if isinstance(names := fields.get(key), dict):
                fields[key] = {self._published(name): value for name, value in names.items()}
            elif isinstance(names, list):
                fields[key] = [self._published(name) if isinstance(name, str) else name for name in names]
        for key in _PATTERN_FIELDS:
            fields[key] = {re.escape(self._published(p.replace("\\", ""))): value for p, value in fields[key].items()}
        return json.dumps(fields, indent=2).encode() + b"\n"

    def _published(self, name: str) -> str:
        child, dot, rest = name.partition(".")
        return self.paths.get(child, child) + dot + rest
