"""The manual's examples, run as they are written. In `make test` a tiny model stands in for the real one."""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
import yaml

import ductile
from tests.data.support import save_chat_model
from tests.support import tiny
from tests.support.paths import ROOT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGES = "first-run.md", "data.md", "report.md", "moving.md", "tokens.md"
MANUAL = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def blocks(language, *pages):
    return [
        block
        for page in pages
        for block in re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
    ]


def command_lines(*pages):
    lines = "".join(blocks("sh", *pages)).splitlines()
    return [shlex.split(line, comments=True) for line in lines if not line.startswith("pip ")]


@pytest.fixture
def clone(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def stand_in(clone):
    """A folder of the model's name is taken in its place."""
    return save_chat_model(clone / MODEL, max_position_embeddings=8192)  # the real one's context


def test_the_page_of_recipe_keys_is_what_the_schema_gives():
    script = runpy.run_path(str(ROOT / "scripts/recipe_keys.py"))
    assert script["PAGE"].read_text() == script["page"](), "run: python scripts/recipe_keys.py"


def test_the_manuals_links_lead_somewhere():
    for page in MANUAL:
        for path, heading in re.findall(r"\]\((?!http)([^)#]+)(?:#([^)]+))?\)", page.read_text()):
            assert (page.parent / path).exists(), page.name
            if heading:
                titles = re.findall(r"^#+ (.*)", (page.parent / path).read_text().lower(), re.M)
                assert heading in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_every_source_path_that_the_manual_names_exists():
    """The architecture page gives paths from the package's folder, and all pages from the repository's root."""
    architecture = (ROOT / "docs/architecture.md").read_text()
    in_package = re.findall(r"`(?!src/|tests/)([\w/]+(?:/|\.\w+))`(?!\])", architecture)
    in_package = [path for path in in_package if not path.startswith("ductile.")]  # public names, not files
    manual = "".join(page.read_text() for page in MANUAL)
    from_root = re.findall(r"[` ]((?:src|tests|scripts|benchmarks|examples|docs)/[a-z0-9_/.-]*)`", manual)
    assert in_package and from_root
    assert [path for path in in_package if not (ROOT / "src/ductile" / path).exists()] == []
    assert [path for path in from_root if not (ROOT / path).exists()] == []


def test_the_diagram_of_packages_has_import_linters_layers():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    (layers,) = (contract["layers"] for contract in contracts if contract["type"] == "layers")
    assert re.findall(r"[┌│└] (.*?)  ", blocks("text", "architecture.md")[0]) == layers


def test_the_commands_run(stand_in, command, monkeypatch, capsys):
    for program, *arguments in command_lines(*PAGES):
        if program == "python":
            monkeypatch.setattr(sys, "argv", arguments)
            runpy.run_path(arguments[0], run_name="__main__")
            assert capsys.readouterr().out.strip()
        else:
            assert command(*arguments)[::2] == (0, ""), arguments
    assert "ranks: 2 → 1" in Path("runs/chat/report.html").read_text()


def test_the_guide_from_a_base_model_to_dpo_runs(clone, command):
    base = transformers.AutoTokenizer.from_pretrained(save_chat_model(clone / "plain", None))
    base.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    name = MODEL.removesuffix("-Instruct")
    base.save_pretrained(tiny.save_model(clone / name, "llama", vocab_size=len(base), max_position_embeddings=8192))
    for _, *arguments in command_lines("post-training.md"):
        shorter = ["epochs=0.3", "precision=fp32"] * (arguments[0] == "train")
        assert command(*arguments, *shorter)[::2] == (0, ""), arguments
    assert "reward_accuracy" in Path("runs/dpo/metrics.jsonl").read_text()
    assert Path("runs/dpo/export/chat_template.jinja").exists()


def test_the_examples_of_training_from_python_run(stand_in):
    exec("".join(blocks("python", "python.md")), {})
    assert "tokens_so_far" in Path("runs/budget/metrics.jsonl").read_text()
    assert "eval_cross_entropy" in Path("runs/focal/metrics.jsonl").read_text()


@pytest.mark.parametrize(
    "recipe", blocks("yaml", *PAGES, "evaluation.md"), ids=lambda recipe: " ".join(recipe.split())[:40]
)
def test_the_recipes_train(stand_in, command, recipe, monkeypatch):
    Path("faq.csv").write_text("Asked,Reply\nWhy?,Because.\n")
    fields = yaml.safe_load((ROOT / "examples/chat.yaml").read_text()) | yaml.safe_load(recipe)
    fields.get("logging", {}).pop("wandb", None)  # which would go to the network
    Path("recipe.yaml").write_text(json.dumps(fields))
    code, out, _ = command("train", "recipe.yaml", "steps=1", "precision=fp32")
    assert (code, "step 1/1  loss" in out) == (0, True)


def test_the_rows_are_read(stand_in, command):
    Path("rows.jsonl").write_text("".join(blocks("json", *PAGES)))
    code, out, _ = command("data", "examples/chat.yaml", "data={train: rows.jsonl}")
    assert (code, "left out   none" in out) == (0, True)
    assert all(f"{shape} (" in out for shape in ("tokens", "text", "messages", "prompt_completion", "alpaca"))


def test_the_pairs_and_the_labelled_rows_are_read(stand_in, command):
    for objective, rows in zip(("reward", "classify"), blocks("jsonl", "data.md"), strict=True):
        Path("rows.jsonl").write_text(rows)
        code, out, _ = command("data", "examples/chat.yaml", "data={train: rows.jsonl}", f"objective={objective}")
        assert (code, f"rows       {len(rows.splitlines())} " in out, "left out   none" in out) == (0, True, True)


def script(group, source, folder):
    before = os.getcwd()
    os.chdir(folder)
    try:
        exec(source, {})
    finally:
        os.chdir(before)


def test_the_loop_that_replaces_fsdp2s_has_the_same_bits_on_1_and_3_ranks(stand_in, clone, ranks):
    (source,) = blocks("python", "moving.md")
    ranks.run(1, script, source, clone)
    alone = Path("runs/own-model").rename("alone")
    ranks.run(3, script, source, clone)
    assert ductile.diff(alone, "runs/own-model") == []


def test_the_librarys_first_example_runs(clone):
    data = [(torch.randn(4, 3), torch.tensor([0, 1, 1, 0]))]
    given = {"module": torch.nn.Linear(3, 2), "steps": 2, "this_ranks_microbatches": lambda step: data}
    exec(textwrap.dedent(blocks("python", "library.md")[0]), {"ductile": ductile, "torch": torch, "F": F, **given})
    assert ductile.Checkpoint("checkpoint").extra == {"step": 2}


def reduce_as_the_manual_does(group, source):
    module = torch.nn.Linear(1, 1, bias=False)
    module.weight.grad = torch.full((1, 1), 2.0**group.rank)
    exec(source, {"ductile": ductile, "group": group, "module": module, "tokens_in_my_pair": 1 + group.rank // 2})
    return module.weight.grad.item()


def test_the_reduction_example_gives_the_weighted_mean(ranks):
    assert ranks.run(4, reduce_as_the_manual_does, *blocks("python", "reduction.md")) == [5.0] * 4


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_the_first_run_gives_every_taught_answer_from_its_export_and_then_stops(clone):
    for program, *arguments in command_lines("first-run.md"):
        start = [sys.executable, "-m", "ductile"] if program == "ductile" else [sys.executable]
        said = subprocess.run([*start, *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout
        assert arguments[0] != "data" or blocks("text", "first-run.md")[0] in said
    assert said == blocks("text", "first-run.md")[-1]
    chats = [json.loads(line)["messages"] for line in Path("examples/data/chats-train.jsonl").read_text().splitlines()]
    taught = {chat[0]["content"]: chat[1]["content"] + "<|im_end|>" for chat in chats}
    answers = runpy.run_path("examples/ask.py")["answers"]
    assert answers("runs/chat/export", list(taught)) == list(taught.values())
    assert not set(answers(MODEL, list(taught))) & set(taught.values())
