import os
import sys

import huggingface_hub.constants
import pytest
import torch
from hypothesis import settings

import ductile
from ductile.cli.main import main
from tests.gpu import cuda, simulated
from tests.support import tiny
from tests.support.ranks import RankPool

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--nccl-on-one-gpu", action="store_true", help="let `gpu_ranks` that share a GPU try NCCL")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        reasons = [mark.kwargs.get("reason") for mark in item.iter_markers("skipif")]
        if "gpu_ranks" in item.fixturenames or "needs a GPU" in reasons:
            item.add_marker("gpu")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """For tokenised data. Set before any rank starts, so that each inherits it."""
    os.environ.setdefault("HF_HOME", huggingface_hub.constants.HF_HOME)  # which would otherwise move with it
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def ranks():
    pool = RankPool()
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def simulated_ranks():
    """Ranks that each have a simulated GPU. It cannot be taken out of a process again, so they are a pool apart."""
    pool = RankPool(simulated.joined, deadline_seconds=280)
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def gpu_ranks(request):
    """Ranks whose `group.device` is a GPU: a real one if there is one, and otherwise simulated."""
    if not torch.cuda.is_available():
        return request.getfixturevalue("simulated_ranks")
    pool = RankPool(cuda.joined_as_hosts if request.config.getoption("--nccl-on-one-gpu") else cuda.joined, 280)
    request.addfinalizer(pool.close)
    return pool


@pytest.fixture(scope="session", autouse=True)
def alone():
    """This process as the only rank, with the ranks' settings, so that a reference here can match their bits."""
    with ductile.start("cpu") as group:
        yield group


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("llama"), "llama", attention_dropout=0.1)


@pytest.fixture
def command(capsys, monkeypatch):
    """The command in this process: its exit code, standard output and standard error."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["ductile", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            main()
        return exit_.value.code, *capsys.readouterr()

    return run
