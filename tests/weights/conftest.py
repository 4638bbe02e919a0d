import hashlib
import shutil
from copy import deepcopy

import pytest
import torch
from huggingface_hub import constants

from tests.tiny import TINY, random_oracle
from tests.weights.files import edit_json, edit_tensors
from tests.weights.transport import httpx


class FakeHub:
    """Answers huggingface_hub's requests inside the process, from folders."""

    def __init__(self):
        self.commits = {}  # hash -> {file name: content}
        self.refs = {}  # repository -> {revision: hash}
        self.gated = set()
        self.reachable = True
        self.requests = []

    def push(self, repo, folder, branch="main"):
        commit = f"{len(self.commits) + 1:040x}"
        files = (path for path in folder.rglob("*") if path.is_file())
        self.commits[commit] = {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
        self.refs.setdefault(repo, {}).update({branch: commit, commit: commit})
        return commit

    @property
    def downloads(self):
        return {request.url.path.split("/", 5)[5] for request in self.requests if self._is_download(request)}

    @staticmethod
    def _is_download(request):
        return request.method == "GET" and "/resolve/" in request.url.path

    def answer(self, request):
        self.requests.append(request)
        if not self.reachable:
            raise httpx.ConnectError("no route to host")
        path = request.url.path.removeprefix("/api/models")
        if path.count("/") < 4:
            return httpx.Response(404)
        _, owner, name, action, revision, *parts = path.split("/")
        repo = f"{owner}/{name}"
        if repo not in self.refs:
            return httpx.Response(401, headers={"X-Error-Code": "RepoNotFound"})
        if repo in self.gated and request.headers.get("authorization") != "Bearer let-me-in":
            return httpx.Response(403, headers={"X-Error-Code": "GatedRepo"})
        if revision not in self.refs[repo]:
            return httpx.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
        commit = self.refs[repo][revision]
        files = self.commits[commit]
        if action == "tree":
            return httpx.Response(200, json=[{"type": "file", "path": name, "size": 1, "oid": "0"} for name in files])
        content = files.get("/".join(parts))
        if content is None:
            return httpx.Response(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        etag = hashlib.sha256(content).hexdigest()
        headers = {"X-Repo-Commit": commit, "ETag": etag, "Content-Length": str(len(content))}
        return httpx.Response(200, headers=headers, content=content if request.method == "GET" else b"")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """An empty Hub and an empty cache. No request leaves the process."""
    fake = FakeHub()
    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", lambda _, request: fake.answer(request))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    return fake


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    """Tiny checkpoints that transformers has saved, each made once: name -> (folder, transformers' model)."""
    made = {}

    def get(name, wide=False):
        """A `wide` model's decoder has rows of 64, which four-bit weights need."""
        if (name, wide) not in made:
            config = deepcopy(TINY[name])
            if wide:
                text = config.get("text_config", config)
                text.update(hidden_size=64, head_dim=16)
                text.update({key: 64 for key in text if key.endswith("intermediate_size")})
            folder, oracle = tmp_path_factory.mktemp(name), random_oracle(config)
            oracle.save_pretrained(folder)
            made[name, wide] = folder, oracle
        return made[name, wide]

    return get


@pytest.fixture
def checkpoint(written, tmp_path):
    """name -> (a copy of that tiny checkpoint, which the test may change; transformers' model, which it may not)."""

    def copy(name):
        folder, oracle = written(name)
        return shutil.copytree(folder, tmp_path / name), oracle

    return copy


@pytest.fixture
def mxfp4_checkpoint(written, tmp_path):
    """(a GPT-OSS folder laid out as the published ones, with a square down_proj; the tensors in it)"""
    folder = shutil.copytree(written("gpt_oss", wide=True)[0], tmp_path / "mxfp4")
    with edit_json(folder / "config.json") as config:
        config["quantization_config"] = {"quant_method": "mxfp4"}
        del config["dtype"]
    with edit_tensors(folder) as tensors:
        tensors.update({key: tensor.bfloat16() for key, tensor in tensors.items()})
        for key in [key for key in tensors if key.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(key).shape
            tensors[f"{key}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            tensors[f"{key}_scales"] = torch.randint(120, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
    return folder, tensors
