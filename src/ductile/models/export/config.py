"""The config.json of an exported model."""

import json
import re
from collections.abc import Collection
from typing import Any

import torch

from ductile.models.architectures import is_language_model
from ductile.models.description import CONFIG, Description, edit_json
from ductile.models.formats.stored import floating_config

_DTYPE_KEYS = ("dtype", "torch_dtype")
_MTP_LAYERS = re.compile(r"num_nextn_predict_layers|mtp_num_(hidden_)?layers|num_mtp_(layers|modules)")


def built_config(model: Any, description: Description) -> bytes:
    """The config of the class that was built, for an export that does not have the published form."""
    # A multimodal model gets the config of its text part, unless transformers cannot load that config on its own.
    config = model.config if is_language_model(model.config) else description.config()
    config.architectures = [type(model).__name__]
    return bytes(config.to_json_string().encode())


def exported_config(data: bytes, dtype: torch.dtype, files: Collection[str], *, whole: bool) -> bytes:
    """Make a config true of an export with these files. `whole` means that it has the untrained tensors too."""

    def change(fields: dict[str, Any]) -> None:
        floating = floating_config(fields)
        fields.clear()
        fields.update(floating)
        fields.update({} if any(map(fields.get, _DTYPE_KEYS)) else {"dtype": dtype})
        for part in filter(None, (fields, fields.get("text_config"))):
            part.update({key: str(dtype).removeprefix("torch.") for key in _DTYPE_KEYS if part.get(key)})
            if not whole:
                part.update({key: 0 for key, value in part.items() if value and _MTP_LAYERS.fullmatch(key)})
            if not _code_files(part.get("auto_map")) <= set(files):
                del part["auto_map"]

    edit_json(config := {CONFIG: data}, CONFIG, change)
    return config[CONFIG]


def _code_files(auto_map: object) -> set[str]:
    """The files of the model's own folder that an `auto_map` names. A name with `--` is in another repository."""
    return {f"{module}.py" for module in re.findall(r'"(\w+)\.\w+"', json.dumps(auto_map))}
