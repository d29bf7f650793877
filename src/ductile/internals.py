"""Every private name of torch or transformers that Ductile uses. No other module may use one.

A new release of either may change any of these. tests/test_internals.py has a test for each, which then fails.
"""

import inspect
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_any_only as tree_any_only
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

# Modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The dict of the module's own parameters. Writing to it skips torch's type checks and registration hooks."""
    return module._parameters


def swap_parameters(module: nn.Module, table: dict[str, Any]) -> None:
    module._parameters = table


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    """Unlike `named_children`, this lists a child once for each name that it has."""
    return module._modules


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module runs any hook, its own or a global one."""
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return any(hooks) or bool(nn.modules.module._has_any_global_hook())


def has_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> bool:
    return hook in module._forward_pre_hooks.values()


def parameter_reset(module: nn.Module) -> Callable[[], None] | None:
    """The method that initialises the module's parameters. In `nn.MultiheadAttention` it is private."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


# Tensors


def write_count(tensor: Tensor) -> int:
    """How often the tensor, or a view of it, has been changed in place."""
    return tensor._version


def versioned_alias(tensor: Tensor) -> Tensor:
    """`detach`, which shares the tensor's `write_count` even inside a `TorchDispatchMode`."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
        return tensor.detach()


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def as_plain_tensors() -> Any:
    """A context in which a tensor subclass's `__torch_function__` is not called."""
    return torch._C.DisableTorchFunctionSubclass()


def only_function_mode() -> Any:
    """The active `TorchFunctionMode`, if there is exactly one."""
    return torch._C._get_function_stack_at(0) if torch._C._len_torch_function_stack() == 1 else None


@contextmanager
def without_function_mode() -> Iterator[None]:
    """Suspend the innermost `TorchFunctionMode`."""
    mode = torch._C._pop_torch_function_stack()
    try:
        yield
    finally:
        torch._C._push_on_torch_function_stack(mode)


# Autograd


def next_node_number() -> int:
    """The number that this thread's next autograd node will get."""
    return torch.autograd._get_sequence_nr()


def nodes_behind(tensors: Iterable[Tensor], since: int = 0) -> set[Any]:
    """The autograd nodes that the tensors come from, back to the node with that number."""
    waiting: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen and node._sequence_nr() >= since:
            seen.add(node)
            waiting += (before for before, _ in node.next_functions)
    return seen


def functions_behind(tensors: Iterable[Tensor], since: int) -> set[type]:
    """The `torch.autograd.Function`s among `nodes_behind`."""
    return {node._forward_cls for node in nodes_behind(tensors, since) if hasattr(node, "_forward_cls")}


# Operators


def zero_all(tensors: Sequence[Tensor]) -> None:
    """On a GPU this takes one kernel launch, as `copy_all` does."""
    torch._foreach_zero_([*tensors])


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_([*targets], [*sources])


def chunk_and_concatenate(tensors: Sequence[Tensor], chunks: int, out: Tensor) -> None:
    """Row i of `out` gets chunk i of each tensor in turn, padded with zeros."""
    torch._chunk_cat([*tensors], 0, chunks, out=out)


def writes_in_place(operator: Any) -> bool:
    """Whether an operator, as a `TorchDispatchMode` sees it, changes one of its arguments."""
    return operator._schema.is_mutable


