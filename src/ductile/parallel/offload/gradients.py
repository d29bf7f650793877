"""A finished window's gradients in host memory.

Dividing or clipping them where they lie would take a trip to the GPU and back each time. So such edits are only noted.
The optimizer makes them on the copies that it uploads anyway, and anyone else who reads a gradient has them made first.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ductile.parallel.offload.link import HostLink
from ductile.parallel.offload.streaming import Row, stream_rows

Edit = Callable[[Sequence[str], Sequence[Tensor]], None]
"""`edit(names, parts)` changes parts of the named gradients in place, element by element."""


class HostGradients(Mapping[str, Tensor]):
    def __init__(self, link: HostLink, unedited: Mapping[str, Tensor]) -> None:
        self._link, self.unedited = link, unedited
        self._edits: list[Edit] = []

    def __getitem__(self, name: str) -> Tensor:
        self.make_edits()
        return self.unedited[name]

    def __contains__(self, name: object) -> bool:
        return name in self.unedited

    def __iter__(self) -> Iterator[str]:
        return iter(self.unedited)

    def __len__(self) -> int:
        return len(self.unedited)

    def record(self, device: torch.device | str) -> dict[str, Tensor]:
        """A copy on that device."""
        return {name: piece.to(device, copy=True) for name, piece in self.items()}

    def note(self, edit: Edit) -> None:
        self._edits.append(edit)

    def edit_copies(self, names: Sequence[str], copies: Sequence[Tensor]) -> None:
        """Make the noted edits on uploaded parts of `unedited`."""
        for edit in self._edits:
            edit(names, copies)

    def make_edits(self) -> None:
        """Bring the gradients in host memory up to date, and wait for them."""
        if self._edits:
            names = [*self.unedited]

            def work(indices: Sequence[int], parts: Sequence[Row]) -> None:
                self.edit_copies([names[index] for index in indices], [part for (part,) in parts])

            stream_rows(self._link, [[piece] for piece in self.unedited.values()], ["update"], work)
            self._edits = []
        self._link.settle()


def edit_in_place(gradients: Mapping[str, Tensor], edit: Edit) -> None:
    """Make an edit now, or note it if the gradients are in host memory."""
    if isinstance(gradients, HostGradients):
        gradients.note(edit)
    else:
        edit([*gradients], [*gradients.values()])
