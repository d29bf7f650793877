"""Resharding from 2 to 3 ranks, beside a plain synced copy of the same files.

The checkpoint has SmolLM2-135M's weights and AdamW state. The small one has each tensor a tenth as long. Each
measurement runs in a new process, after its imports, on files that are not in the page cache.
"""

import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import ductile
from benchmarks.harness.case import Case
from benchmarks.harness.processes import in_new_process
from benchmarks.harness.work import Work
from benchmarks.page.markdown import blocks, slower_than, table
from ductile.checkpoint.manifest import Manifest, OptimizerEntry, TensorEntry, shard_name
from ductile.checkpoint.reshard import reshard
from ductile.checkpoint.save import write_manifest
from ductile.files.header import CHECKSUMS
from ductile.files.writer import TensorWriter
from ductile.training.machine import peak_memory_mb


def write_checkpoint(folder: Path, shapes: dict[str, tuple[int, ...]], times: int) -> None:
    """Write a two-rank checkpoint of random values. It is streamed, so it need not fit in memory."""
    parameters = {name: TensorEntry((s[0] * times, *s[1:]), torch.float32, True) for name, s in shapes.items()}
    optimizer = OptimizerEntry(
        ductile.OptimizerOptions(), dict.fromkeys(shapes, ductile.Role()), dict.fromkeys(shapes, 1)
    )
    manifest = Manifest(2, parameters, {}, optimizer, None, {})
    header, noise, seals = manifest.shard_header(), torch.randn(1 << 22), []
    folder.mkdir()
    for rank in range(2):
        with TensorWriter(folder / shard_name(rank), header) as writer:
            for key, entry in header.entries.items():
                for start in range(0, 0 if key == CHECKSUMS else entry.spec.shape[0], len(noise)):
                    writer.write(noise[: entry.spec.shape[0] - start] + rank)
            seals.append(writer.finish())
    write_manifest(folder, replace(manifest, shards=tuple(seals)), {})


def synced_copy(source: Path, destination: Path) -> None:
    shutil.copytree(source, destination)
    for path in destination.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())


def _timed(function: Callable[..., Any], source: Path, *arguments: Any) -> dict[str, float]:
    """Evict `source` from the page cache, and time `function`. The peak memory excludes the imports."""
    for path in source.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    os.sync()
    memory, started = peak_memory_mb(torch.device("cpu")), time.perf_counter()
    function(source, *arguments)
    return {"seconds": time.perf_counter() - started, "memory_mb": peak_memory_mb(torch.device("cpu")) - memory}


def beside_a_copy(source: Path) -> dict[str, float]:
    out = source.with_name("out")
    copy = _timed(synced_copy, source, out)
    shutil.rmtree(out)
    found = in_new_process(_timed, reshard, source, out, 3)
    shutil.rmtree(out)
    return found | {"copy_seconds": copy["seconds"], "bytes": sum(path.stat().st_size for path in source.iterdir())}


def there_and_back(source: Path, ranks: int) -> dict[str, Any]:
    many, back = source.with_name("many"), source.with_name("back")
    there, home = in_new_process(_timed, reshard, source, many, ranks), in_new_process(_timed, reshard, many, back, 2)
    manifests = [json.loads((folder / "manifest.json").read_text()) for folder in (source, back)]
    if manifests[0] != manifests[1] or ductile.Checkpoint(back).verify():
        raise RuntimeError(f"the checkpoint changed on its way to {ranks} ranks and back")
    return {"ranks": ranks, "there": there, "back": home}


def measure(quick: bool = False) -> dict[str, Any]:
    if quick:
        shapes = {"weight": (1000, 1000)}
    else:
        module = ductile.open_model(Work.model, random_seed=0).module
        shapes = {name: tuple(parameter.shape) for name, parameter in module.named_parameters()}
    tenth = {name: (-(-shape[0] // 10), *shape[1:]) for name, shape in shapes.items()}
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(small := Path(folder, "small"), tenth, 1)
        write_checkpoint(whole := Path(folder, "whole"), tenth, 10)
        return {"sizes": [*map(beside_a_copy, (small, whole))], "many": there_and_back(whole, 8 if quick else 1024)}


def section(result: dict[str, Any]) -> str:
    rows = [
        ["3", f"{r['bytes'] / 1e9:.2f} GB", f"{r['seconds']:.2f}", f"{r['copy_seconds']:.2f}", f"{r['memory_mb']:.0f}"]
        for r in result["sizes"]
    ]
    ranks, there, back = (result["many"][key] for key in ("ranks", "there", "back"))
    seconds, memory = (f"{there[key]:.{n}f} and {back[key]:.{n}f}" for key, n in (("seconds", 1), ("memory_mb", 0)))
    rows.append([f"{ranks:,}, and back", rows[-1][1], seconds, "", memory])
    slower = [f"at {r['bytes'] / 1e9:.2f} GB" for r in result["sizes"] if r["seconds"] > r["copy_seconds"]]
    return blocks(
        """`python -m benchmarks reshard`: random values in the shapes of SmolLM2-135M's weights and AdamW state, and a
        tenth of that, from files that are not in the page cache. Each time is one try, and the peak memory excludes
        the imports.""",
        table(["From 2 ranks to", "Size", "Seconds", "Seconds for a synced copy", "Peak MB"], rows),
        slower_than("the copy", slower, "Resharding also verifies and writes checksums."),
    )


CASE = Case("Resharding", 110, 0.8, measure, section)
