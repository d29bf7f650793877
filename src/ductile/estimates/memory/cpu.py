"""The memory of a CPU rank. Its heap keeps what it has once held, so its peak is the sum of the parts."""

from ductile.estimates.levels import Levels
from ductile.estimates.memory import parts
from ductile.estimates.memory.parts import MemoryUse
from ductile.estimates.rank import Rank

# The memory of Python with its libraries, and glibc's heap fragmentation, as measured by the benchmarks.
_PROCESS_BYTES, _HEAP_FACTOR = 360e6, 1.05


def memory_on_cpu(rank: Rank, levels: Levels, keeps: tuple[bool, bool]) -> MemoryUse:
    """`keeps` says whether the trained model and the frozen one keep their gathered weights."""
    saved = parts.saved_before_last(rank, levels) + parts.widest(rank)
    buffers, activations = _buffers(rank), parts.logits(rank) + saved + parts.lent(rank)
    state, kept = rank.pieces.held + rank.wide * rank.pieces.sums, _kept(rank) * keeps[0]
    if second := rank.second:
        # The frozen model's pass ends before the trained one's begins, so only the larger of the two counts.
        its_pass = _buffers(second) + parts.logits(second) + parts.widest(second) + parts.lent(rank)
        buffers = max(buffers, its_pass - activations)
        state, kept = state + second.pieces.held, kept + _kept(second) * keeps[1]
    buffers = max(buffers + kept, parts.totals(rank) + parts.muon(rank) - activations)
    process = _PROCESS_BYTES + (_HEAP_FACTOR - 1) * (state + buffers + activations)
    return MemoryUse(
        state + buffers + activations + process, state, buffers, activations, process, 0, parts.staging(rank)
    )


def _buffers(rank: Rank) -> float:
    """Weights take two buffers (as all-gathered, and reordered), and gradients three (computed, sent and received)."""
    if rank.grid.replica_ranks == 1:
        return _buffers_alone(rank)
    root, largest = rank.root.gathered, rank.largest.gathered
    return root.gathered + 3 * root.gradients + 2 * largest.gathered + 3 * largest.gradients + parts.borrowed(rank)


def _buffers_alone(rank: Rank) -> float:
    """A single rank sends nothing. It has the head's gradient once more, or twice if that is tied to the embedding."""
    head = rank.head.trained * parts.head_rows(rank) * rank.sizes.width * (1 + rank.head.tied)
    root, largest = rank.root, rank.largest
    return root.copied + root.local.gradients + head + largest.copied + largest.local.gradients + largest.sizes.decoded


def _kept(rank: Rank) -> float:
    return sum(unit.copied * unit.count for unit in rank.layers)
