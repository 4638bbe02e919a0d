"""A stand-in for the Hub, with one repository: me/model."""

import base64
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

from huggingface_hub import constants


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
            case ["models", "me", "model", call, _] if call in hub.failing:
                return hub.failing[call], {}
            case ["validate-yaml"]:
                return 200, {}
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


@contextmanager
def serving(monkeypatch):
    """`failing` maps a call, such as "commit", to the status that it gets."""
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.branches, server.private, server.commits, server.failing = {}, None, [], {}
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def download(files, folder):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder
