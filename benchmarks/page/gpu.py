"""The performance page's section on GPUs, and storing the results that it shows."""

from pathlib import Path
from typing import Any

from benchmarks.gpu import PART_SECONDS, PARTS, verdict
from benchmarks.gpu.jobs import OPTIONS, ROWS_PER_RANK, TIMED_STEPS, WARM_UP_STEPS
from benchmarks.gpu.part import read_records, write_records
from benchmarks.gpu.wheels import LIMIT_MIB
from benchmarks.page.markdown import blocks, count, pair, table

Records = dict[str, dict[str, Any]]

_TITLES = {
    "dense": "Llama-3.2-1B's shape, full training",
    "packed": "the same on packed documents",
    "moe": "Qwen3-30B-A3B's shape, full training",
    "lora": "the same with NF4 and LoRA",
    "dpo": "Llama-3.2-1B's shape, DPO",
    "offload": "Llama-3.2-1B's shape, full training with all state in host memory",
}


def load(folder: Path) -> Records:
    """Read the GPU benchmarks' results. Raise ValueError for one that must not be shown."""
    records = {name: record for name, record in read_records(folder).items() if name in _TITLES}
    for name, record in records.items():
        if not isinstance(record, dict) or record.get("part") != name:
            raise ValueError(f"{name} in {folder} is not a result of `make gpu`")
        if record["rehearsal"]:
            raise ValueError(f"{name} in {folder} is from a rehearsal, whose figures mean nothing")
        if not record["finished"] or "sides" not in record["result"]:
            raise ValueError(f"{name} in {folder} is from a benchmark that was cut short")
    return records


def store(source: Path, destination: Path) -> None:
    """Copy the results in `source`. The benchmarks that it lacks keep their stored results."""
    if not (records := load(source)):
        raise ValueError(f"{source} has no result of a GPU benchmark")
    destination.mkdir(parents=True, exist_ok=True)
    write_records(destination, records)


def section(records: Records) -> str:
    return blocks(
        "## GPUs",
        "" if records else "**Nothing has been measured on a GPU.**",
        _summary(records),
        *(block for name, record in records.items() for block in _benchmark(name, record)),
        "### Running it",
        """`make gpu` runs the tests and benchmarks that need a GPU. It suits an offline GPU host: it uses the host's
        own Python, installs nothing and downloads nothing. That Python needs torch, Triton, transformers, PEFT, pytest
        and Ductile's other dependencies, except those that `make gpu-wheels` has fetched beforehand into `.wheels`.""",
        table(["Command", "What it does"], _COMMANDS.items()),
        f"""Each part ends within {PART_SECONDS / 60:g} minutes. It adds to `results.json` as it goes, with the hardware
        and the versions, and adds its processes' output to `log.txt`. One part's failure does not stop the others. The
        command exits with 0 if everything ran and was correct, whatever the speed. Without a GPU it says so and
        fails.""",
        table(["Part", "What it runs"], [(f"`{name}`", text) for name, text in PARTS.items()]),
        """The tests' ranks use NCCL if each can have a GPU, and otherwise share GPUs through gloo. With one GPU,
        NCCL is also tried with each rank posing as a host. NCCL does not support that, so a failure is only
        recorded.""",
        "### The GPU method",
        f"""All sides read the same random weights and the same random tokens. There is a rank for each GPU, and each
        runs {ROWS_PER_RANK} microbatches of one row of 4,096 tokens per step, in bf16 with fp32 master weights, AdamW
        and clipping. Packed rows are full, and hold documents of log-normal lengths. The mixture has 128 experts and as
        many layers as fit, which on one 80 GB GPU is 4; with LoRA it has 8. So the output head is a larger share of
        the work than in the real model, and the routing is not a trained router's. LoRA has rank 16, on attention and
        experts. A row of DPO is a pair of sequences of 2,048 tokens, and its peer is [TRL](#dpo).""",
        """Ductile runs as `ductile train` with its defaults, and with `layout.expert: all` for the mixture's full
        training. The peer is transformers with FSDP2, fused AdamW, cuDNN attention and `grouped_mm` experts. Its
        weights stay gathered through a step if they fit. It runs in several configurations, each in its own process,
        and Ductile is compared with the fastest. The configurations combine: """
        + "; ".join(OPTIONS.values())
        + ". transformers cannot keep fused experts in NF4, so the peer's experts are always in bf16.",
        """In `offload`, Ductile has `offload: all`, and FSDP2 has `CPUOffloadPolicy` with pinned memory, and fused
        AdamW on its share of all the host's cores. Neither recomputes, and both take a layer's weights and gradients
        off the GPU after each use. Two more sides are shown and not judged, since their GPU memory grows with the
        model: `offload: optimizer`, and FSDP2 with its weights and gradients kept on the GPU through a step.""",
        f"""Speed is that of the median of {TIMED_STEPS} steps after {WARM_UP_STEPS} warm-up steps. MFU counts the
        matmuls of [the limit](#method), with attention only within documents, against the data sheet's dense bf16 peak.
        Memory is the largest rank's peak of allocated GPU memory, which for the peer leaves out loading. The losses
        must agree [as on a CPU](#method).""",
    )


