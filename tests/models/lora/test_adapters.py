"""LoRA on floating and packed transformers models, against real PEFT on the decoded weights."""

import json

import peft
import pytest
import safetensors.torch
import torch
import transformers

import ductile
from ductile import InputError, Lora, StateError
from tests.models.lora.on_ranks import run_and_save, shard_opened, words_of
from tests.models.lora.peft_files import save_peft
from tests.models.reference import ROWS, files_in
from tests.support import packed, tiny
from tests.support.toy import assert_close, assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
IDS = torch.tensor([ROWS[0]["input_ids"]])
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def in_peft(base, adapter):
    model = base if isinstance(base, torch.nn.Module) else tiny.load_model(base)
    return peft.PeftModel.from_pretrained(model, adapter, is_trainable=True).eval()


def assert_equals_peft(out, loss, twin, adapter=None):
    """The loss, the gradients if the adapter is PEFT's own, the exported adapter, and the merged model."""
    exported = ductile.export(out / "adapters", out / "exported")
    reference = in_peft(twin, adapter or exported)
    expected_loss, expected = tiny.gradients(reference, ROWS)
    assert loss == pytest.approx(expected_loss, rel=1e-6)
    if adapter:
        assert_same_bits(files_in(exported), files_in(adapter))
        gradients = files_in(ductile.export(out / "gradients", out / "exported-gradients"))
        assert_close(gradients, {name.replace(".default", ""): g for name, g in expected.items()}, 2e-5)
    merged = ductile.export(out / "adapters", out / "merged", merge=True)
    assert "quantization_config" not in json.loads((merged / "config.json").read_text())
    assert_close(tiny.load_model(merged).state_dict(), reference.merge_and_unload().state_dict(), 1e-6)


def slow_unless(quick, *values):
    return pytest.param(*values, marks=() if quick else pytest.mark.slow)


# A square gate-and-up, stacks that are transposed and interleaved, and experts that are stored one by one.
QUICK = [("qwen3_moe", None), ("gpt_oss", "nf4"), ("mixtral", "nf4")]


@pytest.mark.parametrize(
    ("kind", "quantize"), [slow_unless((k, q) in QUICK, k, q) for k in tiny.MIXTURES for q in (None, "nf4")]
)
def test_a_peft_adapter_on_uneven_owners_gives_pefts_gradients_and_comes_back(ranks, kind, quantize, tmp_path):
    # Qwen3's gate-and-up is square here, so no shape would show a transposition.
    base = tiny.save_mixture(tmp_path / "base", kind, **({"hidden_size": 44} if kind == "qwen3_moe" else {}))
    adapter = save_peft(base, tmp_path / "peft", target_modules=["o_proj"], target_parameters=STACKS)
    layout = {"expert_degree": 3, "owners": [0, 1, 1, 5]}
    loss = ranks.run(3, run_and_save, base, Lora(adapter=str(adapter)), tmp_path, quantize, **layout)[0]
    assert_equals_peft(tmp_path, loss, packed.load_as_nf4(base) if quantize else base, adapter)
    assert_close(*({"": in_peft(base, a)(IDS).logits} for a in (tmp_path / "exported", adapter)), 0)


@pytest.mark.parametrize(
    ("family", "kind", "options"),
    [
        slow_unless(family == quick, family, kind, options)
        for quick, kind, options in [
            ("mixtral", "awq", {}),
            ("mixtral", "nf4", {"chosen": lambda key, tensor: ".layers." in key and tensor.ndim == 2}),  # routers too
            ("qwen2", "nf4", {"compress_statistics": True}),
            ("qwen2", "nf4", {"blocksize": 128, "quant_storage": torch.bfloat16}),
        ]
        for family in ("qwen2", "mixtral")
    ],
)
def test_published_packed_models_equal_their_floating_twins(ranks, family, kind, options, tmp_path):
    sizes, moe = packed.AWQ_SIZES if kind == "awq" else {}, family == "mixtral"
    source = (tiny.save_mixture if moe else tiny.save_model)(tmp_path / "source", family, **sizes)
    base, twin = packed.publish(source, tmp_path / "base", kind, **options)
    targets = {"target_parameters": STACKS} if moe else {}
    adapter = save_peft(twin, tmp_path / "peft", target_modules=["q_proj", "v_proj"], use_rslora=True, **targets)
    layout = {"expert_degree": 2, "owners": [0, 3, 5]} if moe else {}
    loss = ranks.run(4, run_and_save, base, Lora(adapter=str(adapter)), tmp_path, **layout)[0]
    assert_equals_peft(tmp_path, loss, twin, adapter)


