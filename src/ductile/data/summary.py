"""What was found in the data, and what was left out of it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ductile.data.rows import Row

_EXAMPLES = 3


@dataclass
class Finding:
    """How often something happened, and the first few places. A file goes by its number, since it may be moved."""

    count: int = 0
    examples: list[tuple[int, str]] = field(default_factory=list)

    def add(self, file: int, place: str) -> None:
        self.count += 1
        if len(self.examples) < _EXAMPLES:
            self.examples.append((file, place))

    def where(self, names: Sequence[str]) -> str:
        places = [f"{names[file]}, {place}".removesuffix(", ") for file, place in self.examples]
        return "; ".join(places) + ("; ..." if self.count > len(places) else "")


@dataclass
class Summary:
    fingerprint: str = ""
    shapes: dict[str, int] = field(default_factory=dict)  # of the files' rows
    drops: dict[str, Finding] = field(default_factory=dict)  # by reason
    notes: dict[str, Finding] = field(default_factory=dict)
    unread: list[str] = field(default_factory=list)  # the first few columns that are no field
    splits: int = 0  # files' rows that became several
    lengths: dict[int, int] = field(default_factory=dict)  # how many rows have each
    targets: int = 0
    ends: dict[str, int] = field(default_factory=dict)  # the tokens that end answers, and how many that are no call
    longest: int = 0  # of the documents, before any packing
    longest_unsplit: int = 0  # of the chats and other rows that cannot be split, as they were read
    lost_targets: int = 0  # with the rows that were too long, or with their ends
    truncated: Finding = field(default_factory=Finding)

    @property
    def rows(self) -> int:
        return sum(self.lengths.values())

    @property
    def tokens(self) -> int:
        return sum(length * count for length, count in self.lengths.items())

    def count(self, row: Row) -> Row:
        self.lengths[len(row)] = self.lengths.get(len(row), 0) + 1
        self.targets += row.targets
        self.longest = max(self.longest, *(row.documents or [len(row)]))
        return row

    def length_at(self, share: float) -> int:
        """The length that this share of the rows does not exceed."""
        seen = 0
        for length in sorted(self.lengths):
            if (seen := seen + self.lengths[length]) >= share * self.rows:
                break
        return length

    def drop_lines(self, names: Sequence[str]) -> Iterator[str]:
        return _lines(self.drops, names, "{count:,} {reason} ({where})")

    def note_lines(self, names: Sequence[str]) -> Iterator[str]:
        return _lines(self.notes, names, "{reason} ({where})")


def _lines(findings: Mapping[str, Finding], names: Sequence[str], form: str) -> Iterator[str]:
    for reason, finding in findings.items():
        yield form.format(count=finding.count, reason=reason, where=finding.where(names))
