"""Reading Parquet files and Hugging Face datasets, which both hold Arrow tables."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from ductile.data.json_values import parse_json
from ductile.data.source import MAX_ROW_CHARACTERS, TOO_LARGE, Record, Skip, Source, at, one_line
from ductile.errors import InputError
from ductile.hub.address import Address, is_commit, is_hub_name
from ductile.hub.commits import resolve
from ductile.hub.requests import explain, has_reply, with_retries

_BATCH_ROWS, _BATCH_BYTES = 64, 1 << 22
_MAX_ROW_BYTES = 4 * MAX_ROW_CHARACTERS

_EVALUATION_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")

_Decode = Callable[[Any], Any]


def read_parquet(name: str, stream: IO[bytes], skip: Skip | None) -> Iterator[Record]:
    import pyarrow.parquet

    with _refusing(f"{name} cannot be read as Parquet"):
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
        row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
        batches = file.iter_batches(min(_BATCH_ROWS, 1 + _BATCH_BYTES // (1 + row_bytes)), use_threads=False)
        yield from _records(name, batches, skip)


def open_dataset(source: Source) -> Any:
    """Open one split of a dataset: on huggingface.co, in a folder of data files, or saved by `save_to_disk`."""
    try:
        import datasets
    except ImportError:
        raise InputError(f"{source.path} needs the `datasets` package: install Ductile's extra of that name") from None
    datasets.disable_progress_bars()
    path, split = os.path.expanduser(source.path), source.split
    with _refusing(f"the data set {source.path} cannot be loaded"):
        # Never load into memory, whatever the user's settings, because the cache identifies a dataset by its files.
        if is_saved_dataset(path):
            found = datasets.load_from_disk(path, keep_in_memory=False)
        else:
            found = _load(datasets, path, source.subset, split)
            if split:
                return found
        splits = found if isinstance(found, datasets.DatasetDict) else {"train": found}
        held_out = (name for name in _EVALUATION_SPLITS if source.for_evaluation and name in splits)
        split = split or next(held_out, "train")
        if split not in splits:
            raise ValueError(f"it has no split {split}, only {', '.join(map(str, splits))}")
        return splits[split]


def _load(datasets: Any, path: str, subset: str | None, split: str | None) -> Any:
    load = functools.partial(datasets.load_dataset, name=subset, split=split, keep_in_memory=False)
    if not is_hub_name(path):
        return load(path)
    address = Address.parse(path, "dataset")
    try:
        found = with_retries(lambda: load(address.name, revision=address.revision))
    except Exception as error:
        resolve(address, "data set")  # whose error tells a mistyped name from a lost connection
        if has_reply(error):
            raise InputError(explain(error, address, "data set")) from None
        raise
    # If it cannot ask the Hub, `datasets` takes its newest copy, of any revision. Its folder names its commit.
    for part in found.values() if isinstance(found, dict) else [found]:
        for commit in {Path(file["filename"]).parent.name for file in part.cache_files}:
            if address.is_pinned and is_commit(commit) and commit != address.revision:
                raise ValueError(
                    f"huggingface.co cannot be asked for it, and the cached copy is of the commit {commit}"
                )
    return found


def files_of_dataset(source: Source) -> list[str]:
    """Return the files that `datasets` would read for this split of a local folder. Other sources give none."""
    path = os.path.expanduser(source.path)
    if os.path.isdir(path) and not is_saved_dataset(path):
        with suppress(Exception):  # `open_dataset` reports the error later
            import datasets

            files = datasets.load_dataset_builder(path, source.subset).config.data_files
            return list(files[(source.split or "train").partition("[")[0]])
    return []


def is_saved_dataset(path: str) -> bool:
    return any(
        all(os.path.isfile(os.path.join(path, name)) for name in names)
        for names in (["dataset_dict.json"], ["dataset_info.json", "state.json"])
    )


def read_dataset(name: str, dataset: Any, advance: Callable[[float], None], skip: Skip | None) -> Iterator[Record]:
    with _refusing(f"the data set {name} cannot be read"):
        for done, record in enumerate(_records(name, dataset.with_format("arrow").iter(_BATCH_ROWS), skip), 1):
            advance(done / len(dataset))
            yield record


def _records(name: str, batches: Iterable[Any], skip: Skip | None) -> Iterator[Record]:
    done = 0
    for batch in batches:
        decoders = {column.name: decode for column in batch.schema if (decode := _decoder(column.type, column.name))}
        # Python's objects are larger than Arrow's, so a large batch is converted a row at a time.
        small = batch.to_pylist() if batch.nbytes <= _BATCH_BYTES else None
        for index in range(len(batch)):
            done += 1
            fields = None
            with at(name, f"row {done}", skip):
                if not small and batch.slice(index, 1).nbytes > _MAX_ROW_BYTES:
                    raise ValueError(TOO_LARGE)
                row = small[index] if small else batch.slice(index, 1).to_pylist()[0]
                fields = _decoded({key: _without_nulls(value) for key, value in row.items()}, decoders)
            if fields is not None:
                yield f"row {done}", fields


def _decoder(kind: Any, column: str) -> _Decode | None:
    """Return a function that parses the JSON values nested in an Arrow type, or None if the type has none.

    Arrow's JSON type, the `Json` feature of `datasets`, stores each value as JSON text.
    """
    import pyarrow

    if getattr(kind, "extension_name", None) == "arrow.json":
        return lambda text: parse_json(text, f"`{column:.40}`, of the type JSON,")
    if pyarrow.types.is_struct(kind):
        decoders = {field.name: decode for field in kind if (decode := _decoder(field.type, column))}
        return (lambda fields: _decoded(fields, decoders)) if decoders else None
    if hasattr(kind, "value_field") and (each := _decoder(kind.value_type, column)):  # any of Arrow's list types
        return lambda items: [None if item is None else each(item) for item in items]
    return None


def _decoded(fields: dict[str, Any], decoders: Mapping[str, _Decode]) -> dict[str, Any]:
    return fields | {key: decode(fields[key]) for key, decode in decoders.items() if fields.get(key) is not None}


def _without_nulls(value: Any) -> Any:
    """Remove null keys, since Arrow fills each struct with the keys of all the others in its column."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(inner) for inner in value]
    return value


@contextmanager
def _refusing(what: str) -> Iterator[None]:
    """Turn any error into an InputError, since pyarrow and `datasets` raise many classes for bad input."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{what}: {one_line(error)}") from None
