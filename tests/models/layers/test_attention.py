"""Models with our attention, against the same models with their own. The plain form runs here, on the CPU."""

import copy
import functools

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.models.llama import modeling_llama

import ductile
from ductile.kernels.trials.attention import Heads
from ductile.models.build import build_on_meta
from ductile.models.layers import attention, attention_probe
from ductile.models.layers.attention import use_our_attention
from ductile.models.layers.attention_interface import upload_positions
from ductile.models.probe import keeps_documents_apart
from tests.models.architectures import ROWS, gradients, stock_model
from tests.models.shrink import tiny_configs
from tests.support import tiny
from tests.support.toy import assert_close

CPU, META = torch.device("cpu"), torch.device("meta")
IDS = torch.randint(3, 100, (2, 19), generator=torch.Generator().manual_seed(0))
POSITIONS = torch.tensor([[*range(12), 0, *range(6)], [*range(5, 8), *range(16)]])
CALLS = {
    "plain": {},
    "packed": {"position_ids": POSITIONS},
    "one row of positions": {"position_ids": POSITIONS[:1]},
    "positions that start late": {"position_ids": torch.arange(2, 21)[None]},
}
WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
SERVED = {
    "llama": {},
    "qwen3": {},
    "granite": {"attention_multiplier": 0.7},
    "mistral": {"sliding_window": 5},
    "gemma2": WINDOWS | {"attn_logit_softcapping": 0.05},
    "gemma3_text": WINDOWS,
    "gpt_oss": tiny.MIXTURES["gpt_oss"] | WINDOWS,
    "qwen3_moe": tiny.MIXTURES["qwen3_moe"] | {"num_experts_per_tok": 2},
    "deepseek_v3": tiny.MIXTURES["deepseek_v3"] | {"num_experts_per_tok": 2, "v_head_dim": 6},
    "llama4_text": {"attention_chunk_size": 5, "no_rope_layers": [1, 0], "intermediate_size_mlp": 22},
}


def built(kind, **settings):
    torch.manual_seed(0)
    config = tiny.config_of(kind, **SERVED[kind] | settings)
    options = {"attn_implementation": "eager"} if kind == "gemma2" else {}
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager", **options)


def with_ours(stock):
    model = copy.deepcopy(stock)
    assert use_our_attention(model, CPU, torch.float32, exact=True)
    return model


def results(model, **call):
    model.zero_grad()
    logits = model(**{"input_ids": IDS, "use_cache": False} | call).logits
    logits.float().sin().sum().backward()
    return {"logits": logits.detach()} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.fixture
def served(monkeypatch):
    """The band of each call of our attention."""
    bands, attend = [], attention.attend
    monkeypatch.setattr(attention, "attend", lambda *given: bands.append(given[4]) or attend(*given))
    return bands


@pytest.mark.parametrize("kind", SERVED)
def test_a_model_computes_with_our_attention_what_it_does_with_its_own(kind, served):
    model = with_ours(stock := built(kind))
    for call in CALLS.values():
        served.clear()
        assert_close(results(model, **call), results(stock, **call), 1e-4)
        assert len(served) == model.config.num_hidden_layers


@pytest.mark.parametrize("kind", ["mistral", "gpt_oss"])
def test_masks_caches_and_autocast_get_the_models_own_attention(kind, served):
    model = with_ours(stock := built(kind))
    prefix = torch.ones(19, 19, dtype=torch.bool).tril() | (torch.arange(19) < 6)
    for call in (
        {"attention_mask": (torch.arange(19) >= torch.tensor([[0], [4]])).long()},
        {"attention_mask": torch.where(prefix, 0.0, -1e30).expand(2, 1, 19, 19)},
        {"use_cache": None, "position_ids": POSITIONS},
        {"is_causal": False},
    ):
        assert torch.equal(results(model, **call)["logits"], results(stock, **call)["logits"])
    with torch.autocast("cpu"):
        assert torch.equal(*(m(IDS, use_cache=False).logits for m in (model, stock)))
    assert torch.equal(*(m.eval().generate(IDS, max_new_tokens=3, do_sample=False) for m in (model, stock)))
    assert served == []


def test_attention_weights_are_still_given_when_asked_for():
    model = with_ours(stock := built("gemma2"))
    ours, theirs = (m(IDS, use_cache=False, output_attentions=True).attentions for m in (model, stock))
    assert len(ours) == 2
    assert all(map(torch.equal, ours, theirs))


def test_an_argument_that_appears_only_later_sends_that_layer_to_its_own_function(served):
    model = with_ours(stock := built("llama"))
    bias = {"position_bias": torch.randn(1, 2, 19, 19)}
    for layers in (model.model.layers, stock.model.layers):
        layers[1].self_attn.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | bias), with_kwargs=True)
    assert_close(results(model, **CALLS["packed"]), results(stock, **CALLS["packed"]), 1e-4)
    assert len(served) == 1


def test_documents_never_meet_in_silence_because_a_hook_copied_the_mask():
    def copying(_, args, kwargs):
        return args, kwargs | {"attention_mask": kwargs["attention_mask"].clone()}

    model = with_ours(built("llama"))
    model.model.register_forward_pre_hook(copying, with_kwargs=True)
    with pytest.raises(RuntimeError, match="replaced the attention mask"):
        results(model, **CALLS["packed"])


