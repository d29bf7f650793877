"""A run keeps to the commits that it began with."""

import json
import os
import shutil

import huggingface_hub
import peft
import pytest
import torch
import yaml

import ductile
from ductile import InputError
from ductile.hub import commits
from ductile.models import open as opening
from ductile.models.source.record import SourceRecord
from ductile.training import starting_point
from tests.data.support import jsonl
from tests.models.lora.peft_files import save_peft
from tests.support import tiny
from tests.support.toy import assert_same_bits


def tensors(run):
    checkpoint = ductile.Checkpoint(run)
    return {key: checkpoint.tensor(key) for key in checkpoint.stored}


def new_host(hub):
    shutil.rmtree(hub.client.home)
    shutil.rmtree(os.path.expandvars("$XDG_CACHE_HOME/ductile/digests"), ignore_errors=True)
    huggingface_hub.HfFileSystem.clear_instance_cache()


def test_revision_chooses_the_commit_and_the_run_records_it(project, hub, retrained):
    other = hub.publish("acme/llama", retrained, branch="v2")
    assert f"keeps to the commit {other} of acme/llama@v2" in project.train("revision=v2")
    project.train(f"model={retrained}", "output=local")
    assert_same_bits(tensors("run"), tensors("local"))
    assert project.saved()["commits"] == {"acme/llama@v2": other}
    resolved = project.folder / "run/recipe.resolved.yaml"
    assert yaml.safe_load(resolved.read_text())["revision"] == other

    hub.requests.clear()
    assert ductile.train(resolved, overrides=["steps=3"]).step == 3
    assert "Finished 4" in project.train("model=acme/llama@v2", "steps=4")
    assert hub.requests == []
    with pytest.raises(InputError, match=f"model was acme/llama@{other} and is now acme/llama@{project.commit}"):
        project.train("steps=5", accept_changes=True)
    with pytest.raises(InputError, match=r"`revision` is for a model on huggingface\.co"):
        project.job(f"model={retrained}", "revision=v2")


