"""Counting the peer: stock transformers with its grouped experts, FSDP2, and fused AdamW."""

import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from tests.gpu import simulated
from tests.gpu.launches.jobs import RANKS, TOKENS, VOCABULARY, Measured


def measure(config):
    """In bf16 with fp32 masters, and a clip of 1.0. It reads neither its loss nor its norm, as a logger would."""
    with simulated.first_of(RANKS) as group:
        torch.use_deterministic_algorithms(False)
        torch.manual_seed(0)
        experts = {"experts_implementation": "grouped_mm"} if hasattr(config, "num_experts") else {}
        model = transformers.AutoModelForCausalLM.from_config(config, **experts)
        mesh, policy = init_device_mesh("sim", (RANKS,)), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for module in [*model.model.layers, model]:
            fully_shard(module, mesh=mesh, mp_policy=policy)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for _ in ("warm up", "count"):
            with simulated.counting() as microbatch:
                ids = torch.randint(VOCABULARY, (1, TOKENS)).to(group.device, non_blocking=True)
                model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
            with simulated.counting() as step:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
                optimizer.step()
                optimizer.zero_grad()
    return Measured(microbatch, step)
