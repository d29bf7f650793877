"""Checking the stored tensors that a model does not read: they are reported, and quantisation scales are refused."""

import re
from collections.abc import Collection, Iterable, Mapping

import torch

from ductile.errors import InputError, some
from ductile.models.formats.schemes import ONLY_SUPPORTED

_PLAIN_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)

# Keys of tensors that are needed to dequantise a weight, and keys of those that only quantise activations.
_DECODING = re.compile(r"(^|_)(scales?|q?zeros?|absmax|scb|g_idx|packed|blocks)(_|$)", re.IGNORECASE)
_OF_ACTIVATIONS = re.compile(r"(^|\.)(input|output|activation|[qkv]|kv|prob)(_global)?_(scale|zero_point)[^.]*$")
_OWN_PARTS = re.compile(r"(\.(weight|\w+_quantizer))?\.[^.]*$")


def require_plain_values(origin: str, dtypes: Mapping[str, torch.dtype]) -> None:
    """Refuse weights that are stored as integers or in 8 bits. They are quantised, and a cast does not decode them."""
    for key, dtype in dtypes.items():
        if dtype not in _PLAIN_FLOATS:
            raise InputError(
                f"{key} of {origin} is stored as {str(dtype).removeprefix('torch.')}, so the model is quantised, and "
                f"its weights mean nothing without their scales. {ONLY_SUPPORTED}"
            )


def require_no_lost_scales(origin: str, read: Iterable[str], unread: Iterable[str], *, whole: bool) -> None:
    """Refuse unread scales of weights that are read. `whole` means that the files lack none of the model's weights.

    Scales are then harmless in a module that is left out altogether, such as an image tower.
    """
    modules = {_OWN_PARTS.sub("", key) for key in read}
    scales = [key for key in unread if _DECODING.search(key.rpartition(".")[2]) and not _OF_ACTIVATIONS.search(key)]
    if lost := [key for key in scales if not whole or _OWN_PARTS.sub("", key) in modules]:
        raise InputError(
            f"{origin} is quantised: its weights would be used without {some(lost, 3)}, which nothing reads. "
            f"{ONLY_SUPPORTED}"
        )


def describe_unread(origin: str, read: Iterable[str], unread: Collection[str]) -> list[str]:
    """A line that lists the unread tensors, if there are any. A wholly unread module is named once."""
    used = {prefix for key in read for prefix in _prefixes(key)}
    names = (next((f"{prefix}.*" for prefix in _prefixes(key) if prefix not in used), key) for key in unread)
    count = "1 stored tensor" if len(unread) == 1 else f"{len(unread):,} stored tensors"
    return [f"The model does not read {count} of {origin}: {some(dict.fromkeys(names), 8)}"] if unread else []


def _prefixes(key: str) -> list[str]:
    return [key[:index] for index, letter in enumerate(key) if letter == "."]
