"""Expert loads and load balancing for the routers of a transformers mixture-of-experts model."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ductile.errors import InputError
from ductile.kernels.routing import count_values
from ductile.models.moe.experts import HASH_TABLE, SELECTION_BIASES
from ductile.models.moe.scoring import Scoring, logits_in, scoring_of
from ductile.nn.experts import balance_term, bias_step, routing_of
from ductile.parallel.context.ranks import Slices
from ductile.parallel.unit import default_units
from ductile.transport.device import upload


@dataclass(frozen=True, eq=False)
class _Layer:
    number: int
    count: int
    block: nn.Module  # holds the experts and their router
    experts: nn.Module
    router: nn.Module | None

    @property
    def bias(self) -> Tensor | None:
        """The selection bias of auxiliary-loss-free balancing. It affects only the choice, and has no gradient."""
        named = (buffer for name, buffer in self.block.named_buffers() if name.rpartition(".")[2] in SELECTION_BIASES)
        return next((buffer for buffer in named if buffer.numel() == self.count), None)

    @property
    def learned(self) -> bool:
        """False for a hash router, whose fixed choices cannot be balanced."""
        return not hasattr(self.router, HASH_TABLE)

    @property
    def kind(self) -> object:
        """A key that is equal for layers with the same number of experts and the same kind of router."""
        return self.count, type(self.router), repr(getattr(self.router, "score_fn", None))


@dataclass(eq=False)
class Routes:
    """What the routers did in one forward pass, by layer."""

    chosen: dict[_Layer, Tensor] = field(default_factory=dict)
    weights: dict[_Layer, Tensor] = field(default_factory=dict)
    logits: dict[_Layer, Tensor] = field(default_factory=dict)
    slices: Slices | None = None  # set if the routers saw only a context rank's tokens

    def seen(self, tokens: Tensor) -> Tensor:
        """The part of a mask of the microbatch's tokens that this rank's routers saw."""
        return self.slices.mine.take(tokens.reshape(-1, self.slices.mine.length), False) if self.slices else tokens

    def total(self, values: Tensor) -> Tensor:
        """From a sum over this rank's tokens to the sum over the microbatch's."""
        return self.slices.total(values) if self.slices else values


class Routers:
    """Counts experts' tokens, computes the balancing loss and updates selection biases. False if dense.

    `tally` and `balance` are for the whole microbatch, so the context ranks that share one must all call them.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._layers = [
            _Layer(number, count, block, experts, _router_of(block, experts, count))
            for number, layer in enumerate(default_units(module))
            for block in layer.modules()
            for experts in block.children()
            if routing_of(experts)
            for count in [next(experts.parameters()).shape[0]]
        ]
        self._scorings: dict[object, Scoring | None] = {}

    def __bool__(self) -> bool:
        return bool(self._layers)

    def require(self, *, balance: bool, bias: bool) -> None:
        """Refuse a balancing loss or bias updates that this model's routers do not support."""
        if (balance or bias) and not any(layer.learned for layer in self._layers):
            raise InputError("the model has no experts that can be balanced")
        if balance and not all(self._scoring(layer) for layer in self._layers if layer.learned):
            raise InputError("a balancing loss needs routers that show their logits and score them in one known way")
        if bias and all(layer.bias is None for layer in self._layers):
            raise InputError(
                "the model's routers keep no selection bias for each expert in a buffer, so none can be moved"
            )

    @contextmanager
    def watch(self) -> Iterator[Routes]:
        """Record the routes of a forward pass. Exit before backward, or recomputed layers are recorded again."""
        routes = Routes()

        def note_choices(layer: _Layer, _: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
            given = dict(zip(("hidden_states", "top_k_index", "top_k_weights"), args, strict=False)) | kwargs
            routes.chosen[layer], routes.weights[layer] = given["top_k_index"], given["top_k_weights"].detach()

        def note_logits(layer: _Layer, _: nn.Module, args: Any, output: Any) -> None:
            if (logits := logits_in(output, layer.count)) is not None:
                routes.logits[layer] = logits.reshape(-1, layer.count)

        def note_slices(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            routes.slices = Slices.of_call(kwargs)

        with ExitStack() as hooks:
            if self._layers:
                hooks.enter_context(self._module.register_forward_pre_hook(note_slices, with_kwargs=True))
            for layer in self._layers:
                hook = layer.experts.register_forward_pre_hook(functools.partial(note_choices, layer), with_kwargs=True)
                hooks.enter_context(hook)
                if layer.router:
                    hooks.enter_context(layer.router.register_forward_hook(functools.partial(note_logits, layer)))
            yield routes

    def tally(self, routes: Routes, tokens: Tensor) -> Tensor:
        """How often the tokens in the mask `tokens` chose each expert, with the layers' counts concatenated.

        All layers are counted together on the routers' device. If the mask is on the host, there is no host sync.
        """
        *firsts, total = itertools.accumulate((layer.count for layer in self._layers), initial=0)
        ran = {layer: first for layer, first in zip(self._layers, firsts, strict=True) if layer in routes.chosen}
        if not ran:
            return torch.zeros(total, dtype=torch.int64)
        chosen, weights = (torch.cat([seen[layer] for layer in ran], dim=1) for seen in (routes.chosen, routes.weights))
        columns = [(first, layer.count) for layer, first in ran.items() for _ in range(routes.chosen[layer].shape[1])]
        offsets, counts = upload(torch.tensor(columns), chosen.device).T
        # Some routers encode "no expert" as an arbitrary expert with a weight of zero.
        counted = upload(routes.seen(tokens).reshape(-1, 1), chosen.device) & (weights != 0)
        counted &= (chosen >= 0) & (chosen < counts)
        return routes.total(count_values((chosen + offsets).where(counted, total).flatten().int(), total))

    def balance(self, routes: Routes, tokens: Tensor, tally: Tensor) -> Tensor:
        """The load-balancing loss of the tokens in the mask `tokens`, averaged over the layers."""
        self.require(balance=True, bias=False)
        batches: dict[object, list[_Layer]] = {}
        for layer in self._layers:
            if layer in routes.chosen and layer not in routes.logits:
                raise InputError(
                    f"the router of layer {layer.number} does not show its logits, which a balancing loss needs"
                )
            if layer in routes.logits and layer.learned:
                # A GPU batches routers of one kind to save kernel launches. On a CPU, one layer fits the cache better.
                batches.setdefault(layer if routes.logits[layer].is_cpu else layer.kind, []).append(layer)
        device = next(iter(routes.logits.values()), tally).device
        positions, terms = upload(routes.seen(tokens).flatten().nonzero()[:, 0], device), []
        count = int(tokens.count_nonzero()) if routes.slices else None
        counts = dict(zip(self._layers, self._by_layer(upload(tally, device)), strict=True))
        for layers in batches.values():
            scoring = self._scoring(layers[0])
            assert scoring
            logits = torch.stack([routes.logits[layer] for layer in layers]).index_select(1, positions).float()
            probabilities = scoring(logits.flatten(0, 1)).view(logits.shape)
            terms.append(balance_term(probabilities, torch.stack([counts[layer] for layer in layers]), count))
        return routes.total(torch.cat(terms).mean())

    def loads(self, tally: Sequence[int]) -> dict[int, list[int]]:
        """A window's token count for each expert, by layer number."""
        parts = self._by_layer(torch.tensor(tally))
        return {layer.number: counts.tolist() for layer, counts in zip(self._layers, parts, strict=True)}

    def move_biases(self, tally: Sequence[int], rate: float) -> None:
        """Move the selection biases towards the underused experts. Every rank calls this once per optimizer step."""
        for layer, counts in zip(self._layers, self._by_layer(torch.tensor(tally)), strict=True):
            if (bias := layer.bias) is not None:
                bias.add_(upload(bias_step(counts).to(bias.dtype).view(bias.shape) * rate, bias.device))

    def _scoring(self, layer: _Layer) -> Scoring | None:
        if layer.kind not in self._scorings:
            self._scorings[layer.kind] = None if layer.router is None else scoring_of(layer.router)
        return self._scorings[layer.kind]

    def _by_layer(self, tally: Tensor) -> Sequence[Tensor]:
        return tally.split([layer.count for layer in self._layers])


def _router_of(block: nn.Module, experts: nn.Module, count: int) -> nn.Module | None:
    """The sibling of the experts whose weight has a row for each expert. None unless there is exactly one."""
    weights = {child: getattr(child, "weight", None) for child in block.children() if child is not experts}
    found = [child for child, w in weights.items() if isinstance(w, Tensor) and w.ndim == 2 and w.shape[0] == count]
    return found[0] if len(found) == 1 else None
