import pytest

from tests.data.recipes import Project
from tests.data.support import Reader, save_chat_model


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    return Reader(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="package")
def chat_model(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat"), attention_dropout=0.1)


@pytest.fixture(scope="package")
def model_of_1000_positions(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("long"), max_position_embeddings=1000)


@pytest.fixture
def project(tmp_path, model_of_1000_positions, alone, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path, model_of_1000_positions, alone)
