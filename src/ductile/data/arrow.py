"""Reading Parquet files and Hugging Face datasets, which both hold Arrow tables."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from ductile.data.source import MAX_ROW_CHARACTERS, TOO_LARGE, Record, Source, one_line, refusal
from ductile.errors import InputError

_BATCH_ROWS = 64
_MAX_ROW_BYTES = 4 * MAX_ROW_CHARACTERS


def read_parquet(name: str, stream: IO[bytes]) -> Iterator[Record]:
    import pyarrow.parquet

    with _refusing(f"{name} cannot be read as Parquet"):
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        yield from _records(name, file.iter_batches(_BATCH_ROWS, use_threads=False))


def open_dataset(source: Source) -> Any:
    """A split of a data set on huggingface.co, in a folder of data files, or in a folder from `save_to_disk`."""
    try:
        import datasets
    except ImportError:
        raise InputError(f"{source.path} needs the `datasets` package: install Ductile's extra of that name") from None
    datasets.disable_progress_bars()
    path, split = os.path.expanduser(source.path), source.split or "train"
    with _refusing(f"the data set {source.path} cannot be loaded"):
        # Never in memory, whatever the user's settings: the cache knows a data set by its files.
        if not is_saved_dataset(path):
            return datasets.load_dataset(path, source.subset, split=split, keep_in_memory=False)
        saved = datasets.load_from_disk(path, keep_in_memory=False)
        splits = saved if isinstance(saved, datasets.DatasetDict) else {"train": saved}
        if split not in splits:
            raise ValueError(f"it has no split {split}, only {', '.join(map(str, splits))}")
        return splits[split]


def is_saved_dataset(path: str) -> bool:
    return any(
        all(os.path.isfile(os.path.join(path, name)) for name in names)
        for names in (["dataset_dict.json"], ["dataset_info.json", "state.json"])
    )


def read_dataset(name: str, dataset: Any, advance: Callable[[float], None]) -> Iterator[Record]:
    with _refusing(f"the data set {name} cannot be read"):
        for done, record in enumerate(_records(name, dataset.with_format("arrow").iter(_BATCH_ROWS)), 1):
            advance(done / len(dataset))
            yield record


def _records(name: str, batches: Iterable[Any]) -> Iterator[Record]:
    done = 0
    for batch in batches:
        if batch.nbytes > _MAX_ROW_BYTES:
            for index in range(len(batch)):
                if batch.slice(index, 1).nbytes > _MAX_ROW_BYTES:
                    raise refusal(name, f"row {done + index + 1}", TOO_LARGE)
        for fields in batch.to_pylist():
            done += 1
            yield f"row {done}", {key: _without_nulls(value) for key, value in fields.items()}


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object of a column the keys of all the others, filled with null."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(inner) for inner in value]
    return value


@contextmanager
def _refusing(what: str) -> Iterator[None]:
    """Both libraries reject bad input with errors of many classes."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{what}: {one_line(error)}") from None
