"""Running trials, agreeing among the ranks on which GPU kernels to use, and naming the kernels in use."""

import functools
import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
import xxhash

from ductile.internals import cpu_has_avx512_bf16
from ductile.kernels.choice import trusted
from ductile.kernels.cpu.native import library
from ductile.kernels.trials.trial import Mismatch, Trial
from ductile.transport.allocation import exhausted_memory
from ductile.transport.device import without_autocast
from ductile.transport.group import Group


def prove(trials: Iterable[Trial], group: Group) -> dict[str, str | None]:
    """Collective. Enable each kernel that passes all its trials on all ranks. Returns each one's failure, or None."""
    if group.device.type == "cpu":
        return {}
    mine = [(trial.kernel, _fault(trial, group.device)) for trial in dict.fromkeys(trials)]
    faults: dict[str, str | None] = {}
    everyones = group.gather(mine)
    common = set.intersection(*({kernel for kernel, _ in theirs} for theirs in everyones))
    for theirs in everyones:
        for kernel, fault in theirs:
            missing = None if kernel in common else f"only some ranks have {kernel}"
            faults[kernel] = faults.get(kernel) or fault or missing
    failed = {kernel: fault for kernel, fault in faults.items() if fault}
    trusted[group.device.type] = (trusted.get(group.device.type, set()) | faults.keys()) - failed.keys()
    if failed and group.rank == 0:
        logging.getLogger("ductile").warning(
            "All ranks use torch's slower operations in place of the GPU kernels for %s: %s.",
            ", ".join(failed),
            next(iter(failed.values())),
        )
    return faults


def identify(device: torch.device, faults: Mapping[str, str | None]) -> str:
    """A description of the kernels in use, which checkpoints record. `faults` is the result of `prove`."""
    if device.type == "cpu":
        return library.kernels_in_use()
    return f"ductile {_gpu_digest()} ({', '.join(sorted(kernel for kernel, fault in faults.items() if not fault))})"


def has_cpu_kernels(device: torch.device) -> bool:
    """Whether the device is a CPU on which the C kernels run. The first call on a CPU compiles them."""
    return device.type == "cpu" and library.available()


def lacks_a_compiler() -> bool:
    """Whether this CPU could run the C kernels, but they failed to compile."""
    return cpu_has_avx512_bf16() and os.environ.get("CC") != "false" and not library.available()


@functools.cache
def _gpu_digest() -> str:
    sources = sorted(Path(__file__).parents[1].joinpath("gpu").rglob("*.py"))
    return xxhash.xxh32_hexdigest(b"".join(path.read_bytes() for path in sources))


@functools.cache
def _fault(trial: Trial, device: torch.device) -> str | None:
    try:
        with torch.inference_mode(False), torch.device("cpu"), without_autocast(device):  # whatever the caller has set
            trial.run(device, *trial.settings)
    except Mismatch as mismatch:
        return f"{trial.kernel} failed its trial, as {mismatch}"
    except Exception as error:  # Triton is missing, has no compiler, or cannot build this for this GPU.
        if exhausted_memory(error):  # Keeps the bits: which kernels run must not depend on how much memory is free.
            raise
        last_line = str(error).strip().rpartition("\n")[2][:200]
        return f"{trial.kernel} could not run ({type(error).__name__}: {last_line})"
    return None
