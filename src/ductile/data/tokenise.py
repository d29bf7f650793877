"""From text to tokens. A long text is tokenised in overlapping chunks, with the same result as tokenising it whole.

A tokenizer needs about 200 bytes of memory per input character. A chunk's tokens differ from the whole text's only near
the chunk's ends. So two chunks are joined in the middle of their overlap, after checking that both have the same tokens
there. The join is exact at the start of a word, because words are tokenised independently. With BPE it is also exact
inside a word, because a token sequence is a valid BPE encoding if each adjacent pair is.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

CHUNK_CHARACTERS = 1 << 17
MAX_CHUNK_CHARACTERS = 1 << 21
_OVERLAP = 1 << 11
_TRIES = 64


class Tokens(NamedTuple):
    ids: NDArray[np.int32]
    starts: NDArray[np.int32]  # each token's character offsets; empty unless they were requested
    stops: NDArray[np.int32]


def is_long(tokenizer: Any, text: str) -> bool:
    """Whether to tokenise in chunks. Joining chunks needs offsets, which only a fast tokenizer gives."""
    return len(text) > 2 * CHUNK_CHARACTERS and getattr(tokenizer, "is_fast", False)


def tokenise(tokenizer: Any, texts: Sequence[str], special: bool, offsets: bool) -> list[Tokens]:
    """Tokenise a batch on the tokenizer's threads. `special` adds its special tokens, such as BOS."""
    encoded = _encode(tokenizer, texts, special, offsets)
    spans = encoded["offset_mapping"] if offsets else [()] * len(texts)
    return [Tokens(np.array(ids, np.int32), *_edges(own)) for ids, own in zip(encoded["input_ids"], spans, strict=True)]


def tokenise_long(tokenizer: Any, text: str, special: bool, offsets: bool) -> Tokens:
    inside_words = type(tokenizer.backend_tokenizer.model).__name__ == "BPE"
    columns: tuple[list[NDArray[np.int32]], ...] = [], [], []

    def keep(chunk: _Chunk, first: int, last: int | None) -> None:
        for column, values in zip(columns if offsets else columns[:1], chunk.table, strict=False):
            column.append(values[first:last].copy())

    chunk, first = _Chunk(tokenizer, text, special, 0, CHUNK_CHARACTERS), 0
    while chunk.stop < len(text):
        if found := _next_chunk(chunk, inside_words):
            keep(chunk, first, found[0])
            _, chunk, first = found
        elif inside_words and chunk.stop - chunk.start >= MAX_CHUNK_CHARACTERS:
            raise ValueError(
                f"it is over the limit of {MAX_CHUNK_CHARACTERS:,} characters that can only be tokenised at once, "
                "such as a run of white space"
            )
        else:
            chunk = chunk.of(chunk.start, 2 * chunk.stop - chunk.start)
    keep(chunk, first, None)
    joined = []
    for column in columns:
        joined.append(np.concatenate([np.empty(0, np.int32), *column]))
        column.clear()
    return Tokens(*joined)


class _Chunk:
    """A tokenised slice of a text. The rows of `table` are the tokens' ids, starts, stops and word-start flags.

    Offsets are relative to the whole text.
    """

    def __init__(self, tokenizer: Any, text: str, special: bool, start: int, stop: int) -> None:
        self._tokenizer, self.text, self._special, self.start, self.stop = tokenizer, text, special, start, stop
        encoded = _encode(tokenizer, [text[start:stop]], special, offsets=True)
        words = np.array([-1 if word is None else word for word in encoded.word_ids(0)])
        starts, stops = _edges(encoded["offset_mapping"][0])
        self.table = np.array([encoded["input_ids"][0], starts, stops, np.diff(words, prepend=-1) != 0], np.int32)
        self.table[1:3] += start
        added = words < 0  # special tokens that the tokenizer added
        self._own = len(words) - int(np.argmin(added[::-1])) if len(words) else 0

    def of(self, start: int, stop: int) -> "_Chunk":
        return _Chunk(self._tokenizer, self.text, self._special, start, stop)

    def between(self, start: int, stop: int) -> tuple[int, NDArray[np.int32]]:
        """Return the index of the first token that starts in this character range, and the table of all that do."""
        first, last = np.searchsorted(self.table[1, : self._own], [start, stop])
        return int(first), self.table[:, first:last]


def _next_chunk(chunk: _Chunk, inside_words: bool) -> tuple[int, _Chunk, int] | None:
    """Return the join's token index in `chunk`, the next chunk, and the same token's index in that one.

    Returns None if no join is certain to be exact.
    """
    start, seam = chunk.stop - _OVERLAP, (chunk.stop - 3 * _OVERLAP // 4, chunk.stop - _OVERLAP // 4)
    first, expected = chunk.between(*seam)
    # How white space is tokenised may depend on where it ends, however far away that is.
    if not (expected[3].any() or (inside_words and expected.size)) or chunk.text[seam[1] : chunk.stop].isspace():
        return None
    cut = int(np.argmax(expected[3]))
    # In a run of digits or of one character, the tokens depend on where the chunk starts, so several starts are tried.
    boundary = int(chunk.table[1, min(chunk.between(start, seam[0])[0], first)])
    for begin in range(boundary, min(boundary + _TRIES, seam[0])):
        if np.array_equal(chunk.of(begin, chunk.stop).between(*seam)[1], expected):
            following = chunk.of(begin, begin + CHUNK_CHARACTERS)
            its_first, found = following.between(*seam)
            return (first + cut, following, its_first + cut) if np.array_equal(found, expected) else None
    return None


def _encode(tokenizer: Any, texts: Sequence[str], special: bool, offsets: bool) -> Any:
    return tokenizer(
        texts, add_special_tokens=special, return_offsets_mapping=offsets, return_attention_mask=False, verbose=False
    )


def _edges(spans: Sequence[tuple[int, int]]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Return non-decreasing starts and stops. Added special tokens have the offsets (0, 0), wherever they are."""
    starts, stops = np.array(spans, np.int32).reshape(-1, 2).T
    return np.maximum.accumulate(starts), np.maximum.accumulate(stops)
