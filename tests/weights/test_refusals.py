"""Checkpoints that cannot load, and machines that run out of room, through Python and through every command."""

import errno
import functools
import gc
import json
import os
import re
import shutil
import sys
import time
from contextlib import contextmanager

import pytest
import torch

import liger_models
from liger_models.commands.main import COMMANDS, main
from liger_models.saving import save_config
from liger_models.training import small_models
from liger_models.weights.reading import INDEX_FILE
from tests.tiny import TINY
from tests.weights.files import edit_json
from tests.weights.transport import httpx

REPO = "maker/model"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    config, processor = small_models.fit_to_texts("llama", ["the cat sees a dog"])
    folder = tmp_path_factory.mktemp("whole")
    liger_models.from_config(config, device="cpu").save_pretrained(folder, max_shard_size="800KB")
    processor.save_pretrained(folder)
    return folder


@pytest.fixture
def folder(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "model")


@pytest.fixture
def failure(capsys, monkeypatch, tmp_path):
    """(command, model) -> the one error that it prints."""
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "")  # so that `main` leaves nothing behind
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gc, "collect", lambda: 0)
    (tmp_path / "data.jsonl").write_text('{"text": "the cat sees a dog"}\n')
    data = ["--dataset", "data.jsonl"]
    more = {"train": data, "eval": data, "generate": ["--prompt", "the"], "verify": ["--text", "the cat"]}
    more["export"] = [*data, "--output-dir", "exported"]

    def run(command, model):
        assert main([command, "--model", str(model), "--device", "cpu", *more[command]]) == 1
        _, message = capsys.readouterr().err.split("error: ", 1)
        return message

    return run


def last_shard(folder):
    return max(folder.glob("*.safetensors"))


def configure(folder, name="config.json", **keys):
    with edit_json(folder / name) as config:
        config.update(keys)


def only(folder, *names):
    for path in folder.iterdir():
        if path.name not in names:
            path.unlink()
    for name in names:
        (folder / name).touch()


CASES = {
    "cut off": (lambda f: os.truncate(last_shard(f), 9999), "00002.safetensors is cut off.*Download"),
    "pointer": (lambda f: last_shard(f).write_text("version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
    "missing": (lambda f: last_shard(f).unlink(), "has no model-00002-of-00002.*download"),
    "outside": (lambda f: configure(f, INDEX_FILE, weight_map={"a": "../a"}), "outside its folder.*beside it"),
    "bin": (lambda f: only(f, "config.json", "tokenizer.json", "pytorch_model.bin"), "pickled.*save_pretrained"),
    "gguf": (lambda f: only(f, "model.gguf"), "only GGUF.*Load the safetensors"),
    "awq": (lambda f: configure(f, quantization_config={"quant_method": "awq"}), "awq.*unquantised original"),
    "unknown": (lambda f: configure(f, model_type="mamba"), "model: .*'mamba'; supported: llama.*add its family"),
    "epsilon": (lambda f: configure(f, rms_norm_eps=-1), "'rms_norm_eps' must be at least 0"),
    "theta": (lambda f: configure(f, rope_theta=0), "'rope_theta' must be positive"),
    "own theta": (lambda f: configure(f, rope_parameters={"rope_theta": 0}), "'rope_theta'.*must be positive"),
    "factor": (lambda f: configure(f, rope_scaling={"type": "linear", "factor": 0}), "'factor'.*must be positive"),
    "absurd": (lambda f: configure(f, num_hidden_layers=10**12), "num_hidden_layers.*limits of 0 to 1,024"),
}


def assert_refused(model, message, failure):
    with pytest.raises((ValueError, OSError), match=message):
        liger_models.from_hub(model)
    for command in COMMANDS:
        assert re.search(message, failure(command, model)), command


@pytest.mark.parametrize("case", CASES)
def test_a_folder(case, folder, failure, monkeypatch):
    spoil, message = CASES[case]
    spoil(folder)
    monkeypatch.setattr("liger_models.training.loaders.make_loaders", lambda *_: pytest.fail("the data came first"))
    assert_refused(folder, message, failure)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
def test_names_that_are_not_utf8(folder, tmp_path, failure, capsys):
    name, message = os.fsdecode(b"caf\xe9"), r"caf\\xe9.* is not UTF-8"
    data = shutil.copy("data.jsonl", name + ".jsonl")
    train = ["train", "--model", str(folder), "--device", "cpu", "--dataset", data, "--max-steps", "1", "--output-dir"]
    assert main([*train, name]) == 1 and re.search(message, capsys.readouterr().err) and not (tmp_path / name).exists()
    assert main([*train, "run"]) == 0
    assert json.loads((tmp_path / "run" / "settings.json").read_text())["dataset"] == data
    assert_refused(folder.rename(name), message, failure)


def test_a_gguf_file(tmp_path, failure):
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    assert_refused("model.gguf", "GGUF is not read.*safetensors", failure)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("gated", "is gated.*hf auth login"),
        ("misspelt", "Check the spelling"),
        ("unreachable", "cannot be reached.*Check the network"),
        ("missing", CASES["missing"][1]),
    ],
)
def test_a_repository(case, message, hub, folder, failure):
    last_shard(folder).unlink()
    hub.push(REPO + "s" * (case == "misspelt"), folder)
    hub.gated, hub.reachable = {REPO} if case == "gated" else set(), case != "unreachable"
    assert_refused(REPO, message, failure)
    assert not any(name.endswith(".safetensors") for name in hub.downloads)