def written_by(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that this call of an operator changes. A collective's schema marks none: its outputs come first."""
    parameters = operator._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    marked = [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
    written = args[:1] if operator.namespace == "c10d" else marked
    return [leaf for leaf in tree_leaves(written) if isinstance(leaf, Tensor)]


def softmax_backward(gradient: Tensor, probabilities: Tensor) -> Tensor:
    return torch._softmax_backward_data(gradient, probabilities, -1, probabilities.dtype)


def causal_cudnn_attention(query: Tensor, key: Tensor, value: Tensor, for_backward: bool, scale: float) -> Tensor:
    attend = torch.ops.aten._scaled_dot_product_cudnn_attention
    return attend(query, key, value, None, for_backward, is_causal=True, scale=scale)[0]


# Hardware and collectives


def cpu_has_avx512_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def cpu_has_amx() -> bool:
    return torch.cpu._is_amx_tile_supported()


def onednn_has(precision: str) -> bool:
    """Whether oneDNN has matmuls in `bf16` or `fp16` on this CPU."""
    return getattr(torch.ops.mkldnn, f"_is_mkldnn_{precision}_supported")()


def backends_of(group: dist.ProcessGroup) -> list[Any]:
    return [group._get_backend(device) for device in group._device_types]


# transformers

SAVED_FROM = "_name_or_path"
"""The key in which a config notes where it was loaded from."""


def model_from_config(architecture: Any, config: Any, **options: Any) -> Any:
    """As `AutoModel.from_config`, for a model class that is already chosen."""
    return architecture._from_config(config, **options)


def kept_in_fp32(model: Any, dtype: torch.dtype) -> list[str]:
    """Patterns of the names of the tensors that transformers keeps in fp32, in a model of this dtype."""
    return [*model._get_dtype_plan(dtype)]


def initialise(model: Any, module: nn.Module) -> None:
    """Draw one module's weights by the model's own rule."""
    model._init_weights(module)


def attention_implementation(config: Any) -> str:
    return config._attn_implementation


def set_attention_implementation(config: Any, name: str) -> None:
    """Set it for this config alone. The public setter also changes the sub-configs."""
    config._attn_implementation_internal = name


def eager_attention_of(module: nn.Module) -> Callable[..., Any]:
    """An attention module's eager function. transformers registers none: each modelling file defines its own."""
    return inspect.unwrap(type(module).forward).__globals__["eager_attention_forward"]


_ROTARY = "apply_rotary_pos_emb"


def rotary_of(forward: Any) -> Callable[..., Any] | None:
    """The RoPE function that an attention module's forward calls, if it calls one."""
    inner = inspect.unwrap(forward)
    calls = isinstance(inner, types.FunctionType) and _ROTARY in inner.__code__.co_names
    return inner.__globals__.get(_ROTARY) if calls else None


def with_rotary(forward: Any, rotary: Callable[..., Any]) -> Any:
    """A copy of that forward which calls `rotary` instead. None if one of its decorators cannot be copied.

    transformers has no public way to do this. The call is to a plain function, between the projections and the
    attention interface, so neither a module hook nor that interface can replace it.
    """
    if not isinstance(forward, types.FunctionType):
        return None
    names, cells = forward.__globals__, forward.__closure__ or ()
    if inner := getattr(forward, "__wrapped__", None):  # A decorator holds the function in its closure.
        if types.CellType(inner) not in cells or not (changed := with_rotary(inner, rotary)):
            return None
        cells = tuple(types.CellType(changed) if cell == types.CellType(inner) else cell for cell in cells)
    else:
        names = {**names, _ROTARY: rotary}
    made: Any = types.FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, cells)
    made.__kwdefaults__, made.__signature__ = forward.__kwdefaults__, inspect.signature(forward)
    return made


def causal_mask_settings(masking_utils: Any, function: Any) -> dict[str, Any] | None:
    """The `sliding_window` or `chunk_size`, if any, of a causal mask function. None for any other mask function.

    `masking_utils` is the module of transformers that made the function. Importing it here would slow every start.
    """
    if function is masking_utils.causal_mask_function:
        return {}
    if getattr(function, "__code__", None) is not masking_utils.and_masks().__code__:
        return None
    overlay, *rest = _closure(function)["mask_functions"]
    known = masking_utils.sliding_window_overlay(1).__code__, masking_utils.chunked_overlay(1, None).__code__
    if rest != [masking_utils.causal_mask_function] or not any(getattr(overlay, "__code__", 0) is c for c in known):
        return None
    return _closure(overlay)


def _closure(function: Any) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__, strict=True)
    return {name: cell.cell_contents for name, cell in cells}


def gate_of(experts: Any) -> Callable[[Tensor], Tensor]:
    """The function between the two matmuls of transformers' fused experts."""
    return experts._apply_gate


def stock_gate(experts: Any, gate_up: Tensor) -> Tensor:
    """The class's own gate, whatever `set_gate` has done."""
    return type(experts)._apply_gate(experts, gate_up)


def set_gate(experts: Any, gate: Callable[[Tensor], Tensor]) -> None:
    vars(experts)["_apply_gate"] = gate
