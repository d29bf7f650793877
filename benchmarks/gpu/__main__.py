"""Run the tests and benchmarks that need a GPU. All parts write to results.json and log.txt.

The exit code is 0 if everything ran and was correct, 1 if not, and 2 if nothing could be run. A missed speed target is
printed, and does not change it.
"""

import argparse
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import ROOT
from benchmarks.gpu import PART_SECONDS, PARTS, checks, summary, timings, wheels
from benchmarks.gpu.findings import reason
from benchmarks.gpu.part import Part, Setting

_WORK = {"kernels": checks.kernels, "ranks": checks.ranks, "profile": timings.profile}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; by default all")
    parser.add_argument("--out", type=Path, help="the folder for the results; by default runs/gpu")
    parser.add_argument("--minutes", type=_positive(float), default=math.inf, help="a limit for all parts together")
    parser.add_argument("--ranks", type=_positive(int), help="the benchmarks' ranks; by default one for each GPU")
    parser.add_argument("--peers", type=int, metavar="N", help="try only the first N peers of each benchmark")
    parser.add_argument("--rehearse", action="store_true", help="use the CPU and tiny sizes, to try this command out")
    parser.add_argument("--run", nargs=argparse.REMAINDER, help="only run Python with these arguments and the wheels")
    asked = parser.parse_args(arguments)
    if unknown := [name for name in asked.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}. Choose from: {', '.join(PARTS)}")
    if (asked.peers or 0) < 0:
        parser.error("--peers must not be negative")
    deadline = time.monotonic() + asked.minutes * 60

    with tempfile.TemporaryDirectory(prefix="ductile-gpu-", ignore_cleanup_errors=True) as scratch:
        environment = _environment(Path(scratch), asked.rehearse)
        if asked.run:
            return subprocess.run([sys.executable, *asked.run], cwd=ROOT, env=environment).returncode
        host = _describe_host(environment)
        if refusal := _refusal(host, asked):
            print(refusal, file=sys.stderr)
            return 2
        out = (asked.out or ROOT / "runs" / ("gpu-rehearsal" if asked.rehearse else "gpu")).absolute()
        try:
            out.mkdir(parents=True, exist_ok=True)
            (out / "log.txt").touch()
        except OSError as error:
            parser.error(f"the results cannot be written to {out}: {error.strerror}")
        ranks = asked.ranks or host["gpus"] or 1
        setting = Setting(out, Path(scratch), environment, host, ranks, asked.peers, asked.rehearse)
        records = [_run(name, setting, deadline) for name in dict.fromkeys(asked.parts or PARTS)]
    print(summary.text(records), f"The results are in {out}", sep="\n")
    return int(any(record["faults"] for record in records))


def _positive(kind: type) -> Any:
    def positive(text: str) -> Any:
        if not (number := kind(text)) > 0:
            raise ValueError(text)
        return number

    return positive


def _environment(scratch: Path, rehearsal: bool) -> dict[str, str]:
    wheels.unpack(scratch / "packages")
    path = ROOT / "src", ROOT, scratch / "packages", os.environ.get("PYTHONPATH")
    variables = {"PYTHONPATH": os.pathsep.join(str(folder) for folder in path if folder), "PYTHONUNBUFFERED": "1"}
    variables |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    return os.environ | variables | ({"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"} if rehearsal else {})


def _describe_host(environment: dict[str, str]) -> dict[str, Any]:
    command = sys.executable, "-m", "benchmarks.gpu.children.host"
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if done.returncode:
        return {"fault": done.stderr.strip().rpartition("\n")[2]}
    return json.loads(done.stdout.splitlines()[-1])


def _refusal(host: dict[str, Any], asked: argparse.Namespace) -> str | None:
    if "fault" in host:
        return (
            f"{sys.executable} cannot run Ductile: {host['fault']}\nChoose another with PYTHON=, or fetch what it "
            "lacks on a host with a network: make gpu-wheels HOST_PYTHON={}.{}".format(*sys.version_info)
        )
    if not asked.rehearse and not host["gpus"]:
        torch = host["versions"]["torch"]
        return f"There is no GPU here that torch {torch} can use. To try this command on the CPU: make gpu REHEARSE=1"
    if not asked.rehearse and (asked.ranks or 0) > host["gpus"]:
        return f"{asked.ranks} ranks need a GPU each, and this host has {host['gpus']}."
    return None


def _run(name: str, setting: Setting, deadline: float) -> dict[str, Any]:
    part = Part(name, setting, min(PART_SECONDS * setting.patience, deadline - time.monotonic()))
    try:
        _WORK.get(name, timings.benchmark)(part)
    except Exception as error:  # The other parts still get their turn.
        part.faults.append(reason(error))
    return part.save(finished=True)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Unwinding also ends the running child.
    sys.exit(main())