def test_what_transformers_itself_saves_in_4_bits_is_read(alone, tmp_path):
    source = tiny.save_model(tmp_path / "source", "llama", hidden_size=64, intermediate_size=128, head_dim=32)
    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    config = transformers.BitsAndBytesConfig(**settings)
    stock = transformers.AutoModelForCausalLM.from_pretrained(source, quantization_config=config, dtype=torch.float32)
    stock.save_pretrained(tmp_path / "base")
    assert_equals_peft(
        tmp_path, run_and_save(alone, tmp_path / "base", Lora(), tmp_path), stock.dequantize(torch.float32)
    )


@pytest.mark.parametrize(
    ("kind", "lora"),
    [
        ("mixtral", Lora(3, targets=["gate_proj"])),
        ("mixtral", Lora(3, targets=["up_proj", "gate_proj", "attention"], rslora=True)),
        ("gpt_oss", Lora(3, targets=["experts.up_proj", "down_proj"])),
        ("gpt_oss", Lora(3, targets=["down_proj"])),
        slow_unless(False, "deepseek_v3", Lora(3, targets=["all"])),
        ("deepseek_v3", [Lora(2, 3, targets=["mlp"]), Lora(3, 7, targets=["layers.2.*"], rslora=True)]),
        ("mixtral", [Lora(2, targets=["gate_proj"]), Lora(4, 3, targets=["up_proj"])]),
        ("gpt2", Lora(3, targets=["all"])),
    ],
)
def test_halves_groups_and_several_settings_export_as_what_they_compute(alone, kind, lora, tmp_path):
    no_dropout = {"resid_pdrop": 0, "attn_pdrop": 0, "embd_pdrop": 0}
    base = tmp_path / "base"
    tiny.save_mixture(base, kind) if kind in tiny.MIXTURES else tiny.save_model(base, kind, **no_dropout)
    assert_equals_peft(tmp_path, run_and_save(alone, base, lora, tmp_path, scramble=True), base)


def test_an_adapter_from_before_experts_were_fused_is_read(alone, tmp_path):
    base, torch_generator = tiny.save_mixture(tmp_path / "base", "mixtral"), torch.Generator().manual_seed(0)
    tensors, merged = {}, files_in(base)
    for key in (key for key in merged if key.endswith(("w1.weight", "w2.weight", "w3.weight", "k_proj.weight"))):
        a, b = (
            torch.randn(size, generator=torch_generator) / 9
            for size in [(2, merged[key].shape[1]), (len(merged[key]), 2)]
        )
        stem = "base_model.model." + key.removesuffix(".weight")
        tensors |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
        merged[key] = merged[key] + 2.5 * b @ a
    (folder := tmp_path / "old").mkdir()
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 5}))
    assert_equals_peft(tmp_path, run_and_save(alone, base, Lora(adapter=str(folder)), tmp_path), base)
    assert_close(files_in(tmp_path / "merged"), merged, 1e-6)


def test_fused_and_per_expert_files_give_the_same_words_in_under_0_6_bytes_a_weight(ranks, tmp_path):
    apart = tiny.save_mixture(tmp_path / "apart", "mixtral")
    stock = tiny.load_model(apart)
    stock.save_pretrained(tmp_path / "fused", save_original_format=False)
    assert len(files_in(tmp_path / "fused")) < len(files_in(apart))
    words = ranks.run(3, words_of, apart)[0]
    assert_same_bits(words, ranks.run(1, words_of, tmp_path / "fused")[0])
    weights = sum(p.numel() for name, p in stock.named_parameters() if "proj" in name)
    assert 0.5625 <= sum(tensor.numel() for tensor in words.values()) / weights <= 0.6


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return tiny.save_mixture(tmp_path_factory.mktemp("mixtral"), "mixtral", **packed.AWQ_SIZES)


