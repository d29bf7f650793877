"""Joining the other ranks under a watchdog."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import NoReturn

import torch

from ductile.training.outcome import Outcome
from ductile.training.watchdog import Guard, Watchdog
from ductile.transport.group import Group
from ductile.transport.meeting import Meeting, meet
from ductile.transport.nccl import leave_failures_to_caller
from ductile.transport.process import join

# The backend's timeouts are this much longer than the watchdog's, because only the watchdog can name the late rank.
# The margin also covers slow imports before the rendezvous.
_BACKEND_MARGIN_SECONDS = 120


@dataclass(frozen=True)
class Watch:
    """The settings of a `Watchdog`, and the steps that join the ranks under one."""

    timeout: float
    grace: float
    leave: Callable[[Outcome], NoReturn]
    note: Callable[[str, str], None]

    def meet(self) -> Meeting | None:
        return meet(timedelta(seconds=self.timeout + _BACKEND_MARGIN_SECONDS))

    @contextmanager
    def join(self, meeting: Meeting | None, device: torch.device, *, exact: bool) -> Iterator[tuple[Group, Guard]]:
        """Yields this rank's group and watchdog. A hardware or network fault ends the process, through `leave`.

        Without `exact`, a GPU may use kernels that are not deterministic.
        """
        deterministic = exact or device.type == "cpu"
        if meeting is None:
            with join(None, device, deterministic=deterministic) as group:
                yield group, Guard()
            return
        leave_failures_to_caller(self.timeout + self.grace + _BACKEND_MARGIN_SECONDS)
        watchdog = Watchdog(meeting, timeout=self.timeout, grace=self.grace, leave=self.leave, note=self.note)
        with (
            closing(watchdog),
            watchdog.handling_faults(),
            join(meeting, device, deterministic=deterministic) as group,
            watchdog.handling_faults(),
            watchdog.watching_gpu(group),
            watchdog.handling_faults(),
        ):
            yield group, watchdog
