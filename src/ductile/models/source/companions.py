"""Which files of a model's folder go with it into an export: processor configs, code, licences and the like."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from ductile.hub.address import Address, is_hub_name
from ductile.hub.snapshot import Snapshot
from ductile.models.description import CONFIG, is_described

CARD, BASE_CARD = "README.md", "README.base.md"  # An export has a card of its own, and keeps the model's.

# Weights in any format, which training makes stale, and their indexes.
_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pth?|ckpt|pkl|gguf|ggml|onnx(_data)?|h5|msgpack|ot|tflite|nemo|npz|distcp)(\.index\.json)?",
    re.IGNORECASE,
)
# An export is never quantised and has no adapter beside its weights. Data and a trainer's logs are not to be published.
_LEFT_OUT = re.compile(
    r"(hf_)?quant(ize|ization)?_config\.json|adapter_config\.json|trainer_state\.json|(all|train|eval)_results\.json"
    r"|.*\.(jsonl|ndjson|parquet|arrow|csv|tsv|npy)(\.\w+)?|.*\.(log|pyc|bak|swp|lock)|.*\.tfevents\..*|.*~",
    re.IGNORECASE,
)
_RUN_MARK = "recipe.resolved.yaml"


def companion_names(names: Iterable[str]) -> list[str]:
    """The companion files among the relative paths of all files of a model's folder or repository.

    A subfolder that holds weights is another copy of the model or a training run, and is left out whole.
    """
    paths = [PurePosixPath(name) for name in names]
    copies = {path.parts[0] for path in paths if path.parts[1:] and _marks_a_copy(path.name)}
    return sorted(
        str(path)
        for path in paths
        if path.parts[0] not in copies and not any(part.startswith(".") for part in path.parts)
        if not (_WEIGHTS.fullmatch(path.name) or _LEFT_OUT.fullmatch(path.name) or is_described(str(path)))
    )


def find_companions(model: str, folder: Path) -> list[str]:
    """The companion files in the folder that `find_model` returned. Those of a Hub name are downloaded.

    Links to files are followed, since a copy of the Hub's cache is made of them. Links to folders are not.
    """
    if is_hub_name(model):
        snapshot = Snapshot(Address.parse(model).at(folder.name))
        return snapshot.download_if_reachable(
            companion_names(snapshot.names),
            f"Not all files of {model} can be downloaded now. An export will have only those that are cached, and may "
            "lack its licence or its processor's files.",
        )
    names = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        names += [Path(parent, name).relative_to(folder).as_posix() for name in files]
    return [name for name in companion_names(names) if (folder / name).is_file() and _is_part_of(folder, name)]


def _is_part_of(folder: Path, name: str) -> bool:
    """False for a link that leads away from the model, as a cloned repository might have one to a user's secrets.

    In the Hub's cache, and in any other folder of links, the files lie beside the config's.
    """
    target, homes = (folder / name).resolve(), (folder.resolve(), (folder / CONFIG).resolve().parent)
    inside = [target.relative_to(home).parts for home in homes if target.is_relative_to(home)]
    return any(not any(part.startswith(".") for part in parts) for parts in inside)


def _marks_a_copy(name: str) -> bool:
    return name == _RUN_MARK or bool(_WEIGHTS.fullmatch(name))
