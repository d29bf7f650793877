"""PyTorch's distributed checkpoint (DCP), saving and loading the state of an FSDP2 model with AdamW."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed._state_dict_utils import _create_cpu_state_dict
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks.harness.devices import CUDA

# The ways in which a background save can copy the state aside.
STAGERS = _DEFAULT, _CACHED, _KEPT = "DCP, by default", "DCP, `cache_staged_state_dict`", "DCP, a kept `DefaultStager`"


class ShardedState:
    """This rank's shards of the weights and AdamW moments, as a state dict that is built once."""

    def __init__(self, config: Any, device: torch.device) -> None:
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        for unit in (*model.model.layers, model):
            fully_shard(unit, mesh=mesh)
        model.to_empty(device=device)
        weights, moments = get_state_dict(model, torch.optim.AdamW(model.parameters(), fused=True))
        if model.config.tie_word_embeddings:  # DCP would write the tied matrix twice.
            del weights["lm_head.weight"]
        self._state = {"model": weights, "optimizer": moments}

    def tensors(self) -> list[torch.Tensor]:
        moments = (s[kind] for s in self._state["optimizer"]["state"].values() for kind in ("exp_avg", "exp_avg_sq"))
        return [tensor.to_local() for tensor in (*self._state["model"].values(), *moments)]

    def background_saver(self, stager: str, path: Path) -> Callable[[], Any]:
        """Return a function that starts a background save and returns its future."""
        start = functools.partial(dcp.async_save, self._state, process_group=dist.new_group(backend="gloo"))
        if stager == _DEFAULT:
            return functools.partial(start, checkpoint_id=path)
        # Syncing comes after the stall, so it would only make the benchmark longer.
        writer = dcp.FileSystemWriter(path, sync_files=False, cache_staged_state_dict=stager == _CACHED)
        if stager == _CACHED and not CUDA:  # DCP's own cache is pinned, which needs a GPU. This one is not pinned.
            writer.state_dict_cache = _create_cpu_state_dict(self._state)
        kept = DefaultStager(StagingOptions(CUDA, False, False, CUDA)) if stager == _KEPT else None
        return functools.partial(start, storage_writer=writer, async_stager=kept)

    def save(self, path: Path, threads: int) -> None:
        writer = dcp.FileSystemWriter(path, sync_files=True, thread_count=threads)
        dcp.save(self._state, storage_writer=writer, planner=dcp.DefaultSavePlanner(enable_plan_caching=True))

    def load(self, path: Path) -> None:
        dcp.load(self._state, checkpoint_id=path)
