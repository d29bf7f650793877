"""The real trainer with the GPU's kernels: the same bytes on any layout, and the gradients of plain transformers."""

from dataclasses import dataclass, field, replace

import pytest
import torch

import ductile
from ductile.data.packing import best_fit
from tests.gpu.runs import DENSE, LAYERS, MIXTURE, GpuRuns
from tests.support import tiny
from tests.support.published import WRAPPERS, save_wrapper
from tests.support.runs import assert_same_run, layout

SIZES = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
EXPERTS, PACKED_LENGTH, LORA_SCALE = 5, 24, 2
PACKED = "data.pack=true", f"data.max_length={PACKED_LENGTH}"
QLORA = f"lora={{rank: 4, alpha: {4 * LORA_SCALE}}}", "quantize=nf4"
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
LOSS_TOLERANCES = {"bf16": 4e-3, "fp16": 6e-4, "fp32": 1e-5}


@dataclass(frozen=True)
class Case:
    kind: str
    kernels: set  # that must have been launched, by their own names or their operations'
    settings: tuple = ()
    config: dict = field(default_factory=dict)
    precision: str = "bf16"
    comparable: bool = True  # with transformers, which cannot draw the same dropout or add the same extra loss


ONE_LAYER = {"num_hidden_layers": 1}  # for speed in the interpreter
QUICK = {
    "packed": Case("llama", DENSE, PACKED, ONE_LAYER),
    "mixture": Case("qwen3_moe", MIXTURE, (), ONE_LAYER),
}
WINDOWED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
SLOW = {
    "dense": Case("llama", DENSE),
    "nf4 and lora": Case("qwen3_moe", MIXTURE | {"decode_nf4"}, QLORA, ONE_LAYER),
    "recompute": Case("llama", DENSE, ("recompute=true", "keep_gathered=false")),
    "packed mixture, recompute": Case("qwen3_moe", MIXTURE, (*PACKED, "recompute=true", "keep_gathered=false")),
    "dropout": Case("llama", DENSE - {"attention"}, ("recompute=true",), {"attention_dropout": 0.1}, comparable=False),
    "lora dropout": Case("qwen3_moe", MIXTURE, (*QLORA, "lora.dropout=0.1", "recompute=true"), comparable=False),
    "dense nf4 and lora": Case("llama", DENSE | {"decode_nf4"}, (*QLORA, "lora.targets=[attention, mlp]")),
    "muon": Case("qwen3_moe", MIXTURE, ("optimizer.name=muon",), ONE_LAYER),
    "no masters": Case("llama", DENSE, ("optimizer.masters=false",)),
    "fp16": Case("qwen3_moe", MIXTURE, precision="fp16"),
    "fp32": Case("qwen3_moe", MIXTURE, precision="fp32"),
    "balancing loss": Case("mixtral", MIXTURE, ("moe.balance_loss=0.1",), comparable=False),
    "gpt-oss": Case("gpt_oss", MIXTURE - {"rotate"}, PACKED, WINDOWED),
    "deepseek-v3": Case("deepseek_v3", MIXTURE - {"rotate"}, ("moe.bias_rate=0.01",), {"head_dim": None}),
    "gemma-2": Case("gemma2", LAYERS, PACKED, WINDOWED | {"attn_logit_softcapping": 2.0}),
    "gemma-3": Case("gemma3_text", LAYERS, PACKED, WINDOWED),
    "wrapper, config overridden": Case("mistral3", DENSE, (*PACKED, "config.rope_theta=50"), ONE_LAYER),
}


def save_model(folder, kind, **config):
    if kind in WRAPPERS:
        return save_wrapper(folder, kind, **SIZES | config)
    if kind not in tiny.MIXTURES:
        return tiny.save_model(folder, kind, **SIZES | config)
    widths = {"moe_intermediate_size": 64} if "moe_intermediate_size" in tiny.MIXTURES[kind] else {}
    model = tiny.load_model(tiny.save_mixture(folder, kind, **SIZES | widths | config))
    with torch.no_grad():
        route_by_wide_margins(model)
    model.save_pretrained(folder)
    return folder


