"""Finding out which ranks are blocking a job. It uses the launcher's store, since collectives no longer work."""

import json
import time
from dataclasses import dataclass
from typing import Literal

from ductile.errors import some
from ductile.transport.meeting import Meeting

SECONDS = 3.0
"""How long the ranks have to answer."""

_CALLED, _ANSWERS = "roll-call", "roll-call/answers"

State = Literal["waiting", "busy", "failed", "out of memory"]


@dataclass(frozen=True)
class RollEntry:
    rank: int
    state: State
    detail: str = ""  # where it is busy, or what went wrong


@dataclass(frozen=True)
class Blame:
    """The outcome of a roll call. `silent` lists the ranks that did not answer."""

    whom: str  # the end of a sentence such as "waited 60 s for"
    silent: tuple[int, ...] = ()
    speaker: int | None = None  # the rank that is to tell the user, if the ranks could agree on one
    shortage: str | None = None  # the detail of the first rank that ran out of memory


NO_STORE = Blame("the host of rank 0, which does not answer")


class RollCall:
    """Asks every rank what it is doing. Its methods raise, or block, if the store is gone."""

    def __init__(self, meeting: Meeting) -> None:
        # The main thread may be blocked in the store's connection, so this opens another.
        self._store = meeting.store.clone()  # type: ignore[attr-defined]
        self._world = meeting.world

    def called(self) -> bool:
        """Whether any rank has started a roll call."""
        return self._store.check([_CALLED])

    def hold(self, mine: RollEntry) -> Blame:
        """Start or join the roll call with this rank's answer, and wait for the other answers."""
        self._store.set(_CALLED, "")
        self._store.append(_ANSWERS, json.dumps([mine.rank, mine.state, mine.detail]) + "\n")
        deadline = time.monotonic() + SECONDS
        while True:
            answers = [RollEntry(*json.loads(line)) for line in self._store.get(_ANSWERS).splitlines()]
            if len(answers) >= self._world or time.monotonic() > deadline:
                return judge(answers, self._world)
            time.sleep(0.2)


def judge(answers: list[RollEntry], world: int) -> Blame:
    """Whom to blame. A busy rank is blamed only if none is dead, since any rank may be computing when another dies."""
    answers = sorted(answers, key=lambda answer: answer.rank)
    silent = tuple(sorted(set(range(world)) - {answer.rank for answer in answers}))
    speaker = answers[0].rank
    if short := [answer for answer in answers if answer.state == "out of memory"]:
        return Blame(f"rank {short[0].rank}, which ran out of memory", silent, speaker, short[0].detail)
    if silent:
        return Blame(f"{_ranks(silent)}, which {'do' if silent[1:] else 'does'} not answer", silent, speaker)
    for state, verb in (("failed", "failed with"), ("busy", "is in")):
        if found := [answer for answer in answers if answer.state == state]:
            names = _ranks(tuple(answer.rank for answer in found))
            which = f": rank {found[0].rank}" if found[1:] else ", which"
            return Blame(f"{names}{which} {verb} {found[0].detail}", (), speaker)
    return Blame("each other: all of them answer, so a connection between them is broken", (), speaker)


def _ranks(ranks: tuple[int, ...]) -> str:
    return f"rank{'s' if ranks[1:] else ''} {some(map(str, ranks), 8)}"
