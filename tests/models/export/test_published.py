"""An export is the published model with the trained tensors replaced."""

import shutil

import pytest
import torch
import yaml

import ductile
from ductile import InputError
from ductile.models.source.companions import companion_names
from tests.models.reference import files_in
from tests.support import packed, published, tiny
from tests.support.published import COMPANIONS, add_files, assert_is_the_source, config_in, files_of, save_wrapper
from tests.support.runs import Runs, train_here
from tests.support.toy import assert_same_bits

MTP = {"model.layers.3.eh_proj.weight": torch.arange(6.0).view(2, 3).bfloat16(), "mtp.table": torch.arange(5)}
AT_RATE_0 = "optimizer.lr=0"


@pytest.fixture
def train(alone, tmp_path):
    """Train a step on a model, and return the run folder. What the job printed is in `train.said`."""

    def run(model, *overrides):
        recipe = Runs(None, tmp_path, model).recipe
        run.said = train_here(alone, recipe, ["steps=1", "batch.step_rows=2", *overrides])
        if isinstance(run.said, Exception):
            raise run.said
        return tmp_path / "run"

    return run


@pytest.fixture
def deepseek(tmp_path):
    """With a multi-token prediction layer and code of its own, as DeepSeek-V3 is published."""
    folder = add_files(tiny.save_mixture(tmp_path / "model", "deepseek_v3"), COMPANIONS)
    packed.edit_weights(folder, lambda tensors: tensors.update(MTP))
    packed.edit_config(folder, num_nextn_predict_layers=1, auto_map={"AutoModelForCausalLM": "modeling_mine.Mine"})
    return folder


def forget_the_source(run):
    """Make a run's checkpoint an older one, which does not list the model's files."""
    checkpoint = ductile.Checkpoint(run)
    del checkpoint.manifest.attachments["source.json"]
    (checkpoint.folder / "manifest.json").write_bytes(checkpoint.manifest.encode())
    return run


@pytest.mark.parametrize("kind", ["mistral3", "qwen3_5", "llama4"])
def test_a_multimodal_model_comes_back_with_its_towers_under_its_own_names_and_class(train, kind, tmp_path):
    source = save_wrapper(tmp_path / "model", kind)
    exported = ductile.export(train(source, AT_RATE_0), tmp_path / "export")
    assert_is_the_source(exported, source)
    assert type(published.load_published(exported)).__name__.endswith("ForConditionalGeneration")


def test_only_the_trained_tensors_are_replaced(train, deepseek, tmp_path):
    run = train(deepseek)
    exported = ductile.export(run, tmp_path / "export", torch.float16)
    tensors, trained = files_in(exported), ductile.Checkpoint(run).tensor("weights/model.norm.weight")
    assert tensors.keys() == files_in(deepseek).keys()
    assert_same_bits({key: tensors[key] for key in MTP}, MTP)
    assert torch.equal(tensors["model.norm.weight"], trained.half()) and not trained.eq(1).any()
    assert config_in(exported) == config_in(deepseek) | {"dtype": "float16"}
    assert files_of(exported).items() >= COMPANIONS.items()


def test_experts_that_are_published_transposed_come_back_so(train, tmp_path):
    source = save_wrapper(tmp_path / "model", "qwen3_vl_moe")
    packed.edit_weights(
        source, lambda held: held.update({k: t.mT.contiguous() for k, t in held.items() if t.ndim == 3})
    )
    assert_is_the_source(ductile.export(train(source, AT_RATE_0), tmp_path / "export"), source)


def test_the_sources_shards_and_every_copy_of_a_tensor_come_back(train, llama, tmp_path):
    source = tmp_path / "model"
    tiny.load_model(llama).model.save_pretrained(source, max_shard_size=20_000)  # whose keys lack `model.`
    assert_is_the_source(ductile.export(train(source, AT_RATE_0), tmp_path / "export"), source)

    shutil.rmtree(tmp_path / "run")
    source = shutil.copytree(llama, tmp_path / "copies")
    copies = {"lm_head.weight": "model.embed_tokens.weight", "norm.weight": "model.norm.weight"}
    packed.edit_weights(source, lambda held: held.update({new: held[old].clone() for new, old in copies.items()}))
    tensors = files_in(ductile.export(train(source), tmp_path / "both"))
    assert_same_bits({new: tensors[new] for new in copies}, {new: tensors[old] for new, old in copies.items()})
    assert not any(torch.equal(tensors[key], files_in(source)[key]) for key in copies)


