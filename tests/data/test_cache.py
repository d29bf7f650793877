import concurrent.futures
import time

import pytest

from ductile import DamagedError, InputError
from ductile.data.cache import open_cache
from ductile.data.corpus import prepare
from ductile.data.encode import Vocabulary
from ductile.data.readers import locate
from ductile.data.source import Settings, Source
from tests.data.support import VOCABULARY, jsonl, shown, tokenizer


class Counting:
    """Prepares one file, and counts how often that needed the tokenizer."""

    def __init__(self, folder):
        self.path, self.cache, self.loads, self.on_load = folder / "rows.jsonl", folder / "cache", 0, lambda: None
        self.path.write_text(jsonl({"text": "one"}, {"text": "two"}))

    def __call__(self, max_length=8, digest="", **options):
        with open_cache(self.cache and str(self.cache)) as cache:
            settings, vocabulary = Settings(max_length, VOCABULARY), Vocabulary(self._load, digest)
            return prepare([Source(str(self.path))], settings, vocabulary, cache, **options)

    def _load(self):
        self.loads += 1
        self.on_load()
        return tokenizer()


@pytest.fixture
def prepared(tmp_path):
    return Counting(tmp_path)


def test_a_file_is_tokenised_again_only_when_its_content_its_settings_or_the_tokenizer_change(prepared):
    first = shown(prepared())
    prepared.path = prepared.path.rename(prepared.path.with_name("moved.jsonl"))
    assert (shown(prepared()), prepared.loads) == (first, 1)
    prepared.path.write_text(prepared.path.read_text().replace("two", "six"))
    assert (shown(prepared())[1], prepared.loads) == ("<s>⟦six</s>⟧", 2)
    assert (len(prepared(max_length=3).rows), prepared.loads) == (4, 3)
    prepared(digest="another tokenizer")
    assert prepared.loads == 4


def test_a_resume_does_not_read_an_unchanged_file_and_notices_an_edit_of_the_same_size(prepared, monkeypatch):
    monkeypatch.setattr(locate, "_SETTLED_SECONDS", 0)
    first = shown(prepared())
    with monkeypatch.context() as unreadable:
        unreadable.delattr(locate.DataFile, "open")
        assert shown(prepared()) == first
    time.sleep(0.02)  # a tick of the file system's clock
    prepared.path.write_text(prepared.path.read_text().replace("two", "six"))
    assert shown(prepared())[1] == "<s>⟦six</s>⟧"


def test_of_several_that_ask_at_once_one_tokenises(prepared):
    prepared.on_load = lambda: time.sleep(0.2)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        found = [future.result().summary for future in [pool.submit(prepared) for _ in range(3)]]
    assert (prepared.loads, found[1:]) == (1, found[:2])


def test_progress_runs_to_the_size_of_the_file(prepared):
    prepared.path.write_text(jsonl({"text": "a", "unread": "x" * 2**19}) * 6)
    told = []
    prepared(progress=lambda done, total: told.append(done / total))
    assert told == sorted(told) and told[0] < 0.5 and told[-1] == 1


def test_a_cut_entry_is_made_again_and_a_flipped_bit_is_refused(prepared):
    first = shown(prepared())
    (stored,) = prepared.cache.glob("*/rows.bin")
    stored.write_bytes(stored.read_bytes()[:-4])
    assert (shown(prepared()), prepared.loads) == (first, 2)
    stored.write_bytes(stored.read_bytes()[:-4] + b"\x03\0\0\0")
    with pytest.raises(DamagedError, match="Remove that folder"):
        shown(prepared())


def test_a_file_that_changes_while_it_is_read_leaves_no_entry(prepared):
    prepared.on_load = lambda: prepared.path.write_text(jsonl({"text": "new"}))
    with pytest.raises(InputError, match="changed while it was being read"):
        prepared()
    assert list(prepared.cache.rglob("rows.bin")) == []


def test_an_unusable_default_cache_is_done_without_and_a_chosen_one_is_refused(prepared, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(prepared.path))
    prepared.cache = None
    assert shown(prepared()) == ["<s>⟦one</s>⟧", "<s>⟦two</s>⟧"]
    prepared.cache = prepared.path / "cache"
    with pytest.raises(InputError, match="must be a folder that can be written"):
        prepared()
