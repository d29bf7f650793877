"""The mean loss over the evaluation rows, each once on any layout."""

from collections.abc import Callable

import torch

from ductile.data.order import Microbatch, collate
from ductile.data.rows import Rows
from ductile.parallel.model import ShardedModel
from ductile.state.window_record import Totals
from ductile.training.watchdog import Guard


@torch.no_grad()
def evaluate(
    model: ShardedModel,
    loss_of: Callable[[Microbatch], torch.Tensor],
    data: Rows,
    micro_rows: int,
    must_stop: Callable[[], bool],
    guard: Guard,
) -> Totals | None:
    """Collective, as `must_stop` is. None if that cut it short."""
    rows, group, grid = data.rows, model.group, model.grid
    loss = weight = 0.0
    model.module.eval()
    try:
        for first in range(0, len(rows), micro_rows * grid.data_ranks):
            if must_stop():
                return None
            with guard.timing():
                start = first + group.rank // grid.tensor * micro_rows
                if mine := rows[start : start + micro_rows]:
                    batch = collate(mine)
                    result = [loss_of(batch).item(), batch.weight]
                else:
                    model.idle()
                    result = None
            # Keeps the bits: in the rows' order.
            for one_loss, one_weight in filter(None, group.gather(result)[:: grid.tensor]):
                loss, weight = loss + one_loss, weight + one_weight
    finally:
        model.module.train()
    return Totals(weight=weight, loss=loss)