_COMMANDS = {
    "`make gpu-wheels HOST_PYTHON=3.12`": "on a host with a network: fetches pydantic, Liger and TRL, and checks "
    f'that they and the tree stay under {LIMIT_MIB} MiB. `WHEELS="bitsandbytes"` adds packages, without their '
    "dependencies",
    '`make gpu PARTS="kernels ranks" OUT=folder`': "runs those parts, by default all, into that folder or `runs/gpu`. "
    "`PYTHON=` names the interpreter, and `MINUTES=` limits the whole command",
    "`make gpu PARTS=dense RANKS=1 PEERS=0`": "uses fewer GPUs, and tries only that many peer configurations",
    '`make gpu RUN="-m pytest -m gpu -k tiles"`': "runs only that, with the host's Python, the sources and the wheels",
    "`make gpu REHEARSE=1`": "tries it all without a GPU, at tiny sizes. Its figures mean nothing",
    "`python -m benchmarks --gpu folder`": "stores that folder's benchmarks, unless rehearsed, and writes this page",
}


def _summary(records: Records) -> str:
    rows = []
    for name, title in _TITLES.items():
        verdicts = verdict.judge(records[name]["result"]) if name in records else []
        ratios = {one.role: pair(one.speed, one.memory) for one in verdicts}
        rows.append([title, *(ratios.get(role, "not measured") for role in ("peer", "inexact"))])
    return table(["Work", "Speed, memory against the fastest peer", "Against `exact: false`"], rows)


def _benchmark(name: str, record: dict[str, Any]) -> list[str]:
    result, host, rows = record["result"], record["host"], []
    for side in result["sides"]:
        if found := verdict.figures(side, result, host):
            speed, mfu = f"{found['tokens_a_second']:,.0f}", f"{found['mfu']:.0%}" if found["mfu"] else ""
            losses = f"{found['first_loss']:.3f} to {found['last_loss']:.3f}"
            rows.append([side["name"], speed, f"{found['spread']:.0%}", mfu, f"{found['peak_memory_mb']:,.0f}", losses])
        else:
            rows.append([side["name"], f"no result: {side['fault']}", "", "", "", ""])
    job, versions = result["job"], ", ".join(map(" ".join, host["versions"].items()))
    layers = count(job["config"]["num_hidden_layers"], "layer")
    return [
        f"### `make gpu PARTS={name}`",
        f"{layers} on {job['ranks']} x {host['processor']}, with {versions}.",
        table(["", "Tokens/s per GPU", "Spread", "MFU", "Peak MB per rank", "Loss"], rows),
        *(f"**This is not a fair comparison:** {fault}." for fault in verdict.faults(result)),
    ]
