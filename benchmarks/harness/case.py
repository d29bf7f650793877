"""What a case is, and how the cases are found."""

import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

Result = dict[str, Any]


@dataclass(frozen=True)
class Case:
    """A benchmark. Each module under `cases/` defines one as `CASE`, and the module's name is the benchmark's."""

    heading: str
    position: int  # Cases run, and appear on the page, in this order.
    minutes: float  # on 2 idle cores
    measure: Callable[..., Result]  # Returns JSON data. If it takes `quick`, the case has a tiny form.
    section: Callable[[Result], str]  # Returns the markdown under the heading.
    faults: Callable[[Result], list[str]] = lambda result: []  # Returns the reasons why a comparison is unfair.
    needs_bf16: bool = False  # Without bf16 instructions it would take hours, and time only torch's fallback.
    summary: str | None = None  # The label of a training case in the page's summary and plot.

    @property
    def has_quick_form(self) -> bool:
        return "quick" in inspect.signature(self.measure).parameters


def find_cases() -> dict[str, Case]:
    """Import every case, and return them by name, in the page's order."""
    package = import_module("benchmarks.cases")
    modules = [found.name for found in pkgutil.walk_packages(package.__path__, "benchmarks.cases.") if not found.ispkg]
    cases = {name.rpartition(".")[2]: import_module(name).CASE for name in modules}
    return dict(sorted(cases.items(), key=lambda item: item[1].position))
