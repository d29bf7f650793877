"""The jobs that are counted."""

from dataclasses import dataclass

import transformers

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
