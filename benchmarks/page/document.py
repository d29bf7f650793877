"""The performance page and its plot, as a function of the stored results alone."""

import math
from pathlib import Path
from typing import Any

from benchmarks.harness import compare
from benchmarks.harness.case import Case, Result
from benchmarks.harness.results import Stored
from benchmarks.page import gpu, plot
from benchmarks.page.markdown import blocks, count, pair, table
from benchmarks.page.tables import label_of


def render(cases: dict[str, Case], stored: Stored, page: Path, on_gpus: gpu.Records | None = None) -> dict[Path, str]:
    """Return the text of the page and of its plot, by path. `on_gpus` has the stored results of `make gpu`."""
    results = {name: record["result"] for name, record in stored.items()}
    training = {name: case for name, case in cases.items() if case.summary}
    picture, gpus = page.with_suffix(".svg"), on_gpus or any(record["machine"]["gpus"] for record in stored.values())
    head = "Work", "Fastest peer", "Speed, memory against it", "Against the fully sharded default"
    opening = blocks(
        "# Performance",
        f"""`make benchmarks` writes this page, and measures all of it but the [GPU benchmark](#gpus).
        **Nothing has been measured {"" if gpus else "on a GPU, or "}on more than one host.**""",
        "## Summary",
        """Each pair is Ductile's speed and its peak memory per rank, divided by those of a peer: another library that
        does the same work. A ratio holds only for [the processor](#machine) that it was measured on. The
        [profile](#profile) shows where Ductile's time goes.""",
        table(head, (_summary_row(case, results.get(name)) for name, case in training.items())),
        f"![The share of the matmul limit that Ductile and the fastest peer reach]({picture.name})",
    )
    method = _method([stored[name] for name in training if name in stored], cases)
    sections = (_section(name, case, results.get(name)) for name, case in cases.items())
    parts = [opening, method, _machines(cases, stored), *sections, gpu.section(on_gpus or {})]
    shares = {case.summary: _shares(results[name]) if name in results else None for name, case in training.items()}
    return {page: "\n".join(parts), picture: plot.svg(shares)}


def _summary_row(case: Case, result: Result | None) -> list[str]:
    work = f"[{case.summary}](#{case.heading.lower().replace(' ', '-')})"
    if result is None:
        return [work, "not measured", "", ""]
    fastest, default = compare.against_fastest(result, *compare.PEERS), compare.against_fastest(result, "default")
    ratios = pair(fastest.speed, fastest.memory) + " (**not a fair comparison**)" * bool(case.faults(result))
    if default is None or default == fastest:
        sharded = "the same" if default else "not measured"
    else:
        sharded = f"{pair(default.speed, default.memory)} ({label_of(default.other)})"
    return [work, label_of(fastest.other), ratios, sharded]


def _shares(result: Result) -> tuple[float, float]:
    (ours,), peer = compare.with_role(result, "ours"), compare.against_fastest(result, *compare.PEERS).other
    return compare.share_of_limit(result, ours), compare.share_of_limit(result, peer)