def test_a_frozen_weight_comes_back_unrounded(train, llama, tmp_path, caplog):
    source, key = shutil.copytree(llama, tmp_path / "model"), "model.embed_tokens.weight"
    run = train(source, "precision=bf16", "freeze=['*embed*']")
    assert torch.equal(files_in(ductile.export(run, tmp_path / "export"))[key], files_in(llama)[key])
    shutil.rmtree(source)
    assert torch.equal(
        files_in(ductile.export(run, tmp_path / "rounded"))[key], files_in(llama)[key].bfloat16().float()
    )
    assert "the frozen weights are exported as training rounded them" in caplog.text


def test_a_trained_buffer_that_the_source_lacks_is_added(train, deepseek, tmp_path):
    key = "model.layers.1.mlp.gate.e_score_correction_bias"
    packed.edit_weights(deepseek, lambda held: held.pop(key))
    assert key not in files_in(ductile.export(train(deepseek), tmp_path / "untrained"))
    shutil.rmtree(tmp_path / "run")
    assert files_in(ductile.export(train(deepseek, "moe.bias_rate=0.1"), tmp_path / "trained"))[key].any()


def test_a_merge_gives_the_towers_back_decoded_if_they_were_quantised(train, tmp_path):
    whole = save_wrapper(tmp_path / "model", "qwen3_5")
    source, twin = packed.publish(whole, tmp_path / "nf4", "nf4", lambda key, _: key.endswith("fc1.weight"))
    exported = ductile.export(train(source, "lora={}", AT_RATE_0), tmp_path / "export", merge=True)
    assert_same_bits(files_in(exported), files_in(twin))
    assert config_in(exported) == config_in(whole)


def test_a_model_with_no_untrained_tensors_needs_no_folder(train, llama, tmp_path):
    source = add_files(shutil.copytree(llama, tmp_path / "model"), COMPANIONS)
    run = train(source, AT_RATE_0)
    assert_is_the_source(ductile.export(run, tmp_path / "export"), source.rename(tmp_path / "gone"))
    assert_is_the_source(ductile.export(run, tmp_path / "again"), tmp_path / "gone")


def test_a_moved_source_is_asked_for_and_another_model_is_refused(train, deepseek, command, tmp_path):
    run, export = train(deepseek, AT_RATE_0), tmp_path / "export"
    moved = deepseek.rename(tmp_path / "moved")
    code, _, error = command("export", run, export)
    assert code == 2 and "2 untrained tensors, such as model.layers.3.eh_proj.weight" in error and "--base" in error

    other = shutil.copytree(moved, tmp_path / "other")
    packed.edit_weights(other, lambda held: held["mtp.table"].add_(1))
    with pytest.raises(InputError, match="is not the model that the run began with: its untrained tensors differ"):
        ductile.export(run, export, base=str(other))
    assert not export.exists()
    assert command("export", run, export, "--base", moved)[0] == 0
    assert_is_the_source(export, moved)

    assert command("export", run, tmp_path / "less", "--trained-only")[0] == 0
    assert files_in(tmp_path / "less").keys() == files_in(moved).keys() - MTP.keys()
    assert config_in(tmp_path / "less") == config_in(moved) | {"num_nextn_predict_layers": 0}


def test_a_resume_follows_a_moved_source_and_warns_of_one_that_is_gone(train, deepseek, tmp_path):
    train(deepseek, AT_RATE_0)
    moved = deepseek.rename(tmp_path / "moved")
    train(deepseek, AT_RATE_0, "steps=2")
    assert "An export will need the model for 2 untrained tensors" in train.said and "does not exist" in train.said
    assert_is_the_source(ductile.export(train(moved, AT_RATE_0, "steps=3"), tmp_path / "export"), moved)
    assert "An export" not in train.said


def test_large_companion_files_stay_out_of_checkpoints(train, llama, tmp_path, caplog):
    source = add_files(shutil.copytree(llama, tmp_path / "model"), {"figures/[1].png": bytes(range(256)) * 20_000})
    run = train(source, AT_RATE_0)
    assert sum(map(len, files_of(run).values())) < 1 << 20
    assert_is_the_source(ductile.export(run, tmp_path / "export"), source)
    (source / "figures/[1].png").unlink()
    assert_is_the_source(ductile.export(run, tmp_path / "again"), source)
    assert "The export lacks figures/[1].png" in caplog.text


