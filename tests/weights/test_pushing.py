from contextlib import suppress
from unittest.mock import Mock

import pytest
from huggingface_hub import HfApi, constants

from liger_models import add_lora, from_hub, load_tokenizer
from liger_models.tokenizer import train_tokenizer
from tests.weights.files import assert_same_weights
from tests.weights.hub_server import download, serving


@pytest.fixture
def server(monkeypatch):
    with serving(monkeypatch) as server:
        yield server


@pytest.fixture
def model(checkpoint):
    folder, _ = checkpoint("qwen3")
    train_tokenizer(["low lower"], 300).save_pretrained(folder)
    return from_hub(folder)


def push(model, **options):
    return model.push_to_hub("model", **{"token": "may-write"} | options)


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
