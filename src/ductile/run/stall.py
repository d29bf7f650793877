"""Noticing a run whose steps no longer update its weights."""

from dataclasses import dataclass

from ductile.errors import DuctileError, NonFiniteError
from ductile.optim.schedule import SMALLEST_LOSS_SCALE

MOST_SKIPPED = 20


@dataclass(frozen=True)
class Stall:
    """The steps since the last update."""

    steps: int = 0
    skipped: int = 0  # those whose gradient was not finite. The others had no targets

    def after(self, *, skipped: bool) -> "Stall":
        return Stall(self.steps + 1, self.skipped + skipped)

    def require_hope(self, step: int, loss_scale: float | None) -> None:
        """After a skipped step. `loss_scale` is the one that it had, in fp16."""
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
        """For a run that has come to its end."""
        if not self.skipped:
            return DuctileError(f"no step has updated the model: the rows of all {self.steps} had no targets")
        return NonFiniteError(
            f"no step has updated the model: {self.skipped} of the {self.steps} gradients were not finite. "
            "Check the model's weights and the data's, and use precision bf16 or fp32"
        )