def test_a_target_that_matches_nothing_lists_what_there_is(mixtral, llama):
    with pytest.raises(
        InputError, match=r"qproj matches nothing.*mean q_proj.*attention, experts.*mlp.experts.up_proj"
    ):
        ductile.open_model(str(mixtral), lora=Lora(targets=["qproj"]))
    with pytest.raises(
        InputError, match=r"experts matches nothing in this model. There are attention, mlp, all, self_"
    ):
        ductile.open_model(str(llama), lora=Lora(targets=["attention", "experts"]))
    with pytest.raises(InputError, match="gate_proj is half of"):
        ductile.open_model(str(mixtral), lora=Lora(), quantize={"gate_proj": "nf4"})
    with pytest.raises(InputError, match="lm_head is tied"):
        ductile.open_model(str(mixtral), lora=Lora(), quantize={"lm_head": "nf4"})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "gptq"}, "quantised as gptq"),
        ({"quant_method": "mxfp4"}, "does not say that it is AWQ"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "bitsandbytes' int8"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes' fp4"),
        ({"quant_method": "awq", "version": "GEMV"}, "AWQ in the gemv layout"),
        ({"quant_method": "awq", "bits": 3}, "3-bit AWQ"),
        ({"quant_method": "awq", "group_size": 16}, "the AWQ group of 16 does not divide its 24 inputs"),
        ({"quant_method": "awq", "group_size": 4}, "qzeros must be"),
        (None, "does not say that it is AWQ"),
    ],
)
def test_other_formats_are_refused_by_name(mixtral, settings, message, tmp_path):
    base, _ = packed.publish(mixtral, tmp_path / "base", "awq")
    packed.edit_config(base, quantization_config=settings)
    with pytest.raises(InputError, match=message):
        ductile.open_model(str(base), lora=Lora())


@pytest.mark.parametrize(
    ("kind", "key"),
    [(None, "1.w2.weight"), (None, "norm.weight"), ("awq", "k_proj.scales"), ("nf4", "4.w3.weight.absmax")],
)
def test_a_weight_that_is_not_finite_is_refused_by_name(alone, mixtral, kind, key, tmp_path):
    base = packed.publish(mixtral, tmp_path / "base", kind or "nf4")[kind is None]
    packed.edit_weights(
        base, lambda held: next(t for k, t in held.items() if k.endswith(key)).view(-1)[-1:].fill_(1e99 * 1e300)
    )
    with pytest.raises(InputError, match=r"model\.layers\.0\.\S+ holds an infinity or a NaN"):
        shard_opened(alone, base, Lora(), "nf4")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "sets use_dora"),
        ({"bias": "all", "lora_bias": True}, "sets lora_bias"),
        ({"target_modules": ["embed_tokens"]}, "not only pairs of LoRA matrices"),
        ({"target_parameters": ["gate.weight"]}, "adapts model.layers.0.mlp.gate, and this model can have"),
        ({"init_lora_weights": "pissa"}, "changes the base"),
    ],
)
def test_peft_variants_are_refused_by_name(mixtral, settings, message, tmp_path):
    adapter = save_peft(mixtral, tmp_path / "peft", **{"target_modules": ["q_proj"]} | settings)
    with pytest.raises(InputError, match=message):
        ductile.open_model(str(mixtral), lora=Lora(adapter=str(adapter)))


def test_an_adapter_of_another_model_or_rank_is_refused(mixtral, llama, tmp_path):
    adapter = str(save_peft(mixtral, tmp_path / "peft", target_modules=["q_proj"]))
    with pytest.raises(InputError, match=r"has the shape \(3, 24\), and this model needs \(3, 38\)"):
        ductile.open_model(str(llama), lora=Lora(adapter=adapter))
    with pytest.raises(InputError, match=r"lora\.rank is 4, and the adapter .* has 3"):
        ductile.open_model(str(mixtral), lora=Lora(4, adapter=adapter))