def test_a_source_that_is_gone_is_not_needed_for_buffers_that_loaders_compute(train, llama, tmp_path):
    source, stale = shutil.copytree(llama, tmp_path / "model"), "model.layers.0.self_attn.rotary_emb.inv_freq"
    packed.edit_weights(source, lambda held: held.update({stale: torch.ones(3)}))
    assert_is_the_source(ductile.export(run := train(source, AT_RATE_0), tmp_path / "export"), source)
    shutil.rmtree(source)
    assert_is_the_source(ductile.export(run, tmp_path / "again"), llama)
    with pytest.raises(InputError, match=r"does not exist$"):
        ductile.export(run, tmp_path / "mistyped", base=str(tmp_path / "nowhere"))


def test_the_runs_data_and_links_that_lead_away_are_not_exported(train, llama, tmp_path):
    blobs, source = add_files(shutil.copytree(llama, tmp_path / "blobs"), {"LICENSE": b"free"}), tmp_path / "model"
    add_files(tmp_path, {"secret": b"key", "model/.git/config": b"token"})
    links = {path.name: path for path in blobs.iterdir()} | {"a.txt": tmp_path / "secret", "b.txt": ".git/config"}
    for name, target in links.items():
        (source / name).symlink_to(target)
    rows = tiny.write_rows(source / "rows.json", tiny.random_rows(3))
    assert_is_the_source(ductile.export(train(source, f"data.train={rows}", AT_RATE_0), tmp_path / "export"), blobs)


def test_stale_weights_secrets_data_and_runs_are_no_companions():
    companions = ["LICENSE", "encoding/encode.py", "params.json", "processor_config.json", "tokenization_kimi.py"]
    others = ["config.json", "tokenizer.json", "chat_template.jinja", "hf_quant_config.json", "adapter_config.json"]
    others += ["consolidated.safetensors", "pytorch_model.bin.index.json", "model.Q4.GGUF", "training_args.bin"]
    others += [
        "original/consolidated.00.pth",
        "original/params.json",
        "checkpoint-5/optimizer.pt",
        "checkpoint-5/a.txt",
    ]
    others += [".env", ".git/config", "docs/.token", "train.jsonl.gz", "run/recipe.resolved.yaml", "run/report.html"]
    assert companion_names([*others, *companions]) == companions


def test_a_checkpoint_that_lists_no_files_is_exported_whole_while_its_source_is_at_hand(train, tmp_path, caplog):
    source = save_wrapper(tmp_path / "model", "qwen3_5")
    packed.edit_config(source, auto_map={"AutoModel": "modeling_mine.Mine"})
    run = forget_the_source(train(source, AT_RATE_0))
    assert_is_the_source(ductile.export(run, tmp_path / "export"), source)
    moved = source.rename(tmp_path / "moved")
    assert_is_the_source(ductile.export(run, tmp_path / "named", base=str(moved)), moved)
    assert "--base" not in caplog.text

    alone = ductile.export(run, tmp_path / "alone")
    assert "For the whole model, name it with --base" in caplog.text and "auto_map" not in config_in(alone)
    assert_same_bits(published.load_published(alone).state_dict(), tiny.load_model(moved).state_dict())


def test_random_weights_promise_no_layer_that_was_not_drawn(train, deepseek, tmp_path):
    exported = ductile.export(train(deepseek, "init=random"), tmp_path / "export")
    assert config_in(exported)["num_nextn_predict_layers"] == 0 and files_of(exported).items() >= COMPANIONS.items()
    assert "from random weights" in (exported / "README.md").read_text()


def test_the_card_keeps_the_licence_and_names_no_path(train, llama, tmp_path):
    card = (
        "\N{BYTE ORDER MARK}---\r\nlicense: gemma\r\nlanguage: [no]\r\nwidget: [{text: hi}]\r\n---\r\n# Base".encode()
    )
    source = add_files(shutil.copytree(llama, tmp_path / "model"), {"README.md": card})
    exported = ductile.export(train(source), tmp_path / "export")
    _, front, body = (exported / "README.md").read_text().split("---\n")
    expected = {"license": "gemma", "language": ["no"], "library_name": "transformers", "tags": ["ductile"]}
    assert yaml.safe_load(front) == expected
    assert "| Optimizer steps | 1 |" in body and (exported / "README.base.md").read_bytes() == card
    assert [name for name, data in files_of(exported).items() if tmp_path.name.encode() in data] == []
