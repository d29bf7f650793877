import shutil

import pytest

import ductile
from ductile import InputError
from tests.support import packed, tiny
from tests.support.runs import Runs, assert_same_run, layout, slow_except

LORA = "lora={rank: 3, dropout: 0.1, targets: [attention, gate_proj, up_proj, down_proj]}"
SHORT = "steps=2", "batch.step_rows=4"
EVALUATION = tiny.random_rows(5, 1)


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """Each kind's model, and the recipe keys that go with it."""
    folder = tmp_path_factory.mktemp("bases")
    plain = tiny.save_mixture(folder / "plain", "qwen3_moe")  # an expert's down is 13 1/16 blocks of NF4
    even = tiny.save_mixture(folder / "even", "qwen3_moe", **packed.AWQ_SIZES)

    def some(key, tensor):
        return packed.is_hidden(key, tensor) and "layers.0" in key and "down_proj" not in key

    return {
        "floating": (plain, ()),
        "nf4": (plain, ("quantize=nf4",)),
        "published nf4": (packed.publish(plain, folder / "nf4", "nf4", compress_statistics=True)[0], ()),
        "awq": (packed.publish(even, folder / "awq", "awq")[0], ()),
        "mixed": (
            packed.publish(even, folder / "mixed", "awq", some)[0],
            ("quantize={all: nf4, 1.*.gate_up_proj: none}",),
        ),
    }


KINDS = {
    "fp32": ("floating", "precision=fp32"),
    "fp32 adapters in bf16": ("floating", "precision=bf16", "lora.dtype=fp32"),
    "nf4 with muon": ("nf4", "precision=fp32", "optimizer.name=muon", "lora.targets=all"),
    "nf4 in bf16": ("nf4", "precision=bf16", "moe.balance_loss=0.1"),
    "published nf4": ("published nf4", "precision=fp32", "lora.targets=attention"),
    "awq": ("awq", "precision=fp32"),
    "awq in bf16": ("awq", "precision=bf16", "lora.targets=experts"),
    "mixed": ("mixed", "precision=fp32", "lora.rslora=true"),
}


def with_an_unbroken_run(ranks, folder, bases, kind):
    base, *settings = KINDS[kind]
    model, keys = bases[base]
    runs, settings = Runs(ranks, folder, model), (LORA, *keys, *settings, "steps=3", "batch.step_rows=3")
    runs.train_once("unbroken", 1, *settings)
    assert all(tensor.any() for tensor in runs.tensors("unbroken").values())
    return runs, settings


@pytest.mark.parametrize(
    ("kind",),
    slow_except(list(zip(["fp32 adapters in bf16", "nf4 with muon", "awq in bf16"])), zip(KINDS)),
)
def test_three_owners_of_which_one_is_empty_give_the_same_bits(ranks, tmp_path, bases, kind):
    runs, settings = with_an_unbroken_run(ranks, tmp_path, bases, kind)
    runs.train("empty", 3, *settings, layout(3, [0, 1, 1, 5]))
    assert_same_run(runs, "empty")


@pytest.mark.parametrize(("kind",), slow_except([("nf4 in bf16",), ("mixed",)], zip(KINDS)))
def test_a_mid_window_move_to_other_ranks_and_owners_gives_the_same_bits(ranks, tmp_path, bases, kind):
    runs, settings = with_an_unbroken_run(ranks, tmp_path, bases, kind)
    runs.train("moved", 4, *settings, layout(2, "{0: local, 1: [0, 3, 5]}"), "recompute=true", stop=5)
    runs.train("moved", 2, *settings, "keep_gathered=false", stop=2)
    resharded = ductile.reshard(tmp_path / "moved", tmp_path / "resharded", 5)
    assert ductile.diff(resharded, tmp_path / "moved") == []
    runs.train("moved", 2, *settings, layout(2, [0, 3, 5]))
    assert_same_run(runs, "moved")
    assert ductile.diff(tmp_path / "moved", tmp_path / "unbroken") == []


def test_a_mixed_model_says_what_is_of_which_kind(ranks, tmp_path, bases):
    said = Runs(ranks, tmp_path, bases["mixed"][0]).train("run", 1, "lora={}", *bases["mixed"][1], stop=0)
    assert "AWQ: 6,912 weights" in said and "NF4: 6,912 weights" in said and "LoRA of rank 8" in said


