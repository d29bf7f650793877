"""What a model's `quantization_config` says about how its weights are stored."""

import fnmatch
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ductile.nn.quant.scaled import Element

ONLY_SUPPORTED = (
    "Ductile reads FP8, MXFP4, compressed-tensors' INT4, bitsandbytes' NF4 and AWQ's 4-bit GEMM layout: "
    "use such a model, or the floating-point original"
)

WHOLE = 0  # as a side of a block, it stands for that side of the matrix
MX_BLOCK = (1, 32)
_PER_TENSOR, _PER_ROW, _USUAL_BLOCK = (WHOLE, WHOLE), (1, WHOLE), (128, 128)
_EXPERTS = r".*\.experts\..*"


@dataclass(frozen=True)
class Encoding:
    """One way in which a model's matrices may be stored."""

    element: Element
    block: tuple[int, int]
    zeros: bool = False
    targets: tuple[str, ...] = (".*",)  # regular expressions for the modules that should be stored so

    def block_of(self, rows: int, columns: int) -> tuple[int, int]:
        """The block for a matrix of this size, which it never exceeds."""
        return min(self.block[0] or rows, rows), min(self.block[1] or columns, columns)


@dataclass(frozen=True)
class Scheme:
    """Loading takes from the files which matrices are quantised. Only estimates use the targets and `ignored`."""

    method: str | None  # None for a floating-point model
    encodings: tuple[Encoding, ...] = ()  # the first whose target matches is the likeliest
    ignored: tuple[str, ...] = ()  # regular expressions for the modules that should be in floating point
    kv_cache: bool = False  # whether the files hold scales for a quantised cache of keys and values
    awq_group: Any = None
    unsupported: str | None = None  # the name of the format, if Ductile cannot decode it

    @property
    def needs_lora(self) -> bool:
        """Whether the weights always stay quantised. Other formats are decoded for full training."""
        return self.method in ("awq", "bitsandbytes")


class _Unsupported(Exception):
    """Its message is the name of the format."""