def test_an_expert_adapter_in_pefts_older_form_is_refused(mixtral, tmp_path):
    adapter = save_peft(mixtral, tmp_path / "peft", target_modules=[], target_parameters=STACKS)
    packed.edit_config(adapter, "adapter_config.json", peft_version="0.18.1")
    with pytest.raises(InputError, match=r"before 0\.19"):
        ductile.open_model(str(mixtral), lora=Lora(adapter=str(adapter)))


def test_later_settings_replace_earlier_ones_only_on_the_halves_that_they_share(mixtral):
    lora = [Lora(2, targets=["gate_proj", "up_proj"]), Lora(4, targets=["up_proj"])]
    experts = ductile.open_model(str(mixtral), lora=lora).module.model.layers[0].mlp.experts
    assert (experts.gate_proj_lora_A.shape[1], experts.up_proj_lora_A.shape[1]) == (2, 4)


def test_experts_that_cannot_be_packed_are_not_silently_left_floating(tmp_path):
    base = tiny.save_model(
        tmp_path, "jetmoe", num_local_experts=3, kv_channels=10, num_attention_heads=None, head_dim=None
    )
    with pytest.raises(InputError, match=r"input_linear\.weight cannot be packed"):
        ductile.open_model(str(base), lora=Lora(), quantize="nf4")


@pytest.mark.parametrize("fields", [{"r": 4}, {"lora_alpha": None}])
def test_an_adapter_config_that_contradicts_its_tensors_is_refused(mixtral, fields, tmp_path):
    packed.edit_config(
        adapter := save_peft(mixtral, tmp_path, target_modules=["q_proj"]), "adapter_config.json", **fields
    )
    with pytest.raises(InputError, match=r"q_proj the r \d and the lora_alpha"):
        ductile.open_model(str(mixtral), lora=Lora(adapter=str(adapter)))


def test_merging_finds_a_moved_base_and_refuses_another(alone, mixtral, tmp_path):
    base = packed.publish(mixtral, tmp_path / "base", "awq")[0]
    run_and_save(alone, base, Lora(), tmp_path)
    moved = base.rename(tmp_path / "moved")
    with pytest.raises(InputError, match="base does not exist"):
        ductile.export(tmp_path / "adapters", tmp_path / "merged", merge=True)
    merged = ductile.export(tmp_path / "adapters", tmp_path / "merged", merge=True, base=str(moved))
    assert_same_bits(files_in(merged), files_in(tmp_path / "base-twin"))
    packed.edit_weights(moved, lambda held: held["model.layers.1.block_sparse_moe.experts.4.w2.qweight"][0, 0].add_(1))
    with pytest.raises(StateError, match="another base"):
        ductile.export(tmp_path / "adapters", tmp_path / "other", merge=True, base=str(moved))
    assert not (tmp_path / "other").exists()


def test_a_whole_checkpoint_of_a_packed_model_merges_without_its_base(alone, mixtral, tmp_path):
    base, twin = packed.publish(mixtral, tmp_path / "base", "nf4")
    model, files = shard_opened(alone, base, Lora())
    ductile.save(tmp_path / "whole", model, attachments=files)
    base.rename(tmp_path / "gone")
    assert_same_bits(files_in(ductile.export(tmp_path / "whole", tmp_path / "merged", merge=True)), files_in(twin))


@pytest.mark.parametrize(("random_seed", "adapters_only"), [(None, True), (None, False), (0, True)])
def test_an_adapter_on_a_tied_head_is_merged_into_a_head_of_its_own(alone, llama, tmp_path, random_seed, adapters_only):
    opened = ductile.open_model(str(llama), lora=Lora(targets=["lm_head"]), random_seed=random_seed)
    model = ductile.shard(opened.module, alone, weights=opened.weights)
    model.pieces["lm_head.lora_B"].normal_()
    ductile.save(tmp_path / "saved", model, attachments=opened.files, adapters_only=adapters_only)
    merged = tiny.load_model(ductile.export(tmp_path / "saved", tmp_path / "merged", merge=True))
    embedding, a, b = map(model.full_tensor, ("model.embed_tokens.weight", "lm_head.lora_A", "lm_head.lora_B"))
    assert torch.equal(merged.model.embed_tokens.weight, embedding)
    assert_close({"": merged.lm_head.weight}, {"": embedding + 2 * b @ a}, 1e-6)
