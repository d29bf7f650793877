"""Reading a recipe and its command-line overrides. Every mistake gets a one-line error that names its cause."""

import reprlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import BaseModel, ValidationError

from ductile.data.readers.text import encoding_of
from ductile.errors import InputError, nearest
from ductile.recipe.keys import Layout, Recipe
from ductile.recipe.values import Section
from ductile.redaction import redact_all

Model = TypeVar("Model", bound=BaseModel)

MAX_RECIPE_BYTES = 1 << 18
_MAX_DEPTH = 16


class _Loader(yaml.SafeLoader):
    """A YAML loader that refuses repeated keys (PyYAML would keep the last), deep nesting and huge alias expansions."""

    depth = nodes = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.depth > _MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem="it is nested too deeply", problem_mark=self.get_mark())
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        self.nodes += 1 if isinstance(node, yaml.ScalarNode) else _size(node, MAX_RECIPE_BYTES - self.nodes)
        if self.nodes > MAX_RECIPE_BYTES:
            raise yaml.MarkedYAMLError(problem="its aliases expand too far", problem_mark=self.get_mark())
        return node

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"the key {key.value} is repeated", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# Numbers stay strings until the schema gives each key its type. YAML would read 010 as 8, and 1.10 as 1.1.
for _tag in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def _size(node: Any, limit: int) -> int:
    """Return how many nodes `node` has with its aliases expanded. Counting stops just past `limit`."""
    count, waiting = 0, [node]
    while waiting and count <= limit:
        count += 1
        if isinstance(item := waiting.pop(), tuple):
            waiting += item
        elif not isinstance(item, yaml.ScalarNode):
            waiting += item.value
    return count


def read_recipe(path: Path, overrides: Sequence[str] = ()) -> Recipe:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_RECIPE_BYTES + 1)
    except FileNotFoundError:
        raise InputError(f"the recipe {path} does not exist") from None
    except OSError as error:
        raise InputError(f"the recipe {path} cannot be read: {error.strerror}") from None
    if len(data) > MAX_RECIPE_BYTES:
        raise InputError(f"the recipe {path} is over the limit of {MAX_RECIPE_BYTES >> 10} KiB")
    try:
        fields = _parse(data.decode(encoding_of(data)), str(path))
    except UnicodeError:
        raise InputError(f"the recipe {path} is not UTF-8 text") from None
    if not isinstance(fields, dict):
        raise InputError(f"{path} is not a recipe: it must be YAML keys and values, such as `model: ...`")
    return validate(Recipe, with_overrides(fields, overrides), str(path))


class _LayoutAlone(Section):
    layout: Layout = Layout()


def read_layout(overrides: Sequence[str]) -> Layout:
    return validate(_LayoutAlone, with_overrides({}, overrides), "the layout").layout


def with_overrides(fields: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Apply `dotted.key=value` arguments, whose values are YAML."""
    fields = dict(fields)
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not all(key.split(".")):
            raise InputError(f"{override!r} is not of the form key=value, such as optimizer.lr=1e-4")
        *parents, last = key.split(".")
        section = fields
        for parent in parents:
            if not isinstance(section.get(parent), dict | None):
                raise InputError(f"{key} cannot be set, because {parent} has no keys of its own")
            section[parent] = dict(section.get(parent) or {})
            section = section[parent]
        section[last] = _parse(text, f"the value of {key}")
        other = {"steps": "epochs", "epochs": "steps"}.get(key)
        if other and fields[key] is not None:
            fields.pop(other, None)
        if key == "checkpoint.keep":
            section.setdefault("prune_earlier", True)
        elif key == "checkpoint" and isinstance(fields[key], dict) and "keep" in fields[key]:
            fields[key].setdefault("prune_earlier", True)
    return fields


def _parse(text: str, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:  # a bad !!tag value
        raise InputError(f"{origin}: not valid YAML: {str(error).splitlines()[0]}") from None


def validate(kind: type[Model], fields: object, origin: str) -> Model:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        # A misspelled key gives two errors, "unknown" and "missing". The unknown key is the one to report.
        problem = min(error.errors(), key=lambda problem: problem["type"] not in ("extra_forbidden", "invalid_key"))
        raise InputError(f"{origin}: {_explain(kind, problem, error.errors())}") from None


def _explain(kind: type[BaseModel], problem: Any, problems: Sequence[Any]) -> str:
    known = list(_keys(kind))
    location = [str(part) for part in problem["loc"]]
    key = ".".join(location)
    if problem["type"] in ("extra_forbidden", "invalid_key"):
        elsewhere = [name for name in known if name.rpartition(".")[2] == location[-1].lower()]
        prefix = "".join(f"{part}." for part in location[:-1])
        siblings = [name.removeprefix(prefix) for name in known if name.startswith(prefix)]
        synonym = _SYNONYMS.get(location[-1].lower())
        hint = (
            (synonym and f" Did you mean {synonym}?")
            or (elsewhere and f" Did you mean {elsewhere[0]}?")
            or nearest(location[-1], siblings).replace("mean ", f"mean {prefix}")
            or nearest(location[-1], known)
            or f" The keys here are {', '.join(name for name in siblings if '.' not in name)}."
        )
        return f"unknown key {key}.{hint}"
    while location and key not in known:  # drop list indices and the names of a union's members
        key = ".".join(location := location[:-1])
    if problem["type"] == "missing" and key == ".".join(map(str, problem["loc"])):
        return f"the key {'data.train' if key == 'data' else key} is required"
    if problem["type"] == "value_error" and isinstance(problem["input"], dict | None):
        return f"{key}: {problem['ctx']['error']}".removeprefix(": ")
    given = reprlib.repr(redact_all(problem["input"]))  # Redact first: a shortened URL might not be recognised.
    if problem["type"] == "model_type":
        return f"{key} must hold keys and values, not {given}"
    same = [other for other in problems if [str(part) for part in other["loc"][: len(location)]] == location]
    wanted = dict.fromkeys(
        p["msg"].removeprefix("Value error, ").removeprefix("Input ").split(", unable")[0] for p in same
    )
    return f"{key} is {given}: {', or '.join(wanted)}"


# Other trainers' names for our keys, where a spelling suggestion would not find ours.
_SYNONYMS = {
    "learning_rate": "optimizer.lr",
    "batch_size": "batch.step_rows",
    "micro_batch_size": "batch.micro_rows",
    "max_grad_norm": "optimizer.clip",
    "r": "lora.rank",
    "lora_alpha": "lora.alpha",
    "target_modules": "lora.targets",
    "modules_to_save": "lora.train",
    "trainable_token_indices": "lora.tokens",
    "special_tokens": "tokens.add",
    "eos_token": "tokens.eos",
    "pad_token": "tokens.pad",
    "load_in_4bit": "quantize",
    "gradient_checkpointing": "recompute",
    "activation_checkpointing": "recompute",
    "context_parallel_size": "layout.context",
    "sequence_parallel_size": "layout.context",
    "warmup_ratio": "optimizer.warmup_steps",
    "val_set_size": "data.holdout",
    "ref_model": "objective.reference",
    "loss_type": "objective.loss",
    "load_best_model_at_end": "checkpoint.keep_best",
}


def _keys(kind: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in kind.model_fields.items():
        yield prefix + name
        for member in get_args(field.annotation) or [field.annotation]:
            if isinstance(member, type) and issubclass(member, BaseModel):
                yield from _keys(member, f"{prefix}{name}.")
