import pytest

from tests.support import tiny


@pytest.fixture(scope="package")
def student(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("student"), "llama")


@pytest.fixture(scope="package")
def teacher(tmp_path_factory):
    """Wider than the student, and with soft-capped logits."""
    sizes = {"hidden_size": 48, "intermediate_size": 32, "head_dim": 8, "final_logit_softcapping": 2.0}
    return tiny.save_model(tmp_path_factory.mktemp("teacher"), "gemma2", attention_dropout=0.2, **sizes)


@pytest.fixture(scope="package")
def mixture(tmp_path_factory):
    return tiny.save_mixture(tmp_path_factory.mktemp("mixture"), "qwen3_moe", attention_dropout=0.1)
