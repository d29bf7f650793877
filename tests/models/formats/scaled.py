"""Tiny models as they would be published in FP8, MXFP4 and INT4, each with its floating twin.

A twin's values come from the decoders of transformers and of compressed-tensors. Nothing here imports Ductile.
"""

import functools
import json
import re
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers

from tests.support import packed, tiny
from tests.support.paths import ROOT

BLOCK = (8, 12)
MTP = "model.layers.3"  # a layer for multi-token prediction, which no model reads


def decoded_by_transformers(codes, scales, block):
    """Its decoder needs whole blocks, so the codes are padded first, as DeepSeek describes."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    per_byte = 2 if codes.dtype == torch.int8 else 1
    rows, width = codes.shape[-2:]
    padding = 0, -width % (block[1] // per_byte), 0, -rows % block[0]
    padded = F.pad(codes.view(torch.uint8), padding).view(codes.dtype)
    scales = scales.float() if scales.itemsize > 1 else scales  # With E8M0 it gives bf16, which is then exact.
    values = Fp8Dequantize(None).convert({"weight": padded, "weight_scale_inv": scales})["weight"]
    return values[..., :rows, : width * per_byte].float()


def random_scales(shape, dtype, typical):
    scales = typical * 2 ** (2 * torch.rand(shape) - 1)
    return scales.to(torch.float8_e8m0fnu).view(dtype) if dtype.itemsize == 1 else scales.to(dtype)


def fp8(key, weight, block, suffix="weight_scale_inv", dtype=torch.float32, stored=lambda scales: scales, beside=()):
    """Each encoder returns the tensors to store for a weight, and their values. A block's side of 0 is a whole side."""
    block = [side or whole for side, whole in zip(block, weight.shape[-2:], strict=True)]
    grid = [-(-whole // side) for side, whole in zip(block, weight.shape[-2:], strict=True)]
    codes = (weight * 1000).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = random_scales(grid, dtype, 1e-3).expand(*weight.shape[:-2], -1, -1)
    stem = key.removesuffix("weight") if key.endswith("weight") else f"{key}_"
    if not key.endswith("weight") and suffix == "weight_scale_inv":  # A stack's scale is named after the stack.
        suffix = "scale_inv"
    tensors = {key: codes, stem + suffix: stored(scales)} | {stem + name: torch.tensor(0.5) for name in beside}
    return tensors, decoded_by_transformers(codes, scales, block)


def one_scale(scales):
    return scales.flatten()[0]


def deepseek_v4(key, weight):
    if ".experts." not in key:
        return fp8(key, weight, BLOCK, "scale", torch.float8_e8m0fnu)
    rows, columns = weight.shape
    codes = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8)
    scales = random_scales((rows, -(-columns // 32)), torch.float8_e8m0fnu, 2**-5)
    return {key: codes, key.replace(".weight", ".scale"): scales}, decoded_by_transformers(codes, scales, (1, 32))


def mxfp4(key, weight):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    experts, inputs, outputs = weight.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = random_scales(blocks.shape[:-1], torch.uint8, 2**-5)
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{key}_blocks": blocks, f"{key}_scales": scales}, values


def compressed(key, weight, group):
    """compressed-tensors both encodes and decodes it."""
    compressors = pytest.importorskip("compressed_tensors.compressors")
    from compressed_tensors.quantization import QuantizationScheme

    scheme, settings, (rows, columns) = QuantizationScheme(**group), group["weights"], weight.shape
    compressor = compressors.BaseCompressor.get_value_from_registry(group["format"])
    height, width = settings.get("block_structure") or (1, settings.get("group_size") or columns)
    shape = (1,) if settings["strategy"] == "tensor" else (-(-rows // height), -(-columns // width))
    scales = random_scales(shape, torch.bfloat16, 1e-3 if settings["num_bits"] == 8 else 2**-5)
    given = {"weight": weight, "weight_scale": scales}
    if "mxfp4" in group["format"]:
        given["weight_scale"] = scales.log2().round().exp2()
    if not settings["symmetric"]:
        given["weight_zero_point"] = torch.randint(-8, 8, shape, dtype=torch.int8)
    parts = compressor.compress(given, scheme)
    exact = {"weight_scale": scales.float()} if parts["weight_scale"].is_floating_point() else {}
    values = compressor.decompress(parts | exact, scheme)["weight"].float()
    return {key.removesuffix("weight") + name: tensor for name, tensor in parts.items()}, values


@dataclass(frozen=True)
class Published:
    kind: str
    encode: Callable
    settings: dict
    sizes: dict = field(default_factory=dict)
    chosen: str = ""  # a regular expression that narrows the layers' matrices to those that are quantised
    modelopt: bool = False  # whether the settings are in hf_quant_config.json


def _fp8(kind, block, *options, **settings):
    return Published(kind, lambda key, weight: fp8(key, weight, block, *options), {"quant_method": "fp8", **settings})


def _modelopt(kind, algorithm, block, stored, **settings):
    encode = functools.partial(fp8, block=block, suffix="weight_scale", stored=stored, beside=["input_scale"])
    return Published(kind, encode, {"quant_algo": algorithm, **settings}, modelopt=True)


def _compressed(kind, layout, number, strategy, sizes=None, chosen="", **weights):
    weights = {"type": number[:-1], "num_bits": int(number[-1]), "strategy": strategy, "symmetric": True} | weights
    group = {"targets": ["Linear"], "weights": weights, "format": layout}
    ignored = ["lm_head", *(["re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.\w+_proj"] if chosen else [])]
    settings = {"quant_method": "compressed-tensors", "format": layout, "quantization_status": "compressed"}
    settings |= {"config_groups": {"group_0": group}, "ignore": ignored}
    return Published(kind, functools.partial(compressed, group=group), settings, sizes or {}, chosen)


_ROUTED = r"\.experts\."
_FOURS = {"hidden_size": 36, "intermediate_size": 20, "moe_intermediate_size": 20}  # no multiples of a word's 8 codes
_MX = {"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 32, "head_dim": 16}
_V4 = {"hidden_size": 38, "moe_intermediate_size": 70, "n_routed_experts": 5, "q_lora_rank": 8, "o_lora_rank": 6}
FORMATS = {
    "fp8 blocks": _fp8("deepseek_v3", BLOCK, weight_block_size=BLOCK),
    "fp8 per tensor": _fp8(
        "mixtral", (0, 0), "weight_scale_inv", torch.bfloat16, one_scale, ["activation_scale"], weight_block_size=None
    ),
    "fp8 stacks": _fp8("granitemoe", BLOCK, weight_block_size=BLOCK),
    "mxfp8": _fp8("qwen3_moe", (1, 32), "weight_scale_inv", torch.uint8, quant_method="mxfp8"),
    "fp4 experts": Published(
        "deepseek_v4", deepseek_v4, {"quant_method": "fp8", "weight_block_size": BLOCK, "scale_fmt": "ue8m0"}, _V4
    ),
    "mxfp4": Published("gpt_oss", mxfp4, {"quant_method": "mxfp4"}, _MX, _ROUTED),
    "modelopt": _modelopt("gpt_oss", "FP8", (0, 0), one_scale),
    "modelopt rows": _modelopt("mixtral", "FP8_PER_CHANNEL_PER_TOKEN", (1, 0), lambda scales: scales[:, 0]),
    "modelopt blocks": _modelopt("mixtral", "FP8_PB_WO", (8, 8), lambda scales: scales[:, None, :, None], group_size=8),
    "int4": _compressed("deepseek_v3", "pack-quantized", "int4", "group", _FOURS, _ROUTED, group_size=4),
    "int4 zeros": _compressed("qwen3_moe", "pack-quantized", "int4", "group", _FOURS, group_size=4, symmetric=False),
    "int4 rows": _compressed("mixtral", "pack-quantized", "int4", "channel"),
    "compressed fp8": _compressed("qwen3_moe", "float-quantized", "float8", "tensor"),
    "compressed fp8 rows": _compressed("qwen3_moe", "float-quantized", "float8", "channel"),
    "compressed fp8 blocks": _compressed("qwen3_moe", "float-quantized", "float8", "block", block_structure=BLOCK),
    "compressed mxfp4": _compressed("qwen3_moe", "mxfp4-pack-quantized", "float4", "group", _MX, group_size=32),
}


def _save_floating(folder, kind, sizes):
    if kind != "deepseek_v4":
        own_heads = {"head_dim": None} if kind == "deepseek_v3" else {}
        return tiny.save_mixture(folder, kind, **sizes | own_heads)
    torch.manual_seed(0)
    tokens = {"vocab_size": tiny.VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}
    fields = json.loads((ROOT / "examples/small-v4/config.json").read_text()) | tokens | sizes
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**fields))
    model.model.layers[0].mlp.gate.tid2eid.copy_(torch.rand(tiny.VOCABULARY, 5).topk(2).indices)
    model.save_pretrained(folder)
    packed.edit_config(folder, expert_dtype="fp4")
    return folder


def is_matrix(key, tensor):
    router = key.endswith(("gate.weight", "router.weight", "router.layer.weight"))
    return "layers." in key and tensor.ndim >= 2 and key.endswith((".weight", "_proj")) and not router


def publish(source, folder, published):
    """The floating model in `source` as it would be published in that format, and beside it its twin."""
    floating, stored, twin = safetensors.torch.load_file(source / "model.safetensors"), {}, {}
    if published.kind == "deepseek_v3":
        last = {key: tensor for key, tensor in floating.items() if key.startswith("model.layers.2.")}
        floating |= {key.replace("model.layers.2", MTP): tensor for key, tensor in last.items()}
    torch.manual_seed(1)
    for key, tensor in floating.items():
        chosen = is_matrix(key, tensor) and re.search(published.chosen, key)
        tensors, twin[key] = published.encode(key, tensor) if chosen else ({key: tensor}, tensor)
        stored |= tensors
    twin_folder = folder.with_name(f"{folder.name}-twin")
    for target, tensors in ((folder, stored), (twin_folder, twin)):
        copies = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()}
        safetensors.torch.save_file(copies, shutil.copytree(source, target) / "model.safetensors")
    if published.modelopt:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": published.settings}))
    else:
        packed.edit_config(folder, quantization_config=published.settings)
    return folder, twin_folder


@functools.cache
def _shared_folder():
    return tempfile.TemporaryDirectory(prefix="ductile-scaled-")


@functools.cache
def folders(name, **sizes):
    """The published model and its twin. All tests share them, so a test that edits one copies it first."""
    published, folder = FORMATS[name], Path(tempfile.mkdtemp(dir=_shared_folder().name))
    source = _save_floating(folder / "source", published.kind, published.sizes | sizes)
    return publish(source, folder / "model", published)


def load_decoded(folder):
    """The published model, as transformers decodes it while loading."""
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
    if settings["quant_method"] == "compressed-tensors":
        options["quantization_config"] = transformers.CompressedTensorsConfig(dequantize=True)
    elif settings["quant_method"] == "mxfp4":
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    else:
        options["quantization_config"] = transformers.FineGrainedFP8Config(**settings, dequantize=True)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).float()  # INT4 experts come in bf16.
