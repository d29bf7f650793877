"""Running torch's operators on the simulated device: check CUDA's rules, count, and call the CPU's kernel."""

import functools
from contextlib import contextmanager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor

from tests.gpu.simulated import counts, kernels, memory, rules, runtime, streams

_HALF = (torch.bfloat16, torch.float16)
_VIEWS = {"set_", "_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}  # though their schemas do not say so
_libraries = []  # A registration lasts as long as its library.


def install():
    """Every operator gets a kernel, but for those that torch breaks into other operators on any device."""
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, qualified = full_name.partition("::")
        if namespace != "aten" or (has(full_name, "CompositeImplicitAutograd") and not has(full_name, "CPU")):
            continue
        name, _, overload = qualified.partition(".")
        schema = torch._C._get_schema(f"aten::{name}", overload)
        aliases = [argument.alias_info for argument in schema.arguments if argument.alias_info]
        if name in _VIEWS or any(not alias.is_write for alias in aliases):
            if has(full_name, "CPU"):
                library.impl(qualified, functools.partial(_view, name, overload), "PrivateUse1")
        else:
            library.impl(qualified, functools.partial(_call, name, overload), "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # As with CUDA, `parameter.data = ...` may change the device.
        library.impl("_has_compatible_shallow_copy_type", lambda old, new: not (old.is_meta or new.is_meta), key)
    F.scaled_dot_product_attention = functools.partial(_attention, F.scaled_dot_product_attention)


@functools.cache
def _operator(name, overload):
    return getattr(getattr(torch.ops.aten, name), overload or "default")


def _view(name, overload, /, *args, **kwargs):
    return memory.run_on_metadata(_operator(name, overload), args, kwargs)


def _call(name, overload, /, *args, **kwargs):
    operator = _operator(name, overload)
    with torch._C.DisableTorchFunction():
        if torch.Tag.inplace_view in operator.tags and name not in rules.NO_KERNEL:
            return memory.run_on_metadata(operator, args, kwargs)
        tensors = _tensors_in([*args, *kwargs.values()])
        rules.require_allowed(operator, name, args, tensors)
        ours = [tensor for tensor in tensors if tensor.is_sim]
        if name not in rules.NO_KERNEL and any(tensor.numel() and memory.is_freed(tensor) for tensor in ours):
            raise RuntimeError(f"an illegal memory access: {operator} got a tensor whose storage has been freed")
        if name in ("copy_", "_to_copy") and _crosses(name, args, kwargs):
            return _transfer(name, args, kwargs)
        if name in ("record_stream", "is_pinned"):
            return None if name == "record_stream" else False
        if rules.syncs(name, args, kwargs):
            streams.host_sync(name)
        result = _compute(operator, name, args, kwargs, ours)
        streams.note_use([tensor for tensor in (*ours, *_tensors_in([result])) if tensor.is_sim])
        counts.note("operators", name, rules.launches(name, args, kwargs, tensors + _tensors_in([result])))
        return result


def _tensors_in(values):
    flat = [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]
    return [item for item in flat if isinstance(item, Tensor)]


def _each(function, value):
    if isinstance(value, list | tuple):
        return type(value)([_each(function, item) for item in value])
    return function(value) if isinstance(value, Tensor) else value


def _compute(operator, name, args, kwargs, ours):
    hosts = {id(tensor): memory.on_host(tensor) for tensor in ours}
    args = _each(lambda tensor: hosts.get(id(tensor), tensor), args)
    kwargs = {key: _each(lambda tensor: hosts.get(id(tensor), tensor), value) for key, value in kwargs.items()}
    target = kwargs.get("device")
    if target is not None and target.type == "sim":
        runtime.set_device(target.index or 0)
        kwargs["device"] = torch.device("cpu")
    with _own_generator() if torch.Tag.nondeterministic_seeded in operator.tags else nullcontext():
        result = _as_on_cuda(operator, name, args, kwargs)
    if target is not None and target.type != "sim":
        return result
    if name in rules.ALLOCATIONS:
        kernels.fill_new(result)

    given = {id(hosts[id(tensor)]): tensor for tensor in ours}
    storages = {id(tensor.untyped_storage().host): tensor.untyped_storage() for tensor in ours}

    def back(host):
        storage = storages.get(id(host.untyped_storage()))
        if storage is not None and storage.capacity < host.untyped_storage().nbytes():
            storage = None  # It has grown.
        if (tensor := given.get(id(host))) is None:
            return memory.on_device(host, storage)
        resized = (tensor.shape, tensor.stride()) != (host.shape, host.stride())
        return memory.repoint(tensor, host, storage) if resized else tensor

    return _each(back, result)


def _as_on_cuda(operator, name, args, kwargs):
    """The CPU's kernel, except where CUDA's takes other arguments or adds in another precision."""
    if name == "histc" and not args[0].is_floating_point():
        return operator(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)
    if name not in rules.MATMULS or args[-1 if isinstance(args[-1], Tensor) else -2].dtype not in _HALF:
        return operator(*args, **kwargs)
    # Products of 16-bit floats are added in fp32, and rounded once: to `out_dtype`, if that is given.
    operands = [arg for arg in args if isinstance(arg, Tensor)]
    dtype = args[-1] if isinstance(args[-1], torch.dtype) else operands[-1].dtype
    out = args[0] if name.endswith("_") else kwargs.pop("out", None)
    if operands[-1].dtype != operands[-2].dtype or dtype not in (operands[0].dtype, operands[-1].dtype, torch.float32):
        raise RuntimeError(f"{operator} got {[operand.dtype for operand in operands]}")
    if out is not None and out.dtype != dtype:
        raise RuntimeError(f"{operator} gives {dtype}, and its output is {out.dtype}")
    product = getattr(torch, name.rstrip("_"))(*(operand.float() for operand in operands), **kwargs)
    return product.to(dtype) if out is None else out.resize_(product.shape).copy_(product)


@contextmanager
def _own_generator():
    hosts = torch.get_rng_state()
    torch.set_rng_state(runtime.get_rng_state())
    try:
        yield
    finally:
        runtime.set_rng_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


def _crosses(name, args, kwargs):
    if name == "copy_":
        return isinstance(args[1], Tensor) and args[0].is_sim != args[1].is_sim
    return (kwargs.get("device") or args[0].device).type != args[0].device.type


def _transfer(name, args, kwargs):
    """A copy between the host and the device. The host waits for a blocking one, and for all that is queued before."""
    if name == "copy_":
        target, source, blocking = args[0], args[1], not (args[2:] and args[2])
    else:
        source, blocking = args[0], not kwargs.pop("non_blocking", False)
        target = torch.ops.aten.empty_like(source, **kwargs | {"pin_memory": False})
    if source.is_meta:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    if target.is_meta or not target.numel():
        return target
    direction = "copy to the device" if target.is_sim else "copy to the host"
    streams.host_sync(direction) if blocking else counts.note("operators", direction)
    if target.is_sim:
        streams.upload(target, source, blocking=blocking)
    elif blocking:
        target.copy_(memory.on_host(source))
    else:
        streams.download_later(target, source)
    return target


def _attention(plain, query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """CUDA has fused kernels for this. A device that is written in Python would get many small operators."""
    if not query.is_sim or dropout_p or query.shape[-1] != value.shape[-1] or query.ndim != 4:
        return plain(query, key, value, attn_mask, dropout_p, is_causal, **options)
    if attn_mask is not None and attn_mask.requires_grad:
        return plain(query, key, value, attn_mask, dropout_p, is_causal, **options)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, query.new_full((), -torch.inf))
    fused = torch._scaled_dot_product_flash_attention_for_cpu
    return fused(query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=options.get("scale"))[0]
