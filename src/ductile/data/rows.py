"""From a file's objects to rows of tokens."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from ductile.data.jsonl import read_objects
from ductile.errors import InputError, some
from ductile.nn.loss import IGNORED

_MODIFIERS = ("labels", "weight", "token_weights")
_KEYS = ("text", "input_ids", *_MODIFIERS)
_NEAR_MISSES = dict.fromkeys(
    ("weights", "token_weight", "loss_mask", "completion_mask", "assistant_masks"), "token_weights"
)
_TEXTS_A_BATCH = 1000
_MAX_WEIGHT = float(np.finfo(np.float32).max)


@dataclass(frozen=True, eq=False)
class Row:
    input_ids: NDArray[np.int32]
    labels: NDArray[np.int32]  # not shifted
    weights: NDArray[np.float64]  # aligned with the labels


@dataclass(frozen=True, eq=False)
class Rows:
    rows: list[Row]
    empty_lines: list[int]  # of texts too short to have a target, which give no row

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of all that training sees, and nothing else, so a file may be moved or reformatted. Checkpoints hold it."""
        digest = xxhash.xxh3_128()
        for row in self.rows:
            digest.update(len(row.input_ids).to_bytes(8, "little"))
            for values in (row.input_ids, row.labels, row.weights):
                digest.update(values.tobytes())
        return digest.hexdigest()


def read_rows(path: Path, max_length: int, vocabulary: int, tokenizer: Callable[[], Any]) -> Rows:
    """Pre-tokenised rows are taken as they are. A text gets an end token, and becomes as many rows as it needs."""
    rows: list[Row] = []
    empty_lines = []
    objects = read_objects(path)
    while batch := list(itertools.islice(objects, _TEXTS_A_BATCH)):
        texts = {}
        for line, fields in batch:
            _at_line(path, line, _refuse_near_misses, tuple(fields))
            if fields.get("input_ids") is None:
                texts[line] = _at_line(path, line, _text_of, fields)
        encoded = dict(zip(texts, _encode(list(texts.values()), tokenizer()), strict=True)) if texts else {}
        for line, fields in batch:
            if line in encoded:
                found = _at_line(path, line, _text_rows, encoded[line], fields, max_length, vocabulary)
                empty_lines += [] if found else [line]
                rows += found
            else:
                rows.append(_at_line(path, line, _tokenised_row, fields, max_length, vocabulary))
    if not rows:
        raise InputError(f"the data file {path} has no rows")
    return Rows(rows, empty_lines)


def _at_line(path: Path, line: int, parse: Callable[..., Any], *args: Any) -> Any:
    try:
        return parse(*args)
    except ValueError as error:
        raise InputError(f"{path}, line {line}: {error}") from None


@functools.lru_cache(maxsize=64)
def _refuse_near_misses(keys: tuple[str, ...]) -> None:
    """Other keys are the user's own business, but these were meant to change the loss, and silently would not."""
    for key in keys:
        meant = _NEAR_MISSES.get(key.lower(), key.lower())
        if meant != key and meant in _KEYS and (meant in _MODIFIERS or meant not in keys):
            raise ValueError(f"the key `{key}` would be ignored. Rename it to `{meant}`, or remove it")


def _text_of(fields: dict[str, Any]) -> str:
    if "text" not in fields:
        raise ValueError(f"a row needs `text` or `input_ids`, and this has {some(map(repr, fields)) or 'no keys'}")
    text = fields["text"]
    if not isinstance(text, str):
        raise ValueError(f"`text` must be a string, not {text!r:.40}")
    for key in ("labels", "token_weights"):
        if fields.get(key) is not None:
            raise ValueError(f"`{key}` goes with `input_ids`, not with `text`")
    try:
        text.encode()
    except UnicodeError:
        raise ValueError("`text` holds half of a surrogate pair") from None
    return text


def _encode(texts: list[str], tokenizer: Any) -> Iterator[list[int]]:
    end = tokenizer.eos_token_id
    for text, ids in zip(texts, tokenizer(texts, return_attention_mask=False, verbose=False)["input_ids"], strict=True):
        yield [] if not text.strip() else ids if end is None or ids[-1:] == [end] else [*ids, end]


def _text_rows(ids: list[int], fields: dict[str, Any], max_length: int, vocabulary: int) -> list[Row]:
    tokens, weight = _ids(ids, "the tokenised text", vocabulary), _weight(fields.get("weight"), "weight")
    parts = (tokens[start : start + max_length] for start in range(0, len(tokens), max_length))
    return [Row(part, part, np.broadcast_to(weight, len(part))) for part in parts if len(part) > 1]


def _tokenised_row(fields: dict[str, Any], max_length: int, vocabulary: int) -> Row:
    ids = labels = _ids(fields["input_ids"], "`input_ids`", vocabulary)
    if isinstance(fields.get("label"), list):
        raise ValueError("the key `label` would be ignored. Rename it to `labels`, or remove it")
    if not len(ids):
        raise ValueError("`input_ids` is empty")
    if len(ids) > max_length:
        raise ValueError(f"the row has {len(ids)} tokens, and data.max_length is {max_length}")
    for key in ("labels", "token_weights", "attention_mask"):
        if fields.get(key) is not None and (not isinstance(fields[key], list) or len(fields[key]) != len(ids)):
            raise ValueError(f"`{key}` must be a list as long as `input_ids`, which has {len(ids)} tokens")
    if fields.get("labels") is not None:
        labels = _ids(fields["labels"], "`labels`", vocabulary, ignorable=True)
    if any(flag != 1 for flag in fields.get("attention_mask") or ()):
        raise ValueError("`attention_mask` marks padding. Remove the padding: rows may have any length")
    if fields.get("token_weights") is None:
        return Row(ids, labels, np.broadcast_to(_weight(fields.get("weight"), "weight"), len(ids)))
    if fields.get("weight") is not None:
        raise ValueError("a row has `weight` or `token_weights`, not both")
    if None in fields["token_weights"]:
        raise ValueError("`token_weights` holds a null")
    return Row(ids, labels, np.array([_weight(weight, "token_weights") for weight in fields["token_weights"]]))


def _ids(values: object, what: str, vocabulary: int, *, ignorable: bool = False) -> NDArray[np.int32]:
    if not isinstance(values, list):
        raise ValueError(f"{what} must be a list of integers, not {values!r:.40}")
    for value in values:
        if type(value) is not int:
            raise ValueError(f"{what} must hold integers, not {value!r:.40}")
        if not 0 <= value < vocabulary and not (ignorable and value == IGNORED):
            raise ValueError(f"{what} holds the token {value!r:.40}, outside the model's vocabulary of {vocabulary}")
    return np.array(values, dtype=np.int32)


def _weight(value: Any, key: str) -> np.float64:
    if value is None:
        return np.float64(1)
    if type(value) not in (int, float) or not 0 <= value <= _MAX_WEIGHT or not math.isfinite(value):
        raise ValueError(f"`{key}` must be finite and not negative, not {value!r:.40}")
    return np.float64(value)
