"""A copy of a model that shows, on a few tokens, how the code between its linear layers treats slices.

The copy is cut at every linear layer: a layer notes its input, and returns random values that do not depend on it. So
no matmul of a weight runs, and a model of any size takes little time or memory. Experts and recurrent mixers are cut
out whole. Modules and parameters go by their names in the model.

A module that returns only indices or masks, such as a sparse attention's indexer, may choose every one of a few tokens
whatever it is given. So its inputs are noted too, and must be whole.
"""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ductile.internals import (
    attention_implementation,
    nodes_behind,
    own_buffers,
    own_children,
    own_parameters,
    set_attention_implementation,
    tree_leaves,
    tree_map_only,
)
from ductile.layout.slices import Slicing, slice_of
from ductile.nn.collectives import select_ranges
from ductile.nn.experts import routing_of
from ductile.nn.projection import linear_projection

_TOKENS = 7
_TOLERANCE = 1e-4  # Rounding changes an input by about 1e-6 of its norm, and a wrong slice by about 1.


@dataclass
class Pairing:
    """Row-parallel layers, and what must be sliced so that each reads only its slice of its input."""

    rows: set[str] = field(default_factory=set)
    columns: dict[str, Slicing] = field(default_factory=dict)  # layers that compute a slice of their outputs
    selections: dict[str, Slicing] = field(default_factory=dict)  # modules of whose whole output a rank keeps a slice
    shared_tails: dict[str, int] = field(default_factory=dict)  # layers whose last outputs every slice uses
    sliced: set[str] = field(default_factory=set)  # parameters with a first dim of heads, such as attention sinks
    partial: set[str] = field(default_factory=set)  # parameters that every slice uses whole
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)  # attributes of modules, such as a head count

    def __or__(self, other: "Pairing") -> "Pairing":
        return Pairing(**{name: value | getattr(other, name) for name, value in vars(self).items()})


@dataclass(frozen=True, eq=False)
class Call:
    """One call of a module at which the copy is cut, or that makes a choice."""

    path: str
    inputs: list[Tensor]
    output: Any  # Its tensors are leaves of the autograd graph.
    tracked: bool  # whether gradients were enabled


