"""A real death, with GPU ranks that are blocked, is in tests/launch/test_gpu_faults.py."""

import threading
import time

from ductile.transport.lifeline import Lifeline


def _one_rank_leaves(group):
    lifeline = Lifeline(group)
    time.sleep(0.2)
    before = lifeline.lost_at
    group.gather(None)
    if group.rank == 1:
        lifeline.close()
    while group.rank == 2 and lifeline.lost_at is None:
        time.sleep(0.01)
    noticed = lifeline.lost_at is not None
    group.gather(None)
    if group.rank != 1:
        lifeline.close()
    return before, noticed, [thread for thread in threading.enumerate() if "lifeline" in thread.name]


def test_the_next_rank_notices_a_closed_connection_and_closing_ends_the_thread(ranks):
    assert ranks.run(3, _one_rank_leaves) == [(None, False, []), (None, True, []), (None, True, [])]
