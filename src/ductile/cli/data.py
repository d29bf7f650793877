"""`ductile data`: statistics of a recipe's tokenised data and one sample row, without loading weights."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from ductile.cli.display import byte_progress
from ductile.cli.examples import example_facts, example_text, example_title
from ductile.data.order import proportions
from ductile.data.rows import Row
from ductile.errors import InputError, some
from ductile.launch.worker import quieten_libraries
from ductile.models.description import Description
from ductile.models.score_head import ScoreHead
from ductile.nn.loss import IGNORED
from ductile.recipe.keys import Recipe
from ductile.training.inputs.mixture import MixturePart, order_of, rows_of
from ductile.training.prepare import choose_objective, preview_data

_OPEN, _CLOSE = "⟦", "⟧"


def data_lines(recipe: Recipe, row: int) -> list[str]:
    """Return the lines to print. `row` is the row to show, counted from 1 in file order."""
    quieten_libraries()
    description, data = preview_data(recipe, choose_objective(recipe, None), byte_progress)
    train, rows = data.train, rows_of(data.train)
    if not 1 <= row <= len(rows.rows):
        raise InputError(f"--row must be from 1 to {len(rows.rows)}, not {row}")

    order = order_of(rows, recipe)
    head = ScoreHead.of(description)
    table = [] if recipe.objective.name == "causal" else [("objective", _objective(recipe))]
    for part, share in zip(train, proportions([part.weight for part in train]), strict=True):
        table += _facts("train", part, head)
        if len(train) > 1:
            passes = float(share) * order.rows / len(part.corpus.rows)
            table.append(("  share", f"{float(share):.1%} of the rows: {passes:.2f} passes over it an epoch"))
    for part in data.evaluation:
        table += _facts("eval", part, head)
    table += [("note", remark) for remark in data.remarks]
    table.append(("max_length", f"{data.recipe.data.max_length:,}" + (" (auto)" if data.auto_length else "")))
    steps = recipe.length(order.steps_an_epoch)
    table.append(("steps", f"{steps:,}, at {order.steps_an_epoch:,} an epoch"))
    table.append(("fingerprint", rows.fingerprint))
    shown, show = rows.rows[row - 1], functools.partial(marked, decode=_decoder(description))
    title = f"has {len(shown):,} tokens. Its {shown.targets:,} targets are between {_OPEN} and {_CLOSE}"
    if shown.values:
        title = example_title(shown, head) + (f". The answers are between {_OPEN} and {_CLOSE}" * shown.paired)
    text = example_text(shown, show) if shown.values else show(shown)
    return [*(f"{label:<13}{fact}" for label, fact in table), "", f"Row {row} {title}:", text]


def marked(row: Row, decode: Callable[[Sequence[int]], str]) -> str:
    """Return the row's text with its targets in brackets, each followed by its loss weight if that is not 1.

    A line of dashes separates the documents of a packed row.
    """
    ids = row.input_ids.tolist()
    weights = [None if label == IGNORED else weight for label, weight in zip(row.labels, row.weights, strict=True)]
    weights[0] = None  # The first token is never a target.
    documents, start = [], 0
    for length in row.documents or [len(row)]:
        text = ""
        for weight, run in itertools.groupby(weights[start : start + length]):
            words = decode(ids[start : (start := start + len(list(run)))])
            words = words.replace(_OPEN, "\\u27e6").replace(_CLOSE, "\\u27e7")  # Escape brackets in the data.
            text += words if weight is None else f"{_OPEN}{words}{_CLOSE}" + ("" if weight == 1 else f"x{weight:g} ")
        documents.append(text)
    return "\n--------\n".join(documents)


def _objective(recipe: Recipe) -> str:
    keys = recipe.objective
    return keys.name + (f": the teacher {keys.teacher} predicts the same targets" if keys.teacher else "")


def _facts(role: str, part: MixturePart, head: ScoreHead | None) -> Iterator[tuple[str, str]]:
    """Held-out rows have no shapes and no drops of their own, since those are counted with the training data."""
    summary, names, max_length = part.corpus.summary, part.corpus.names, part.max_length
    files = f" ({len(names):,} files)" if len(names) > 1 else ""
    yield role, part.name + files + (f", reported as {part.label}" if part.label and role == "eval" else "")
    if summary.shapes:
        yield "  shape", ", ".join(f"{shape} ({count:,} rows read)" for shape, count in summary.shapes.items())
    shares = {"least": 0.0, "median": 0.5, "95%": 0.95, "most": 1.0}
    lengths = ", ".join(f"{label} {summary.length_at(share):,}" for label, share in shares.items())
    if (first := part.corpus.rows[0]).values:
        yield "  rows", f"{summary.rows:,} {'pairs' if first.paired else 'labelled'}"
        yield "  tokens", f"{summary.tokens:,}" + f", of which {summary.targets:,} are in answers" * first.paired
        yield "  lengths", lengths + ", for a pair's two sequences together" * first.paired
        yield from ((f"  {label}", fact) for label, fact in example_facts(part.corpus.rows, head))
    else:
        fill = summary.tokens / summary.rows / max_length
        split = f"; {summary.splits:,} long ones were split" if summary.splits else ""
        yield "  rows", f"{summary.rows:,}, which fill {fill:.1%} of {max_length:,}{split}"
        yield "  tokens", f"{summary.tokens:,}, of which {summary.targets:,} are targets"
        yield "  lengths", lengths
    for line in [*summary.drop_lines(names)] or ["none"] * bool(summary.shapes):
        yield "  left out", line
    for line in part.loss_lines():
        yield "  long rows", line
    for line in summary.note_lines(names):
        yield "  note", line
    for what, unread in (("columns", summary.unread), ("files", part.corpus.skipped)):
        if unread:
            yield "  not read", f"the {what} {some(unread, 10)}"


def _decoder(description: Description) -> Callable[[Sequence[int]], str]:
    with suppress(InputError):
        tokenizer = description.tokenizer()
        return lambda ids: tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    return lambda ids: "".join(f"<{token}>" for token in ids)
