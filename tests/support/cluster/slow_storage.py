"""Storage on which a shard file takes long to sync, in every process of a job, including those that it starts."""

import os
import runpy
import sys
from functools import partial

_SITECUSTOMIZE = """
import os, time

def fsync(descriptor, plain=os.fsync):
    started = time.monotonic()
    if "shard-" in os.readlink(f"/proc/self/fd/{{descriptor}}"):
        while os.path.exists({slow!r}) and time.monotonic() < started + {seconds}:
            time.sleep(0.02)
    plain(descriptor)

os.fsync = fsync
"""


class SlowStorage:
    """Each shard file takes `seconds`, until `speed_up` is called."""

    def __init__(self, folder, seconds=1e9):
        self._folder = folder / "slow-storage"
        self._folder.mkdir()
        self._slow = self._folder / "slow"
        self.slow_down()
        (self._folder / "sitecustomize.py").write_text(_SITECUSTOMIZE.format(slow=str(self._slow), seconds=seconds))
        self.environment = {"PYTHONPATH": os.pathsep.join([str(self._folder), *sys.path])}  # for a new interpreter
        self.plant = partial(_plant, self._folder)  # for a fork

    def slow_down(self):
        self._slow.touch()

    def speed_up(self):
        self._slow.unlink(missing_ok=True)


def _plant(folder):
    sys.path.insert(0, str(folder))
    runpy.run_path(folder / "sitecustomize.py")
