import functools
import json

import pytest
import safetensors.torch
import torch
import transformers

import ductile
from ductile import InputError, Role
from tests.models.reference import ROWS, files_in, gradients, tensors_of
from tests.support import tiny
from tests.support.sharded import whole
from tests.support.toy import assert_close, assert_same_bits

EXPERTS = {"num_experts_per_tok": 2, "tie_word_embeddings": False}
YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 16}
FAMILIES = {
    "llama": ("llama", {}),
    "llama with YaRN": ("llama", {"rope_parameters": YARN}),
    "GPT-2, which stores its matrices transposed": ("gpt2", {"resid_pdrop": 0, "attn_pdrop": 0, "embd_pdrop": 0}),
    "Gemma 2, which caps": (
        "gemma2",
        {"final_logit_softcapping": 1.5, "attn_logit_softcapping": 0.5, "sliding_window": 4},
    ),
    "Granite, which divides": ("granite", {"logits_scaling": 3.0, "embedding_multiplier": 2.0, "hidden_size": 40}),
    "Cohere, which multiplies": ("cohere", {"logit_scale": 0.3}),
    "Phi, whose head has a bias": ("phi", {"tie_word_embeddings": False, "head_dim": None, "hidden_size": 40}),
    "Mixtral, one tensor an expert": ("mixtral", {"num_local_experts": 5, **EXPERTS}),
    "GPT-OSS": ("gpt_oss", {"num_local_experts": 5, **EXPERTS}),
    "Mamba": ("mamba", {"intermediate_size": None}),
}
# Rounding can change a router's choice, and with it whole gradients. So in bf16 every token takes every expert.
BF16_FAMILIES = {name: family for name, family in FAMILIES.items() if "num_local_experts" not in family[1]} | {
    f"{kind} with every expert chosen": (kind, EXPERTS | {"num_local_experts": 3, "num_experts_per_tok": 3})
    for kind in ("mixtral", "gpt_oss")
}


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """A family's folder, with the stock model's fp32 loss and gradients."""

    @functools.cache
    def of(family):
        kind, settings = (FAMILIES | BF16_FAMILIES)[family]
        folder = tiny.save_model(tmp_path_factory.mktemp(kind), kind, **settings)
        return folder, *tiny.gradients(tiny.load_model(folder), ROWS)

    return of


# Sharding is the same for every family, so the quick tests run most families in this process.
ON_RANKS = "llama", "GPT-2, which stores its matrices transposed", "Mixtral, one tensor an expert"


@pytest.mark.parametrize(
    ("family", "world"),
    [(family, 3 if family in ON_RANKS else 1) for family in FAMILIES]
    + [pytest.param(family, 3, marks=pytest.mark.slow) for family in FAMILIES if family not in ON_RANKS],
)
def test_gradients_equal_the_stock_models_and_export_returns_the_input(alone, ranks, stock, family, world, tmp_path):
    folder, expected_loss, expected = stock(family)
    run = functools.partial(gradients, folder=folder, saving_to=tmp_path / "saved", recompute=True)
    loss, actual = ranks.run(world, run)[-1] if world > 1 else run(alone)
    assert loss == pytest.approx(expected_loss, rel=1e-6)
    assert_close(actual, expected, 1e-5)

    exported = ductile.export(tmp_path / "saved", tmp_path / "exported", shard_bytes=20_000)
    assert (exported / "model.safetensors.index.json").exists()
    assert_same_bits(files_in(exported), files_in(folder))
    with torch.no_grad():
        assert tiny.mean_loss(tiny.load_model(exported), ROWS).item() == expected_loss


@pytest.mark.parametrize("family", BF16_FAMILIES)
def test_with_the_bf16_kernels_and_a_chunked_head_gradients_are_close_to_the_stock_models(
    alone, stock, family, monkeypatch
):
    monkeypatch.delattr("ductile.nn.loss.F")  # which only the loss on full logits uses
    folder, expected_loss, expected = stock(family)
    loss, actual = gradients(alone, folder, dtype=torch.bfloat16)
    assert loss == pytest.approx(expected_loss, rel=5e-3)
    assert_close(actual, expected, 0.03 if family == "llama" else 0.05)  # transformers' own bf16 is up to 0.04 away