@pytest.mark.parametrize(("status", "reason"), [(503, None), (429, None), (200, "is not the Hub")])
def test_the_cache_serves_while_the_hub_is_down(status, reason, hub, whole, monkeypatch):
    hub.push(REPO, whole)
    expected = liger_models.from_hub(REPO).state_dict()
    monkeypatch.setattr(hub, "answer", lambda request: httpx.Response(status))
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("it waits to retry"))
    torch.testing.assert_close(liger_models.from_hub(REPO).state_dict(), expected)
    if reason:
        with pytest.raises(ConnectionError, match=reason):
            liger_models.from_hub("maker/other")


def test_a_busy_hub_is_retried_for_a_model_that_is_not_cached(hub, whole, monkeypatch):
    hub.push(REPO, whole)
    answer, busy = hub.answer, [httpx.Response(503), httpx.Response(503)]
    monkeypatch.setattr(hub, "answer", lambda request: busy.pop() if busy else answer(request))
    assert liger_models.from_hub(REPO).name_or_path == REPO and not busy


def test_one_lost_answer_does_not_hide_the_shards(hub, whole, monkeypatch):
    hub.push(REPO, whole)
    answer, lost = hub.answer, [httpx.Response(429)]
    single = "/model.safetensors"
    monkeypatch.setattr(hub, "answer", lambda r: lost.pop() if lost and r.url.path.endswith(single) else answer(r))
    assert liger_models.from_hub(REPO).name_or_path == REPO and not lost


