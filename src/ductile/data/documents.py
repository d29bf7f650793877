"""From files' records to documents that fit in a row, counting whatever is left out."""

import functools
from collections.abc import Iterable, Iterator, Sequence

from ductile.data.chat.messages import messages_in
from ductile.data.encode import Encoder, TextRow, Vocabulary
from ductile.data.fields import columns_read, fields_of, passed_over, shape_of
from ductile.data.judged import reason_not_to_learn
from ductile.data.readers.pandas_forms import refuse_printed_lists, refuse_whole_table
from ductile.data.readers.table import Cells
from ductile.data.rows import Row, tokenised_row
from ductile.data.source import LEAST_AUTO_LENGTH, Record, Settings, Skip, Source, at, refusal
from ductile.data.summary import Finding, Summary
from ductile.errors import InputError

# Enough for the tokenizer's threads to share, and all that is ever in memory.
_BATCH_CHARACTERS = 1 << 21
_BATCH_ROWS = 2048
_MAX_UNREAD = 10

_Place = tuple[int, str, str]  # the file's number and name, and the place in it


class DocumentMaker:
    """Give it each file in turn, then take the `rest`. Documents come in the order of the files' rows."""

    def __init__(self, vocabulary: Vocabulary, settings: Settings, summary: Summary) -> None:
        self._encoder, self._settings, self._summary = Encoder(vocabulary, settings), settings, summary
        self._waiting: list[tuple[_Place, TextRow | Row]] = []
        self._size = 0

    def of(self, file: int, name: str, records: Iterable[Record], source: Source) -> Iterator[Row]:
        unseen = dict(source.columns)
        keys: tuple[str, ...] = ()
        skip = self.skipper(file)
        for place, row in records:
            items: Sequence[TextRow | Row] | str = ()
            with at(name, place, skip):
                if keys != tuple(row):
                    read, keys = columns_read(tuple(row), source), tuple(row)
                    unseen = {field: column for field, column in unseen.items() if field not in read}
                    unread = [*self._summary.unread, *(key[:40] for key in keys if key not in read.values())]
                    self._summary.unread = [*dict.fromkeys(unread)][:_MAX_UNREAD]
                items = self._items((file, name, place), row, source)
            if isinstance(items, str):
                self._drop(items, (file, name, place))
                continue
            for item in items:
                self._waiting.append(((file, name, place), item))
                self._size += len(item.text) if isinstance(item, TextRow) else len(item)
                if self._size >= _BATCH_CHARACTERS or len(self._waiting) >= _BATCH_ROWS:
                    yield from self.rest()
        for field, column in unseen.items() if keys else ():
            raise InputError(f"{name} has no column `{column}`, which `columns` gives for the `{field}`")

    def rest(self) -> Iterator[Row]:
        waiting, self._waiting, self._size = self._waiting, [], 0
        encoded = self._encoder.encode([item for _, item in waiting if isinstance(item, TextRow)])
        for where, item in waiting:
            if isinstance(item, Row):
                yield item
                continue
            parts: list[Row] = []
            with at(*where[1:], self.skipper(where[0])):
                parts = self._fitted(where, item, next(encoded)())
            for end, count in item.ends.items() if parts else ():
                self._summary.ends[end] = self._summary.ends.get(end, 0) + count
            yield from parts

    def note(self, what: str, file: int, place: str = "") -> None:
        self._summary.notes.setdefault(what, Finding()).add(file, place)

    def skipper(self, file: int) -> Skip | None:
        """None if an unreadable row is to be refused."""
        return functools.partial(self._skip, file) if self._settings.bad_rows == "skip" else None

    def _skip(self, file: int, place: str, cause: str) -> None:
        self._drop("unreadable", (file, "", f"{place}: {cause}"))

    def _items(self, where: _Place, row: dict[str, object], source: Source) -> Sequence[TextRow | Row] | str:
        """A string is the reason to leave the row out."""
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
            for column in passed_over(row, "prompt_chat" if chat else shape, source):
                self.note(f"`{column:.40}` is not read in a row of the shape {shape}", where[0], where[2])
        if shape != "tokens":
            if not (drafts := self._encoder.drafts(shape, fields, row)):
                return "empty"
            for note in drafts[0].notes:
                self.note(note, where[0], where[2])
            asks = shape != "alpaca" or any(str(fields.get(key, "")).strip() for key in ("instruction", "input"))
            return drafts if asks else "with no instruction"
        if isinstance(row.get("label"), list) and "label" not in source.columns.values():
            raise ValueError("the key `label` would be ignored. Rename it to `labels`, or remove it")
        tokens = tokenised_row(fields, self._settings)
        # It can be neither split nor dropped, so under `auto` it may pass a context that is unusually short.
        if self._is_too_long(tokens) and not (self._settings.stretch_to and len(tokens) <= LEAST_AUTO_LENGTH):
            raise self._too_long(where, tokens)
        return [tokens]

    def _fitted(self, where: _Place, draft: TextRow, row: Row) -> list[Row]:
        limit = self._settings.max_length if draft.answers is None else self._settings.unsplit_limit
        policy = self._settings.long_chats
        if draft.answers is not None and row.targets and self._is_too_long(row) and policy != "split":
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

    def _is_too_long(self, row: Row) -> bool:
        """For a row that cannot be split. It also counts towards the length that would hold them all."""
        self._summary.longest_unsplit = max(self._summary.longest_unsplit, len(row))
        return len(row) > self._settings.unsplit_limit

    def _too_long(self, where: _Place, row: Row) -> InputError:
        cause = f"the row has {len(row)} tokens, and data.max_length is {self._settings.unsplit_limit}"
        return refusal(*where[1:], cause + (", the model's context" if self._settings.stretch_to else ""))

    def _drop(self, reason: str, where: _Place) -> None:
        self._summary.drops.setdefault(reason, Finding()).add(where[0], where[2])
