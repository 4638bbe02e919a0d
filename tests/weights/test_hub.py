import pytest
from huggingface_hub import constants

from liger_models.data import Report
from liger_models.data.sources import read_rows
from liger_models.weights.hub import Source
from tests.weights.transport import httpx


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "files"
    folder.mkdir()
    (folder / "config.json").write_text('{"version": 1}')
    (folder / "notes.txt").write_text("first")
    return folder


@pytest.mark.parametrize("remote", [False, True])
def test_files_are_found_or_absent(hub, folder, remote):
    hub.push("maker/model", folder)
    source = Source("maker/model" if remote else folder)
    assert source.read_json("config.json") == {"version": 1}
    assert source.require("notes.txt").read_text() == "first"
    assert source.get("other.txt") is None
    assert source.read_json("other.json") is None
    with pytest.raises(FileNotFoundError, match=r"has no other\.txt"):
        source.require("other.txt")
    assert bool(hub.requests) == remote


@pytest.mark.parametrize("first", ["config.json", "absent.json"])
def test_a_push_during_a_load_does_not_mix_versions(hub, folder, first):
    hub.push("maker/model", folder)
    source = Source("maker/model")
    source.get(first)
    (folder / "notes.txt").write_text("second")
    hub.push("maker/model", folder)
    assert source.require("notes.txt").read_text() == "first"
    assert Source("maker/model").require("notes.txt").read_text() == "second"


def test_revisions(hub, folder):
    first = hub.push("maker/model", folder)
    (folder / "notes.txt").write_text("second")
    hub.push("maker/model", folder, branch="next")
    assert Source("maker/model", "next").require("notes.txt").read_text() == "second"
    assert Source("maker/model", first).require("notes.txt").read_text() == "first"
    with pytest.raises(FileNotFoundError, match="no revision 'nxet'"):
        Source("maker/model", "nxet").get("notes.txt")
    with pytest.raises(ValueError, match="folder, which has no revision"):
        Source(folder, "next")


def test_a_gated_repository_needs_a_token(hub, folder):
    hub.push("maker/model", folder)
    hub.gated.add("maker/model")
    with pytest.raises(PermissionError, match=r"is gated.*hf auth login"):
        Source("maker/model").get("config.json")
    assert Source("maker/model", token="let-me-in").get("config.json")


def test_a_misspelt_repository(hub):
    with pytest.raises(FileNotFoundError, match="maker/modle is neither a folder nor a repository"):
        Source("maker/modle").get("config.json")


@pytest.mark.parametrize("name", ["./absent", "/absent/model", "runs/first/model", "~/absent-model", ""])
def test_a_missing_folder_is_not_looked_for_on_the_hub(hub, name):
    with pytest.raises(FileNotFoundError, match="There is no folder"):
        Source(name)
    assert not hub.requests


def test_a_file_is_not_a_folder(folder):
    with pytest.raises(NotADirectoryError, match="Give the folder"):
        Source(folder / "config.json")


@pytest.mark.parametrize("reason", ["cannot be reached", "HF_HUB_OFFLINE"])
def test_without_a_network_the_cache_serves(hub, folder, monkeypatch, reason):
    hub.push("maker/model", folder)
    Source("maker/model").get("config.json")
    hub.reachable = False
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", reason == "HF_HUB_OFFLINE")
    hub.requests.clear()

    source = Source("maker/model")
    assert source.read_json("config.json") == {"version": 1}
    assert source.get("optional.json") is None
    with pytest.raises(FileNotFoundError, match=rf"notes\.txt of maker/model is not in the cache.*{reason}"):
        source.require("notes.txt")
    with pytest.raises(ConnectionError, match=reason):
        Source("maker/other").get("config.json")
    assert len(hub.requests) == (0 if reason == "HF_HUB_OFFLINE" else 2)  # one for each source, and no retries


def test_without_a_network_a_data_set_is_not_retried(hub, monkeypatch, tmp_path):
    config = pytest.importorskip("datasets").config
    monkeypatch.setattr(config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(config, "HF_DATASETS_CACHE", tmp_path / "data")
    hub.reachable = False
    with pytest.raises(ValueError, match=r"maker/data.*not in the cache.*Check the network"):
        list(read_rows("maker/data", "train", Report()))
    assert len(hub.requests) == 2 and not config.HF_HUB_OFFLINE


def test_a_busy_hub_does_not_send_a_data_set_to_the_cache(hub, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(hub, "answer", lambda _: httpx.Response(503))

    def load(*_, **__):
        return datasets.Dataset.from_list([{"text": "stale" if datasets.config.HF_HUB_OFFLINE else "new"}])

    monkeypatch.setattr(datasets, "load_dataset", load)
    assert [row.value for row in read_rows("maker/data", "train", Report())] == [{"text": "new"}]


def test_a_proxy_that_omits_the_hubs_error_codes(hub, monkeypatch):
    monkeypatch.setattr(hub, "answer", lambda request: httpx.Response(404))
    assert Source("maker/model").get("config.json") is None
    monkeypatch.setattr(hub, "answer", lambda request: httpx.Response(403))
    with pytest.raises(PermissionError, match="refused access"):
        Source("maker/model").get("config.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_editors_save_it(folder, encoding):
    (folder / "config.json").write_text('{"name": "Zoë"}\r\n', encoding=encoding)
    assert Source(folder).read_json("config.json") == {"name": "Zoë"}


@pytest.mark.parametrize(("text", "message"), [('{"a": 1,\n}', "not valid JSON.*line 2"), ("[1]", "JSON object")])
def test_broken_json_is_named(folder, text, message):
    (folder / "config.json").write_text(text)
    with pytest.raises(ValueError, match=rf"config\.json.*{message}"):
        Source(folder).read_json("config.json")
