"""The memory of a GPU rank. Its peak is that of the fullest moment of a step, at which some parts are absent."""

from collections.abc import Iterator
from dataclasses import dataclass

from ductile.estimates.levels import Levels
from ductile.estimates.memory import parts
from ductile.estimates.memory.parts import MemoryUse
from ductile.estimates.rank import Rank, RankUnit
from ductile.optim.muon_plan import GPU_EXCHANGE_ELEMENTS
from ductile.parallel.offload.streaming import BATCH_ELEMENTS, BATCHES_ON_GPU
from ductile.parallel.offload.sums import UNITS_ON_GPU
from ductile.state.levels import Offload


@dataclass(frozen=True)
class _Moment:
    """What a GPU holds at one point of a step, besides the weights and the optimizer's state that stay on it."""

    sums: float
    buffers: float
    activations: float


@dataclass(frozen=True)
class _Weights:
    """Where one model's weights are."""

    rank: Rank
    offload: Offload
    keep: bool

    @property
    def on_gpu(self) -> float:
        """Its pieces and the optimizer's state, or what offloading leaves of them."""
        pieces = self.rank.pieces
        return {"none": pieces.held, "optimizer": pieces.gathered, "all": 0}[self.offload]

    @property
    def on_host(self) -> float:
        """With the rounded copy of the masters, if that is not on the GPU either."""
        pieces = self.rank.pieces
        rounded = pieces.trained * self._has_masters * (self.offload != "none")
        return pieces.held + rounded - self.on_gpu

    @property
    def kept(self) -> float:
        return sum(self._gathered(unit) * unit.count for unit in self.rank.units) if self.keep else 0

    def running(self, *units: RankUnit) -> float:
        """The gathered weights while these units run."""
        return self.kept or sum(map(self._gathered, units))

    def arriving(self, unit: RankUnit, *, first: bool = False, running: bool = False) -> float:
        """The buffers of a unit that is being prefetched. Masters are uploaded the `first` time in a window.

        If the unit is counted as `running` too, the weights that the rank holds whole arrive in place.
        """
        if self.offload == "none":  # The rank's own pieces are cast for sending.
            return unit.remote.gathered + unit.remote.trained * self._has_masters / self.rank.grid.replica_ranks
        masters = unit.pieces.sums * self._has_masters * first
        fetched = unit.pieces.gathered - unit.local.gathered * running
        return unit.remote.gathered + masters + fetched * (self.offload == "all")

    def _gathered(self, unit: RankUnit) -> float:
        """Weights that a rank holds whole are copied only to be cast or uploaded."""
        local = {"none": unit.local.trained, "optimizer": 0, "all": unit.local.gathered}[self.offload]
        return unit.remote.gathered + local

    @property
    def _has_masters(self) -> bool:
        return self.rank.sizes.recipe.optimizer.masters and self.rank.sizes.itemsize < 4


def memory_on_gpu(rank: Rank, levels: Levels, keeps: tuple[bool, bool]) -> MemoryUse:
    """`keeps` says whether the trained model and the frozen one keep their gathered weights."""
    first = _Weights(rank, levels.offload, keeps[0])
    second = _Weights(rank.second, levels.offload, keeps[1]) if rank.second else None
    held = first.on_gpu + (second.on_gpu if second else 0)
    offloaded = first.on_host + (second.on_host if second else 0)
    offloaded += (rank.depth - 1) * rank.residual * (levels.recompute == "offload")
    sums, staging = rank.wide * rank.pieces.sums, parts.staging(rank)
    if levels.offload != "none":  # A background save writes offloaded weights and optimizer state from where they are.
        offloaded, sums, staging = offloaded + sums + parts.totals(rank), 0, parts.staging(rank, lent=first.on_host)

    moments = _Step(first, second, levels).moments()
    peak = held + max(moment.sums + moment.buffers + moment.activations for moment in moments)
    buffers, activations = (max(vars(moment)[part] for moment in moments) for part in ("buffers", "activations"))
    return MemoryUse(peak, held + sums, buffers, activations, 0, offloaded, staging)


