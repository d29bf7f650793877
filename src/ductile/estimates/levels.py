"""The settings that trade time for memory within one layout."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

from ductile.recipe.keys import Recipe
from ductile.state.levels import Offload, Recompute

_RECOMPUTE: tuple[Recompute, ...] = get_args(Recompute)
_OFFLOAD: tuple[Offload, ...] = get_args(Offload)


@dataclass(frozen=True)
class Levels:
    recompute: Recompute
    offload: Offload

    @staticmethod
    def of(settled: Recipe) -> "Levels":
        assert settled.recompute != "auto" and settled.offload != "auto", "the recipe has not been prepared"
        return Levels(settled.recompute, settled.offload)

    def __str__(self) -> str:
        """As overrides on the command line."""
        return f"recompute={str(self.recompute).lower()} offload={self.offload}"

    def is_leaner_in_any(self, other: "Levels") -> bool:
        return any(mine > theirs for mine, theirs in zip(self._places, other._places, strict=True))

    @property
    def _places(self) -> tuple[int, int]:
        return _RECOMPUTE.index(self.recompute), _OFFLOAD.index(self.offload)


def all_levels(on_cpu: bool) -> list[Levels]:
    """The levels that differ on such a device, from the fullest to the leanest. A CPU has only one kind of memory."""
    return [*_pairs(_RECOMPUTE[:-1], _OFFLOAD[:1])] if on_cpu else [*_pairs(_RECOMPUTE, _OFFLOAD)]


def allowed_levels(recipe: Recipe, on_cpu: bool) -> list[Levels]:
    """`all_levels`, with what the recipe has set in place of `auto`."""
    return list(
        dict.fromkeys(
            Levels(
                levels.recompute if recipe.recompute == "auto" else recipe.recompute,
                levels.offload if recipe.offload == "auto" else recipe.offload,
            )
            for levels in all_levels(on_cpu)
        )
    )


def _pairs(recomputes: tuple[Recompute, ...], offloads: tuple[Offload, ...]) -> Iterator[Levels]:
    return (Levels(recompute, offload) for offload in offloads for recompute in recomputes)
