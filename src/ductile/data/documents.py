"""From the records of files to tokenised documents that fit in a row, counting every record that is dropped."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import replace
from typing import Generic, TypeVar

from ductile.data.chat.messages import messages_in
from ductile.data.encode import Encoder, TextRow, Vocabulary
from ductile.data.feedback import reason_not_to_learn
from ductile.data.fields import columns_read, fields_of, ignored_columns, is_filled, shape_of
from ductile.data.readers.export_mistakes import refuse_printed_lists, refuse_whole_table
from ductile.data.readers.table import Cells
from ductile.data.rows import Row, tokenised_row
from ductile.data.source import LEAST_AUTO_LENGTH, Record, Settings, Skip, Source, at, refusal
from ductile.data.summary import Finding, Summary
from ductile.errors import InputError

# A batch is large enough to keep the tokenizer's threads busy, and only one batch is in memory at a time.
_BATCH_CHARACTERS = 1 << 21
_BATCH_ROWS = 2048
_MAX_UNREAD = 10  # how many ignored columns the summary names

Place = tuple[int, str, str]  # the file's number, its name, and a place in it such as "line 3"
Item = TypeVar("Item", bound=Sized)  # what waits to be tokenised


class Maker(ABC, Generic[Item]):
    """Tokenises records in batches, and yields the documents in the order of the records.

    Call `add_file` for each file in turn, and `flush` after the last.
    """

    def __init__(self, vocabulary: Vocabulary, settings: Settings, summary: Summary) -> None:
        self._encoder, self._settings, self._summary = Encoder(vocabulary, settings), settings, summary
        self._waiting: list[tuple[Place, Item]] = []
        self._size = 0

    def add_file(self, file: int, name: str, records: Iterable[Record], source: Source) -> Iterator[Row]:
        """Queue a file's records, and yield the documents of each batch that fills up."""
        unseen = dict(source.columns)
        keys: tuple[str, ...] = ()
        skip = self.skipper(file)
        for place, row in records:
            items: Sequence[Item] | str = ()
            where = file, name, place  # A record's items share this object.
            with at(name, place, skip):
                if keys != tuple(row):
                    read, keys = columns_read(tuple(row), source), tuple(row)
                    unseen = {field: column for field, column in unseen.items() if field not in read}
                    unread = [*self._summary.unread, *(key[:40] for key in keys if key not in read.values())]
                    self._summary.unread = [*dict.fromkeys(unread)][:_MAX_UNREAD]
                items = self._items(where, row, source)
            if isinstance(items, str):
                self._drop(items, where)
                continue
            for item in items:
                self._waiting.append((where, item))
                self._size += len(item)
                if self._size >= _BATCH_CHARACTERS or len(self._waiting) >= _BATCH_ROWS:
                    yield from self.flush()
        for field, column in unseen.items() if keys else ():
            raise InputError(f"{name} has no column `{column}`, which `columns` gives for the `{field}`")

    def flush(self) -> Iterator[Row]:
        """Tokenise the queued records, and yield their documents."""
        waiting, self._waiting, self._size = self._waiting, [], 0
        return self._documents(waiting)

    @abstractmethod
    def _items(self, where: Place, row: dict[str, object], source: Source) -> Sequence[Item] | str:
        """Return what a record gives, or a string with the reason to drop it."""

    @abstractmethod
    def _documents(self, waiting: Sequence[tuple[Place, Item]]) -> Iterator[Row]:
        """Tokenise a batch."""

    def note(self, what: str, file: int, place: str = "") -> None:
        self._summary.notes.setdefault(what, Finding()).add(file, place)

    def skipper(self, file: int) -> Skip | None:
        """Return the callback that counts an unreadable row, or None if such a row is an error."""
        return functools.partial(self._skip, file) if self._settings.bad_rows == "skip" else None

    def _skip(self, file: int, place: str, cause: str) -> None:
        self._drop("unreadable", (file, "", f"{place}: {cause}"))

    def _is_too_long(self, row: Row) -> bool:
        """Check a row that cannot be split against the limit, and record its length in `Summary.longest_unsplit`."""
        self._summary.longest_unsplit = max(self._summary.longest_unsplit, len(row))
        return len(row) > self._settings.unsplit_limit

    def _too_long(self, where: Place, row: Row) -> InputError:
        cause = f"the row has {len(row)} tokens, and data.max_length is {self._settings.unsplit_limit}"
        return refusal(*where[1:], cause + (", the model's context" if self._settings.stretch_to else ""))

    def _count_ends(self, text_row: TextRow) -> None:
        for end, count in text_row.ends.items():
            self._summary.ends[end] = self._summary.ends.get(end, 0) + count

    def _drop(self, reason: str, where: Place) -> None:
        self._summary.drops.setdefault(reason, Finding()).add(where[0], where[2])


