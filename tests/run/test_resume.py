import json
import shutil

import pytest
import torch
import yaml

import ductile
from ductile import InputError
from ductile.recipe.parser import read_recipe
from ductile.run.resume import About, review_changes
from tests.checkpoint.scenario import files_of
from tests.support import tiny
from tests.support.runs import Runs, train_here
from tests.support.toy import assert_same_bits


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("optimizer.lr=0.5", "optimizer.lr was 0.01 and is now 0.5"),
        ("seed=1", "seed was 0 and is now 1"),
        ("precision=bf16", "precision was fp32 and is now bf16"),
        ("batch.micro_rows=2", "batch.micro_rows was 1 and is now 2"),
        ("steps=3", "had 4 steps and now has 3"),
    ],
)
def test_a_changed_recipe_is_named_and_refused_unless_accepted(runs, change, message):
    runs.train_once("run", 1, stop=14)
    before = files_of(runs.folder / "run")
    with pytest.raises(InputError, match=f"{message}.*--accept-changes"):
        runs.train("run", 2, change)
    assert files_of(runs.folder / "run") == before
    said = runs.train("run", 1, change, accept=True)
    assert message in said and "Finished" in said
    assert ("only to rounding" in said) == ("micro_rows" in change)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="only oneDNN tells what the CPU has")
def test_a_bf16_run_that_moves_to_a_cpu_without_it_says_that_it_is_slow(runs, alone, monkeypatch):
    def said(has_bf16, *overrides):
        monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: has_bf16)
        return train_here(alone, runs.recipe, overrides, microbatches=1)

    assert "no bf16 matmuls" not in said(True, "precision=bf16")
    assert "no bf16 matmuls" in said(False, "precision=auto")
    assert "matmuls" not in said(False, f"output={runs.folder / 'fp32'}")


def test_a_change_that_the_saved_state_cannot_serve_is_never_accepted(runs):
    runs.train_once("run", 1, stop=14)
    with pytest.raises(InputError, match=r"cannot serve this recipe: optimizer\.name was adamw and is now muon"):
        runs.train("run", 1, "optimizer.name=muon", accept=True)
    with pytest.raises(InputError, match="and is now other/model"):
        runs.train("run", 1, "model=other/model", accept=True)


@pytest.mark.parametrize(
    "change", ["init=random", "freeze=['*norm*']", "optimizer.masters=false", "optimizer.amsgrad=true", "lora={}"]
)
def test_each_key_that_shapes_the_saved_state_is_fixed(runs, change):
    saved, now = (About(read_recipe(runs.recipe, overrides), 4, "rows", {}) for overrides in ([], [change]))
    with pytest.raises(InputError, match=f"cannot serve this recipe: {change.partition('=')[0]} was"):
        review_changes(saved, now, accept=True, same_model=True, edit=None)


def test_an_edited_data_file_is_noticed_and_a_moved_one_is_not(runs):
    runs.train("run", 2, stop=3)
    runs.train("run", 2, f"data.train={shutil.copy(runs.data, runs.folder / 'moved.jsonl')}", stop=1)
    rows = tiny.random_rows(37)
    rows[20]["input_ids"][1] -= 1
    tiny.write_rows(runs.data, rows)
    with pytest.raises(InputError, match=r"the rows of .*rows\.jsonl are not those that the run has used"):
        runs.train("run", 2)


def test_a_resume_needs_no_model_folder_keeps_what_auto_settled_and_may_be_longer(ranks, tmp_path, llama):
    runs = Runs(ranks, tmp_path, shutil.copytree(llama, tmp_path / "model"))
    (tmp_path / "model/chat_template.jinja~").write_text("an editor's backup")
    runs.train("run", 1, "precision=fp16", "threads=2", "steps=1")
    shutil.rmtree(tmp_path / "model")
    runs.train("run", 2, "precision=auto", "threads=auto", "steps=2")
    resolved = yaml.safe_load((tmp_path / "run/recipe.resolved.yaml").read_text())
    assert (resolved["precision"], resolved["threads"], len(runs.metrics("run"))) == ("fp16", 2, 2)


def test_a_resume_drops_the_metrics_after_its_checkpoint(runs):
    runs.train("unbroken", 1, "checkpoint={every_steps: 1, keep: 3}")
    shutil.copytree(runs.folder / "unbroken", runs.folder / "killed")
    history = ductile.History(runs.folder / "killed")
    assert history.all() == [history.path(2), history.path(3), history.path(4)]
    shutil.rmtree(history.path(3))
    (history.path(4) / "manifest.json").unlink()
    with (runs.folder / "killed/metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    assert "Resuming after step 2" in runs.train("killed", 3)
    assert runs.metrics("killed") == runs.metrics("unbroken")
    assert_same_bits(runs.tensors("killed"), runs.tensors("unbroken"))
    line = json.loads((runs.folder / "killed/metrics.jsonl").read_text().splitlines()[-1])
    assert list(line) == [
        "step",
        "loss",
        "grad_norm",
        "lr",
        "tokens",
        "weight",
        "all_tokens",
        "epoch",
        "seconds",
        "update_seconds",
        "peak_memory_mb",
        "mfu",
        "token_accuracy",
    ]


def test_roles_are_printed_overridden_and_saved(runs):
    said = runs.train(
        "run", 2, "optimizer={name: muon, roles: {'*.mlp.*': adamw, '*.0.mlp.up*': muon}, no_decay: ['*norm*']}", stop=1
    )
    assert "Muon: 5,396 values in model.layers.*.self_attn.q_proj.weight" in said
    assert "values in model.embed_tokens.weight" in said
    roles = ductile.Checkpoint(runs.folder / "run").manifest.optimizer.roles
    assert [name for name, role in roles.items() if role.kind == "muon" and "mlp" in name] == [
        "model.layers.0.mlp.up_proj.weight"
    ]
    assert all(role.decay == ("norm" not in name) for name, role in roles.items())
