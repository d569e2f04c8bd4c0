"""Import from a stand-in for the Hugging Face hub, on this machine's loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from npu_forward.errors import ModelError
from npu_forward.runtime.importing.importer import import_model, open_pack
from tests.support.packs import checksums
from tests.support.tiny_gguf import write_gguf

NAME = "someone/tiny"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        file = path.partition(f"/resolve/{hub.commit}/")[2]
        if NAME not in path:
            self.answer(401, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path:
            entries = [
                {"type": "file", "path": name, "size": len(content), "oid": oid(content)}
                for name, content in hub.files.items()
            ]
            self.answer(200, json.dumps(entries).encode())
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in hub.files]
            self.answer(200, json.dumps({"id": NAME, "sha": hub.commit, "siblings": siblings}).encode())
        elif hub.is_gated:
            self.answer(401, b"{}", {"X-Error-Code": "GatedRepo"})
        else:
            self.answer(200, hub.files[file], {"X-Repo-Commit": hub.commit, "ETag": f'"{oid(hub.files[file])}"'})

    do_HEAD = do_GET  # noqa: N815

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for name, value in (dict(headers) | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def oid(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(checkpoint, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files = {path.name: path.read_bytes() for path in checkpoint().iterdir()}
    server.commit, server.is_gated, server.requests = "a" * 40, False, []
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("NPU_FORWARD_HOME", str(tmp_path))
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    for switch in ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "HF_HUB_DISABLE_TELEMETRY"):
        monkeypatch.setattr(constants, switch, True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    stop(server)


def stop(hub):
    hub.shutdown()
    hub.server_close()


def downloaded(hub):
    return {path.rpartition("/")[2] for path in hub.requests if "/resolve/" in path}


def test_only_the_model_s_own_files_are_downloaded(hub, checkpoint):
    needed = set(hub.files)
    hub.files |= dict.fromkeys(["pytorch_model.bin", "consolidated.safetensors", "model.py", "onnx/config.json"], b"no")
    assert checksums(NAME) == checksums(checkpoint())
    assert downloaded(hub) == needed


def test_an_imported_model_opens_without_asking_the_hub(hub):
    folder = open_pack(NAME).folder
    hub.requests.clear()
    assert open_pack(NAME).folder == folder
    assert not hub.requests


def test_import_takes_up_a_new_revision(hub):
    import_model(NAME)
    hub.commit, hub.files["generation_config.json"] = "b" * 40, b'{"eos_token_id": 7}'
    import_model(NAME)
    assert open_pack(NAME).manifest.generation_config == {"eos_token_id": 7}


def test_a_revision_that_cannot_be_fetched_leaves_the_earlier_one_running(hub):
    import_model(NAME)
    hub.commit, hub.is_gated, hub.files["generation_config.json"] = "b" * 40, True, b"{}"
    with pytest.raises(ModelError):
        import_model(NAME)
    stop(hub)
    assert open_pack(NAME).manifest.source.revision == "a" * 40


def test_an_unknown_architecture_is_refused_before_its_weights_are_downloaded(hub):
    hub.files["config.json"] = b'{"model_type": "mamba"}'
    with pytest.raises(ModelError, match="'mamba' is not supported"):
        open_pack(NAME)
    assert "model.safetensors" not in downloaded(hub)


def test_a_split_gguf_is_fetched_by_the_name_of_one_part(hub, tmp_path):
    parts = write_gguf(tmp_path / "tiny.gguf", split=10)
    hub.files = {f"q8/{path.name}": path.read_bytes() for path in parts} | {"other.gguf": b"no"}
    assert checksums(f"{NAME}:q8/{parts[1].name}") == checksums(parts[0])
    assert downloaded(hub) == {path.name for path in parts}
    for name, message in ((NAME, f"write {NAME}:FILE.gguf"), (f"{NAME}:typo.gguf", "has no file typo.gguf")):
        with pytest.raises(ModelError, match=message):
            open_pack(name)


def test_a_gated_model_says_how_to_get_access(hub):
    hub.is_gated = True
    with pytest.raises(ModelError, match=f"^{NAME} is gated; accept its terms"):
        open_pack(NAME)


def test_a_mistyped_id_says_so(hub):
    with pytest.raises(ModelError, match=r"^someone/tyni is not a folder, and the hub shows no such model"):
        open_pack("someone/tyni")


def test_no_network_says_so_in_one_line(hub):
    stop(hub)
    with pytest.raises(ModelError, match=rf"^cannot download {NAME} .*check the network, or give a local folder$"):
        open_pack(NAME)


@pytest.mark.parametrize("name", ["no-such-folder", "./no/such", "models/missing.gguf"])
def test_a_missing_path_is_not_looked_for_on_the_hub(hub, name):
    with pytest.raises(ModelError, match="does not exist"):
        open_pack(name)
    assert not hub.requests


def test_the_hub_s_client_can_be_made_behind_a_socks_proxy():
    script = "import huggingface_hub; huggingface_hub.get_session()"  # it connects to nothing
    proxied = os.environ | {"ALL_PROXY": "socks5://127.0.0.1:1080"}
    done = subprocess.run([sys.executable, "-c", script], env=proxied, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
