"""Saving and loading SmolLM2-135M with its AdamW state, beside PyTorch's distributed checkpoint (DCP)."""

import tempfile
from typing import Any

from benchmarks.common import Work, most_ranks, on_ranks
from benchmarks.markdown import blocks, count, digits, table, yes
from benchmarks.models import shrunk

OURS, DEFAULT = "Ductile", "DCP, by default"
_MEASURES = {  # each with its label, and the most that ours may take of DCP's time
    "stall": ("stall of a background save", 0.5),
    "save": ("durable save", 1.0),
    "load": ("load on another rank count", 1.0),
}


def measure(quick: bool = False) -> dict[str, Any]:
    saving = most_ranks(2)
    loading = 3 if most_ranks(3) == 3 else 1
    with tempfile.TemporaryDirectory() as folder:
        job = {"folder": folder, "model": (shrunk(Work(folder), "llama") if quick else Work(folder)).model}
        saved = on_ranks("benchmarks.checkpoint_ranks", saving, job | {"task": "save"})
        loaded = on_ranks("benchmarks.checkpoint_ranks", loading, job | {"task": "load"})
    return saved | loaded | {"saving_ranks": saving, "loading_ranks": loading}


def faults(result: dict[str, Any]) -> list[str]:
    sums = result["saved_sums"], result["loaded_sums"]
    return [f"{side} did not load what it saved" for side in sums[0] if sums[0][side] != sums[1][side]]


def section(result: dict[str, Any]) -> str:
    targets, settings = [], []
    for key, (label, most) in _MEASURES.items():
        best = {side: min(seconds) for side, seconds in result[key].items()}
        ours = best.pop(OURS)
        for side in dict.fromkeys([*(best.keys() & {DEFAULT}), min(best, key=best.__getitem__)]):
            ratio = ours / best[side]
            targets.append(
                [label, digits(ours), side, digits(best[side]), f"{ratio:.2f}", f"{most:g}", yes(ratio <= most)]
            )
        settings += [[label, side, ", ".join(map(digits, seconds))] for side, seconds in result[key].items()]
    return blocks(
        "## Checkpoints",
        f"""`python -m benchmarks checkpoint`: SmolLM2-135M with its AdamW state, {result["bytes"] / 1e9:.2f} GB, saved
        on {count(result["saving_ranks"], "rank")} and loaded on {result["loading_ranks"]}. Both sides sync their files,
        and load with none of them in the page cache. Only Ductile writes and checks checksums, and looks for
        infinities. Each figure is the slowest rank's time in the best try, beside DCP's fastest setting, and for the
        stall also its default.""",
        table(["Measure", "Ductile, s", "Peer", "Peer, s", "Ratio", "Target, at most", "Met"], targets),
        """The sides run in the same processes. DCP is given a state dict that was built beforehand. A side's
        first stall also allocates its buffers. Once a side keeps them, its stall is mostly one copy of the state.""",
        table(["Measure", "Side", "Each try, in seconds"], settings),
    )
