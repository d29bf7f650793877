"""The time of a step, from assumed rates. It is good for ranking layouts, and is not a prediction."""

from dataclasses import dataclass

from ductile.estimates.levels import Levels
from ductile.estimates.rank import Rank
from ductile.estimates.traffic import Links, Traffic

_SELECTIVE_SHARE = 0.1  # of a forward pass: what is neither a matmul nor attention
_LEAST_EXPOSED = 0.1  # of the time of traffic that overlaps compute, which it also slows


@dataclass(frozen=True)
class Rates:
    """What one rank achieves in a second: FLOPs, and the bytes that reach it in each way."""

    flops: float
    within_hosts: float
    between_hosts: float
    copies: float

    @staticmethod
    def assumed(on_cpu: bool) -> "Rates":
        """A GPU's are round figures for an H100 with NVLink, 200 Gb/s of network and PCIe."""
        return Rates(0.1e12, 5e9, 1e9, 5e9) if on_cpu else Rates(400e12, 200e9, 25e9, 25e9)

    def seconds(self, links: Links) -> list[float]:
        return [size / vars(self)[name] for name, size in vars(links).items()]


def step_seconds(rank: Rank, levels: Levels, traffic: Traffic, rates: Rates) -> float:
    """Every round takes the time of a full one, since its idle ranks wait for the others."""
    sizes = rank.sizes
    documents = [sizes.length] * sizes.sequences
    forward = sizes.cost.forward_only().of_documents(documents)
    again = _SELECTIVE_SHARE if levels.recompute == "selective" else bool(levels.recompute)
    flops = sizes.cost.of_documents(documents) + (again + sizes.base_pass) * forward
    flops += sizes.second.cost.of_documents(documents) if sizes.second else 0
    compute = rank.rounds * flops / rank.grid.microbatch_ranks / rates.flops
    overlapped = rates.seconds(traffic.overlapped)
    return max(compute, *overlapped) + _LEAST_EXPOSED * sum(overlapped) + sum(rates.seconds(traffic.blocking))
