"""The values that the ranks exchange in `Group.together`."""

from typing import Any

from ductile import errors


class Vote:
    """Set `value` inside the `with` block. After the block, `values` holds every rank's, in rank order."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.values: list[Any] = []

    def agreed(self, what: str) -> Any:
        """Return the value, or raise if the ranks disagree on it. `what` names it in the error."""
        for rank, value in enumerate(self.values):
            if value != self.values[0]:
                raise errors.InputError(f"ranks 0 and {rank} disagree on {what}: {self.values[0]} and {value}")
        return self.values[0]

    def agreed_on_each(self) -> None:
        """For values that are dicts, raise an error that names the first key on which the ranks disagree."""
        maps = self.values
        for what in {key: None for theirs in maps for key in theirs}:
            self.values = [theirs.get(what) for theirs in maps]
            self.agreed(what)
        self.values = maps
