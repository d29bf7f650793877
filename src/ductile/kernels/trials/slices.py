"""The trials of the copies to and from a collective's buffer."""

import torch

from ductile.kernels.slices import pack_slices, unpack_slices
from ductile.kernels.trials.trial import Trial, random_tensors, require_same_bits

_RANKS, _WIDTH = 3, 1472
_LENGTHS, _COLUMNS = (4099, 0, 1, 48), (slice(0, 1367), slice(1376, 1400), slice(1408, 1409), slice(1424, 1440))


def trials(dtype: torch.dtype) -> list[Trial]:
    return [Trial(pack_slices.name, _pack, (dtype,)), Trial(unpack_slices.name, _unpack, (dtype,))]


def _pack(device: torch.device, dtype: torch.dtype) -> None:
    flats = random_tensors(device, dtype, *((length,) for length in _LENGTHS))
    for sent in (dtype, torch.float32):
        ours, plain = random_tensors(device, sent, (_RANKS, _WIDTH), (_RANKS, _WIDTH))
        pack_slices.on(device.type)(ours, _COLUMNS, flats)
        pack_slices.plain(plain, _COLUMNS, flats)
        require_same_bits([ours], [plain], "differs from its plain form")


def _unpack(device: torch.device, dtype: torch.dtype) -> None:
    rows, *wholes = random_tensors(device, dtype, (_RANKS, _WIDTH), *((_RANKS, c.stop - c.start) for c in _COLUMNS))
    unpack_slices.on(device.type)(rows, _COLUMNS, wholes)
    require_same_bits(wholes, [rows[:, columns] for columns in _COLUMNS], "differs from its plain form")
