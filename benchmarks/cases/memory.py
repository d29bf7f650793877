"""The device memory of real models' jobs, counted on the simulated GPU, beside `ductile plan`'s estimates."""

import json
from typing import Any

from benchmarks.harness.case import Case
from benchmarks.harness.processes import python
from benchmarks.page.markdown import blocks, table

_TOLERANCE = 0.1


def measure() -> dict[str, Any]:
    """In a process of its own, since the simulated device cannot be taken out of one again."""
    return {"jobs": json.loads(python("-m", "tests.gpu.footprint").stdout.splitlines()[-1])}


def _error(sizes: dict[str, int]) -> float:
    return sizes["plan"] / sizes["count"] - 1 if sizes["count"] else float(bool(sizes["plan"]))


def faults(result: dict[str, Any]) -> list[str]:
    jobs = result["jobs"]
    too_large = [job for job in jobs if job["limit"] and job["device"]["count"] > job["limit"]]
    wrong = [(job, side) for job in jobs for side in ("device", "host") if abs(_error(job[side])) > _TOLERANCE]
    return [
        *(f"{job['name']} does not fit in {job['limit'] / 1e9:.0f} GB" for job in too_large),
        *(f"the plan is {_error(job[side]):+.0%} off for the {side} in {job['name']}" for job, side in wrong),
    ]


def _cells(job: dict[str, Any]) -> list[str]:
    device, host = job["device"], job["host"]
    settings = " ".join([*job["settings"], job["levels"]])
    sizes = f"{device['count'] / 1e9:.1f}", f"{_error(device):+.1%}", f"{host['count'] / 1e9:.1f}"
    return [f"{job['tokens']:,}", str(job["ranks"]), f"`{settings}`", *sizes]


def section(result: dict[str, Any]) -> str:
    whole, shallow = ([job for job in result["jobs"] if bool(job["limit"]) == kind] for kind in (True, False))
    head = "Tokens", "Ranks", "Settings", "Counted GB", "The plan's error", "Offloaded GB"
    host_error = max(abs(_error(job["host"])) for job in result["jobs"])
    return blocks(
        """`python -m benchmarks memory`. **These are counts, not measurements on a GPU.** The trainer runs two steps as
        rank 0 on [the simulated device](gpu.md#what-has-been-run), at the real shapes and with the GPU's code paths,
        and the peak of its live tensors is counted. That leaves out CUDA's context, NCCL's buffers, the scratch memory
        inside operators and fragmentation. Routers spread their tokens evenly. A step has two rounds, unless it says
        otherwise. Sizes are for one rank.""",
        "These models are whole and fully trained, and `auto` has chosen `recompute` and `offload` for a GPU's size:",
        table(["Job", "GPU", *head], ([job["name"], f"{job['limit'] / 1e9:.0f} GB", *_cells(job)] for job in whole)),
        "These have the same widths and fewer layers, and `keep_gathered` is off:",
        table(
            ["Job", "Layers", *head],
            ([job["name"].partition(", recompute")[0], str(job["layers"]), *_cells(job)] for job in shallow),
        ),
        f"The plan's largest error for what is offloaded is {host_error:.1%}.",
    )


CASE = Case("Device memory", 990, 2.0, measure, section, faults)
