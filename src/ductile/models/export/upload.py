"""Uploading an export to a model repository on huggingface.co."""

import fnmatch
import json
import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub

from ductile.errors import DuctileError, InputError, StorageError
from ductile.files.durable import replace_file
from ductile.hub.requests import with_retries
from ductile.models.description import INDEX, SINGLE, is_described
from ductile.models.export.card import BASE_CONFIG, is_our_card
from ductile.models.lora.peft_import import PEFT_CONFIG, PEFT_WEIGHTS
from ductile.models.source.companions import CARD

_WEIGHTS = (SINGLE, "model-*-of-*.safetensors", INDEX, PEFT_WEIGHTS, PEFT_CONFIG, BASE_CONFIG)
_BASE = "base_model_name_or_path"
_LOG_IN = "Log in with `hf auth login`, or set HF_TOKEN, with a token that may write"


class Upload:
    """The constructor refuses what it can before the export is written, and changes nothing on the Hub."""

    def __init__(self, repository: str, *, public: bool = False) -> None:
        self._api, self._public = huggingface_hub.HfApi(), public
        with _explained(InputError, f"{repository} cannot be uploaded to"):
            huggingface_hub.utils.validate_repo_id(repository)
            if not huggingface_hub.get_token():
                raise InputError(f"--to-hub needs an account on huggingface.co. {_LOG_IN}")
            user = with_retries(self._api.whoami)["name"]
            self.repository = repository if "/" in repository else f"{user}/{repository}"
            self._earlier = self._files_of_an_earlier_export()

    def send(self, folder: Path) -> str:
        """Create the repository if need be, and upload the folder. Return a line that says where it is."""
        name = self.repository
        _forget_local_base(folder / PEFT_CONFIG)
        stale = [file for file in self._earlier if _is_loaded(file) and not (folder / file).exists()]
        command = shlex.join(["hf", "upload", name, str(folder), *([] if self._public else ["--private"])])
        advice = f"To try again, run `{command}`"
        with _explained(StorageError, f"The export is in {folder}, but was not uploaded to {name}", advice):
            url = with_retries(lambda: self._api.create_repo(name, private=not self._public, exist_ok=True))
            with_retries(
                lambda: self._api.upload_folder(
                    repo_id=name,
                    folder_path=folder,
                    commit_message="Upload a Ductile export",
                    delete_patterns=stale or None,
                )
            )
            private = with_retries(lambda: self._api.repo_info(name)).private
        return f"Uploaded to {url}, which is {'private' if private else 'public'}"

    def _files_of_an_earlier_export(self) -> list[str]:
        """A repository with any other model in it is refused, since it may be the base model or somebody's work."""
        name = self.repository
        if not with_retries(lambda: self._api.repo_exists(name)):
            return []
        files = list(with_retries(lambda: self._api.list_repo_files(name)))
        if any(map(_is_loaded, files)) and not (CARD in files and is_our_card(self._card())):
            raise InputError(f"{name} holds a model that Ductile did not export. Choose another name for --to-hub")
        return files

    def _card(self) -> bytes:
        with huggingface_hub.utils.disable_progress_bars():
            return Path(with_retries(lambda: self._api.hf_hub_download(self.repository, CARD))).read_bytes()


def _forget_local_base(config: Path) -> None:
    """A local path is of no use to those who download an adapter, and may be private."""
    fields = json.loads(config.read_bytes()) if config.exists() else {}
    if Path(fields.get(_BASE) or "").is_absolute():
        replace_file(config, json.dumps(fields | {_BASE: None}, indent=2).encode() + b"\n")
        logging.getLogger("ductile").warning(
            "The adapter's base is a local folder, whose path is not uploaded. To name a base, pass --base OWNER/NAME."
        )


def _is_loaded(name: str) -> bool:
    """Whether a loader reads this file, so that an old one would be mixed with the new export."""
    return is_described(name) or any(fnmatch.fnmatchcase(name, pattern) for pattern in _WEIGHTS)


@contextmanager
def _explained(kind: type[DuctileError], subject: str, *advice: str) -> Iterator[None]:
    try:
        yield
    except DuctileError:
        raise
    except Exception as error:  # The client raises classes of its own, of its HTTP library and of the OS.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403):
            cause = f"huggingface.co refuses your token{' for that name' if status == 403 else ''}. {_LOG_IN}"
        else:
            cause = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
        raise kind(". ".join([f"{subject}: {cause}", *advice])) from error
