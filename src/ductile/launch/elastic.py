"""Making do with the ranks that an elastic torchrun has."""

import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ductile.recipe.keys import Layout
from ductile.training.outcome import Outcome
from ductile.transport.meeting import Meeting

_ENDED = "ended"
_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Fit:
    layout: Layout
    ranks: int  # that train. The others are spares.
    notice: str | None


def launcher_is_elastic() -> bool:
    """Whether torchrun may start this job again, on other hosts. Of its options, it passes only the restarts on."""
    restarts = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    return "TORCHELASTIC_RUN_ID" in os.environ and (restarts or _takes_a_range_of_hosts())


def advice_on_launcher() -> str | None:
    if _takes_a_range_of_hosts() and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return "start torchrun with TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 set, or a host that joins later will hang"
    return None


def launcher_age() -> float:
    """Seconds since torchrun started, which may have been several restarts ago. 0 where that cannot be told."""
    with suppress(OSError, AttributeError):
        if "TORCHELASTIC_RUN_ID" in os.environ:
            ticks = int(Path(f"/proc/{os.getppid()}/stat").read_bytes().rpartition(b") ")[2].split()[19])
            return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return 0.0


def _takes_a_range_of_hosts() -> bool:
    options = f"--nnodes={os.environ.get('PET_NNODES')}"
    with suppress(OSError):
        options += Path(f"/proc/{os.getppid()}/cmdline").read_text(errors="replace")
    return bool(re.search(r"--nnodes[=\0]\d+:", options))


def fit_layout(asked: Layout, ranks: int) -> Fit:
    """Keeps the bits: ranks are left idle before the tensor degree or the replica count is changed."""
    tensor = _largest_divisor(asked.tensor, ranks)
    replicas = min(asked.replicas, ranks // tensor)
    shards = ranks // (tensor * replicas)
    layout = asked.model_copy(update={"tensor": tensor, "replicas": replicas})
    degree = shards if asked.expert == "all" else _largest_divisor(shards, asked.expert)
    if asked.expert != "all":
        layout = layout.model_copy(update={"expert": degree})
    if isinstance(asked.owners, dict):
        kept = {layer: edges for layer, edges in asked.owners.items() if edges == "local" or len(edges) == degree + 1}
        layout = layout.model_copy(update={"owners": kept or None})
    elif asked.owners not in (None, "balanced") and len(asked.owners) != degree + 1:
        layout = layout.model_copy(update={"owners": None})

    used = shards * tensor * replicas
    changes = [f"layout.{key} is {value}" for key, value in layout if key != "owners" and value != getattr(asked, key)]
    changes += ["the experts are split evenly"] if layout.owners != asked.owners else []
    if spares := ranks - used:
        changes.append(f"{spares} of them {'wait as spares' if spares > 1 else 'waits as a spare'}")
    return Fit(layout, used, f"To fit {ranks} rank{'s' * (ranks > 1)}, {' and '.join(changes)}." if changes else None)


def wait_as_spare(meeting: Meeting) -> Outcome:
    """A spare that left would take its host out of the job."""
    with suppress(RuntimeError):
        while not meeting.store.check([_ENDED]):
            time.sleep(_POLL_SECONDS)
        return Outcome(int(meeting.store.get(_ENDED)))
    return Outcome(1)


def dismiss_spares(meeting: Meeting, outcome: Outcome) -> None:
    """On rank 0, which may hold the store, and so waits until they have looked."""
    with suppress(RuntimeError):
        meeting.store.set(_ENDED, str(outcome.code))
        time.sleep(4 * _POLL_SECONDS)


def _largest_divisor(number: int, limit: int) -> int:
    return next(n for n in range(min(number, limit), 0, -1) if number % n == 0)
