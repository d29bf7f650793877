"""A unit: a module whose parameters are all-gathered and freed together."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import Tensor, nn

from ductile.errors import InputError
from ductile.internals import as_plain_tensors, own_parameters, tree_leaves
from ductile.parallel.buckets.bucket import Bucket
from ductile.parallel.experts.dispatch import Dispatch

_METADATA = {
    "__get__",
    "__set__",
    "__len__",
    "dim",
    "element_size",
    "is_floating_point",
    "numel",
    "requires_grad_",
    "size",
}

COPY_REFUSAL = (
    "a module that has been sharded cannot be copied: the copy would run on the original's weights. "
    "Copy it before shard(), and shard each"
)


class Placeholder(nn.Parameter):
    """Replaces a parameter in its module while it is not gathered. Any use but of its metadata raises an error."""

    label: str

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Placeholder({self.label}, {tuple(self.shape)})"

    def __deepcopy__(self, memo: object) -> NoReturn:
        raise InputError(COPY_REFUSAL)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func.__name__ in _METADATA:
            with as_plain_tensors():
                return func(*args, **(kwargs or {}))
        leaves = tree_leaves((args, kwargs))
        label = next(leaf.label for leaf in leaves if isinstance(leaf, Placeholder))
        raise InputError(
            f"{label} is sharded, and has values only while its unit runs inside a call of the sharded model. "
            "To use it elsewhere in the forward pass, leave its module out of `units`; to read it, call full_tensor()"
        )


@dataclass(frozen=True, eq=False)
class Site:
    """A module attribute that holds a parameter. A tied parameter has several sites."""

    module: nn.Module
    attribute: str
    name: str  # the parameter's first name in the model
    placeholder: Placeholder


class Unit:
    """A module whose parameters are all-gathered and freed together. Expert weights go to `dispatch` instead."""

    def __init__(self, name: str, buckets: Sequence[Bucket], sites: Sequence[Site], dispatch: Dispatch | None) -> None:
        self.name, self.buckets, self.sites, self.dispatch = name, buckets, sites, dispatch
        dense = [(p, w) for b in buckets if not b.of_experts for p, w in zip(b.placements, b.weights, strict=True)]
        self.trainable = {placement.name: weight for placement, weight in dense if placement.trainable}
        self._weights = {placement.name: weight for placement, weight in dense}
        self._installed: dict[str, Tensor] = {}

    def install(self, tracked: Mapping[str, Tensor]) -> None:
        """Put the gathered weights in their modules. `tracked` replaces those whose gradients autograd tracks."""
        self._installed = {**self._weights, **tracked}
        for site in self.sites:
            if own_parameters(site.module).get(site.attribute) is site.placeholder:
                own_parameters(site.module)[site.attribute] = self.expected(site)

    def release(self) -> None:
        """Put the placeholders back, and free the gathered weights."""
        for site in self.sites:
            if own_parameters(site.module).get(site.attribute) is self.expected(site):
                own_parameters(site.module)[site.attribute] = site.placeholder
        self._installed = {}
        for bucket in self.buckets:
            bucket.release()

    def expected(self, site: Site) -> Tensor:
        """The tensor that this site should hold at the moment."""
        return self._installed.get(site.name, site.placeholder)


def default_units(module: nn.Module) -> list[nn.Module]:
    """The members of the ModuleList or Sequential that holds the most parameters: a model's stack of layers."""
    stacks = [m for m in module.modules() if isinstance(m, nn.ModuleList | nn.Sequential)]
    # A transformers model's image or audio tower has a config of its own, and never runs on text, however large it is.
    config: Any = getattr(module, "config", None)
    if hasattr(config, "get_text_config"):
        own = (type(config), type(config.get_text_config()))
        towers = [m for m in module.modules() if not isinstance(getattr(m, "config", config), own)]
        inside = {m for tower in towers for m in tower.modules()}
        stacks = [stack for stack in stacks if stack not in inside] or stacks
    largest = max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters()), default=())
    return list(dict.fromkeys(_callable_members(largest)))


def _callable_members(stack: Iterable[nn.Module]) -> Iterable[nn.Module]:
    for member in stack:
        if isinstance(member, nn.ModuleList):
            yield from _callable_members(member)
        elif member is not None and not isinstance(member, nn.ModuleDict) and any(True for _ in member.parameters()):
            yield member
