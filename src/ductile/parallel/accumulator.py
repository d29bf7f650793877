"""Adding one round's gradients to a window's sums."""

import functools
from collections.abc import Callable, Collection, Sequence

from torch import Tensor

from ductile.parallel.buckets.bucket import Bucket
from ductile.transport.group import Pending


class Accumulator:
    def __init__(self, sum_of: Callable[[Bucket], Tensor], active: Collection[int], exact: bool) -> None:
        self.sum_of = sum_of
        self.active = active  # the ranks of this replica that have a microbatch
        self.reached: set[str] = set()  # the parameters that this rank's microbatch gave a gradient
        self._exact = exact
        self._exchanges: list[tuple[Bucket, Pending]] = []

    def exchange(self, bucket: Bucket, gradients: Sequence[Tensor | None]) -> None:
        """Collective in the bucket's group, which is the replica."""
        self._exchanges.append((bucket, bucket.start_exchange(gradients, self._exact)))

    def finish(self) -> None:
        """Wait for the exchanges that were started, and add their results."""
        for bucket, pending in self._exchanges:
            active = [rank in self.active for rank in range(bucket.group.world)]
            bucket.add(functools.partial(self.sum_of, bucket), pending.wait(), active, self._exact)
        self._exchanges.clear()
