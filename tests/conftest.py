import pytest
from hypothesis import settings

import ductile
from tests import tiny
from tests.ranks import RankPool

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def ranks():
    pool = RankPool()
    yield pool
    pool.close()


@pytest.fixture(scope="session", autouse=True)
def alone():
    """This process as the only rank, with the ranks' settings, so that a reference here can match their bits."""
    with ductile.start("cpu") as group:
        yield group


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("llama"), "llama", attention_dropout=0.1)
