"""`ductile export --to-hub`, against a mock of the Hub."""

import pytest
import yaml

import ductile
from tests.support.hub import STRANGER, TOKEN
from tests.support.published import COMPANIONS, files_of
from tests.support.runs import Runs, train_here


@pytest.fixture(scope="module")
def run(alone, llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("uploaded")
    train_here(alone, Runs(None, folder, llama).recipe, ["steps=1", "batch.step_rows=1", "lora={}"])
    return folder / "run"


@pytest.fixture
def export(command, hub, run, tmp_path):
    def call(destination, *options, token=TOKEN):
        with hub.client.but(token=token).active():
            return command("export", run, tmp_path / destination, *options)

    return call


def uploaded(hub, name):
    return {path: data for path, data in hub.repos[name].files().items() if path != ".gitattributes"}


def test_a_new_repository_is_private_unless_asked_and_holds_the_export(export, hub, tmp_path):
    code, said, _ = export("first", "--to-hub", "tuned")
    assert (code, said.splitlines()[-1]) == (0, f"Uploaded to {hub.client.url}/me/tuned, which is private")
    assert hub.repos["me/tuned"].private and uploaded(hub, "me/tuned") == files_of(tmp_path / "first")
    assert export("second", "--to-hub", "acme/open", "--public")[1].endswith("which is public\n")
    assert not hub.repos["acme/open"].private


def test_the_path_of_a_local_base_is_not_uploaded(export, hub, llama):
    assert export("adapter", "--to-hub", "me/tuned")[0] == 0
    assert [name for name, data in uploaded(hub, "me/tuned").items() if str(llama).encode() in data] == []
    hub.publish("me/base", llama)
    export("named", "--to-hub", "me/tuned", "--base", "me/base")
    assert b'"base_model_name_or_path": "me/base"' in uploaded(hub, "me/tuned")["adapter_config.json"]


def test_a_later_export_replaces_an_earlier_one_and_keeps_other_files(export, hub, tmp_path):
    export("adapter", "--to-hub", "me/tuned")
    hub.publish("me/tuned", uploaded(hub, "me/tuned") | {"scores.txt": b"1"})
    assert export("merged", "--merge", "--to-hub", "me/tuned")[0] == 0
    assert uploaded(hub, "me/tuned") == files_of(tmp_path / "merged") | {"scores.txt": b"1"}


@pytest.mark.parametrize(
    ("options", "token", "message"),
    [
        (["--to-hub", "me/tuned"], None, "needs an account on huggingface.co"),
        (["--to-hub", "me/tuned"], "hf_expired", "refuses your token"),
        (["--to-hub", "https://huggingface.co/me/tuned"], TOKEN, "must be in the form"),
        (["--to-hub", "me/base"], TOKEN, "holds a model that Ductile did not export"),
        (["--public"], TOKEN, "--public is for the repository that --to-hub creates"),
    ],
)
def test_an_upload_that_cannot_work_is_refused_before_the_export(export, hub, llama, options, token, message, tmp_path):
    commit = hub.publish("me/base", llama)
    code, _, error = export("export", *options, token=token)
    assert code == 2 and message in error and not (tmp_path / "export").exists()
    assert {name: repo.refs["main"] for name, repo in hub.repos.items()} == {"me/base": commit}


def test_a_failed_upload_keeps_the_export_and_says_how_to_send_it(export, hub, tmp_path):
    code, _, error = export("export", "--to-hub", "acme/tuned", token=STRANGER)
    assert code == 1 and "refuses your token for that name" in error and not hub.repos
    assert f"`hf upload acme/tuned {tmp_path / 'export'} --private`" in error
    assert (tmp_path / "export/adapter_config.json").exists()


def test_a_model_from_the_hub_comes_back_with_its_files_and_is_named_in_the_card(alone, hub, llama, tmp_path):
    stale = {"pytorch_model.bin": b"old", "original/consolidated.00.pth": b"old", "original/params.json": b"{}"}
    hub.publish("acme/base", files_of(llama) | COMPANIONS | stale | {"README.md": b"---\nlicense: mit\n---\n"})
    train_here(alone, Runs(None, tmp_path, "acme/base").recipe, ["steps=1", "batch.step_rows=1"])
    files = files_of(ductile.export(tmp_path / "run", tmp_path / "export"))
    assert files.keys() == {*files_of(llama), *COMPANIONS, "README.md", "README.base.md"}
    front = yaml.safe_load(files["README.md"].split(b"---\n")[1])
    assert (front["base_model"], front["license"]) == ("acme/base", "mit")
    assert not any(name in request for name in stale for request in hub.requests)
