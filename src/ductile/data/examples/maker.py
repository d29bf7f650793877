"""From records to rows that are one example each. An example is never split, and never packed with another."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ductile.data.chat.messages import messages_in
from ductile.data.documents import Maker, Place
from ductile.data.encode import TextRow, Vocabulary
from ductile.data.examples.labels import classes_of, label_of, numbers_of
from ductile.data.examples.pairs import read_pair, tokenised_sides
from ductile.data.fields import as_number, as_weight, fields_of, ignored_columns, is_filled, shape_of
from ductile.data.readers.export_mistakes import refuse_printed_lists, refuse_whole_table
from ductile.data.readers.table import Cells
from ductile.data.rows import Row, tokenised_row
from ductile.data.source import Settings, Shape, Source, at
from ductile.data.summary import Summary
from ductile.nn.loss import IGNORED

_EMPTY_ANSWER = "with an empty answer"
_MIXED = (
    "some pairs are plain text, and others go through the chat template. To make chats of all, "
    "set the source's `columns` to `{instruction: prompt}`"
)


@dataclass(frozen=True)
class _Example:
    sequences: Sequence[TextRow | Row]  # one, or a pair's two
    weight: float
    values: tuple[float, ...]

    def __len__(self) -> int:
        return sum(map(len, self.sequences))


class ExampleMaker(Maker[_Example]):
    """Makes the rows of preference pairs and of labelled texts."""

    def __init__(self, vocabulary: Vocabulary, settings: Settings, summary: Summary) -> None:
        super().__init__(vocabulary, settings, summary)
        self._first_is_a_chat: bool | None = None

    def _items(self, where: Place, row: dict[str, object], source: Source) -> Sequence[_Example] | str:
        refuse_whole_table(row)
        shapes, fields = shape_of(row, source)
        if not shapes:
            return "empty"
        shape, weight = shapes[0], as_weight(fields.get("weight"), "`weight`")
        note = functools.partial(self.note, file=where[0], place=where[2])
        if source.kind == "pairs":
            refuse_printed_lists(fields, in_table=isinstance(row, Cells))
            margin = as_number(fields["margin"], "`margin`") if is_filled(fields.get("margin")) else 0.0
            sequences, values = self._pair(shape, fields, row, note), [margin]
        else:
            if (label := label_of(row, source)) is None:
                return "with no label"
            refuse_printed_lists(fields_of(shape, fields), in_table=isinstance(row, Cells))
            chat = shape == "prompt_completion" and isinstance(messages_in(fields["prompt"]), list)
            for column in ignored_columns(row, "prompt_chat" if chat else shape, source):
                note(f"`{column:.40}` is not read in a row of the shape {shape}")
            sequences, values = self._input(shape, fields, row), self._values(label, source)
        if isinstance(sequences, str):
            return sequences
        self._summary.shapes[shape] = self._summary.shapes.get(shape, 0) + 1
        for remark in {remark: None for one in sequences if isinstance(one, TextRow) for remark in one.notes}:
            note(remark)
        return [_Example(sequences, weight, tuple(values))]

    def _pair(
        self, shape: Shape, fields: Mapping[str, Any], row: Mapping[str, Any], note: Callable[[str], None]
    ) -> Sequence[TextRow | Row] | str:
        if shape == "tokens":
            return tokenised_sides(fields, row, self._settings.vocabulary, note)
        prompt, *answers = read_pair(fields, row, note)
        sides = []
        for answer in answers:
            side = self._encoder.text_rows("prompt_completion", {**fields, "prompt": prompt, "completion": answer}, row)
            if len(side) > 1:
                raise ValueError(
                    "its answers differ in several turns, and the chat template writes earlier turns in another way, "
                    "so no one sequence holds them. Let a pair differ only in its last turn"
                )
            if not side or not side[0].answers:
                return _EMPTY_ANSWER
            if any(weight != 1 for *_, weight in side[0].answers):
                raise ValueError("a pair has one `weight`. That of a message can only be 0 or 1")
            sides += side
        if self._first_is_a_chat is None:
            self._first_is_a_chat = sides[0].templated
        if sides[0].templated != self._first_is_a_chat:
            note(_MIXED)
        return sides

    def _input(self, shape: Shape, fields: Mapping[str, Any], row: Mapping[str, Any]) -> Sequence[TextRow | Row] | str:
        if is_filled(fields.get("token_weights")):
            raise ValueError("a labelled row has one `weight`, and no `token_weights`")
        if shape == "tokens":
            return [tokenised_row(fields, self._settings)]
        text = self._encoder.whole_text(shape, fields, row)
        return "empty" if text is None else [text]

    def _values(self, label: Any, source: Source) -> list[float]:
        labels = self._settings.labels
        assert labels
        if source.kind == "numbers":
            return list(numbers_of(label, labels))
        classes = classes_of(label, labels)
        if labels.multi_label:
            return np.isin(np.arange(len(labels.names)), classes).astype(float).tolist()
        return [float(classes[0])]

    def _documents(self, waiting: Sequence[tuple[Place, _Example]]) -> Iterator[Row]:
        texts = [one for _, example in waiting for one in example.sequences if isinstance(one, TextRow)]
        encoded = self._encoder.encode(texts)
        for where, example in waiting:
            pending = [one if isinstance(one, Row) else next(encoded) for one in example.sequences]
            row = None
            with at(*where[1:], self.skipper(where[0])):
                row = self._joined(where, example, [one if isinstance(one, Row) else one() for one in pending])
            if row is not None:
                if isinstance(first := example.sequences[0], TextRow):
                    self._count_ends(first)
                yield row

    def _joined(self, where: Place, example: _Example, sequences: list[Row]) -> Row | None:
        """Return an example's row, or None if it is dropped."""
        paired, longest = len(sequences) == 2, max(sequences, key=len)
        if self._is_too_long(longest):
            limit, policy = self._settings.unsplit_limit, self._settings.long_chats
            if policy == "refuse":
                raise self._too_long(where, longest)
            place, whole = f"{where[2]}: {len(longest):,} tokens", sum(one.targets for one in sequences)
            sequences = [one.part(0, limit) for one in sequences]
            if policy != "truncate" or (paired and _flaw(*sequences)):
                self._summary.lost_targets += whole
                self._drop(f"longer than data.max_length of {limit}", (*where[:2], place))
                return None
            self._summary.lost_targets += whole - sum(one.targets for one in sequences)
            self._summary.truncated.add(where[0], place)
        if reason := _flaw(*sequences) if paired else None if len(longest) else "empty":
            self._drop(reason, where)
            return None
        ids = np.concatenate([one.input_ids for one in sequences])
        labels = np.concatenate([one.labels for one in sequences])
        if paired:
            labels[len(sequences[0])] = IGNORED  # nothing predicts the second sequence's first token
        lengths = tuple(map(len, sequences)) if paired else ()
        return Row(ids, labels, np.broadcast_to(example.weight, len(ids)), lengths, example.values, paired)


def _flaw(chosen: Row, rejected: Row) -> str | None:
    """Return the reason why nothing can be learned from a pair, if there is one."""
    if not (chosen.targets and rejected.targets):
        return _EMPTY_ANSWER
    return "with two equal answers" if np.array_equal(chosen.input_ids, rejected.input_ids) else None
