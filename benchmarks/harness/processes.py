"""Starting the processes that a case measures."""

import json
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks import ROOT

_DEADLINE_SECONDS = 3600  # A case that hangs must not block the others.


def python(*arguments: str, environment: dict[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    """Run this interpreter and capture its output. A failure raises an error that quotes the end of the output."""
    command, variables, pipe = [sys.executable, *arguments], os.environ | (environment or {}), subprocess.PIPE
    with subprocess.Popen(command, cwd=ROOT, env=variables, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            out, errors = process.communicate(timeout=_DEADLINE_SECONDS)
        except subprocess.TimeoutExpired:
            process.terminate()  # A launcher passes SIGTERM on to its ranks. It cannot pass on SIGKILL.
            raise
    if process.returncode:
        raise RuntimeError(f"{' '.join(command)} exited {process.returncode}:\n{out[-2000:]}{errors[-8000:]}")
    return subprocess.CompletedProcess(command, 0, out, errors)


def on_ranks(module: str, ranks: int, request: Any, environment: dict[str, str] | None = None) -> Any:
    """Run a module that calls `serve` under torchrun, and return rank 0's result."""
    launcher = "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"
    out = python(*launcher, "-m", module, json.dumps(request), environment=environment).stdout
    return json.loads(out.rpartition("result: ")[2].partition("\n")[0])


def serve(function: Callable[..., Any]) -> None:
    """Call `function` with the request from `on_ranks` as its keyword arguments, and report the result."""
    result = function(**json.loads(sys.argv[1]))
    if os.environ["RANK"] == "0":
        print(f"result: {json.dumps(result)}\n", end="", flush=True)


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` in a new process, which has its own peak memory and its own global settings."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
