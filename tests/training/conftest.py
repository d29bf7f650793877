import pytest

from tests.training.runs import Runs


@pytest.fixture
def runs(ranks, tmp_path, llama):
    return Runs(ranks, tmp_path, llama)
