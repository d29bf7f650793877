"""A recipe's tokenised sources as a data mixture: their statistics and the sampling order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ductile.data.corpus import Corpus, mix
from ductile.data.order import Order
from ductile.data.readers.locate import TOKEN_SUFFIXES
from ductile.data.rows import Rows
from ductile.errors import some
from ductile.recipe.keys import Recipe


@dataclass(frozen=True, eq=False)
class MixturePart:
    """One weighted source of a data mixture. Sources without weights are concatenated.

    Their token files are a part of their own, since those are not in the cache.
    """

    name: str
    weight: float
    corpus: Corpus
    max_length: int
    label: str = ""  # the name that its evaluation metrics are reported under

    @property
    def lost_share(self) -> float:
        """The fraction of the target tokens that is lost by dropping or truncating long rows."""
        summary = self.corpus.summary
        return summary.lost_targets / max(summary.targets + summary.lost_targets, 1)

    @property
    def longest(self) -> int:
        """The length of the longest sequence in a forward pass. A preference pair is two sequences."""
        summary = self.corpus.summary
        return summary.longest if self.corpus.rows[0].paired else max(summary.lengths)

    def loss_lines(self) -> Iterator[str]:
        summary = self.corpus.summary
        if cut := summary.truncated.count:
            yield f"{cut:,} truncated to {self.max_length:,} tokens ({summary.truncated.where(self.corpus.names)})"
        if summary.lost_targets:
            yield f"{summary.lost_targets:,} targets are lost, {self.lost_share:.1%} of those in {self.name}"

    def notices(self) -> Iterator[str]:
        summary, names = self.corpus.summary, self.corpus.names
        yield from (f"Rows left out: {line}." for line in summary.drop_lines(names))
        yield from (f"Long rows: {line}." for line in self.loss_lines())
        yield from (f"Note: {line}." for line in summary.note_lines(names))
        if self.corpus.skipped:
            tokens = any(name.endswith(TOKEN_SUFFIXES) for name in self.corpus.skipped)
            advice = " To read the token files instead, set the source's `format: tokens`." * tokens
            yield f"Not read, since by name they are not data: {some(self.corpus.skipped)}.{advice}"


@dataclass(frozen=True, eq=False)
class RecipeData:
    """A recipe's tokenised training and evaluation data."""

    recipe: Recipe  # with data.max_length resolved
    auto_length: bool  # data.max_length was `auto`
    train: list[MixturePart]
    evaluation: list[MixturePart]
    remarks: list[str]  # notices about the data as a whole

    def notices(self) -> list[str]:
        return [*self.remarks, *(notice for part in (*self.train, *self.evaluation) for notice in part.notices())]

    def evaluation_rows(self) -> dict[str, Rows]:
        """Return the evaluation rows by the name of their source, which is "" for those that have none."""
        labels = dict.fromkeys(part.label for part in self.evaluation)
        named = {label: rows_of([part for part in self.evaluation if part.label == label]) for label in labels}
        return {label: replace(rows, shares=()) for label, rows in named.items()}

    @property
    def longest(self) -> int:
        """The length of the longest row, or of a pair's longer sequence."""
        return max(part.longest for part in (*self.train, *self.evaluation))


def rows_of(parts: Sequence[MixturePart]) -> Rows:
    """Combine the parts into one sequence of rows, with their sampling weights."""
    return mix([part.corpus for part in parts], [part.weight for part in parts])


def order_of(rows: Rows, recipe: Recipe) -> Order:
    """Return the sampler that maps each position in the run to a row."""
    batch = recipe.batch
    return Order(
        len(rows.rows), batch.step_rows, batch.micro_rows, recipe.seed, recipe.data.shuffle, rows.shares, rows.in_place
    )
