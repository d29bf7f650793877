"""The jobs that are counted."""

from dataclasses import dataclass

import transformers

from ductile.estimates.levels import all_levels
from ductile.estimates.room import CONTEXT_BYTES, Room

HOST_BYTES = 1e12


@dataclass(frozen=True)
class Job:
    config: transformers.PreTrainedConfig
    tokens: int  # in a row
    ranks: int
    rows: int  # in a step
    settings: tuple[str, ...] = ()
    memory: float = 80e9  # of a GPU

    @property
    def room(self):
        """What the ranks would find on an empty host."""
        share = HOST_BYTES / self.ranks
        return Room(self.ranks, self.memory, self.memory - CONTEXT_BYTES, share, share)


def llama_8b(layers=32):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    return transformers.LlamaConfig(vocab_size=128256, max_position_embeddings=2**17, num_hidden_layers=layers, **sizes)


def qwen3_30b_a3b(layers=48):
    sizes = {"hidden_size": 2048, "head_dim": 128, "num_attention_heads": 32, "num_key_value_heads": 4}
    mixture = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
    return transformers.Qwen3MoeConfig(vocab_size=151936, num_hidden_layers=layers, **sizes, **mixture)


def _shallow(config, tokens, *settings, ranks=8, rows=16):
    """Few layers' weights would stay gathered, as those of the whole model do not."""
    return Job(config, tokens, ranks, rows, ("keep_gathered=false", *settings))


_LLAMA, _QWEN = llama_8b(8), qwen3_30b_a3b(4)
TOLERANCE = 0.1  # of the plan's error
WHOLE_MODELS = {
    "Llama-3-8B": Job(llama_8b(), 4096, 1, 2, memory=24e9),
    "Llama-3-8B, one round a step": Job(llama_8b(), 8192, 8, 8),
    "Llama-3-8B, long rows": Job(llama_8b(), 131072, 8, 16),
    "Llama-3-8B, long rows across ranks": Job(llama_8b(), 131072, 8, 2, ("layout.context=8",)),
    "Qwen3-30B-A3B, one round a step": Job(qwen3_30b_a3b(), 4096, 8, 8),
    "Qwen3-30B-A3B": Job(qwen3_30b_a3b(), 4096, 8, 16),
}
"""With `recompute` and `offload` left to `auto`. Each must fit in its `memory`."""

LEVELS = {f"Llama, {levels}": _shallow(_LLAMA, 32768, *str(levels).split()) for levels in all_levels(on_cpu=False)}
VARIANTS = {
    "Llama, tensor ranks": _shallow(_LLAMA, 16384, "layout.tensor=4", rows=4),
    "Llama, context ranks": _shallow(_LLAMA, 65536, "layout.context=4", "recompute=selective", rows=4),
    "Llama, replicas": _shallow(_LLAMA, 4096, "layout.replicas=2"),
    "Llama, Muon": _shallow(_LLAMA, 4096, "optimizer.name=muon", "offload=optimizer"),
    "Llama, LoRA": _shallow(_LLAMA, 8192, "lora.rank=16"),
    "Llama, LoRA on NF4": _shallow(_LLAMA, 8192, "lora.rank=16", "lora.targets=all", "quantize=nf4", ranks=1, rows=2),
    "Llama, DPO": _shallow(_LLAMA, 8192, "objective=dpo"),
    "Llama, DPO with LoRA": _shallow(_LLAMA, 4096, "objective=dpo", "lora.rank=8", "offload=all", ranks=1, rows=2),
    "Qwen, owners": _shallow(_QWEN, 16384, "layout.expert=8", "recompute=selective"),
    "Qwen, all axes": _shallow(_QWEN, 16384, "layout.tensor=2", "layout.context=2", "layout.expert=all", rows=4),
    "Qwen, one rank": _shallow(_QWEN, 4096, "recompute=true", "offload=all", ranks=1, rows=2),
}
JOBS = WHOLE_MODELS | LEVELS | VARIANTS
