"""What ranks have said in `Group.together`."""

from typing import Any

from ductile import errors


class Vote:
    def __init__(self, value: Any) -> None:
        self.value = value
        self.values: list[Any] = []

    def agreed(self, what: str) -> Any:
        """The value, which all ranks must share."""
        for rank, value in enumerate(self.values):
            if value != self.values[0]:
                raise errors.InputError(f"ranks 0 and {rank} disagree on {what}: {self.values[0]} and {value}")
        return self.values[0]

    def agreed_on_each(self) -> None:
        """The values are maps from what to agree on. Names the first that differs."""
        maps = self.values
        for what in {key: None for theirs in maps for key in theirs}:
            self.values = [theirs.get(what) for theirs in maps]
            self.agreed(what)
        self.values = maps
