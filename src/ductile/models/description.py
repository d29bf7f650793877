"""Finding and reading a model's config, tokenizer and weight files, in a folder or on the Hugging Face Hub."""

import fnmatch
import itertools
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from ductile.checkpoint.manifest import is_attachment_name
from ductile.errors import InputError
from ductile.hub.address import Address, is_hub_name
from ductile.hub.snapshot import Snapshot
from ductile.models.architectures import is_language_model

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
MODELOPT = "hf_quant_config.json"  # NVIDIA's exports may say only here that they are quantised
QUANTIZATION_KEYS = ("quantization_config", "compression_config")  # The second is compressed-tensors' older name.

_VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.model*",
    "*.model",
    "*.tiktoken",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
)
_DESCRIPTION = (
    CONFIG,
    MODELOPT,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    *_VOCABULARIES,
)


@contextmanager
def refusing(what: str) -> Iterator[None]:
    """Turn any error into a one-line `InputError`: transformers and the Hub reject bad input with any error class."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = " ".join(str(error).strip().split("\n\n")[0].split())[:400] or type(error).__name__
        raise InputError(f"{what}: {cause}") from error


@dataclass(frozen=True)
class Description:
    """A model's config and tokenizer files. Checkpoints carry them, so that they do not need the original folder."""

    origin: str
    files: Mapping[str, bytes]

    @staticmethod
    def read(origin: str, folder: Path) -> "Description":
        paths = sorted({path for pattern in _DESCRIPTION for path in folder.glob(pattern) if path.is_file()})
        names = filter(is_attachment_name, (path.relative_to(folder).as_posix() for path in paths))  # no editor backups
        with refusing(f"the model {origin} cannot be read"):
            return Description(origin, {name: (folder / name).read_bytes() for name in names})

    def config(self) -> Any:
        """The transformers config, without its `quantization_config`, so that it builds a floating-point model."""
        if CONFIG not in self.files:
            raise InputError(f"{self.origin} has no {CONFIG}, so it is not a transformers model")
        with refusing(f"the {CONFIG} of {self.origin} cannot be used"):
            fields = json.loads(self.files[CONFIG])
            if fields.get("model_type") == "kimi_k2":  # DeepSeek-V3's architecture, as transformers' kimi_k25 reads it
                fields["model_type"] = "deepseek_v3"
            if "auto_map" in fields and fields.get("model_type") not in transformers.CONFIG_MAPPING:
                raise InputError(f"the model {self.origin} needs remote code, which Ductile does not run")
            with Description(self.origin, {CONFIG: json.dumps(fields).encode()})._folder() as folder:
                config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        for part, key in itertools.product((config, config.get_text_config()), QUANTIZATION_KEYS):
            vars(part).pop(key, None)
        if not is_language_model(config):
            raise InputError(f"the model {self.origin} is a {config.model_type}, which is no causal language model")
        return config

    def quantization(self) -> Mapping[str, Any]:
        """The config's `quantization_config`, or the same from ModelOpt's file. It is {} for floating-point weights."""
        if MODELOPT in self.files:
            with refusing(f"the {MODELOPT} of {self.origin} cannot be used"):
                fields = json.loads(self.files[MODELOPT])
                if (settings := fields.get("quantization", fields)).get("quant_algo"):
                    return {**settings, "quant_method": "modelopt"}
        with refusing(f"the {CONFIG} of {self.origin} cannot be used"):
            fields = json.loads(self.files[CONFIG])
            parts = fields, fields.get("text_config") or {}
            section: Any = next((part[key] for part in parts for key in QUANTIZATION_KEYS if part.get(key)), {})
            # DeepSeek-V4 says outside the section how its experts are stored.
            outside = {key: value for key, value in fields.items() if key == "expert_dtype"}
            return {**outside, **section} if section else {}

    def tokenizer(self) -> Any:
        if not any(fnmatch.filter(self.files, pattern) for pattern in _VOCABULARIES):
            raise InputError(f"the model {self.origin} has no tokenizer, so its data needs `input_ids`, not `text`")
        with refusing(f"the tokenizer of {self.origin} cannot be loaded"), self._folder() as folder:
            return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    @contextmanager
    def _folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as folder:
            for name, data in self.files.items():
                (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
            yield Path(folder)


def is_described(name: str) -> bool:
    """Whether a relative path is that of a config or tokenizer file."""
    return any(fnmatch.fnmatchcase(name, p) and name.count("/") == p.count("/") for p in _DESCRIPTION)


def edit_json(files: dict[str, bytes], name: str, change: Callable[[dict[str, Any]], object]) -> None:
    """Apply `change` to a JSON file, if it exists. A file whose fields do not change keeps its bytes."""
    if name in files:
        with refusing(f"the model's {name} cannot be used"):
            change(fields := json.loads(files[name]))
        if fields != json.loads(files[name]):
            files[name] = json.dumps(fields, indent=2, ensure_ascii=False).encode() + b"\n"


def find_model(model: str) -> Path:
    """A folder with the model's config and tokenizer. A Hub name is downloaded without its weights."""
    return find_folder(model, "model", [*_DESCRIPTION, INDEX])


def find_folder(name: str, what: str, patterns: list[str]) -> Path:
    """The local folder `name`, or a download of the files that match `patterns` in the Hub repository `name`.

    That may be given as `owner/name@revision`. The download is a folder that is named after its commit.
    """
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists():
        raise InputError(f"the {what} {name} is a file. Give the folder that holds its {patterns[0]}")
    if not is_hub_name(name):
        raise InputError(f"the {what} folder {name} does not exist")
    snapshot = Snapshot(Address.parse(name), what)
    return snapshot.download(snapshot.matching(patterns))


def find_weights(model: str, folder: Path) -> list[Path]:
    """The safetensors files of the folder that `find_model` returned. They are downloaded if they are missing."""
    names = [SINGLE]
    if not (folder / SINGLE).exists() and (folder / INDEX).exists():
        with refusing(f"{folder / INDEX} cannot be used"):
            names = sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))
            if outside := [name for name in names if Path(name).is_absolute() or ".." in Path(name).parts]:
                raise ValueError(f"{outside[0]} is outside the model's folder")
    if is_hub_name(model) and not all((folder / name).exists() for name in names):
        snapshot = Snapshot(Address.parse(model).at(folder.name))
        snapshot.download({*names} & {*snapshot.names} if snapshot.listed else names, progress=True)
    if names == [SINGLE] and not (folder / SINGLE).exists():
        raise InputError(
            f"the model {model} has no safetensors weights, and pickled weights are never read. "
            "Convert them, or set `init: random`"
        )
    return [folder / name for name in names]


def lasting_name(model: str, folder: Path | None) -> str:
    """Return a name that finds the same model later: an absolute path, or a Hub name at the commit of `folder`."""
    if is_hub_name(model):
        return str(Address.parse(model).at(folder.name)) if folder else model
    return str(Path(model).expanduser().absolute())
