"""Outages and rate limits, on a mock Hub that listens on the loopback interface."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tiny
from huggingface_hub import constants

import mechprobe as mp

NAME, COMMIT = "someone/tiny", "c" * 40


@pytest.fixture
def status_overrides(folder, tmp_path, monkeypatch):
    """Serves a tiny model. Yields a dict from file names to the HTTP status that they get instead of their content."""
    repository, statuses = shutil.copytree(folder, tmp_path / "repository"), {}
    (repository / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 5]}))

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = repository / self.path.rpartition("/")[2]
            status = statuses.get(path.name) or statuses.get("*") or (200 if path.is_file() else 404)
            content = path.read_bytes() if status == 200 else b""
            self.send_response(status)
            if status in (200, 404):
                self.send_header("X-Repo-Commit", COMMIT)
            if status == 404:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
        yield statuses
        server.shutdown()


def assert_complete(model):
    assert model.tokenizer.chat_template == tiny.TEMPLATE and model.revision == COMMIT
    assert model.hooked.original_model.generation_config.eos_token_id == [1, 5]


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize(
    "filename", ["chat_template.jinja", "generation_config.json", "adapter_config.json", "model.safetensors"]
)
def test_a_failed_request_is_not_a_missing_file(status_overrides, filename, status):
    status_overrides[filename] = status
    with pytest.raises(mp.MechprobeError, match=f"did not say whether {NAME} has {filename}.*{status}"):
        mp.load(NAME)
    status_overrides.clear()
    assert_complete(mp.load(NAME))


def test_a_cached_model_loads_during_an_outage(status_overrides):
    mp.load(NAME)
    status_overrides["*"] = 503
    assert_complete(mp.load(NAME))


def test_denied_access_names_the_licence(status_overrides):
    status_overrides["*"] = 403
    with pytest.raises(mp.MechprobeError, match="is gated"):
        mp.load(NAME)
