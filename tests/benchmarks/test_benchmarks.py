"""The benchmarks' arithmetic, checks and command, on figures made up here. Nothing is timed."""

import json
import math
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import __main__ as command
from benchmarks import cases as package
from benchmarks.cases import growth, profile, startup
from benchmarks.harness import compare, limit, results
from benchmarks.harness.case import find_cases
from benchmarks.harness.work import Work
from benchmarks.page import document
from benchmarks.page.markdown import pair

MACHINE = {"cpu": "a CPU", "cores": 2, "gpus": 0, "processor": "CPU AVX2", "versions": {"torch": "2"}}


def side(name, role, seconds, memory=100, losses=(3.0, 2.98, 2.97), options=()):
    steps = [
        {"loss": loss, "tokens": 1000, "seconds": taken, "update_seconds": taken / 10, "peak_memory_mb": memory}
        for taken, loss in zip(seconds, losses, strict=False)
    ]
    return {"name": name, "role": role, "options": [*options], "steps": steps}


def job(*sides, clock="seconds"):
    return {
        "work": {"ranks": 2, "step_rows": 8, "length": 512},
        "clock": clock,
        "limit_seconds": 1.0,
        "sides": [*sides],
    }


def dense_job():
    return job(
        side("Ductile", "ours", (9, 2, 2.5), memory=80),
        side("inexact", "inexact", (9, 1.8, 2)),
        side("slow", "kept", (9, 7, 8), memory=400),
        side("fast", "kept", (9, 5, 4)),
        side("sharded", "default", (9, 10), memory=50),
    )


def page_of(name, result, machine=MACHINE):
    """Return the page and the plot for one stored result."""
    stored = {name: {"machine": machine, "seconds": 60, "result": result}}
    return document.render(find_cases(), stored, Path("page.md")).values()


def test_the_summary_compares_with_the_fastest_peer_and_that_peers_memory():
    text, _ = page_of("dense", dense_job())
    assert "(#dense) | fast | 2.00x, 0.80x | 5.00x, 1.60x (sharded) |" in text
    assert document._shares(dense_job()) == (0.5, 0.25)


def test_exactness_is_compared_with_ductile_itself():
    assert "memory are 0.90x (**slower**), 0.80x" in " ".join(find_cases()["dense"].section(dense_job()).split())


def test_a_case_where_ductile_is_slower_says_so_beside_a_link_to_the_profile():
    text, _ = page_of("fp32", job(side("Ductile", "ours", (9, 2, 2)), side("peer", "kept", (9, 1.999, 5), memory=99)))
    summary = text.partition("## Method")[0]
    assert "| peer | 0.99x (**slower**), 1.02x | not measured |" in summary and "(#profile)" in summary


def test_ratios_are_rounded_against_ductile():
    assert [pair(1.999, 0.801), pair(1.0, 0.07), pair(1.13, 1.1)] == ["1.99x, 0.81x", "1.00x, 0.07x", "1.13x, 1.10x"]


def test_a_ratio_leaves_out_the_warm_up_and_the_steps_that_only_one_side_ran():
    ours, peer = side("Ductile", "ours", (0.1, 4, 1)), side("peer", "default", (1, 8))
    ours["steps"][2]["peak_memory_mb"] = 500
    ratio = compare.ratio(ours, peer, "seconds")
    assert (ratio.speed, ratio.memory) == (2, 1)


def test_muon_is_compared_by_the_update_alone():
    ours, peer = side("Ductile", "ours", (9, 20)), side("peer", "default", (9, 20))
    peer["steps"][1]["update_seconds"] = 8
    assert compare.against_fastest(job(ours, peer, clock="update_seconds"), *compare.PEERS).speed == 4


