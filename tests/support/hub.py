"""A stand-in for huggingface.co on the loopback interface: repositories with commits, downloads and uploads.

It answers as the real one does where that matters: a missing or private repository gives 401 without a token, and a
gated one lists its files to anybody but serves them only to those who were let in. Nothing here imports Ductile.
"""

import base64
import hashlib
import json
import re
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

TOKEN = "hf_member"  # may read and write everything
STRANGER = "hf_stranger"  # is valid, and has been let in nowhere
USER = "me"


@dataclass(frozen=True)
class Client:
    """One host's settings. It can be sent to a rank, which then enters `active`."""

    url: str
    home: Path  # which holds its caches
    token: str | None = None
    offline: bool = False

    def but(self, **changes):
        return replace(self, **changes)

    def environment(self):
        """The same settings for a new interpreter."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(self.home),
            "HF_HUB_CACHE": str(self.home / "hub"),
            "HF_ASSETS_CACHE": str(self.home / "assets"),
            "HF_TOKEN": self.token or "",
            "HF_HUB_OFFLINE": str(int(self.offline)),
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }

    @contextmanager
    def active(self):
        """Point this process at the mock. The libraries have read the environment as they were imported."""
        import huggingface_hub
        from huggingface_hub import constants, hf_api

        settings = {
            "ENDPOINT": self.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": self.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(self.home / "hub"),
            "HF_ASSETS_CACHE": str(self.home / "assets"),
            "HF_TOKEN_PATH": str(self.home / "token"),
            "HF_HUB_OFFLINE": self.offline,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        with pytest.MonkeyPatch.context() as patch:
            for name, value in self.environment().items():
                patch.setenv(name, value)
            for name, value in settings.items():
                patch.setattr(constants, name, value)
            patch.setattr(hf_api.api, "endpoint", self.url)
            patch.setattr("transformers.utils.hub._hf_api", None, raising=False)
            if datasets := sys.modules.get("datasets"):
                for name, value in self._for_datasets().items():
                    patch.setattr(datasets.config, name, value)
            huggingface_hub.HfFileSystem.clear_instance_cache()
            try:
                yield self
            finally:
                huggingface_hub.HfFileSystem.clear_instance_cache()

    def _for_datasets(self):
        return {
            "HF_ENDPOINT": self.url,
            "HUB_DATASETS_URL": self.url + "/datasets/{repo_id}/resolve/{revision}/{path}",
            "HF_DATASETS_CACHE": self.home / "datasets",
            "DOWNLOADED_DATASETS_PATH": self.home / "datasets/downloads",
            "HF_HUB_OFFLINE": self.offline,
            "HF_UPDATE_DOWNLOAD_COUNTS": False,  # These two would ask other servers.
            "USE_PARQUET_EXPORT": False,
        }


@dataclass
class Repo:
    gated: bool = False
    private: bool = False
    refs: dict = field(default_factory=dict)  # the commit of each branch and tag
    commits: dict = field(default_factory=dict)  # each commit's files

    def commit(self, files, branch="main"):
        state = repr((self.refs.get(branch), [(name, _oid(data)) for name, data in sorted(files.items())]))
        self.refs[branch] = commit = _oid(state.encode())
        self.commits[commit] = files
        return commit

    def files(self, revision="main"):
        return self.commits[self.refs.get(revision, revision)]


class _Refusal(Exception):
    def __init__(self, status, code=None, message="", headers=None):
        self.status, self.message = status, message
        self.headers = {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {}) | (headers or {})


class MockHub:
    def __init__(self, url, home):
        self.client = Client(url, Path(home))
        self.repos = {}  # by `owner/name`, or for a data set by `datasets/owner/name`
        self.requests = []  # such as "GET /api/models/owner/name"
        self._refusals, self._blobs, self._lock = [], {}, threading.Lock()

    def publish(self, name, files, branch="main", **access):
        """Make a commit that holds just these files, which are a folder or a mapping, and return its hash."""
        if isinstance(files, Path):
            files = {p.relative_to(files).as_posix(): p.read_bytes() for p in files.rglob("*") if p.is_file()}
        files = {path: data.encode() if isinstance(data, str) else data for path, data in files.items()}
        return self.repos.setdefault(name, Repo(**access)).commit(files, branch)

    def refuse(self, status, pattern="", times=1, headers=None):
        """Answer the next requests that match `pattern` with this status."""
        self._refusals += [(pattern, _Refusal(status, None, "Not now", headers))] * times

    def answer(self, method, target, token, body):
        """Return the headers, and the body as bytes or as JSON data."""
        url = urlsplit(target)
        with self._lock:
            self.requests.append(line := f"{method} {unquote(url.path)}")
            if planned := next((one for one in self._refusals if re.search(one[0], line)), None):
                self._refusals.remove(planned)
                raise planned[1]
            if token not in (None, TOKEN, STRANGER):
                raise _Refusal(401, None, "Invalid credentials in Authorization header")
            if match := re.fullmatch(r"/((?:datasets/)?[^/]+/[^/]+)/resolve/([^/]+)/(.+)", url.path):
                return self._download(token, *map(unquote, match.groups()))
            if match := re.fullmatch(r"/api/(models|datasets)/([^/]+(?:/[^/]+)?)(?:/([\w-]+)(?:/(.*))?)?", url.path):
                name = "datasets/" * (match[1] == "datasets") + match[2]
                revision, _, below = (match[4] or "main").partition("/")
                deep = parse_qs(url.query).get("recursive", [""])[0].lower() == "true"
                return {}, self._api(token, name, match[3], unquote(revision), unquote(below), deep, body)
            return {}, self._upload(token, url.path, body)

    def _find(self, token, name, revision):
        repo = self.repos.get(name)
        if repo is None or (repo.private and token != TOKEN):
            raise _Refusal(404, "RepoNotFound", "Repository not found") if token else _Refusal(401, None, "Invalid")
        if (commit := repo.refs.get(revision, revision)) not in repo.commits:
            raise _Refusal(404, "RevisionNotFound", f"Invalid rev id: {revision}")
        return repo, commit

    def _download(self, token, name, revision, path):
        repo, commit = self._find(token, name, revision)
        if repo.gated and token != TOKEN:
            raise _Refusal(403 if token else 401, "GatedRepo", f"Access to {name} is restricted")
        if (data := repo.files(commit).get(path)) is None:
            raise _Refusal(404, "EntryNotFound", "Entry not found", {"X-Repo-Commit": commit})
        return {"X-Repo-Commit": commit, "ETag": f'"{_oid(data)}"'}, data

    def _api(self, token, name, action, revision, below, deep, body):
        if action in ("preupload", "commit") or (action, revision) == ("auth-check", "write"):
            _require_writer(token)
        repo, commit = self._find(token, name, "main" if action == "auth-check" else revision)
        files = repo.files(commit)
        if action in (None, "revision", "auth-check"):
            siblings = [{"rfilename": path} for path in files]
            access = {"gated": repo.gated and "manual", "private": repo.private}
            return {"id": name.removeprefix("datasets/"), "sha": commit, "siblings": siblings, **access}
        if action == "paths-info":
            return [entry for entry in _tree(files) if entry["path"] in parse_qs(body.decode())["paths"]]
        if action == "tree":
            inside = [entry for entry in _tree(files) if entry["path"].startswith(f"{below}/".lstrip("/"))]
            if below and not inside:
                raise _Refusal(404, "EntryNotFound", "Entry not found")
            return [entry for entry in inside if deep or entry["path"].rpartition("/")[0] == below]
        if action == "preupload":
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
            return {"files": [{"path": p, "uploadMode": mode, "shouldIgnore": False} for p, mode in modes.items()]}
        if action == "commit":
            commit = repo.commit(self._changed(dict(files), map(json.loads, body.splitlines())), revision)
            return {"commitOid": commit, "commitUrl": f"{self.client.url}/{name}/commit/{commit}"}
        raise _Refusal(404, None, f"The mock has no {action}")

    def _changed(self, files, operations):
        for kind, value in ((operation["key"], operation["value"]) for operation in operations):
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                files[value["path"]] = self._blobs[value["oid"]]
            elif kind == "deletedFile":
                del files[value["path"]]
        return files

    def _upload(self, token, path, body):
        if path == "/api/validate-yaml":
            return {"errors": [], "warnings": []}
        if path.startswith("/blobs/"):
            self._blobs[hashlib.sha256(body).hexdigest()] = body
            return {}
        if path == "/api/whoami-v2" and token:
            return {"type": "user", "name": USER, "orgs": [], "auth": {"accessToken": {"role": "write"}}}
        _require_writer(token)
        if path.endswith(".git/info/lfs/objects/batch"):
            actions = {"actions": {"upload": {"href": f"{self.client.url}/blobs/new"}}}
            return {"transfer": "basic", "objects": [one | actions for one in json.loads(body)["objects"]]}
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization'] or USER}/{asked['name']}"
            if name in self.repos:
                raise _Refusal(409, None, "You already created this model repo")
            private = bool(asked.get("private")) or asked.get("visibility") == "private"
            self.publish(name, {".gitattributes": ""}, private=private)
            return {"url": f"{self.client.url}/{name}"}
        raise _Refusal(404, None, f"The mock has no {path}")


def _require_writer(token):
    if token != TOKEN:
        raise _Refusal(403, None, "You don't have the rights to do that") if token else _Refusal(401, None, "Invalid")


def _oid(data):
    return hashlib.sha1(data).hexdigest()


def _tree(files):
    folders = sorted({str(folder) for path in files for folder in PurePosixPath(path).parents[:-1]})
    return [
        *({"type": "directory", "path": path, "size": 0, "oid": _oid(path.encode())} for path in folders),
        *({"type": "file", "path": path, "size": len(data), "oid": _oid(data)} for path, data in files.items()),
    ]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        token, status = self.headers.get("Authorization", "").removeprefix("Bearer ") or None, 200
        try:
            headers, content = self.server.hub.answer(self.command, self.path, token, body)
        except _Refusal as refusal:
            status, headers, content = refusal.status, refusal.headers, {"error": refusal.message}
            if status == 409:
                asked = json.loads(body)
                content["url"] = f"{self.server.hub.client.url}/{asked['organization'] or USER}/{asked['name']}"
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        if status == 200 and (part := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            status, content = 206, content[int(part[1]) : int(part[2] or len(content)) + 1]
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_HEAD = do_POST = do_PUT = do_GET

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(home):
    """Yield a `MockHub` that this process is pointed at, with no token and with empty caches in `home`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.hub = MockHub(f"http://127.0.0.1:{server.server_port}", home)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            with server.hub.client.active():
                yield server.hub
        finally:
            server.shutdown()
