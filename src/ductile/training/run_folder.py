"""A run folder's lock, resolved recipe and metrics. Only rank 0 touches them."""

import fcntl
import json
import math
import os
from collections.abc import Mapping
from typing import IO, Any, Self

import yaml

from ductile.checkpoint.history import History
from ductile.checkpoint.manifest import MANIFEST
from ductile.errors import InputError
from ductile.files.durable import local_path, replace_file, writing
from ductile.training.recipe import Recipe

LOCK = ".lock"
METRICS = "metrics.jsonl"
RECIPE = "recipe.resolved.yaml"


class RunFolder:
    def __init__(self, output: str) -> None:
        self.path = local_path(output)
        self.history = History(self.path)
        self._lock: IO[bytes] | None = None
        self._newest = self.history.newest()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._lock:
            self._lock.close()

    def claim(self) -> None:
        """Refuse a folder that cannot be used, and lock it if it is a run's already. Writes nothing."""
        existing = next(path for path in (self.path, *self.path.absolute().parents) if os.path.lexists(path))
        if not existing.is_dir():
            raise InputError(f"the output {self.path} cannot be a folder, because {existing} is a file")
        if not os.access(existing, os.W_OK):
            raise InputError(f"the output {self.path} cannot be written: {existing} is read-only")
        if (self.path / MANIFEST).exists():
            raise InputError(
                f"the output {self.path} is a checkpoint. Set checkpoint.resume_from to it, and choose a new output"
            )
        if (self.path / LOCK).exists():
            self._take_lock()
        elif (self.path / METRICS).exists() and not (self.path / RECIPE).exists() and not self.history.newest():
            raise InputError(f"{self.path} holds a {METRICS} that is not of a Ductile run. Choose another output")

    def begin(self, recipe: Recipe, step: int) -> None:
        """Start writing, after `step` finished steps."""
        if not self._lock:
            with writing(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
            self._take_lock()
            if self.history.newest() != self._newest:  # a whole job came and went while this one was loading
                raise self._in_use()
        self.history.tidy()
        replace_file(self.path / RECIPE, yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False).encode())
        with writing(self.path / METRICS), (self.path / METRICS).open("a+b") as file:
            file.seek(0)
            kept = 0
            for line in file:
                if not _is_of_step_up_to(line, step):
                    break
                kept += len(line)
            file.truncate(kept)

    def log(self, metrics: Mapping[str, Any]) -> None:
        line = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in metrics.items()}
        with writing(self.path / METRICS), (self.path / METRICS).open("a") as file:
            file.write(json.dumps(line) + "\n")

    def sync(self) -> None:
        """Before a checkpoint, so that no step that it covers can be missing from the metrics."""
        with writing(self.path / METRICS), (self.path / METRICS).open("a") as file:
            os.fsync(file.fileno())

    def _take_lock(self) -> None:
        """The system drops it when this process dies, so there is never a stale one to remove."""
        with writing(self.path / LOCK):
            self._lock = (self.path / LOCK).open("ab")
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise self._in_use() from None

    def _in_use(self) -> InputError:
        return InputError(f"another job is using the run folder {self.path}")


def _is_of_step_up_to(line: bytes, step: int) -> bool:
    try:
        return line.endswith(b"\n") and json.loads(line)["step"] <= step
    except (ValueError, KeyError, TypeError):
        return False
