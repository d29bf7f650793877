"""All-reducing floating sums that are in host memory."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ductile.parallel.offload.link import HostLink
from ductile.parallel.offload.streaming import Row, stream_rows
from ductile.parallel.replicas.stage import Stage
from ductile.state.progress import Schema, Share
from ductile.transport.group import Group


class StreamedStage(Stage):
    """Adds all ranks' flat sums in the order of a plain `Stage`, on the GPU, and writes the results to `totals`."""

    def __init__(self, group: Group, link: HostLink, totals: Mapping[str, Tensor]) -> None:
        super().__init__(group, [*totals], fp32=True)
        self._link, self._totals = link, totals

    def reduce(
        self, gradients: Mapping[str, Tensor], share: Share, schema: Schema
    ) -> tuple[dict[str, Tensor], int | float]:
        with self.group.together(repr(schema)) as vote:
            pass
        vote.agreed("the sums to add")
        rows = [(gradients[name], total) for name, total in self._totals.items()]
        stream_rows(self._link, rows, ["read", "write"], self._add_up)
        self._link.settle()
        return dict(self._totals), self.group.world

    def _add_up(self, indices: Sequence[int], rows: Sequence[Row]) -> None:
        summed = self.group.sum_in_order(torch.cat([sums for sums, _ in rows]))
        torch.split_with_sizes_copy(summed, [len(sums) for sums, _ in rows], out=[total for _, total in rows])
