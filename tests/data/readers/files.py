import csv
import io

import pyarrow
import pyarrow.parquet

from tests.data.support import jsonl

PAIRS = [
    ["null", "007"],
    ["", "1.10"],
    ['say "a, b"; then\n\nstop', " café \u2028 \U0001f600"],
    ["NA", "2020-01-02\t"],
]


HEADER = ["prompt", "completion"]


ROWS = [dict(zip(HEADER, pair, strict=True)) for pair in PAIRS]


CLEAN = jsonl(*ROWS)


def table(rows, **options):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | options).writerows(rows)
    return text.getvalue()


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(rows)), data := io.BytesIO())
    return data.getvalue()


CSV = table([HEADER, *PAIRS])


def in_blocks(text, size):
    return [text[start : start + size] for start in range(0, len(text), size)]
