"""The performance page and its plot, as a function of the stored results alone."""

import math
from importlib import import_module
from pathlib import Path
from typing import Any

from benchmarks import IN_BF16, MINUTES, compare, plot
from benchmarks.gpu import page as gpu_page
from benchmarks.markdown import blocks, count, pair, table
from benchmarks.results import Stored
from benchmarks.targets import LONG_GOAL, TARGETS, Target, Verdict, judge

# Other pages link to these, also before there is a result.
_HEADINGS = {
    "dense": "Dense",
    "fp32": "Dense in fp32",
    "muon": "Muon",
    "moe": "Mixture of experts",
    "lora": "LoRA",
    "startup": "Start-up",
    "checkpoint": "Checkpoints",
    "reshard": "Resharding",
    "data": "Preparing data",
    "mhc": "Hyper-connections",
    "plan": "`ductile plan`",
}


def render(stored: Stored, page: Path, on_gpus: gpu_page.Records | None = None) -> dict[Path, str]:
    """The text of each file. `on_gpus` has the stored results of `make gpu`."""
    verdicts = {t: judge(t, stored[t.benchmark]["result"]) if t.benchmark in stored else None for t in TARGETS}
    picture, gpus = page.with_suffix(".svg"), on_gpus or any(record["machine"]["gpus"] for record in stored.values())
    opening = blocks(
        "# Performance",
        f"""`make benchmarks` writes this page, and measures all of it but the [GPU benchmark](#gpus).
        **Nothing has been measured
        {"" if gpus else "on a GPU, or "}on more than one host.**""",
        "## Targets",
        """Each pair is Ductile's speed and its memory a rank, over those of the other side. A target is judged against
        the fastest peer at its fastest setting.""",
        _targets_table(verdicts),
        f"![Each side's share of the matrix-product limit]({picture.name})",
        f"""The long goal is {LONG_GOAL:.0%} of the limit. A ratio holds only for [the processor](#machine) that it
        was measured on. The dense target has been [missed on others](../README.md#speed), and is out of reach
        [in fp32](#dense-in-fp32).""",
    )
    parts = [opening, _method(stored), _machines(stored), *(_section(name, stored) for name in MINUTES)]
    parts.append(gpu_page.section(on_gpus or {}))
    return {page: "\n".join(parts), picture: plot.svg(verdicts)}


def faults_of(name: str, result: dict[str, Any]) -> list[str]:
    module = import_module(f"benchmarks.{name}")
    return module.faults(result) if hasattr(module, "faults") else []


def _targets_table(verdicts: dict[Target, Verdict | None]) -> str:
    rows = []
    for target, verdict in verdicts.items():
        aim = f"{target.speed:g}x" + ("" if target.memory is None else f", {target.memory:g}x")
        if verdict is None:
            rows.append([target.label, aim, "not measured", "", "", "", ""])
            continue
        fastest, default = verdict.fastest, verdict.default
        met = f"**no**: {', '.join(verdict.misses)}" if verdict.misses else "yes"
        sharded = "the same" if default == fastest else f"{pair(default)} ({default.other['name']})" if default else ""
        rows.append([target.label, aim, met, fastest.other["name"], pair(fastest), sharded, f"{verdict.share:.0%}"])
    head = "Work", "Target", "Met", "Fastest other side", "Against it", "Against the fully sharded default"
    return table([*head, "Share of the limit"], rows)


