"""One stage of a reduction plan: some gradients, reduced over one group of replicas."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

import torch
import xxhash
from torch import Tensor, nn

from ductile.errors import InputError, StateError
from ductile.parallel.offload.streaming import batches
from ductile.state.progress import Schema, Share
from ductile.transport.group import Group

_BATCH_ELEMENTS = 1 << 24


class Stage:
    """Reduces some parameters' gradients over one group. To write your own stage, override `reduce`.

    Args:
        group: This rank's group for the stage. Any backend will do.
        parameters: The parameters' names. Several names of one tied parameter count once.
        mode: `sum` adds the gradients of the active ranks. `weighted_mean` adds those of the ranks with a positive
            weight, which are already unnormalised sums, and divides by the total weight.
        fp32: Accept fp32 gradients too, and return fp32 instead of the parameter's dtype.
        missing: If a contributing rank lacks a gradient, that is an `error`, or it adds a `zero`.
    """

    def __init__(
        self,
        group: Group,
        parameters: Sequence[str],
        mode: Literal["sum", "weighted_mean"] = "sum",
        *,
        fp32: bool = False,
        missing: Literal["error", "zero"] = "error",
    ) -> None:
        if mode not in ("sum", "weighted_mean") or missing not in ("error", "zero"):
            raise InputError(f"a mode is sum or weighted_mean and a policy error or zero, not {mode} and {missing}")
        if isinstance(parameters, str):
            raise InputError(f"a stage takes a list of names, not the one string {parameters}")
        self.group, self.parameters, self.mode, self.fp32, self.missing = group, (*parameters,), mode, fp32, missing

    @torch.no_grad()
    def copy_from(self, root: int, module: nn.Module) -> None:
        """Collective in the stage's group. Broadcast the stage's parameters, and all buffers, from `root`.

        Call it at set-up, unless every rank has already loaded the same weights.
        """
        with self.group.together() as vote:
            if not 0 <= root < self.group.world:
                raise InputError(f"the root {root} is not one of the stage's {self.group.world} ranks")
            named = dict(module.named_parameters(remove_duplicate=False))
            for name in (name for name in self.parameters if name not in named):
                raise InputError(f"the model has no parameter {name}")
            tensors = {name: named[name] for name in self.parameters} | dict(module.named_buffers())
            vote.value = [root, _digest([(name, t.shape, t.dtype) for name, t in tensors.items()])]
        vote.agreed("the root, or the names, shapes or dtypes to copy")
        for tensor in tensors.values():
            tensor.copy_(self.group.broadcast(tensor.to(self.group.device).contiguous(), root))

    def reduce(
        self, gradients: Mapping[str, Tensor], share: Share, schema: Schema
    ) -> tuple[dict[str, Tensor], int | float]:
        """Collective in the stage's group. Returns the reduced gradients as new tensors, and the sum of the shares.

        `gradients` holds this rank's gradients for the parameters in `schema`, and must not be changed. A parameter for
        which no contributing rank has a gradient is left out of the result.
        """
        with self.group.together() as vote:
            for name, _, dtype in schema if share else ():
                if name not in gradients and self.missing == "error":
                    raise StateError(f"{name} has no gradient, and the stage's policy is error")
                if name in gradients and gradients[name].dtype not in (dtype, torch.float32 if self.fp32 else dtype):
                    raise StateError(f"the gradient of {name} is {gradients[name].dtype}, and the stage takes {dtype}")
            held = sum(1 << index for index, (name, _, _) in enumerate(schema) if share and name in gradients)
            vote.value = [
                f"{self.mode}, fp32 {self.fp32}, policy {self.missing}, schema {_digest(schema)}",
                share,
                f"{held:x}",
            ]
        terms, shares, holdings = zip(*vote.values, strict=True)
        vote.values = [*terms]
        vote.agreed("the stage")
        total: int | float = sum(shares, 0)
        if self.mode == "weighted_mean" and not 0 < total < math.inf:
            raise StateError(f"the stage's weights add up to {total}, so it has no mean")
        masks = [int(mask, 16) for mask in holdings]
        results = {
            name: torch.empty(shape, dtype=torch.float32 if self.fp32 else dtype, device=self.group.device)
            for index, (name, shape, dtype) in enumerate(schema)
            if any(mask >> index & 1 for mask in masks)
        }
        flats = {name: gradient.detach().to_dense().reshape(-1) for name, gradient in gradients.items() if share}
        names = [*results]
        for cut in batches([result.numel() for result in results.values()], _BATCH_ELEMENTS):
            batch = [(names[index], part) for index, part in cut]
            sizes = [part.stop - part.start for _, part in batch]
            values = torch.zeros(sum(sizes), dtype=torch.float32, device=self.group.device)
            for (name, part), place in zip(batch, values.split(sizes), strict=True):
                if name in flats:
                    place.copy_(flats[name][part])
            values = self.group.sum_in_order(values, [rank for rank, theirs in enumerate(shares) if theirs])
            if self.mode == "weighted_mean":  # The division is in fp64, which holds a large count exactly.
                values = values.double().div_(values.new_tensor(float(total), dtype=torch.float64)).float()
            for (name, part), summed in zip(batch, values.split(sizes), strict=True):
                results[name].view(-1)[part] = summed
        return results, total


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(value).encode())