@pytest.mark.parametrize("error", [RuntimeError("CAS service error"), OSError(errno.ENOSPC, "No space left")])
def test_a_failed_download_names_the_cache(error, hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", functools.partial(throw, error))
    with pytest.raises(OSError, match=r"Could not download.*has room; HF_HOME"):
        liger_models.from_hub(REPO)


def test_folders_of_the_hubs_cache(hub, whole, tmp_path):
    commit = hub.push(REPO, whole)
    liger_models.load_tokenizer(REPO)
    cached = tmp_path / "cache" / "models--maker--model"
    with pytest.raises(FileNotFoundError, match="inside its snapshots"):
        liger_models.from_hub(cached)
    copied = shutil.copytree(cached / "snapshots" / commit, tmp_path / "copied", symlinks=True)
    with pytest.raises(FileNotFoundError, match=r"config\.json is a link.*cp -rL"):
        liger_models.from_hub(copied)


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("llama", dict(vocab_size=2**24 + 1), "vocab_size.*16,777,216"),
        ("llama", dict(rms_norm_eps=float("nan")), "rms_norm_eps.*finite"),
        ("llama", dict(rope_theta=10**400), "rope_theta.*beyond"),
        ("llama", dict(rms_norm_eps=10**20), "'rms_norm_eps' cannot be"),
        ("llama", dict(rope_parameters=dict(rope_theta=10**20)), "rope_parameters.rope_theta.*beyond"),
        ("llama", dict(rope_scaling=dict(rope_type="linear", factor=10**400)), "rope_scaling.factor.*beyond"),
        ("llama", dict(rope_scaling=dict(rope_type=["yarn"])), "rope_scaling.rope_type.*a name"),
        ("qwen3_moe", dict(hidden_size=2**17, moe_intermediate_size=2**20, num_experts=99), "parameters, over"),
        ("gemma3", dict(text_config=7), "text_config.*JSON object"),
        ("gemma3", dict(vision_config=dict(num_hidden_layers=10**12)), "vision_config.num_hidden_layers"),
        ("gemma3", dict(vision_config=dict(num_channels=-1)), "num_channels"),
    ],
)
def test_an_absurd_config(name, keys, message):
    with pytest.raises(ValueError, match=message):
        liger_models.from_config(TINY[name] | keys, device="meta")


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("generation_config.json", dict(eos_token_id="</s>"), "eos_token_id.*token id"),
        ("generation_config.json", dict(pad_token_id=[1, 2]), "pad_token_id.*one token id"),
        ("tokenizer_config.json", dict(added_tokens_decoder=["<s>"]), "wrong type"),
        ("tokenizer_config.json", dict(chat_template=[{"name": "default"}]), "must be text"),
    ],
)
def test_a_value_of_the_wrong_type(name, keys, message, folder, failure):
    (folder / "chat_template.jinja").unlink()
    configure(folder, name, **keys)
    assert re.search(message, failure("generate", folder))


def test_a_vocabulary_with_a_byte_order_mark(folder, whole):
    (folder / "tokenizer.json").write_bytes(b"\xef\xbb\xbf" + (whole / "tokenizer.json").read_bytes())
    assert liger_models.load_tokenizer(folder).encode("a cat") == liger_models.load_tokenizer(whole).encode("a cat")


def test_a_vocabulary_on_which_the_tokenizers_library_panics(folder):
    with edit_json(folder / "tokenizer.json") as content:
        content["normalizer"] = {"type": "Precompiled", "precompiled_charsmap": None}
    with pytest.raises(ValueError, match=r"Cannot read .*tokenizer\.json"):
        liger_models.load_tokenizer(folder)


def test_an_adapter_of_absurd_rank(tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 10**20}))
    with pytest.raises(ValueError, match="up to 131,072"):
        liger_models.from_hub(tmp_path)


def throw(error, *_, **__):
    raise error


@pytest.mark.parametrize("command", COMMANDS)
def test_running_out_of_memory_names_the_commands_own_flags(command, whole, failure, monkeypatch, capsys):
    with pytest.raises(RuntimeError) as on_host:
        torch.empty(2**60, dtype=torch.uint8)
    wrapped = ValueError("transformers cannot load it")
    wrapped.__cause__ = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
    with pytest.raises(SystemExit):
        main([command, "--help"])
    flags = set(re.findall(r"--[\w-]+", capsys.readouterr().out))
    for error in wrapped, RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), on_host.value:
        monkeypatch.setattr("liger_models.weights.filling.fill", functools.partial(throw, error))
        message = failure(command, whole)
        assert message.startswith(f"The {'host' if error is on_host.value else 'GPU'} ran out of memory")
        assert set() < set(re.findall(r"--[\w-]+", message)) <= flags


def test_a_bug_keeps_its_traceback(whole, failure, monkeypatch):
    monkeypatch.setattr("liger_models.weights.filling.fill", functools.partial(throw, RuntimeError("a bug")))
    with pytest.raises(RuntimeError, match="a bug"):
        failure("generate", whole)


@contextmanager
def files_of_at_most(size):
    """The system itself then fails each write partway, as on a full disk."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_changes_no_file(folder, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # an import would leave a cut-off file
    model, tokenizer = liger_models.from_config(folder, device="cpu"), liger_models.load_tokenizer(folder)
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    for save in model.save_pretrained, tokenizer.save_pretrained, functools.partial(save_config, model):
        with pytest.raises(OSError, match=r"Could not save.*unchanged"), files_of_at_most(200):
            save(folder)
        assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


def test_a_mac_computes_on_its_cpu_by_default(whole, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    assert liger_models.from_hub(whole).device.type == "cpu"