@pytest.mark.parametrize(
    ("mine", "theirs", "options", "fair"),
    [
        ((3.0, 2.98, 2.97), (3.001, 2.981, 2.972), (), True),
        ((3.0, 2.98, 2.5), (3.0, 2.98), (), True),  # compared at the second step
        ((3.0, 2.99, 2.98), (3.0, 3.0, 3.0), (), False),  # within 1%, but it did not train
        ((3.0, 3.0, 3.0), (3.0, 2.99, 2.98), (), False),
        ((3.0, 3.0, 3.0), (3.0, 3.0, 3.0), (), False),
        ((3.0, 2.9, 2.8), (3.0, 2.95, 2.9), (), False),
        ((3.0, 2.9, 2.8), (3.0, 2.9, math.nan), (), False),
        ((3.1, 3.0, 2.9), (3.0, 2.9, 2.8), (), False),
        ((3.1, 3.0, 2.9), (3.0, 2.9, 2.8), ("quantize=nf4",), True),
        ((3.1, 3.0, 2.9), (3.0, 3.0, 3.0), ("quantize=nf4",), False),
    ],
)
def test_the_sides_must_reach_the_same_loss_by_training(mine, theirs, options, fair):
    ours, peer = side("a", "ours", (1, 1, 1), losses=mine, options=options), side("b", "kept", (1, 1, 1), losses=theirs)
    assert (compare.loss_faults(job(ours, peer)) == []) == fair


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe", "granitemoe"])
@pytest.mark.parametrize("lora_rank", [0, 2])
def test_the_limit_counts_the_operations_that_torch_counts(model_type, lora_rank):
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    if model_type != "llama":
        sizes |= {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    ).requires_grad_(not lora_rank)
    with FlopCounterMode(display=False) as counter:
        model(inputs_embeds=torch.randn(1, 8, 16, requires_grad=True)).logits.sum().backward()
    counts = counter.get_flop_counts()["Global"]
    masked = 2 * 6 * (2 * 8 * 8 * 16) // 2  # eager attention also computes the future's half
    rotary = sum(counter.get_flop_counts().get(f"{type(model).__name__}.model.rotary_emb", {}).values())
    attention, experts = 8 * (32 + 24 + 24 + 32), 0 if model_type == "llama" else 8 * 2 * (64 + 40)
    adapters = 2 * 3 * 2 * lora_rank * (attention + experts)  # tokens x (inputs + outputs) of each projection

    matmuls = limit.step_matmuls(Work("", step_rows=3, length=8, lora_rank=lora_rank), config)
    operations = sum(matmul.flops * times for matmul, times in matmuls.items())
    assert operations == 3 * (sum(counts.values()) - masked - rotary + adapters)


def test_dpos_limit_is_a_third_more_than_training_on_its_sequences_with_the_head_on_the_answers_alone():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, vocab_size=50, num_hidden_layers=2)
    training, dpo = (
        sum(matmul.flops * times for matmul, times in count(Work("", step_rows=rows, length=12), config).items())
        for count, rows in ((limit.step_matmuls, 6), (limit.dpo_matmuls, 3))
    )
    assert 3 * dpo == 4 * (training - 6 * 3 * 6 * 16 * 50)


def test_muons_limit_counts_the_operations_of_torchs_muon():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, vocab_size=50, num_hidden_layers=2)
    matrices = [p for p in transformers.LlamaModel(config).layers.parameters() if p.ndim == 2]
    for matrix in matrices:
        matrix.grad = torch.ones_like(matrix)
    with FlopCounterMode(display=False) as counter:
        torch.optim.Muon(matrices).step()
    matmuls = limit.muon_matmuls(Work(""), config)
    assert sum(matmul.flops * times for matmul, times in matmuls.items()) == counter.get_total_flops()


def test_a_profile_gives_each_moment_to_one_kind():
    spans = [
        (0, 100, "the rest"),
        (0, 20, "aten::linear"),
        (2, 18, "aten::mm"),
        (4, 6, "aten::copy_"),
        (20, 40, "_CausalAttentionBackward"),
        (25, 35, "aten::bmm"),
        (50, 90, "optimizer"),
        (55, 60, "aten::mm"),
        (60, 70, "communication"),
    ]
    times, _ = profile.attribute(profile.Event(*span) for span in reversed(spans))
    assert [times[kind] for kind in profile.KINDS] == [16, 20, 4, 10, 30, 20]


def test_the_state_of_one_rank_is_weights_two_moments_and_a_sum(alone, llama):
    size = 4 * transformers.AutoModelForCausalLM.from_pretrained(llama).num_parameters()
    assert growth.held_bytes(alone, str(llama)) == {"weights": size, "optimizer": 2 * size, "window": size}


def test_help_imports_neither_torch_nor_transformers():
    assert startup.imported("--help") == []


@pytest.fixture
def places(tmp_path, monkeypatch):
    found = results.Places(tmp_path / "results", tmp_path / "performance.md")
    monkeypatch.setattr(results, "places", lambda quick: found)
    monkeypatch.setattr(command, "PRECISION", "bf16")
    return found


