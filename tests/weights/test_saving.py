import json
import weakref

import pytest
import torch
from safetensors import SafetensorError

from liger_models import from_config, from_hub
from liger_models.weights import writing
from tests.tiny import TINY
from tests.weights.files import assert_same_logits, assert_same_weights, in_transformers


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("name", ["qwen3", "qwen3_moe", "gemma3"])
def test_transformers_loads_our_shards(written, tmp_path, name):
    model = from_hub(written(name)[0])
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 2
    assert index["metadata"]["total_size"] == sum(parameter.nbytes for parameter in model.parameters())
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
    assert_same_logits(model, in_transformers(tmp_path))
    assert_same_weights(from_hub(tmp_path), model)


def test_one_shard_is_in_host_memory_at_a_time(written, tmp_path, monkeypatch):
    earlier, sizes = [], []

    def save_file(tensors, *args, real=writing.save_file, **kwargs):
        assert all(reference() is None for reference in earlier)
        earlier.extend(weakref.ref(tensor) for tensor in tensors.values())
        sizes.append(sum(tensor.nbytes for tensor in tensors.values()))
        real(tensors, *args, **kwargs)

    monkeypatch.setattr(writing, "save_file", save_file)
    from_hub(written("qwen3_moe")[0]).save_pretrained(tmp_path, max_shard_size=20_000)
    assert len(sizes) > 5
    assert max(sizes) <= 20_000  # though a layer's stack of experts is larger


def test_saving_over_the_source_removes_only_what_is_stale(checkpoint):
    folder, _ = checkpoint("llama")
    model = from_hub(folder)
    (folder / "tokenizer.json").write_text("{}")
    (folder / "adapter_config.json").write_text("{}")
    (folder / ".partial-save").mkdir()
    (folder / ".partial-save/0").write_text("left by a killed save")
    for size in ("30KB", "100KB", "1GB"):
        model.lm_head.weight.data.add_(1)
        model.save_pretrained(folder, max_shard_size=size)
        assert_same_weights(from_hub(folder), model)
        model = from_hub(folder)
    assert set(contents(folder)) == {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json"}


@pytest.mark.parametrize(
    ("failure", "raised"), [(SafetensorError("No space left"), OSError), (KeyboardInterrupt(), KeyboardInterrupt)]
)
def test_a_failed_save_leaves_the_earlier_one_whole(tmp_path, monkeypatch, failure, raised):
    from_config(TINY["llama"]).save_pretrained(tmp_path, max_shard_size="50KB")
    before, calls = contents(tmp_path), []

    def fail_on_the_third(*args, real=writing.save_file, **kwargs):
        real(*args, **kwargs)
        calls.append(None)
        if len(calls) == 3:
            raise failure

    monkeypatch.setattr(writing, "save_file", fail_on_the_third)
    with pytest.raises(raised):
        from_config(TINY["llama"]).save_pretrained(tmp_path, max_shard_size="50KB")
    assert contents(tmp_path) == before


def test_a_save_cut_short_among_its_renames_never_loads_as_a_mix(tmp_path, monkeypatch):
    from_config(TINY["llama"]).save_pretrained(tmp_path, max_shard_size="50KB")

    def replace(path, target, real=writing.Path.replace):
        if path.name.startswith("model-00002"):
            raise KeyboardInterrupt
        return real(path, target)

    monkeypatch.setattr(writing.Path, "replace", replace)
    with pytest.raises(KeyboardInterrupt):
        from_config(TINY["llama"]).save_pretrained(tmp_path, max_shard_size="50KB")
    with pytest.raises(FileNotFoundError, match=r"has no model\.safetensors"):
        from_hub(tmp_path)


def test_a_state_dict_stands_in_for_the_models(written, tmp_path):
    folder, oracle = written("qwen3")
    model, state = from_hub(folder, dtype="bfloat16"), oracle.state_dict()
    model.save_pretrained(tmp_path)
    assert in_transformers(tmp_path).dtype == torch.bfloat16
    from_hub(folder, dtype="bfloat16", device="meta").save_pretrained(tmp_path, state_dict=state)
    assert_same_weights(in_transformers(tmp_path), oracle)
    state["module.norm.weight"] = state.pop("model.norm.weight")
    with pytest.raises(ValueError, match=r"missing: model\.norm\.weight\n  unexpected: module\.norm\.weight"):
        model.save_pretrained(tmp_path, state_dict=state)


def test_what_cannot_be_saved(tmp_path):
    with pytest.raises(ValueError, match="meta device"):
        from_config(TINY["llama"], device="meta").save_pretrained(tmp_path)
    model = from_config(TINY["llama"])
    for size in ("large", 0, -1):
        with pytest.raises(ValueError, match="max_shard_size"):
            model.save_pretrained(tmp_path, max_shard_size=size)
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="Could not save to"):
        model.save_pretrained(tmp_path / "file")


def test_sizes():
    assert [writing.parse_size(size) for size in (7, "5GB", "1.5 kb", "2MiB")] == [7, 5 * 10**9, 1500, 2**21]
