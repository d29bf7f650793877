"""Writing a checkpoint's adapters as PEFT saves them."""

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
from ductile.layout.copy import Fill
from ductile.layout.piece import Box, Span
from ductile.models.lora.adapt import Plan
from ductile.models.lora.full import outermost
from ductile.models.lora.merge import Merged
from ductile.models.lora.peft_full import PEFT_PREFIX, PEFT_ROWS
from ductile.models.matrices import Matrix
from ductile.models.score_head import SCORE_MODULE
from ductile.models.tokens.tables import tables_of
from ductile.nn.projection import TOKEN_ROWS, TRAINED_IN_FULL, Adapter

_PART_ELEMENTS = 1 << 19


class PeftAdapter:
    """The tensors and the config that PEFT needs to compute what an adapted module does.

    `weights` fills the module's tensors. It is asked for frozen ones only if a module that is trained in full has
    buffers, or if a head has both an adapter and trained rows.
    """

    def __init__(self, module: Any, plan: Plan, weights: Fill) -> None:
        self._weights, self._targets = Merged(module, [], weights), peft_targets(plan.changed)
        self._shells = module.state_dict(keep_vars=True)
        self._scores = bool(vars(getattr(module, SCORE_MODULE, module)).get(TRAINED_IN_FULL))
        trained = [*plan.adaptation.modules, *[SCORE_MODULE] * self._scores]
        tables = tables_of(module)
        tied = [table.path for table in tables] if tables and tables[-1].tied else []
        # PEFT trains a copy of each module that it saves, so a tied pair is saved as two.
        self._tie = bool(tied and not plan.tables)
        self._modules = outermost(module, [*trained, *tied * self._tie])
        self._tie &= tied[-1:] == ["lm_head"] and tables[-1].module.bias is None and {*tied} <= {*self._modules}
        inside = tuple(f"{path}." for path in self._modules)
        self._names = {PEFT_PREFIX + name: name for name in self._shells if name.startswith(inside)}
        self._indices: dict[str, list[int]] = {}
        adapted = {target.matrix.full("weight") for target in self._targets}
        for table in (table for table in plan.tables if plan.adaptation.tokens and not table.tied):
            sharing = [f"{other.path}.weight" for other in tables if other.name == table.name]
            if adapted.isdisjoint(sharing):
                self._indices[table.path] = list(plan.adaptation.tokens)
                self._names[f"{PEFT_PREFIX}{table.path}.{PEFT_ROWS}"] = f"{table.path}.{TOKEN_ROWS}"
            else:  # PEFT cannot give one layer both, so it gets the whole weight, as it would save that itself.
                stem = PEFT_PREFIX + table.path + ".base_layer" * (table.name in adapted)
                self._names[f"{stem}.weight"] = table.name
                self._shells.setdefault(table.name, table.module.weight)
        self._pairs = {f"{target.stem}.lora_{which}.weight": target for target in self._targets for which in "AB"}

    def specs(self, dtype: torch.dtype) -> list[Spec]:
        specs = [spec for target in self._targets for spec in target.specs(dtype)]
        for key, name in self._names.items():
            shell = self._shells[name]
            specs.append(Spec(key, dtype if shell.is_floating_point() else shell.dtype, tuple(shell.shape)))
        return specs

    def values(self, key: str) -> Iterator[Tensor]:
        """Yield the tensor to store under `key`, in consecutive chunks."""
        if key in self._pairs:
            yield self._pairs[key].value(key, lambda name: self._read(name).view(self._shells[name].shape))
            return
        for offset in range(0, self._shells[self._names[key]].numel(), _PART_ELEMENTS):
            yield self._read(self._names[key], offset, _PART_ELEMENTS)

    def config(self, base: str) -> dict[str, Any]:
        address = Address.parse(base) if is_hub_name(base) else Address(base)
        config = {
            "peft_type": "LORA",
            "task_type": "SEQ_CLS" if self._scores else "CAUSAL_LM",
            "base_model_name_or_path": address.name,
            "revision": address.revision,
            "inference_mode": True,
            **_lora_fields(self._targets),
            "modules_to_save": list(self._modules) or None,
        }
        # Older readers warn of fields that they do not know, so these are written only if they are needed.
        needed = {"trainable_token_indices": self._indices, "ensure_weight_tying": self._tie}
        return config | {key: value for key, value in needed.items() if value}

    def _read(self, name: str, offset: int = 0, length: int | None = None) -> Tensor:
        shell = self._shells[name]
        span = Span.of(Box.whole(tuple(shell.shape))).part(offset, length or shell.numel())
        out = torch.empty(len(span), dtype=torch.float32 if shell.is_floating_point() else shell.dtype, device="cpu")
        self._weights(name, span, out)
        return out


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


def _lora_fields(targets: Sequence[PeftTarget]) -> dict[str, Any]:
    usual = Counter(target.adapter for target in targets).most_common(1)[0][0]
    stacks = [target.matrix.name for target in targets if target.matrix.projection.experts]
    layers = [target.matrix for target in targets if not target.matrix.projection.experts]
    ranks, alphas = {}, {}
    for target in targets:
        adapter, pattern = target.adapter, re.escape(target.matrix.name)
        if adapter.rank != usual.rank:
            ranks[pattern] = adapter.rank
        if (adapter.alpha, adapter.rslora) != (usual.alpha, usual.rslora):
            factor = math.sqrt(adapter.rank) ** (adapter.rslora - usual.rslora)
            alphas[pattern] = _plain(adapter.alpha * factor)
    return {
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
    }


def _plain(number: float) -> float:
    """Some readers want a whole alpha to be an integer."""
    return int(number) if float(number).is_integer() else number
