"""Gradient accumulation: a window's running sums, and the exchanges that feed them in one round."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ductile.internals import zero_all
from ductile.kernels.state import IntegerSums, add_in_order, divide
from ductile.layout.overlap import Strided
from ductile.parallel.buckets.bucket import Bucket
from ductile.parallel.buckets.owner_bucket import OwnerBucket
from ductile.parallel.buckets.transports import Addend
from ductile.parallel.offload.gradients import HostGradients, edit_in_place
from ductile.parallel.offload.sums import HostSums
from ductile.parallel.replicas.reducer import Replicas
from ductile.state.fixed_point import FixedPoint
from ductile.transport.group import Group, Pending


class Sums:
    """This rank's pieces of the gradient sums, in fp32 or fp64. `FixedSums` keeps them as integers instead.

    Each bucket has one flat tensor of sums, laid out like its pieces and allocated at its first use. Buckets only
    describe what is to be added. The experts' fused kernels are the exception: they add to what `borrow` returns.
    With offload, `HostSums` holds the flat tensors, and each is on the GPU only from `_flat` until `_store`.
    """

    def __init__(self, buckets: Sequence[Bucket], names: Sequence[str], group: Group, dtype: torch.dtype) -> None:
        """`names` are the trainable parameters, in the model's order. `dtype` is that of the finished gradients."""
        self._buckets, self.names, self._group, self.dtype = buckets, names, group, dtype
        self._link = next((bucket.link for bucket in buckets), None)
        lengths = {bucket: len(bucket.flat) for bucket in buckets if bucket.trainable}
        self._host = HostSums(self._link, lengths, self._stored_dtype) if self._link else None
        self._owned = [bucket for bucket in lengths if isinstance(bucket, OwnerBucket)]
        self.clear()

    @property
    def _stored_dtype(self) -> torch.dtype:
        return self.dtype

    def clear(self) -> None:
        """Start again from zero. Tensors that `pieces` or `read_out` returned keep their values."""
        self._flats: dict[Bucket, Tensor] = {}
        if self._host:
            self._host.clear()
        self.present: set[str] = set()
        """The parameters that have had a gradient on any rank."""

    def open(self, scale: float, first_weight: float, expected_weight: float) -> None:
        """Called before the first addition of a window."""

    def mark_present(self, names: Iterable[str]) -> None:
        """Collective, until every gradient is present. A gradient that any rank has had is present on all ranks."""
        if absent := [name for name in self.names if name not in self.present]:
            reached = set(names)
            flags = torch.tensor([name in reached for name in absent], dtype=torch.uint8, device="cpu")
            found = self._group.all_reduce(flags, dist.ReduceOp.MAX).tolist()
            self.present.update(name for name, flag in zip(absent, found, strict=True) if flag)

    def end_round(self) -> None:
        """Collective. Called after the last addition of a round."""

    def fixed_point(self) -> FixedPoint | None:
        """What gives `pieces` their meaning, if they are integers. On a GPU that takes a host sync."""
        return None

    def expect(self, bucket: Bucket) -> None:
        """Called a unit before the bucket is added to."""
        if self._host:
            self._host.prefetch(bucket)

    def expect_experts(self, below: int) -> None:
        """`expect` the experts that backward will borrow next, which are those of the last layer below this one."""
        if self._host:
            layers = {bucket: bucket.placements[0].layer or 0 for bucket in self._owned}
            last = max((layer for layer in layers.values() if layer < below), default=None)
            for bucket in (bucket for bucket, layer in layers.items() if layer == last):
                self.expect(bucket)

    def add(self, bucket: Bucket, addends: Sequence[Addend]) -> None:
        """Add the result of a gradient exchange. Strided regions may overlap, and are added in order; others not."""
        if addends:
            self._add(bucket, self._flat(bucket), addends)
            self._store(bucket)
        elif self._host:
            self._host.drop(bucket)

    def _add(self, bucket: Bucket, flat: Tensor, addends: Sequence[Addend]) -> None:
        contiguous = []
        for region, gradients in addends:
            if isinstance(region, Strided):
                for gradient in gradients:
                    region.of(flat).add_(gradient)
            else:
                contiguous.append((flat if region is None else flat[region], gradients))
        if contiguous:
            add_in_order(contiguous)

    def add_pieces(self, gradients: Mapping[str, Tensor]) -> None:
        """Add flat pieces, without padding, to the sums of parameters that are present."""
        for bucket in self._buckets:
            if names := [placement.name for placement in bucket.placements if placement.name in gradients]:
                pieces = bucket.pieces(self._flat(bucket))
                for name in names:
                    gradient = gradients[name].to(self._group.device)
                    self._target(name, pieces[name][: len(gradient)]).add_(gradient)
                self._store(bucket)

    def borrow(self, bucket: OwnerBucket) -> list[Tensor | IntegerSums]:
        """Collective. The sums of the experts that this rank runs, for kernels to add to. Then call `give_back`."""
        stacks = bucket.fetch_stacks(self._flat(bucket))
        return [self._target(placement.name, stack) for placement, stack in zip(bucket.placements, stacks, strict=True)]

    def give_back(self, bucket: OwnerBucket, stacks: Sequence[Tensor | IntegerSums]) -> None:
        """Collective. Store the sums that `borrow` returned."""
        bucket.store_stacks(self._flat(bucket), [s if isinstance(s, Tensor) else s.integers for s in stacks])
        self._store(bucket)
        self.expect_experts(below=bucket.placements[0].layer or 0)

    def pieces(self) -> dict[str, Tensor]:
        """The live sums of the parameters that are present, as records and checkpoints store them."""
        if self._link:
            self._link.settle()
        return self._by_name(self._present_flats())

    def load(self, saved: Mapping[str, Tensor], fixed: FixedPoint | None) -> None:
        """Replace the sums with a copy of saved `pieces`, given without padding."""
        self.clear()
        self.present = set(saved)
        for name, piece in self.pieces().items():
            piece[: len(saved[name])].copy_(saved[name])

    @staticmethod
    def fold(total: Tensor, other: Tensor) -> None:
        """Add one replica's saved sums to another's, in place, for a change of the replica count."""
        total.add_(other)

    def read_out(
        self, replicas: Replicas | None, scale: float, weight: float, addends: int
    ) -> tuple[Mapping[str, Tensor], tuple[str, ...]]:
        """The sums as floating gradients, and the names of those that were too small to be summed well.

        With replicas this is collective, and adds up the sums of all replicas. No sum has more than `addends` terms.
        """
        flats = self._present_flats()
        if replicas and flats and self._host:
            totals = {bucket: self._host.unused(bucket) for bucket in flats}
            replicas.reduce_into([*totals.values()], [*flats.values()])
            flats = totals
        elif replicas and flats:
            reduced = replicas.reduce(pieces := self._by_name(flats))
            return {name: reduced[name] for name in pieces}, ()
        return self._finished(flats), ()

    def normalise(self, gradients: Mapping[str, Tensor], scale: float, weight: float) -> None:
        """Divide what `read_out` returned by the loss scale and the weight, in place. A weight of 0 gives zeros."""
        edit_in_place(gradients, lambda _, parts: self._divide(parts, scale, weight))

    def _divide(self, gradients: Sequence[Tensor], scale: float, weight: float) -> None:
        limits = torch.finfo(self.dtype)
        if limits.tiny <= scale * weight <= limits.max:
            divide(gradients, scale * weight)
        elif weight:
            for gradient in gradients:
                gradient.copy_(gradient.double() / scale / weight)
        elif gradients:
            zero_all([*gradients])

    def _present_flats(self) -> dict[Bucket, Tensor]:
        """The sums where they live. If that is host memory, they may still be on their way."""
        present = (bucket for bucket in self._buckets if any(p.name in self.present for p in bucket.placements))
        return {bucket: self._host.on_host(bucket) if self._host else self._flat(bucket) for bucket in present}

    def _finished(self, flats: Mapping[Bucket, Tensor]) -> Mapping[str, Tensor]:
        return HostGradients(self._link, self._by_name(flats)) if self._link else self._by_name(flats)

    def _by_name(self, flats: Mapping[Bucket, Tensor]) -> dict[str, Tensor]:
        pieces = {name: piece for bucket, flat in flats.items() for name, piece in bucket.pieces(flat).items()}
        return {name: pieces[name] for name in self.names if name in self.present}

    def _flat(self, bucket: Bucket) -> Tensor:
        if self._host:
            return self._host.on_gpu(bucket)
        if bucket not in self._flats:
            self._flats[bucket] = self._zeros(bucket)
        return self._flats[bucket]

    def _store(self, bucket: Bucket) -> None:
        if self._host:
            self._host.store(bucket)

    def _target(self, name: str, values: Tensor) -> Tensor | IntegerSums:
        """What to add a parameter's gradients to, given its sums."""
        return values

    def _zeros(self, bucket: Bucket) -> Tensor:
        return torch.zeros_like(bucket.flat, dtype=self.dtype)


class Accumulator:
    """Runs the gradient exchanges of one round, and adds their results to the sums."""

    def __init__(self, sums: Sums, active: Collection[int]) -> None:
        self.sums = sums
        self.active = active  # the ranks of this replica that have a microbatch
        self.reached: set[str] = set()  # the parameters to which this rank's microbatch gave a gradient
        self._exchanges: list[tuple[Bucket, Pending]] = []

    def exchange(self, bucket: Bucket, gradients: Sequence[Tensor | None]) -> None:
        """Collective in the bucket's group, which is the replica. Start the exchange of the bucket's gradients."""
        self._exchanges.append((bucket, bucket.start_exchange(gradients)))
        self.sums.expect(bucket)

    def finish(self) -> None:
        """Wait for the exchanges that were started, and add their results."""
        for bucket, pending in self._exchanges:
            active = [rank in self.active for rank in range(bucket.group.world)]
            self.sums.add(bucket, bucket.addends(pending.wait(), active))
        self._exchanges.clear()