def test_that_comparison_notices_zeroed_queries_though_the_loss_does_not(stock):
    folder, expected_loss, expected = stock("llama")
    broken = tiny.load_model(folder)
    for layer in broken.model.layers:
        layer.self_attn.q_proj.register_forward_hook(lambda _, inputs, queries: queries * 0)
    loss, actual = tiny.gradients(broken, ROWS)
    assert loss == pytest.approx(expected_loss, rel=2e-2)
    with pytest.raises(AssertionError):
        assert_close(actual, expected, 0.5)


@pytest.mark.parametrize(
    "after_head", [lambda z: z - z.roll(1, 1), lambda z: z.mul_(2), lambda z: z[..., :], lambda z: z * z]
)
def test_maths_after_the_head_that_is_not_plainly_elementwise_falls_back_to_the_models_forward(tmp_path, after_head):
    folder = tiny.save_model(tmp_path, "llama")
    opened, stock = ductile.open_model(str(folder)), tiny.load_model(folder)
    for module in (opened.module, stock):
        module.lm_head.register_forward_hook(lambda _, inputs, logits: after_head(logits))
    model = ductile.shard(opened.module, weights=opened.weights)
    window, (ids, labels, weights) = ductile.Window(model), tensors_of(ROWS[0])
    window.backward(ductile.CausalLoss(model)(ids, labels, weights), count=ids.shape[1] - 1)
    assert_close(whole(model, window.finish().pieces), tiny.gradients(stock, ROWS[:1])[1], 1e-5)


def test_dynamic_rope_does_not_remember_which_rows_a_rank_has_seen(ranks, tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 50.0, "factor": 4.0}
    folder = tiny.save_model(tmp_path, "llama", rope_parameters=rope, max_position_embeddings=4)
    rows = [{"input_ids": list(range(3, 3 + length))} for length in (14, 6, 9, 5)]
    assert_same_bits(ranks.run(1, gradients, folder, rows)[0][1], ranks.run(4, gradients, folder, rows)[0][1])


@pytest.mark.parametrize("family", ["llama", "GPT-2, which stores its matrices transposed", "Mamba"])
def test_random_weights_are_the_same_on_any_rank_count_and_drawn_as_transformers_draws_them(
    ranks, stock, family, tmp_path
):
    folder = stock(family)[0]
    for world in (1, 3):
        ranks.run(world, gradients, folder, ROWS[:1], saving_to=tmp_path / str(world), random_seed=5)
    assert ductile.diff(tmp_path / "1", tmp_path / "3") == []
    checkpoint = ductile.Checkpoint(tmp_path / "3")
    for name, theirs in tiny.load_model(folder).named_parameters():
        ours = checkpoint.tensor(f"weights/{name}")
        assert torch.equal(ours == 0, theirs == 0), name
        assert (ours.std().item(), ours.mean().item()) == pytest.approx(
            (theirs.std().item(), theirs.mean().item()), abs=5 * theirs.std().item() / theirs.numel() ** 0.5
        ), name


def rewritten(tmp_path, change):
    folder = tiny.save_model(tmp_path, "llama")
    safetensors.torch.save_file(change(files_in(folder)), folder / "model.safetensors")
    return folder


