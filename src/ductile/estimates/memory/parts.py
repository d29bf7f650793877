"""The parts of a rank's memory that are alike on every device, in bytes."""

from dataclasses import dataclass

from ductile.estimates.levels import Levels
from ductile.estimates.rank import Rank
from ductile.nn.loss import chunk_rows
from ductile.optim.muon_plan import EXCHANGE_ELEMENTS, GPU_EXCHANGE_ELEMENTS


@dataclass(frozen=True)
class MemoryUse:
    """The parts of the peak are each given at their largest."""

    peak: float
    state: float
    buffers: float
    activations: float
    process: float
    offloaded: float  # the state and the activations that are in host memory in place of a GPU's
    staging: float  # the copy in host memory that a background save writes from


def widest(rank: Rank) -> float:
    """The most activations that one layer saves."""
    return max(unit.saved for unit in rank.units)


def saved_before_last(rank: Rank, levels: Levels) -> float:
    """The activations that the other layers keep on the device while the last one runs."""
    if not levels.recompute:
        return sum(unit.saved * unit.count for unit in rank.layers) - widest(rank)
    inputs = min(2, rank.depth) if levels.recompute == "offload" and not rank.sizes.on_cpu else rank.depth
    selected = sum(unit.selected * unit.count for unit in rank.layers) - rank.largest.selected
    return max(inputs - 1, 0) * rank.residual + selected * (levels.recompute == "selective")


def kept_by_last(rank: Rank, levels: Levels) -> float:
    """What the last layer keeps until its backward."""
    if not levels.recompute:
        return widest(rank)
    return rank.residual + rank.largest.selected * (levels.recompute == "selective")


def head_rows(rank: Rank) -> float:
    return rank.head.outputs / (rank.grid.tensor if rank.head.sliced else 1)


def chunk(rank: Rank) -> int:
    """How many tokens' logits are computed at once."""
    return min(chunk_rows(rank.tokens, rank.sizes.hidden, rank.sizes.device), rank.tokens)


def logits(rank: Rank) -> float:
    return chunk(rank) * head_rows(rank) * rank.sizes.itemsize


def lent(rank: Rank) -> float:
    """What a teacher's pass leaves for the loss: a copy of its head, its hidden states and a chunk of its logits."""
    if not rank.second or rank.sizes.recipe.objective.name != "distill":
        return 0
    return (head_rows(rank.second) + rank.tokens) * rank.second.sizes.width + logits(rank)


def borrowed(rank: Rank) -> float:
    """The sums of the experts that a rank runs, if it stores only parts of them, and their buffers."""
    cut = [(unit.sizes.experts.sums, unit.shares) for unit in rank.layers if unit.shares and unit.shares.fetched]
    return rank.wide * max((sums * (part.run + part.fetched + part.lent) for sums, part in cut), default=0)


def totals(rank: Rank) -> float:
    """The replicas' all-reduced sums. Fixed sums are reduced in place."""
    return rank.pieces.sums if rank.grid.replicas > 1 and rank.wide == 1 else 0


def muon(rank: Rank) -> float:
    """The matrices that Muon's update has in flight."""
    elements = EXCHANGE_ELEMENTS if rank.sizes.on_cpu else GPU_EXCHANGE_ELEMENTS
    return 3 * min(2 * elements, rank.pieces.muon)


def staging(rank: Rank, lent: float = 0) -> float:
    """The copy for a background save, of all but the `lent` bytes. One inside a window also has the sums."""
    pieces, background = rank.pieces, rank.sizes.recipe.checkpoint.background
    return background * (max(pieces.saved - lent, 0) + rank.wide * pieces.sums * (rank.rounds > 1))
