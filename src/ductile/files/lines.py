"""Reading and writing a file of lines, with only a few of them in memory at a time."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import IO

from ductile.files import store
from ductile.files.durable import new_file
from ductile.files.location import Location, Remote
from ductile.files.ranges import ABSENT, unreadable
from ductile.files.sink import open_sink

_BLOCK_BYTES = 1 << 20


def read_lines(location: Location) -> Iterator[bytes]:
    """Yield a file's lines, or nothing if it is absent. A remote file is downloaded first, to get a single version."""
    if isinstance(location, Remote):
        with tempfile.TemporaryDirectory(prefix="ductile-") as folder:
            copy = Path(folder, "lines")
            if store.request("read", location, lambda system, path: (system.get_file(path, str(copy)),)):
                yield from read_lines(copy)
        return
    try:
        with location.open("rb") as file:
            yield from file
    except ABSENT:
        return
    except OSError as error:
        raise unreadable(location, error) from None


def replace_lines(location: Location, lines: Iterable[bytes]) -> None:
    """Replace a file atomically. `lines` may be streamed from the file that is being replaced."""
    with new_file(location) as partial:
        if isinstance(partial, Remote):
            with tempfile.TemporaryFile(prefix="ductile-") as file:
                file.writelines(lines)
                upload(file, partial)
            return
        with closing(open_sink(partial, 0)) as sink:
            for line in lines:
                sink.write(line)
            sink.finish()


def upload(file: IO[bytes], location: Remote) -> None:
    """Upload the whole of an open file."""
    with closing(open_sink(location, file.seek(0, os.SEEK_END))) as sink:
        file.seek(0)
        while block := file.read(_BLOCK_BYTES):
            sink.write(block)
        sink.finish()
