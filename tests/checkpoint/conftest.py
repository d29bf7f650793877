import shutil

import pytest

from tests.checkpoint.scenario import train_and_save


@pytest.fixture(scope="session")
def originals(ranks, tmp_path_factory):
    """One state, in the middle of a window, as 1 to 4 ranks saved it."""
    folder = tmp_path_factory.mktemp("originals")
    for world in (1, 2, 3, 4):
        ranks.run(world, train_and_save, folder / str(world))
    return folder


@pytest.fixture
def saved(originals, tmp_path):
    """A copy of the 2-rank checkpoint, to damage."""
    return shutil.copytree(originals / "2", tmp_path / "saved")
