"""A row's `label`: a class, several classes, or numbers."""

import functools
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from ductile.data.fields import as_list, as_number, columns_read, is_filled, objective_advice
from ductile.data.readers.export_mistakes import refuse_printed_lists, refuse_whole_table
from ductile.data.source import Labels, RowKind, SetupError, Source
from ductile.errors import InputError, nearest, some

MAX_LABELS = 1 << 16

_WHOLE = re.compile(r"([+-]?[0-9]{1,18})(\.0*)?")
_EXPONENT = re.compile(r"[+-]?[0-9](\.[0-9]+)?[eE]\+0[0-9]")  # as NumPy's savetxt writes a whole number
_FRACTION = re.compile(r"[+-]?[0-9]*[.,][0-9]+([eE][+-]?[0-9]+)?")
_TRUTHS = {"false": "0", "true": "1"}
_MISSING = ("nan", "null", "n/a", "#n/a", "<na>", "\\n")  # as pandas, databases and Excel write a missing value


def label_of(row: Mapping[str, Any], source: Source) -> Any:
    """Return a record's label, which may be a list, or None if it is blank."""
    refuse_whole_table(row)
    filled = columns_read(tuple(key for key, value in row.items() if is_filled(value)), source)
    if row and "label" not in (columns := columns_read(tuple(row), source) | filled):
        raise ValueError(
            f"a row needs a `label`. This has {some(f'{key!r:.40}' for key in row)}. "
            f"Map its columns with the source's `columns`{objective_advice([*row], source.kind)}"
        )
    if "label" not in filled:
        return None
    label = row[columns["label"]]
    refuse_printed_lists({"label": label}, in_table=False)
    if isinstance(label, str) and label.lstrip().startswith("["):
        label = as_list(label, "`label`")
    tokens = as_list(row[columns["input_ids"]], "`input_ids`") if "input_ids" in columns else None
    aligned = tokens and isinstance(label, list) and len(label) == len(tokens) > 2 and label[-1] in (-100, tokens[-1])
    if aligned and columns["label"] == "labels" and not all(item in (0, 1) for item in label):
        raise SetupError("its `labels` are tokens to predict, which is for objective.name: causal or distill")
    return label


def numbers_of(label: Any, labels: Labels | None = None) -> tuple[float, ...]:
    """Return the targets of a regression."""
    try:
        numbers = tuple(as_number(item, "`label`") for item in (label if isinstance(label, list) else [label]))
    except ValueError as error:
        named = isinstance(label, str) and label.lower() not in (*_MISSING, "inf") and not re.search(r"\d", label)
        raise ValueError(f"{error}. Names of classes are for objective.name: classify" if named else error) from None
    if not numbers or (labels and len(numbers) != len(labels.names)):
        raise ValueError(f"`label` has {len(numbers)} numbers" + (f", and needs {len(labels.names)}" if labels else ""))
    return numbers


def classes_of(label: Any, labels: Labels) -> list[int]:
    """Return the numbers of a record's classes."""
    if not isinstance(label, list):
        return [_class_number(label, labels.names)]
    if not labels.multi_label:
        raise ValueError("`label` is a list, and the training data has one class a row")
    count = len(labels.names)
    if _is_multi_hot(label):
        if len(label) != count:
            raise ValueError(f"`label` has {len(label)} flags, and there are {count} classes")
        return [number for number, flag in enumerate(label) if _flag(flag)]
    if len(label) == count and all(_flag(item) is not None for item in label):
        raise ValueError(
            f"`label` is {label}, which may be a flag for each class or the numbers of classes. "
            "Write flags as 0.0 and 1.0, or list the classes by name"
        )
    return sorted({_class_number(item, labels.names) for item in label})


