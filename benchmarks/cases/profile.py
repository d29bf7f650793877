"""Where Ductile's step goes in the dense, mixture and LoRA jobs, by torch's profiler on the first rank."""

import functools
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch.autograd import DeviceType
from torch.profiler import profile, record_function

import ductile
from benchmarks.cases.training import dense, lora, moe
from benchmarks.harness.case import Case
from benchmarks.harness.devices import CUDA, PRECISION
from benchmarks.harness.processes import on_ranks, serve
from benchmarks.harness.work import write_recipe, write_rows
from benchmarks.page.markdown import blocks, digits, table
from ductile.kernels.cpu.native import library
from ductile.launch.attempt import HEAP_SETTINGS
from ductile.launch.worker import quieten_libraries, train
from ductile.recipe.parser import read_recipe
from ductile.training.callbacks.reporter import Reporter
from ductile.training.job import Request
from ductile.transport.group import Pending

# The keys of a stored result.
KINDS = "matrix products", "attention", "other operators", "communication", "optimizer", "the rest"
MATMULS, ATTENTION, OPERATORS, COMMUNICATION, OPTIMIZER, REST = KINDS
_LABELS = {MATMULS: "matmuls", REST: "outside operators"}
# Time inside nested events counts as the first of their kinds in this list, so attention includes its own matmuls.
_PRECEDENCE = COMMUNICATION, OPTIMIZER, ATTENTION, MATMULS, OPERATORS, REST
_MATMUL_OPERATORS = {f"aten::{name}" for name in ("mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "_grouped_mm")}
_STEPS = 3  # The second step still has page faults on new memory.
_COLLECTIVES = "all_gather", "all_to_all", "reduce_scatter", "all_reduce", "broadcast", "gather"


class Event(NamedTuple):
    start: int
    stop: int
    name: str
    number: int = 0


@functools.cache
def kind_of(name: str) -> str:
    if name in KINDS:
        return name
    if name.startswith("autograd::engine"):
        return REST
    if name.startswith(("c10d::", "gloo:", "nccl:")):
        return COMMUNICATION
    if "attention" in name.lower():
        return ATTENTION
    return MATMULS if name in _MATMUL_OPERATORS or name.startswith(("product", "project", "experts")) else OPERATORS


def attribute(events: Iterable[Event]) -> tuple[Counter[str], dict[int, str]]:
    """Return the time of each kind in one thread's nested events, and each event's kind by its number."""
    times: Counter[str] = Counter()
    kinds, around = {}, []
    for event in sorted(events, key=lambda event: (event.start, -event.stop)):
        while around and around[-1][0] <= event.start:
            around.pop()
        kind, stop = kind_of(event.name), event.stop
        if around:
            outer_stop, outer = around[-1]
            kind, stop = min(kind, outer, key=_PRECEDENCE.index), min(stop, outer_stop)
            times[outer] -= stop - event.start
        times[kind] += stop - event.start
        kinds[event.number] = kind
        around.append((stop, kind))
    return times, kinds


class _Profiling(Reporter):
    """Profiles the last step."""

    def __init__(self) -> None:
        self.profiler = profile()

    def step(self, metrics: Mapping[str, Any], steps: int) -> None:
        if metrics["step"] == steps - 1:
            self.profiler.start()
            self.whole = record_function(REST).__enter__()
        elif metrics["step"] == steps:
            self.whole.__exit__(None, None, None)
            self.profiler.stop()

    def seconds(self, on_gpu: bool) -> dict[str, float]:
        # This reads the raw events, because torch takes longer to build its tree of them than to run the step.
        events = self.profiler.profiler.kineto_results.events()
        threads: dict[int, list[Event]] = {}
        for e in (e for e in events if e.device_type() == DeviceType.CPU and not e.linked_correlation_id()):
            if not e.is_async():
                threads.setdefault(e.start_thread_id(), []).append(
                    Event(e.start_ns(), e.end_ns(), e.name(), e.correlation_id())
                )
        ((main, whole),) = ((key, e) for key, thread in threads.items() for e in thread if e.name == REST)
        if on_gpu:  # A kernel has the kind of the call that launched it.
            kinds = {number: kind for thread in threads.values() for number, kind in attribute(thread)[1].items()}
            times: Counter[str] = Counter()
            for e in (e for e in events if e.device_type() == DeviceType.CUDA and not e.is_user_annotation()):
                times[kinds.get(e.linked_correlation_id(), OPERATORS)] += e.duration_ns()
            times[REST] += max(0, whole.stop - whole.start - times.total())
        else:
            times = attribute(threads[main])[0]
        return {kind: times[kind] / 1e9 for kind in KINDS}


def _marked(function: Callable[..., Any], kind: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        with record_function(kind):
            return function(*args, **kwargs)

    return run


def _rank(recipe: str, overrides: list[str]) -> dict[str, float] | None:
    # Waiting for another rank is not an operator, so the profiler would not see it.
    Pending.wait = _marked(Pending.wait, COMMUNICATION)
    for name in _COLLECTIVES:
        setattr(ductile.Group, name, _marked(getattr(ductile.Group, name), COMMUNICATION))
    ductile.Optimizer.step = _marked(ductile.Optimizer.step, OPTIMIZER)
    if not CUDA:  # The profiler does not see calls through ctypes either.
        kernels = library._kernels()
        kernels.update({name: _marked(kernel, kind_of(name)) for name, kernel in kernels.items()})
    quieten_libraries()
    with ductile.start() as group:
        reporter = Reporter() if group.rank else _Profiling()
        train(Request(read_recipe(Path(recipe), overrides)), group, reporter)
    return reporter.seconds(group.device.type == "cuda") if isinstance(reporter, _Profiling) else None


def measure(quick: bool = False) -> dict[str, Any]:
    allocator = {"GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", HEAP_SETTINGS)}  # as `--ranks` sets it
    jobs = {}
    for label, module in {"Dense": dense, "Mixture": moe, "LoRA": lora}.items():
        with tempfile.TemporaryDirectory() as folder:
            work = replace(module.job(folder, quick), steps=_STEPS, precision=PRECISION)
            write_rows(replace(work, steps=1))
            request = {"recipe": write_recipe(work, label), "overrides": module.OURS.options}
            jobs[label] = on_ranks("benchmarks.cases.profile", work.ranks, request, allocator)
    return {"precision": PRECISION, "jobs": jobs}


def section(result: dict[str, Any]) -> str:
    jobs = result["jobs"]
    rows = [
        [_LABELS.get(kind, kind), *(f"{times[kind] / sum(times.values()):.0%}" for times in jobs.values())]
        for kind in KINDS
    ]
    rows.append(["the profiled step, s", *(digits(sum(times.values())) for times in jobs.values())])
    return blocks(
        f"""`python -m benchmarks profile`: the third step of each of Ductile's jobs above,
        **in {result["precision"]}**, under torch's profiler on the first rank.""",
        table(["", *jobs], rows),
        """Attention and the optimizer include their own matmuls. In bf16 on a CPU, the experts' matmuls include their
        activation and dequantisation. Communication includes waiting for another rank. The time outside operators
        is Python, autograd and the profiler's overhead. On a GPU the shares are of kernel time, and the time outside
        operators is the GPU's idle time.""",
    )


CASE = Case("Profile", 60, 8.1, measure, section)

if __name__ == "__main__":
    serve(_rank)
