"""Sending a run's metrics to TensorBoard and to Weights & Biases. `metrics.jsonl` is the record; these are copies."""

import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Protocol

import psutil
import xxhash

from ductile.data.source import one_line
from ductile.errors import InputError
from ductile.recipe.keys import Recipe
from ductile.redaction import redact
from ductile.run.journal import read_starts
from ductile.training.callbacks.metric_values import samples_in, scalars_of, texts_in
from ductile.training.callbacks.reporter import Reporter

UPLOAD_SECONDS = 20.0
"""How long W&B may go on uploading at the end of a job, unless WANDB_FINISH_TIMEOUT says otherwise."""
ANSWER_SECONDS = 30.0
"""How long any other call to an open tracker may take."""
_FAULT_SECONDS = 3.0  # A launcher waits only briefly for the rank that is to name a fault.


class _Tracker(Protocol):
    def log(self, metrics: Mapping[str, Any]) -> None: ...
    def close(self, exit_code: int) -> None: ...


class _TensorBoard:
    def __init__(self, recipe: Recipe, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # A killed job may have logged steps that are now done again.
        resumed = any(start.resumed for start in read_starts(recipe.output)[-1:])
        folder = os.path.expanduser(recipe.logging.tensorboard or "")
        self._writer = SummaryWriter(folder, purge_step=step + 1 if resumed else 0)

    def log(self, metrics: Mapping[str, Any]) -> None:
        for name, value in scalars_of(metrics).items():
            self._writer.add_scalar(name, value, metrics["step"])
        samples = {f"samples/{number}": "\n\n".join(sample) for number, sample in enumerate(samples_in(metrics), 1)}
        for name, text in (texts_in(metrics) | samples).items():
            # TensorBoard renders text as Markdown, in which an indented block stays as it is.
            self._writer.add_text(name, "".join(f"    {line}\n" for line in text.splitlines()), metrics["step"])

    def close(self, exit_code: int) -> None:
        call_within(ANSWER_SECONDS, self._writer.close)


class _WeightsAndBiases:
    def __init__(self, recipe: Recipe, step: int) -> None:
        import wandb

        # Every job of a run continues one W&B run, which is named by the first start.
        identity = xxhash.xxh3_64_hexdigest(repr(read_starts(recipe.output)[:1]).encode())
        self._wandb, earlier = wandb, psutil.Process().children()
        self._upload_seconds = float(os.environ.get("WANDB_FINISH_TIMEOUT") or 0) or UPLOAD_SECONDS
        typed, sys.argv = sys.argv, [*map(redact, sys.argv)]  # `init` records the command line.
        try:
            self._run = wandb.init(
                project=recipe.logging.wandb,
                id=identity,
                name=recipe.logging.run_name or recipe.output,
                resume="allow",
                config=recipe.shown(),
                settings=wandb.Settings(console="off", quiet=True, finish_timeout=self._upload_seconds),
            )
        finally:
            sys.argv = typed
        self._services = [child for child in psutil.Process().children() if child not in earlier]
        self._run.define_metric("*", step_metric="step")  # W&B's own step cannot go back, as a resume may

    def log(self, metrics: Mapping[str, Any]) -> None:
        values = {"step": metrics["step"], **scalars_of(metrics), **texts_in(metrics)}
        if samples := samples_in(metrics):
            rows = [[metrics["step"], *sample] for sample in samples]
            values["samples"] = self._wandb.Table(columns=["step", "prompt", "answer"], data=rows)
        self._run.log(values)

    def close(self, exit_code: int) -> None:
        try:
            call_within(self._upload_seconds + ANSWER_SECONDS, partial(self._run.finish, exit_code=exit_code))
        except TimeoutError:
            self._end_services()
            raise

    def _end_services(self) -> None:
        """End the process that W&B started for this run, since its exit hook would wait for that without a limit."""
        for service in self._services:
            with suppress(psutil.Error):
                service.kill()
        if self._services:
            with suppress(Exception, SystemExit):
                call_within(1, self._wandb.teardown)  # which removes the hook


# By the key in `logging`, which is also the name of the package and of the extra.
_TRACKERS: dict[str, Callable[[Recipe, int], _Tracker]] = {"tensorboard": _TensorBoard, "wandb": _WeightsAndBiases}


def check_trackers(recipe: Recipe) -> None:
    for name in _asked(recipe):
        # W&B leaves a folder of its own name in the working directory, which is no package.
        if not getattr(importlib.util.find_spec(name), "origin", None):
            raise InputError(f"logging.{name} needs the `{name}` package: install Ductile's extra of that name")


def with_trackers(reporter: Reporter, recipe: Recipe) -> Reporter:
    return _Tracking(reporter, recipe) if _asked(recipe) else reporter


def close_quickly(reporter: Reporter, exit_code: int) -> None:
    """Close a reporter from any thread, before a fault ends the process."""
    with suppress(Exception):
        call_within(_FAULT_SECONDS, partial(reporter.close, exit_code))


def call_within(seconds: float, function: Callable[[], object]) -> None:
    """Call a function, and raise TimeoutError if it takes too long. Its thread never holds up the process's exit."""
    result: Future[object] = Future()

    def call() -> None:
        try:
            result.set_result(function())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=call, name="ductile-tracker", daemon=True).start()
    if not wait([result], seconds).done:
        raise TimeoutError(f"it gave no answer in {seconds:g} s")
    result.result()


def _asked(recipe: Recipe) -> list[str]:
    return [name for name in _TRACKERS if getattr(recipe.logging, name)]


class _Tracking(Reporter):
    """Trackers open when training begins, so a refused job leaves no trace in them."""

    def __init__(self, inner: Reporter, recipe: Recipe) -> None:
        self._inner, self._recipe, self._unopened = inner, recipe, _asked(recipe)
        self._trackers: dict[str, _Tracker] = {}
        self._failed: set[str] = set()

    def say(self, line: str) -> None:
        self._inner.say(line)

    def warn(self, line: str) -> None:
        self._inner.warn(line)

    def watch(self, label: str) -> Any:
        return self._inner.watch(label)

    def progress(self, steps_done: float, steps: int) -> None:
        while self._unopened:
            with self._surviving(name := self._unopened.pop()):
                self._trackers[name] = _TRACKERS[name](self._recipe, int(steps_done))
        self._inner.progress(steps_done, steps)

    def step(self, metrics: Mapping[str, Any], steps: int) -> None:
        self._inner.step(metrics, steps)
        for name, tracker in [*self._trackers.items()]:
            if name not in self._failed:
                with self._surviving(name):
                    call_within(ANSWER_SECONDS, partial(tracker.log, metrics))

    def close(self, exit_code: int = 0) -> None:
        trackers, self._trackers = self._trackers, {}
        for name, tracker in trackers.items():
            with self._surviving(name, "and may lack the last steps"):
                tracker.close(exit_code)
        self._inner.close(exit_code)

    @contextmanager
    def _surviving(self, name: str, consequence: str = "and the run goes on without it") -> Iterator[None]:
        """Only rank 0 is here, and a service that is down must not cost the others their work."""
        try:
            yield
        except Exception as error:
            if name not in self._failed:
                self.say(f"logging.{name} failed, {consequence}: {one_line(error)}")
            self._failed.add(name)
