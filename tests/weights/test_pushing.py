import base64
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest.mock import Mock

import pytest
from huggingface_hub import HfApi, constants

from liger_models import add_lora, from_hub, load_tokenizer
from liger_models.tokenizer import train_tokenizer
from tests.weights.files import assert_same_weights


class Handler(BaseHTTPRequestHandler):
    """The calls with which huggingface_hub writes to one repository. Every file is sent inline."""

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        allowed = self.headers.get("Authorization") == "Bearer may-write"
        status, content = self.route(self.path.partition("?")[0].split("/")[2:], body) if allowed else (401, {})
        encoded = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(encoded)))
        self.end_headers()
        self.wfile.write(encoded)

    do_GET = do_POST = answer

    def route(self, path, body):
        hub, url = self.server, f"{constants.ENDPOINT}/me/model"
        match path:
            case ["repos", "create"] if hub.branches:
                return 409, {"url": url}
            case ["repos", "create"]:
                request = json.loads(body)
                hub.private = request.get("private") or request.get("visibility") == "private"
                hub.branches["main"] = {}
                return 200, {"url": url}
            case ["models", "me", "model"]:
                return 200, {"id": "me/model", "private": hub.private}
            case ["models", "me", "model", "branch", name]:
                hub.branches.setdefault(name, dict(hub.branches["main"]))
                return 200, {}
            case ["models", "me", "model", "tree", name]:
                return 200, [{"type": "file", "path": file, "size": 1, "oid": "0"} for file in hub.branches[name]]
            case ["models", "me", "model", "preupload", _]:
                inline = {"uploadMode": "regular", "shouldIgnore": False}
                return 200, {"files": [file | inline for file in json.loads(body)["files"]]}
            case ["models", "me", "model", "commit", name]:
                hub.commits.append(self.path)
                for line in map(json.loads, body.splitlines()):
                    if line["key"] == "file":
                        hub.branches[name][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                    elif line["key"] == "deletedFile":
                        del hub.branches[name][line["value"]["path"]]
                commit = {"commitUrl": f"{url}/commit/{'1' * 40}", "commitOid": "1" * 40}
                return 200, commit | {"pullRequestUrl": f"{url}/discussions/1"}
        return 404, {}

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.branches, server.private, server.commits = {}, None, []
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def model(checkpoint):
    folder, _ = checkpoint("qwen3")
    train_tokenizer(["low lower"], 300).save_pretrained(folder)
    return from_hub(folder)


def push(model, **options):
    return model.push_to_hub("model", **{"token": "may-write"} | options)


def download(files, folder):
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def test_a_push_holds_the_whole_model_and_no_stale_weights(server, model, tmp_path):
    assert "/me/model/commit/" in push(model, private=True, max_shard_size="40KB")
    files = server.branches["main"]
    assert server.private and "model.safetensors.index.json" in files
    files["README.md"] = b"mine"
    model.lm_head.weight.data.add_(1)
    push(model, private=True)
    model.save_pretrained(tmp_path / "saved")
    assert files == {path.name: path.read_bytes() for path in (tmp_path / "saved").iterdir()} | {"README.md": b"mine"}
    assert_same_weights(from_hub(download(files, tmp_path / "pushed")), model)


def test_a_given_tokenizer_wins_and_stays(server, model, tmp_path):
    own = train_tokenizer(["user user"], 300)
    push(model)
    push(model, tokenizer=own)
    push(model)
    assert load_tokenizer(download(server.branches["main"], tmp_path / "pushed")).encode("user") == own.encode("user")


def test_an_adapter_on_a_branch(server, model):
    with pytest.warns(UserWarning, match="is not on the Hub"):
        push(add_lora(model), revision="lora")
    assert not server.branches["main"]
    assert {"adapter_config.json", "adapter_model.safetensors", "tokenizer.json"} <= server.branches["lora"].keys()


def test_a_push_is_one_commit_however_slow(server, model, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    with suppress(ImportError):  # where upload_folder commits in batches, each five minutes
        monkeypatch.setattr("huggingface_hub._upload_pipeline.MAX_COMMIT_INTERVAL", 0)
    push(model, max_shard_size="40KB")
    assert len(server.commits) == 1 and "model.safetensors.index.json" in server.branches["main"]


def test_a_pull_request_against_a_branch(server, model):
    push(model, revision="next", create_pr=True)
    assert server.commits == ["/api/models/me/model/commit/next?create_pr=1"]


def test_a_failed_transfer_is_explained(server, model, monkeypatch):
    monkeypatch.setattr(HfApi, "preupload_lfs_files", Mock(side_effect=RuntimeError("CAS service error")))
    with pytest.raises(ConnectionError, match=r"CAS service error.*save_pretrained"):
        push(model)
    assert not server.commits


def test_refusals_change_nothing(server, model):
    push(model)
    before = dict(server.branches["main"])
    model.lm_head.weight.data.add_(1)
    with pytest.raises(PermissionError, match="write token"):
        push(model, token="read-only")
    with pytest.raises(ValueError, match="is public"):
        push(model, private=True)
    with pytest.raises(ValueError, match="holds a whole model"):
        push(add_lora(model))
    assert server.branches["main"] == before
