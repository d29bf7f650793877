"""The models that the benchmarks make for themselves, with random weights."""

from dataclasses import replace
from pathlib import Path

import torch
import transformers

from benchmarks.harness.work import Work

_TINY = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True}
_TINY_EXPERTS = {
    "llama": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "granitemoe": {"num_local_experts": 4, "num_experts_per_tok": 2, "attention_multiplier": 0.25},
}


def write_model(folder: Path, config: transformers.PreTrainedConfig) -> str:
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def shrunk(work: Work, model_type: str) -> Work:
    """Return the job's quick form, with a tiny model and short rows."""
    config = transformers.AutoConfig.for_model(model_type, **_TINY, **_TINY_EXPERTS[model_type])
    return replace(work, model=write_model(Path(work.folder, "model"), config), tokenizer=None, length=64, lr=1e-3)
