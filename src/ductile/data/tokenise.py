"""From texts to tokens. A long text is tokenised in overlapping stretches, and gets the tokens that it would whole.

A tokenizer holds about 200 bytes for each character that it is given. What it makes of a stretch differs from the whole
text's tokens only near the stretch's ends. So two stretches are joined in the middle of their overlap, once both are
seen to have the same tokens there. That is exact at the start of a word, because words are tokenised one by one. With
BPE it is exact inside a word too, because a sequence of tokens is BPE's own if each pair of neighbours is.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

STRETCH_CHARACTERS = 1 << 17
MAX_STRETCH_CHARACTERS = 1 << 21
_OVERLAP = 1 << 11
_TRIES = 64


class Tokens(NamedTuple):
    ids: NDArray[np.int32]
    starts: NDArray[np.int32]  # of each token in the text, if they were asked for
    stops: NDArray[np.int32]


def is_long(tokenizer: Any, text: str) -> bool:
    """A slow tokenizer gives no offsets, by which stretches could be joined."""
    return len(text) > 2 * STRETCH_CHARACTERS and getattr(tokenizer, "is_fast", False)


def tokenise(tokenizer: Any, texts: Sequence[str], special: bool, offsets: bool) -> list[Tokens]:
    """All at once, on the tokenizer's threads. `special` adds the tokens that it puts around a text."""
    encoded = _encode(tokenizer, texts, special, offsets)
    spans = encoded["offset_mapping"] if offsets else [()] * len(texts)
    return [Tokens(np.array(ids, np.int32), *_edges(own)) for ids, own in zip(encoded["input_ids"], spans, strict=True)]


def tokenise_long(tokenizer: Any, text: str, special: bool, offsets: bool) -> Tokens:
    inside_words = type(tokenizer.backend_tokenizer.model).__name__ == "BPE"
    columns: tuple[list[NDArray[np.int32]], ...] = [], [], []

    def keep(stretch: _Stretch, first: int, last: int | None) -> None:
        for column, values in zip(columns if offsets else columns[:1], stretch.table, strict=False):
            column.append(values[first:last].copy())

    stretch, first = _Stretch(tokenizer, text, special, 0, STRETCH_CHARACTERS), 0
    while stretch.stop < len(text):
        if found := _next_stretch(stretch, inside_words):
            keep(stretch, first, found[0])
            _, stretch, first = found
        elif inside_words and stretch.stop - stretch.start >= MAX_STRETCH_CHARACTERS:
            raise ValueError(
                f"it is over the limit of {MAX_STRETCH_CHARACTERS:,} characters that can only be tokenised at once, "
                "such as a run of white space"
            )
        else:
            stretch = stretch.of(stretch.start, 2 * stretch.stop - stretch.start)
    keep(stretch, first, None)
    joined = []
    for column in columns:
        joined.append(np.concatenate([np.empty(0, np.int32), *column]))
        column.clear()
    return Tokens(*joined)


class _Stretch:
    """`table` has each token's id, start and stop in the whole text, and whether it begins a word."""

    def __init__(self, tokenizer: Any, text: str, special: bool, start: int, stop: int) -> None:
        self._tokenizer, self.text, self._special, self.start, self.stop = tokenizer, text, special, start, stop
        encoded = _encode(tokenizer, [text[start:stop]], special, offsets=True)
        words = np.array([-1 if word is None else word for word in encoded.word_ids(0)])
        starts, stops = _edges(encoded["offset_mapping"][0])
        self.table = np.array([encoded["input_ids"][0], starts, stops, np.diff(words, prepend=-1) != 0], np.int32)
        self.table[1:3] += start
        added = words < 0  # around the text
        self._own = len(words) - int(np.argmin(added[::-1])) if len(words) else 0

    def of(self, start: int, stop: int) -> "_Stretch":
        return _Stretch(self._tokenizer, self.text, self._special, start, stop)

    def between(self, start: int, stop: int) -> tuple[int, NDArray[np.int32]]:
        """The tokens that begin there, and the number of the first."""
        first, last = np.searchsorted(self.table[1, : self._own], [start, stop])
        return int(first), self.table[:, first:last]


def _next_stretch(stretch: _Stretch, inside_words: bool) -> tuple[int, _Stretch, int] | None:
    """The token at which this one ends, the next, and the same token's number there. None if no join is certain."""
    start, seam = stretch.stop - _OVERLAP, (stretch.stop - 3 * _OVERLAP // 4, stretch.stop - _OVERLAP // 4)
    first, expected = stretch.between(*seam)
    # How white space is divided may depend on where it ends, however far away that is.
    if not (expected[3].any() or (inside_words and expected.size)) or stretch.text[seam[1] : stretch.stop].isspace():
        return None
    cut = int(np.argmax(expected[3]))
    # In a run of one character, or of digits, the tokens depend on where the count begins.
    boundary = int(stretch.table[1, min(stretch.between(start, seam[0])[0], first)])
    for begin in range(boundary, min(boundary + _TRIES, seam[0])):
        if np.array_equal(stretch.of(begin, stretch.stop).between(*seam)[1], expected):
            following = stretch.of(begin, begin + STRETCH_CHARACTERS)
            its_first, found = following.between(*seam)
            return (first + cut, following, its_first + cut) if np.array_equal(found, expected) else None
    return None


def _encode(tokenizer: Any, texts: Sequence[str], special: bool, offsets: bool) -> Any:
    return tokenizer(
        texts, add_special_tokens=special, return_offsets_mapping=offsets, return_attention_mask=False, verbose=False
    )


def _edges(spans: Sequence[tuple[int, int]]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Special tokens that the tokenizer adds have the offsets (0, 0), wherever they stand."""
    starts, stops = np.array(spans, np.int32).reshape(-1, 2).T
    return np.maximum.accumulate(starts), np.maximum.accumulate(stops)
