"""Calling the user's callbacks on every rank, and keeping their state for checkpoints."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ductile.errors import InputError, nearest
from ductile.models.description import Description
from ductile.optim.optimizer import Optimizer
from ductile.parallel.model import ShardedModel
from ductile.recipe.keys import Recipe
from ductile.run.evaluations import MARKS
from ductile.transport.group import Group

EVENTS = ("on_start", "on_step", "on_evaluation", "on_save", "on_end")
MAX_STATE_BYTES = 1 << 20


@dataclass(eq=False)
class Run:
    """What a callback is given. The model is between rounds, so all ranks together may call it or generate with it."""

    recipe: Recipe
    model: ShardedModel
    optimizer: Optimizer
    description: Description
    steps: int
    step: int = 0
    """The number of finished steps."""
    stop_wanted: bool = False
    save_wanted: bool = False

    @property
    def group(self) -> Group:
        return self.model.group

    def tokenizer(self) -> Any:
        """Load the model's tokenizer."""
        return self.description.tokenizer()

    def stop(self) -> None:
        """Save and stop before the next round. It is enough that one rank asks. The run can be resumed."""
        self.stop_wanted = True

    def save(self) -> None:
        """Save before the next round. It is enough that one rank asks."""
        self.save_wanted = True


def check_callbacks(callbacks: Sequence[object]) -> None:
    """Refuse a callback that would silently never be called, or whose state would not come back."""
    for callback in callbacks:
        name = getattr(callback, "__name__", type(callback).__name__)
        if isinstance(callback, type):
            raise InputError(f"the callback {name} is a class. Give an object of it")
        for method in (method for method in dir(callback) if method.startswith("on_") and method not in EVENTS):
            if callable(getattr(callback, method)):
                raise InputError(f"{name}.{method} would never be called.{nearest(method, EVENTS)} Rename it")
        if not any(hasattr(callback, event) for event in EVENTS):
            raise InputError(f"the callback {name} has none of the methods {', '.join(EVENTS)}")
        if hasattr(callback, "state_dict") != hasattr(callback, "load_state_dict"):
            raise InputError(f"the callback {name} needs both state_dict and load_state_dict, or neither")


class Callbacks:
    """Every method is collective, unless no callback has what it calls."""

    def __init__(self, callbacks: Sequence[Any], run: Run) -> None:
        self._callbacks, self.run = callbacks, run
        seen = Counter[str]()
        self._stateful = {}
        for callback in (callback for callback in callbacks if hasattr(callback, "state_dict")):
            seen[name := type(callback).__name__] += 1
            self._stateful[f"{name} {seen[name]}"] = callback

    def call(self, event: str, *arguments: Any) -> None:
        for method in self._methods(event):
            with self.run.group.together():
                method(self.run, *arguments)

    def add_metrics(self, event: str, metrics: dict[str, Any]) -> None:
        """A callback adds metrics to its argument, or returns them. Rank 0's are logged, and replace no others."""
        for method in self._methods(event):
            with self.run.group.together() as vote:
                given = json.loads(json.dumps(metrics))
                returned = method(self.run, given)
                added = {**given, **(returned if isinstance(returned, Mapping) else {})}
                new = {name: value for name, value in added.items() if name not in metrics}
                for name in (name for name in new if event == "on_step" and name in MARKS):
                    raise InputError(f"on_step added a metric named {name}, which the trainer logs itself. Rename it")
                vote.value = _as_json(new, f"the metrics that {event} added", numbers=True)
            metrics |= json.loads(vote.values[0])

    @property
    def have_state(self) -> bool:
        return bool(self._stateful)

    def states(self) -> dict[str, str]:
        """Return rank 0's state of each callback, as JSON."""
        if not self._stateful:
            return {}
        with self.run.group.together() as vote:
            if self.run.group.rank == 0:
                vote.value = {
                    n: _as_json(c.state_dict(), f"the state of {type(c).__name__}") for n, c in self._stateful.items()
                }
        return vote.values[0]

    def load(self, states: Mapping[str, str]) -> None:
        for name in (name for name in self._stateful if name in states):
            with self.run.group.together():
                self._stateful[name].load_state_dict(json.loads(states[name]))

    def _methods(self, event: str) -> list[Any]:
        return [getattr(callback, event) for callback in self._callbacks if hasattr(callback, event)]


def _as_json(value: Any, what: str, *, numbers: bool = False) -> str:
    """With `numbers`, tensors and arrays become numbers and lists. Otherwise the value must come back as it is."""

    def plain(item: Any) -> Any:
        if numbers and hasattr(item, "tolist"):
            return item.tolist()
        raise TypeError(f"it holds a {type(item).__name__}")

    try:
        text = json.dumps(value, default=plain)
        if not numbers and not _has_text_keys(value):
            raise TypeError("it has a key that is not a string")
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{what} must be JSON data, but {error}") from None
    if len(text) > MAX_STATE_BYTES:
        raise InputError(f"{what} is over the limit of {MAX_STATE_BYTES >> 20} MiB")
    return text


def _has_text_keys(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _has_text_keys(item) for key, item in value.items())
    return not isinstance(value, list | tuple) or all(map(_has_text_keys, value))
