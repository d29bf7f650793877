"""Quantising a model's weights and adding LoRA adapters, and providing the initial values of the new parameters."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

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
from ductile.models.lora.full import outermost, select_modules
from ductile.models.lora.peft_full import FullTensors
from ductile.models.lora.peft_import import read_peft
from ductile.models.matrices import Matrix, find_matrices, unreachable_experts
from ductile.models.tokens.new_rows import WithNewRows
from ductile.models.tokens.tables import TokenTable, tables_of
from ductile.models.tokens.trained_rows import install_rows
from ductile.nn.initial import uniform_values
from ductile.nn.projection import TOKEN_ROWS, TRAINED_IN_FULL, Adapter, QuantFormat, trained_in_full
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
    """Which matrices get adapters or are quantised, and what is trained in full beside them.

    The constructor checks that against the model, without weights.
    """

    def __init__(
        self,
        module: nn.Module,
        lora: Lora | Sequence[Lora] | None = None,
        quantize: Quantize = None,
        saved: Adaptation | None = None,
    ) -> None:
        self._module, self._saved = module, saved
        loras = [lora] if isinstance(lora, Lora) else lora or ()
        matrices = find_matrices(module)
        imported = {number: read_peft(one, module, matrices) for number, one in enumerate(loras) if one.adapter}
        self._imported: list[FullTensors] = [full for _, _, full in imported.values()]
        named = [path for one in loras for path in select_modules(module, one.train)]
        named += [path for full in self._imported for path in full.modules]
        modules = saved.modules if saved else outermost(module, named)
        whole = {module.get_parameter(name) for name in trained_in_full(module)}
        whole.update(parameter for path in modules for parameter in module.get_submodule(path).parameters())
        self._whole = {name for name, parameter in module.named_parameters() if parameter in whole}
        self._matrices = {n: m for n, m in matrices.items() if m.module.get_parameter(m.projection.weight) not in whole}
        self.tables = [table for table in tables_of(module) if table.module.weight not in whole]
        """The embedding and the head, if they are frozen."""
        self.choose_tokens: Callable[[Fill], Collection[int]] = lambda weights: ()
        """Given the base's weights, returns tokens whose rows are to be trained. A saved plan keeps its own."""
        self.first_rows: Callable[[TokenTable, Fill, Sequence[int]], Tensor] = TokenTable.read
        """Returns the values that those rows start from."""
        self._kinds = choose_kinds(self._matrices, quantize)
        self.unreachable = unreachable_experts(module)
        if self.unreachable and (quantize.get("all") if isinstance(quantize, Mapping) else quantize):
            raise InputError(
                f"quantize: {self.unreachable[0]} cannot be packed, because these experts run by a forward of their "
                "own. To pack the rest, give {attention: nf4, mlp: nf4}"
            )
        self._starting: dict[str, Callable[[], Tensor]] = {}
        adapters: dict[str, tuple[Adapter, ...]] = {}
        for number, one in enumerate(loras):
            chosen, values = imported[number][:2] if one.adapter else (choose_adapters(matrices, one), {})
            frozen = {name: new for name, new in chosen.items() if name in self._matrices}
            if not frozen or (one.adapter and frozen != chosen):
                both = next(name for name in chosen if name not in frozen)
                raise InputError(f"{both} is trained in full, so it cannot have an adapter. Leave it out of lora.train")
            self._add(adapters, frozen, values)
        packings = {name: packing_for(self._matrices[name], kind) for name, kind in self._kinds.items()}
        self.adaptation = saved or Adaptation(packings, adapters, modules)

    @property
    def changed(self) -> list[Matrix]:
        return self._with(self.adaptation)

    def _add(
        self,
        adapters: dict[str, tuple[Adapter, ...]],
        chosen: dict[str, tuple[Adapter, ...]],
        values: dict[str, Callable[[], Tensor]],
    ) -> None:
        """Put the `chosen` adapters into `adapters`, and note the `values` that they start from."""
        stale = {matrix.full(name) for matrix in self._with(Adaptation({}, chosen)) for name in new_parameters(matrix)}
        self._starting = {name: value for name, value in self._starting.items() if name not in stale} | values
        for name, new in chosen.items():  # An earlier adapter stays only on a half that gets no new one.
            halves = {adapter.half for adapter in new}
            kept = [a for a in adapters.get(name, ()) if a.half is not None and not halves & {a.half, None}]
            adapters[name] = tuple(sorted((*kept, *new), key=lambda adapter: adapter.half or 0))

    def _with(self, adaptation: Adaptation) -> list[Matrix]:
        return adapted_matrices(self._matrices, adaptation)

    def assume(self, packings: Mapping[str, QuantFormat]) -> None:
        """For an estimate without weights: take the frozen ones of these matrices to be stored in these formats."""
        frozen = {name: packing for name, packing in packings.items() if name in self._matrices}
        self.adaptation = replace(self.adaptation, packings=self.adaptation.packings | frozen)

    def apply(self, weights: Fill, seed: int, *, now: bool = False) -> Fill:
        """Change the module, and return the `weights` for the changed module. `now` also fills the new parameters."""
        stored, grown = (weights.stored, weights.grown) if isinstance(weights, WithNewRows) else (weights, set())
        same = {name: matrix for name, matrix in self._matrices.items() if name not in grown}
        published = stored.packed(same) if isinstance(stored, PretrainedWeights) else {}
        packings = self.adaptation.packings | {name: packing for name, (packing, _) in published.items()}
        if self._saved and packings != self._saved.packings:
            raise InputError("the adapters were trained on another base: its weights were packed in another way")
        tokens = self.adaptation.tokens
        if not self._saved and self.adaptation.adapters:
            chosen = {id_ for full in self._imported for id_ in full.changed_tokens(weights)}
            tokens = tuple(sorted({*chosen, *self.choose_tokens(weights)})) if self.tables else ()
        self.adaptation = replace(self.adaptation, packings=packings, tokens=tokens)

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
        starting = functools.partial(self._with_imported, weights)
        for table in self.tables if tokens else ():
            name = f"{table.path}.{TOKEN_ROWS}"
            fills[name] = functools.partial(_copy, name, functools.partial(self.first_rows, table, starting, tokens))

        def fill(name: str, span: Span, out: Tensor) -> None:
            if name in fills:
                fills[name](span, out)
            else:
                (starting if name in self._whole else weights)(name, span, out)
                require_finite(name, out[: len(span)])

        self.install(fill if now else None)
        return fill

    def install(self, fill: Fill | None = None) -> None:
        """Give the module its new parameters: with values from `fill`, or else on the meta device."""

        def filled(name: str, shell: Tensor, beside: Tensor) -> nn.Parameter:
            value = torch.empty(shell.shape, dtype=shell.dtype, device=beside.device if fill else "meta")
            if fill:
                fill(name, Span.of(Box.whole(tuple(value.shape))), value.view(-1))
            return nn.Parameter(value, shell.requires_grad)

        changes = {}
        for matrix in self.changed:
            weight = matrix.module.get_parameter(matrix.projection.weight)
            changes[matrix] = {n: filled(matrix.full(n), shell, weight) for n, shell in new_parameters(matrix).items()}
        for path in self.adaptation.modules:
            vars(self._module.get_submodule(path))[TRAINED_IN_FULL] = True
        for name in trained_in_full(self._module) if fill and self._imported else ():
            parameter = self._module.get_parameter(name)
            parameter.data = filled(name, parameter, parameter).data
        rows: dict[str, nn.Parameter] = {}
        for table in self.tables if (tokens := self.adaptation.tokens) else ():
            if table.name not in rows:  # A tied head shares the embedding's.
                shell = table.module.weight.new_empty(len(tokens), table.width)
                rows[table.name] = filled(f"{table.path}.{TOKEN_ROWS}", shell, shell)
            install_rows(table, tokens, rows[table.name])
        install(self._module, changes)

    def _with_imported(self, weights: Fill, name: str, span: Span, out: Tensor) -> None:
        weights(name, span, out)
        for full in self._imported:
            full.overwrite(name, span, out)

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
