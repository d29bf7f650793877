"""`ductile cache`."""

import gc
import os
import re
import time
from pathlib import Path

import pytest

from ductile.data.cache import usage
from ductile.data.cache.pruning import list_entries, prune
from tests.data.support import shown


def age(cache, days):
    """Let time pass for everything in the cache."""
    gc.collect()  # Rows that nobody holds any more must not be marked as used.
    for path in cache.rglob("*"):
        os.utime(path, (then := path.stat().st_mtime - days * 86400, then))


@pytest.fixture
def three(prepared):
    """Entries with a max_length of 3, 4 and 5, last used 30, 20 and 10 days ago."""
    for length in (3, 4, 5):
        prepared(max_length=length)
        age(prepared.cache, 10)
    return prepared.cache


def test_entries_are_shown_and_pruned_by_age_by_size_or_all(three, prepared, command):
    def lengths(*flags):
        code, out, err = command("cache", three, *flags)
        assert (code, err) == (0, "")
        return re.findall(r"rows\.jsonl \(max_length (\d)\)", out)

    assert re.search(r" B +10  10d ago +/.*holds 3 entries of", command("cache", three)[1], re.DOTALL)
    assert lengths() == ["5", "4", "3"]
    assert lengths("--prune", "--older-than", "25d") == ["5", "4"]
    prepared(max_length=4)
    age(three, 1)
    assert lengths("--prune", "--down-to", f"{list_entries(three)[0].bytes / 1000 + 0.01:.3f}kB") == ["4"]
    assert lengths("--prune") == []
    assert [path.name for path in three.rglob("*") if path.is_file() and path.stat().st_mtime < time.time() - 900] == []


def test_an_entry_that_a_job_holds_or_is_building_is_kept(three, prepared):
    held = prepared(max_length=3)

    def much_later():
        age(three, 1)
        usage.beat()
        assert [entry.source[-2] for entry in prune(three)] == ["4", "5"]

    prepared.on_load = much_later
    built = prepared(max_length=6)
    assert [entry.in_use for entry in list_entries(three)] == [True, True]
    assert len(shown(held)) == 4 and len(shown(built)) == 2


def test_the_heartbeat_goes_on_while_a_job_reads_nothing(prepared, monkeypatch):
    monkeypatch.setattr(usage, "BEAT_SECONDS", 0.01)
    monkeypatch.setattr(usage, "_heart", usage.threading.Thread())
    held, deadline = prepared(), time.monotonic() + 60
    age(prepared.cache, 1)
    while not list_entries(prepared.cache)[0].in_use:
        assert time.monotonic() < deadline and held
        time.sleep(0.01)


def test_an_entry_that_a_job_opens_at_the_last_moment_is_put_back(three, prepared, monkeypatch):
    rename, opened = Path.rename, []

    def after_a_job_has_started(path, target):
        if not opened:
            opened.append(prepared(max_length=3))
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", after_a_job_has_started)
    assert (len(prune(three)), [entry.source[-2] for entry in list_entries(three)], prepared.loads) == (2, ["3"], 3)


def test_only_what_ductile_wrote_is_deleted_and_unfinished_entries_always_are(three):
    mine = [three / "notes.txt", three / ("a" * 32) / "photo.jpg", three / "kernels/library.so"]
    for path in (*mine, three / f".{'b' * 32}.ductile-partial/rows.bin"):
        path.parent.mkdir(exist_ok=True)
        path.write_text("data")
    age(three, 1)
    assert [entry.tokens for entry in prune(three, older_than=1e9)] == [None]
    assert len(prune(three)) == 3 and all(path.exists() for path in mine)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--older-than", "3d"], "Add --prune"),
        (["--prune", "--older-than", "30"], "--older-than must be a time with units"),
        (["--prune", "--down-to", ""], "--down-to must be a size"),
        (["no-such-folder"], "is not a folder"),
    ],
)
def test_a_mistake_deletes_nothing(command, arguments, message):
    code, out, err = command("cache", *arguments)
    assert (code, out) == (2, "") and message in err
