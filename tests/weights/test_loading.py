import json
import shutil

import pytest
import torch
import transformers

from liger_models import from_config, from_hub
from liger_models.loading import check_weights, load_config, load_weights
from liger_models.weights import reading
from tests.tiny import TINY
from tests.weights.files import assert_same_weights, edit_json, edit_tensors

EMBEDDING, NORM = "model.embed_tokens.weight", "model.norm.weight"


@pytest.fixture
def sharded(written, tmp_path):
    """(folder, the shards' paths, transformers' model)"""
    folder, (_, oracle) = tmp_path / "sharded", written("llama")
    oracle.save_pretrained(folder, max_shard_size="80KB")
    shards = sorted(folder.glob("*.safetensors"))
    assert len(shards) > 2
    return folder, shards, oracle


def test_only_the_needed_files_are_downloaded(hub, sharded):
    folder, shards, oracle = sharded
    (folder / "original").mkdir()
    for stray in ("original/model.safetensors", "consolidated.safetensors", "pytorch_model.bin"):
        (folder / stray).write_bytes(b"not for us")
    commit = hub.push("maker/model", folder)

    assert load_config("maker/model").model_type == "llama"
    assert all(parameter.is_meta for parameter in from_hub("maker/model", device="meta").parameters())
    assert hub.downloads == {"config.json", "generation_config.json"}

    model = from_hub("maker/model")
    assert_same_weights(model, oracle)
    assert hub.downloads == {"config.json", "generation_config.json", reading.INDEX_FILE, *(s.name for s in shards)}
    assert (model.name_or_path, model.revision, model.training) == ("maker/model", commit, False)

    hub.reachable = False
    assert_same_weights(from_hub("maker/model"), oracle)


def test_one_shard_is_mapped_at_a_time(sharded, monkeypatch):
    alive, most = set(), []

    class Tracked:
        def __init__(self, path, framework, safe_open=reading.safe_open):
            self.file = safe_open(path, framework)
            alive.add(id(self))

        def __getattr__(self, name):
            most.append(len(alive))
            return getattr(self.file, name)

        def __del__(self):
            alive.remove(id(self))

    monkeypatch.setattr(reading, "safe_open", Tracked)
    model = from_hub(sharded[0])
    assert max(most) == 1
    assert not alive
    for shard in sharded[1]:
        with shard.open("rb+") as file:  # in place, which a tensor that still mapped the file would see
            file.write(bytes(shard.stat().st_size))
    assert_same_weights(model, sharded[2])


@pytest.mark.parametrize("in_config", ["float16", None, "auto"])
def test_dtypes(checkpoint, in_config):
    folder, _ = checkpoint("llama")
    with edit_tensors(folder) as tensors:
        tensors.update({key: tensor.half() for key, tensor in tensors.items()})
    with edit_json(folder / "config.json") as config:
        config["dtype"] = in_config
    assert from_hub(folder, device="cpu").dtype == torch.float32
    assert from_hub(folder, dtype="bfloat16").dtype == torch.bfloat16
    assert from_hub(folder, dtype=torch.float64, device="cpu").dtype == torch.float64
    assert from_hub(folder, device="meta").dtype == (torch.float16 if in_config == "float16" else torch.float32)
    assert_same_weights(from_hub(folder, dtype="auto"), tensors)


def test_a_bad_stored_dtype_is_blamed_on_the_config_where_it_is_needed(checkpoint):
    folder, _ = checkpoint("llama")
    with edit_json(folder / "config.json") as config:
        config["dtype"] = "bf16"
    with pytest.raises(ValueError, match=r"config\.json of .* 'bf16'\. Change it to bfloat16"):
        from_hub(folder, device="meta")
    assert from_hub(folder, device="meta", dtype="float16").dtype == torch.float16


@pytest.mark.gpu
def test_a_gpu_and_the_checkpoints_dtype_are_the_defaults(checkpoint):
    folder, _ = checkpoint("llama")
    with edit_json(folder / "config.json") as config:
        config["dtype"] = "bfloat16"
    assert {(p.device.type, p.dtype) for p in from_hub(folder).parameters()} == {("cuda", torch.bfloat16)}


