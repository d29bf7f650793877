"""Reading CSV and TSV. Every cell is its text: nothing is taken for a number, a date or a null."""

import csv
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from ductile.data.source import MAX_ROW_CHARACTERS, TOO_LARGE, Record, refusal
from ductile.data.text import split_lines
from ductile.errors import InputError

HEADER_WITHIN_LINES = 20

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x00"  # which no text holds


def read_table(
    name: str,
    blocks: Iterable[str],
    delimiter: str | None,
    is_header: Callable[[Sequence[str]], bool],
    note: Callable[[str], None],
) -> Iterator[Record]:
    """The header is the first line that names a shape's columns, and its delimiter is the file's."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = split_lines(name, blocks)
    head = list(itertools.islice(lines, HEADER_WITHIN_LINES))
    if not "".join(head).strip():
        return
    above, header, delimiter = _find_header(name, head, delimiter, is_header)
    if any(line.strip(f'{_DELIMITERS}" \n') and not line.startswith("sep=") for line in head[:above]):
        note("lines above the header are not read")
    # A header such as `a, b` says that the space after a delimiter is no part of the cell.
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    columns = _names(head[above], delimiter)
    if repeated := [column for column in columns if column and columns.count(column) > 1]:
        raise refusal(name, f"line {above + 1}", f"two columns are named `{repeated[0]:.40}`")
    named = max(index for index, column in enumerate(columns) if column) + 1

    size, place = 0, f"line {above + 2}"

    def measured() -> Iterator[str]:
        nonlocal size
        for line in itertools.chain(head[above + 1 :], lines):
            if (size := size + len(line)) > MAX_ROW_CHARACTERS:
                raise refusal(name, place, f"{TOO_LARGE}, or a quote is never closed")
            yield line

    reader = csv.reader(measured(), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    try:
        for cells in reader:
            filled = [cell.strip('\ufeff" \t\n') for cell in cells]
            if any(map(str.strip, cells)) and filled != columns:  # joined files repeat their header
                if len(cells) < named or any(filled[named:]):
                    cause = f"it has {len(cells)} cells, and the header has {named}"
                    raise refusal(name, place, f"{cause}. A cell that holds {delimiter!r} or a line end needs quotes")
                yield place, {column: cell for column, cell in zip(columns, cells, strict=False) if column}
            size, place = 0, f"line {above + 2 + reader.line_num}"
    except csv.Error as error:
        cause = "a quote is never closed" if "end of data" in str(error) else "there is text after a closing quote"
        raise refusal(name, place, f'{cause}. Put the cell in quotes, and write each " inside it twice') from None


def _find_header(
    name: str, head: Sequence[str], delimiter: str | None, is_header: Callable[[Sequence[str]], bool]
) -> tuple[int, list[str], str]:
    found = []
    for above, line in enumerate(head):
        # With one column there is no delimiter, and spreadsheets then quote only their own.
        candidates = delimiter or [*(mark for mark in _DELIMITERS if mark in line), _NO_DELIMITER]
        marks = sorted(candidates, key=lambda mark: -line.count(mark))
        if mark := next((mark for mark in marks if is_header(_names(line, mark))), None):
            found.append((above, mark))
    if found:
        above, mark = found[0]
        if len(found) > 1 and _filled(head[above], mark) == 1 and not "".join(head[above + 1 : found[1][0]]).strip():
            above, mark = max(found[:2], key=lambda each: _filled(head[each[0]], each[1]))  # a title such as "Text"
        cells = _filled(head[above], mark)
        # A title's commas have spaces after them.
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
    )


def _names(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _filled(line: str, delimiter: str) -> int:
    return sum(map(bool, _names(line, delimiter)))