def test_layers_share_one_band_and_keep_it_for_recompute(served):
    model = with_ours(stock := built("llama"))
    for layer in model.model.layers:
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    assert_close(results(model, **CALLS["packed"]), results(stock, **CALLS["packed"]), 1e-4)
    assert (len(served), len(set(served))) == (4, 1)


def test_a_model_that_shares_the_config_is_unchanged(served):
    first = built("llama")
    second, expected = type(first)(first.config), results(first, **CALLS["packed"])
    second.load_state_dict(first.state_dict())
    assert use_our_attention(first, CPU, torch.float32, exact=True)
    assert torch.equal(results(second, **CALLS["packed"])["logits"], expected["logits"])
    assert served == []
    assert use_our_attention(second, CPU, torch.float32, exact=True)
    assert "ductile" not in first.config.to_json_string(use_diff=False)


def test_trials_have_the_models_own_heads():
    def heads(kind):
        return [trial.settings[0] for trial in use_our_attention(built(kind), CPU, torch.bfloat16, exact=True)]

    assert heads("deepseek_v3") == [Heads(group=1, width=10, value_width=6, capped=False, sinks=False)]
    assert heads("gpt_oss") == [Heads(group=2, width=10, value_width=10, capped=False, sinks=True)]
    assert heads("gemma2") == [Heads(group=2, width=10, value_width=10, capped=True, sinks=False)]


def keeps_its_own(model):
    before = model.config._attn_implementation
    trials = use_our_attention(model, CPU, torch.float32, exact=True)
    return trials == [] and model.config._attn_implementation == before and not model._forward_pre_hooks


@pytest.mark.parametrize("kind", ["bloom", "mpt", "doge", "deepseek_v32", "deepseek_v4", "mamba"])
def test_a_model_with_biases_indexers_or_no_interface_keeps_its_own_attention(kind):
    assert keeps_its_own(build_on_meta(next(tiny_configs(kind))(), torch.float32))


def test_a_bidirectional_model_keeps_its_own_attention():
    assert keeps_its_own(built("gemma3_text", use_bidirectional_attention=True))
    assert keeps_its_own(built("llama", is_causal=False))


def test_a_cap_that_only_large_scores_show_is_noticed(monkeypatch):
    def capping(module, query, key, value, mask, scaling, **_):
        scores = 200 * (query @ key.mT * scaling / 200).tanh()
        return ((scores + mask).softmax(dim=-1) @ value).transpose(1, 2), None

    model = built("llama")
    model.set_attn_implementation("eager")
    monkeypatch.setattr(attention_probe, "_verdicts", {})
    assert attention_probe.probe(model)
    monkeypatch.setattr(attention_probe, "_verdicts", {})
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", capping)
    assert keeps_its_own(model)


def test_the_probe_leaves_the_random_stream_alone(monkeypatch):
    monkeypatch.setattr(attention_probe, "_verdicts", {})
    model, state = built("llama"), torch.get_rng_state()
    assert attention_probe.probe(model)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("setting", [META, torch.autocast("cpu")], ids=["default device", "autocast"])
def test_a_callers_settings_do_not_fail_the_probes(monkeypatch, setting):
    monkeypatch.setattr(attention_probe, "_verdicts", {})
    model = built("llama")
    with setting:
        assert attention_probe.probe(model)
        assert keeps_documents_apart(model)


def on_tensor_ranks(group, folder):
    opened = ductile.open_model(str(folder))
    assert use_our_attention(opened.module, CPU, torch.float32, exact=True)
    return gradients(ductile.shard(opened.module, group, weights=opened.weights, tensor_degree=2, recompute=True), ROWS)


@pytest.mark.slow
def test_tensor_ranks_slice_the_heads(ranks, tmp_path):
    folder = tiny.save_model(
        tmp_path, "gemma2", **SERVED["gemma2"], num_attention_heads=4, num_key_value_heads=2, hidden_size=40
    )
    loss, expected = tiny.gradients(tiny.load_model(folder).train(), ROWS)
    actual = ranks.run(2, on_tensor_ranks, folder)[0]
    assert actual[0] == pytest.approx(loss, rel=1e-5)
    assert_close(actual[1], expected, 1e-4)


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        self.size = max(self.size, out.numel() if isinstance(out, torch.Tensor) else 0)
        return out


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_no_call_reads_the_device_or_builds_a_dense_mask(kind, served):
    """Reading a meta tensor's values would raise."""
    model, length = with_ours(built(kind)).to(META), 2048
    ids, positions = torch.zeros(1, length, dtype=torch.long, device=META), torch.arange(length)[None] % 700
    for given, counted in [(None, False), (positions.to(META), False), (upload_positions(positions, META), True)]:
        with Largest() as largest:
            model(input_ids=ids, position_ids=given, use_cache=False)
        assert largest.size < length**2 / 3
        assert (served[-1].offsets is not None) == counted


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_an_architecture_keeps_its_own_attention_or_computes_the_same_with_ours(kind, tmp_path, served):
    stock_model(kind, tmp_path)
    eager = getattr(transformers.AutoConfig.from_pretrained(tmp_path).get_text_config(), "attn_logit_softcapping", None)
    options = {"experts_implementation": "eager"} | ({"attn_implementation": "eager"} if eager else {})
    stock, model = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options).train() for _ in range(2))
    if keeps_its_own(model):
        assert kind not in SERVED
        pytest.skip("it keeps its own attention")
    for call in [*CALLS.values(), {"attention_mask": (torch.arange(19) < torch.tensor([[19], [11]])).long()}]:
        assert_close(results(model, **call), results(stock, **call), 1e-4)
    assert served
