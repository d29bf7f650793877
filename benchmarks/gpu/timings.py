"""The parts that run jobs: each side of a benchmark in a process of its own, and the profiles."""

import json
import shutil
from dataclasses import asdict
from typing import Any

from benchmarks.gpu import verdict
from benchmarks.gpu.jobs import (
    LESS_OFFLOAD,
    ON_A_CPU_TOO,
    OURS,
    PEERS,
    TIMED_STEPS,
    WARM_UP_STEPS,
    Job,
    job_of,
    peer_name,
)
from benchmarks.gpu.part import Part, read_lines

_INPUT_SECONDS, _OUR_SECONDS, _PEER_SECONDS = 120, 200, 150
_STEPS = WARM_UP_STEPS + TIMED_STEPS
_METRICS = "loss", "tokens", "seconds", "update_seconds", "peak_memory_mb"
_PACKAGES = {"liger": "liger-kernel", "liger_loss": "liger-kernel", "nf4": "bitsandbytes"}


def benchmark(part: Part) -> None:
    job = _job(part, part.name, part.setting.ranks)
    if (inputs := _write_inputs(part, job)) is None:
        return
    described = {key: value for key, value in asdict(job).items() if key != "folder"}
    part.result |= {"job": described, **inputs, "sides": (sides := [])}
    # If time runs out, the first three sides are enough to judge every target.
    peers = PEERS[job.name][: part.setting.peers]
    others = LESS_OFFLOAD[: 2 if peers else 1] if job.name == "offload" else ()
    for side in ["ours", *peers[:1], "inexact", *peers[1:], *others]:
        sides.append(_ours(part, job, side) if isinstance(side, str) else _peer(part, job, side))
        part.save()
    part.faults += verdict.faults(part.result)
    part.result["figures"] = {side["name"]: verdict.figures(side, part.result, part.setting.host) for side in sides}
    part.result["targets"] = [*map(asdict, verdict.judge(part.result))]


def profile(part: Part) -> None:
    """Time each kernel, and profile each job, on one GPU."""
    ended, found = part.collect("operations", ["-m", "benchmarks.gpu.children.operations", part.setting.device], 180)
    part.result |= {"operations": {**ended.record(), "found": found}, "jobs": {}}
    part.faults += [f"the operations were not all timed: {ended.fault}"] * bool(ended.fault)
    part.faults += [f"{line['operation']} could not be timed" for line in found if "ours" in line.get("faults", ())]
    part.save()
    for job in (_job(part, name, ranks=1) for name in ("dense", "moe", "packed", "lora")):
        if _write_inputs(part, job) is not None:
            shutil.rmtree(job.file("run"), ignore_errors=True)
            command = "-m", "benchmarks.gpu.children.profile", job.file("recipe.yaml")
            ended, found = part.collect(job.name, command, _OUR_SECONDS)
            part.result["jobs"][job.name] = ended.record() | {key: v for line in found for key, v in line.items()}
            part.faults += [f"{job.name} was not profiled: {ended.fault}"] * bool(ended.fault)
        part.save()


def _job(part: Part, name: str, ranks: int) -> Job:
    return job_of(name, part.setting.scratch, ranks, part.setting.host.get("gpu_bytes"))


def _write_inputs(part: Part, job: Job) -> dict[str, Any] | None:
    command = "-m", "benchmarks.gpu.children.inputs", json.dumps(asdict(job))
    ended, found = part.collect(f"the inputs of {job.name}", command, _INPUT_SECONDS)
    if ended.fault:
        part.faults.append(f"the inputs of {job.name} were not written: {ended.fault}\n{ended.output[-1500:]}")
        return None
    return found[0]


def _ours(part: Part, job: Job, role: str) -> dict[str, Any]:
    """Run `ductile train`, and kill it after enough steps, because its checkpoint would take tens of gigabytes."""
    name, overrides = OURS[role]
    shutil.rmtree(job.file("run"), ignore_errors=True)
    launch = ["--ranks", job.ranks, "--max-restarts", 0] if job.ranks > 1 else []
    command, metrics = (
        ["-m", "ductile", "train", job.file("recipe.yaml"), *overrides],
        job.file("run") / "metrics.jsonl",
    )
    ended = part.run(name, command + launch, _OUR_SECONDS, enough=lambda: len(read_lines(metrics)) >= _STEPS)
    steps = [{key: line[key] for key in _METRICS} for line in read_lines(metrics)[:_STEPS]]
    said = [line for line in ended.output.splitlines() if not line.startswith("step ")][:20]
    options = overrides + ["quantize=nf4"] * bool(job.lora_rank)
    return {"name": name, "role": role, "options": options, **ended.record(), "said": said, "steps": steps}


def _peer(part: Part, job: Job, options: tuple[str, ...]) -> dict[str, Any]:
    role = "less offload" if "kept" in options else "peer"
    side = {"name": peer_name(job, options), "role": role, "options": [*options], "steps": []}
    needed = [_PACKAGES[option] for option in options if option in _PACKAGES] + ["trl"] * (job.name == "dpo")
    if missing := [package for package in needed if package not in part.setting.host["versions"]]:
        return side | {"fault": f"{missing[0]} is not installed"}
    if job.device == "cpu" and not ON_A_CPU_TOO.issuperset(options):
        return side | {"fault": "it needs a GPU"}
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=localhost",
        f"--nproc-per-node={job.ranks}",
    ]
    command = [*torchrun * (job.ranks > 1), "-m", "benchmarks.peers.gpu_fsdp2", json.dumps(asdict(job)), *options]
    ended, steps = part.collect(side["name"], command, _PEER_SECONDS)
    return side | ended.record() | {"steps": steps}
