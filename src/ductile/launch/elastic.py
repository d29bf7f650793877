"""Running under an elastic torchrun: fitting the layout to the ranks that it has, and parking the spare ones."""

import os
import re
import socket
import time
from contextlib import suppress
from dataclasses import astuple, dataclass

import psutil

from ductile.estimates.room import Room
from ductile.layout.hosts import Hosts
from ductile.parallel.buckets.keeping import rank_memory
from ductile.recipe.keys import Layout
from ductile.training.fitting.room import own_room
from ductile.training.outcome import Outcome
from ductile.transport.group import Group
from ductile.transport.meeting import Meeting

_ENDED = "ended"
_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Fit:
    """A layout that fits a rank count, and a sentence for the user if anything had to change."""

    layout: Layout
    ranks: int  # how many ranks train. The others are spares.
    notice: str | None


def launcher_is_elastic() -> bool:
    """Whether torchrun may restart or resize this job."""
    restarts = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    return "TORCHELASTIC_RUN_ID" in os.environ and (restarts or _takes_a_range_of_hosts())


def advice_on_launcher() -> str | None:
    """A warning, if torchrun is set up so that it cannot take in a new host."""
    if _takes_a_range_of_hosts() and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return "start torchrun with TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 set, or a host that joins later will hang"
    return None


def launcher_age() -> float:
    """Seconds since torchrun started, which may have been several restarts ago. Returns 0 if that is unknown."""
    with suppress(psutil.Error):
        if "TORCHELASTIC_RUN_ID" in os.environ:
            return max(0.0, time.time() - psutil.Process(os.getppid()).create_time())
    return 0.0


def _takes_a_range_of_hosts() -> bool:
    """Whether torchrun was given --nnodes MIN:MAX. It does not tell its ranks, so its command line is read."""
    options = [f"--nnodes={os.environ.get('PET_NNODES')}"]
    with suppress(psutil.Error):
        options += psutil.Process(os.getppid()).cmdline()
    return bool(re.search(r"--nnodes[= ]\d+:", " ".join(options)))


def fit_layout(asked: Layout, ranks: int) -> Fit:
    """The layout nearest to `asked` that runs on that many ranks.

    Keeps the bits: ranks are left idle before the tensor degree, the context degree or a given replica count is
    changed. `replicas: auto` stays, and is resolved for all the ranks that those degrees allow.
    """
    tensor = _largest_divisor(asked.tensor, ranks)
    context = min(asked.context, ranks // tensor)  # Any degree suits a model that takes one above 1.
    replicas = 1 if asked.replicas == "auto" else min(asked.replicas, ranks // (tensor * context))
    shards = ranks // (tensor * context * replicas) * context
    degrees = {"tensor": tensor, "context": context, "replicas": "auto" if asked.replicas == "auto" else replicas}
    layout = asked.model_copy(update=degrees)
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


def hosts_of(group: Group) -> Hosts:
    """Collective."""
    names = _host_names(group)
    return Hosts.of(names, group.gather(rank_memory(group.device, names.count(names[group.rank]))))


def room_of(group: Group) -> Room:
    """Collective. The least memory that any rank has, so that all ranks choose the same settings."""
    names = _host_names(group)
    mine = own_room(group.device, names.count(names[group.rank]))
    return Room.least([Room(*fields) for fields in group.gather(astuple(mine))])


def _host_names(group: Group) -> list[str]:
    """Collective. Each of torchrun's nodes counts as a host, even if several share a machine."""
    return group.gather(f"{socket.gethostname()} {os.environ.get('GROUP_RANK')}")


def wait_as_spare(meeting: Meeting) -> Outcome:
    """Idle until the job ends. If a spare rank exited, torchrun would take its whole host out of the job."""
    with suppress(RuntimeError):
        while not meeting.store.check([_ENDED]):
            time.sleep(_POLL_SECONDS)
        return Outcome(int(meeting.store.get(_ENDED)))
    return Outcome(1)


def dismiss_spares(meeting: Meeting, outcome: Outcome) -> None:
    """Tell the spare ranks how the job ended. Rank 0 may host the store, so it gives them time to read that."""
    with suppress(RuntimeError):
        meeting.store.set(_ENDED, str(outcome.code))
        time.sleep(4 * _POLL_SECONDS)


def _largest_divisor(number: int, limit: int) -> int:
    return next(n for n in range(min(number, limit), 0, -1) if number % n == 0)
