"""Reading CSV and TSV. Every cell stays text: nothing is parsed as a number, a date or a null."""

import collections
import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from ductile.data.fields import normalise_name, objective_advice
from ductile.data.readers.text import split_lines
from ductile.data.source import MAX_ROW_CHARACTERS, TOO_LARGE, Record, Skip, refusal, reject
from ductile.errors import InputError

HEADER_WITHIN_LINES = 20

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x00"  # NUL never occurs in text
_NAME = re.compile(r"[^\W\d][\w :.-]{0,39}")  # a plausible column name
_LONGEST_HEADER = 4096
_QUOTING = 'Put the cell in quotes, and write each " inside it twice'


class Cells(dict[str, str]):
    """A table's row, in which a list can only be text."""


def is_table(name: str, start: str, is_header: Callable[[Sequence[str]], bool], utf16: bool) -> bool:
    """Whether a file named as plain text is a tab-separated table, as Excel saves one. An ambiguous file raises."""
    lines = [line for line in start[:_LONGEST_HEADER].split("\n")[:HEADER_WITHIN_LINES] if line.strip()]

    def heads(line: str, mark: str) -> bool:
        names = _names(line, mark)
        return len(names) > 1 and f"{mark} " not in line and is_header(names) and _are_names(names)

    if len(lines) < 2:
        return False
    if heads(lines[0], "\t"):
        return True
    if (
        any(heads(lines[0], mark) for mark in _DELIMITERS)
        or any(heads(line, "\t") for line in lines)
        or (utf16 and (is_header([lines[0]]) or all("\t" in line.strip() for line in lines[:2])))
    ):
        raise InputError(f"{name} is named as plain text, and begins as a table. Set its `format` to csv or text")
    return False


def read_table(
    name: str,
    blocks: Iterable[str],
    delimiter: str | None,
    is_header: Callable[[Sequence[str]], bool],
    note: Callable[[str], None],
    skip: Skip | None = None,
) -> Iterator[Record]:
    """Yield a table's rows.

    The header is the first line that names a shape's columns, and it determines the delimiter. Concatenated tables may
    repeat the header, with the columns in another order.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = split_lines(name, blocks)
    head = list(itertools.islice(lines, HEADER_WITHIN_LINES))
    if not "".join(head).strip():
        return
    above, header, delimiter = _find_header(name, head, delimiter, is_header)
    if any(line.strip(f'{_DELIMITERS}" \n') and not line.startswith("sep=") for line in head[:above]):
        note("lines above the header are not read")
    # A header such as `a, b` shows that the space after a delimiter is not part of the cell.
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    columns = _columns(name, f"line {above + 1}", _names(head[above], delimiter))
    titles = {*head[:above], f"sep={delimiter}\n"}
    size, first, last = 0, above + 2, above + 1  # the current row's characters, first line and last line

    def measured() -> Iterator[str]:
        nonlocal size, last
        for line in itertools.chain(head[above + 1 :], lines):
            if (last := last + 1) == first:
                line = line.lstrip("\ufeff\x1a")  # marks left between concatenated files
                line = "\n" if line in titles else line
            if (size := size + len(line)) > MAX_ROW_CHARACTERS:
                raise refusal(name, f"line {first}", f"{TOO_LARGE}, or a quote is never closed")
            yield line

    reader = csv.reader(measured(), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    while True:
        size, first = 0, last + 1
        place = f"line {first}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cause = "a quote is never closed" if "end of data" in str(error) else "there is text after a closing quote"
            # A broken cell that spans lines cannot be skipped, since those lines may have been rows.
            reject(name, place, f"{cause}. {_QUOTING}", skip if last == first else None)
            continue
        if not any(map(str.strip, cells)):
            continue
        if size <= _LONGEST_HEADER and _is_next_header(name, place, cells, columns, is_header):
            columns = _columns(name, place, [cell.strip() for cell in cells])
        elif len(cells) < len(columns) or any(map(str.strip, cells[len(columns) :])):
            cause = f"it has {len(cells)} cells, and the header has {len(columns)}"
            reject(name, place, f"{cause}. A cell that holds {delimiter!r} or a line end needs quotes", skip)
        else:
            yield place, Cells((column, cell) for column, cell in zip(columns, cells, strict=False) if column)


def _columns(name: str, place: str, names: list[str]) -> list[str]:
    """Return the column names without trailing unnamed ones, and reject duplicates."""
    for repeated in (column for column, count in collections.Counter(names).items() if column and count > 1):
        raise refusal(name, place, f"two columns are named `{repeated:.40}`")
    return names[: max(index for index, column in enumerate(names) if column) + 1]


def _is_next_header(
    name: str, place: str, cells: list[str], columns: list[str], is_header: Callable[[Sequence[str]], bool]
) -> bool:
    """Whether a row repeats the header. A row that may be the header of a different table raises."""
    names, known = ({*map(normalise_name, filter(str.strip, each))} for each in (cells, columns))
    if names == known:
        return True
    if len(cells) == 1 and "\n" not in cells[0] and ", " not in cells[0]:  # the next table may have another delimiter
        cells = max((_names(cells[0], mark) for mark in _DELIMITERS), key=len)
    elif len(names & known) > 1 and is_header(cells):
        return True
    if len(cells) > 1 and _are_names(cells) and is_header(cells):
        cause = "it may be a row, or the header of another table, with other columns or another delimiter"
        raise refusal(name, place, f"{cause}. Keep each table in a file of its own; or, if it is a row, use JSON")
    return False


def _are_names(cells: Sequence[str]) -> bool:
    return all(_NAME.fullmatch(cell.strip()) for cell in cells if cell.strip())


def _find_header(
    name: str, head: Sequence[str], delimiter: str | None, is_header: Callable[[Sequence[str]], bool]
) -> tuple[int, list[str], str]:
    """Return the number of lines above the header, the header's cells, and the delimiter."""
    found = []
    for above, line in enumerate(head):
        # A one-column table has no delimiter, and its cells may hold the other delimiters unquoted.
        candidates = delimiter or [*(mark for mark in _DELIMITERS if mark in line), _NO_DELIMITER]
        marks = sorted(candidates, key=lambda mark: -line.count(mark))
        if mark := next((mark for mark in marks if is_header(_names(line, mark))), None):
            found.append((above, mark))
    if found:
        above, mark = found[0]
        if len(found) > 1 and _filled(head[above], mark) == 1 and not "".join(head[above + 1 : found[1][0]]).strip():
            above, mark = max(found[:2], key=lambda each: _filled(head[each[0]], each[1]))  # a title such as "Text"
        cells = _filled(head[above], mark)
        # A comma followed by a space suggests a title, not a row.
        if cells > 1 and any(_filled(line, mark) == cells and f"{mark} " not in line for line in head[:above]):
            raise refusal(
                name,
                f"line {above + 1}",
                "it may be the header, or a row below one. Map the columns with the source's `columns`",
            )
        return above, next(csv.reader([head[above]], delimiter=mark)), mark
    first = next(line for line in head if line.strip()).strip()
    raise InputError(
        f"{name}: none of the first {HEADER_WITHIN_LINES} lines is a header with known columns, such as `text`, or "
        f"`prompt` and `completion`. It begins {first!r:.80}. Map its columns with the source's `columns`"
        + objective_advice(re.split(f'[{_DELIMITERS}"]', first), "text")
    )


def _names(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _filled(line: str, delimiter: str) -> int:
    return sum(map(bool, _names(line, delimiter)))
