"""`ductile cache`: the entries of the token cache, and pruning them."""

from collections.abc import Iterator, Sequence

from ductile.cli.display import size
from ductile.cli.durations import parse_duration
from ductile.cli.plan import parse_size
from ductile.data.cache import default_folder
from ductile.data.cache.pruning import CacheEntry, list_entries, prune
from ductile.errors import InputError
from ductile.files.location import local_path


def cache_lines(folder: str | None, pruning: bool, older_than: str | None, down_to: str | None) -> Iterator[str]:
    if (older_than or down_to) and not pruning:
        raise InputError("--older-than and --down-to say what --prune deletes. Add --prune")
    seconds = parse_duration(older_than, "--older-than") if older_than is not None else 0.0
    limit = parse_size(down_to, "--down-to") if down_to is not None else 0.0
    path = local_path(folder or default_folder())
    if folder and not path.is_dir():
        raise InputError(f"{folder} is not a folder. Give the recipe's data.cache, or nothing for {default_folder()}")
    if pruning:
        yield f"Deleted {_total(prune(path, seconds, limit))}."
    entries = list_entries(path)
    if entries:
        yield f"{'size':>10}  {'tokens':>17}  {'last used':<12}data"
    for entry in entries:
        tokens = "unfinished" if entry.tokens is None else f"{entry.tokens:,}"
        yield f"{size(entry.bytes):>10}  {tokens:>17}  {_age(entry):<12}{entry.source or entry.path.name}"
    yield f"{path} holds {_total(entries)}."


def _total(entries: Sequence[CacheEntry]) -> str:
    return f"{len(entries):,} {'entry' if len(entries) == 1 else 'entries'} of {size(sum(e.bytes for e in entries))}"


def _age(entry: CacheEntry) -> str:
    if entry.in_use:
        return "in use"
    seconds, unit = next(one for one in ((86400, "d"), (3600, "h"), (60, "m")) if entry.idle_seconds >= one[0])
    return f"{entry.idle_seconds // seconds:.0f}{unit} ago"