def scheme_of(settings: Mapping[str, Any]) -> Scheme:
    """The scheme of any `quantization_config`. One that is unknown or malformed is `unsupported`, and no error."""
    if not settings:
        return Scheme(None)
    implied = "bitsandbytes" if "load_in_4bit" in settings else "modelopt" if "quant_algo" in settings else None
    method = str(settings.get("quant_method") or implied or "an unnamed format")
    try:
        if method not in _ENCODINGS:
            raise _Unsupported(method)
        lists = (settings.get(key) for key in ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"))
        return Scheme(
            method,
            tuple(_ENCODINGS[method](settings)),
            tuple(_pattern(name) for names in lists for name in names or ()),
            bool(settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo")),
            settings.get("group_size", settings.get("q_group_size", 128)),
        )
    except _Unsupported as name:
        return Scheme(method, unsupported=str(name))
    except (AttributeError, KeyError, TypeError, re.error) as error:
        return Scheme(method, unsupported=f"{method} with malformed settings ({type(error).__name__}: {error})")


def _pattern(name: str) -> str:
    """A module's name in a config is a regular expression after "re:", and otherwise a part of a name or a glob."""
    if name.startswith("re:"):
        return re.compile(name.removeprefix("re:")).pattern
    if name == "Linear":
        return ".*"
    return "|".join(fnmatch.translate(glob) for glob in (name, f"{name}.*", f"*.{name}", f"*.{name}.*"))


def _block(sides: Any, method: str) -> tuple[int, int]:
    match sides:
        case [int(rows), int(columns)] if min(rows, columns) > 0:
            return rows, columns
    raise _Unsupported(f"{method} with blocks of {sides}")


def _bitsandbytes(settings: Mapping[str, Any]) -> Iterator[Encoding]:
    kind = settings.get("bnb_4bit_quant_type", "fp4") if settings.get("load_in_4bit") else "int8"
    if kind != "nf4":
        raise _Unsupported(f"bitsandbytes' {kind}")
    return iter(())


def _awq(settings: Mapping[str, Any]) -> Iterator[Encoding]:
    layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
    bits = settings.get("bits", settings.get("w_bit", 4))
    if settings.get("backend") == "llm-awq" or not settings.get("zero_point", True):
        raise _Unsupported("AWQ " + ("for llm-awq" if settings.get("zero_point", True) else "without zero points"))
    if (bits, layout) != (4, "gemm"):
        raise _Unsupported(f"{bits}-bit AWQ in the {layout} layout")
    return iter(())


def _fp8(settings: Mapping[str, Any]) -> Iterator[Encoding]:
    """Without `weight_block_size`, transformers means blocks of 128 and vLLM a scale a tensor. The files tell which."""
    yield Encoding("e2m1", MX_BLOCK, targets=(_EXPERTS,) if settings.get("expert_dtype") == "fp4" else ())
    sides = settings.get("weight_block_size", _USUAL_BLOCK)
    if sides is not None:
        yield Encoding("e4m3", _block(sides, "fp8"))
    if not settings.get("weight_block_size") or settings.get("modules_to_convert"):  # which lists embeddings
        yield Encoding("e4m3", _PER_TENSOR)


def _mxfp8(settings: Mapping[str, Any]) -> Iterator[Encoding]:
    yield Encoding("e4m3", _block(settings.get("weight_block_size") or MX_BLOCK, "mxfp8"))


def _mxfp4(settings: Mapping[str, Any]) -> Iterator[Encoding]:
    yield Encoding("e2m1", MX_BLOCK, targets=(_EXPERTS,))


def _modelopt(settings: Mapping[str, Any]) -> Iterator[Encoding]:
    match settings.get("quant_algo"):
        case "FP8":
            yield Encoding("e4m3", _PER_TENSOR)
        case "FP8_PER_CHANNEL_PER_TOKEN":
            yield Encoding("e4m3", _PER_ROW)
        case "FP8_PB_WO":
            yield Encoding("e4m3", _block([settings.get("group_size") or _USUAL_BLOCK[0]] * 2, "ModelOpt's FP8"))
        case "MXFP8":
            yield Encoding("e4m3", MX_BLOCK)
        case algorithm if algorithm is not None:
            raise _Unsupported(f"ModelOpt's {algorithm}")


def _compressed_tensors(settings: Mapping[str, Any]) -> Iterator[Encoding]:
    if settings.get("transform_config"):
        raise _Unsupported("compressed-tensors with a transform_config")
    if (sparse := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _Unsupported(f"compressed-tensors' {sparse}")
    groups = [group for group in (settings.get("config_groups") or {}).values() if group["weights"]]
    for group in sorted(groups, key=lambda group: "Linear" in group["targets"]):  # A name wins over a class.
        weights, layout = group["weights"], group.get("format") or settings.get("format")
        kind = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
        name = f"compressed-tensors' {kind} in the {layout} format"
        if (element := _COMPRESSED.get((kind, layout))) is None:
            raise _Unsupported(name)
        size, zeros = weights.get("group_size"), not weights.get("symmetric", True)
        strategy = weights.get("strategy") or ("tensor" if size is None else "channel" if size == -1 else "group")
        if zeros and (element != "int4" or strategy not in ("channel", "group")):
            raise _Unsupported(f"{name}, with a zero point for each {strategy}")
        if strategy in ("group", "block"):
            block = _block([1, size] if strategy == "group" else weights["block_structure"], name)
        elif strategy in ("tensor", "channel"):
            block = _PER_TENSOR if strategy == "tensor" else _PER_ROW
        else:
            raise _Unsupported(f"{name}, with the strategy {strategy}")
        yield Encoding(element, block, zeros, tuple(map(_pattern, group["targets"])))


_COMPRESSED: dict[tuple[str, Any], Element] = {
    ("int4", "pack-quantized"): "int4",
    ("float8", "float-quantized"): "e4m3",
    ("float8", "naive-quantized"): "e4m3",
    ("float4", "mxfp4-pack-quantized"): "e2m1",
}
_ENCODINGS = {
    "awq": _awq,
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
    "mxfp8": _mxfp8,
}
