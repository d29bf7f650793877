"""The GPU benchmark's jobs, and the ways in which the peer is set up for each."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

# The published configs of Llama-3.2-1B and Qwen3-30B-A3B, as far as they bear on speed.
LLAMA_1B = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
}
QWEN3_30B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "tie_word_embeddings": False,
}
_TINY = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "moe_intermediate_size": 64, "head_dim": 32}
_TINY |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
_TINY |= {"num_experts": 4, "num_experts_per_tok": 2}

WARM_UP_STEPS, TIMED_STEPS = 2, 5
ROWS_PER_RANK = 8
_QWEN3_LAYER, _QWEN3_ENDS = 623e6, 622e6  # parameters: of a layer, and of the embedding and the head
_STATE_BYTES = 18  # per parameter: a bf16 weight, and an fp32 master weight, gradient and two moments
_STATE_SHARE = 0.7  # of the GPUs' memory
_MOST_LAYERS, _LORA_LAYERS = 16, 8  # More would take too long to write and to load.


@dataclass(frozen=True)
class Job:
    name: str
    folder: str
    config: dict[str, Any] = field(repr=False)
    device: str
    ranks: int
    step_rows: int
    length: int = 4096
    lr: float = 1e-4
    packed: bool = False
    lora_rank: int = 0

    @property
    def model(self) -> Path:
        """The model's folder, which jobs with the same shape share."""
        return Path(self.folder, "{model_type}-{num_hidden_layers}".format(**self.config))

    def file(self, ending: str) -> Path:
        return Path(self.folder, f"{self.name}-{self.ranks}-{ending}")


def job_of(name: str, folder: Path | str, ranks: int, gpu_bytes: int | None) -> Job:
    """Return the named job, sized for GPUs of `gpu_bytes` each. With None, return its tiny form for the CPU."""
    job = Job(name, str(folder), LLAMA_1B, "cuda", ranks, ROWS_PER_RANK * ranks, packed=name == "packed")
    if name == "moe":
        job = replace(job, config=QWEN3_30B | {"num_hidden_layers": _layers_that_fit(ranks * (gpu_bytes or 0))})
    if name == "lora":
        job = replace(job, config=QWEN3_30B | {"num_hidden_layers": _LORA_LAYERS}, lr=1e-3, lora_rank=16)
    if name == "dpo":  # A pair is two sequences, so these are the other jobs' tokens in a microbatch.
        job = replace(job, length=job.length // 2, lr=2e-5)
    if gpu_bytes is None:
        config = {key: _TINY.get(key, value) for key, value in job.config.items()}
        job = replace(job, config=config, device="cpu", step_rows=2 * ranks, length=64, lr=1e-3)
    return job


def _layers_that_fit(memory: int) -> int:
    parameters = _STATE_SHARE * memory / _STATE_BYTES
    return max(1, min(_MOST_LAYERS, int((parameters - _QWEN3_ENDS) / _QWEN3_LAYER)))


# What each option of the peer is called in the results. `peers/gpu_fsdp2.py` implements them.
OPTIONS = {
    "compile": "compiled layers",
    "compiled_loss": "compiled loss",
    "liger": "Liger's layers",
    "liger_experts": "Liger's experts, not autotuned",
    "liger_loss": "Liger's fused head and loss",
    "flex": "flex attention",
    "varlen": "varlen attention",
    "unsharded": "no sharding",
    "nf4": "bitsandbytes' NF4 for attention",
    "kept": "weights and gradients kept on the GPU through a step",
}
ON_A_CPU_TOO = {"compile", "compiled_loss", "unsharded", "kept"}

# The peer's configurations. The likely fastest is first, since time may run out. The last is the least likely to fail.
PEERS = {
    "dense": [("compile", "compiled_loss"), ("liger", "compiled_loss"), ("compile", "liger_loss"), ()],
    "packed": [
        ("compile", "compiled_loss", "flex"),
        ("compile", "compiled_loss", "varlen"),
        ("liger", "compiled_loss", "varlen"),
        (),
    ],
    "moe": [("compile", "compiled_loss"), ("liger", "liger_experts", "compiled_loss"), ("liger", "liger_loss"), ()],
    "lora": [
        ("liger", "compiled_loss", "unsharded"),
        ("liger", "compiled_loss"),
        ("liger", "compiled_loss", "unsharded", "nf4"),
        ("compile", "compiled_loss", "unsharded"),
        (),
    ],
    "dpo": [("compile",), ()],
    "offload": [("compile", "compiled_loss"), ("liger", "compiled_loss"), ()],
}

# Ductile's sides, by role: each one's name and overrides.
OURS = {
    "ours": ("Ductile", []),
    "inexact": ("Ductile, `exact: false`", ["exact=false"]),
    "less offload": ("Ductile, `offload: optimizer`", ["offload=optimizer"]),
}
LESS_OFFLOAD = "less offload", ("compile", "compiled_loss", "kept")
"""Two sides whose GPU memory grows with the model. They are shown, and not judged."""


def peer_name(job: Job, options: tuple[str, ...]) -> str:
    base = "PEFT" if "unsharded" in options else "FSDP2 + PEFT" if job.lora_rank else "FSDP2"
    base = "TRL on FSDP2" if job.name == "dpo" else base
    base = "FSDP2 with CPU offload" if job.name == "offload" else base
    if not job.lora_rank:
        return ", ".join([base, *(OPTIONS[option] for option in options)])
    names = OPTIONS | {"compile": "compiled attention"}
    return ", ".join([f"{base} on bf16 {'experts' if 'nf4' in options else 'weights'}", *map(names.get, options)])
