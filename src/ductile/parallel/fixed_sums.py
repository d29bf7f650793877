"""A window's sums as 64-bit integers, whose totals depend on neither the order nor the grouping of the additions."""

import bisect
import logging
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from ductile.errors import GridError, some
from ductile.kernels.state import IntegerSums, add_rounded
from ductile.layout.chunks import chunks
from ductile.layout.overlap import Strided
from ductile.parallel.buckets.bucket import Bucket
from ductile.parallel.buckets.transports import Addend
from ductile.parallel.offload.streaming import Row, stream_rows
from ductile.parallel.replicas.integers import floats_in
from ductile.parallel.replicas.reducer import Replicas
from ductile.parallel.sums import Sums
from ductile.state.fixed_point import FixedPoint, Forecast
from ductile.transport.device import download, upload
from ductile.transport.group import Group


class FixedSums(Sums):
    """Each addend is rounded onto the window's grid. `state/fixed_point.py` chooses the grid, and judges the fit."""

    def __init__(self, buckets: Sequence[Bucket], names: Sequence[str], group: Group) -> None:
        self._places = {name: index for index, name in enumerate(names)}
        self._grid = FixedPoint()  # without its peaks, which stay on the device
        self._reported: set[str] = set()
        self._memory: dict[Bucket, tuple[Tensor, weakref.ref[object]]] = {}
        super().__init__(buckets, names, group, torch.float32)

    @property
    def _stored_dtype(self) -> torch.dtype:
        return torch.int64

    @property
    def forecast(self) -> Forecast:
        return self._grid.forecast

    @forecast.setter
    def forecast(self, forecast: Forecast) -> None:
        self._grid = FixedPoint(forecast)

    def clear(self) -> None:
        super().clear()
        self._grid = FixedPoint(self.forecast)
        self._peaks = torch.zeros(len(self.names) or 1, dtype=torch.int32, device=self._group.device)

    def open(self, scale: float, first_weight: float, expected_weight: float) -> None:
        self._grid = FixedPoint.opened(self.forecast, scale, first_weight, expected_weight)

    def _add(self, bucket: Bucket, flat: Tensor, addends: Sequence[Addend]) -> None:
        if isinstance(addends[0].region, Strided):
            addends = [Addend(None, _as_rows(bucket, addends))]
        additions, starts = [], [columns.start for columns in bucket.columns]
        for region, gradients in addends:
            if isinstance(region, slice):
                name = bucket.placements[bisect.bisect_right(starts, region.start) - 1].name
                additions.append((self._target(name, flat[region]), gradients))
                continue
            for placement, columns in zip(bucket.placements, bucket.columns, strict=True):
                parts = gradients[:, columns] if isinstance(gradients, Tensor) else [g[columns] for g in gradients]
                additions.append((self._target(placement.name, flat[columns]), parts))
        if additions:
            add_rounded(additions)

    def end_round(self) -> None:
        self._group.all_reduce(self._peaks, dist.ReduceOp.MAX)  # Magnitudes sort like their bit patterns.

    def forget_peaks(self) -> None:
        """Waive the verdict, for sums whose values will not be used."""
        self._peaks.zero_()

    def fixed_point(self) -> FixedPoint:
        peaks = download(self._peaks).view(torch.float32).tolist() if self.present else []
        return replace(self._grid, peaks={n: peaks[index] for n, index in self._places.items() if n in self.present})

    def load(self, saved: Mapping[str, Tensor], fixed: FixedPoint | None) -> None:
        assert fixed
        super().load(saved, fixed)
        self._grid = replace(fixed, peaks={})
        peaks = [fixed.peaks.get(name, 0.0) if name in saved else 0.0 for name in self.names] or [0.0]
        self._peaks = upload(
            torch.tensor(peaks, dtype=torch.float32, device="cpu").view(torch.int32), self._group.device
        )

    def read_out(
        self, replicas: Replicas | None, scale: float, weight: float, addends: int
    ) -> tuple[Mapping[str, Tensor], tuple[str, ...]]:
        """The gradients take the place of the integers, in the same memory."""
        fixed = self.fixed_point()
        forecast, misfit = fixed.review(scale, weight, addends)
        if misfit:
            self.forecast = forecast
            largest = max(fixed.peaks, key=fixed.peaks.__getitem__)
            raise GridError(
                f"the gradients were too {misfit} for the grid of the fixed sums: the largest is "
                f"{fixed.peaks[largest]:.3g}, in {largest}, and the grid was 2^{fixed.exponent}. The window has been "
                "emptied and its grid changed, so run its microbatches again"
            )
        flats, unit = self._present_flats(), 2.0**fixed.exponent
        if replicas and flats:
            replicas.reduce_in_place([*flats.values()], unit)
        else:
            rows = [(flat, floats_in(flat)) for flat in flats.values()]
            stream_rows(self._link, rows, ["read", "write"], lambda _, parts: _to_floats(parts, unit))
        gradients = self._finished({bucket: floats_in(flat) for bucket, flat in flats.items()})
        for name in fixed.lost(addends):  # Only a window with an infinity or a NaN still has any.
            gradients[name].fill_(torch.nan)
        self.forecast = forecast
        self._report(too_small := fixed.too_small(), fixed.exponent)
        return gradients, too_small

    def _zeros(self, bucket: Bucket) -> Tensor:
        """On a CPU, the last window's memory is used again, once no tensor refers to it.

        If it were freed, small allocations would break it up, and the heap would grow by much of it at every step.
        """
        if not bucket.flat.is_cpu:
            return torch.zeros_like(bucket.flat, dtype=torch.int64)
        memory, user = self._memory.get(bucket, (None, lambda: None))
        if memory is None or user() is not None:
            memory = torch.empty_like(bucket.flat, dtype=torch.int64)
        array = memory.zero_().numpy()  # It lives as long as any view of the tensor that is made from it.
        self._memory[bucket] = memory, weakref.ref(array)
        return torch.from_numpy(array)

    def _target(self, name: str, values: Tensor) -> IntegerSums:
        return IntegerSums(values, 2.0**-self._grid.exponent, self._peaks, self._places[name])

    def _report(self, too_small: Sequence[str], exponent: int) -> None:
        new = [name for name in too_small if name not in self._reported]
        self._reported.update(new)
        if new and self._group.rank == 0:
            logging.getLogger("ductile").warning(
                "The gradient of %s is so small that the fixed sums' grid, 2^%d, rounds most of it away. "
                "If so small a gradient matters, use float sums.",
                some(new, 3),
                exponent,
            )


def _to_floats(rows: Sequence[Row], unit: float) -> None:
    for row in rows:
        for integers, floats in chunks(*row):
            torch.mul(integers.float(), unit, out=floats)


def _as_rows(bucket: Bucket, addends: Sequence[Addend]) -> Tensor:
    """Copy strided addends into rows that are laid out like the sums, which one kernel launch can then add."""
    counts = Counter(region for region, gradients in addends for _ in gradients)
    rows = addends[0].gradients[0].new_zeros(max(counts.values()), len(bucket.flat))
    for region, gradients in addends:
        assert isinstance(region, Strided)
        for gradient in gradients:
            counts[region] -= 1
            region.of(rows[counts[region]]).copy_(gradient)
    return rows
