"""The trials of attention. They use a model's own head widths, so that they compile the kernels that it will run."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ductile.kernels.attention import Band, Options, attention, cudnn_attention, flash_attention_3
from ductile.kernels.gpu.flash import libraries
from ductile.kernels.trials.trial import (
    Trial,
    random_tensors,
    require_close,
    require_like_plain,
    require_same_bits,
    with_gradients,
)


@dataclass(frozen=True)
class Heads:
    """What an attention kernel is specialised on. The head count is left out, as tensor parallelism changes it."""

    group: int  # query heads per key head
    width: int
    value_width: int
    capped: bool
    sinks: bool

    @classmethod
    def of(cls, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, options: Options) -> "Heads":
        group = query.shape[1] // key.shape[1]
        return cls(group, query.shape[3], value.shape[3], bool(options.softcap), sinks is not None)

    def shapes(self, rows: int, length: int, key_heads: int = 1) -> list[tuple[int, ...]]:
        """The shapes of the queries, keys and values as the projections produce them, and of any sinks."""
        heads = key_heads * self.group
        parts = (heads, self.width), (key_heads, self.width), (key_heads, self.value_width)
        return [*((rows, length, *part) for part in parts), *[(heads,)] * self.sinks]

    def options(self, exact: bool) -> Options:
        return Options(self.width**-0.5, 2.0 if self.capped else None, exact=exact)  # a cap that changes the result


def trials(heads: Heads, device: torch.device, dtype: torch.dtype, exact: bool) -> list[Trial]:
    """A trial for each attention kernel that is installed and supports such heads."""
    empty = [torch.empty(shape, dtype=dtype, device=device) for shape in heads.shapes(1, libraries.CUDNN_LENGTHS, 2)]
    arguments = *_heads_first(*empty), heads.options(exact)
    found = [Trial(attention.name, _triton, (heads, dtype))] if max(heads.width, heads.value_width) <= 256 else []
    if libraries.has_flash_attention_3(device) and libraries.flash_attention_3_takes(*arguments):
        found.append(Trial(flash_attention_3.name, _flash_attention_3, (heads, dtype, exact)))
    if libraries.cudnn_takes(*arguments):
        found.append(Trial(cudnn_attention.name, _cudnn, (heads, dtype)))
    return found


def _triton(device: torch.device, heads: Heads, dtype: torch.dtype) -> None:
    # The first document has more unmasked blocks than the loop has pipeline stages. Tiles are smaller in fp32.
    length, options = 403 if dtype.itemsize == 2 else 99, heads.options(exact=True)
    kernel, inputs = attention.on(device.type), random_tensors(device, dtype, *heads.shapes(1, length))
    band = _band(device, 1, length, [length - 11, length - 10], window=length - 14)
    plain = _bound(band, options, attention.plain)
    # In fp32, torch may have been told to use TF32, whose rounding would be taken for a fault of the kernel.
    reference = plain if dtype.itemsize == 2 else lambda *tensors: plain(*(tensor.double() for tensor in tensors))
    require_like_plain(_bound(band, options, kernel), reference, inputs)

    inputs = random_tensors(device, dtype, *heads.shapes(2, 21))
    last_row = [tensor[1:].clone() for tensor in inputs[:3]] + inputs[3:]
    together = with_gradients(_bound(_band(device, 2, 21, [8]), options, kernel), inputs)
    alone = with_gradients(_bound(_band(device, 1, 21, [8]), options, kernel), last_row)
    require_same_bits([tensor[1:] for tensor in together[:4]], alone[:4], "depends on the other rows")


def _flash_attention_3(device: torch.device, heads: Heads, dtype: torch.dtype, exact: bool) -> None:
    """Many key blocks add to each query's gradient here, so a nondeterministic build fails under `exact`."""
    length, options = 1100, heads.options(exact)
    kernel, inputs = flash_attention_3.on(device.type), random_tensors(device, dtype, *heads.shapes(2, length, 2))
    for starts in ([], [5, 6, 900]):
        for window in (None, 700):
            band = _band(device, 2, length, starts, window)
            forms = _bound(band, options, kernel), _bound(band, options, attention.plain)
            (require_like_plain if exact else _require_near_plain)(*forms, inputs)


def _cudnn(device: torch.device, heads: Heads, dtype: torch.dtype) -> None:
    length, options = libraries.CUDNN_LENGTHS, heads.options(exact=False)
    band, inputs = _band(device, 2, length, []), random_tensors(device, dtype, *heads.shapes(2, length, 2))
    kernel = _bound(band, options, cudnn_attention.on(device.type))
    _require_near_plain(kernel, _bound(band, options, attention.plain), inputs)


def _require_near_plain(kernel: Any, plain: Any, inputs: list[Tensor]) -> None:
    require_close(with_gradients(kernel, inputs), with_gradients(plain, [t.float() for t in inputs]), inputs[0].dtype)


def _band(device: torch.device, rows: int, length: int, starts: list[int], window: int | None = None) -> Band:
    marks = torch.zeros(rows, length, dtype=torch.bool, device="cpu")
    marks[:, starts] = True
    return Band.of(rows, length, device, starts=marks, window=window)


def _bound(band: Band, options: Options, form: Any) -> Any:
    return lambda *inputs: form(*_heads_first(*inputs), band, options)


def _heads_first(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    return query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), sinks
