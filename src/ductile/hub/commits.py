"""Resolving a branch or tag to a commit, and keeping a run to the commits that it resolved first."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ductile.errors import InputError, StorageError
from ductile.files.durable import replace_file
from ductile.hub.address import Address, is_commit
from ductile.hub.requests import ask
from ductile.hub.sharing import once_a_host


class Pins:
    """The commit of each branch and tag that a run has used, by `Address.key`."""

    def __init__(self, recorded: Mapping[str, str]) -> None:
        self.commits, self._recorded = dict(recorded), recorded

    def pin(self, address: Address, what: str) -> Address:
        """Return the address at the run's commit. The Hub is asked only the first time."""
        if not (address.is_pinned or address.key in self.commits):
            self.commits[address.key] = str(resolve(address, what).revision)
        return address.at(self.commits.get(address.key, address.revision))

    def notices(self) -> list[str]:
        new = (item for item in self.commits.items() if item[0] not in self._recorded)
        return [f"The run keeps to the commit {commit} of {key}." for key, commit in new]


def resolve(address: Address, what: str) -> Address:
    """Return the address at the commit that its revision names now, or without the Hub, named when it was cached."""
    if address.is_pinned:
        return address
    return address.at(once_a_host(("commit", address.cache_folder, address.key), lambda: _commit_of(address, what)))


def repo_info(address: Address, what: str) -> Any:
    import huggingface_hub

    api, seconds = huggingface_hub.HfApi(), huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT
    return ask(
        address,
        what,
        lambda: api.repo_info(address.name, revision=address.revision, repo_type=address.kind, timeout=seconds),
    )


def _commit_of(address: Address, what: str) -> str:
    from huggingface_hub import errors, is_offline_mode

    revision, cached = address.revision or "main", ""
    if revision.startswith("/") or ".." in revision:
        raise InputError(f"the revision {revision} of the {what} {address.name} is no branch, tag or commit")
    ref = address.cache_folder / "refs" / revision
    with suppress(OSError, ValueError):
        cached = ref.read_text().strip()
    try:
        commit = str(repo_info(address, what).sha)
    except InputError as error:
        if not is_commit(cached) or isinstance(error.__cause__, errors.RevisionNotFoundError):
            raise
        if not is_offline_mode():
            logging.getLogger("ductile").warning("Using the cached commit of %s, since %s", address, error)
        return cached
    if not is_commit(commit):
        raise InputError(f"huggingface.co, or the server that HF_ENDPOINT names, gives no commit for {address}")
    if commit != cached:
        with suppress(StorageError):  # The cache may be read-only.
            replace_file(ref, commit.encode())  # which lets the name be found offline, by transformers too
    return commit
