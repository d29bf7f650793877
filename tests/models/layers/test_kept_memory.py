"""What a GPU keeps for backward at real models' shapes, counted on the meta device, and what `ductile plan` says."""

import gc
import json

import pytest
import torch
import transformers
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ductile.kernels import choice
from ductile.models.build import build_on_meta
from ductile.models.layers import attention
from ductile.models.layers.attention_interface import upload_positions
from ductile.models.layers.replace import use_our_kernels

META, LENGTHS, LAYERS = torch.device("meta"), (4096, 8192, 16384, 32768), 2
SHAPES = {
    "llama": {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8},
    "qwen3": {"hidden_size": 2560, "intermediate_size": 9728, "num_attention_heads": 32, "num_key_value_heads": 8},
    "gemma2": {"hidden_size": 3584, "intermediate_size": 14336, "num_attention_heads": 16, "num_key_value_heads": 8},
}


def config_of(kind, layers=LAYERS):
    return transformers.AutoConfig.for_model(kind, **SHAPES[kind], num_hidden_layers=layers)


class Alive(TorchDispatchMode):
    """The memory that operators allocate inside and that is still held, whether by autograd or by anything else."""

    def __init__(self):
        super().__init__()
        self._made = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        given, made = ([t.untyped_storage() for t in tree_leaves(x) if torch.is_tensor(t)] for x in (args, out))
        self._made |= {StorageWeakRef(s): s.nbytes() for s in made if not any(s is other for other in given)}
        return out

    def bytes(self):
        gc.collect()
        return sum(size for storage, size in self._made.items() if not storage.expired())


@pytest.fixture
def kept(monkeypatch):
    """The bytes that a model keeps for a packed row of each length."""

    def measure(kind, lengths, layers=LAYERS, *, untrusted=()):
        model = build_on_meta(config_of(kind, layers), torch.bfloat16)
        trials = use_our_kernels(model, META, torch.bfloat16, exact=True)
        monkeypatch.setitem(choice.trusted, "meta", {trial.kernel for trial in trials} - {*untrusted})
        for length in lengths:
            with Alive() as alive:
                ids = torch.zeros(1, length, dtype=torch.long, device=META)
                positions = upload_positions(torch.arange(length)[None] % 1500, META)
                out = model.to(META)(input_ids=ids, position_ids=positions, use_cache=False, logits_to_keep=1)
            assert out.logits.requires_grad
            yield alive.bytes()

    return lambda *arguments, **options: [*measure(*arguments, **options)]


@pytest.fixture
def planned(command, tmp_path):
    """What two more layers add to the plan's activations."""

    def activations(config, length):
        config.save_pretrained(tmp_path / "model")
        (tmp_path / "recipe.yaml").write_text(
            f"model: {tmp_path / 'model'}\noutput: {tmp_path / 'run'}\nsteps: 1\ndevice: cuda\n"
            f"data: {{train: absent.jsonl, max_length: {length}, pack: true}}\nbatch: {{step_rows: 8, micro_rows: 1}}\n"
        )
        _, out, _ = command("plan", str(tmp_path / "recipe.yaml"), "--ranks", "8", "--json", "recompute=false")
        return json.loads(out)["layout"]["activations"]

    return lambda kind, length: activations(config_of(kind, 2 * LAYERS), length) - activations(config_of(kind), length)


def test_packed_llama_8b_keeps_as_much_for_each_token_from_4k_to_32k_and_the_plan_agrees(kept, planned):
    sizes = kept("llama", LENGTHS)
    assert [size / length for size, length in zip(sizes, LENGTHS, strict=True)] == pytest.approx(
        [sizes[0] / LENGTHS[0]] * 4, rel=1e-3
    )
    (deeper,) = kept("llama", [32768], 2 * LAYERS)
    assert planned("llama", 32768) == 8 * planned("llama", 4096) == pytest.approx(deeper - sizes[-1], rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3", "gemma2"])
def test_so_do_models_with_more_norms_windows_and_soft_caps(kept, planned, kind):
    short, long = kept(kind, (4096, 32768))
    (deeper,) = kept(kind, [32768], 2 * LAYERS)
    assert long == pytest.approx(8 * short, rel=1e-3)
    assert planned(kind, 32768) == pytest.approx(deeper - long, rel=0.01)


@pytest.mark.slow
def test_the_plain_form_of_attention_keeps_nothing_quadratic_either(kept):
    short, long = kept("llama", (2048, 4096), untrusted=["attention"])
    assert long == pytest.approx(2 * short, rel=1e-3)


@pytest.mark.slow
def test_the_plan_has_a_dense_mask_for_each_layer_of_a_model_that_keeps_its_own_attention(planned, monkeypatch):
    ours = planned("llama", 32768)
    monkeypatch.setattr(attention, "probe", lambda _: None)
    assert planned("llama", 32768) - ours == pytest.approx(LAYERS * 2 * 32768**2, rel=0.01)
