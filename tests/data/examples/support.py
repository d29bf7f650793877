"""Reading pairs and labelled rows from each kind of file."""

import json

from ductile.cli.data import marked
from ductile.data.cache import open_cache
from ductile.data.corpus import find_labels
from ductile.data.source import Source
from tests.data.readers.files import parquet, table
from tests.data.support import jsonl, tokenizer


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def system(content):
    return {"role": "system", "content": content}


def as_csv(rows):
    """A list is JSON in its cell, and a missing value is blank."""
    header = list(dict.fromkeys(key for row in rows for key in row))
    cells = [[json.dumps(v) if isinstance(v := row.get(key), list | dict) else v for key in header] for row in rows]
    return table([header, *cells])


FILES = {"rows.jsonl": lambda rows: jsonl(*rows), "rows.csv": as_csv, "rows.parquet": parquet}


def sides(row):
    """A pair's two sequences, each with its targets in brackets."""
    cut = row.documents[0]
    return [marked(part, tokenizer().decode) for part in (row.part(0, cut), row.part(cut, len(row)))]


def read_labelled(read, rows, kind="classes", names=None, name="rows.jsonl", columns=None, **settings):
    """Return the labels that are found, and the rows that are read with them."""
    content, options = FILES[name](rows), {"kind": kind, "columns": columns or {}}
    (path := read.folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with open_cache(str(read.folder / ".cache")) as cache:
        labels = find_labels([Source(str(path), **options)], names, settings.get("bad_rows", "refuse"), cache)
    return labels, read.path(path, labels=labels, **options, **settings)


def dropped(corpus):
    return {reason: finding.count for reason, finding in corpus.summary.drops.items()}
