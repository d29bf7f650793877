"""Which layers of a model are split in pairs, and that the gradients are then the stock model's."""

import pytest
import torch
import transformers
from torch import nn

import ductile
from ductile import InputError
from ductile.models.layers.replace import use_our_kernels
from ductile.parallel.tensor.split import plan_split
from ductile.parallel.unit import default_units
from tests.models.architectures import ROWS, gradients
from tests.support import tiny, toy
from tests.support.runs import HEADS, Runs, assert_same_run, slow_except
from tests.support.toy import assert_close

SIZES = HEADS | {"hidden_size": 32, "head_dim": 8, "num_key_value_heads": 2}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
NO_DROPOUT = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
SHARED_KEYS = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 4,
    "vocab_size_per_layer_input": 101,
    "hidden_size_per_layer_input": 4,
}
# For each family, its settings and the layers that must come out row-parallel.
FAMILIES = {
    "llama": ({"attention_bias": True}, {"o_proj", "down_proj"}),
    "phi3": ({"head_dim": None}, {"o_proj", "down_proj"}),
    "gpt2": (NO_DROPOUT, {"c_proj"}),
    "gpt_neox": ({"head_dim": None}, {"dense", "dense_4h_to_h"}),
    "falcon": ({"head_dim": None, "new_decoder_architecture": True, "num_kv_heads": 4}, {"dense", "dense_4h_to_h"}),
    "gpt_oss": (EXPERTS, {"o_proj"}),
    "olmo2": ({}, {"o_proj", "down_proj"}),
    "cohere": ({"head_dim": None, "use_qk_norm": True, "num_key_value_heads": 4}, {"o_proj", "down_proj"}),
    "deepseek_v3": (
        tiny.MIXTURES["deepseek_v3"]
        | {"num_key_value_heads": 4, "moe_intermediate_size": 12, "num_experts_per_tok": 2},
        {"o_proj", "down_proj"},
    ),
    "gemma4_text": (SHARED_KEYS | {"global_head_dim": 16}, {"o_proj", "down_proj"}),
    "gemma3n_text": (SHARED_KEYS | {"activation_sparsity_pattern": [0.9, 0.0, 0.0, 0.0], "laurel_rank": 2}, {"o_proj"}),
    "bitnet": ({}, set()),  # It normalises over the whole width before each of those.
}


