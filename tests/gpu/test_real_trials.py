"""The start-up trials that real models ask for. A run says only that a kernel failed, and this gives the traceback."""

import functools
import traceback
from unittest import mock

import pytest
import torch
import transformers

import ductile
from benchmarks.gpu.jobs import LLAMA_1B, QWEN3_30B
from ductile.kernels.trials import proof
from ductile.models.build import build_on_meta
from ductile.models.lora.adapt import Plan
from ductile.parallel.kernel_setup import set_up_kernels

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

LLAMA_8B = LLAMA_1B | {"hidden_size": 4096, "intermediate_size": 14336, "head_dim": 128}
# The defaults of these two configs are the published models'.
GEMMA2_2B, GPT_OSS_120B = {"model_type": "gemma2"}, {"model_type": "gpt_oss"}
MODELS = {
    "llama_1b": (LLAMA_1B, {}),
    "qwen3_30b": (QWEN3_30B, {}),
    "qwen3_30b_nf4_lora": (QWEN3_30B, {"adapted": True}),
    "llama_1b_inexact": (LLAMA_1B, {"exact": False}),
    "qwen3_30b_inexact": (QWEN3_30B, {"exact": False}),
    "llama_8b_nf4_lora": (LLAMA_8B, {"adapted": True}),
    "llama_8b_fp16": (LLAMA_8B, {"dtype": torch.float16}),
    "llama_1b_fp32": (LLAMA_1B, {"dtype": torch.float32}),
    "gemma2_2b": (GEMMA2_2B, {}),
    "gpt_oss_120b": (GPT_OSS_120B, {}),
}


@functools.cache
def traceback_of(trial, device):
    """Cached, since the models share many trials and the costly ones run at real widths."""
    try:
        trial.run(device, *trial.settings)
    except Exception:
        return traceback.format_exc(limit=-3)[-1000:]


def tried(group, set_up, *arguments, **options):
    """The traceback of each trial that `set_up` asks for, or None."""
    found = {}

    def run(trial, device):
        failure = found[f"{trial.kernel}{trial.settings}"] = traceback_of(trial, device)
        return failure and "it failed"

    with mock.patch.object(proof, "_fault", run):
        set_up(group, *arguments, **options)
    return found


def set_up_model(group, config, dtype=torch.bfloat16, exact=True, adapted=False):
    """On the meta device, since trials need no weights."""
    module = build_on_meta(transformers.AutoConfig.for_model(**config | {"num_hidden_layers": 2}), dtype)
    if adapted:
        Plan(module, ductile.Lora(rank=16), "nf4").apply(lambda name, span, out: out.zero_(), 0)
    set_up_kernels(module, group, dtype, exact)


def set_up_optimizer(group, kind):
    model = ductile.shard(torch.nn.Linear(64, 64), group, compute_dtype=torch.bfloat16)
    muon = {"muon": ductile.Muon(0.01), "roles": {"weight": ductile.Role("muon")}} if kind == "muon" else {}
    ductile.Window(model)
    ductile.Optimizer(model, ductile.AdamW(0.01), clip=1.0, **muon)


def require_passes(found):
    failed = {trial: reason for trial, reason in found.items() if reason}
    assert found
    if failed:
        pytest.fail(f"{next(iter(failed.values()))}\nThat was the first of: {', '.join(failed)}", pytrace=False)


@pytest.mark.parametrize("name", MODELS)
def test_a_models_kernels_pass_their_trials(gpu_ranks, monkeypatch, name):
    if not torch.cuda.is_available():  # The interpreter takes minutes over gpt-oss's experts.
        monkeypatch.setattr(gpu_ranks, "deadline_seconds", 880)
    config, options = MODELS[name]
    require_passes(gpu_ranks.run(1, tried, set_up_model, config, **options)[0])


@pytest.mark.parametrize("kind", ["adamw", "muon"])
def test_an_optimizers_kernels_pass_their_trials(gpu_ranks, kind):
    require_passes(gpu_ranks.run(1, tried, set_up_optimizer, kind)[0])
