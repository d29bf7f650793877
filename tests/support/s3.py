"""A real S3 server on loopback. Import both fixtures: `from tests.support.s3 import s3, s3_server  # noqa: F401`.

While `s3` is in use, this process, its new subprocesses and every call of `ranks.run` talk to that server.
"""

import itertools
import os
import subprocess
import sys
from dataclasses import dataclass
from typing import Any
from unittest import mock

import pytest

from tests.support.ranks import RankPool

_SERVER = """
import logging, sys
from moto.server import ThreadedMotoServer
logging.getLogger("werkzeug").setLevel(logging.ERROR)
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()  # so that it ends with the tests, however they end
"""
_BUCKETS = itertools.count()


def environment_for(endpoint):
    """With nothing of the developer's own AWS settings, and nothing that could ask a metadata address."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }


@dataclass(frozen=True)
class Bucket:
    """Empty at first. Its methods go through boto3, so they are a witness that shares no code with Ductile."""

    name: str
    endpoint: str
    client: Any

    @property
    def url(self):
        return f"s3://{self.name}"

    def names(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return [item["Key"] for page in pages for item in page.get("Contents", ())]

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def delete(self, key):
        self.client.delete_object(Bucket=self.name, Key=key)

    def files(self, folder):
        return {key.removeprefix(f"{folder}/"): self.get(key) for key in self.names(f"{folder}/")}

    def upload(self, source, folder):
        """A local folder. Returns its URL."""
        for path in source.rglob("*"):
            if path.is_file():
                self.put(f"{folder}/{path.relative_to(source)}", path.read_bytes())
        return f"{self.url}/{folder}"


@pytest.fixture(scope="session")
def s3_server():
    """Its endpoint."""
    environment = os.environ | environment_for("http://127.0.0.1:1")
    environment["S3_UPLOAD_PART_MIN_SIZE"] = "4096"  # so that small files can test uploads in parts
    command = [sys.executable, "-c", _SERVER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


def _with_settings(group, settings, function, /, *args, **kwargs):
    with mock.patch.dict(os.environ, settings):
        return function(group, *args, **kwargs)


@pytest.fixture
def s3(s3_server, monkeypatch):
    import boto3

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in environment_for(s3_server).items():
        monkeypatch.setenv(name, value)
    run = RankPool.run

    def run_with_settings(pool, world, function, *args, **kwargs):
        """The pool's processes may be older than the server."""
        settings = {name: os.environ[name] for name in environment_for("") if name in os.environ}
        return run(pool, world, _with_settings, settings, function, *args, **kwargs)

    monkeypatch.setattr(RankPool, "run", run_with_settings)
    bucket = Bucket(f"bucket-{next(_BUCKETS)}", s3_server, boto3.client("s3", endpoint_url=s3_server))
    bucket.client.create_bucket(Bucket=bucket.name)
    return bucket