def saved(folder, kind):
    """No parameter starts from one value, so a slice that comes from the wrong place shows."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(tiny.config_of(kind, **SIZES | FAMILIES[kind][0]))
    for parameter in (parameter for parameter in model.parameters() if parameter.std() == 0):
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def styles_of(module, degree):
    split = plan_split(module, default_units(module), degree)
    return {name: split.styles[member] for name, member in module.named_modules() if member in split.styles}


def trained_and_sampled(group, folder):
    opened = ductile.open_model(str(folder))
    styles = styles_of(opened.module, group.world)
    model = ductile.shard(
        opened.module, group, weights=opened.weights, tensor_degree=group.world, recompute="selective"
    )
    prompts = [row["input_ids"] for row in ROWS]
    return styles, gradients(model, ROWS), ductile.generate(model, prompts, ductile.Sampling(2), micro_rows=2)


@pytest.mark.parametrize(
    ("kind", "degree"),
    slow_except(
        [("phi3", 4), ("gpt2", 2), ("gpt_oss", 4), ("olmo2", 4)],
        [*((kind, 4) for kind in FAMILIES), ("phi3", 2), ("gpt2", 2), ("gemma4_text", 2)],
    ),
)
def test_a_family_is_split_by_heads_also_over_more_ranks_than_key_value_heads(ranks, tmp_path, kind, degree):
    stock = tiny.load_model(saved(tmp_path, kind))
    styles, (loss, actual), answers = ranks.run(degree, trained_and_sampled, tmp_path)[-1]
    assert {name.rpartition(".")[2] for name, style in styles.items() if style == "rowwise"} == FAMILIES[kind][1]
    expected_loss, expected = tiny.gradients(stock, ROWS)
    assert loss == pytest.approx(expected_loss, rel=1e-6)
    assert_close(actual, expected, 5e-5)
    for row, answer in zip(ROWS, answers, strict=True):
        logits = stock(torch.tensor([row["input_ids"] + answer[:-1]]), use_cache=False).logits
        assert logits[0, -2:].argmax(dim=1).tolist() == answer


def with_context_ranks(group, folder):
    opened = ductile.open_model(str(folder))
    return gradients(
        ductile.shard(opened.module, group, weights=opened.weights, tensor_degree=2, context_degree=2), ROWS
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["phi3", "gpt_oss"])
def test_context_ranks_divide_a_tensor_ranks_heads_and_sinks_again(ranks, tmp_path, kind):
    _, expected = tiny.gradients(tiny.load_model(saved(tmp_path, kind)), ROWS)
    assert_close(ranks.run(4, with_context_ranks, tmp_path)[0][1], expected, 5e-5)


@pytest.mark.parametrize(("kind",), slow_except([("gpt2",)], [("gpt2",), ("phi3",), ("gpt_oss",)]))
def test_fused_and_transposed_layers_with_adapters_and_nf4_keep_their_bytes(ranks, tmp_path, kind):
    runs = Runs(ranks, tmp_path, saved(tmp_path / "model", kind))
    settings = "steps=2", "batch.step_rows=3", "lora={rank: 3, targets: all}", "quantize={attention: nf4}"
    runs.train("unbroken", 2, *settings, "layout.tensor=2")
    assert "inside step 2" in runs.train("moved", 4, *settings, "layout.tensor=2", "recompute=true", stop=5)
    runs.train("moved", 2, *settings, "layout.tensor=2")
    assert_same_run(runs, "moved")
    runs.train("alone", 1, *settings)
    assert_close(runs.tensors("moved", "optimizer/exp_avg/"), runs.tensors("alone", "optimizer/exp_avg/"), 1e-3)


class Chooser(nn.Module):
    def forward(self, x):
        return x[..., :1] > (0 if x.shape[1] > 99 else -torch.inf)


class Changed(nn.Module):
    """An MLP with something between its two layers."""

    def __init__(self, between):
        super().__init__()
        self.up, self.down, self.between = nn.Linear(32, 32), nn.Linear(32, 32), between
        self.choose = Chooser()
        self.gain, self.unused = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(()))

    def forward(self, x):
        inner, factor = self.between(self, x, self.up(x))
        return self.down(inner) * factor


BETWEEN = {
    "nothing but parameters of its own": (lambda m, x, up: (up * m.gain, m.unused), True),
    "a softmax over the width": (lambda m, x, up: (up.softmax(dim=-1) * m.gain, m.unused), False),
    "a roll": (lambda m, x, up: (up.roll(1, -1) * m.gain, m.unused), False),
    "its input": (lambda m, x, up: (up * x[..., :1] * m.gain, m.unused), False),
    "a parameter that is also used whole": (lambda m, x, up: (up * m.gain, m.gain * m.unused), False),
    "a parameter that only long rows use": (lambda m, x, up: (up * (m.unused if len(x[0]) > 99 else m.gain), 1), False),
    "a slice that escapes": (lambda m, x, up: (up * m.gain, m.unused * up.detach().amax(dim=-1, keepdim=True)), False),
    "a choice that only long rows need": (lambda m, x, up: (up * m.gain * m.choose(up), m.unused), False),
    "a weight that is read": (lambda m, x, up: (up * m.gain * m.up.weight[0, 0], m.unused), False),
}


@pytest.mark.parametrize("case", BETWEEN)
def test_layers_are_paired_only_if_what_lies_between_them_works_on_slices(case):
    model = transformers.AutoModelForCausalLM.from_config(tiny.config_of("llama", **SIZES))
    between, paired = BETWEEN[case]
    model.model.layers[1].mlp = Changed(between)
    state = torch.get_rng_state()
    with torch.inference_mode():
        styles = styles_of(model, 2)
    assert styles["model.layers.1.mlp.down"] == ("rowwise" if paired else "colwise_gather_output")
    assert styles["model.layers.0.mlp.down_proj"] == "rowwise"
    assert torch.equal(state, torch.get_rng_state())


def on_a_long_row(group, folder, rows):
    opened = ductile.open_model(str(folder))
    return gradients(ductile.shard(opened.module, group, weights=opened.weights, tensor_degree=2), rows)[1]


@pytest.mark.skipif("kolibri1_1" not in transformers.CONFIG_MAPPING, reason="this transformers has no Kolibri 1.1")
def test_heads_from_which_an_indexer_chooses_the_keys_of_long_rows_stay_whole(ranks, tmp_path):
    """It keeps every key of a row as short as the twin's, and otherwise scores them with the first heads."""
    index = {"topk": 4, "pool_size": 16, "compression": 2, "num_heads": 2, "num_local_tokens": 2, "num_sink_tokens": 1}
    settings = {f"index_{name}": value for name, value in index.items()} | {"layer_types": ["indexed_attention"]}
    tiny.save_model(tmp_path, "kolibri1_1", **SIZES | {"head_dim": 16, "num_hidden_layers": 1} | settings)
    rows = [{"input_ids": [*range(3, 43)]}]
    expected = tiny.gradients(tiny.load_model(tmp_path), rows)[1]
    assert_close(ranks.run(2, on_a_long_row, tmp_path, rows)[0], expected, 5e-5)


def test_kernels_do_not_change_the_split_and_a_users_forward_is_left_alone(tmp_path):
    module = ductile.open_model(str(saved(tmp_path, "llama")), torch.bfloat16).module
    expected = styles_of(module, 2)
    for device in ("cpu", "meta"):
        use_our_kernels(module, torch.device(device), torch.bfloat16, exact=True)
        assert styles_of(module, 2) == expected
    module.model.layers[0].mlp.up_proj.forward = lambda x: x
    styles = styles_of(module, 2)
    assert "model.layers.0.mlp.up_proj" not in styles and styles["model.layers.0.mlp.down_proj"] != "rowwise"


def test_a_module_of_ones_own_needs_a_plan_that_fits():
    module = toy.Toy()
    with pytest.raises(InputError, match="has no tensor-parallel plan"):
        plan_split(module, default_units(module), 2)
    with pytest.raises(InputError, match=r"blocks\.\*\.upp matches no module"):
        plan_split(module, default_units(module), 2, {"blocks.*.upp": "colwise"})
    with pytest.raises(InputError, match=r"is 97, and must divide .* the widths that are split: 1, 2"):
        plan_split(module, default_units(module), 97, {"blocks.*.up": "colwise"})
