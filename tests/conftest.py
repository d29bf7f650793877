"""Shared fixtures. They import torch themselves, so that xdist's controller, which runs no test, starts at once."""

import gc
import importlib
import os
import sys
from contextlib import nullcontext

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")
# Ranks with several threads each may outnumber the cores, and idle OpenMP threads would then spin on them.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def pytest_addoption(parser):
    parser.addoption("--nccl-on-one-gpu", action="store_true", help="let `gpu_ranks` that share a GPU try NCCL")


def pytest_sessionstart(session):
    if not session.config.pluginmanager.has_plugin("dsession"):  # which is xdist's controller
        gc.disable()  # until the end of collection, since imports make millions of objects and little garbage
        importlib.import_module("tests.gpu.interpreter")  # It chooses Triton's mode before anything imports Triton.
        importlib.import_module("tests.support.forks")  # It records the environment before any test changes it.


def pytest_collection_finish():
    gc.freeze()  # Later collections skip all that has been imported.
    gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        reasons = [mark.kwargs.get("reason") for mark in item.iter_markers("skipif")]
        if "gpu_ranks" in item.fixturenames or "needs a GPU" in reasons:
            item.add_marker("gpu")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory, pytestconfig):
    """An empty cache for tokenised data. It is set before any rank starts, so that each inherits it."""
    import huggingface_hub.constants

    os.environ.setdefault("HF_HOME", huggingface_hub.constants.HF_HOME)  # which would otherwise move with it
    os.environ["XDG_CACHE_HOME"] = str(cache := tmp_path_factory.mktemp("cache"))
    # The CPU kernels take seconds to compile, and their file is named after their source, so all runs share it.
    if hasattr(pytestconfig, "cache"):
        (cache / "ductile").mkdir()
        (cache / "ductile/kernels").symlink_to(pytestconfig.cache.mkdir("kernels"))


@pytest.fixture(scope="session")
def ranks():
    from tests.support.forks import PRELOADED
    from tests.support.ranks import RankPool

    PRELOADED.start()
    pool = RankPool()
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def simulated_ranks():
    """Ranks that each have a simulated GPU. It cannot be taken out of a process again, so they are a pool apart."""
    from tests.gpu import simulated
    from tests.support.forks import ForkServer, import_libraries
    from tests.support.ranks import RankPool

    pool = RankPool(simulated.joined, 280, ForkServer(simulated.install, import_libraries))
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def gpu_ranks(request):
    """Ranks whose `group.device` is a GPU: a real one if there is one, and otherwise simulated."""
    import torch

    from tests.gpu import cuda
    from tests.support.ranks import RankPool

    if not torch.cuda.is_available():
        return request.getfixturevalue("simulated_ranks")
    pool = RankPool(cuda.joined_as_hosts if request.config.getoption("--nccl-on-one-gpu") else cuda.joined, 280)
    request.addfinalizer(pool.close)
    return pool


@pytest.fixture(scope="session", autouse=True)
def alone():
    """This process as the only rank, with the ranks' settings, so that a reference here can match their bits."""
    import ductile

    with ductile.start("cpu") as group:
        yield group


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from tests.support import tiny

    return tiny.save_model(tmp_path_factory.mktemp("llama"), "llama", attention_dropout=0.1)


@pytest.fixture
def runs(ranks, tmp_path, llama):
    from tests.support.runs import Runs

    return Runs(ranks, tmp_path, llama)


@pytest.fixture
def hub(tmp_path_factory):
    """A mock of huggingface.co that this process uses. `hub.client.but(token=TOKEN).active()` logs in."""
    from tests.support.hub import serving

    with serving(tmp_path_factory.mktemp("hub")) as mock:
        yield mock


@pytest.fixture
def command(capsys, monkeypatch):
    """The command in this process: its exit code, standard output and standard error."""
    import torch

    from ductile.cli.main import main
    from tests.support.jobs import forking_ranks

    def ranks_for(arguments):
        may_fork = "--ranks" in arguments and not torch.cuda.is_available()
        return forking_ranks() if may_fork else nullcontext()

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["ductile", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_, ranks_for(arguments):
            main()
        return exit_.value.code, *capsys.readouterr()

    return run