def test_hunyuans_router_is_not_rounded(written):
    folder, oracle = written("hunyuan_v1_moe")
    name = "model.layers.0.mlp.gate.wg.weight"
    assert torch.equal(from_hub(folder, dtype="bfloat16", device="cpu").state_dict()[name], oracle.state_dict()[name])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "bf16"}, "dtype must be bfloat16"),
        ({"dtype": torch.int8}, "dtype must be bfloat16"),
        ({"device": "gpu"}, "no device 'gpu'"),
        ({"device": "cuda:99"}, "no device cuda:99"),
    ],
)
def test_bad_arguments(written, options, message):
    with pytest.raises(ValueError, match=message):
        from_hub(written("llama")[0], **options)


def test_from_config_takes_a_file_a_folder_or_a_dict(checkpoint):
    folder, oracle = checkpoint("qwen3")
    (folder / "model.safetensors").unlink()
    models = []
    for config in (folder, str(folder / "config.json"), TINY["qwen3"], load_config(folder)):
        torch.manual_seed(0)
        models.append(from_config(config))
        assert_same_weights(models[-1], models[0])
    assert models[0].state_dict().keys() == oracle.state_dict().keys()
    assert from_config(folder, device="meta").device.type == "meta"
    with pytest.raises(ValueError, match="not a Qwen3Config"):
        from_config(oracle.config)


def test_the_generation_config_is_kept(checkpoint, tmp_path):
    folder, _ = checkpoint("llama")
    settings = {"eos_token_id": [2, 7], "do_sample": True, "temperature": 0.6}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    assert from_config(folder).generation_config == settings
    from_hub(folder).save_pretrained(tmp_path / "saved")
    assert json.loads((tmp_path / "saved/generation_config.json").read_text()) == settings
    (folder / "generation_config.json").unlink()
    assert from_hub(folder).generation_config["eos_token_id"] == 2


@pytest.mark.parametrize("stored", [[EMBEDDING], ["lm_head.weight"], [EMBEDDING, "lm_head.weight"]])
def test_tied_weights_stay_one_tensor(checkpoint, stored):
    folder, oracle = checkpoint("qwen3")
    with edit_tensors(folder) as tensors:
        embedding = tensors.pop(EMBEDDING)
        tensors.update({key: embedding.clone() for key in stored})
    model = from_hub(folder, device="meta")
    load_weights(model, folder)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert_same_weights(model, oracle)


@pytest.mark.parametrize("name", ["llama", "internvl"])
def test_a_different_head_unties_the_model(checkpoint, tmp_path, name):
    folder, oracle = checkpoint(name)
    with edit_json(folder / "config.json") as config:
        config["tie_word_embeddings"] = True
    with pytest.warns(UserWarning, match="The model is untied"):
        model = from_hub(folder)
    assert_same_weights(model, oracle)
    model.save_pretrained(tmp_path / "saved")
    assert not transformers.AutoConfig.from_pretrained(tmp_path / "saved").tie_word_embeddings
    assert_same_weights(from_hub(tmp_path / "saved"), oracle)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({NORM: None}, f"missing: {NORM}"),
        ({"lm_head.weight": None}, "missing: lm_head.weight"),
        ({"score.weight": torch.ones(2)}, "unexpected: score.weight"),
        ({NORM: torch.ones(1)}, rf"misshapen: {NORM} is \[1\], not \[48\]"),  # which would broadcast
        ({NORM: torch.ones(48, dtype=torch.int8)}, f"not floating point: {NORM} is I8"),
        ({NORM: torch.ones(48).to(torch.float8_e4m3fn)}, f"{NORM} is F8_E4M3"),
        ({f"extra.{i}": torch.ones(1) for i in range(8)}, "extra.4; and 3 more"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named_before_any_is_loaded(checkpoint, changes, message):
    folder, _ = checkpoint("llama")
    with edit_tensors(folder) as tensors:
        for key, tensor in changes.items():
            tensors.pop(key) if tensor is None else tensors.update({key: tensor})
    model = from_hub(folder, device="meta")
    with pytest.raises(ValueError, match=message):
        load_weights(model, folder)
    assert all(parameter.is_meta for parameter in model.parameters())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-1], "is cut off"),
        (lambda content: content[:20], "is cut off"),
        (lambda content: b"", "is cut off"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "is a Git LFS pointer"),
    ],
)
def test_a_damaged_shard(sharded, damage, message):
    folder, shards, _ = sharded
    shards[1].write_bytes(damage(shards[1].read_bytes()))
    with pytest.raises(OSError, match=f"{shards[1].name} {message}"):
        from_hub(folder)


