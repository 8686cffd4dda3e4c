"""`load_model("hf://...")` through huggingface_hub, against a mock of the hub on loopback."""

import hashlib
import shutil
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import unquote

import pytest
from huggingface_hub import constants

import vgosl
from vgosl.errors import CorruptFileError
from vgosl.inference.model_io import hash_model, read_weights

COMMITS = {"main": "a" * 40, "v1": "b" * 40}


class HubHandler(BaseHTTPRequestHandler):
    "Serves `/lab/model/resolve/<revision>/<file>` from `server.root / <commit>`, with the hub's headers."

    def do_GET(self):
        self.server.requests.append((self.command, self.path))
        repository, _, rest = unquote(self.path).partition("/resolve/")
        revision, _, filename = rest.partition("/")
        commit = COMMITS.get(revision, revision)
        file, content = self.server.root / commit / filename, b""
        if repository != "/lab/model":
            status, headers = 401, {"X-Error-Code": "RepoNotFound"}
        elif commit not in COMMITS.values():
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif not file.is_file():
            status, headers = 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
        else:
            content = file.read_bytes()
            status, headers = 200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content[: self.server.max_bytes])

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def models():
    settings = {"backbone": "test_vit", "pretrained": False, "depth": 2}
    return {
        revision: vgosl.create_model("baseline", stride=stride, **settings)
        for revision, stride in [("main", 16), ("v1", 12)]
    }


@pytest.fixture
def hub(models, tmp_path, monkeypatch):
    "A server whose revisions are directories that `save_model` wrote. The client has no token and an empty cache."
    for revision, model in models.items():
        vgosl.save_model(model, tmp_path / COMMITS[revision])
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.root, server.requests, server.max_bytes = tmp_path, [], None
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_TOKEN_PATH": str(tmp_path / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("uri", "revision", "expected"),
    [
        ("hf://lab/model", None, "main"),
        ("hf://lab/model", "v1", "v1"),
        ("hf://lab/model@v1", None, "v1"),
        (f"hf://lab/model@{COMMITS['v1']}", None, "v1"),
    ],
)
def test_load_model_gets_requested_revision(hub, models, uri, revision, expected):
    assert hash_model(vgosl.load_model(uri, revision=revision)) == hash_model(models[expected])


def test_load_model_gets_named_file(hub, models):
    shutil.copy(
        hub.root / COMMITS["v1"] / "weights.safetensors", hub.root / COMMITS["main"] / "old.safetensors"
    )
    assert hash_model(vgosl.load_model("hf://lab/model/old.safetensors")) == hash_model(models["v1"])


def test_only_weights_are_downloaded_and_only_once(hub):
    for _ in range(2):
        vgosl.load_model("hf://lab/model")
    assert [path for method, path in hub.requests if method == "GET"] == [
        "/lab/model/resolve/main/weights.safetensors"
    ]


def test_cached_model_loads_offline(hub, models, monkeypatch):
    vgosl.load_model("hf://lab/model")
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert hash_model(vgosl.load_model("hf://lab/model")) == hash_model(models["main"]) and not hub.requests
    with pytest.raises(OSError, match="Could not download hf://lab/model@v1"):
        vgosl.load_model("hf://lab/model@v1")


def test_read_weights_accepts_uri_for_fine_tuning(hub):
    assert read_weights("hf://lab/model@v1")[1]["config"]["stride"] == 12


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("hf://lab/other", "no model lab/other"),
        ("hf://lab/model@v9", "no branch, tag or commit 'v9'"),
        ("hf://lab/model/model.onnx", "has no model.onnx"),
    ],
)
def test_error_names_what_is_missing(hub, uri, message):
    with pytest.raises(FileNotFoundError, match=message):
        vgosl.load_model(uri)


@pytest.mark.parametrize(
    ("uri", "revision", "message"),
    [
        ("hf://model", None, "hf://model"),
        ("hf://datasets/lab/model", None, "is a dataset"),
        ("hf://lab/model@v1", "main", "contradicts"),
    ],
)
def test_invalid_uri_sends_no_request(hub, uri, revision, message):
    with pytest.raises(ValueError, match=message):
        vgosl.load_model(uri, revision=revision)
    assert not hub.requests


def test_corrupt_file_is_rejected(hub):
    file = hub.root / COMMITS["main"] / "weights.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + b"\1\2\3\4")
    with pytest.raises(CorruptFileError):
        vgosl.load_model("hf://lab/model")


def test_interrupted_download_fails_and_retry_succeeds(hub, models, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # the client's back-off
    hub.max_bytes = 0
    with pytest.raises(OSError, match="Could not download"):
        vgosl.load_model("hf://lab/model")
    hub.max_bytes = None
    assert hash_model(vgosl.load_model("hf://lab/model")) == hash_model(models["main"])
