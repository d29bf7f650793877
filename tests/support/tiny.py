"""Tiny transformers models and data files, and the stock way to get their gradients. Nothing here imports Ductile."""

import json
import random

import torch
import torch.nn.functional as F
import transformers

VOCABULARY = 101
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 38,
    "intermediate_size": 22,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 10,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "tie_word_embeddings": True,
}
_LATENT = {"kv_lora_rank": 6, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 6, "v_head_dim": 10}
MIXTURES = {
    "mixtral": {"num_local_experts": 5},
    "qwen3_moe": {"num_experts": 5, "moe_intermediate_size": 22},
    "olmoe": {"num_experts": 5, "head_dim": None, "hidden_size": 36},
    "granitemoe": {"num_local_experts": 5, "logits_scaling": 2.0},
    "deepseek_v3": _LATENT
    | {"n_routed_experts": 5, "moe_intermediate_size": 22, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
    | {"num_hidden_layers": 3, "num_key_value_heads": 2, "head_dim": None},
    "gpt_oss": {"num_local_experts": 5},
}
DEEPSEEK_V4 = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
    "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 5},
    "mlp_layer_types": ["hash_moe", "moe", "moe"],
    "intermediate_size": None,
    "partial_rotary_factor": 0.4,
    "tie_word_embeddings": False,
    "n_routed_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 22,
    "sliding_window": 4,
    "q_lora_rank": 8,
    "o_groups": 2,
    "o_lora_rank": 6,
    "index_n_heads": 4,
    "index_head_dim": 6,
    "index_topk": 3,
}


def config_of(kind, **settings):
    fields = {key: value for key, value in (SIZES | settings).items() if value is not None}
    return transformers.AutoConfig.for_model(kind, **fields)


def save_model(folder, kind, **settings):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config_of(kind, **settings)).save_pretrained(folder)
    return folder


def save_mixture(folder, kind, **settings):
    """Five experts, with biases that are not all zero."""
    torch.manual_seed(0)
    config = config_of(kind, **{"num_experts_per_tok": 2} | MIXTURES[kind] | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, tensor in model.state_dict().items():
        if name.endswith("bias"):
            tensor.normal_(std=0.1)
    model.save_pretrained(folder)
    return folder


def save_deepseek_v4(folder):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config_of("deepseek_v4", **DEEPSEEK_V4))
    model.model.layers[0].mlp.gate.tid2eid.copy_(torch.rand(VOCABULARY, 5).topk(2).indices)
    model.save_pretrained(folder)
    return folder


def load_model(folder, dtype=torch.float32):
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    causal = type(transformers.AutoConfig.from_pretrained(folder)) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForMultimodalLM
    return auto.from_pretrained(folder, dtype=dtype, **options)


def random_rows(count, seed=0):
    """Rows of unequal length: plain, weighted, with ignored labels, and with a weight for each token."""
    generator = random.Random(seed)
    rows = []
    for index in range(count):
        ids = [generator.randrange(3, VOCABULARY) for _ in range(generator.randint(3, 14))]
        extras = [
            {},
            {"weight": generator.uniform(0.1, 2)},
            {"labels": [-100, -100, *ids[2:]]},
            {"token_weights": [generator.random() for _ in ids]},
        ]
        rows.append({"input_ids": ids, **extras[index % 4]})
    return rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def mean_loss(model, rows):
    """sum(weight x cross-entropy) / sum(weight), a row at a time, from the model's full logits."""
    total = weight = 0.0
    for row in rows:
        ids = torch.tensor([row["input_ids"]])
        labels = torch.tensor(row.get("labels", row["input_ids"]))[1:]
        weights = torch.tensor(row.get("token_weights", [row.get("weight", 1.0)] * ids.shape[1]))[1:] * (labels != -100)
        logits = model(input_ids=ids, use_cache=False).logits[0, :-1].float()
        total = total + (F.cross_entropy(logits, labels, reduction="none") * weights).sum()
        weight += weights.sum().item()
    return total / weight


def gradients(model, rows):
    model.zero_grad()
    loss = mean_loss(model, rows)
    loss.backward()
    return loss.item(), {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
