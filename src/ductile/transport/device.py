"""Moving small tensors between the host and a rank's device, without needless waits."""

import torch
from torch import Tensor

from ductile.transport.waits import waiting


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """The host does not wait for this copy. A copy from pageable memory would first wait for all queued kernels."""
    if tensor.is_cpu and device.type == "cuda":
        tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return tensor.to(device, non_blocking=device.type != "cpu")


def download(tensor: Tensor) -> Tensor:
    """A host sync. The device may be queued behind a collective, so this counts as waiting for the other ranks."""
    with waiting():
        return tensor.detach().cpu()
