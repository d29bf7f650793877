"""Writing a checkpoint's adapters as PEFT saves them."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ductile.files.header import Spec
from ductile.hub.address import Address, is_hub_name
from ductile.models.lora.peft_import import PEFT_PREFIX
from ductile.models.matrices import Matrix
from ductile.nn.projection import Adapter


@dataclass(frozen=True, eq=False)
class PeftTarget:
    """A matrix's one adapter in PEFT. Separate gate and up adapters are joined: their ranks add, with zeros in B."""

    matrix: Matrix
    stem: str

    @property
    def adapter(self) -> Adapter:
        first, *others = self.matrix.projection.adapters
        rank = first.rank + sum(other.rank for other in others)
        growth = rank / first.rank
        return replace(first, rank=rank, alpha=first.alpha * (math.sqrt(growth) if first.rslora else growth))

    def specs(self, dtype: torch.dtype) -> Iterator[Spec]:
        projection = self.matrix.projection
        width = math.prod(projection.experts) * self.adapter.rank
        yield Spec(f"{self.stem}.lora_A.weight", dtype, (width, projection.inputs))
        yield Spec(f"{self.stem}.lora_B.weight", dtype, (projection.outputs, width))

    def value(self, key: str, read: Callable[[str], Tensor]) -> Tensor:
        """The tensor to store under `key`. PEFT flattens experts as the slowest index of A and the fastest of B."""
        projection, parts = self.matrix.projection, []
        if key.endswith(".lora_A.weight"):
            return torch.cat([read(self.matrix.full(projection.names_of(a)[0])) for a in projection.adapters], dim=-2)
        for adapter in projection.adapters:
            b = read(self.matrix.full(projection.names_of(adapter)[1])).float()
            parts.append(b.new_zeros(*projection.experts, projection.outputs, adapter.rank))
            parts[-1][..., projection.outputs_of(adapter), :] = b * (adapter.scale / projection.adapters[0].scale)
        joined = torch.cat(parts, dim=-1)
        return joined.permute(1, 2, 0) if projection.experts else joined


def peft_targets(matrices: Sequence[Matrix]) -> list[PeftTarget]:
    """The adapted matrices with their keys. PEFT wraps a module once for each parameter, the first one innermost."""
    adapted = [matrix for matrix in matrices if matrix.projection.adapters]
    outside, targets = Counter(matrix.path for matrix in adapted), []
    for matrix in adapted:
        outside[matrix.path] -= 1
        targets.append(PeftTarget(matrix, PEFT_PREFIX + matrix.path + ".base_layer" * outside[matrix.path]))
    return targets


def peft_config(targets: Sequence[PeftTarget], base: str, score_head: str | None = None) -> bytes:
    usual = Counter(target.adapter for target in targets).most_common(1)[0][0]
    stacks = [target.matrix.name for target in targets if target.matrix.projection.experts]
    layers = [target.matrix for target in targets if not target.matrix.projection.experts]
    address = Address.parse(base) if is_hub_name(base) else Address(base)
    ranks, alphas = {}, {}
    for target in targets:
        adapter, pattern = target.adapter, re.escape(target.matrix.name)
        if adapter.rank != usual.rank:
            ranks[pattern] = adapter.rank
        if (adapter.alpha, adapter.rslora) != (usual.alpha, usual.rslora):
            factor = math.sqrt(adapter.rank) ** (adapter.rslora - usual.rslora)
            alphas[pattern] = _plain(adapter.alpha * factor)
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if score_head else "CAUSAL_LM",
        "base_model_name_or_path": address.name,
        "revision": address.revision,
        "inference_mode": True,
        "r": usual.rank,
        "lora_alpha": _plain(usual.alpha),
        "lora_dropout": 0.0 if stacks else usual.dropout,  # PEFT refuses dropout on parameters
        "use_rslora": usual.rslora,
        "bias": "none",
        "fan_in_fan_out": not stacks and any(matrix.projection.transposed for matrix in layers),
        "target_modules": [matrix.name for matrix in layers],
        "target_parameters": stacks or None,
        "rank_pattern": ranks,
        "alpha_pattern": alphas,
        "modules_to_save": score_head and [score_head],
    }
    return json.dumps(config, indent=2).encode() + b"\n"


def _plain(number: float) -> float:
    """Some readers want a whole alpha to be an integer."""
    return int(number) if float(number).is_integer() else number
