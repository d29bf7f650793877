"""Running out of memory: what happened, and which of the recipe's keys can still help."""

import re
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self, get_args

import torch

from ductile.estimates.levels import Levels
from ductile.parallel.replicas.reduction import ReductionFailure
from ductile.recipe.keys import Recipe
from ductile.recipe.ownership import grid_of
from ductile.state.levels import Offload, Recompute
from ductile.transport.allocation import Memory, exhausted_memory, memory_named_in

LOADING, MICROBATCH, EVALUATION = "while loading the model", "in a microbatch", "in an evaluation"
# What a rank was doing, by the outermost of these modules in its traceback.
_ACTIVITIES = {
    "ductile.training.rounds": MICROBATCH,
    "ductile.training.steps": "in the optimizer step",
    "ductile.training.evaluation": EVALUATION,
    "ductile.training.saving": "while saving",
}


@dataclass(frozen=True)
class MemorySettings:
    """The settled values of what decides a rank's use of memory."""

    recompute: Recompute
    offload: Offload
    automatic: tuple[str, ...]  # which of those two keys the recipe leaves to `auto`
    on_gpu: bool
    ranks: int
    shard_ranks: int
    replicas: int
    micro_rows: int
    keep_gathered: bool
    prefetch: bool
    background_saves: bool
    loaded: bool = False  # the weights and any checkpoint have been read

    @classmethod
    def of(cls, asked: Recipe, settled: Recipe, ranks: int, device: torch.device) -> Self:
        grid = grid_of(settled.layout, ranks)
        return cls(
            *levels_of(settled),
            tuple(key for key in ("recompute", "offload") if getattr(asked, key) == "auto"),
            device.type != "cpu",
            ranks,
            grid.shard_ranks,
            grid.replicas,
            settled.batch.micro_rows,
            settled.keep_gathered is True,
            settled.prefetch,
            settled.checkpoint.background,
        )

    def describe(self, levels: tuple[Recompute, Offload] | None = None) -> str:
        """Name the job's levels, or others, as a recipe does. A CPU offloads nothing."""
        recompute, offload = levels or (self.recompute, self.offload)
        return f"recompute: {str(recompute).lower()}" + (f" and offload: {offload}" if self.on_gpu else "")


def levels_of(settled: Recipe) -> tuple[Recompute, Offload]:
    levels = Levels.of(settled)
    return levels.recompute, levels.offload


