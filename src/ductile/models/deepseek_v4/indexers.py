"""Training the indexers of DeepSeek-V4's compressed sparse attention.

An indexer only picks blocks, so the LM loss gives it no gradient. It is trained to predict the attention weights.
"""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ductile.errors import InputError
from ductile.internals import has_pre_hook, tree_map_only

Seen = dict[nn.Module, dict[str, Tensor]]


class Indexers:
    """Computes the indexers' loss, which trains nothing else. False for a model that has none."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        found = {m: getattr(getattr(m, "compressor", None), "indexer", None) for m in module.modules()}
        self._indexers: dict[nn.Module, Any] = {
            m: indexer for m, indexer in found.items() if hasattr(indexer, "scorer")
        }
        for indexer in self._indexers.values():
            if not has_pre_hook(indexer, _detach):  # The hook is permanent, so that recomputation has it too.
                indexer.register_forward_pre_hook(_detach, with_kwargs=True)

    def __bool__(self) -> bool:
        return bool(self._indexers)

    def require(self) -> None:
        if not self._indexers:
            raise InputError("indexer_loss needs a model with compressed sparse attention, and this has no indexer")

    def check_trained(self, with_loss: bool) -> None:
        """Refuse a choice of trainable parameters that this loss, or its absence, makes pointless."""
        own = {p for indexer in self._indexers.values() for p in indexer.parameters() if p.requires_grad}
        if with_loss and not own:
            raise InputError("indexer_loss would train nothing: the indexers are frozen, and have no adapters")
        if own and not with_loss and own == {p for p in self._module.parameters() if p.requires_grad}:
            raise InputError("only the indexers are trainable, and they learn nothing without indexer_loss")

    @contextmanager
    def watch(self) -> Iterator[Seen]:
        """Record each indexer's scores and choices, and the attention on each block, during a forward pass."""
        seen: Seen = {}

        def note(attention: nn.Module, what: str, _: nn.Module, args: Any, output: Any) -> None:
            notes = seen.setdefault(attention, {})
            if what == "mass":  # The blocks are the last keys.
                output = output[1].detach()[..., -notes["scores"].shape[-1] :].sum(dim=1, dtype=torch.float32)
            notes[what] = output

        with ExitStack() as hooks:
            for attention, indexer in self._indexers.items():
                for what, module in (("scores", indexer.scorer), ("chosen", indexer), ("mass", attention)):
                    hooks.enter_context(module.register_forward_hook(functools.partial(note, attention, what)))
            yield seen

    def loss(self, seen: Seen, tokens: Tensor) -> Tensor:
        """The mean, over the layers and the tokens that the mask keeps, of KL(attention || softmax of the scores).

        Both are over a token's chosen blocks, and the attention is summed over the heads.
        """
        self.require()
        terms = []
        for notes in seen.values():
            chosen = notes["chosen"].long()
            valid = (chosen >= 0) & tokens.to(chosen.device)[..., None]
            scores, mass = (notes[what].gather(-1, chosen.clamp(min=0)) for what in ("scores", "mass"))
            target = nn.functional.normalize(mass * valid, p=1, dim=-1, eps=1e-30)
            # Not minus infinity, which would give NaN for a token that has no block yet.
            logs = scores.masked_fill(~valid, -1e30).log_softmax(dim=-1)
            terms.append((target.xlogy(target) - target * logs).sum())
        return torch.stack(terms).mean() / max(int(tokens.sum()), 1)


def _detach(_: nn.Module, args: Any, kwargs: Any) -> Any:
    return tree_map_only(Tensor, Tensor.detach, (args, kwargs))
