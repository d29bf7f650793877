"""What particular object stores need. The S3 server is local, and Azure is a file system that copies as it does."""

# ruff: noqa: F811

import base64
import hashlib
import sys
from unittest import mock

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from ductile import InputError
from ductile.files import sink, store
from ductile.files.durable import create_file, locate, move_folder, read_file, replace_file
from ductile.recipe.parser import read_recipe
from ductile.run.folder import RunFolder
from tests.support.proxy import proxy_for
from tests.support.s3 import environment_for, s3, s3_server  # noqa: F401


@pytest.fixture
def calls(s3, monkeypatch):
    """Maps an S3 method to a function of (a call to the server, its arguments), which answers in the server's place."""
    import s3fs  # here, so that a GPU host without it can collect the tests

    changed, plain = {}, s3fs.S3FileSystem.call_s3

    def call_s3(self, method, *defaults, **arguments):
        def server(**arguments):
            return plain(self, method, *defaults, **arguments)

        return changed[method](server, arguments) if method in changed else server(**arguments)

    monkeypatch.setattr(s3fs.S3FileSystem, "call_s3", call_s3)
    store._filesystem.cache_clear()
    yield changed
    store._filesystem.cache_clear()


def test_every_page_of_open_uploads_is_listed(s3, calls):
    uploads = [{"Key": f"run/shard-{n // 3:04}", "UploadId": f"{n:04}"} for n in range(2500)]

    def page(_, arguments):  # The local server never cuts its list, so this follows S3's reference.
        after = arguments.get("KeyMarker", ""), arguments.get("UploadIdMarker", "~")
        rest = [upload for upload in uploads if (upload["Key"], upload["UploadId"]) > after]
        last = rest[:1000][-1]
        markers = {"NextKeyMarker": last["Key"], "NextUploadIdMarker": last["UploadId"]}
        return {"Uploads": rest[:1000], "IsTruncated": len(rest) > 1000, **markers}

    calls["list_multipart_uploads"] = page
    assert sink.open_uploads(locate(f"{s3.url}/run")) == [(u["Key"][4:], u["UploadId"]) for u in uploads]


@pytest.mark.parametrize("algorithm", ["SHA256", None])
def test_an_upload_is_completed_with_its_parts_checksums_if_it_has_an_algorithm(s3, calls, monkeypatch, algorithm):
    def sha256(data):
        return base64.b64encode(hashlib.sha256(data).digest()).decode()

    def part(server, arguments):  # S3 returns a part's checksum, and the local server does not.
        return server(**arguments) | {"ChecksumSHA256": sha256(arguments["Body"])}

    complete = mock.Mock(side_effect=lambda server, arguments: server(**arguments))
    calls |= {"upload_part": part, "complete_multipart_upload": complete}
    settings = {"s3_additional_kwargs": {"ChecksumAlgorithm": algorithm}} if algorithm else {}
    monkeypatch.setitem(fsspec.config.conf, "s3", settings)
    monkeypatch.setattr(sink, "PART_BYTES", 4096)
    parts = [b"a" * 4096, b"b" * 4096, b"c"]
    replace_file(locate(f"{s3.url}/file"), b"".join(parts))
    sent = [each.get("ChecksumSHA256") for each in complete.call_args.args[1]["MultipartUpload"]["Parts"]]
    assert sent == [algorithm and sha256(data) for data in parts] and s3.get("file") == b"".join(parts)


def test_a_file_that_appears_between_the_check_and_the_write_is_kept(s3, calls):
    def overtaken(server, arguments):
        s3.put("claim", b"theirs")
        return server(**arguments)

    calls["put_object"] = overtaken
    assert not create_file(locate(f"{s3.url}/claim"), b"ours") and s3.get("claim") == b"theirs"


def test_a_creation_whose_response_is_lost_has_still_succeeded(s3, monkeypatch):
    with proxy_for(s3.endpoint) as proxy:
        for name, value in environment_for(proxy.endpoint).items():
            monkeypatch.setenv(name, value)
        faults = iter(["answer lost"])
        proxy.fault = lambda request: next(faults, None) if request.method == "PUT" else None
        assert create_file(locate(f"{s3.url}/claim"), b"ours")
    assert [request.method for request in proxy.requests].count("PUT") == 2


def test_a_server_without_conditional_writes_can_still_be_claimed(s3, calls):
    def refuse(*_):
        raise OSError("not implemented") from Exception("An error occurred (NotImplemented) when calling PutObject")

    calls["put_object"] = refuse
    assert create_file(path := locate(f"{s3.url}/claim"), b"first") and not create_file(path, b"second")


def test_of_two_jobs_that_start_together_in_a_bucket_one_is_refused(s3, runs):
    recipe = read_recipe(runs.recipe)
    with RunFolder(f"{s3.url}/run", "first") as first, RunFolder(f"{s3.url}/run", "second") as second:
        first.claim(), second.claim()
        first.begin(recipe, 0, ())
        with pytest.raises(InputError, match="another job is using"):
            second.begin(recipe, 0, ())
        first.require_current()


class Azure(MemoryFileSystem):
    """As with adlfs, `cp_file` returns while the copy is pending, and its target is empty until then."""

    protocol = "az"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("az://"))

    def cp_file(self, source, target, **_):
        self.pipe_file(target, b"")


def test_a_move_on_azure_does_not_rely_on_a_pending_copy(tmp_path):
    with mock.patch.dict(sys.modules["fsspec.registry"]._registry, az=Azure):
        folder = locate(f"az://{tmp_path.name}/checkpoint")
        replace_file(folder / "shard", b"state")
        move_folder(folder, "kept", first="shard")
        assert (read_file(folder / "shard"), read_file(folder.parent / "kept/shard")) == (None, b"state")
