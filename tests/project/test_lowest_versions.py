"""Ductile works with the lowest version that pyproject.toml declares for each of its dependencies."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support.paths import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = "datasets", "s3"
REQUIREMENTS = [*PROJECT["dependencies"], *(line for name in EXTRAS for line in PROJECT["optional-dependencies"][name])]
TEST_TOOLS = "flask", "flask-cors", "hypothesis", "moto[s3]", "pandas", "peft", "pytest", "pytest-timeout"
# This is read before the suite moves XDG_CACHE_HOME, so that a second run finds torch's gigabytes in uv's cache.
UV_CACHE = os.environ.get("UV_CACHE_DIR") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "uv")

SUBSET = (
    "tests/test_internals.py",
    "tests/data/readers",
    "tests/recipe",
    "tests/cli/test_commands.py::test_the_offline_commands",
    "tests/checkpoint/test_object_storage.py::test_every_command_takes_urls_and_gives_what_it_gives_on_a_disk",
    "tests/models/export/test_chats.py::test_an_adapter_and_a_merged_model_stop_there_too",
    "tests/models/test_families.py::test_gradients_equal_the_stock_models_and_export_returns_the_input",
    "tests/project/lowest_version_runs.py",
)


def lowest(requirement):
    """Turn `name[extra]>=1.2,<2; marker` into `name==1.2; marker`."""
    found = re.fullmatch(r"([\w.-]+)(?:\[.*\])?>=([\d.]+)[^;]*(;.*)?", requirement)
    assert found, f"{requirement} declares no lowest version"
    return f"{found[1]}=={found[2]}{found[3] or ''}"


def run(*arguments, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "PYTEST"))}
    done = subprocess.run(arguments, cwd=cwd, env=environment | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-10_000:]
    return done.stdout


def test_every_dependency_declares_a_lowest_version():
    assert lowest("a-b[c]>=1.2,<2; os_name == 'posix'") == "a-b==1.2; os_name == 'posix'"
    assert all(map(lowest, REQUIREMENTS))


def test_the_subset_exists():
    for path, _, name in (selector.partition("::") for selector in SUBSET):
        assert f"def {name}(" in (ROOT / path).read_text() if name else (ROOT / path).exists(), (path, name)


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """The `bin` folder of a new environment. Exact pins fail where a resolver would quietly raise a version."""
    folder = tmp_path_factory.mktemp("lowest")
    (folder / "pins.txt").write_text("\n".join(map(lowest, REQUIREMENTS)))
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    run("venv/bin/pip", "install", "uv", cwd=folder)
    install = "venv/bin/uv", "pip", "install", "--python=venv", f"--cache-dir={UV_CACHE}", "--constraint=pins.txt"
    run(*install, "--editable", f"{ROOT}[{','.join(EXTRAS)}]", *TEST_TOOLS, cwd=folder)
    yield folder / "venv/bin"
    shutil.rmtree(folder)  # pytest would keep its gigabytes.


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_command_downloads_a_model_by_name_and_trains_it_on_two_ranks(programs, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    train = "train", "examples/chat.yaml", "steps=1", "data.eval=null", "logging={}", "data.max_length=96", "--ranks=2"
    assert "Finished 1 step" in run(programs / "ductile", *train, cwd=tmp_path, HF_HUB_CACHE=str(tmp_path / "hub"))
    assert "report.html" in run(programs / "ductile", "report", "runs/chat", cwd=tmp_path)
    for folder in ("hub", "runs"):
        shutil.rmtree(tmp_path / folder)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_resuming_export_lora_mixtures_data_readers_and_private_names_pass_their_tests(programs, tmp_path):
    options = "-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'pytest'}"
    run(programs / "python", "-m", "pytest", *options, *SUBSET, cwd=ROOT)
