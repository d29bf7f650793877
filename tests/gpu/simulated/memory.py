"""Tensors on the simulated device, and the host memory behind them."""

import torch

_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SET = torch.ops.aten.set_.source_Storage_storage_offset
_LARGEST_POISONED = 2**28  # A larger allocation stays untouched, so that a test of huge offsets takes no memory.


class Storage(torch.UntypedStorage):
    """The device's handle on `host`. torch's C++ side knows only its first size, `capacity`."""

    @classmethod
    def over(cls, host):
        storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), device(), host.nbytes())
        storage.__class__, storage.host, storage.capacity = cls, host, host.nbytes()
        return storage

    def data_ptr(self):
        return self.host.data_ptr()

    def nbytes(self):
        return self.host.nbytes()

    size = nbytes

    def resize_(self, size):
        """As on CUDA, the memory may move, and what is added holds rubbish: here NaN, in any floating dtype."""
        if size not in (0, self.capacity):
            raise NotImplementedError("a simulated storage can only be freed, or given its first size again")
        if size != self.nbytes():
            self.host.resize_(size).fill_(0xFF)
        return self


def device():
    return torch.device("sim", 0)


def is_ours(value):
    return isinstance(value, torch.Tensor) and value.is_sim


def is_freed(tensor):
    storage = tensor.untyped_storage()
    return storage.nbytes() < storage.capacity


def on_host(tensor):
    """A CPU tensor on the same memory. A freed tensor gets a stand-in, which is good only for its shape."""
    storage = tensor.untyped_storage()
    host = torch.UntypedStorage(storage.capacity) if is_freed(tensor) else storage.host
    return _point(torch.empty(0, dtype=tensor.dtype, device="cpu"), host, tensor)


def on_device(host, storage=None):
    """A device tensor on the same memory. `storage` is the device's handle on that memory, if it has one already."""
    return repoint(torch._C._acc.create_empty_tensor((0,), host.dtype), host, storage)


def repoint(tensor, host, storage=None):
    return _point(tensor, Storage.over(host.untyped_storage()) if storage is None else storage, host)


def _point(tensor, storage, like):
    return _SET.redispatch(_CPU_KERNEL, tensor, storage, like.storage_offset(), like.shape, like.stride())


def run_on_metadata(operator, args, kwargs):
    """The CPU's kernel for a view touches no values, so it serves this device too."""
    return operator.redispatch(_CPU_KERNEL, *args, **kwargs)


def poison(host):
    """Fill a CPU tensor with values that no result survives."""
    if host.nbytes <= _LARGEST_POISONED:
        inexact = host.is_floating_point() or host.is_complex()
        host.fill_(torch.nan if inexact else host.dtype == torch.bool or min(torch.iinfo(host.dtype).max, 2**62) - 1)
    return host


def install():
    plain = torch.Tensor.data_ptr

    def data_ptr(tensor):
        """The first address is out of date once the storage has been freed and filled again."""
        if not tensor.is_sim:
            return plain(tensor)
        return tensor.untyped_storage().data_ptr() + tensor.storage_offset() * tensor.itemsize if tensor.numel() else 0

    torch.Tensor.data_ptr = data_ptr
    torch.Tensor.is_sim = property(lambda tensor: tensor.device.type == "sim")