def test_a_lora_run_resumes_and_exports_on_a_new_host_after_main_has_moved(project, hub, retrained, llama):
    project.train("lora={}", f"model={llama}", "output=unbroken")
    project.train("lora={}", microbatches=1)
    hub.publish("acme/llama", retrained)
    new_host(hub)
    assert "Finished" in project.train("lora={}")
    assert_same_bits(tensors("run"), tensors("unbroken"))

    new_host(hub)
    merged, expected = (
        tiny.load_model(ductile.export(run, f"{run}-merged", merge=True)) for run in ("run", "unbroken")
    )
    assert_same_bits(merged.state_dict(), expected.state_dict())
    config = json.loads((ductile.export("run", "adapter") / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("acme/llama", project.commit)
    ids = torch.tensor([[3, 4, 5]])
    torch.testing.assert_close(peft.AutoPeftModelForCausalLM.from_pretrained("adapter")(ids).logits, merged(ids).logits)


def test_an_export_has_the_companion_files_of_the_runs_commit_and_other_weights_are_never_downloaded(project, hub):
    companions = {"LICENSE": b"terms", "code/modeling.py": b"raise SystemExit", "figure.png": bytes(5 << 20)}
    others = {"pytorch_model.bin": b"old", "original/params.json": b"{}", "original/consolidated.pth": b"old"}
    hub.publish("acme/llama", (files := hub.repos["acme/llama"].files()) | companions | others)
    project.train()
    hub.publish("acme/llama", files | {"LICENSE": b"other terms"})
    new_host(hub)
    exported = ductile.export("run", "exported")
    assert {name: (exported / name).read_bytes() for name in companions} == companions
    assert not [name for name in others if (exported / name).exists() or name in str(hub.requests)]


def test_a_lora_run_that_recorded_no_commit_finds_its_base_in_the_cache_or_is_told_it(
    project, hub, retrained, monkeypatch
):
    project.train("lora={}", "output=unbroken")
    with monkeypatch.context() as released:
        released.setattr(starting_point, "pin_recipe", lambda recipe, checkpoint: (recipe, commits.Pins({})))
        released.setattr(opening, "lasting_name", lambda model, folder: model)
        released.setattr(SourceRecord, "attached_to", lambda record, description: description)
        project.train("lora={}", microbatches=1)
    assert project.commit not in str(project.saved()) + str(ductile.Checkpoint("run").attachments())
    shutil.copytree("run", "elsewhere")
    hub.publish("acme/llama", retrained)
    ductile.open_model("acme/llama")  # Both commits are cached now.
    ductile.export("run", "merged", merge=True)
    project.train("lora={}")
    assert project.saved()["commits"] == {"acme/llama@main": project.commit}

    new_host(hub)
    with pytest.raises(InputError, match=r"another base.* owner/name@commit"):
        project.train("lora={}", "output=elsewhere")
    ductile.export("elsewhere", "told", merge=True, base=f"acme/llama@{project.commit}")
    project.train("lora={}", "output=elsewhere", f"revision={project.commit}")
    for run in ("run", "elsewhere"):
        assert_same_bits(tensors(run), tensors("unbroken"))


@pytest.mark.parametrize(
    "keys",
    [
        ("objective={name: distill, teacher: acme/second}",),
        ("objective={name: dpo, reference: acme/second}", "data.train=pairs.jsonl"),
        ("objective=dpo", "lora.adapter=acme/adapter", "data.train=pairs.jsonl"),
    ],
    ids=["teacher", "reference", "adapter"],
)
def test_a_second_model_or_an_adapter_stays_at_its_commit(project, hub, llama, retrained, keys):
    from tests.data.support import save_chat_model

    first, second = (save_chat_model(project.folder / str(n), initializer_range=n) for n in (0.1, 0.2))
    project.write("pairs.jsonl", *({"prompt": "hi", "chosen": " yes" * n, "rejected": " no"} for n in (1, 2)))
    hub.publish("acme/llama", first)
    hub.publish("acme/second", second)
    hub.publish("acme/adapter", save_peft(first, project.folder / "adapter", target_modules=["q_proj"]))
    project.train(*keys, "output=unbroken")
    project.train(*keys, microbatches=1)
    hub.publish("acme/llama", second)
    hub.publish("acme/second", first)
    hub.publish("acme/adapter", save_peft(first, project.folder / "newer", target_modules=["v_proj"]))
    new_host(hub)
    project.train(*keys)
    assert_same_bits(tensors("run"), tensors("unbroken"))
    assert len(project.saved()["commits"]) == 2


@pytest.mark.parametrize(
    "source", ["path: 'hf://datasets/acme/rows/data/*.jsonl'", "path: acme/rows, format: datasets"], ids=["url", "name"]
)
def test_data_stays_at_its_commit_until_the_recipe_names_another(project, hub, source):
    import datasets  # noqa: F401

    hub.publish("datasets/acme/rows", {"data/train-0.jsonl": (project.folder / "rows.jsonl").read_text()})
    project.train("output=unbroken")
    with hub.client.active():
        project.train(f"data.train={{{source}}}", microbatches=1)
        newer = hub.publish("datasets/acme/rows", {"data/train-1.jsonl": jsonl(*tiny.random_rows(3, 1))})
        new_host(hub)
        assert "rows 5," in project.shown(f"data.train={{{source}}}")
        project.train(f"data.train={{{source}}}")
        assert_same_bits(tensors("run"), tensors("unbroken"))
        moved = f"data.train={{{source}, revision: '{newer}'}}", "steps=3"
        with pytest.raises(InputError, match="are not those that the run has used"):
            project.train(*moved)
        assert "3 rows" in project.train(*moved, accept_changes=True)


def test_offline_a_data_set_is_never_taken_at_another_commit(project, hub):
    import datasets  # noqa: F401

    older, newer = (hub.publish("datasets/acme/rows", {"train.jsonl": jsonl(*tiny.random_rows(n))}) for n in (2, 3))
    source = "data.train={{path: acme/rows, format: datasets, revision: '{}'}}"
    with hub.client.active():
        project.job(source.format("main"))
    with hub.client.but(offline=True).active():
        assert len(project.job(source.format("main")).train.rows) == 3
        with pytest.raises(InputError, match=f"the cached copy is of the commit {newer}"):
            project.job(source.format(older))
    with pytest.raises(InputError, match=r"`revision` is for data on huggingface\.co"):
        project.job("data.train={path: rows.jsonl, revision: v1}")
