"""Quantising a model's weights and adding LoRA adapters, and providing the initial values of the new parameters."""

import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from ductile.errors import InputError
from ductile.layout.copy import Fill, copy_from_whole
from ductile.layout.piece import Box, Span
from ductile.models.formats.pretrained import PretrainedWeights
from ductile.models.formats.quantize import Quantiser, Words, given_words, require_finite
from ductile.models.lora.adaptation import (
    Adaptation,
    Lora,
    Quantize,
    adapted_matrices,
    choose_adapters,
    choose_kinds,
    install,
    new_parameters,
    packing_for,
)
from ductile.models.lora.peft_import import read_peft
from ductile.models.matrices import Matrix, find_matrices, unreachable_experts
from ductile.nn.initial import uniform_values
from ductile.nn.projection import Adapter, QuantFormat, trained_in_full
from ductile.nn.quant.awq import AWQ


def adapt(
    module: nn.Module,
    lora: Lora | Sequence[Lora] | None = None,
    quantize: Quantize = None,
    *,
    weights: Fill | None = None,
    seed: int = 0,
) -> Fill | None:
    """Add adapters to a module, quantise its weights, or both, before `shard`. Adapters freeze all other parameters.

    Args:
        lora: If there are several, later ones win for the targets that they share.
        quantize: "nf4" for every matrix of the layers; or a map from targets, as in `Lora`, to "nf4", to `AWQ` tensors
            or to None. Later targets win.
        weights: For a module on the meta device, the source of its values. Pass the result to `shard` in its place.
        seed: Seeds the initial values of the adapters.
    """
    meta = any(parameter.is_meta for parameter in module.parameters())
    if meta and weights is None:
        raise InputError("the module is on the meta device, so adapt() needs its `weights`")
    plan = Plan(module, lora, quantize)
    values = dict(module.named_parameters(remove_duplicate=False))
    fill = plan.apply(weights or (lambda name, span, out: copy_from_whole(values[name], span, out)), seed, now=not meta)
    return fill if weights else None


class Plan:
    """Which matrices get adapters or are quantised. The constructor checks that against the model, without weights."""

    def __init__(
        self,
        module: nn.Module,
        lora: Lora | Sequence[Lora] | None = None,
        quantize: Quantize = None,
        saved: Adaptation | None = None,
    ) -> None:
        self._module, self._saved = module, saved
        whole = trained_in_full(module)
        self._matrices = {name: m for name, m in find_matrices(module).items() if m.full("weight") not in whole}
        self._kinds = choose_kinds(self._matrices, quantize)
        self.unreachable = unreachable_experts(module)
        if self.unreachable and (quantize.get("all") if isinstance(quantize, Mapping) else quantize):
            raise InputError(
                f"quantize: {self.unreachable[0]} cannot be packed, because these experts run by a forward of their "
                "own. To pack the rest, give {attention: nf4, mlp: nf4}"
            )
        self._starting: dict[str, Callable[[], Tensor]] = {}
        adapters: dict[str, tuple[Adapter, ...]] = {}
        for one in [lora] if isinstance(lora, Lora) else lora or ():
            if one.adapter:
                chosen, values = read_peft(one, module, self._matrices)
            else:
                chosen, values = choose_adapters(self._matrices, one), {}
            stale = {
                matrix.full(name) for matrix in self._with(Adaptation({}, chosen)) for name in new_parameters(matrix)
            }
            self._starting = {name: value for name, value in self._starting.items() if name not in stale} | values
            for name, new in chosen.items():  # An earlier adapter stays only on a half that gets no new one.
                halves = {adapter.half for adapter in new}
                kept = [a for a in adapters.get(name, ()) if a.half is not None and not halves & {a.half, None}]
                adapters[name] = tuple(sorted((*kept, *new), key=lambda adapter: adapter.half or 0))
        packings = {name: packing_for(self._matrices[name], kind) for name, kind in self._kinds.items()}
        self.adaptation = saved or Adaptation(packings, adapters)

    @property
    def changed(self) -> list[Matrix]:
        return self._with(self.adaptation)

    def _with(self, adaptation: Adaptation) -> list[Matrix]:
        return adapted_matrices(self._matrices, adaptation)

    def apply(self, weights: Fill, seed: int, *, now: bool = False) -> Fill:
        """Change the module, and return the `weights` for the changed module. `now` also fills the new parameters."""
        published = weights.packed(self._matrices) if isinstance(weights, PretrainedWeights) else {}
        packings = self.adaptation.packings | {name: packing for name, (packing, _) in published.items()}
        if self._saved and packings != self._saved.packings:
            raise InputError("the adapters were trained on another base: its weights were packed in another way")
        self.adaptation = Adaptation(packings, self.adaptation.adapters)

        changes = {matrix: new_parameters(matrix) for matrix in self.changed}
        fills: dict[str, Callable[[Span, Tensor], None]] = {}
        for matrix in changes:
            projection = matrix.projection
            if projection.packing:
                words = self._words(matrix, published, weights)
                fills |= {matrix.full(name): functools.partial(words, part) for part, name in projection.words.items()}
            for adapter in projection.adapters:
                a, b = map(matrix.full, projection.names_of(adapter))
                fills[a] = uniform_values(seed, a, projection.shapes_of(adapter)[0], projection.inputs**-0.5)
                fills[b] = _zeros
        fills |= {
            name: functools.partial(_copy, name, value) for name, value in self._starting.items() if name in fills
        }

        def fill(name: str, span: Span, out: Tensor) -> None:
            if name in fills:
                fills[name](span, out)
            else:
                weights(name, span, out)
                require_finite(name, out[: len(span)])

        for matrix, parameters in changes.items() if now else ():
            device = matrix.module.get_parameter(matrix.projection.weight).device
            for name, shell in parameters.items():
                value = torch.empty_like(shell, device=device)
                fill(matrix.full(name), Span.of(Box.whole(tuple(value.shape))), value.view(-1))
                parameters[name] = nn.Parameter(value, shell.requires_grad)
        install(self._module, changes)
        return fill

    def _words(self, matrix: Matrix, published: Mapping[str, tuple[QuantFormat, Words]], weights: Fill) -> Words:
        if matrix.name in published:
            return published[matrix.name][1]
        if isinstance(kind := self._kinds.get(matrix.name), AWQ):
            return given_words(matrix.name, kind)
        if matrix.projection.packing != packing_for(matrix, "nf4"):
            raise InputError(f"the adapters were trained on another base: its {matrix.name} was already packed")
        return Quantiser(matrix, weights)


def _zeros(span: Span, out: Tensor) -> None:
    out[: len(span)] = 0


def _copy(name: str, value: Callable[[], Tensor], span: Span, out: Tensor) -> None:
    copy_from_whole(value(), span, out)
    require_finite(name, out[: len(span)])
