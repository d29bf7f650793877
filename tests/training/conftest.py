import pytest

from tests.support.runs import Runs


@pytest.fixture
def runs(ranks, tmp_path, llama):
    return Runs(ranks, tmp_path, llama)
