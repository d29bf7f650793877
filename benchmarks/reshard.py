"""Resharding from 2 to 3 ranks, beside a plain synced copy of the same files: python -m benchmarks.reshard

The checkpoint has SmolLM2-135M's weights and AdamW state. The large one has each tensor ten times as long, and needs
about 35 GB of disk. Each measurement runs in a new process, after its imports, on files that are not in the page cache.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import ductile
from benchmarks.common import Work, describe_machine
from ductile.checkpoint.manifest import Manifest, OptimizerEntry, TensorEntry, shard_name
from ductile.checkpoint.reshard import reshard
from ductile.checkpoint.save import write_manifest
from ductile.files.header import CHECKSUMS
from ductile.files.writer import TensorWriter
from ductile.training.machine import peak_memory_mb


def write_checkpoint(folder: Path, shapes: dict[str, tuple[int, ...]], times: int) -> None:
    """As two ranks would save it, of random values, and streamed so that it need not fit in memory."""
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


def _timed(function: Callable[..., Any], source: Path, *arguments: Any) -> tuple[float, float]:
    for path in source.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    os.sync()
    memory, started = peak_memory_mb(torch.device("cpu")), time.perf_counter()
    function(source, *arguments)
    return time.perf_counter() - started, peak_memory_mb(torch.device("cpu")) - memory


def measure(function: Callable[..., Any], *arguments: Any) -> tuple[float, float]:
    """Seconds, and peak megabytes beyond the imports."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_timed, function, *arguments).result()


def beside_a_copy(source: Path, label: str, repeats: int) -> None:
    out, copies, reshards = source.with_name("out"), [], []
    for _ in range(repeats):
        copies.append(measure(synced_copy, source, out)[0])
        shutil.rmtree(out)
        reshards.append(measure(reshard, source, out, 3))
        shutil.rmtree(out)
    copy, seconds = statistics.median(copies), statistics.median(seconds for seconds, _ in reshards)
    size = sum(path.stat().st_size for path in source.iterdir()) / 1e9
    memory = max(memory for _, memory in reshards)
    print(f"{label}, {size:.2f} GB: {seconds:.2f} s, {seconds / copy:.2f} of a copy's {copy:.2f} s, {memory:.0f} MB")


def there_and_back(source: Path, ranks: int) -> None:
    many, back = source.with_name("many"), source.with_name("back")
    there, home = measure(reshard, source, many, ranks), measure(reshard, many, back, 2)
    manifests = [json.loads((folder / "manifest.json").read_text()) for folder in (source, back)]
    if manifests[0] != manifests[1] or ductile.Checkpoint(back).verify():
        raise SystemExit("the checkpoint changed")
    print(
        f"to {ranks} ranks {there[0]:.1f} s, {there[1]:.0f} MB; and back, unchanged, {home[0]:.1f} s, {home[1]:.0f} MB"
    )
    shutil.rmtree(many)
    shutil.rmtree(back)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="where to write; by default the temporary folder")
    arguments = parser.parse_args()
    module = ductile.open_model(Work.model, random_seed=0).module
    shapes = {name: tuple(parameter.shape) for name, parameter in module.named_parameters()}
    print(describe_machine())
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        write_checkpoint(source := Path(folder, "source"), shapes, 1)
        beside_a_copy(source, "SmolLM2-135M", repeats=3)
        for ranks in (256, 1024):
            there_and_back(source, ranks)
        shutil.rmtree(source)
        write_checkpoint(source, shapes, 10)
        beside_a_copy(source, "ten times that", repeats=1)


if __name__ == "__main__":
    main()