def test_weights_saved_from_the_base_model_with_extra_keys_are_loaded(alone, tmp_path):
    def strip(tensors):
        return {key.removeprefix("model."): tensor for key, tensor in tensors.items()} | {"unused": torch.ones(1)}

    expected = gradients(alone, tiny.save_model(tmp_path / "plain", "llama"))[1]
    assert_same_bits(gradients(alone, rewritten(tmp_path / "stripped", strip))[1], expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: {k: t for k, t in tensors.items() if k != "model.norm.weight"}, "lack model.norm.weight"),
        (
            lambda tensors: tensors | {"model.norm.weight": torch.ones(3)},
            r"has the shape \(3,\), and its config needs \(38,\)",
        ),
        (lambda tensors: tensors | {"lm_head.weight": torch.ones(101, 38)}, "their weights differ"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_refused(alone, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        gradients(alone, rewritten(tmp_path, change))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "has no config.json"),
        ("{", "config.json .* cannot be used"),
        ({"model_type": "t5"}, "no causal language model"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "needs remote code"),
        ({"model_type": "llama", "quantization_config": {"quant_method": "gptq"}}, "quantised"),
        (tiny.config_of("llama").to_dict(), "pickled weights are never read"),
    ],
)
def test_a_folder_that_cannot_be_trained_is_refused(tmp_path, config, message):
    (tmp_path / "pytorch_model.bin").write_bytes(b"")
    if config:
        (tmp_path / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
    with pytest.raises(InputError, match=message):
        ductile.open_model(str(tmp_path))


@pytest.mark.parametrize(("kind", "switch"), [("bert", "is_decoder"), ("llama", "is_causal"), ("xlm", "causal")])
@pytest.mark.parametrize("random_seed", [None, 0])
def test_a_model_that_sees_later_tokens_is_refused(tmp_path, kind, switch, random_seed):
    ductile.open_model(str(tiny.save_model(tmp_path, kind, **{switch: True})), random_seed=random_seed)
    with pytest.raises(InputError, match=f"is not causal.* Set {switch} to true"):
        ductile.open_model(str(tiny.save_model(tmp_path, kind, **{switch: False})), random_seed=random_seed)


def test_random_weights_keep_what_only_a_constructor_sets(alone, tmp_path):
    folder = tiny.save_model(tmp_path, "apertus")
    opened, stock = ductile.open_model(str(folder), random_seed=0), tiny.load_model(folder).state_dict()
    model = ductile.shard(opened.module, weights=opened.weights)
    ours = whole(model) | dict(opened.module.named_buffers())
    for name in (f"model.layers.1.mlp.act_fn.{key}" for key in ("alpha_p", "alpha_n", "beta", "eps")):
        assert ours[name].item() == stock[name].item() != 0


def test_export_narrows_the_dtype_and_says_so_in_the_config(alone, llama, tmp_path):
    gradients(alone, llama, saving_to=tmp_path / "saved")
    exported = ductile.export(tmp_path / "saved", tmp_path / "exported", torch.bfloat16)
    assert_same_bits(files_in(exported), {key: tensor.bfloat16() for key, tensor in files_in(llama).items()})
    assert transformers.AutoModelForCausalLM.from_pretrained(exported).dtype == torch.bfloat16
    with pytest.raises(InputError, match="already exists"):
        ductile.export(tmp_path / "saved", exported)


def test_export_refuses_a_weight_that_overflows_fp16(alone, tmp_path):
    folder = rewritten(tmp_path / "model", lambda tensors: tensors | {"model.norm.weight": torch.full((38,), 7e4)})
    gradients(alone, folder, ROWS[:1], saving_to=tmp_path / "saved")
    with pytest.raises(InputError, match=r"model\.norm\.weight has values too large for fp16"):
        ductile.export(tmp_path / "saved", tmp_path / "exported", torch.float16)


def roles_in_first_layer(kind, **settings):
    with torch.device("meta"):
        roles = ductile.muon_roles(transformers.AutoModelForCausalLM.from_config(tiny.config_of(kind, **settings)))
    assert all(".0." in name or ".1." in name for name in roles)
    return {name.partition(".0.")[2].removesuffix(".weight"): role for name, role in roles.items() if ".0." in name}


def test_muon_gets_the_hidden_matrices_by_what_their_modules_are():
    attention = {f"self_attn.{name}_proj": Role("muon") for name in "qkvo"}
    assert roles_in_first_layer("llama") == attention | {f"mlp.{n}_proj": Role("muon") for n in ("gate", "up", "down")}
    assert set(roles_in_first_layer("gpt2").values()) == {Role("muon", transposed=True)}
    assert roles_in_first_layer("phi3", head_dim=None, hidden_size=40)["mlp.gate_up_proj"] == Role("muon", parts=2)
    assert roles_in_first_layer("mixtral", num_local_experts=5) == attention | {
        "mlp.experts.gate_up_proj": Role("muon", stack=True, parts=2),
        "mlp.experts.down_proj": Role("muon", stack=True),
    }
    fused = roles_in_first_layer("gpt_oss", num_local_experts=5)["mlp.experts.gate_up_proj"]
    assert fused == Role("muon", stack=True, transposed=True, parts=2, interleaved=True)
    assert [name for name in roles_in_first_layer("qwen2_moe", num_experts=5) if name.endswith("gate")] == []
    assert [
        name for name in roles_in_first_layer("jamba", num_experts=5, expert_layer_offset=0) if "router" in name
    ] == []
