"""Detecting a run whose steps have stopped updating its weights."""

from dataclasses import dataclass

from ductile.errors import DuctileError, NonFiniteError
from ductile.optim.schedule import SMALLEST_LOSS_SCALE

MOST_SKIPPED = 20


@dataclass(frozen=True)
class Stall:
    """A count of the consecutive steps that made no optimizer update."""

    steps: int = 0
    skipped: int = 0  # how many of them had a non-finite gradient; the others had no targets

    def after(self, *, skipped: bool) -> "Stall":
        return Stall(self.steps + 1, self.skipped + skipped)

    def raise_if_stuck(self, step: int, loss_scale: float | None) -> None:
        """Call it after a skipped step. `loss_scale` is that step's fp16 loss scale, or None in other precisions."""
        if loss_scale is None and self.skipped >= MOST_SKIPPED:
            raise NonFiniteError(
                f"step {step}: the last {self.skipped} gradients were not finite, so the run no longer learns. "
                "Check the model's weights, the data's weights and optimizer.lr"
            )
        if loss_scale is not None and loss_scale <= SMALLEST_LOSS_SCALE:
            raise NonFiniteError(
                f"step {step}: fp16 overflows even at the smallest loss scale, {loss_scale:.2g}, so the run cannot "
                "learn. Use precision bf16 or fp32"
            )

    def nothing_learned(self) -> DuctileError:
        """Return the error for a run that reached its last step without any update."""
        if not self.skipped:
            return DuctileError(f"no step has updated the model: the rows of all {self.steps} had no targets")
        return NonFiniteError(
            f"no step has updated the model: {self.skipped} of the {self.steps} gradients were not finite. "
            "Check the model's weights and the data's, and use precision bf16 or fp32"
        )