@pytest.fixture
def measuring(monkeypatch):
    """Replaces the `measure` of the named cases."""

    def use(**measures):
        cases = find_cases()
        cases |= {name: replace(cases[name], measure=measure) for name, measure in measures.items()}
        monkeypatch.setattr(command, "find_cases", lambda: cases)

    return use


def test_one_new_file_is_a_new_case_with_a_section_and_a_row_in_the_summary(places, tmp_path, monkeypatch):
    found = job(side("Ductile", "ours", (9, 2)), side("TRL", "default", (9, 8)))
    (tmp_path / "novel.py").write_text(
        "from benchmarks.harness.case import Case\n"
        "from benchmarks.page.tables import sides_table\n"
        f"CASE = Case('A novel case', 55, 1.0, lambda: {found}, sides_table, summary='new work')\n"
    )
    monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path)])
    assert command.main(["novel"]) == 0
    text = places.page.read_text()
    assert "| [new work](#a-novel-case) | TRL | 4.00x, 1.00x | the same |" in text
    assert text.index("## LoRA") < text.index("## A novel case") < text.index("## Profile")


def test_a_failing_benchmark_does_not_lose_the_others(places, measuring, capsys):
    found = job(side("Ductile", "ours", (9, 2)), side("peer", "default", (9, 8)), clock="update_seconds")
    measuring(dense=lambda: 1 / 0, muon=lambda: found)
    assert command.main(["dense", "muon"]) == 1
    assert "ZeroDivisionError" in capsys.readouterr().err
    assert json.loads((places.results / "muon.json").read_text())["result"] == found
    text = places.page.read_text()
    assert "(#muon) | peer | 4.00x, 1.00x | the same |" in text
    assert "(#dense) | not measured |" in text
    assert "## `ductile plan`\n\nNot measured" in text

    places.page.unlink()
    assert (command.main(["--page"]), places.page.read_text()) == (0, text)


def test_unequal_losses_fail_the_command_and_are_shown(places, measuring):
    found = job(side("Ductile", "ours", (9, 2)), side("peer", "default", (9, 8), losses=(3.0, 3.0)))
    measuring(muon=lambda: found)
    assert command.main(["muon"]) == 1
    assert all(words in places.page.read_text() for words in ("(**not a fair comparison**)", "This is not a fair"))


def test_without_results_the_page_is_left_alone(places):
    places.page.write_text("figures")
    assert (command.main(["--page"]), places.page.read_text()) == (1, "figures")


def test_a_quick_run_leaves_out_what_has_no_quick_form(places, measuring):
    measuring(dense=lambda: {"ran": True})
    command.main(["--quick", "dense"])
    assert results.load(places.results) == {}


def test_a_machine_without_bf16_keeps_the_results_that_need_it(places, monkeypatch, capsys):
    ran = []
    monkeypatch.setattr(command, "PRECISION", "fp32")
    monkeypatch.setattr(command, "_run", lambda name, *_: ran.append(name) or True)
    with pytest.raises(SystemExit, match="2"):
        command.main(["growth", "muon"])
    assert "muon is measured in bf16" in capsys.readouterr().err and ran == []
    command.main([])
    assert "keep their stored results: dense, muon, moe, lora, dpo, sums, rounding, mhc" in capsys.readouterr().out
    assert {"fp32", "growth"} <= set(ran) and "dense" not in ran


def test_an_unknown_name_is_refused(places):
    with pytest.raises(SystemExit, match="2"):
        command.main(["dens"])


@pytest.mark.parametrize("gpus", [0, 2])
def test_the_page_follows_the_machine(gpus):
    text, picture = page_of("dense", dense_job(), MACHINE | {"gpus": gpus})
    words = " ".join(text.partition("## GPUs")[0].split())  # That section is about `make gpu`, on any machine.
    assert {phrase in words for phrase in ("on a GPU, or", "resident size", "gloo")} == {not gpus}
    assert {phrase in words for phrase in ("2 GPUs", "allocated GPU memory", "NCCL")} == {bool(gpus)}
    assert [*ElementTree.fromstring(picture).itertext()].count("not measured") == sum(
        bool(case.summary) for case in find_cases().values()
    ) - 1