class _Step:
    """The moments of a step at which a GPU may be fullest."""

    def __init__(self, weights: _Weights, second: _Weights | None, levels: Levels) -> None:
        self._weights, self._second, self._levels = weights, second, levels
        self._rank = rank = weights.rank
        self._root, self._layer, self._offloaded = rank.root, rank.largest, levels.offload != "none"
        # A window's sums are allocated during its first backward pass, and the root's come last.
        self._sums = 0 if self._offloaded else rank.wide * rank.pieces.sums
        self._early_sums = self._sums * (rank.rounds > 1)
        self._late_sums = max(self._early_sums, self._sums - rank.wide * rank.root.pieces.sums)
        self._standing = second.kept if second else 0
        self._running = self._standing + weights.running(rank.root, rank.largest)
        self._prefetch = 0 if weights.keep else weights.arriving(rank.largest)
        self._head_gradient = rank.head.trained * parts.head_rows(rank) * rank.sizes.width
        self._waiting, self._lent = parts.saved_before_last(rank, levels), parts.lent(rank)

    def moments(self) -> list[_Moment]:
        return [*self._frozen_pass(), *self._forward(), *self._backward(), *self._root_gradients(), self._update()]

    def _frozen_pass(self) -> Iterator[_Moment]:
        """As its root's weights arrive, and as it runs. The trained model still has what the last round left."""
        if second := self._second:
            rank, root, layer = second.rank, second.rank.root, second.rank.largest
            left = (self._weights.kept + self._visiting_sums(self._root)) * (rank.rounds > 1)
            yield _Moment(self._early_sums, left + second.running(root) + second.arriving(root, running=True), 0)
            activations = max(parts.widest(rank) / 2, parts.logits(rank)) + self._lent
            yield _Moment(self._early_sums, left + second.running(root, layer) + second.arriving(layer), activations)

    def _forward(self) -> Iterator[_Moment]:
        """As the root's weights arrive, as the last layer's do, and in the loss."""
        rank, weights, sums = self._rank, self._weights, self._early_sums
        arriving = weights.arriving(self._root, first=True, running=True)
        yield _Moment(sums, self._standing + weights.running(self._root) + arriving, self._lent)
        saved = self._waiting + parts.kept_by_last(rank, self._levels) + self._lent
        yield _Moment(sums, self._running + weights.arriving(self._layer, first=True), saved)
        # With several chunks of logits, the head's gradient is summed in fp32. DPO computes it in backward.
        gradient = self._head_gradient * (1 + 4 / rank.sizes.itemsize * (parts.chunk(rank) < rank.tokens))
        prefetch = self._prefetch * (rank.sizes.recipe.objective.name == "dpo")
        hidden = 4 * rank.tokens * rank.sizes.width  # before and after the last norm, at the targets, and the gradient
        yield _Moment(sums, self._running + gradient + prefetch, saved + hidden + parts.logits(rank))

    def _backward(self) -> Iterator[_Moment]:
        """The last layer and the first: at its widest, as its experts' gradients are sent, and as its others are."""
        rank, layer = self._rank, self._layer
        dense, experts = _exchange(rank, layer.dense.gradients), _exchange(rank, layer.experts.gradients)
        held = self._running + self._head_gradient + self._prefetch + layer.sizes.decoded + parts.borrowed(rank)
        held += UNITS_ON_GPU * self._visiting_sums(layer)
        gradients = max(layer.gradients, layer.rows * (1 + 2 * layer.load * bool(layer.shares)))
        for sums, waiting in ((self._early_sums, self._waiting), (self._late_sums, 0.0)):
            saved, computed = waiting + parts.widest(rank) + self._lent, layer.experts.trained + layer.dense.trained / 3
            yield _Moment(sums, held + dense + computed, saved + gradients)
            yield _Moment(sums, held + layer.experts.trained + experts, saved)
            yield _Moment(sums, held + self._prefetch + layer.dense.trained + dense, waiting + rank.residual)

    def _root_gradients(self) -> Iterator[_Moment]:
        """As they are computed, sent, and added to the sums. A tied table has two."""
        rank, root, weights = self._rank, self._root, self._weights
        computed = root.dense.trained + self._head_gradient * rank.head.tied
        in_flight, exchange = _exchange(rank, self._layer.dense.gradients), _exchange(rank, root.dense.gradients)
        yield _Moment(self._late_sums, self._standing + weights.running(root) + computed + in_flight, rank.residual)
        held = self._standing + weights.kept + self._visiting_sums(root) + self._visiting_sums(self._layer)
        yield _Moment(self._late_sums, held + root.dense.trained + exchange * (rank.grid.replica_ranks > 1), 0)
        yield _Moment(self._sums, held + exchange, 0)

    def _update(self) -> _Moment:
        buffers = _streaming(self._rank) if self._offloaded else parts.totals(self._rank)
        return _Moment(self._sums, self._standing + parts.muon(self._rank) + buffers, 0)

    def _visiting_sums(self, unit: RankUnit) -> float:
        """A unit's offloaded sums, while they are on the GPU to be added to."""
        return self._rank.wide * unit.pieces.sums * self._offloaded


def _exchange(rank: Rank, gradients: float) -> float:
    """The buffers of a gradient exchange that is under way. A single rank holds on to the gradients themselves."""
    size = rank.grid.replica_ranks
    return gradients * (1 if size == 1 else 2 if rank.sizes.recipe.exact else 1 + 1 / size)


def _streaming(rank: Rank) -> float:
    """The batches of offloaded state that an update has on the GPU. An element has four values in fp32."""
    elements = GPU_EXCHANGE_ELEMENTS if rank.pieces.muon else BATCH_ELEMENTS
    return min(BATCHES_ON_GPU * elements * 16, rank.pieces.held + rank.pieces.sums)
