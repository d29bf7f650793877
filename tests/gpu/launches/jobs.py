"""What is counted, and the limits that the counts must keep."""

from dataclasses import dataclass

import transformers

from tests.gpu.simulated.counts import Counts

RANKS, TOKENS, VOCABULARY = 8, 512, 512
LIMITS = {
    "dense": {"launches": 1100, "syncs": 1},
    "step": {"launches": 100, "syncs": 2},
    "moe_layer": {"launches": 120, "syncs": 1},
}
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "tie_word_embeddings": False,
}


@dataclass(frozen=True)
class Measured:
    """After a step to warm up. The microbatch is a step's first, which also all-gathers the weights."""

    microbatch: Counts
    step: Counts


def llama(layers=16):
    return transformers.LlamaConfig(**_SIZES, num_hidden_layers=layers)


def qwen3_moe(layers, experts=128):
    mixture = {"num_experts": experts, "num_experts_per_tok": 8, "moe_intermediate_size": 16}
    return transformers.Qwen3MoeConfig(**_SIZES, **mixture, num_hidden_layers=layers)


def moe_layer(measure, *settings, experts=128):
    """What a second layer adds to a microbatch: attention, the router, its tally and the experts."""
    one, two = (measure(qwen3_moe(layers, experts), *settings).microbatch for layers in (1, 2))
    return two - one
