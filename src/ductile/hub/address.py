"""Naming a repository of the Hub at a revision, as `owner/name@revision` or inside an `hf://` URL."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal
from urllib.parse import unquote

RepoKind = Literal["model", "dataset"]

_URL = re.compile(
    r"hf://(?!buckets/|spaces/|kernels/)(?P<kind>datasets/|models/|)(?P<name>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/pr/[0-9]+|refs/convert/\w+|[^/]+))?(?P<path>/.*|)",
    re.DOTALL,
)


@dataclass(frozen=True)
class Address:
    name: str
    revision: str | None = None  # a branch, a tag or a commit. None is `main`
    kind: RepoKind = "model"

    @staticmethod
    def parse(text: str, kind: RepoKind = "model") -> "Address":
        name, _, revision = text.partition("@")
        return Address(name, revision or None, kind)

    def __str__(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name

    def at(self, revision: str | None) -> "Address":
        return replace(self, revision=revision)

    @property
    def is_pinned(self) -> bool:
        return is_commit(self.revision or "")

    @property
    def repo(self) -> str:
        """The repository's path on the Hub's site."""
        return f"datasets/{self.name}" if self.kind == "dataset" else self.name

    @property
    def key(self) -> str:
        """Identifies the repository and the revision. Checkpoints store it."""
        return f"{self.repo}@{self.revision or 'main'}"

    @property
    def cache_folder(self) -> Path:
        """The repository's folder in the cache that transformers uses too. The Hub's manual documents its layout."""
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE, "--".join([f"{self.kind}s", *self.name.split("/")])).expanduser()


def is_commit(revision: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{40}", revision))


def is_hub_name(text: str) -> bool:
    """Whether a model or data set is to be looked for on the Hub. A local path of the same name wins."""
    name = text.partition("@")[0]
    return not (os.path.exists(os.path.expanduser(text)) or name.startswith((".", "/", "~")) or name.count("/") > 1)


def split_url(url: str) -> tuple[Address, str] | None:
    """Return the repository of an `hf://` URL and the path below it, or None for any other URL or path."""
    if not (match := _URL.fullmatch(url)):
        return None
    kind: RepoKind = "dataset" if match["kind"] == "datasets/" else "model"
    return Address(match["name"], unquote(match["revision"] or "") or None, kind), match["path"]
