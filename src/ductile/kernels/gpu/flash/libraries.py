"""Attention by FlashAttention-3 and by cuDNN."""

import importlib
import importlib.util
from typing import Any

import torch
from torch import Tensor

from ductile.internals import causal_cudnn_attention
from ductile.kernels.attention import Band, Options
from ductile.kernels.gpu.launch import HALF, takes
from ductile.transport.device import is_hopper

_FLASH = "flash_attn_interface"

CUDNN_LENGTHS = 512
"""cuDNN compiles a kernel for each new shape, so it is given only rows whose length is a multiple of this."""


def has_flash_attention_3(device: torch.device) -> bool:
    """Whether it is installed and the GPU is a Hopper. On any other GPU it would abort the process."""
    return importlib.util.find_spec(_FLASH) is not None and is_hopper(device)


def flash_attention_3_takes(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, options: Options) -> bool:
    width, value_width = query.shape[3], value.shape[3]
    # It has no deterministic backward for wider heads.
    built = width == value_width <= (192 if options.exact else 256) or (width, value_width) == (192, 128)
    aligned = all(size % 8 == 0 for t in (query, key, value) for size in (*t.stride()[:3], t.shape[3]))
    return built and aligned and sinks is None and not options.dropout and takes(query, key, value, dtypes=HALF)


def flash_attention_3(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, band: Band, options: Options
) -> Any:
    # It needs the number of documents and the longest length on the host, and reading them would be a host sync.
    if not flash_attention_3_takes(query, key, value, sinks, options) or (band.packed and band.offsets is None):
        return NotImplemented
    library = importlib.import_module(_FLASH)
    settings = {
        "softmax_scale": options.scale,
        "causal": True,
        "window_size": (-1, -1) if band.window is None else (band.window - 1, 0),
        "softcap": options.softcap or 0.0,
        "num_splits": 1,  # Keeps the bits: its default depends on the number of SMs.
        "deterministic": options.exact,
    }
    inputs = [tensor.transpose(1, 2) for tensor in (query, key, value)]
    if not band.packed:
        return library.flash_attn_func(*inputs, **settings)
    sizes = band.offsets, band.offsets, band.longest, band.longest
    out = library.flash_attn_varlen_func(*(tensor.flatten(0, 1) for tensor in inputs), *sizes, **settings)
    return out.unflatten(0, inputs[0].shape[:2])


def cudnn_takes(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, options: Options) -> bool:
    if options.exact or options.softcap or options.dropout or sinks is not None or query.shape[2] % CUDNN_LENGTHS:
        return False
    return takes(query, key, value, dtypes=HALF) and _torch_allows_cudnn(query, key, value)


def cudnn_attention(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, band: Band, options: Options
) -> Any:
    """Call cuDNN directly. Its backward is not deterministic, so SDPA refuses it in torch's deterministic mode."""
    if not band.is_causal or not cudnn_takes(query, key, value, sinks, options):
        return NotImplemented
    for_backward = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (query, key, value))
    return causal_cudnn_attention(query, key, value, for_backward, options.scale).transpose(1, 2)


def _torch_allows_cudnn(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether torch would choose cuDNN for these tensors if determinism were not required."""
    if not query.is_cuda:
        return False
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("default")
    try:
        return torch.backends.cuda.can_use_cudnn_attention(
            torch.backends.cuda.SDPAParams(query, key, value, None, 0.0, True, True)
        )
    finally:
        torch.set_deterministic_debug_mode(mode)
