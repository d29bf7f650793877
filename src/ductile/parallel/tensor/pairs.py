"""Finding, by experiment, the layers that can be split in pairs: by columns, and then by rows.

The code between such layers, such as attention or an activation, then runs on a rank's slice, and the pair needs one
all-reduce. The autograd graph of a `Twin` says what a layer's input is computed from, and so which gradients are sums
over the ranks. Runs of the twin on slices say whether the values are right. Layers of one kind, such as every `o_proj`,
are decided together, because they may share keys and values.
"""

import functools
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from ductile.internals import tree_leaves
from ductile.parallel.tensor.candidates import GUESSES, Block
from ductile.parallel.tensor.twin import Call, Pairing, Twin, sampling, sources_of


def find_pairs(root: Any, linears: Collection[str], degree: int, narrowest: int) -> Pairing:
    """The pairs among these linear layers of a transformers model. There are none if its twin cannot run.

    A pair with fewer than `narrowest` values a token between its layers is not worth its all-reduce.
    """
    found = Pairing()
    with sampling():
        try:
            twin = Twin(root)
        except Exception:
            return found
        graph = _Graph(twin, linears)
        for kind in reversed(graph.kinds(narrowest)):  # A layer may end one pair or begin the next, which is wider.
            taken = {*found.rows, *found.columns, *found.selections, *found.settings}
            for pairing in graph.candidates(kind, degree):
                free = taken.isdisjoint([*pairing.rows, *pairing.columns, *pairing.selections, *pairing.settings])
                if free and all(twin.agrees(found | pairing, rank, degree) for rank in (degree - 1, 0)):
                    found |= pairing
                    break
        twin.calls.clear()  # The twin refers to itself, so it would keep its activations until a collection.
    return found


class _Graph:
    """Which kinds of layer read each parameter, and each output of a layer, of a twin."""

    def __init__(self, twin: Twin, linears: Collection[str]) -> None:
        self._twin, self._linears = twin, linears
        self._calls: dict[str, list[Call]] = defaultdict(list)  # by kind, which is "" for all that is not in `linears`
        for call in twin.calls:
            self._calls[self._kind_of(call.path)].append(call)
        self._sources = {kind: sources_of(_inputs(calls)) for kind, calls in self._calls.items()}
        self._readers = Counter(leaf for sources in self._sources.values() for leaf in sources)
        self._makers = {leaf: call.path for call in twin.calls for leaf in tree_leaves(call.output) if leaf is not None}
        self._names = {parameter: name for name, parameter in twin.root.named_parameters()}
        self._holders = Counter(p for module in twin.root.modules() for p in module.parameters(recurse=False))
        self._used = {self._names.get(leaf) or self._makers.get(leaf) for leaf in self._readers}
        # A module that runs without gradients, such as a sparse attention's indexer, gets none on any row.
        self._used |= {path for call in twin.calls if not call.tracked for path in (call.path, _parent(call.path))}

    def kinds(self, narrowest: int) -> list[str]:
        return [kind for kind, calls in self._calls.items() if kind and calls[0].inputs[0].shape[-1] >= narrowest]

    def candidates(self, kind: str, degree: int) -> Iterator[Pairing]:
        """The different ways to make the layers of this kind row-parallel under which the gradients would be right."""
        if (found := self._blocks(kind)) is None:
            return
        (blocks, tails), tried = found, []
        for guess in GUESSES:
            pairings = [pairing for block in blocks if (pairing := block.pairing(guess, degree))]
            if len(pairings) == len(blocks) and pairings not in tried:
                tried.append(pairings)
                yield functools.reduce(operator.or_, pairings, Pairing(shared_tails=tails))

    def _kind_of(self, path: str) -> str:
        if path not in self._linears:
            return ""
        parent = self._twin.root.get_submodule(_parent(path))
        return re.sub(r"\.\d+\.", ".*.", path) + f" of {type(parent).__name__}"

    def _blocks(self, kind: str) -> tuple[list[Block], dict[str, int]] | None:
        """The blocks of these layers, and their shared tails. None if slices would be mixed with what must be whole."""
        widths = {call.path: call.inputs[0].shape[-1] for call in self._calls[kind]}
        rows = {_parent(path): path for path in widths}
        layers: dict[str, dict[str, int]] = {block: {} for block in rows}
        parameters: dict[str, dict[str, Tensor]] = {block: {} for block in rows}
        also_whole = []
        for leaf in self._sources[kind]:
            name = self._names.get(leaf) or self._makers.get(leaf, "")
            if (block := next((path for path in _ancestors(name) if path in rows), None)) is None or name in widths:
                return None
            if leaf in self._names:
                if self._readers[leaf] > 1 or self._holders[leaf] > 1 or self._is_cut(_parent(name)):
                    return None
                parameters[block][name] = leaf
            elif self._readers[leaf] > 1:
                also_whole.append(leaf)
            else:
                layers[block][name] = leaf.shape[-1]
        tails = self._tails(kind, also_whole)
        if tails is None or not all(layers.values()) or not all(map(self._is_accounted_for, rows)):
            return None
        if any(name not in self._linears or name in tails for named in layers.values() for name in named):
            return None
        in_order = [(dict(sorted(layers[block].items())), dict(sorted(parameters[block].items()))) for block in rows]
        return [
            Block(block, self._twin.root.get_submodule(block), row, widths[row], *members)
            for (block, row), members in zip(rows.items(), in_order, strict=True)
        ], tails

    def _tails(self, kind: str, leaves: list[Tensor]) -> dict[str, int] | None:
        """For outputs that other layers read too: how many last columns only this kind reads, if it reads no others."""
        others = [call for other, calls in self._calls.items() if other != kind for call in calls]
        tails = {}
        masks = _columns_read(self._calls[kind], leaves), _columns_read(others, leaves)
        for leaf, here, there in zip(leaves, *masks, strict=True):
            width = int(here.sum())
            if not width or not here[-width:].all() or there[-width:].any() or self._makers[leaf] not in self._linears:
                return None
            tails[self._makers[leaf]] = width
        return tails

    def _is_accounted_for(self, block: str) -> bool:
        """Whether the run used every parameter of the block. On longer rows, an unused one might work on slices."""
        names = (name for name, _ in self._twin.root.get_submodule(block).named_parameters(block))
        used = self._used - {block, *_ancestors(block)}
        return all(not used.isdisjoint([name, *_ancestors(name)]) for name in names)

    def _is_cut(self, path: str) -> bool:
        return "forward" in vars(self._twin.root.get_submodule(path))


def _inputs(calls: Collection[Call]) -> list[Tensor]:
    return [x for call in calls for x in call.inputs if x.requires_grad]


def _columns_read(calls: Collection[Call], leaves: list[Tensor]) -> list[Tensor]:
    """For each leaf, a mask of the columns that the inputs of these calls depend on."""
    if not leaves:
        return []
    inputs, generator = _inputs(calls), torch.Generator().manual_seed(0)
    mix = [torch.randn(x.shape, generator=generator, dtype=x.dtype) for x in inputs]
    return [g.flatten(0, -2).any(dim=0) for g in torch.autograd.grad(inputs, leaves, mix, retain_graph=True)]


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _ancestors(name: str) -> Iterator[str]:
    """The names of the modules that contain this one, from the inside out."""
    while name := _parent(name):
        yield name
