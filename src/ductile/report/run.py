"""Reading a run folder's metrics, samples, restarts, best checkpoint and recipe for the report."""

import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import yaml

from ductile.checkpoint.reader import Checkpoint
from ductile.errors import DuctileError, InputError
from ductile.files.lines import read_lines
from ductile.files.location import locate
from ductile.redaction import redact
from ductile.run.best import best_checkpoint
from ductile.run.folder import RECIPE
from ductile.run.journal import Start, read_objects, read_starts
from ductile.run.metrics import METRICS
from ductile.run.resume import from_checkpoint
from ductile.training.callbacks.metric_values import samples_in, scalars_of

Points = list[tuple[float, float]]
Samples = list[tuple[str, str]]

MAX_SAMPLED_STEPS = 8
_SUMMED = ("tokens", "all_tokens", "seconds", "skipped")
_NOT_DRAWN = ("weight", "update_seconds")
_LARGEST = 1e100  # An axis cannot be laid out for numbers near the limits of a float.
_ACCEPTED, _LEFT_OUT = "Accepted: ", ("Rows left out: ", "Long rows: ")


@dataclass(frozen=True)
class Mark:
    """A restart, which may also be a change of layout, of the recipe or of the data."""

    start: Start
    changes: list[str]  # of the layout

    @property
    def accepted(self) -> list[str]:
        """What `--accept-changes` allowed."""
        return [notice.removeprefix(_ACCEPTED) for notice in self.start.notices if notice.startswith(_ACCEPTED)]

    @property
    def step(self) -> float:
        """The mark's position on the step axis. A restart inside a window is drawn halfway between two steps."""
        return self.start.step + (0.5 if self.start.microbatches else 0)

    @property
    def where(self) -> str:
        step, done = self.start.step, self.start.microbatches
        return f"inside step {step + 1:,}, after microbatch {done:,}" if done else f"after step {step:,}"


@dataclass(frozen=True)
class BestCheckpoint:
    """The checkpoint that `ductile export --best` takes."""

    path: str
    step: int
    metric: str


@dataclass
class _Log:
    """What the report keeps of `metrics.jsonl`, which it reads one line at a time."""

    curves: dict[str, Points] = field(default_factory=lambda: defaultdict(list))
    totals: Counter[str] = field(default_factory=Counter)
    loads: dict[str, list[int]] = field(default_factory=dict)
    samples: list[tuple[int, Samples]] = field(default_factory=list)
    sampled: int = 0
    stride: int = 1

    def add(self, metrics: Mapping[str, Any]) -> None:
        step = int(metrics["step"])
        for name, value in scalars_of(metrics).items():
            if name in _SUMMED and 0 <= value < 1e12:
                self.totals.update({name: value})
            elif name not in (*_SUMMED, *_NOT_DRAWN) and abs(value) < _LARGEST:
                self.curves[name].append((float(step), value if abs(value) > 1 / _LARGEST else 0.0))
        for layer, counts in metrics.get("expert_load", {}).items():
            before = self.loads.get(layer, [0] * len(counts))
            self.loads[layer] = [a + int(b) for a, b in zip(before, counts, strict=True)]
        if samples := samples_in(metrics):
            self._add_samples(step, samples)

    def _add_samples(self, step: int, samples: Samples) -> None:
        """Keep those of the newest evaluation, and of every `stride`-th from the first."""
        if (self.sampled - 1) % self.stride:
            self.samples.pop()
        if len(self.samples) == MAX_SAMPLED_STEPS:
            self.samples, self.stride = self.samples[::2], 2 * self.stride
        self.samples.append((step, samples))
        self.sampled += 1


@dataclass(frozen=True)
class RunHistory:
    name: str
    recipe: str
    curves: Mapping[str, Points]
    totals: Mapping[str, float]  # over all steps
    loads: Mapping[str, list[int]]  # each expert's tokens over the run, by layer
    samples: Sequence[tuple[int, Samples]]  # of a few evaluations, each with its step
    starts: Sequence[Start]
    best: BestCheckpoint | None

    @property
    def marks(self) -> list[Mark]:
        first = [Mark(start, []) for start in self.starts[:1] if start.resumed]
        return first + [Mark(now, [*_changes(before, now)]) for before, now in itertools.pairwise(self.starts)]

    @property
    def left_out(self) -> list[str]:
        """What the last start said about rows that it does not use, or uses only in part."""
        notices = [notice for start in self.starts[-1:] for notice in start.notices if notice.startswith(_LEFT_OUT)]
        return [notice.partition(": ")[2] for notice in notices]

    @property
    def notices(self) -> list[str]:
        """All else that the starts said, each thing once."""
        said = dict.fromkeys(notice for start in self.starts for notice in start.notices)
        return [notice for notice in said if not notice.startswith((_ACCEPTED, *_LEFT_OUT))]

    @property
    def settings(self) -> dict[str, str]:
        """The recipe's values that are not null, by dotted key."""
        with suppress(yaml.YAMLError, RecursionError, ValueError, TypeError):
            if isinstance(fields := yaml.safe_load(self.recipe), dict):
                return dict(_flat(fields))
        return {}


def read_run(output: str) -> RunHistory:
    recipe = redact(b"".join(read_lines(locate(output) / RECIPE)).decode(errors="replace"))
    log = _Log()
    for metrics in read_objects(output, METRICS):
        try:
            if initial := metrics.get("initial"):
                log.add({**initial, "step": 0})
            log.add(metrics)
        except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError):
            raise InputError(f"{METRICS} of {output} has a line that Ductile did not write: {metrics!r:.80}") from None
    if not log.curves:
        cause = "has not finished a step yet" if recipe else f"is not a run folder: it has no {METRICS}"
        raise InputError(f"{output} {cause}")
    starts = read_starts(output)
    return RunHistory(
        redact(output), recipe, dict(log.curves), log.totals, log.loads, log.samples, starts, _best(output)
    )


def _best(output: str) -> BestCheckpoint | None:
    with suppress(DuctileError):
        position, about = from_checkpoint(Checkpoint(path := best_checkpoint(output)))
        return BestCheckpoint(redact(str(path)), position.step, about.recipe.best.metric)
    return None


def _changes(before: Start, now: Start) -> Iterator[str]:
    for key in before.layout | now.layout:
        if (old := before.layout.get(key, "none")) != (new := now.layout.get(key, "none")):
            yield f"{key}: {old} → {new}"


def _flat(fields: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in fields.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
