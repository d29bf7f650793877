"""Statistics of the data, and what was dropped from it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ductile.data.rows import Row

_EXAMPLES = 3


@dataclass
class Finding:
    """How often something happened, and the first few places. Files are stored by number, since they may be moved."""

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
    shapes: dict[str, int] = field(default_factory=dict)  # how many records have each shape
    drops: dict[str, Finding] = field(default_factory=dict)  # by reason
    notes: dict[str, Finding] = field(default_factory=dict)
    unread: list[str] = field(default_factory=list)  # the first few columns that match no field
    splits: int = 0  # how many records were split into several rows
    lengths: dict[int, int] = field(default_factory=dict)  # how many rows have each length
    targets: int = 0
    ends: dict[str, int] = field(default_factory=dict)  # how many answers end in each token, not counting tool calls
    longest: int = 0  # the length of the longest document, before packing
    longest_unsplit: int = 0  # the length of the longest row that cannot be split, before truncation
    lost_targets: int = 0  # the targets lost by dropping or truncating long rows
    truncated: Finding = field(default_factory=Finding)

    @property
    def rows(self) -> int:
        return sum(self.lengths.values())

    @property
    def tokens(self) -> int:
        return sum(length * count for length, count in self.lengths.items())

    def count(self, row: Row) -> Row:
        """Add a row to the statistics, and return it."""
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
