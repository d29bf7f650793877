"""Writing one new file sequentially. It is durable once `finish` returns, and a remote file appears only then."""

import os
import secrets
import tempfile
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from ductile.errors import DuctileError, StorageError
from ductile.files import store
from ductile.files.location import Location, Remote

PARTIAL = ".ductile-partial"
PART_BYTES = 1 << 23

_FLUSH_BYTES = 1 << 24
_MAX_PARTS = 10_000  # S3's limit
_IN_FLIGHT = threading.BoundedSemaphore(store.PARALLEL_REQUESTS)  # shared by all files, to bound the memory


class Sink(Protocol):
    def write(self, data: bytes | memoryview) -> None: ...

    def finish(self) -> None: ...

    def close(self) -> None:
        """Release resources. It is always called, and abandons the file if `finish` was not."""


def open_sink(location: Location, size: int) -> Sink:
    if isinstance(location, Path):
        return _LocalSink(location)
    return _S3Sink(location, size) if store.is_s3(location) else _SpooledSink(location)


def part_bytes(size: int) -> int:
    """Return the size of an upload part, which is the most that the sink of such a remote file buffers."""
    return min(size, max(PART_BYTES, -(-size // _MAX_PARTS)))


def temporary_name(name: str) -> str:
    """Return a hidden temporary name that is unique across processes and hosts."""
    return f".{name[:48]}.{secrets.token_hex(8)}{PARTIAL}"


class _LocalSink:
    def __init__(self, path: Path) -> None:
        self._file = path.open("xb")
        self._written = 0

    def write(self, data: bytes | memoryview) -> None:
        before, self._written = self._written, self._written + self._file.write(data)
        if before // _FLUSH_BYTES != self._written // _FLUSH_BYTES and hasattr(os, "posix_fadvise"):
            # Linux starts writing back dirty pages and frees clean ones. So the disk writes overlap with our work, the
            # final fsync is short, and the file does not evict the training data from the page cache.
            with suppress(OSError):
                os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def finish(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        self._file.close()

    def close(self) -> None:
        with suppress(OSError):  # on a full disk, flushing the buffer fails again
            self._file.close()


class _SpooledSink:
    """Spools to a local file and uploads it whole, because fsspec's open files cannot retry a failed write."""

    def __init__(self, location: Remote) -> None:
        self._location = location
        self._file = tempfile.NamedTemporaryFile(prefix="ductile-")  # noqa: SIM115

    def write(self, data: bytes | memoryview) -> None:
        self._file.write(data)

    def finish(self) -> None:
        self._file.flush()
        store.change(self._location, self._send)

    def _send(self, filesystem: Any, path: str) -> None:
        if store.is_object_store(self._location):
            filesystem.put_file(self._file.name, path)
            return
        folder = filesystem._parent(path)
        filesystem.makedirs(folder, exist_ok=True)
        filesystem.put_file(self._file.name, partial := f"{folder}/{temporary_name(self._location.name)}")
        filesystem.mv(partial, path)

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()


class _S3Sink:
    """Uploads a small file in one request, and a large one in parallel parts that are retried individually."""

    def __init__(self, location: Remote, size: int) -> None:
        self._location, self._size, self._part_bytes = location, size, part_bytes(size)
        self._buffer = bytearray()
        self._upload: str | None = None
        self._receipt = ["ETag"]  # the fields of a part's response that completing the upload needs
        self._parts: list[Future[dict[str, Any]]] = []
        self._threads = ThreadPoolExecutor(store.PARALLEL_REQUESTS, "ductile-upload")

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            if len(self._buffer) == self._part_bytes:
                self._start_part()
            room = self._part_bytes - len(self._buffer)
            self._buffer += rest[:room]
            rest = rest[room:]

    def finish(self) -> None:
        if self._upload is None:
            store.change(self._location, _call("put_object", Body=bytes(self._buffer)))
            return
        self._start_part()
        parts = {"Parts": [part.result() for part in self._parts]}
        complete = _call("complete_multipart_upload", UploadId=self._upload, MultipartUpload=parts)
        # If the response to an earlier attempt was lost, the upload is gone because it has already become the file.
        if store.request("write", self._location, complete) is None and (
            (store.details(self._location) or {}).get("size") != self._size
        ):
            raise StorageError(f"could not write {self._location}: the store dropped the upload")
        self._upload = None

    def close(self) -> None:
        self._threads.shutdown()
        if self._upload is not None:
            with suppress(DuctileError):
                abort_upload(self._location, self._upload)

    def _start_part(self) -> None:
        if self._upload is None:
            self._upload = store.change(self._location, self._create_upload)
        for part in self._parts[-2 * store.PARALLEL_REQUESTS :]:
            if part.done():
                part.result()  # raises if the part failed, to stop early
        data, self._buffer = self._buffer, bytearray()
        _IN_FLIGHT.acquire()
        self._parts.append(self._threads.submit(self._send, len(self._parts) + 1, data))

    def _create_upload(self, s3: Any, path: str) -> str:
        """An upload that is created with a checksum algorithm can be completed only with each part's checksum."""
        upload = _call("create_multipart_upload")(s3, path)
        if algorithm := upload.get("ChecksumAlgorithm") or s3.s3_additional_kwargs.get("ChecksumAlgorithm"):
            self._receipt.append(f"Checksum{algorithm.upper()}")
        return upload["UploadId"]

    def _send(self, number: int, data: bytearray) -> dict[str, Any]:
        try:
            send = _call("upload_part", UploadId=self._upload, PartNumber=number, Body=bytes(data))
            answer = store.change(self._location, send)
            return {"PartNumber": number} | {field: answer[field] for field in self._receipt if field in answer}
        finally:
            _IN_FLIGHT.release()


def open_uploads(folder: Remote) -> list[tuple[str, str]]:
    """Return the relative names and ids of incomplete multipart uploads. S3 bills them, but lists no file."""
    if not store.is_s3(folder):
        return []
    bucket, _, key = folder.path.partition("/")
    prefix = key and f"{key}/"

    def listed(s3: Any, _: str) -> list[tuple[str, str]]:
        found: list[tuple[str, str]] = []
        after: dict[str, str] = {}
        while True:  # A page has at most 1,000 uploads.
            page = s3.call_s3("list_multipart_uploads", s3.req_kw, Bucket=bucket, Prefix=prefix, **after)
            found += [(upload["Key"].removeprefix(prefix), upload["UploadId"]) for upload in page.get("Uploads", ())]
            last, after = after, {name: page.get(f"Next{name}", "") for name in ("KeyMarker", "UploadIdMarker")}
            if not page.get("IsTruncated") or after == last:
                return found

    return store.request("read", folder, listed, ()) or []


def abort_upload(location: Remote, upload: str) -> None:
    store.request("remove", location, _call("abort_multipart_upload", UploadId=upload), ())


def _call(method: str, **arguments: object) -> Any:
    """Build an S3 call that goes through s3fs, which adds the user's request settings, such as encryption."""

    def action(s3: Any, path: str) -> Any:
        bucket, _, key = path.partition("/")
        return s3.call_s3(method, s3.req_kw, Bucket=bucket, Key=key, **arguments)

    return action
