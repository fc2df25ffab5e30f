"""Checkpoints by name, from a stand-in for the hub on this host."""

import hashlib
import json
import threading
import types
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from fuser_dist.models import Checkpoint, CheckpointError
from fuser_dist.testing import run_ranks
from tests.models import hub as hub_support
from tests.models.small_checkpoints import small_checkpoint
from tests.support import mesh_of

pytestmark = pytest.mark.usefixtures("on_the_host")
NAME, GENERATION = "someone/small", "generation_config.json"


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, name = self.server, self.path.rpartition("/")[2]
        hub.requests[self.command, name] += 1
        path = hub.folder / name
        status = hub.failing.get(name, hub.failing.get("*", 200 if path.is_file() else 404))
        data = path.read_bytes() if status == 200 else b""
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        if status in (200, 404):
            self.send_header("X-Repo-Commit", "c" * 40)
            self.send_header("ETag", hashlib.sha1(data).hexdigest())
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        return data

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    settings = pytest.importorskip("huggingface_hub.constants")
    from huggingface_hub.utils import _http

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.requests, server.failing = tmp_path / "model", Counter(), {}
        small_checkpoint(server.folder, "llama", parts=2)
        (server.folder / GENERATION).write_text(json.dumps({"eos_token_id": [1, 2]}))
        address = f"http://127.0.0.1:{server.server_port}"
        template = settings.HUGGINGFACE_CO_URL_TEMPLATE.replace(settings.ENDPOINT, address)
        monkeypatch.setattr(settings, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(settings, "ENDPOINT", address)
        monkeypatch.setattr(settings, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(settings, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(settings, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        no_waits = types.SimpleNamespace(**{**vars(_http.time), "sleep": lambda _: None})
        monkeypatch.setattr(_http, "time", no_waits)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def load(ranks=1):
    checkpoint = Checkpoint(NAME)
    return len(checkpoint.weights(mesh_of(ranks))), checkpoint.stop_tokens


def test_one_rank_asks_for_each_file(hub):
    assert run_ranks(4, lambda: load(4)) == [(14, [1, 2])] * 4
    assert {n for (_, name), n in hub.requests.items() if "." in name} == {1}


@pytest.mark.parametrize("status", [429, 500, 503])
@pytest.mark.parametrize("name", [GENERATION, "model.safetensors", "config.json"])
def test_a_busy_hub_is_not_a_missing_file(hub, name, status):
    hub.failing[name] = status
    with pytest.raises(CheckpointError, match=f"its {name} cannot be had .* status {status}"):
        load()
    hub.failing.clear()
    assert load() == (14, [1, 2])


def test_the_cache_serves_while_the_hub_is_down(hub):
    (hub.folder / GENERATION).unlink()
    assert load() == (14, [])
    hub.failing["*"] = 503
    assert load() == (14, [])


def test_offline_the_cache_is_all_there_is(hub, monkeypatch):
    Checkpoint(NAME).weights(mesh_of(1))
    hub.requests.clear()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert load() == (14, []) and not hub.requests
    with pytest.raises(CheckpointError, match="someone/else is not a folder"):
        Checkpoint("someone/else")


def test_tests_skip_when_the_hub_fails(hub, monkeypatch):
    hub.failing["*"] = 503
    monkeypatch.setattr(hub_support, "_why_no_hub", hub_support._why_no_hub.__wrapped__)
    with pytest.raises(pytest.skip.Exception, match="503"):
        hub_support.require_hub()
