"""How a pool's ranks meet on real GPUs. Rank r uses GPU r mod the number of GPUs."""

import os

import torch

from tests.support import ranks


def joined(store, rank, world):
    """Through NCCL if each rank has a GPU of its own. NCCL refuses to share one, so otherwise through gloo."""
    return _joined(store, rank, world, "nccl" if 1 < world <= torch.cuda.device_count() else "gloo")


def joined_as_hosts(store, rank, world):
    """Through NCCL even on one GPU: it takes each rank for a host of its own, and connects them over loopback.

    NCCL does not support this. It reads these settings once, which is enough as a process keeps its rank.
    """
    os.environ |= {"NCCL_HOSTID": f"rank-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket"}
    os.environ |= {"NCCL_IB_DISABLE": "1", "NCCL_NVLS_ENABLE": "0", "NCCL_DEBUG": "WARN"}
    return _joined(store, rank, world, "nccl")


def _joined(store, rank, world, backend):
    torch.cuda.set_device(index := rank % torch.cuda.device_count())
    os.environ["LOCAL_RANK"] = str(index)
    return ranks.joined(store, rank, world, backend, "cuda")