def _method(jobs: list[dict[str, Any]], cases: dict[str, Case]) -> str:
    ranks = " or ".join(sorted({count(job["result"]["work"]["ranks"], "rank") for job in jobs})) or "ranks"
    on_gpu = {bool(job["machine"]["gpus"]) for job in jobs} or {False}
    peaks = " or ".join("allocated GPU memory" if used else "resident size" for used in sorted(on_gpu))
    in_bf16 = ", ".join(f"`{name}`" for name, case in cases.items() if case.needs_bf16)
    return blocks(
        "## Method",
        f"""Training jobs have {ranks} of one thread each, and accumulate gradients over microbatches of one row. Unless
        a section says otherwise, they compute in bf16 with fp32 master weights. Ductile runs as `ductile train` with
        its default settings, `exact: true` among them. Speed is that of the fastest step after
        {count(compare.WARM_UP_STEPS, "warm-up step")}. The spread is how much longer the slowest step took, and over
        how many steps. Memory is the largest rank's peak {peaks}, loading included. Slow peers run fewer steps, and a
        ratio uses only the steps that both of its sides ran. Each table is one run. **On a shared host, a ratio can
        move by a quarter between runs.**""",
        """Peers are set up as their documentation advises. The fully sharded default all-gathers weights and
        reduce-scatters gradients for every microbatch. "Kept gathered" is a peer set up for speed: its weights stay
        all-gathered through a step, and its gradients are reduce-scattered once per step.""",
        """On a CPU, Ductile has its own kernels, shared memory between its ranks, and a heap that keeps freed memory
        and uses huge pages. The peers have none of these, and the gain from them would not carry over to a GPU."""
        if False in on_gpu
        else "",
        f"""**The loss check.** Every step trains on the same rows, so the loss of a side that did not train would not
        fall. At the last step that both ran, each side's loss must be within {compare.LOSS_TOLERANCE:.0%} of Ductile's,
        and its fall since the first step within {compare.FALL_TOLERANCE:.0%} of Ductile's fall. NF4 changes the model,
        so against a bf16 base model the bounds are {compare.NF4_LOSS_TOLERANCE:.0%} and
        {compare.NF4_FALL_TOLERANCE:.0%}. With the same rows, a mixture's routing changes only as its weights do.""",
        """**The matmul limit** is the time that the job's necessary matmuls take by themselves, in the job's precision,
        on the same devices with all ranks busy at once. A side's share of the limit is that time divided by its own,
        like MFU against a measured peak. Each shape is timed in the same run, as the fastest of three or more tries
        with torch's kernels and Ductile's, and multiplied by how often the job needs it. The limit counts the forward
        and backward of every projection, router and output head, with projections of one input fused, and the causal
        half of attention. Each expert gets the mean number of tokens. LoRA counts its adapters' matmuls, and no weight
        gradients of the base model. Muon counts five Newton-Schulz iterations on each matrix, shared evenly by the
        ranks.""",
        f"""`python -m benchmarks NAME ...` measures only the named benchmarks, and keeps the other results, which are
        in `benchmarks/results`. `--page` only rewrites the page. `--quick` tries tiny jobs, and writes to
        `runs/benchmarks`. A machine without bf16 instructions leaves out {in_bf16}. If there are GPUs, each training
        rank uses one. Files go to the temporary folder, so `TMPDIR` chooses the disk.""",
    )


def _machines(cases: dict[str, Case], stored: Stored) -> str:
    used: dict[str, list[str]] = {}
    for name in (name for name in cases if name in stored):
        used.setdefault(_describe(stored[name]["machine"]), []).append(f"`{name}`")
    lines = (text if len(used) == 1 else f"For {', '.join(names)}: {text}" for text, names in used.items())
    minutes = sum(record["seconds"] for record in stored.values()) / 60
    return blocks(
        "## Machine", *lines, f"A run of all these benchmarks takes about {count(math.ceil(minutes), 'minute')}."
    )


def _describe(machine: dict[str, Any]) -> str:
    host = f"{count(machine['cores'], 'core')} of {machine['cpu']}"
    if machine["gpus"]:
        devices = f"{count(machine['gpus'], 'GPU')} ({machine['processor']}) and {host}, with NCCL"
    else:
        devices = f"{host} ({machine['processor'].removeprefix('CPU ')}), with gloo"
    return ", ".join([devices, *map(" ".join, machine["versions"].items())]) + "."


def _section(name: str, case: Case, result: Result | None) -> str:
    if result is None:
        return blocks(f"## {case.heading}", f"Not measured: `python -m benchmarks {name}`.")
    warnings = (blocks(f"**This is not a fair comparison:** {fault}.") for fault in case.faults(result))
    return "\n".join([blocks(f"## {case.heading}"), case.section(result), *warnings])