def test_all_tokens_on_one_owner_with_only_expert_adapters_and_recompute(ranks, tmp_path):
    model = tiny.save_mixture(tmp_path / "model", "gpt_oss")
    packed.edit_weights(model, lambda held: [t[:2].add_(99) for key, t in held.items() if key.endswith("router.bias")])
    runs, settings = Runs(ranks, tmp_path, model), ("lora.targets=experts", "quantize=nf4", "steps=2")
    runs.train("unbroken", 1, *settings)
    runs.train("owners", 3, *settings, layout(3, [0, 2, 4, 5]), "recompute=true")
    assert_same_run(runs, "owners")
    assert runs.metrics("owners")[0]["expert_load"]["0"][2:] == [0, 0, 0]


def test_a_checkpoint_has_no_base_weight_and_follows_a_moved_base_but_refuses_another(ranks, tmp_path, bases):
    runs = Runs(ranks, tmp_path, shutil.copytree(bases["nf4"][0], tmp_path / "base"))
    settings = LORA, "quantize=nf4", "optimizer.no_decay=['*norm*']", *SHORT
    runs.train("unbroken", 1, *settings)
    runs.train("run", 2, *settings, stop=5)
    keys = ductile.Checkpoint(tmp_path / "run").keys()
    assert {key.partition("/")[0] for key in keys} == {"weights", "optimizer", "window"}
    assert all(key.endswith(("lora_A", "lora_B")) for key in keys)

    other = shutil.copytree(tmp_path / "base", tmp_path / "other")
    packed.edit_weights(other, lambda held: held["model.layers.1.mlp.experts.4.down_proj.weight"][3, 3].add_(1))
    before = {path: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}
    for model in (other, bases["published nf4"][0]):
        with pytest.raises(InputError, match="trained on another base"):
            runs.train("run", 3, *settings, f"model={model}", layout(3), accept=True)
    for change in ("lora.rank=4", "quantize=null", "precision=bf16"):
        with pytest.raises(InputError, match="the saved state cannot serve this recipe"):
            runs.train("run", 1, *settings, change, accept=True)
    assert before == {path: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}
    runs.train("run", 3, *settings, f"model={(tmp_path / 'base').rename(tmp_path / 'moved')}")
    assert_same_run(runs, "run")


def test_a_run_starts_from_its_own_export_which_a_resume_no_longer_needs(runs):
    common = *SHORT, f"data.eval={tiny.write_rows(runs.folder / 'eval.jsonl', EVALUATION)}"
    runs.train("first", 1, "lora.targets=all", *common)
    adapter = ductile.export(runs.folder / "first", runs.folder / "adapter")
    settings = f"lora.adapter={adapter}", "optimizer.lr=0", *common
    runs.train("second", 2, *settings, stop=3)
    shutil.rmtree(adapter)
    runs.train("second", 3, *settings)
    assert runs.metrics("second")[-1]["eval_loss"] == runs.metrics("first")[-1]["eval_loss"]


def test_a_random_base_is_drawn_again_at_a_resume_and_for_a_merge(runs):
    settings = "init=random", "seed=3", "lora={}", "quantize=nf4", *SHORT
    settings += (f"data.eval={tiny.write_rows(runs.folder / 'eval.jsonl', EVALUATION)}",)
    runs.train("run", 2, *settings, stop=3)
    runs.train("run", 3, *settings)
    with pytest.raises(InputError, match="drawn at random"):
        ductile.export(runs.folder / "run", runs.folder / "merged")
    merged = tiny.load_model(ductile.export(runs.folder / "run", runs.folder / "merged", merge=True))
    assert tiny.mean_loss(merged, EVALUATION).item() == pytest.approx(runs.metrics("run")[-1]["eval_loss"], 1e-5)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("floating", ["quantize=nf4"], "`quantize` needs `lora`"),
        ("awq", [], "is quantised, so it needs `lora`"),
        ("floating", ["lora={}", "quantize=int8"], "quantize: 'int8' is not supported"),
        ("floating", ["lora={}", "freeze=['*']"], "already freezes"),
        ("floating", ["lora.targets=[]"], "lora.targets is"),
        ("floating", ["lora.r=4"], "unknown key lora.r. Did you mean lora.rank"),
        ("floating", ["lora.adapter=./nowhere"], "the adapter folder ./nowhere does not exist"),
    ],
)
def test_recipes_that_cannot_work_are_refused_before_anything_is_written(
    ranks, tmp_path, bases, kind, settings, message
):
    with pytest.raises(InputError, match=message):
        Runs(ranks, tmp_path, bases[kind][0]).train("run", 2, *settings)
    assert not (tmp_path / "run").exists()