def test_a_missing_or_repeated_shard(sharded):
    folder, shards, _ = sharded
    shards[1].unlink()
    with pytest.raises(FileNotFoundError, match=f"has no {shards[1].name}"):
        from_hub(folder)
    shutil.copy(shards[0], shards[1])
    with pytest.raises(ValueError, match="in an earlier shard too"):
        from_hub(folder)


@pytest.mark.parametrize("target", ["../outside.safetensors", "{}/outside.safetensors", r"..\outside.safetensors", 7])
def test_a_bad_index(sharded, tmp_path, target):
    folder, shards, _ = sharded
    shutil.copy(shards[0], tmp_path / "outside.safetensors")
    with edit_json(folder / reading.INDEX_FILE) as index:
        index["weight_map"][NORM] = target if target == 7 else target.format(tmp_path)
    with pytest.raises(ValueError, match="needs a weight_map" if target == 7 else "points outside its folder"):
        from_hub(folder)


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["config.json", "pytorch_model.bin"], "only pickled weights"),
        (["config.json", "quantize_config.json", "gptq_model-4bit-128g.safetensors"], "with GPTQ.*unquantised"),
        (["config.json", "quant_config.json", "pytorch_model.bin"], "with AWQ.*unquantised"),
        (["config.json", *(f"model-0000{n}-of-00002.safetensors" for n in "12")], "no .*index.json.*00001-of.* 1 more"),
        (["model-Q4_K_M.gguf"], "only GGUF"),
        (["config.json", "training_args.bin"], "has no model.safetensors"),
        (["README.md"], "has no config.json"),
    ],
)
def test_other_formats(hub, tmp_path, files, message, remote):
    (folder := tmp_path / "model").mkdir()
    for name in files:
        (folder / name).write_text(json.dumps(TINY["llama"]))
    hub.push("maker/model", folder)
    with pytest.raises(OSError, match=message):
        from_hub("maker/model" if remote else folder)
    assert hub.downloads <= {"config.json"}


@pytest.mark.parametrize("method", ["awq", "gptq", "bitsandbytes", "fp8", None])
def test_other_quantisations_are_refused_before_any_download(hub, checkpoint, method):
    folder, _ = checkpoint("llama")
    with edit_json(folder / "config.json") as config:
        config["quantization_config"] = {"quant_method": method, "bits": 4}
    hub.push("maker/model", folder)
    with pytest.raises(ValueError, match=f"quantised with {method or 'an unnamed'}.*unquantised original"):
        from_hub("maker/model")
    assert hub.downloads == {"config.json"}


def test_gptq_or_awq_is_known_by_its_tensors(checkpoint):
    folder, _ = checkpoint("llama")
    with edit_tensors(folder) as tensors:
        tensors["model.layers.0.mlp.up_proj.qweight"] = tensors.pop("model.layers.0.mlp.up_proj.weight").int()
    for read in check_weights, from_hub:
        with pytest.raises(ValueError, match=r"GPTQ or AWQ.*up_proj\.qweight.*unquantised original"):
            read(folder)


@pytest.mark.hub
def test_a_real_checkpoint_by_its_hub_id():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = from_hub(name, dtype="auto")
    assert model.dtype == torch.bfloat16
    assert_same_weights(model, transformers.AutoModelForCausalLM.from_pretrained(name))