def route_by_wide_margins(model):
    """Or rounding would send a token to another expert than the reference does. The first dims of a token's embedding
    rank the experts. The routers read them, and no layer writes to them."""
    ranks = torch.rand(tiny.VOCABULARY, EXPERTS, generator=torch.Generator().manual_seed(0)).argsort(dim=1)
    model.get_input_embeddings().weight[:, :EXPERTS] = (ranks - 2) / 4
    for name, tensor in model.state_dict().items():
        if name.endswith((".gate.weight", ".router.weight")):
            tensor.copy_(torch.eye(*tensor.shape))
        elif name.endswith(("router.bias", "correction_bias")):
            tensor.zero_()
        elif name.endswith("bias") and ("o_proj" in name or "down_proj" in name):
            tensor[..., :EXPERTS] = 0
        elif name.endswith(("o_proj.weight", "down_proj.weight", "experts.down_proj")):
            transposed = model.config.model_type == "gpt_oss" and tensor.ndim == 3
            tensor.narrow(-1 if transposed else -2, 0, EXPERTS).zero_()


def prepared(pool, folder, case):
    """Two steps of four microbatches."""
    runs = GpuRuns(pool, folder, save_model(folder / "model", case.kind, **case.config))
    common = "steps=2", "batch.step_rows=4", "data.shuffle=false", "optimizer.lr=2e-3", f"precision={case.precision}"
    return runs, (*common, *case.settings)


def assert_gradients_of_transformers(runs, name, case):
    """The run has stopped after the first two microbatches of its second step, and holds their sums."""
    rows = tiny.random_rows(37)
    packs = [[index] for index in range(len(rows))]
    if PACKED[0] in case.settings:
        packs = best_fit([len(row["input_ids"]) for row in rows], PACKED_LENGTH)
    adapters = runs.tensors(name, "weights/") if QLORA[0] in case.settings else {}
    exported = ductile.export(runs.folder / name, runs.folder / "export", merge=bool(adapters))

    def plain(dtype):
        loss, found = tiny.gradients(tiny.load_model(exported, dtype), [rows[i] for pack in packs[4:6] for i in pack])
        found = {key: gradient.float() for key, gradient in found.items()}
        return loss, through_adapters(found, adapters) if adapters else found

    window = ductile.Checkpoint(runs.folder / name).manifest.window
    actual = {key: sums / (window.totals.weight * window.scale) for key, sums in runs.tensors(name, "window/").items()}
    (loss, expected), (_, rounded) = plain(torch.float32), plain(DTYPES[case.precision])
    assert window.totals.mean_loss == pytest.approx(loss, rel=LOSS_TOLERANCES[case.precision])
    # What rounding does to a model's gradients is measured on transformers itself, in the same precision.
    ours, theirs = errors(actual, expected), errors(rounded, expected)
    assert max(theirs.values()) < 0.08
    assert {key: error for key, error in ours.items() if not error <= max(2 * max(theirs.values()), 1e-5)} == {}


def errors(actual, expected):
    """Relative to each tensor's norm. One that is all rounding noise is held against the largest."""
    assert actual.keys() == expected.keys()
    floor = 1e-3 * max(tensor.norm() for tensor in expected.values())
    return {key: ((actual[key] - tensor).norm() / max(tensor.norm(), floor)).item() for key, tensor in expected.items()}


def through_adapters(gradients, adapters):
    """The chain rule, from the gradients of the merged weights W + scale B A."""
    result = {}
    for stem in {key[:-1] for key in adapters}:
        weight = stem.removesuffix("_lora_").replace(".lora_", ".weight")
        result[f"{stem}A"] = LORA_SCALE * adapters[f"{stem}B"].mT @ gradients[weight]
        result[f"{stem}B"] = LORA_SCALE * gradients[weight] @ adapters[f"{stem}A"].mT
    return result


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, id=name) for name, case in QUICK.items()]
    + [pytest.param(case, id=name, marks=[pytest.mark.slow, pytest.mark.timeout(900)]) for name, case in SLOW.items()],
)
def test_one_two_and_three_ranks_give_the_same_bytes_and_the_gradients_of_transformers(gpu_ranks, tmp_path, case):
    runs, settings = prepared(gpu_ranks, tmp_path, case)
    owners = {3: [layout(3, [0, 1, 1, 5])], 2: [layout(2, [0, 3, 5])]} if case.kind in tiny.MIXTURES else {2: [], 3: []}
    assert case.kernels <= runs.train("unbroken", 1, *settings)
    assert all(line["grad_norm"] for line in runs.metrics("unbroken"))
    assert case.kernels <= runs.train("moved", 3, *settings, *owners[3], stop=6)
    if case.comparable:
        assert_gradients_of_transformers(runs, "moved", case)
    assert case.kernels <= runs.train("moved", 2, *settings, *owners[2])
    assert_same_run(runs, "moved")


