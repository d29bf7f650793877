"""Rows of tokens, and the checks of rows that a file gives already tokenised."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ductile.data.fields import as_list, as_weight
from ductile.data.source import Settings
from ductile.nn.loss import IGNORED


@dataclass(frozen=True, eq=False)
class Row:
    input_ids: NDArray[np.int32]
    labels: NDArray[np.int32]  # not shifted
    weights: NDArray[np.float64]  # aligned with the labels
    documents: tuple[int, ...] = ()  # in a packed row, the lengths of its documents
    values: tuple[float, ...] = ()  # a labelled row's label, or a pair's margin
    paired: bool = False  # its two documents are the chosen and the rejected answer, each after the prompt
    continues: bool = False  # it comes from the same record of a file as the row before it

    @staticmethod
    def of(prompt: Sequence[int], answer: Sequence[int], weight: float = 1.0) -> "Row":
        """Return the row that predicts `answer` after `prompt`."""
        ids = np.array([*prompt, *answer], np.int32)
        labels = np.where(np.arange(len(ids)) < len(prompt), np.int32(IGNORED), ids)
        return Row(ids, labels, np.full(len(ids), float(weight)))

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def targets(self) -> int:
        """The number of tokens that the loss is computed on."""
        return int(np.count_nonzero(self.labels[1:] != IGNORED))

    def split(self, length: int) -> list["Row"]:
        return [self.part(start, start + length) for start in range(0, len(self), length)]

    def part(self, start: int, stop: int) -> "Row":
        return Row(self.input_ids[start:stop], self.labels[start:stop], self.weights[start:stop])


@dataclass(frozen=True, eq=False)
class Rows:
    """All of a recipe's training or evaluation data."""

    rows: Sequence[Row]
    fingerprint: str  # a hash of the rows alone, so a file may be moved or reformatted
    shares: tuple[tuple[int, float], ...] = ()  # in a mixture, each source's row count and weight
    ends: tuple[str, ...] = ()  # the tokens that end the answers of chats, the most frequent first
    in_place: tuple[bool, ...] = ()  # for each source, whether its rows are read from token files as they are needed


def tokenised_row(fields: Mapping[str, Any], settings: Settings) -> Row:
    """Check a record with `input_ids`, and return it as a row. No token is added or dropped."""
    lists = {key: as_list(fields.get(key), f"`{key}`") for key in ("labels", "token_weights", "attention_mask")}
    ids = labels = token_ids(as_list(fields["input_ids"], "`input_ids`") or [], "`input_ids`", settings.vocabulary)
    if not len(ids):
        raise ValueError("`input_ids` is empty")
    for key, values in lists.items():
        if values is not None and len(values) != len(ids):
            raise ValueError(f"`{key}` must be a list as long as `input_ids`, which has {len(ids)} tokens")
    if lists["labels"] is not None:
        labels = token_ids(lists["labels"], "`labels`", settings.vocabulary, ignorable=True)
    if any(flag != 1 for flag in lists["attention_mask"] or ()):
        raise ValueError("`attention_mask` marks padding. Remove the padding: rows may have any length")
    if (weights := lists["token_weights"]) is None:
        return Row(ids, labels, np.broadcast_to(as_weight(fields.get("weight"), "`weight`"), len(ids)))
    if fields.get("weight", "") != "":
        raise ValueError("a row has `weight` or `token_weights`, not both")
    if None in weights or "" in weights:
        raise ValueError("`token_weights` holds a null")
    return Row(ids, labels, np.fromiter((as_weight(weight, "`token_weights`") for weight in weights), np.float64))


def token_ids(values: list[Any], what: str, vocabulary: int, *, ignorable: bool = False) -> NDArray[np.int32]:
    if values and set(map(type, values)) == {int} and min(values) >= 0 and max(values) < vocabulary:
        return np.array(values, dtype=np.int32)
    for value in values:
        if type(value) is not int:
            raise ValueError(f"{what} must hold integers, not {value!r:.40}")
        if not 0 <= value < vocabulary and not (ignorable and value == IGNORED):
            raise ValueError(f"{what} holds the token {value!r:.40}, outside the model's vocabulary of {vocabulary}")
    return np.array(values, dtype=np.int32)
