"""Model folders as they are published, and the comparison of an export with one. Nothing here imports Ductile."""

import json

import safetensors.torch
import torch
import transformers

from tests.support import tiny
from tests.support.toy import assert_same_bits

COMPANIONS = {
    "LICENSE": b"Do as you like.\r\n",
    "preprocessor_config.json": b'{"do_resize": true}',
    "modeling_mine.py": b"raise SystemExit('this file was run')\n",
    "encoding/how to prompt.md": "Gr\N{LATIN SMALL LETTER U WITH DIAERESIS}ezi".encode(),
}

_TEXT = tiny.SIZES | {"hidden_size": 40, "head_dim": 12, "tie_word_embeddings": False}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 2]}}
_MIXTURE = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 22}
_EYE = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
_EYE |= {"image_size": 8, "patch_size": 4}
_QWEN_EYE = {"hidden_size": 16, "intermediate_size": 8, "depth": 1, "num_heads": 2, "out_hidden_size": 40}
_QWEN_EYE |= {"patch_size": 4, "num_position_embeddings": 4}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_HYBRID |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_HYBRID |= {"rope_parameters": _MROPE["rope_parameters"] | {"partial_rotary_factor": 1.0}}
WRAPPERS = {
    "mistral3": ({"model_type": "mistral"}, _EYE | {"model_type": "pixtral"}),
    "qwen3_vl": (_MROPE, _QWEN_EYE | {"deepstack_visual_indexes": [0]}),
    "qwen3_vl_moe": (_MROPE | _MIXTURE, _QWEN_EYE | {"deepstack_visual_indexes": [0]}),
    "qwen3_5": (_HYBRID, _QWEN_EYE),
    "llama4": (
        {"num_local_experts": 3, "intermediate_size_mlp": 22},
        _EYE | dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 8),
    ),
}


def save_wrapper(folder, kind, **text):
    """A multimodal model with its towers."""
    own, vision = WRAPPERS[kind]
    config = transformers.AutoConfig.for_model(
        kind, text_config=_TEXT | own | text, vision_config={**vision}, tie_word_embeddings=False
    )
    torch.manual_seed(0)
    transformers.AutoModelForMultimodalLM.from_config(config).save_pretrained(folder)
    return add_files(folder, COMPANIONS)


def add_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def files_of(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def tensors_of(folder):
    """By file and key."""
    paths = folder.glob("*.safetensors")
    return {(path.name, key): tensor for path in paths for key, tensor in safetensors.torch.load_file(path).items()}


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def load_published(folder):
    """The model in the class that its config names, which must find every weight."""
    architecture = getattr(transformers, config_in(folder)["architectures"][0])
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
    model, report = architecture.from_pretrained(folder, output_loading_info=True, **options)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return model


def assert_is_the_source(exported, source):
    """The same files, with the same tensors in them, and a model card."""
    assert_same_bits(tensors_of(exported), tensors_of(source))
    ours, theirs = files_of(exported), files_of(source)
    assert ours.keys() == {*theirs, "README.md"}
    assert [name for name, data in theirs.items() if data != ours[name] and ".safetensors" not in name] == []
