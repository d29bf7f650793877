"""Checkpoints hold the fingerprint of their data, so a run can resume only while a later release gives the same."""

import pytest

from tests.data.readers.files import CSV, ROWS, parquet
from tests.data.support import chat, jsonl

CALL = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"x": 1}}]}
FILES = {
    "texts.jsonl": jsonl({"text": "hi yes " * 300, "weight": 0.3}, {"text": "<s>é</s>"}, {"text": 1.50}),
    "long.jsonl": jsonl({"text": "".join(f"hi {number} yes\n" for number in range(25_000))}),
    "chats.jsonl": jsonl(
        chat("q", "a", "r", " yes", system="s", weight=2),
        {"messages": [*chat("q")["messages"], CALL, {"role": "tool", "content": "1"}], "tools": [{"name": "f"}]},
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a", "weight": 0.5}]},
        {"instruction": "i", "input": "x", "output": "o"},
        {"prompt": "p", "completion": " yes"},
    ),
    "tokens.jsonl": jsonl({"input_ids": [5, 6, 7], "token_weights": [0, 0.1, 1]}, {"input_ids": [5, 6], "weight": 0.1}),
    "folder/a.csv": CSV,
    "folder/b/latest.txt": "one\n\ntwo\tthree\n",
    "folder/c.parquet": parquet(ROWS),
}
# By the `data` section, as commit aa652dc gave them.
FINGERPRINTS = {
    "{train: texts.jsonl}": "e31ed87c002321440a47a670d685f0af",
    "{train: long.jsonl}": "e99d83df7534409c93d2883443e68234",
    "{train: chats.jsonl}": "e6b4abbdafe90c7bf5456ada3c61c7df",
    "{train: chats.jsonl, train_prompts: true}": "4078532a83a6b47cf3418839a9dd7579",
    "{train: chats.jsonl, max_length: 20, long_chats: split}": "7d89d933147e9ba88d92e71c4390ba77",
    "{train: tokens.jsonl}": "3902abb61a62fd7f30789baff828d86d",
    "{train: folder}": "86923be835c240311042aea005040646",
    "{train: [texts.jsonl, chats.jsonl, tokens.jsonl], pack: true}": "b012e514bf7ba171b0b3d4a1ff1e1029",
    "{train: [{path: texts.jsonl, weight: 0.7}, {path: 'folder/*.csv', weight: 0.3}], eval: chats.jsonl}": (
        "bd8a2d5ff5fa4a88fe10e3f701fb4bf2"
    ),
}


def write_files(folder):
    for name, content in FILES.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())


@pytest.mark.parametrize("data", FINGERPRINTS)
def test_sound_data_keeps_the_fingerprint_that_the_first_release_gave_it(project, data):
    write_files(project.folder)
    assert project.job(f"data={data}").train.fingerprint == FINGERPRINTS[data]
