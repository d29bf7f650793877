"""One rank of a host asks the Hub and downloads."""

import os
import tempfile
from collections import Counter
from unittest import mock

import pytest

from ductile import InputError
from tests.support.runs import assert_same_run, train_here


def train_on_hosts(group, clients, recipe, overrides):
    """Each client is a host, with its own name and caches, and the ranks are dealt out to them in turn."""
    client = clients[group.rank % len(clients)]
    if "format: datasets" in str(overrides):
        import datasets  # noqa: F401
    with (
        client.active(),
        mock.patch("socket.gethostname", lambda: client.home.name),
        mock.patch.dict(os.environ, XDG_CACHE_HOME=str(client.home)),
        mock.patch.object(tempfile, "tempdir", str(recipe.parent / "tmp")),
    ):
        return train_here(group, recipe, overrides)


@pytest.fixture
def train(runs, hub, llama):
    """Train on new hosts, and return each rank's result and the requests that the Hub got."""
    hub.publish("acme/llama", llama)
    hub.publish("datasets/acme/rows", {"train.jsonl": runs.data.read_bytes()})
    (runs.folder / "tmp").mkdir()

    def run(name, world, hosts, *overrides):
        clients = [hub.client.but(home=hub.client.home / f"{name}-{host}") for host in range(hosts)]
        overrides = "model=acme/llama", f"output={runs.folder / name}", "steps=1", *overrides
        hub.requests.clear()
        results = runs.ranks.run(world, train_on_hosts, clients, runs.recipe, overrides)
        assert not list(runs.folder.glob("tmp/ductile-*"))
        return results, Counter(hub.requests)

    return run


@pytest.mark.parametrize(
    "source",
    ["hf://datasets/acme/rows", pytest.param("{path: acme/rows, format: datasets}", marks=pytest.mark.slow)],
    ids=["url", "name"],
)
def test_each_host_downloads_once_and_the_bits_are_those_of_one_rank(train, runs, source):
    _, alone = train("unbroken", 1, 1, f"data.train={source}")
    _, together = train("spread", 4, 2, f"data.train={source}")
    assert_same_run(runs, "spread")
    once = [line for line in alone if "/resolve/" in line or "/models/" in line or line.endswith("/main")]
    assert any(line.endswith("train.jsonl") for line in once) and any(line.endswith("safetensors") for line in once)
    assert {line: together[line] for line in once} == {line: 2 * alone[line] for line in once}
    assert together.total() <= 2 * (alone.total() + 3)  # A rank that takes over from another has cached no listing.


def test_a_refusal_is_asked_for_once_and_is_the_same_on_every_rank(train):
    results, requests = train("run", 3, 1, "model=acme/lama")
    assert {type(result) for result in results} == {InputError} and len(set(map(str, results))) == 1
    assert str(results[0]).startswith("the model acme/lama is not a folder") and requests.total() == 1
