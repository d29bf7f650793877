"""Tables as pandas, Excel and `datasets` save them, and as people join them."""

import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from ductile import InputError
from tests.data.readers.files import CLEAN, HEADER, PAIRS, ROWS, parquet, table
from tests.data.support import chat, jsonl, shown

pandas = pytest.importorskip("pandas")
FIRST, SECOND = table([HEADER, *PAIRS[:2]]), table([HEADER, *PAIRS[2:]])
TABS = table([HEADER, *PAIRS], delimiter="\t", lineterminator="\r\n")
FRAME = pandas.DataFrame(ROWS)
SAVED = {
    "unicode-text.txt": TABS.encode("utf-16"),
    "tab-delimited.txt": TABS,
    "index.csv": FRAME.to_csv(),
    "twice-indexed.csv": FRAME.reset_index(names="Unnamed: 0").to_csv(),
    "records.json": FRAME.to_json(orient="records"),
    "frame.parquet": FRAME.astype("category").set_axis([9, 7, 8, 1]).to_parquet(),
    "appended.csv": FRAME[:2].to_csv() + FRAME[2:].to_csv(),
    "swapped.csv": FIRST + table(row[::-1] for row in [HEADER, *PAIRS[2:]]),
    "other-case.csv": FIRST + SECOND.replace("prompt,completion", "Prompt, COMPLETION"),
    "one-indexed.csv": FIRST + FRAME[2:].to_csv(),
    "more-columns.csv": FIRST + FRAME[2:].assign(id=1).to_csv(index=False),
    "marks.csv": FIRST.encode("utf-8-sig") + b"\x1a" + SECOND.replace("prompt", '"prompt"').encode("utf-8-sig"),
    "no-second-header.csv": FIRST.encode("utf-8-sig") + table(PAIRS[2:]).encode("utf-8-sig"),
    "titles.csv": f"sep=,\nExport of May,\n{FIRST}sep=,\nExport of May,\n{SECOND}",
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_gives_the_clean_files_rows(read, name):
    assert shown(read(SAVED[name], name)) == shown(read(CLEAN))


QUESTION, ANSWER = ([message] for message in chat("q", "it's")["messages"])
CHATS = {"prompt": QUESTION * 2, "completion": ANSWER}
PRINTED = "is a list as Python prints it.*to_json"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", pandas.DataFrame([CHATS]).to_csv(), f"line 2: `prompt` {PRINTED}"),
        ("a.csv", pandas.read_parquet(io.BytesIO(parquet([CHATS]))).to_csv(), f"line 2: `prompt` {PRINTED}"),
        ("a.csv", table([["text"], [[{"content": "q", "role": "user"}]]]), f"`text` {PRINTED}"),
        ("a.csv", pandas.DataFrame([chat("q", "a")]).to_csv(), f"`messages` {PRINTED}"),
        ("a.csv", "input_ids\n[ 1 22  3]\n", f"`input_ids` {PRINTED}"),
        ("a.csv", table([HEADER, ['[{"role": "user", "content": "cut off at 32,7', "a"]]), "`prompt` .* not JSON"),
        *(("a.json", FRAME.to_json(orient=way), "a whole table") for way in ("columns", "index", "split", "table")),
        ("a.txt", FIRST, "begins as a table"),
        ("a.txt", f"A title\n{TABS}", "begins as a table"),
        ("a.txt", "Asked\tReply\nq\ta\n".encode("utf-16"), "begins as a table"),
        ("a.txt", "text\none\ntwo\n".encode("utf-16"), "begins as a table"),
        ("a.csv", FIRST + "instruction,output\nq,a\n", "line 4: it may be a row, or the header of another table"),
        ("a.csv", FIRST + "prompt;completion\nq;a\n", "line 4: .*another delimiter"),
        ("a.csv", "text\na\nid,text\n1,b\n", "line 3: .*header of another table"),
        ("a.csv", "id,text\n1,a\ntext,source\nb,web\n", "line 3: .*header of another table"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_table_that_would_be_misread_is_refused_with_the_cause(read, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(content, name)


def test_what_only_looks_a_little_like_those_is_text(read):
    for text in ("question, answer, and more\nx", "a\tb\nc\td", "Text\nand more", "| question | answer |\n|-|-|"):
        assert shown(read(text, "a.txt")) == [f"<s>⟦{text}</s>⟧"]
    assert len(read(TABS, "a.txt", format="text").rows) == 1
    assert shown(read("id,type,text\n1,text,Hello\n", "a.csv")) == ["<s>⟦Hello</s>⟧"]
    for code in ("[{'name': 'a'}]", f"messages = {QUESTION}"):
        assert shown(read(table([HEADER, ["q", code]]), "a.csv")) == [f"<s>q⟦{code}</s>⟧"]
    assert str(QUESTION) in shown(read(jsonl({"instruction": "Write a chat in Python.", "output": str(QUESTION)})))[0]


CALL = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"x": None, "y": 1.5}}]}
MIXED = [
    chat('say "é"\n', [{"type": "text", "text": "a"}]),
    {"messages": [*QUESTION, CALL]},
    {"prompt": "p", "completion": 'a "b"'},
    {"prompt": QUESTION, "completion": ANSWER},
    {"text": "one\ntwo"},
]


@pytest.mark.parametrize("depth", ["column", "message", "content"])
def test_columns_of_the_json_feature_are_decoded(read, tmp_path, monkeypatch, depth):
    import datasets
    from datasets import Json, List, Value

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "theirs")
    inner = {"role": Value("string"), "content": Json(), "tool_calls": List(Json())}
    messages = {"column": Json(), "message": List(Json()), "content": List(inner)}[depth]
    features = datasets.Features(messages=messages, prompt=Json(), completion=Json(), text=Json())
    data = datasets.Dataset.from_list([dict.fromkeys(features) | row for row in MIXED], features)
    data.to_parquet(tmp_path / "files/train.parquet")
    data.save_to_disk(tmp_path / "saved")
    clean = shown(read(jsonl(*MIXED)))
    assert shown(read.path(tmp_path / "files/train.parquet")) == clean
    assert shown(read.path(tmp_path / "files", format="datasets")) == clean
    assert shown(read.path(tmp_path / "saved")) == clean


def test_parquets_own_json_type_is_decoded_and_checked(read):
    def written(*cells):
        column = pyarrow.array(cells, pyarrow.json_())
        pyarrow.parquet.write_table(pyarrow.table({"text": column}), data := io.BytesIO(), store_schema=False)
        return data.getvalue()

    assert shown(read(written(json.dumps("a\nb")), "a.parquet")) == ["<s>⟦a\nb</s>⟧"]
    with pytest.raises(InputError, match=r"row 2: `text`, of the type JSON, .* is not JSON"):
        read(written('"a"', '"b'), "a.parquet")
    assert len(read(written('"a"', '"b', '"c"'), "a.parquet", bad_rows="skip").rows) == 2
