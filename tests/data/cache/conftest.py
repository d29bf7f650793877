import pytest

from ductile.data.cache import open_cache
from ductile.data.corpus import prepare
from ductile.data.encode import Vocabulary
from ductile.data.source import Settings, Source
from tests.data.support import VOCABULARY, jsonl, tokenizer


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