@dataclass(frozen=True)
class Shortage:
    """A rank has run out of memory."""

    rank: int | None  # None if it is not known which
    memory: Memory
    settings: MemorySettings | None  # None until the job has been prepared
    during: str | None = None
    sizes: str | None = None  # what the allocator said
    killed: bool = False  # by the kernel's OOM killer, which another process may have provoked

    @classmethod
    def behind(cls, error: Exception, rank: int, settings: MemorySettings | None) -> Self | None:
        """The shortage that caused an error, if one did."""
        shared = isinstance(error, ReductionFailure)  # All ranks raise it, with the text of one's error.
        if not (memory := memory_named_in(str(error)) if shared else exhausted_memory(error)):
            return None
        modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__))
        during = next((_ACTIVITIES[name] for name in modules if name in _ACTIVITIES), None)
        loading = settings is not None and not settings.loaded
        return cls(None if shared else rank, memory, settings, LOADING if loading else during, _sizes_in(str(error)))

    def what_happened(self) -> str:
        who = "a rank" if self.rank is None else f"rank {self.rank}"
        killed = "was killed by the kernel when its host ran out of memory"
        words = [who, killed if self.killed else f"ran out of {self.memory} memory", self.during, self.sizes]
        return " ".join(filter(None, words)) + (f", with {self.settings.describe()}" if self.settings else "")

    def message(self) -> str:
        """What happened, and what would help."""
        if self.settings is None:
            return f"{self.what_happened()}, before it had read the model. Check what else uses that memory"
        exact, others = self._for_a_gpus_host() if self._starves_a_gpus_host() else self._for_a_rank()
        also = f". Otherwise {_either(others)}" if others else ""
        return f"{self.what_happened()}. To need less and keep the bits, {_either(exact)}{also}"

    def leaner_levels(self) -> dict[str, Sequence[object]]:
        """The values of `recompute` and `offload` that would need less of this memory, by key."""
        if (now := self.settings) is None or self._starves_a_gpus_host():
            return {}
        recompute = [level for level in _after(now.recompute, Recompute) if now.on_gpu or level != "offload"]
        levels = {
            "recompute": recompute if self._holds_activations() else [],
            "offload": _after(now.offload, Offload) if now.on_gpu else [],
        }
        return {key: values for key, values in levels.items() if values}

    def too_large(self) -> tuple[tuple[Recompute, Offload], ...]:
        """The levels that this rules out. Where no activations were held, no level of recompute would have helped."""
        assert self.settings
        leaner = [] if self._holds_activations() else _after(self.settings.recompute, Recompute)
        return tuple((level, self.settings.offload) for level in (self.settings.recompute, *leaner))

    def _starves_a_gpus_host(self) -> bool:
        """Then the leaner levels are the wrong way, since they move more to the host."""
        return self.memory == "host" and self.settings is not None and self.settings.on_gpu

    def _holds_activations(self) -> bool:
        """A CPU rank's heap keeps the pages of its activations between microbatches too."""
        assert self.settings
        return self.during in (None, MICROBATCH) or (not self.settings.on_gpu and self.during != LOADING)

    def _for_a_rank(self) -> tuple[list[str], list[str]]:
        """The remedies that keep the bits, and the others."""
        now, active = self.settings, self.during != LOADING
        assert now
        rows = active and (self._holds_activations() or self.during == EVALUATION)
        exact = {
            **{f"set {key} to {_either(values)}": True for key, values in self.leaner_levels().items()},
            "set keep_gathered to false": active and now.keep_gathered,
            "set prefetch to false": rows and now.prefetch and now.ranks > 1,
            "set checkpoint.background to false": active and now.background_saves and not now.on_gpu,
            "run fewer ranks on each host": rows and now.ranks > 1 and not now.on_gpu,
            "use more GPUs" if now.on_gpu else "use more hosts": True,
        }
        others = {
            "lower batch.micro_rows": rows and now.micro_rows > 1,
            "lower data.max_length": rows,
            "raise layout.context": rows and now.shard_ranks > 1,
            "lower layout.replicas": now.replicas > 1,
        }
        return _chosen(exact), _chosen(others)

    def _for_a_gpus_host(self) -> tuple[list[str], list[str]]:
        now = self.settings
        assert now
        levels = get_args(Offload)
        exact = {
            f"set offload to {_either(levels[: levels.index(now.offload)])}": now.offload != "none",
            "set recompute to true": now.recompute == "offload" and now.loaded,
            "set checkpoint.background to false": now.background_saves and now.loaded,
            "use more hosts": True,
        }
        return _chosen(exact), _chosen({"lower layout.replicas": now.replicas > 1})


def _after(level: object, levels: object) -> list[Any]:
    ordered = get_args(levels)
    return [*ordered[ordered.index(level) + 1 :]]


def _chosen(remedies: dict[str, bool]) -> list[str]:
    return [remedy for remedy, helps in remedies.items() if helps]


def _either(choices: Sequence[object]) -> str:
    """Join choices with "or". Those that have an "or" of their own are set apart by semicolons."""
    words = [choice if isinstance(choice, str) else str(choice).lower() for choice in choices]
    if any(" or " in word for word in words):
        return "; or ".join(words)
    return " or ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def _sizes_in(message: str) -> str | None:
    """The figures in the message of torch's CUDA or CPU allocator."""
    asked, free = (
        re.search(text, message) for text in (r"ried to allocate ([\d.]+ \w+)", r"which ([\d.]+ \w+) is free")
    )
    return asked and f"(it asked for {asked[1]}{f', and {free[1]} was free' if free else ''})"
