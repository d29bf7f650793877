"""Making a forked job's ranks time out when a test asks."""

import os

from ductile.training.watchdog import Watchdog


def hurry_on_request(folder):
    """Once `folder` has a file named after a rank's process id, that rank's waits count a thousand times as long.

    So a job can have a timeout that no busy machine reaches, and still time out as soon as a rank has been frozen.
    """

    def waited(watchdog, plain=Watchdog._waited):
        return plain(watchdog) * (1000 if (folder / str(os.getpid())).exists() else 1)

    Watchdog._waited = waited
