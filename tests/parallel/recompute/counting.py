"""One microbatch at each level of recompute: its gradients, the bytes that wait for backward, and the matmuls."""

import gc
from contextlib import ExitStack
from dataclasses import dataclass
from unittest import mock

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ductile
from ductile.kernels.cpu.native.library import CallQueue
from tests.support import tiny
from tests.support.sharded import whole

LEVELS = (False, "selective", True, "offload")
TOKENS = 40
_OPERATORS = ("mm", "addmm", "addmm_", "bmm", "baddbmm")
_C_KERNELS = (
    "product",
    "project",
    "project_backward",
    "experts",
    "experts_backward",
    "attention",
    "attention_backward",
)
_TRITON_KERNELS = ("_grouped_matmul", "attention_forward")


class Watch(TorchDispatchMode):
    """Counts the calls of matmuls and attention of every kind, and the memory that is allocated on a device."""

    def __init__(self, device):
        super().__init__()
        self.matmuls, self._device, self._made, self._patches = 0, device, {}, ExitStack()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        self.matmuls += name in _OPERATORS or name.startswith("_scaled_dot_product")
        given, made = ([t for t in tree_leaves(x) if self._counts(t)] for x in ((args, kwargs), out))
        old = {StorageWeakRef(tensor.untyped_storage()) for tensor in given}
        new = {StorageWeakRef(tensor.untyped_storage()): tensor.untyped_storage().nbytes() for tensor in made}
        self._made |= {storage: size for storage, size in new.items() if storage not in old}
        return out

    def _counts(self, value):
        return torch.is_tensor(value) and value.layout == torch.strided and value.device.type == self._device.type

    def __enter__(self):
        self._count(CallQueue, "add", lambda queue, name, *_: name in _C_KERNELS)
        if self._device.type != "cpu":
            from triton.runtime.jit import KernelInterface

            self._count(KernelInterface, "__getitem__", lambda kernel, grid: kernel.__name__ in _TRITON_KERNELS)
        return super().__enter__()

    def __exit__(self, *error):
        self._patches.close()
        return super().__exit__(*error)

    def _count(self, owner, method, is_matmul):
        plain = getattr(owner, method)

        def counted(*arguments):
            self.matmuls += is_matmul(*arguments)
            return plain(*arguments)

        self._patches.enter_context(mock.patch.object(owner, method, counted))

    def alive(self):
        gc.collect()
        return sum(size for storage, size in self._made.items() if not storage.expired())


@dataclass
class Measured:
    gradients: dict
    kept: int  # bytes on the device after the forward pass
    matmuls: int  # in backward


def measure(group, folder, dtype, levels=LEVELS, **adaptation):
    return {level: _measure(group, folder, dtype, level, adaptation) for level in levels}


def _measure(group, folder, dtype, level, adaptation):
    opened = ductile.open_model(str(folder), dtype, **adaptation)
    model = ductile.shard(opened.module.train(), group, weights=opened.weights, recompute=level)
    generator = torch.Generator().manual_seed(0)
    for name, piece in model.pieces.items():
        if "lora_B" in name:  # It starts at zero, which would hide a term that is lost or added twice.
            piece.copy_(torch.randn(piece.shape, generator=generator) / 10)
    ids = torch.randint(3, tiny.VOCABULARY, (1, TOKENS), generator=generator)
    window, loss_of = ductile.Window(model), ductile.CausalLoss(model)

    def forward():
        torch.manual_seed(1)
        return loss_of(ids, ids)

    window.backward(forward(), count=TOKENS - 1)
    gradients = whole(model, window.finish_sums().pieces)
    with Watch(group.device) as watch:
        loss = forward()
        kept, in_forward = watch.alive(), watch.matmuls
        window.backward(loss, count=TOKENS - 1)
    return Measured(gradients, kept, watch.matmuls - in_forward)
