"""The named terms that a model adds to any objective's loss: its routers' balance, and its indexers' loss."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ductile.models.deepseek_v4.indexers import Indexers, Seen
from ductile.models.moe.routers import Routers, Routes
from ductile.state.window_record import Totals


@dataclass(frozen=True, eq=False)
class Observed:
    """What the routers and the indexers did in the last forward pass."""

    routes: Routes
    indexers: Seen


class Terms:
    """Each term is a mean over a microbatch's tokens, and counts with its strength times the microbatch's weight."""

    def __init__(self, module: nn.Module, *, balance_loss: float, indexer_loss: float) -> None:
        self.routers = Routers(module)
        self._indexers = Indexers(module if indexer_loss else nn.Module())
        # A saved window holds the terms' sums in this order, up to the last one in use. So new terms go at the end.
        self._terms: list[tuple[str, float, Callable[[Observed, Tensor, Tensor | None], Tensor]]] = [
            ("balance_loss", balance_loss, self._balance),
            ("indexer_loss", indexer_loss, lambda seen, tokens, tally: self._indexers.loss(seen.indexers, tokens)),
        ]
        while self._terms and not self._terms[-1][1]:
            self._terms.pop()

    @contextmanager
    def watch(self) -> Iterator[Observed]:
        """Around an objective's forward passes, of which the trained one is the last."""
        with self.routers.watch() as routes, self._indexers.watch() as seen:
            yield Observed(routes, seen)

    def compute(self, seen: Observed, tokens: Tensor, weight: float) -> tuple[Tensor | None, Tensor | None]:
        """Return the `auxiliary` and `tally` arguments of `Window.backward`."""
        tally = self.routers.tally(seen.routes, tokens) if self.routers else None
        values = [
            term(seen, tokens, tally) * (strength * weight) if strength else None for _, strength, term in self._terms
        ]
        if len(values) < 2:
            return next(iter(values), None), tally
        assert values[-1] is not None
        return torch.stack([torch.zeros_like(values[-1]) if value is None else value for value in values]), tally

    def means(self, totals: Totals) -> dict[str, float | None]:
        """Return the mean of each term in use over a window, without its strength."""
        sums = dict(enumerate(totals.terms or [totals.auxiliary]))
        return {
            name: sums[slot] / totals.weight / strength if totals.weight and slot in sums else None
            for slot, (name, strength, _) in enumerate(self._terms)
            if strength
        }

    def _balance(self, seen: Observed, tokens: Tensor, tally: Tensor | None) -> Tensor:
        assert tally is not None
        return self.routers.balance(seen.routes, tokens, tally)
