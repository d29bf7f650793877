"""The time from a SIGTERM to the exit of `ductile train`, split into the round, the save and the exit."""

import json
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from benchmarks import ROOT
from benchmarks.harness.case import Case
from benchmarks.harness.devices import PRECISION
from benchmarks.harness.work import Work, write_recipe, write_rows
from benchmarks.page.markdown import blocks, table

_STEP_ROWS = 8, 64


def measure() -> dict:
    with tempfile.TemporaryDirectory() as folder:
        work = Work(folder, steps=100, precision=PRECISION)
        write_rows(replace(work, steps=12))
        output = Path(folder, "run")
        command = [sys.executable, "-m", "ductile", "train", write_recipe(work, "run"), f"output={output}"]
        command += ["--ranks", str(work.ranks), "--accept-changes"]
        first, *others = _STEP_ROWS
        # The first job warms up, times its rounds, and leaves optimizer state to those that follow.
        cases = [_preempt([*command, f"batch.step_rows={first}"], output, "step   2/", 0.0)]
        line = json.loads((output / "metrics.jsonl").read_text().splitlines()[1])
        round_ = (line["seconds"] - line["update_seconds"]) / (first / work.ranks)
        cases += [_preempt([*command, f"batch.step_rows={rows}"], output, "Resuming", 3 * round_) for rows in others]
    return {"precision": PRECISION, "round": round_, "cases": dict(zip(map(str, _STEP_ROWS), cases, strict=True))}


def _preempt(command: list[str], output: Path, cue: str, pause: float) -> dict[str, float]:
    """Send SIGTERM `pause` seconds after a line that starts with `cue`, and time the three phases that follow."""
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as job:
        if not any(line.startswith(cue) for line in job.stdout):
            sys.exit(f"the job ended with {job.wait()}")
        time.sleep(pause + 0.1)
        before, sent = set(output.glob("checkpoints/*")), time.perf_counter()
        job.send_signal(signal.SIGTERM)
        while set(output.glob("checkpoints/*")) == before and job.poll() is None:
            time.sleep(0.01)
        writing = time.perf_counter()
        any(line.startswith("Saved") for line in job.stdout)
        saved = time.perf_counter()
        if job.wait() != 128 + signal.SIGTERM:
            sys.exit(f"the job ended with {job.returncode}")
        return {"round": writing - sent, "save": saved - writing, "exit": time.perf_counter() - saved}


def section(result: dict) -> str:
    rows = (
        [rows, *(f"{seconds:.1f}" for seconds in (sum(case.values()), case["round"], case["save"], case["exit"]))]
        for rows, case in result["cases"].items()
    )
    return blocks(
        f"""`python -m benchmarks preemption`: seconds from a SIGTERM to the exit of the launcher, for SmolLM2-135M with
        AdamW, in {result["precision"]}. A whole round, which is one microbatch on each rank, takes
        {result["round"]:.1f} s. The first signal comes just after a round has begun, which is the worst case, and
        the second in the middle of a long step. The save includes the accumulated gradients.""",
        table(["Rows per step", "Signal to exit", "The rest of the round", "The save", "The processes' exit"], rows),
    )


CASE = Case("Preemption", 100, 3.3, measure, section)
