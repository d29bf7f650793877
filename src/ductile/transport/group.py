"""A set of ranks, and the collectives between them. One rank needs no process group."""

import copy
import functools
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ductile import errors
from ductile.transport import nccl
from ductile.transport.device import device_of_backend, download, synchronize, with_index
from ductile.transport.interface import explaining_gloo
from ductile.transport.stream_waits import stream_waiting
from ductile.transport.threads import starting_patient_threads
from ductile.transport.vote import Vote
from ductile.transport.waits import waiting

_FRAME_BYTES = 1024  # Most messages fit in this, and then cost one collective.


@dataclass(frozen=True)
class Pending:
    """A collective in flight. It keeps its input alive."""

    result: Tensor
    works: Sequence[Any] = ()
    source: Tensor | None = None

    def wait(self) -> Tensor:
        """Return the result. With NCCL this makes the current stream wait, not the host."""
        if self.works:
            with waiting(), stream_waiting(self.result.device):
                for work in self.works:
                    work.wait()
        return self.result


class _Upload:
    """The copy back to the GPU that ends a collective which went through the host."""

    def __init__(self, on_host: Pending, result: Tensor) -> None:
        self._left, self._result = [on_host], result

    def wait(self) -> None:
        while self._left:
            self._result.detach().copy_(self._left.pop().wait())