@pytest.mark.parametrize(
    ("name", "degree"),
    [
        ("packed", 2),
        *(
            pytest.param(*case, marks=[pytest.mark.slow, pytest.mark.timeout(900)])
            for case in [("mixture", 2), ("gpt-oss", 3)]
        ),
    ],
)
def test_context_ranks_give_the_gradients_of_transformers_and_keep_the_bytes(gpu_ranks, tmp_path, name, degree):
    case = (QUICK | SLOW)[name]
    runs, settings = prepared(gpu_ranks, tmp_path, case)
    settings += (f"layout.context={degree}",)
    runs.train("moved", degree, *settings, "recompute=offload", stop=6)
    assert case.kernels <= runs.ranks.noted[-1].launched  # With 2 heads, the first of 3 ranks has none.
    assert_gradients_of_transformers(runs, "moved", case)
    if name == "mixture":
        runs.train("unbroken", 2, *settings, "recompute=selective")
        runs.train("moved", 4, *settings, "layout.expert=4")
        assert_same_run(runs, "moved")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["packed", "mixture"])
def test_evaluation_and_padded_microbatches_keep_the_bytes(gpu_ranks, tmp_path, name):
    runs, settings = prepared(gpu_ranks, tmp_path, QUICK[name])
    held_out = tiny.write_rows(tmp_path / "eval.jsonl", tiny.random_rows(5, seed=1))
    settings += f"data.eval={held_out}", "batch={step_rows: 5, micro_rows: 2}"
    runs.train("unbroken", 1, *settings)
    runs.train("moved", 2, *settings, stop=4)
    runs.train("moved", 3, *settings, *[layout(3)] * (name == "mixture"))
    assert_same_run(runs, "moved")
    model = tiny.load_model(ductile.export(tmp_path / "moved", tmp_path / "export"))
    expected = tiny.mean_loss(model, tiny.random_rows(5, seed=1)).item()
    assert runs.metrics("moved")[-1]["eval_loss"] == pytest.approx(expected, rel=LOSS_TOLERANCES["bf16"])


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", ["packed", "mixture"])
def test_fixed_sums_give_the_same_bytes_on_any_replica_count(gpu_ranks, tmp_path, name):
    runs, settings = prepared(gpu_ranks, tmp_path, QUICK[name])
    launched = runs.train("unbroken", 1, *settings, "sums=fixed")
    assert "add_rounded" in launched and "add_in_order" not in launched
    runs.train("moved", 2, *settings, "layout.replicas=2", stop=5)
    runs.train("moved", 2, *settings, *[layout(2, [0, 3, 5])] * (name == "mixture"))
    assert_same_run(runs, "moved")


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["layout.replicas=2", "layout.tensor=2", "exact=false"])
@pytest.mark.parametrize("name", ["packed", "mixture"])
def test_layouts_that_add_in_another_order_agree_to_rounding(gpu_ranks, tmp_path, name, setting):
    case = replace(QUICK[name], config=ONE_LAYER | {"num_key_value_heads": 2})
    runs, settings = prepared(gpu_ranks, tmp_path, case)
    runs.train("alone", 1, *settings)
    runs.train("other", 2, *settings, setting, "sums=float", stop=6)
    if "replicas" not in setting:  # Each of those saves sums of its own.
        assert_gradients_of_transformers(runs, "other", case)
    runs.train("other", 2, *settings, setting)
    for ours, alone in zip(runs.metrics("other"), runs.metrics("alone"), strict=True):
        assert ours["loss"] == pytest.approx(alone["loss"], rel=LOSS_TOLERANCES["bf16"])
        assert ours["grad_norm"] == pytest.approx(alone["grad_norm"], rel=4e-2)
