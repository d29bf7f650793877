import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest

from ductile import InputError
from ductile.files.durable import is_remote, local_path, locate, new_file, read_file, replace_file, write_synced


def test_a_url_is_remote_unless_it_names_a_local_file():
    assert locate("file:///data/run") == locate(Path("/data/run")) == Path("/data/run")
    assert locate(locate("s3://bucket//run/")) / "a" == locate("S3://bucket/run/a")
    assert [*map(is_remote, ("run", "a:b", "s3://bucket", "http://127.0.0.1:1/a@b"))] == [False, False, True, True]
    with pytest.raises(InputError, match="s3://bucket is a URL"):
        local_path("s3://bucket")


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("s4://bucket/run", "s4:// is no kind of URL"),
        ("s3://", "must name a bucket"),
        ("s3://bucket/../other", "without `..`"),
        ("simplecache::s3://bucket/run", "chain of stores"),
        ("s3://key:hunter2@bucket/run", "Give credentials in the environment"),
        ("s3://key:hunter2/with/slashes@bucket/run", "Give credentials in the environment"),
        ("https://127.0.0.1/run?signature=hunter2", "Give credentials in the environment"),
        ("s4://key:hunter2@bucket/../run", "Give credentials in the environment"),
    ],
)
def test_a_bad_url_is_refused_and_no_secret_is_shown(url, message):
    with pytest.raises(InputError, match=message) as caught:
        locate(url)
    assert "hunter2" not in str(caught.value)


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.setattr(sys.modules[fsspec.get_filesystem_class.__module__], "registry", {})
    with pytest.raises(InputError, match=r"ductile\[s3\]"):
        locate("s3://bucket/run")


def test_of_several_writers_of_one_file_at_once_one_wins_whole(tmp_path):
    all_written = threading.Barrier(4)

    def write(number):
        with new_file(tmp_path / "file") as partial:
            write_synced(partial, bytes([number]) * 1000)
            all_written.wait(60)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(write, range(4)))
    assert read_file(tmp_path / "file") in [bytes([number]) * 1000 for number in range(4)]
    assert os.listdir(tmp_path) == ["file"]


def test_what_a_killed_writer_left_long_ago_is_removed_by_the_next(tmp_path):
    (left := tmp_path / ".file.0123456789abcdef.ductile-partial").write_bytes(b"half")
    os.utime(left, (0, 0))
    replace_file(tmp_path / "file", b"whole")
    assert os.listdir(tmp_path) == ["file"]