class Group:
    """The ranks that share a model. `ductile.start()` makes one; `Group(process_group)` wraps your own.

    With a gloo process group and a GPU as `device`, tensors travel through the host. That is slow, but it lets several
    ranks share one GPU, which NCCL refuses. `timeout` applies to the process groups that this one creates.
    """

    def __init__(
        self,
        process_group: dist.ProcessGroup | None = None,
        device: torch.device | str | None = None,
        *,
        timeout: timedelta | None = None,
        _host: dist.ProcessGroup | None = None,
    ) -> None:
        if process_group is None and dist.is_initialized():
            process_group = dist.group.WORLD
        self.process_group = process_group
        self.rank = dist.get_rank(process_group) if process_group is not None else 0
        self.world = dist.get_world_size(process_group) if process_group is not None else 1
        backend = str(dist.get_backend(process_group)) if process_group is not None else "gloo"
        self.device = with_index(torch.device(device) if device else device_of_backend(backend))
        self._backend, self._timeout = backend, timeout
        self._splits: dict[object, Group] = {}
        self._connected: set[str] = set()
        # Messages stay on the host, so that agreeing on something never waits for a device.
        self._host = process_group
        if backend != "gloo" and self.world > 1:
            self._host = _host or self._new_group([range(self.world)], "gloo")

    def _new_group(
        self, parts: Sequence[Sequence[int]], backend: str, timeout: timedelta | None = None
    ) -> dist.ProcessGroup:
        """Collective. Create a process group for each part, and return the one that this rank is in."""
        assert self.process_group is not None
        ranks = dist.get_process_group_ranks(self.process_group)
        # With local synchronisation, torch names a group by what else each member has created, and members may differ
        # in that. So it is used only when this group lacks some processes, which then cannot take part.
        local = len(ranks) < dist.get_world_size()
        for part in parts:
            if self.rank in part or not local:
                members = [ranks[rank] for rank in part]
                explaining = explaining_gloo() if backend == "gloo" else nullcontext()
                with waiting(), starting_patient_threads(self.device), explaining:
                    made = dist.new_group(members, timeout or self._timeout, backend, use_local_synchronization=local)
                if self.rank in part:
                    mine = made
        return mine

    def new_host_group(self) -> dist.ProcessGroup:
        """Collective. The same ranks on new gloo connections."""
        return self._new_group([range(self.world)], "gloo")

    @functools.cached_property
    def background(self) -> "Group":
        """The same ranks on their own connections, for the background thread. The first use is collective."""
        return self if self.world == 1 else Group(self.new_host_group())

    def split(
        self, parts: Sequence[Sequence[int]], *, label: str = "", timeout: timedelta | None = None, connect: bool = True
    ) -> "Group":
        """Collective. Divide the ranks into these ascending parts, and return the group of this rank's part.

        The same parts give the same group again, unless `label` or `timeout` asks for other connections. With
        `connect`, NCCL allocates its buffers now. Turn that off for a group that only exchanges messages.
        """
        part = self._part(parts, label, timeout)
        if connect:
            self._connect("ring")
            part._connect("ring")
            part._connect("pairs")
        return part

    def _part(self, parts: Sequence[Sequence[int]], label: str, timeout: timedelta | None) -> "Group":
        if self.world == 1 or (len(parts) == 1 and not label and not timeout):
            return self
        if (key := (tuple(map(tuple, parts)), label, timeout)) not in self._splits:
            if len(parts) == self.world:
                part = self._splits[key] = copy.copy(self)
                vars(part).pop("background", None)
                part.process_group, part._host, part._splits, part.rank, part.world = None, None, {}, 0, 1
            else:
                host = None if self._backend == "gloo" else self._new_group(parts, "gloo", timeout)
                made = self._new_group(parts, self._backend, timeout)
                self._splits[key] = Group(made, self.device, timeout=timeout or self._timeout, _host=host)
        return self._splits[key]

    def _connect(self, how: str) -> None:
        """Collective. Make NCCL allocate its buffers now. It would do so at their first use, near peak memory.

        All-to-all needs buffers for every pair of ranks, so only the parts of a split get those.
        """
        if self.world == 1 or self.device.type == "cpu" or self._backend == "gloo" or how in self._connected:
            return
        self._connected.add(how)
        rows = torch.zeros(self.world, 4, device=self.device)
        with waiting():  # Making a communicator blocks the host.
            if how == "pairs":
                self.all_to_all(rows).wait()
            else:
                self.all_gather(rows[0]).wait()
                self.all_reduce(self.broadcast(rows), dist.ReduceOp.MAX)
        synchronize(self.device)  # Two communicators that start at once can deadlock.

    def has_failed(self) -> bool:
        """Whether NCCL has reported a failure in this group or in a part of it. Another thread may ask."""
        mine = self.process_group is not None and nccl.has_failed(self.process_group)
        return mine or any(part.has_failed() for part in self._splits.copy().values())

    def require_no_failure(self) -> None:
        """Raise if NCCL has failed, since an aborted collective leaves garbage. Call it after a host sync."""
        if self.has_failed():
            raise errors.RankError("an NCCL collective has failed or timed out, so its results cannot be used")

    def forget(self) -> None:
        """Drop the references to the process groups, so that destroying them ends their threads.

        A gloo thread that is still freeing a tensor when Python exits aborts the process.
        """
        parts, self._splits = [*self._splits.values(), vars(self).pop("background", self)], {}
        self.process_group = self._host = None
        for part in parts:
            if part is not self:
                part.forget()

    def all_gather(self, shard: Tensor) -> Pending:
        """Start an all-gather, whose result is [world, len(shard)]."""
        if self.world == 1:
            return Pending(shard.unsqueeze(0))
        out = shard.new_empty(self.world, shard.numel())
        if self._through_host(shard):
            return Pending(out, [_Upload(self.all_gather(download(shard)), out)])
        if shard.device.type != "cpu":
            gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # torch 2.13 renamed it.
            return Pending(out, [gather(out.view(-1), shard, self.process_group, async_op=True)], shard)
        # gloo's own all-gather stages everything through a second buffer, and takes three times as long.
        peers = [(self.rank + step) % self.world for step in range(1, self.world)]
        works = [dist.irecv(out[peer], group=self._host, group_src=peer) for peer in peers]
        works += [dist.isend(shard, group=self._host, group_dst=peer) for peer in peers]
        out[self.rank].copy_(shard)
        return Pending(out, works, shard)

    def all_to_all(self, data: Tensor, sent: list[int] | None = None, received: list[int] | None = None) -> Pending:
        """Start an all-to-all. Row r goes to rank r, unless `sent` and `received` give each rank's number of rows."""
        if self.world == 1:
            return Pending(data)
        out = torch.empty_like(data) if received is None else data.new_empty(sum(received), *data.shape[1:])
        if self._through_host(data):
            return Pending(out, [_Upload(self.all_to_all(download(data), sent, received), out)])
        return Pending(
            out, [dist.all_to_all_single(out, data, received, sent, self.process_group, async_op=True)], data
        )

    def reduce_scatter(self, data: Tensor) -> Pending:
        """Start a reduce-scatter from [world, n] to [1, n]. The backend chooses the order of the additions."""
        if self.world == 1:
            return Pending(data)
        out = data.new_empty(1, data.shape[1])
        if self._through_host(data):
            return Pending(out, [_Upload(self.reduce_scatter(download(data)), out)])
        reduce = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        return Pending(out, [reduce(out.view(-1), data.view(-1), group=self.process_group, async_op=True)], data)

    def all_reduce(self, data: Tensor, op: Any) -> Tensor:
        """All-reduce in place. Use it only where the order cannot matter: for maxima, and for sums of integers."""
        if self._through_host(data):
            data.detach().copy_(self.all_reduce(download(data), op))
        elif self.world > 1:
            with waiting(), stream_waiting(data.device):
                dist.all_reduce(data, op, self._host if data.device.type == "cpu" else self.process_group)
        return data

    def sum_in_order(self, flat: Tensor, ranks: Sequence[int] | None = None) -> Tensor:
        """A reproducible all-reduce into a new tensor. It adds `ranks` (all by default) in order, in fp32 or wider."""
        size = -(-len(flat) // self.world)
        rows = self.all_to_all(F.pad(flat, (0, size * self.world - len(flat))).view(self.world, size)).wait()
        first, *others = range(self.world) if ranks is None else ranks
        total = rows[first].to(torch.promote_types(flat.dtype, torch.float32))
        for rank in others:
            total.add_(rows[rank])
        return self.all_gather(total.to(flat.dtype)).wait().view(-1)[: len(flat)]

    def broadcast(self, data: Tensor, root: int = 0) -> Tensor:
        """Broadcast in place."""
        if self._through_host(data):
            data.detach().copy_(self.broadcast(download(data), root))
        elif self.world > 1:
            with waiting(), stream_waiting(data.device):
                dist.broadcast(data, group=self.process_group, group_src=root)
        return data

    def _through_host(self, data: Tensor) -> bool:
        """Whether to copy via the host. gloo cannot send a GPU tensor, and its collectives never free pinned copies."""
        return self._backend == "gloo" and self.world > 1 and not data.is_cpu

    def gather(self, value: Any) -> list[Any]:
        """Collective. Every rank's JSON value, in rank order. Floats keep all their bits."""
        text = json.dumps(value).encode()
        frames = self._gather_bytes(len(text).to_bytes(8, "little") + text[:_FRAME_BYTES], 8 + _FRAME_BYTES)
        lengths = [int.from_bytes(frame[:8], "little") for frame in frames]
        if max(lengths) > _FRAME_BYTES:
            texts = self._gather_bytes(text, max(lengths))
        else:
            texts = [frame[8:] for frame in frames]
        return [json.loads(data[:length]) for data, length in zip(texts, lengths, strict=True)]

    def _gather_bytes(self, data: bytes, length: int) -> list[bytes]:
        if self.world == 1:
            return [data]
        mine = torch.frombuffer(bytearray(data.ljust(length)), dtype=torch.uint8)
        rows = mine.new_empty(self.world, length)
        with waiting():
            dist.all_gather(list(rows), mine, self._host)
        return [row.tobytes() for row in rows.numpy()]

    @contextmanager
    def together(self, value: Any = None) -> Iterator[Vote]:
        """Collective. If the block raises on any rank, every rank raises, with the lowest such rank's message.

        The block itself must not communicate. Afterwards `vote.values` holds every rank's `vote.value`.
        """
        vote = Vote(value)
        mine = None
        try:
            yield vote
        except Exception as error:
            mine = error
        replies = self.gather([_describe(mine), None] if mine else [None, vote.value])
        if mine is not None and not isinstance(mine, errors.DuctileError):
            raise mine  # A bug keeps its own type and traceback.
        for rank, (objection, _) in enumerate(replies):
            if objection:
                kind, message = objection
                unanimous = all(other == objection for other, _ in replies)
                where = "" if unanimous else f"on rank {rank}: "
                raise getattr(errors, kind, errors.DuctileError)(where + message) from mine
        vote.values = [value for _, value in replies]


def _describe(error: Exception) -> tuple[str, str]:
    if isinstance(error, errors.DuctileError):
        return type(error).__name__, str(error)
    return errors.RankError.__name__, f"{type(error).__name__}: {error}"
