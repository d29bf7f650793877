import pytest

from ductile.hub import requests
from tests.data.recipes import Project
from tests.support import tiny


@pytest.fixture(scope="package")
def retrained(tmp_path_factory):
    """The `llama` fixture with other weights and another config."""
    return tiny.save_model(tmp_path_factory.mktemp("retrained"), "llama", initializer_range=0.2)


@pytest.fixture
def project(tmp_path, hub, llama, alone, monkeypatch):
    """A recipe of two steps for the mock's `acme/llama`, whose commit is `project.commit`."""
    monkeypatch.chdir(tmp_path)
    project = Project(tmp_path, "acme/llama", alone)
    project.path.write_text(project.path.read_text().replace("steps: 1", "steps: 2"))
    project.write("rows.jsonl", *tiny.random_rows(5))
    project.commit = hub.publish("acme/llama", llama)
    return project


@pytest.fixture
def waits(monkeypatch):
    """The seconds that Ductile would have slept."""
    monkeypatch.setattr(requests, "sleep", (seconds := []).append)
    return seconds
