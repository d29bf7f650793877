import pytest

from tests.data.support import Reader, save_chat_model


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    return Reader(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="package")
def chat_model(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat"), attention_dropout=0.1)