class LabelSurvey:
    """Finds the `Labels` of training data from its records. `names` are the user's own, if there are any."""

    def __init__(self, kind: RowKind, names: Sequence[str] | None) -> None:
        self._kind, self._given = kind, names
        self._seen: set[str] = set()
        self._lists = False

    def add(self, row: Mapping[str, Any], source: Source) -> None:
        if (label := label_of(row, source)) is None:
            return
        if self._kind == "numbers":
            self._seen = self._seen or set(map(str, range(len(numbers_of(label)))))
        elif not self._given:
            items = label if isinstance(label, list) else [label]
            flags = isinstance(label, list) and _is_multi_hot(label)
            self._seen.update([*map(str, range(len(items)))] if flags else [*map(_new_class, items)])
        self._lists |= self._kind == "classes" and isinstance(label, list)
        if len(self._seen) > MAX_LABELS:
            raise SetupError(f"the labels are over the limit of {MAX_LABELS:,} outputs. Is `label` the right column?")

    def labels(self, data: str) -> Labels:
        """Classes are sorted: by value if all are numbers, and otherwise by name."""
        numbered = all(map(_WHOLE.fullmatch, self._seen))
        names = self._given or (sorted(self._seen, key=int) if numbered else sorted(self._seen))
        if not names:
            raise InputError(f"no row of {data} has a label")
        if self._kind == "classes" and len(names) < 2 and not self._lists:
            raise InputError(f"{data} has only the class {names[0]!r:.40}. List all classes in objective.labels")
        if self._given and len({*map(_name, names)}) < len(names):
            raise InputError('objective.labels has two spellings of one number or flag, such as "1" and "01"')
        if not self._given and (doubt := _doubt(names)):
            raise InputError(f"{data} has {doubt}, or list the classes in objective.labels")
        return Labels(tuple(names), self._lists)


def _doubt(names: Sequence[str]) -> str | None:
    """Return why the classes that were found may not be those that are meant, with the advice."""
    spellings: dict[str, str] = {}
    for name in names:
        spelling = " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".,;") or name
        if (other := spellings.setdefault(spelling, name)) != name:
            return f"the classes {other!r:.40} and {name!r:.40}, which may be one. Spell them alike"
    for name in names:
        parts = [part.strip() for part in re.split("[,;|]", name.casefold())]
        if len(parts) > 1 and any(part in spellings for part in parts):
            return f'the class {name!r:.40}, which may be several. Write those as a JSON list, such as ["a", "b"]'
    numbers, words = ([name for name in names if bool(_WHOLE.fullmatch(name)) is whole] for whole in (True, False))
    if numbers and words:
        return f"both numbers and names as classes, such as {numbers[0]} and {words[0]!r:.40}. Use one kind"
    return None


def _name(label: Any) -> str:
    """Return one spelling for all that a table or a JSON file may make of a value, such as 1, 1.0 and "1"."""
    if not isinstance(label, str | int | float):
        raise ValueError(f"`label` must be a number, a name or a list of them, not {label!r:.40}")
    text = str(label).strip()
    text = str(float(text)) if _EXPONENT.fullmatch(text) else text
    if whole := _WHOLE.fullmatch(text):
        return str(int(whole[1]))
    return text.lower() if text.lower() in _TRUTHS else text


def _new_class(label: Any) -> str:
    name = _name(label)
    if _FRACTION.fullmatch(name) or (isinstance(label, float) and not _WHOLE.fullmatch(name)):
        raise ValueError(f"`label` is {name:.40}, which is no class. Numbers are for objective.name: regress")
    if not name or name.lower() in _MISSING or (name.startswith("-") and _WHOLE.fullmatch(name)):
        raise ValueError(
            f"`label` is {name!r}, which often means no label. Leave it blank; or if it is a class, list the classes "
            "in objective.labels"
        )
    return name


def _class_number(label: Any, names: tuple[str, ...]) -> int:
    numbers, name = _numbers(names), _name(label)
    if (number := numbers.get(name, numbers.get(_TRUTHS.get(name, "")))) is None:
        advice = nearest(name, names) or (
            " Numbers are for objective.name: regress" if _FRACTION.fullmatch(name) else ""
        )
        raise ValueError(f"`label` is {name!r:.40}, and the classes are {some(names, 10)}.{advice}".removesuffix("."))
    return number


@functools.lru_cache(maxsize=4)
def _numbers(names: tuple[str, ...]) -> dict[str, int]:
    """A class also goes by its place in the list, unless the classes' own names are numbers or flags."""
    by_name = {_name(name): number for number, name in enumerate(names)}
    if any(map(_WHOLE.fullmatch, by_name)):
        return by_name
    if by_name.keys() == _TRUTHS.keys():
        return by_name | {digit: by_name[truth] for truth, digit in _TRUTHS.items()}
    return by_name | {str(number): number for number in range(len(names))}


def _is_multi_hot(label: list[Any]) -> bool:
    """Whether a list can only be a flag for each class: the numbers of classes are integers, and do not repeat."""
    flags = [_flag(item) for item in label]
    return None not in flags and (any(isinstance(item, bool | float) for item in label) or len({*flags}) < len(flags))


def _flag(item: Any) -> bool | None:
    return {"0": False, "1": True}.get(_TRUTHS.get(name := _name(item), name))
