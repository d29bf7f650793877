"""Print the counts, with the most frequent launches and the places of the syncs. The last line is JSON."""

import argparse
import json

from tests.gpu import simulated

simulated.install()  # before transformers imports Triton

from ductile.launch.worker import quieten_libraries  # noqa: E402
from tests.gpu.launches import ours, peer  # noqa: E402
from tests.gpu.launches.jobs import RANKS, TOKENS, llama, moe_layer  # noqa: E402


def show(title, counts):
    def listed(counter, most=None):
        return ", ".join(f"{name} x{times}" for name, times in counter.most_common(most) if times) or "none"

    print(f"\n{title}: {counts.launches:,} launches, {counts.syncs} syncs")
    print(f"  torch:       {listed(counts.operators, 14)}")
    print(f"  Triton:      {listed(counts.kernels)}")
    print(f"  syncs:       {listed(counts.sync_sites)}")
    print(f"  collectives: {listed(counts.collectives)}", flush=True)
    return counts


def beside(theirs, *mine):
    """The worst of several layouts."""
    return {
        "launches": max(counts.launches for counts in mine),
        "syncs": max(counts.syncs for counts in mine),
        "peer_launches": theirs.launches,
        "peer_syncs": theirs.syncs,
    }


def count_dense(variants):
    mine, theirs = ours.measure(llama()), peer.measure(llama())
    show("Llama of 16 layers, a microbatch", mine.microbatch)
    for setting in ("data.pack=true", "keep_gathered=false", "recompute=true", "sums=fixed") if variants else ():
        show(f"The same with {setting}", ours.measure(llama(), setting).microbatch)
    return {
        "dense": beside(show("The same with FSDP2", theirs.microbatch), mine.microbatch),
        "step": beside(show("Its optimizer step with FSDP2", theirs.step), show("With Ductile", mine.step)),
    }


def count_moe(variants):
    def layer(degree, experts=128):
        counts = moe_layer(ours.measure, f"layout.expert={degree}", experts=experts)
        return show(f"One Qwen3-MoE layer of {experts} experts, at expert degree {degree}", counts)

    mine = layer(1), layer(RANKS)
    for degree, experts in ((2, 128), (1, 16), (RANKS, 16)) if variants else ():
        layer(degree, experts)
    return {"moe_layer": beside(show("One such layer of 128 experts with FSDP2", moe_layer(peer.measure)), *mine)}


def main():
    parts = {"dense": count_dense, "moe": count_moe}
    parser = argparse.ArgumentParser("python -m tests.gpu.launches", description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, help="count only this")
    parser.add_argument("--short", action="store_true", help="count only what the last line holds")
    asked = parser.parse_args()
    quieten_libraries()
    print(f"Rank 0 of {RANKS} on a simulated GPU, with rows of {TOKENS} tokens. Collectives do not count as launches.")
    result = {}
    for name in [asked.part] if asked.part else parts:
        result |= parts[name](variants=not asked.short)
    print(f"\n{json.dumps(result)}")


if __name__ == "__main__":
    main()
