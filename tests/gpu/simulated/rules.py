"""What CUDA refuses, and what one call of an operator costs there. The facts are those of ATen's CUDA sources.

A launch is a call that computes or copies something on the device. Some operators, such as a sort, take several
kernels, so the count is a lower bound. An operator on lists of tensors counts once only on its fast path.
"""

import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false

from tests.gpu.simulated.memory import is_ours

ALLOCATIONS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
COPIES = {"copy_", "_to_copy", "_foreach_copy_"}
MATMULS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_", "mv", "addmv", "dot"}
NO_KERNEL = ALLOCATIONS | {"resize_", "resize_as_", "is_same_size", "is_set_to", "is_pinned", "record_stream"}
_INDEXING = {"index", "_unsafe_index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index_put"}
_TAKE_HOST_SCALARS = ("fill", "masked_fill", "index_fill", "index_put", "_index_put", "_foreach", "_fused", "floor_div")
_READ_BY_THE_HOST = {
    *("_local_scalar_dense", "equal", "allclose"),
    # The size of the result depends on the values.
    *("nonzero", "masked_select", "bincount", "_unique", "_unique2", "unique_dim", "unique_consecutive"),
}
_NOT_DETERMINISTIC = {
    "histc": lambda args: args[0].is_floating_point(),
    "bincount": lambda args: len(args) > 1 and args[1] is not None,
    "put_": lambda args: True,
    "nll_loss2d_forward": lambda args: args[3] != 0,  # any reduction but "none"
    "median": lambda args: len(args) > 1,
    "scatter_reduce": lambda args: args[4] == "prod",
    "scatter_reduce_": lambda args: args[4] == "prod",
}


def require_allowed(operator, name, args, tensors):
    if name not in COPIES and any(map(is_ours, tensors)):
        indices = args[1] if name in _INDEXING and is_ours(args[0]) else ()
        takes_scalars = torch.Tag.pointwise in operator.tags or name.startswith(_TAKE_HOST_SCALARS)
        for tensor in tensors:
            if is_ours(tensor) or any(tensor is index for index in indices):
                continue
            if tensor.ndim or not takes_scalars or (operator._schema.is_mutable and tensor is args[0]):
                raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got sim and cpu")
    if name in MATMULS and not (args[0].is_floating_point() or args[0].is_complex()):
        raise RuntimeError(f"{operator} is not implemented for {args[0].dtype} on CUDA")
    if torch.are_deterministic_algorithms_enabled() and name in _NOT_DETERMINISTIC and _NOT_DETERMINISTIC[name](args):
        raise RuntimeError(f"{operator} does not have a deterministic implementation on CUDA")


def syncs(name, args, kwargs):
    """Whether the host waits for the device. Copies are judged apart."""
    if name in _INDEXING:
        indices = [index for index in args[1] if index is not None]
        if "put" in name and len(indices) == 1 and is_ours(indices[0]) and not is_ours(args[2]):
            return False  # One value is put under a mask by masked_fill.
        return any(index.dtype in (torch.bool, torch.uint8) or not is_ours(index) for index in indices)
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    if name == "histc":
        return not any(args[2:])  # Without limits, it finds them.
    return name in _READ_BY_THE_HOST


def launches(name, args, kwargs, tensors):
    """`tensors` are all that the call reads or gives."""
    if name in NO_KERNEL or name == "_local_scalar_dense" or not any(tensor.numel() for tensor in tensors):
        return 0
    if name.startswith("_foreach_"):
        lists = [arg for arg in args if isinstance(arg, list | tuple) and arg and isinstance(arg[0], torch.Tensor)]
        return 1 if _foreach_is_fast(name, lists) else sum(tensor.numel() > 0 for tensor in lists[0])
    if name == "split_with_sizes_copy":
        fast = "out" in kwargs and _alike([args[0], *kwargs["out"]])
        return 1 if fast else len(args[1])
    if name == "_chunk_cat":
        dtypes = args[0][0].dtype, (out := kwargs.get("out", args[0][0])).dtype
        fast = _alike(args[0]) and out.is_contiguous()
        fast = fast and (dtypes[0] == dtypes[1] or dtypes == (torch.bfloat16, torch.float32))
        return 1 if fast else 1 + len(args[0])
    if name in ("cat", "stack") and len({tensor.dtype for tensor in args[0]}) > 1:
        return len(args[0])
    return 1


def _alike(tensors):
    return all(tensor.is_contiguous() and tensor.dtype == tensors[0].dtype for tensor in tensors)


def _foreach_is_fast(name, lists):
    """As `can_use_fast_route` in ATen/native/ForeachUtils.h. Only a copy may convert from one dtype to another."""

    def layout(tensor):
        return [(size, size == 1 or stride) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]

    for tensors in lists:
        dtype = (tensors if name == "_foreach_copy_" else lists[0])[0].dtype
        for tensor, first in zip(tensors, lists[0], strict=True):
            dense = is_ours(tensor) and is_non_overlapping_and_dense_or_false(tensor)
            if not dense or tensor.dtype != dtype or layout(tensor) != layout(first):
                return False
    return True