def _method(stored: Stored) -> str:
    jobs = [stored[target.benchmark] for target in TARGETS if target.benchmark in stored]
    ranks = " or ".join(sorted({count(job["result"]["work"]["ranks"], "rank") for job in jobs})) or "ranks"
    on_gpu = {bool(job["machine"]["gpus"]) for job in jobs} or {False}
    peaks = " or ".join("allocated GPU memory" if gpu else "resident size" for gpu in sorted(on_gpu))
    return blocks(
        "## Method",
        f"""Training jobs have {ranks} of one thread, microbatches of one row, and bf16 compute over fp32 masters.
        Ductile runs as `ductile train` with its default settings, `exact: true` among them. Speed is that of the
        fastest step after {count(compare.WARM_UP_STEPS, "warm-up step")}. The spread is how much longer the slowest
        took.
        Memory is the largest rank's peak {peaks}, loading included. Slow peers run fewer steps, and a ratio uses only
        the steps that both of its sides ran. Each table is one run. **On a shared host, a ratio can move by a quarter
        between runs.**""",
        """Peers are set up as their documentation advises. The fully sharded default gathers weights and reduces
        gradients for every microbatch, and is measured for one peer of each job. "Kept" is a peer set up for speed:
        weights stay gathered, and gradients are reduced once a step.""",
        """On a CPU, Ductile has kernels of its own, shared memory between its ranks, and a heap that keeps freed memory
        and uses huge pages. The peers have none of these, and what those gain would not carry over to a GPU."""
        if False in on_gpu
        else "",
        f"""**The same loss.** Every step trains on the same rows, so the loss of a side that did not train would not
        fall. At the last step that both ran, each side's loss must be within {compare.LOSS_TOLERANCE:.0%} of Ductile's,
        and its fall since the first step within {compare.FALL_TOLERANCE:.0%} of Ductile's fall. NF4 changes the model,
        so against a bf16 base the bounds are {compare.PACKED_LOSS_TOLERANCE:.0%} and
        {compare.PACKED_FALL_TOLERANCE:.0%}. A mixture's routing changes between steps only as its weights do.""",
        """**The limit** is the time of the job's necessary matrix products alone, in bf16, on the same devices with
        all ranks busy at once. Each shape is timed in the same run, as the fastest of three or more tries with
        torch's kernels and any of Ductile's own, and multiplied by how often the job needs it.
        It counts forward and backward of every projection, router and head,
        with projections of one input fused, and half of attention's square, for causality. Experts have the mean group
        size of a microbatch. LoRA has its adapters' products, and no weight gradients of the base. Muon has five plain
        iterations on each matrix, once, shared evenly by the ranks. A side's share is that time over its own.""",
        f"""`python -m benchmarks NAME ...` measures only those, and keeps the other results, which are in
        `benchmarks/results`. `--page` only rewrites the page. `--quick` tries tiny jobs, and writes to
        `runs/benchmarks`. A machine without bf16 leaves out {", ".join(f"`{name}`" for name in IN_BF16)}.
        With GPUs, training jobs use them, one a rank. Files go to the temporary folder, so `TMPDIR`
        chooses the disk.""",
    )


def _machines(stored: Stored) -> str:
    used: dict[str, list[str]] = {}
    for name in (name for name in MINUTES if name in stored):
        used.setdefault(_describe(stored[name]["machine"]), []).append(f"`{name}`")
    lines = (text if len(used) == 1 else f"For {', '.join(names)}: {text}" for text, names in used.items())
    minutes = sum(record["seconds"] for record in stored.values()) / 60
    return blocks("## Machine", *lines, f"The benchmarks took {count(math.ceil(minutes), 'minute')} in all.")


def _describe(machine: dict[str, Any]) -> str:
    host = f"{count(machine['cores'], 'core')} of {machine['cpu']}"
    if machine["gpus"]:
        devices = f"{count(machine['gpus'], 'GPU')} ({machine['processor']}) and {host}, with NCCL"
    else:
        devices = f"{host} ({machine['processor'].removeprefix('CPU ')}), with gloo"
    return ", ".join([devices, *map(" ".join, machine["versions"].items())]) + "."


def _section(name: str, stored: Stored) -> str:
    if name not in stored:
        return blocks(f"## {_HEADINGS.get(name, name.capitalize())}", f"Not measured: `python -m benchmarks {name}`.")
    result = stored[name]["result"]
    warnings = (blocks(f"**This is no fair comparison:** {fault}.") for fault in faults_of(name, result))
    return "\n".join([import_module(f"benchmarks.{name}").section(result).strip() + "\n", *warnings])
