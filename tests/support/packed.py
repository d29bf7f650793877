"""Quantised model folders and their floating twins, made without Ductile."""

import json
import shutil

import pytest
import safetensors.torch
import torch

from tests.support import tiny

# AWQ needs multiples of 8.
AWQ_SIZES = {"hidden_size": 24, "intermediate_size": 24, "moe_intermediate_size": 24, "head_dim": 8}


def bitsandbytes():
    """A test that needs it is skipped where it is missing, as on an offline GPU host."""
    return pytest.importorskip("bitsandbytes.functional")


def decode(words, state):
    """The AVX-512 kernel assumes that no block runs across rows, so it is given one block a row."""
    count, block = state.shape.numel(), state.blocksize
    padded = torch.nn.functional.pad(words.flatten(), (0, len(state.absmax) * block // 2 - words.numel()))
    shape = (len(state.absmax), block)
    values = torch.ops.bitsandbytes.dequantize_4bit(padded[:, None], state.absmax, block, "nf4", shape, torch.float32)
    return values.flatten()[:count].view(state.shape)


def awq_words(values):
    """[rows, columns] of 0 to 15, packed a column at a time as the format describes."""
    words = torch.zeros(len(values), values.shape[1] // 8, dtype=torch.int64)
    for column in range(values.shape[1]):
        words[:, column // 8] += values[:, column].long() << 4 * (0, 4, 1, 5, 2, 6, 3, 7)[column % 8]
    return torch.where(words >= 2**31, words - 2**32, words).int()


def awq(weight, group):
    """An [outputs, inputs] weight's three tensors, and the values that they stand for."""
    grouped = weight.T.reshape(-1, group, len(weight))
    low, high = grouped.amin(dim=1, keepdim=True), grouped.amax(dim=1, keepdim=True)
    scales = ((high - low) / 15).half()
    zeros = (-low / scales).round().clamp(0, 15).int()
    q = (grouped / scales + zeros).round().clamp(0, 15).int()  # As floats, some would be -0.
    tensors = {"qweight": awq_words(q.flatten(0, 1)), "qzeros": awq_words(zeros[:, 0]), "scales": scales[:, 0]}
    return tensors, ((q - zeros) * scales.float()).flatten(0, 1).T


def is_hidden(key, tensor):
    router = key.endswith(("gate.weight", "router.weight", "router.layer.weight"))
    return ".layers." in key and tensor.ndim == 2 and key.endswith(".weight") and not router


def publish(source, folder, kind, chosen=is_hidden, group=8, **options):
    """The model as it would be published in that format, and beside it its floating twin."""
    packed, twin = {}, {}
    for key, tensor in safetensors.torch.load_file(source / "model.safetensors").items():
        packed[key] = twin[key] = tensor
        if chosen(key, tensor) and kind == "awq":
            tensors, twin[key] = awq(packed.pop(key), group)
            packed |= {key.replace(".weight", f".{part}"): value for part, value in tensors.items()}
        elif chosen(key, tensor):
            packed[key], state = bitsandbytes().quantize_4bit(tensor, quant_type="nf4", **options)
            packed |= {f"{key}.{part}": value.clone() for part, value in state.as_dict(packed=True).items()}
            if state.nested:
                state.absmax = bitsandbytes().dequantize_blockwise(state.absmax, state.state2) + state.offset
            twin[key] = decode(packed[key].view(torch.uint8), state)
    settings = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    if kind == "awq":
        settings = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm", "zero_point": True}
    twin_folder = folder.with_name(folder.name + "-twin")
    for target, tensors in ((folder, packed), (twin_folder, twin)):
        shutil.copytree(source, target)
        safetensors.torch.save_file({k: t.contiguous() for k, t in tensors.items()}, target / "model.safetensors")
    edit_config(folder, quantization_config=settings)
    return folder, twin_folder


def edit_config(folder, name="config.json", **fields):
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | fields))


def edit_weights(folder, change, name="model.safetensors"):
    tensors = {key: tensor.clone() for key, tensor in safetensors.torch.load_file(folder / name).items()}
    change(tensors)
    safetensors.torch.save_file(tensors, folder / name)


def load_as_nf4(folder, chosen=lambda name: True):
    """The stock model, with the values that bitsandbytes gives each hidden matrix and each whole stack of experts."""
    model = tiny.load_model(folder)
    for name, parameter in model.named_parameters():
        if (is_hidden(name, parameter) or parameter.ndim == 3) and chosen(name):
            parameter.data = decode(*bitsandbytes().quantize_4bit(parameter.data.contiguous(), quant_type="nf4"))
    return model
