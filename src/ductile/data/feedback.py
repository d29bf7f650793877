"""Detects rows of feedback data: answers marked as bad, preference pairs and class labels.

Supervised training on such a row would teach the model the bad answer, so the row is dropped or rejected.
"""

import functools
import re
from collections.abc import Mapping
from typing import Any

from ductile.data.fields import columns_read, is_filled, normalise_name
from ductile.data.source import Settings, SetupError, Source

MARKED_BAD = "marked as bad"
PREFERENCE = (
    "of preference data, whose better answers the source's `columns` can choose, as in `{completion: chosen}`. "
    "To train on the pairs, set objective.name to dpo or reward"
)

_VERDICTS = ("label", "kto_tag", "kto_label", "desirable", "chosen")
_WORSE = re.compile(r"(\w+_)?(rejected|dispreferred|non_preferred)(_\w+)?")
_BETTER = re.compile(r"(\w+_)?(chosen|preferred)(_\w+)?")
_ANSWERS = ("text", "messages", "completion", "output", "input_ids")
_NO_ANSWERS = ("", "true", "false", "no", "0")
_MAYBE_BAD = ("0", "0.0", "-1", "-1.0", "no", "falsch", "faux", "falso", "onwaar")  # Excel translates FALSE
_WORDS = {"true": True} | dict.fromkeys(("false", "bad", "undesirable", "rejected"), False)


def reason_not_to_learn(row: Mapping[str, Any], source: Source, settings: Settings) -> str | None:
    """Return the reason to drop a row, or None if it should be trained on."""
    verdicts, worse, better = _feedback_columns(tuple(row))
    if not (verdicts or worse or settings.classifier):
        return None
    read = columns_read(tuple(row), source)
    others = {key: value for key, value in row.items() if key not in read.values() and is_filled(value)}
    if settings.classifier and (labels := [key for key in others if normalise_name(key) not in ("id", "idx", "index")]):
        raise SetupError(
            f"the model is a classifier ({settings.classifier}), and this objective trains a language model: it would "
            f"learn to write this text, and ignore `{labels[0]:.40}`. Set objective.name to classify, regress or "
            "reward, or use a causal language model's folder"
        )
    answered = not read.keys().isdisjoint({"messages", "completion", "output"})
    if any(is_bad(others.get(key), key, answered) for key in verdicts):
        return MARKED_BAD
    if not any(_is_an_answer(row[key], bool(better)) for key in worse):
        return MARKED_BAD if any(_flag(others.get(key)) for key in worse) else None
    mapped = {read[field] for field in _ANSWERS if field in source.columns and field in read}
    chose = mapped and mapped.isdisjoint(worse) and not (better and mapped.isdisjoint(better))
    return None if chose else PREFERENCE


def is_bad(label: Any, key: str, of_an_answer: bool = True) -> bool:
    """Whether a label marks its row as bad.

    A label such as 0 is a class on plain text. On an answer it could also mean "bad", so it raises ValueError.
    """
    if of_an_answer and not isinstance(label, bool) and str(label).strip().lower() in _MAYBE_BAD:
        raise ValueError(
            f"`{key}` is {label}, which may mark a bad answer. Write true and false if it does, or else rename it"
        )
    return _flag(label) is False and (of_an_answer or str(label).strip().lower() == "false")


def _is_an_answer(value: Any, paired: bool) -> bool:
    """Whether a `rejected` column holds an answer. Without a `chosen` column beside it, it may be just a flag."""
    if paired and not isinstance(value, bool) and is_filled(value) and value != []:
        return True
    return bool(value) and isinstance(value, str | list | dict) and str(value)[:9].strip().lower() not in _NO_ANSWERS


def _flag(value: Any) -> bool | None:
    if isinstance(value, str):
        return _WORDS.get(value.strip().lower()) if len(value) < 20 else None
    return value if isinstance(value, bool) else None


@functools.lru_cache(maxsize=256)
def _feedback_columns(keys: tuple[str, ...]) -> tuple[list[str], list[str], list[str]]:
    """Return the columns that may hold a good/bad label, a rejected answer, and a chosen answer."""
    worse = [key for key in keys if _WORSE.fullmatch(normalise_name(key))]
    better = [key for key in keys if _BETTER.fullmatch(normalise_name(key)) and key not in worse]
    return [key for key in keys if normalise_name(key) in _VERDICTS], worse, better
