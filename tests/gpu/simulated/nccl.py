"""NCCL's rules, over gloo.

A process group that asks for "nccl" takes only contiguous tensors on the device. The result of an asynchronous
collective is rubbish until `wait()`, and its input must not change until then.

The backend "fake" stands for NCCL too. There are then no other processes, and each peer acts as a copy of this rank.
That is for counting, and never for results.
"""

import functools
import inspect

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg

from tests.gpu.simulated import counts, memory

_backends = {}  # what each process group was asked to be

# Each collective's output and input, by their place among its arguments, and its result if all ranks are alike.
_GATHER = 0, 1, lambda data, world, given: data.flatten().repeat(world)
_SCATTER = 0, 1, lambda data, world, given: _reduced(data.flatten().chunk(world)[0], world, given)
_COLLECTIVES = {
    "all_gather_single": _GATHER,
    "all_gather_into_tensor": _GATHER,
    "reduce_scatter_single": _SCATTER,
    "reduce_scatter_tensor": _SCATTER,
    "all_gather": (0, 1, lambda data, world, given: [data] * world),
    "all_reduce": (0, 0, lambda data, world, given: _reduced(data, world, given)),
    "broadcast": (0, 0, lambda data, world, given: data),
    "all_to_all_single": (0, 1, lambda data, world, given: _exchanged(data, world, given)),
}
NAMES = [name for name in _COLLECTIVES if hasattr(dist, name)]


def _reduced(data, world, given):
    return data * world if given.get("op", dist.ReduceOp.SUM) == dist.ReduceOp.SUM else data


def _exchanged(data, world, given):
    """Each peer sends as many rows as are expected of it: the first of this rank's, and zeros if those run out."""
    sizes = given.get("output_split_sizes") or [len(data) // world] * world
    padded = torch.cat([data, data.new_zeros(max(sizes), *data.shape[1:])])
    return torch.cat([padded[:size] for size in sizes])


def install():
    for name in NAMES:
        setattr(dist, name, functools.partial(_collective, name, getattr(dist, name), *_COLLECTIVES[name]))
    for name in ("isend", "irecv", "send", "recv"):
        setattr(dist, name, functools.partial(_between_hosts, getattr(dist, name)))
    init_process_group, new_group = dist.init_process_group, dist.new_group
    dist.Backend.backend_capability["fake"].append("sim")

    def start(backend, *args, device_id=None, **options):
        init_process_group("gloo" if backend == "nccl" else backend, *args, **options)
        _backends.clear()
        _backends[dist.group.WORLD.group_name] = "nccl" if backend == "fake" else backend

    def divide(ranks=None, timeout=None, backend=None, *args, device_id=None, **options):
        group = new_group(ranks, timeout, "fake" if _peers_are_copies() else "gloo", *args, **options)
        if isinstance(group, dist.ProcessGroup):
            _backends[group.group_name] = backend or _backend()
        return group

    dist.init_process_group, dist.new_group, dist.get_backend = start, divide, _backend
    dist.barrier = lambda group=None: dist.distributed_c10d.all_reduce(torch.zeros(1), group=group)


def _backend(group=None):
    return _backends[(group or dist.group.WORLD).group_name]


def _peers_are_copies():
    return dist.distributed_c10d.get_backend() == "fake"


def _between_hosts(function, tensor, *args, **options):
    if memory.is_ours(tensor) or _backend(options.get("group")) != "gloo":
        raise NotImplementedError("only gloo's sends and receives, of CPU tensors, are simulated")
    return function(tensor, *args, **options)


def _collective(name, function, output_place, input_place, among_copies, /, *args, **options):
    given = inspect.signature(function).bind(*args, **options).arguments
    names, group = [*given], given.get("group")
    output, data = given[names[output_place]], given[names[input_place]]
    outputs, on_nccl = output if isinstance(output, list) else [output], _backend(group) == "nccl"
    for tensor in (*outputs, data):
        if memory.is_ours(tensor) != on_nccl:
            raise RuntimeError(f"{name} on {_backend(group)} got a tensor on {tensor.device}")
        if on_nccl and not tensor.is_contiguous():
            raise ValueError(f"Tensors must be contiguous, and {name} got one that is not")
        if on_nccl and tensor.numel() and memory.is_freed(tensor):
            raise RuntimeError(f"an illegal memory access: {name} got a tensor whose storage has been freed")
        if on_nccl and tensor.dtype in (torch.int16, torch.uint16, torch.uint32, torch.uint64):
            raise TypeError(f"NCCL does not take {tensor.dtype}")
    if not on_nccl and not _peers_are_copies():
        return function(*args, **options)

    if on_nccl:
        counts.note("collectives", name.removesuffix("_single").removesuffix("_into_tensor").removesuffix("_tensor"))
        data, outputs = memory.on_host(data), [*map(memory.on_host, outputs)]
    sent = data.clone()
    if _peers_are_copies():
        results = among_copies(sent, dist.get_world_size(group), given)
    else:
        results = [*map(torch.empty_like, outputs)] if isinstance(output, list) else outputs[0].clone()
        function(**given | {names[input_place]: sent} | {names[output_place]: results, "async_op": False})
    work = _Work(name, data, outputs, results if isinstance(output, list) else [results])
    return work if given.get("async_op") else work.wait() and None


class _Work(dist.Work):
    def __init__(self, name, data, outputs, results):
        super().__init__()
        for output in outputs:
            memory.poison(output)
        self._name, self._data, self._sent, self._late = name, data, data.clone(), [*zip(outputs, results, strict=True)]

    def wait(self, timeout=None):
        """The stream waits, and the host does not."""
        if self._late:
            now = self._data if self._data.untyped_storage().nbytes() or not self._data.numel() else self._sent[:0]
            if not torch.equal(*(tensor.reshape(-1).view(torch.uint8) for tensor in (now, self._sent))):
                raise RuntimeError(f"the input of {self._name} changed while it was in flight")
        while self._late:
            output, result = self._late.pop()
            output.copy_(result.view(output.shape))
        return True