class Twin:
    """Use it inside `sampling`. Creating it runs the whole model, and raises whatever the model raises."""

    def __init__(self, root: Any) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._copies: dict[int, Any] = {}  # by the id of the original
        self.root = self._copy(root, "", root.get_output_embeddings())
        self._templates: dict[object, Any] = {}
        self.calls: list[Call] = []
        self._on_call: Callable[[str, nn.Module | None, list[Tensor], Any], Any] = self._record
        self._run()

    def agrees(self, pairing: Pairing, rank: int, degree: int) -> bool:
        """Whether on that rank each row-parallel layer gets its slice of its input, and every other layer all of it."""
        calls = iter(self.calls)

        def replay(path: str, module: nn.Module | None, inputs: list[Tensor], _: Any) -> Any:
            call = next(calls)
            expected = call.inputs
            if path in pairing.rows:
                expected = [x.narrow(-1, *slice_of(x.shape[-1], rank, degree)) for x in expected]
            if path != call.path or not all(_close(*both) for both in zip(inputs, expected, strict=True)):
                raise ValueError(f"{path} got another input")
            output = tree_map_only(Tensor, Tensor.clone, call.output)
            return _select(pairing.columns[path], rank, degree, output) if path in pairing.columns else output

        self._on_call = replay
        try:
            with torch.no_grad(), self._as_rank(pairing, rank, degree):
                self._run()
        except Exception:  # Slices do not fit the model's code, which then fails in any way.
            return False
        return True

    def _run(self) -> None:
        ids = torch.arange(3, 3 + _TOKENS)[None] % self.root.config.get_text_config().vocab_size
        output = self.root(input_ids=ids, use_cache=False, return_dict=True)
        self._on_call("", None, _tensors(output.to_tuple()[0]), None)

    @contextmanager
    def _as_rank(self, pairing: Pairing, rank: int, degree: int) -> Iterator[None]:
        with ExitStack() as stack:
            for path, settings in pairing.settings.items():
                stack.enter_context(_updated(vars(self.root.get_submodule(path)), settings))
            for path, _, name in (name.rpartition(".") for name in pairing.sliced):
                weights = own_parameters(self.root.get_submodule(path))
                stack.enter_context(_updated(weights, {name: weights[name].chunk(degree)[rank]}))
            for path, slicing in pairing.selections.items():
                hook = functools.partial(_select, slicing, rank, degree)
                stack.enter_context(self.root.get_submodule(path).register_forward_hook(hook))
            yield

    def _copy(self, module: Any, path: str, head: nn.Module | None) -> Any:
        """The copy has none of the original's hooks or kernels, and shares no state that a forward pass changes."""
        if id(module) in self._copies:
            return self._copies[id(module)]
        twin = self._copies[id(module)] = object.__new__(type(module))
        vars(twin).update(vars(module) | vars(nn.Module().eval()))
        vars(twin).pop("forward", None)
        if hasattr(config := vars(module).get("config"), "get_text_config"):
            twin.config = copy.deepcopy(config, self._copies)
            if getattr(config, "output_router_logits", False):
                twin.config.output_router_logits = False
            if attention_implementation(config) != "sdpa":  # The others may need a GPU.
                set_attention_implementation(twin.config, "eager")
        for name, p in own_parameters(module).items():
            own_parameters(twin)[name] = None if p is None else self._parameter_like(p)
        for name, b in own_buffers(module).items():
            own_buffers(twin)[name] = (
                None if b is None else b.to("cpu", torch.float32 if b.is_floating_point() else None, copy=True)
            )
        for name, child in own_children(module).items():
            own_children(twin)[name] = None if child is None else self._copy(child, f"{path}.{name}".lstrip("."), head)
        if linear_projection(module) or module is head or _is_experts(module) or _is_mixer(module):
            vars(twin)["forward"] = functools.partial(self._cut, path, module, twin)
        else:
            twin.register_forward_hook(functools.partial(self._note_choice, path), with_kwargs=True)
        return twin

    def _parameter_like(self, original: Tensor) -> Tensor:
        """Random values whose rows overlap in memory."""
        if id(original) not in self._copies:
            values = self._normal(sum(original.shape) + 1)
            values = values * original.shape[-1] ** -0.5 if original.ndim > 1 else 1 + 0.3 * values
            self._copies[id(original)] = nn.Parameter(values.as_strided(original.shape, [1] * original.ndim))
        return self._copies[id(original)]

    def _cut(self, path: str, original: nn.Module, twin: nn.Module, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(type(twin).forward, twin, *args, **kwargs)
        return self._on_call(path, original, _tensors((args, kwargs)), run)

    def _note_choice(self, path: str, _: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if (outputs := _tensors(output)) and not any(tensor.is_floating_point() for tensor in outputs):
            self._on_call(path, None, _tensors((args, kwargs)), None)

    def _record(self, path: str, module: nn.Module | None, inputs: list[Tensor], run: Any) -> Any:
        output = tree_map_only(Tensor, self._draw, self._template(module, inputs, run) if module is not None else None)
        self.calls.append(Call(path, [x.clone() for x in inputs], output, torch.is_grad_enabled()))
        return tree_map_only(Tensor, Tensor.clone, output)

    def _template(self, module: Any, inputs: list[Tensor], run: Any) -> Any:
        """Something with the structure and the shapes of the module's output."""
        if _is_experts(module):
            return inputs[0]
        if not _is_mixer(module):
            projection = linear_projection(module)
            return torch.empty(*inputs[0].shape[:-1], projection.outputs if projection else len(module.weight))
        if (key := (type(module), inputs[0].shape)) not in self._templates:
            before = len(self.calls)
            try:
                with torch.no_grad():
                    self._templates[key] = run()
            except Exception:  # Its kernels may need a GPU.
                self._templates[key] = inputs[0]
            del self.calls[before:]
        return self._templates[key]

    def _draw(self, like: Tensor) -> Tensor:
        """The columns differ in size, so that a mean over one slice of them is far from the mean over all."""
        if not like.is_floating_point() or not like.ndim:
            return like
        sizes = torch.linspace(0.5, 1.5, like.shape[-1], dtype=torch.float32)
        return (self._normal(*like.shape) * sizes).requires_grad_()

    def _normal(self, *shape: int) -> Tensor:
        # Keeps the bits: the split must not depend on the caller's default dtype.
        return torch.randn(shape, generator=self._generator, dtype=torch.float32)


@contextmanager
def sampling() -> Iterator[None]:
    """A context for a `Twin`: on the CPU and with gradients, whatever the caller's settings. It keeps the seeds."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.random.fork_rng(devices=[]),
        nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"),  # It slows every call.
        torch.autocast("cpu", enabled=False),
    ):
        yield


def sources_of(tensors: Iterable[Tensor]) -> set[Tensor]:
    """The leaves of the autograd graph that these tensors are computed from."""
    return {node.variable for node in nodes_behind(tensors) if hasattr(node, "variable")}


def _is_experts(module: nn.Module) -> bool:
    stacked = any(p.ndim == 3 for p in module.parameters(recurse=False))
    return bool(routing_of(module)) or (stacked and "Expert" in type(module).__name__)


def _is_mixer(module: nn.Module) -> bool:
    """Whether this is a recurrent layer, such as Mamba's. Those have a convolution, and are slow without a GPU."""
    return any(isinstance(c, nn.Conv1d) for c in module.children()) and any(map(linear_projection, module.children()))


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _select(slicing: Slicing, rank: int, degree: int, *args: Any) -> Tensor:
    """A rank's slice of the last argument, which is where a forward hook gets the output."""
    if args[-1].shape[-1] != sum(slicing.parts):
        raise ValueError("the output has another width")
    return select_ranges(args[-1], -1, slicing.ranges(rank, degree)).contiguous()


def _close(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    return torch.equal(actual, expected) or bool((actual - expected).norm() < _TOLERANCE * expected.norm())


@contextmanager
def _updated(table: dict[str, Any], changes: Mapping[str, Any]) -> Iterator[None]:
    before = {name: table[name] for name in changes}
    table.update(changes)
    try:
        yield
    finally:
        table.update(before)
