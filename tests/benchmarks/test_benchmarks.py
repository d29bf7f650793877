"""The benchmarks' arithmetic, checks and command, on figures made up here. Nothing is timed."""

import json
import math
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import __main__ as command
from benchmarks import compare, dense, growth, limit, muon, page, profile, results, startup
from benchmarks.common import Work
from benchmarks.targets import TARGETS, judge

DENSE, MUON, *_, EXACT = TARGETS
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


def test_a_target_is_judged_by_the_fastest_peer_with_that_peers_memory():
    verdict = judge(DENSE, dense_job())
    assert (verdict.fastest.other["name"], verdict.fastest.speed, verdict.fastest.memory) == ("fast", 2.0, 0.8)
    assert (verdict.default.speed, verdict.default.memory) == (5.0, 1.6)
    assert (verdict.share, verdict.other_share, verdict.misses) == (0.5, 0.25, ())


def test_exactness_is_judged_against_ductile_itself_and_by_speed_alone():
    verdict = judge(EXACT, dense_job())
    assert (verdict.fastest.speed, verdict.default, verdict.misses) == (0.9, None, ("speed",))


@pytest.mark.parametrize(
    ("peer", "misses"),
    [
        (side("peer", "kept", (9, 3.99, 5)), ("speed",)),
        (side("peer", "default", (9, 4, 5), memory=99), ("memory",)),
        (side("peer", "kept", (9, 4, 5), losses=(3.0, 3.0, 3.0)), ("loss",)),
    ],
)
def test_a_miss_is_named(peer, misses):
    assert judge(DENSE, job(side("Ductile", "ours", (9, 2, 2), memory=80), peer)).misses == misses


def test_a_ratio_leaves_out_the_warm_up_and_the_steps_that_only_one_side_ran():
    ours, peer = side("Ductile", "ours", (0.1, 4, 1)), side("peer", "default", (1, 8))
    ours["steps"][2]["peak_memory_mb"] = 500
    ratio = compare.ratio(ours, peer, "seconds")
    assert (ratio.speed, ratio.memory) == (2, 1)


def test_muon_is_judged_by_the_update_alone():
    ours, peer = side("Ductile", "ours", (9, 20)), side("peer", "default", (9, 20))
    peer["steps"][1]["update_seconds"] = 8
    assert judge(MUON, job(ours, peer, clock="update_seconds")).fastest.speed == 4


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

    products = limit.step_products(Work("", step_rows=3, length=8, lora_rank=lora_rank), config)
    operations = sum(product.operations * times for product, times in products.items())
    assert operations == 3 * (sum(counts.values()) - masked - rotary + adapters)


def test_muons_limit_counts_the_operations_of_torchs_muon():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, vocab_size=50, num_hidden_layers=2)
    matrices = [p for p in transformers.LlamaModel(config).layers.parameters() if p.ndim == 2]
    for matrix in matrices:
        matrix.grad = torch.ones_like(matrix)
    with FlopCounterMode(display=False) as counter:
        torch.optim.Muon(matrices).step()
    products = limit.muon_products(config)
    assert sum(product.operations * times for product, times in products.items()) == counter.get_total_flops()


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


def test_a_failing_benchmark_does_not_lose_the_others(places, monkeypatch, capsys):
    monkeypatch.setattr(dense, "measure", lambda: 1 / 0)
    found = job(side("Ductile", "ours", (9, 2)), side("peer", "default", (9, 8)), clock="update_seconds")
    monkeypatch.setattr(muon, "measure", lambda: found)
    assert command.main(["dense", "muon"]) == 1
    assert "ZeroDivisionError" in capsys.readouterr().err
    assert json.loads((places.results / "muon.json").read_text())["result"] == found
    text = places.page.read_text()
    assert "| its Muon update | 4x, 1x | yes | peer | 4.00x, 1.00x | the same |" in text
    assert "| SmolLM2-135M, full training | 2x, 0.8x | not measured |" in text
    assert "## `ductile plan`\n\nNot measured" in text

    places.page.unlink()
    assert (command.main(["--page"]), places.page.read_text()) == (0, text)


def test_unequal_losses_fail_the_command_and_are_shown(places, monkeypatch):
    found = job(side("Ductile", "ours", (9, 2)), side("peer", "default", (9, 8), losses=(3.0, 3.0)))
    monkeypatch.setattr(muon, "measure", lambda: found)
    assert command.main(["muon"]) == 1
    assert all(words in places.page.read_text() for words in ("**no**: loss", "no fair comparison"))


def test_without_results_the_page_is_left_alone(places):
    places.page.write_text("figures")
    assert (command.main(["--page"]), places.page.read_text()) == (1, "figures")


def test_a_quick_run_leaves_out_what_has_no_quick_form(places, monkeypatch):
    monkeypatch.setattr(command, "import_module", lambda name: SimpleNamespace(measure=lambda: {"ran": True}))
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
    assert "keep their stored results: dense, muon, moe, lora, mhc" in capsys.readouterr().out
    assert {"fp32", "growth"} <= set(ran) and "dense" not in ran


def test_an_unknown_name_is_refused(places):
    with pytest.raises(SystemExit, match="2"):
        command.main(["dens"])


@pytest.mark.parametrize("gpus", [0, 2])
def test_the_page_follows_the_machine(gpus, tmp_path):
    stored = {"dense": {"machine": MACHINE | {"gpus": gpus}, "seconds": 60, "result": dense_job()}}
    text, picture = page.render(stored, tmp_path / "page.md").values()
    words = " ".join(text.partition("## GPUs")[0].split())  # That section is about `make gpu`, on any machine.
    assert {phrase in words for phrase in ("on a GPU, or", "resident size", "gloo")} == {not gpus}
    assert {phrase in words for phrase in ("2 GPUs", "allocated GPU memory", "NCCL")} == {bool(gpus)}
    assert [*ElementTree.fromstring(picture).itertext()].count("not measured") == 3
