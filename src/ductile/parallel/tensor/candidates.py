"""Guesses at how one block, such as an attention module or an MLP, can work on slices.

Names and sizes only suggest a guess. It is used only if a run shows that it gives the right values.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from ductile.layout.slices import Slicing
from ductile.parallel.tensor.twin import Pairing

_HEADS = ("num_heads", "num_attention_heads", "n_heads", "n_head")
_KEY_HEADS = ("num_key_value_heads", "num_kv_heads", "kv_heads")
_GROUPS = ("num_key_value_groups",)
_HEAD_WIDTHS = ("v_head_dim", "head_dim", "head_size")
_WIDTHS = ("split_size", "embed_dim", "hidden_size", "all_head_size", "q_size", "intermediate_size")
_KEY_WIDTHS = ("kv_dim", "kv_size")


class Guess(NamedTuple):
    whole_norms: bool  # Queries and keys are normalised over all heads at once.
    fused: bool  # A layer's outputs are consecutive parts, such as a gate and an up, and not whole heads in turn.
    slices: str  # which parameters with a first dim of heads are sliced: none, the block's own, or all
    changes: str  # the last of the attributes that describe a rank's slice: groups, heads, widths and config


GUESSES = [
    Guess(*choices)
    for choices in itertools.product(
        (False, True), (False, True), ("none", "own", "all"), ("heads", "widths", "config", "groups")
    )
]


@dataclass(frozen=True, eq=False)
class Block:
    """The parent of a row-parallel layer, and what that layer's input is computed from. Keys are names in the model."""

    path: str
    module: Any
    row: str
    width: int  # of the row-parallel layer's input
    layers: Mapping[str, int]  # the linear layers, with their numbers of outputs
    parameters: Mapping[str, Tensor]

    def pairing(self, guess: Guess, degree: int) -> Pairing | None:
        """The block under a guess, or None if its sizes do not divide that way."""
        heads, key_heads = self._heads()
        keys = min(key_heads or degree, degree)  # how many different slices the keys and values have
        if self.width % degree or heads % degree or degree % keys or key_heads % keys:
            return None
        pairing = Pairing({self.row}, partial={*self.parameters})
        for path, outputs in self.layers.items():
            parts, counts = self._parts(path, outputs, guess.fused, degree, keys)
            if any(part % count for part, count in zip(parts, counts, strict=True)):
                return None
            if norm := self._norm_after(path, outputs) if guess.whole_norms else None:
                pairing.selections[norm] = Slicing(0, parts, counts)
                pairing.partial -= {name for name in self.parameters if name.startswith(f"{norm}.")}
            elif min(counts) < degree:
                pairing.selections[path] = Slicing(0, parts, counts)
            else:
                pairing.columns[path] = Slicing(0, parts)
        for name in pairing.partial if guess.slices != "none" else ():
            length = len(self.parameters[name]) if self.parameters[name].ndim else 0
            reached = guess.slices == "all" or name.rpartition(".")[0] == self.path
            if reached and length and length in (heads, key_heads, self.width) and not length % degree:
                pairing.sliced.add(name)
        pairing.partial -= pairing.sliced
        if settings := self._settings(guess.changes, degree, keys):
            pairing.settings[self.path] = settings
        return pairing

    def _heads(self) -> tuple[int, int]:
        """The numbers of query heads and of key-value heads. Both are 0 outside attention."""
        head_width = _number(self.module, _HEAD_WIDTHS)
        heads = _number(self.module, _HEADS) or (self.width // head_width if head_width else 0)
        groups = _number(self.module, _GROUPS)
        return heads, heads // groups if groups else _number(self.module, _KEY_HEADS) or heads

    def _parts(
        self, path: str, outputs: int, fused: bool, degree: int, keys: int
    ) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The lengths of a layer's parts, and how many slices each has."""
        rest = outputs - self.width
        if fused and rest > 0 and len(self.layers) == 1 and self._heads()[0] and not rest % 2:
            return (self.width, rest // 2, rest // 2), (degree, keys, keys)
        if fused and rest == self.width:
            return (rest, rest), (degree, degree)
        return (outputs,), (keys if path.rpartition(".")[2].startswith(("k", "v")) else degree,)

    def _norm_after(self, path: str, outputs: int) -> str | None:
        """The norm that belongs to a layer, as `q_norm` does to `q_proj`, if it is as wide as the layer."""
        for name, parameter in self.parameters.items():
            norm = name.rpartition(".")[0]
            alike = norm != self.path and norm.rpartition(".")[2][:1] == path.rpartition(".")[2][:1]
            if alike and parameter.shape == (outputs,):
                return norm
        return None

    def _settings(self, changes: str, degree: int, keys: int) -> dict[str, Any]:
        divisors = dict.fromkeys(_GROUPS, degree // keys)
        if changes != "groups":
            divisors |= dict.fromkeys(_HEADS, degree) | dict.fromkeys(_KEY_HEADS, keys)
        counts = dict(divisors)
        if changes in ("widths", "config"):
            divisors |= dict.fromkeys(_WIDTHS, degree) | dict.fromkeys(_KEY_WIDTHS, keys)
        settings: dict[str, Any] = _divided(self.module, divisors)
        if changes == "config" and (config := vars(self.module).get("config")) is not None:
            settings["config"] = ConfigOfSlice(config, _divided(config, counts))
        return settings


@dataclass(frozen=True)
class ConfigOfSlice:
    """A model's config as one block reads it: with a rank's numbers of heads. It follows later changes to the rest."""

    whole: Any
    changed: dict[str, int]

    def __getattr__(self, name: str) -> Any:
        if name in ("whole", "changed"):  # A copy that is being made has neither yet.
            raise AttributeError(name)
        return self.changed[name] if name in self.changed else getattr(self.whole, name)


def _number(module: nn.Module, names: tuple[str, ...]) -> int:
    return next((value for name in names if type(value := vars(module).get(name)) is int), 0)


def _divided(holder: Any, divisors: Mapping[str, int]) -> dict[str, int]:
    values = {name: vars(holder).get(name) for name, divisor in divisors.items() if divisor > 1}
    return {name: value // divisors[name] for name, value in values.items() if type(value) is int}
