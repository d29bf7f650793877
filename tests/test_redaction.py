import pytest

from ductile import InputError
from ductile.redaction import redact


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://me:hunter2@host/a.jsonl", "https://***@host/a.jsonl"),
        ("https://hunter2@host:8000/a", "https://***@host:8000/a"),
        ("s3://key:hunter2/with/slashes@bucket/a", "s3://***@bucket/a"),
        ("ftp://me@work.example:hun ter@2@host/a", "ftp://***@host/a"),
        ("sftp://me:hun#ter?2@host/a", "sftp://***@host/a"),
        ("https:/me:hunter2@host/a", "https:/***@host/a"),
        ("s3://key:1/hun@ter/2@bucket/a", "s3://***@bucket/a"),
        ("http://host?who=a:b@c&sig=hunter2", "http://host?***"),
        ("HTTP://host/a?hunter2", "HTTP://host/a?***"),
        ("http://host/a?name=a b&sig=hunter2 is gone", "http://host/a?*** is gone"),
        ("az://box/a.csv?sv=1&sig=hunter2, line 3: bad", "az://box/a.csv?***, line 3: bad"),
        ("403, url='http://host/a?sig=hunter2'", "403, url='http://host/a?***'"),
        ("zip://a.txt::https://me:hunter2@host/a.zip?x=1", "zip://a.txt::https://***@host/a.zip?***"),
    ],
)
def test_credentials_are_hidden_in_any_text_and_any_error(text, shown):
    assert redact(text) == redact(shown) == str(InputError(text)) == shown


@pytest.mark.parametrize(
    "text",
    [
        "s3://bucket/part-?.jsonl",
        "hf://datasets/org/name@main/a.jsonl",
        "http://host:8000/a@2.jsonl",
        "http://[::1]:8000/a@2.jsonl",
        "s3://bucket: ask me@work.example",
        "data/what?x=1@2.txt",
    ],
)
def test_other_text_is_left_alone(text):
    assert redact(text) == text
