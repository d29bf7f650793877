"""The memory of a GPU rank. Its peak is that of the fullest moment of a step, at which some parts are absent."""

from collections.abc import Iterator
from dataclasses import dataclass

from ductile.estimates.levels import Levels
from ductile.estimates.memory import parts
from ductile.estimates.memory.parts import Memory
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


def memory_on_gpu(rank: Rank, levels: Levels, keeps: tuple[bool, bool]) -> Memory:
    """`keeps` says whether the trained model and the frozen one keep their gathered weights."""
    first = _Weights(rank, levels.offload, keeps[0])
    second = _Weights(rank.second, levels.offload, keeps[1]) if rank.second else None
    held = first.on_gpu + (second.on_gpu if second else 0)
    offloaded = first.on_host + (second.on_host if second else 0)
    offloaded += (rank.depth - 1) * rank.residual * (levels.recompute == "offload")
    sums, staging = rank.wide * rank.pieces.sums, parts.staging(rank)
    if levels.offload != "none":  # A background save writes offloaded weights and optimizer state from where they are.
        offloaded, sums, staging = offloaded + sums + parts.totals(rank), 0, parts.staging(rank, lent=first.on_host)

    moments = [*_moments(first, second, levels)]
    peak = held + max(moment.sums + moment.buffers + moment.activations for moment in moments)
    buffers, activations = (max(vars(moment)[part] for moment in moments) for part in ("buffers", "activations"))
    return Memory(peak, held + sums, buffers, activations, 0, offloaded, staging)


def _moments(weights: _Weights, second: _Weights | None, levels: Levels) -> Iterator[_Moment]:
    """The moments at which a GPU may be fullest. A window's sums are allocated during its first backward pass."""
    rank, offloaded = weights.rank, levels.offload != "none"
    root, layer, head, first_round = rank.root, rank.largest, rank.head, rank.rounds == 1
    sums = 0 if offloaded else rank.wide * rank.pieces.sums
    root_sums, layer_sums = (rank.wide * unit.pieces.sums for unit in (root, layer))
    early, late = sums * (not first_round), sums - root_sums * (first_round and not offloaded)
    standing, lent = second.kept if second else 0, parts.lent(rank)
    both = standing + weights.running(root, layer)

    # A round starts with a frozen model's pass, and with the root's weights.
    leaving = root_sums * (offloaded and not first_round)
    if second:
        frozen, idle = second.rank, weights.kept * (not first_round) + leaving
        yield _Moment(early, idle + second.running(frozen.root) + second.arriving(frozen.root, running=True), 0)
        running = second.running(frozen.root, frozen.largest) + second.arriving(frozen.largest)
        yield _Moment(early, idle + running, max(parts.widest(frozen) / 2, parts.logits(frozen)) + lent)
    yield _Moment(early, standing + weights.running(root) + weights.arriving(root, first=True, running=True), lent)

    # The last layer's forward, and the loss. With several chunks of logits, the head's gradient is summed in fp32.
    waiting, widest = parts.saved_before_last(rank, levels), parts.widest(rank)
    yield _Moment(early, both + weights.arriving(layer, first=True), waiting + widest * (not levels.recompute) + lent)
    gradient = head.trained * parts.head_rows(rank) * rank.sizes.width
    summing = gradient * (4 / rank.sizes.itemsize) * (parts.chunk(rank) < rank.tokens)
    hidden = parts.kept_by_last(rank, levels) + 4 * rank.tokens * rank.sizes.width
    prefetch = 0 if weights.keep else weights.arriving(layer)
    in_backward = rank.sizes.recipe.objective.name == "dpo"  # which computes the logits again there
    yield _Moment(
        early, both + gradient + summing + prefetch * in_backward, waiting + hidden + parts.logits(rank) + lent
    )

    # The backward passes of the last layer and of the first: at their widest, and as their gradients are sent.
    dense, experts = _exchange(rank, layer.dense.gradients), _exchange(rank, layer.experts.gradients)
    held = both + gradient + prefetch + layer.sizes.decoded + parts.borrowed(rank)
    held += UNITS_ON_GPU * layer_sums * offloaded
    routing = layer.rows * (1 + 2 * layer.load * bool(layer.shares))
    for present, saved in ((early, waiting), (late, 0.0)):
        computing = dense + layer.experts.trained + layer.dense.trained / 3
        yield _Moment(present, held + computing, saved + widest + max(layer.gradients, routing) + lent)
        yield _Moment(present, held + layer.experts.trained + experts, saved + widest + lent)
        yield _Moment(present, held + prefetch + layer.dense.trained + dense, saved + rank.residual)

    # The root's gradients are computed, sent, and added to the sums. A tied table has two.
    computed, exchange = root.dense.trained, _exchange(rank, root.dense.gradients)
    yield _Moment(late, standing + weights.running(root) + computed + gradient * head.tied + dense, rank.residual)
    held = standing + weights.kept + (root_sums + layer_sums) * offloaded
    yield _Moment(late, held + computed + exchange * (rank.grid.replica_ranks > 1), 0)
    yield _Moment(sums, held + exchange, 0)
    yield _Moment(sums, standing + parts.muon(rank) + (_streaming(rank) if offloaded else parts.totals(rank)), 0)


def _exchange(rank: Rank, gradients: float) -> float:
    """The buffers of a gradient exchange that is under way. A single rank holds on to the gradients themselves."""
    size = rank.grid.replica_ranks
    return gradients * (1 if size == 1 else 2 if rank.sizes.recipe.exact else 1 + 1 / size)


def _streaming(rank: Rank) -> float:
    """The batches of offloaded state that an update has on the GPU. An element has four values in fp32."""
    elements = GPU_EXCHANGE_ELEMENTS if rank.pieces.muon else BATCH_ELEMENTS
    return min(BATCHES_ON_GPU * elements * 16, rank.pieces.held + rank.pieces.sums)
