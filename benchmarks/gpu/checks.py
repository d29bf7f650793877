"""The parts that test correctness: the kernels, and training on several ranks."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from benchmarks.gpu import PART_SECONDS
from benchmarks.gpu.part import Ended, Part

_MOST_WORKERS, _MOST_REASONS = 8, 40
_WORKER_BYTES = 10 * 10**9
_KERNELS, _TRIALS = "tests/kernels", "tests/gpu/test_real_trials.py"
_NOT_FOR_A_GPU = "tests/kernels/test_ahead.py", "tests/kernels/test_cpu.py"
_TRIED_WITH_NCCL = (
    "tests/gpu/test_collectives.py",
    "tests/gpu/test_many_tiles.py::test_1_2_and_3_ranks_and_a_stop_give_the_same_bytes[mixture]",
)


def kernels(part: Part) -> None:
    rehearsal = part.setting.rehearsal
    trials = [_TRIALS, "-k", "qwen3_30b_nf4_lora or muon" if rehearsal else "", "-m", "gpu"]
    _test(part, "trials", trials, 220)
    tests = [_KERNELS, *(f"--ignore={path}" for path in _NOT_FOR_A_GPU)]
    _test(part, "tests", [*tests, "-m", "not slow" if rehearsal else "slow or not slow"], PART_SECONDS)


def ranks(part: Part) -> None:
    """The tests come last, and get all the time that is left. A rehearsal runs the quick ones on the simulated GPU."""
    setting = part.setting
    ended = part.run("ductile check", ["-m", "ductile", "check", "--ranks", setting.ranks], 150)
    part.result["ductile check"] = ended.record() | {"output": ended.output[-6000:]}
    part.faults += [f"ductile check: {ended.fault}"] * bool(ended.fault)
    part.save()
    if setting.host["gpus"] == 1:  # NCCL does not support this, so a failure is only recorded.
        tests = [*_TRIED_WITH_NCCL, "-m", "gpu", "--nccl-on-one-gpu", "--exitfirst"]
        _test(part, "a try of NCCL on one GPU", tests, 100, counts=False)
    tests = ["tests", f"--ignore={_KERNELS}", f"--ignore={_TRIALS}"]
    _test(part, "tests", [*tests, "-m", "gpu and not slow" if setting.rehearsal else "gpu"], PART_SECONDS)


def _test(part: Part, label: str, arguments: Sequence[str], seconds: float, counts: bool = True) -> None:
    """Run pytest with several workers, since most time goes to compiling kernels. Each may put 3 ranks on one GPU."""
    host, command = part.setting.host, ["-m", "pytest", "-q", "--tb=short", *arguments]
    command += [
        "-p",
        "benchmarks.gpu.children.pytest_findings",
        "-p",
        "no:cacheprovider",
        "--continue-on-collection-errors",
    ]
    command += [f"--basetemp={part.setting.scratch / 'pytest'}"]
    if counts and "pytest-xdist" in host["versions"]:
        workers = min(_MOST_WORKERS, host["cores"] // 2, host.get("gpu_bytes", 0) // _WORKER_BYTES)
        command += [f"--numprocesses={max(1, workers)}", "--max-worker-restart=40"]
    _record(part, label, *part.collect(label, command, seconds), counts)


def _record(part: Part, label: str, ended: Ended, found: list[dict[str, Any]], counts: bool = True) -> None:
    outcomes: dict[str, dict[str, Any]] = {}
    for line in found:  # The first failure of a test is its cause.
        if outcomes.get(line["name"], {}).get("outcome") != "failed":
            outcomes[line["name"]] = line
    failed = [line for line in outcomes.values() if line["outcome"] == "failed"]
    passed = [line for line in outcomes.values() if line["outcome"] == "passed"]
    part.result[label] = ended.record() | {
        "counts": Counter(line["outcome"] for line in outcomes.values()),
        "failed": {line["name"]: line["reason"] if n < _MOST_REASONS else "" for n, line in enumerate(failed)},
        "skipped": Counter(line["reason"] for line in outcomes.values() if line["outcome"] == "skipped"),
        "passed": {line["name"]: line["seconds"] for line in passed},
    }
    if counts:
        part.faults += [f"{line['name']} failed" for line in failed]
        if ended.fault or not passed:
            part.faults.append(f"{label}: {ended.fault or 'none of them ran'}")
    part.save()
