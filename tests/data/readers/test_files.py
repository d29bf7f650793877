import contextlib
import csv
import functools
import gzip
import http.server
import io
import json
import os
import sys
import threading
import zipfile

import fsspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ductile import InputError
from ductile.data.readers.jsonl import read_objects
from ductile.data.readers.locate import DataFile
from ductile.data.readers.records import read_records
from ductile.data.readers.table import read_table
from ductile.data.readers.text import MAX_DOCUMENT_CHARACTERS, read_documents
from ductile.data.source import MAX_ROW_CHARACTERS, Source
from tests.data.readers.files import CLEAN, CSV, HEADER, PAIRS, ROWS, in_blocks, parquet, table
from tests.data.support import jsonl, shown

SAVED = {
    "array.jsonl": json.dumps(ROWS),
    "pretty.json": json.dumps(ROWS, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
    "pretty-objects.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "utf16.jsonl": CLEAN.encode("utf-16"),
    "utf16-no-mark.jsonl": CLEAN.encode("utf-16-be"),
    "utf16-le-no-mark.jsonl": CLEAN.encode("utf-16-le"),
    "utf32.jsonl": CLEAN.encode("utf-32"),
    "utf32-no-mark.jsonl": CLEAN.encode("utf-32-be"),
    "joined.jsonl": jsonl(*ROWS[:2]).encode("utf-8-sig") + jsonl(*ROWS[2:]).encode("utf-8-sig"),
    "ROWS.JSONL.GZ": gzip.compress(CLEAN.encode()),
    "gzip-unsaid.jsonl": gzip.compress(CLEAN.encode()),
    "no-ending": CLEAN,
    "json-named.txt": CLEAN,
    "case.jsonl": CLEAN.replace('"prompt"', '"Prompt"').replace('"completion"', '"COMPLETION"'),
    "numbers.jsonl": CLEAN.replace('"1.10"', "1.10"),
    "plain.csv": CSV,
    "excel.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": table([HEADER, *PAIRS], delimiter=";"),
    "sep.csv": "sep=;\n" + table([HEADER, *PAIRS], delimiter=";"),
    "tabs.tsv": table([HEADER, *PAIRS], delimiter="\t").encode("utf-16"),
    "quoted.csv": table([HEADER, *PAIRS], quoting=csv.QUOTE_ALL),
    "title.csv": table([["Prompts, as of May", ""], ["", ""], HEADER, *PAIRS]),
    "gaps.csv": table([[" Prompt ", "Completion"], [], PAIRS[0], ["", ""], *PAIRS[1:], [], ["", ""]]),
    "more-columns.csv": table([["", *HEADER, "note", ""], *([n, *pair, "x", ""] for n, pair in enumerate(PAIRS))]),
    "joined.csv": table([HEADER, *PAIRS[:2], HEADER, *PAIRS[2:]]),
    "table.csv.gz": gzip.compress(CSV.encode()),
    "rows.parquet": parquet([row | {"text": None, "weight": None} for row in ROWS]),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_files_tokens(read, name):
    assert read(SAVED[name], name).summary.fingerprint == read(CLEAN).summary.fingerprint


def test_every_cell_is_its_text(read):
    assert shown(read(CSV, "a.csv")) == [f"<s>{prompt}⟦{completion}</s>⟧" for prompt, completion in PAIRS]
    assert shown(read("text\none, two; three\n", "a.csv")) == ["<s>⟦one, two; three</s>⟧"]
    assert shown(read("text, weight\na, 2\nb,\n", "a.csv")) == ["<s>⟦a</s>⟧x2 ", "<s>⟦b</s>⟧"]
    assert [*read(SAVED["title.csv"], "a.csv").summary.notes] == ["lines above the header are not read"]


def test_columns_an_encoding_and_a_delimiter_can_be_given(read):
    options = {"columns": {"text": "body"}, "encoding": "cp1252", "delimiter": "~"}
    assert shown(read("text~Body\nno~café\n".encode("cp1252"), "a.dat", format="csv", **options)) == ["<s>⟦café</s>⟧"]


@pytest.mark.parametrize(
    ("documents", "texts"),
    [("file", ["a\n b\n \nc"]), ("paragraph", ["a\n b", "c"]), ("line", ["a", " b", "c"])],
)
def test_plain_text_is_one_document_or_one_for_each_paragraph_or_line(read, documents, texts):
    corpus = read("\r\na\r\n b\r\n \r\nc\r\n\r\n".encode("utf-16"), "a.txt", documents=documents)
    assert shown(corpus) == [f"<s>⟦{text}</s>⟧" for text in texts]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_a_given_encoding_is_not_overruled_by_a_zero_byte_in_the_first_character(read, encoding):
    assert shown(read("一二三四".encode(encoding), "a.txt", encoding=encoding)) == ["<s>⟦一二三四</s>⟧"]


def test_a_byte_order_mark_overrules_a_given_encoding(read):
    assert shown(read("café".encode("utf-8-sig"), "a.txt", encoding="cp1252")) == ["<s>⟦café</s>⟧"]


def test_a_huge_text_file_is_cut_between_lines_and_nothing_is_lost():
    text = "".join(f"line {number:999}\n" for number in range(2500))
    documents = [fields["text"] for _, fields in read_documents("a", [text], "file")]
    assert "\n".join(documents) == text[:-1] and len(documents) == 3
    assert max(map(len, documents)) <= MAX_DOCUMENT_CHARACTERS


def office_file():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("sheet.xml", "")
    return data.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,id\na,1\nb,c,2\n", "line 3: it has 3 cells, and the header has 2"),
        ("a.csv", 'text,id\n"a\nb",1\nc\n', "line 4: it has 1 cells"),
        ("a.csv", 'text\na\n"b\nc\n', "line 3: a quote is never closed"),
        ("a.tsv", 'text\tid\n"a" b\t1\n', "line 2: there is text after a closing quote"),
        ("a.csv", "text,text\na,b\n", "line 1: two columns are named `text`"),
        ("a.csv", "hello,there\n", "header with known columns.* begins 'hello,there'"),
        ("a.csv", "text\nab\ncaf\xe9\n".encode("cp1252"), "line 3: it is not UTF-8 text.*`encoding`"),
        ("a.csv", "text\n", "has no rows"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2: the array is cut off"),
        ("a.json", '[{"text": "a"}, {"text": []}]', "line 1, row 2: `text` must be a string"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "line 2: there is more after the array"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b\n{"text": "c"}\n', "line 2: it is not JSON"),
        ("a.jsonl.gz", gzip.compress(CLEAN.encode())[:-9], "cannot be read: Compressed file ended"),
        ("a.parquet", parquet(ROWS)[:-9], "cannot be read as Parquet"),
        ("a.parquet", parquet([{"input_ids": [1]}, {"input_ids": [999]}]), "row 2: `input_ids` holds the token 999"),
        ("a.csv", office_file(), "an office file"),
        ("a.txt", b"\x7fELF\x02\x01\x00", "line 1: it holds a NUL character"),
        ("a.txt", b"a\0text", "line 1: it holds a NUL character"),
        ("a.txt", b"\0\0\0\0text", "line 1: it holds a NUL character"),
        ("a.dat", "hello", "Set the source's `format`"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_file_that_is_broken_or_ambiguous_is_refused_by_name(read, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}") as caught:
        read(content, name)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("reader", "start", "block"),
    [
        (read_objects, '{"text": "', "a" * 2**20),
        (functools.partial(read_documents, documents="file"), "", "a" * 2**20),
        (functools.partial(read_table, delimiter=None, is_header=bool, note=None), 'text\n"', "a" * 2**20 + "\n"),
    ],
    ids=["json", "text", "csv"],
)
def test_a_row_without_an_end_is_refused_as_soon_as_it_passes_the_limit(reader, start, block):
    blocks = iter([start, *[block] * 1000])
    with pytest.raises(InputError, match=f"over the limit of {MAX_ROW_CHARACTERS:,} characters a row"):
        list(reader("endless", blocks))
    assert len(list(blocks)) >= 1000 - 66


def test_a_folder_a_glob_and_a_url_are_their_files_in_the_order_of_their_names(read, tmp_path):
    files = {"b/2.csv": table([HEADER, *PAIRS[2:]]), "a.jsonl": jsonl(*ROWS[:2])}
    files |= {"README.md": "About", "notes.docx": "x", ".hidden/a.jsonl": "x"}
    for name, text in files.items():
        for root in (tmp_path, f"memory://{tmp_path}"):
            with fsspec.open(f"{root}/{name}", "wb", auto_mkdir=True) as file:
                file.write(text.encode())
    for root in (tmp_path, f"file://{tmp_path}", f"memory://{tmp_path}"):
        assert shown(read.path(root)) == shown(read.path(f"{root}/**/?.*[lv]")) == shown(read(CLEAN))
        assert [*map(os.path.basename, read.path(root).skipped)] == ["README.md", "notes.docx"]
        for path, message in (("no.jsonl", "no.jsonl does not exist"), ("*.tsv", "matches none")):
            with pytest.raises(InputError, match=message):
                read.path(f"{root}/{path}")
    with pytest.raises(InputError, match="cannot be read: Protocol not known"):
        read.path("nothing://a.jsonl")


def test_a_file_is_read_over_http(read, tmp_path):
    (tmp_path / "rows.parquet").write_bytes(parquet(ROWS))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        root = f"http://127.0.0.1:{server.server_port}"
        try:
            assert shown(read.path(f"{root}/rows.parquet?download=true")) == shown(read(CLEAN))
            with pytest.raises(InputError, match=r"no\.csv does not exist"):
                read.path(f"{root}/no.csv")
        finally:
            server.shutdown()


def test_a_hugging_face_data_set_is_read_by_split(read, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "theirs")
    (tmp_path / "files").mkdir()
    (tmp_path / "files/train.parquet").write_bytes(parquet(ROWS))
    splits = {"train": datasets.Dataset.from_list(ROWS[:1]), "test": datasets.Dataset.from_list(ROWS[1:])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    clean = shown(read(CLEAN))
    assert shown(read.path(tmp_path / "files", format="datasets")) == clean
    assert shown(read.path(tmp_path / "files", format="datasets", split="train[2:]")) == clean[2:]
    assert shown(read.path(tmp_path / "saved")) == clean[:1]
    assert shown(read.path(tmp_path / "saved", format="datasets", split="test")) == clean[1:]
    with pytest.raises(InputError, match="no split dev, only train, test"):
        read.path(tmp_path / "saved", format="datasets", split="dev")
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match="needs the `datasets` package"):
        read.path(tmp_path / "saved")


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=5,
)


@given(
    st.lists(st.dictionaries(st.text(max_size=3), values, max_size=2), max_size=3), st.integers(1, 20), st.booleans()
)
def test_json_is_read_as_the_standard_library_reads_it_wherever_the_blocks_end(rows, size, array):
    text = json.dumps(rows, indent=size % 2 or None) if array else jsonl(*rows)
    assert [fields for _, fields in read_objects("a", in_blocks(text, size))] == rows


cells = st.text('a1 ,;\t|"\n\u2028', max_size=5)


@given(st.lists(st.tuples(cells, cells), max_size=4), st.sampled_from(",;\t|"), st.integers(1, 20))
def test_a_table_is_read_as_it_was_written_with_any_delimiter(pairs, delimiter, size):
    blocks = in_blocks(table([HEADER, *pairs], delimiter=delimiter), size)
    found = [tuple(fields.values()) for _, fields in read_table("a", blocks, None, HEADER.__eq__, None)]
    assert found == [pair for pair in pairs if "".join(pair).strip()]


@given(st.sampled_from(sorted(SAVED)), st.integers(0, 10**4), st.binary(max_size=3), st.integers(0, 3))
def test_any_damaged_file_is_read_or_refused(read, name, at, inserted, removed):
    content = SAVED[name] if isinstance(SAVED[name], bytes) else SAVED[name].encode()
    at %= len(content)
    (path := read.folder / name).write_bytes(content[:at] + inserted + content[at + removed :])
    with contextlib.suppress(InputError):
        records = read_records(DataFile(str(path)), Source(name), lambda share: None, lambda note: None)
        assert all(isinstance(fields, dict) for _, fields in records)
