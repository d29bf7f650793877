"""A tiny config of any architecture, made from its default config by what each field is called."""

import dataclasses
import functools
import re

import transformers

POSITIONS = 64
_LAYERS = r"(num|n)_(hidden_|decoder_|encoder_)?layers?|(de|en)coder_layers|num_blocks|depth"
_SIZES = {
    r".*vocab_size(_per_layer_input|_base)?|encoder_hash_byte_group_vocab": 128,
    r"max_(position_embeddings|seq_len|target_positions)|n_positions|n_ctx|context_length": POSITIONS,
    r"original_max_position_embeddings": POSITIONS // 2,
    r"(.*_)?hidden_size(_global)?|d_model|n_embd|emb_dim|(.*_)?embedding_(size|dim)|.*_embed_dim|word_embed_proj_dim"
    r"|lru_width": 32,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_ff|dff|dim_ff|d_inner|mlp_dim|feed_forward_size": 48,
    r"mamba_(n|num)_heads": 4,
    r".*(key_value|kv)_heads|num_query_groups|n_groups|mamba_n_?groups": 1,
    r"(.*_)?(n_head|heads)": 2,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r".*head_?dim|d_head|d_kv|dim_head|kv_channels|mamba_d_head|attention_head_size": 16,
    r".*_(lora_rank|lowrank)|(laurel|adapter|time_step|mamba_dt)_rank|hidden_size_per_layer_input": 16,
    r".*state_size|mamba_d_state|(mamba_)?chunk_size|sliding_window(_size)?": 8,
    r"mamba_d_ssm": 64,
    r"(moe_)?num_(local_|routed_)?experts|n_routed_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"n_group|num_(expert_)?groups?|topk_group|first_k_dense_replace": 1,
    r"num_layers_per_stack|n_(input|output|recurrent)_layers": 1,
    r"num_kv_shared_layers": 0,
    r"n_shared_experts|indexer_compress_ratio": 2,
    r"index_topk": 16,
    r"indexer_budget|nemo_conv_channels|.*_out_channel": 8,
}
_UNSET = r"num_experts_per_tok|n_routed_experts|num_experts|n_group|topk_group|head_dim|vocab_size"
_UNSET += r"|num_key_value_heads|n_shared_experts|indexer_.*"
# Fields that must agree with others, or that have no usable default.
_CONSTRAINED = {
    "dbrx": {"attn_config": {"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"num_hidden_layers": 3, "layer_types": None},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 4},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}
# The same for the parts of multimodal models. These have a default mrope_section in their code, not in their config.
_MROPE = dict.fromkeys(["glm46v", "glm4v", "glm_ocr", "glmga", "paddleocr_vl"], (2, 3, 3)) | {"glm4v_moe": (2, 1, 1)}
_MROPE |= dict.fromkeys(["qwen2_5_omni_thinker", "qwen2_5_vl", "qwen2_vl"], (2, 3, 3))
_PARTS = {
    "glm5_next": {"text_config": {"qk_rope_head_dim": 0}},
    "llama4": {
        "vision_config": dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 32)
    },
    "qwen2_vl": {"vision_config": {"embed_dim": 32}},
}


def tiny_configs(kind, groupings=(True, False)):
    """Ways to make the config, the most telling first. No one way suits every architecture."""
    for layers in (4, None):
        for grouped in groupings:
            yield functools.partial(_shrunk, kind, layers, grouped)


def _shrunk(kind, layers, grouped):
    default = transformers.CONFIG_MAPPING[kind]()
    fields = _fields(default, layers, grouped) | _CONSTRAINED.get(kind, {})
    for part, settings in _PARTS.get(kind, {}).items():
        fields[part] |= settings
    if kind in _MROPE:
        fields["text_config"]["rope_parameters"] = default.text_config.rope_parameters | {
            "mrope_section": [*_MROPE[kind]]
        }
    return type(default)(**fields)


def _fields(default, layers, grouped):
    declared = {field.name for field in dataclasses.fields(default)}
    declared |= {default.attribute_map.get(key, key) for key in declared}
    fields, count = {}, vars(default).get(default.attribute_map.get("num_hidden_layers", "num_hidden_layers"))
    for key, value in vars(default).items():
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)), None)
        if key not in declared:
            continue
        if size and isinstance(value, list) and all(type(item) is int for item in value):
            value = value[0]  # one size for each layer
        if isinstance(value, transformers.PreTrainedConfig):
            fields[key] = {"model_type": value.model_type} | _fields(value, layers, grouped)
        elif re.search("drop|jitter", key) and type(value) in (int, float):
            fields[key] = type(value)(0)
        elif key == "is_decoder":
            fields[key] = True
        elif type(value) is int and key.endswith("token_id") and value >= 128:
            fields[key] = {"pad": 0, "bos": 1, "eos": 2}.get(key[:3], 127)
        elif type(value) is int and re.fullmatch(_LAYERS, key):
            fields[key] = min(value, layers or value)
        elif size is not None and (type(value) is int or (value is None and re.fullmatch(_UNSET, key))):
            fields[key] = 2 if size == 1 and key.endswith("heads") and not grouped else size
        elif layers and isinstance(value, list | tuple) and len(value) == count > layers:
            kinds = [item for index, item in enumerate(value) if item not in value[:index]]
            fields[key] = type(value)((kinds + [value[-1]] * layers)[:layers])  # every kind of layer that fits
        elif key == "rope_parameters" and value and "mrope_section" in value:
            fields[key] = value | {"mrope_section": [2, 3, 3]}
    return fields
