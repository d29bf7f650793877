"""What a user gets from `pip install`: only the declared dependencies, and no checkout on the path."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from tests.support.paths import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]


def run(*arguments, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(arguments, cwd=cwd, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_a_new_environment_trains_an_example(origin, tmp_path):
    """The git URL gives the last commit, and the wheel the working tree."""
    package, bin_ = f"git+{ROOT.as_uri()}", tmp_path / "venv/bin"
    if origin == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT, cwd=tmp_path)
        (package,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    run(bin_ / "pip", "install", "--no-compile", f"torch=={torch.__version__.partition('+')[0]}", package, cwd=tmp_path)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")

    assert run(bin_ / "python", "-c", "import ductile; print(ductile.__file__)", cwd=tmp_path).startswith(str(tmp_path))
    assert "Finished 2 steps" in run(
        bin_ / "ductile", "train", "examples/chat.yaml", "steps=2", "--ranks", "2", cwd=tmp_path
    )
    assert "report.html" in run(bin_ / "ductile", "report", "runs/chat", cwd=tmp_path)
    for folder in ("venv", "runs"):  # gigabytes, which pytest would keep
        shutil.rmtree(tmp_path / folder)
