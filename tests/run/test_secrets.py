"""No credential in a URL is stored or shown."""

import http.server
import json
import shutil
import sys
import threading
import types
from dataclasses import replace

import pytest

import ductile
from ductile.checkpoint.manifest import MANIFEST, read_manifest
from ductile.launch.handover import handing_over, take_over
from ductile.recipe.parser import read_recipe
from ductile.training.job import Request
from tests.support import tiny
from tests.support.runs import train_here

SECRET = "hunter2"


@pytest.fixture
def url(runs):
    """Of the run's rows, on a local server that wants a signature. `part=2` picks other rows."""
    other = tiny.write_rows(runs.folder / "other.jsonl", tiny.random_rows(9, 1))

    class Signed(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            data = (other if "part=2" in self.path else runs.data).read_bytes()
            self.send_response(200 if f"sig={SECRET}" in self.path else 403)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Signed) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://me:{SECRET}@127.0.0.1:{server.server_port}/rows.jsonl?sig={SECRET}"
        server.shutdown()


def holding_it(folder):
    return [path for path in folder.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


def test_a_signed_url_is_read_never_kept_and_may_be_renewed(runs, alone, url, command):
    run = runs.folder / "run"
    assert "Stopped" in train_here(alone, runs.recipe, [f"data.train={url}", f"data.eval={url}"], microbatches=8)
    refusal = str(train_here(alone, runs.recipe, [f"data.train={url}&part=2"]))
    assert "rows.jsonl?*** are not those that the run has used" in refusal and SECRET not in refusal
    assert "Finished" in train_here(alone, runs.recipe, [f"data.train={url}-renewed"])
    for arguments in (("report", run), ("inspect", run, "--json"), ("data", runs.recipe, f"data.train={url}")):
        code, out, err = command(*arguments)
        assert code == 0 and SECRET not in out + err
    assert "***@127.0.0.1" in (run / "report.html").read_text() and holding_it(runs.folder) == []


@pytest.mark.parametrize(
    "key",
    ["model", "output", "data.train", "data.chat_template", "data.cache", "checkpoint.resume_from", "seed", "data"],
)
def test_no_refusal_shows_it(runs, alone, url, key):
    try:
        error = train_here(alone, runs.recipe, [f"{key}={url.replace('sig=', 'expired=')}"])
    except ductile.InputError as raised:
        error = raised
    assert isinstance(error, ductile.InputError) and "nter2" not in str(error)


def test_what_an_earlier_release_stored_is_not_shown_or_copied(runs, alone, url, command):
    run, new = runs.folder / "run", runs.folder / "new"
    train_here(alone, runs.recipe, [], microbatches=6)
    manifest = read_manifest(checkpoint := ductile.History(run).newest())
    extra = json.loads(json.dumps(manifest.extra).replace(str(runs.data), url))
    (checkpoint / MANIFEST).write_bytes(replace(manifest, extra=extra).encode())
    (recipe := run / "recipe.resolved.yaml").write_text(recipe.read_text().replace(str(runs.data), url))
    assert len(holding_it(run)) == 2
    for arguments in (
        ("inspect", run, "--json"),
        ("report", run, "--output", new / "page.html"),
        ("reshard", run, new / "two", "--ranks", 2),
    ):
        code, out, err = command(*arguments)
        assert code == 0 and SECRET not in out + err
    assert holding_it(new) == []
    assert "Finished" in train_here(alone, runs.recipe, [f"data.train={url}-renewed"])
    shutil.rmtree(checkpoint)
    assert holding_it(run) == []


def test_a_tracker_gets_neither_the_recipes_nor_the_command_lines(runs, url, monkeypatch):
    from ductile.training.callbacks.trackers import _TRACKERS

    seen = []

    def init(**settings):
        seen.append(repr((settings, sys.argv)))
        return types.SimpleNamespace(define_metric=lambda *_, **__: None)

    monkeypatch.setitem(sys.modules, "wandb", types.SimpleNamespace(init=init, Settings=dict))
    monkeypatch.setattr(sys, "argv", ["ductile", f"data.train={url}"])
    _TRACKERS["wandb"](read_recipe(runs.recipe, sys.argv[1:]), 0)
    assert seen[0].count("rows.jsonl?***") == 2 and SECRET not in seen[0]
    assert sys.argv == ["ductile", f"data.train={url}"]


def test_launched_ranks_get_the_whole_url_and_no_file_does(runs, url):
    request = Request(read_recipe(runs.recipe, [f"data.train={url}", f"data.eval=['{url}&part=2']"]))
    with handing_over(request) as path:
        assert holding_it(path.parent) == []
        assert take_over(Request, path).recipe.model_dump() == request.recipe.model_dump()