class DocumentMaker(Maker[TextRow | Row]):
    """Makes rows for next-token prediction."""

    _last: Place | None = None  # of the last document

    def _documents(self, waiting: Sequence[tuple[Place, TextRow | Row]]) -> Iterator[Row]:
        encoded = self._encoder.encode([item for _, item in waiting if isinstance(item, TextRow)])
        for where, item in waiting:
            if isinstance(item, Row):
                yield item
                continue
            parts: list[Row] = []
            with at(*where[1:], self.skipper(where[0])):
                parts = self._fitted(where, item, next(encoded)())
            if parts:
                self._count_ends(item)
            for part in parts:
                yield replace(part, continues=True) if where is self._last else part
                self._last = where

    def _items(self, where: Place, row: dict[str, object], source: Source) -> Sequence[TextRow | Row] | str:
        if reason := reason_not_to_learn(row, source, self._settings):
            return reason
        refuse_whole_table(row)
        shapes, fields = shape_of(row, source)
        if not shapes:
            return "empty"
        shape = shapes[0]
        refuse_printed_lists(fields_of(shape, fields), in_table=isinstance(row, Cells))
        self._summary.shapes[shape] = self._summary.shapes.get(shape, 0) + 1
        if shape == "text" and len(shapes) > 1:
            self.note(
                f"`text` is learned whole. To learn only the answers, set `shape: {shapes[1]}`", where[0], where[2]
            )
        else:
            chat = shape == "prompt_completion" and isinstance(messages_in(fields["prompt"]), list)
            for column in ignored_columns(row, "prompt_chat" if chat else shape, source):
                self.note(f"`{column:.40}` is not read in a row of the shape {shape}", where[0], where[2])
        if shape == "text" and is_filled(row.get("label")) and "label" not in source.columns.values():
            self.note("`label` is not read. To learn it, set objective.name to classify or regress", where[0], where[2])
        if shape != "tokens":
            if not (text_rows := self._encoder.text_rows(shape, fields, row)):
                return "empty"
            for note in text_rows[0].notes:
                self.note(note, where[0], where[2])
            has_prompt = shape != "alpaca" or any(str(fields.get(key, "")).strip() for key in ("instruction", "input"))
            return text_rows if has_prompt else "with no instruction"
        if isinstance(row.get("label"), list) and "label" not in source.columns.values():
            raise ValueError("the key `label` would be ignored. Rename it to `labels`, or remove it")
        tokens = tokenised_row(fields, self._settings)
        # A tokenised row is never split or dropped, so under `max_length: auto` it may exceed a very short model
        # context.
        if self._is_too_long(tokens) and not (self._settings.stretch_to and len(tokens) <= LEAST_AUTO_LENGTH):
            raise self._too_long(where, tokens)
        return [tokens]

    def _fitted(self, where: Place, text_row: TextRow, row: Row) -> list[Row]:
        """Fit a row to the length limit: split a plain text, and apply `long_chats` to a row with answers."""
        limit = self._settings.max_length if text_row.answers is None else self._settings.unsplit_limit
        policy = self._settings.long_chats
        if text_row.answers is not None and row.targets and self._is_too_long(row) and policy != "split":
            if policy == "refuse":
                raise self._too_long(where, row)
            place, whole = f"{where[2]}: {len(row):,} tokens", row.targets
            row = row.part(0, limit if policy == "truncate" else 0)
            self._summary.lost_targets += whole - row.targets
            if not row.targets:
                self._drop(f"longer than data.max_length of {limit}", (*where[:2], place))
                return []
            self._summary.truncated.add(where[0], place)
        parts = [part for part in row.split(limit) if part.targets]
        if not parts:
            self._drop("with nothing to learn", where)
        self._summary.splits += bool(parts) and len(row) > limit
        return parts
