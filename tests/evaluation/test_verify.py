"""`verify` passes what is right, in every family and dtype, and finds what is wrong where it is."""

import json
import shutil
import sys
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

import liger_models
from liger_models.evaluation import oracle, verification, verify
from liger_models.generation.passes import DecodeStep
from liger_models.tokenizer import Tokenizer
from liger_models.training.small_models import SMALL

QUICK = dict(max_length=48, max_new_tokens=4)


def plant(monkeypatch, fault):
    """Applies `fault` to our model, and not to the checkpoint that transformers reads."""

    @torch.no_grad()
    def load(*args, **options):
        fault(model := liger_models.from_hub(*args, **options))
        return model

    monkeypatch.setattr(verification, "from_hub", load)


def edited(folder, tmp_path, edit):
    copy = shutil.copytree(folder, tmp_path / "edited")
    edit(config := json.loads((copy / "config.json").read_text()))
    (copy / "config.json").write_text(json.dumps(config))
    return copy


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", SMALL)
def test_every_family_passes(family, dtype, checkpoint):
    verdict = verify(checkpoint(family), dtype=dtype, **QUICK)
    assert verdict and verdict.first_departure is None, str(verdict)
    samples = ["text", "image"] if SMALL[family].outer else ["text"]
    expected = {f"{sample}: {what}" for sample in samples for what in ("layers", "logits", "loss", "greedy")}
    assert {check.name for check in verdict.checks} >= expected | {"token ids", "chat token ids"}


def test_the_command_passes_an_adapter_in_float16(command, adapter):
    printed = command("verify", "--model", adapter, "--dtype", "float16", "--text", "One, two, three.").out
    assert "in float16" in printed and printed.endswith("PASS: the two libraries agree.\n")


@pytest.mark.parametrize(("dtype", "factor"), [("float32", 1.01), ("bfloat16", 1.3)])
@pytest.mark.parametrize(
    ("family", "parameter", "place"),
    [
        ("llama", "model.layers.1.self_attn.k_proj.weight", "model.layers.1"),
        ("llama", "model.norm.weight", "the final norm or the head"),
        ("qwen3_moe", "model.layers.0.mlp.experts.down_proj", "model.layers.0"),
        ("gemma3_vision", "model.vision_tower.encoder.layers.1.mlp.fc1.weight", "model.vision_tower.encoder.layers.1"),
        (
            "internvl",
            "model.multi_modal_projector.linear_2.weight",
            "the embeddings that enter model.language_model.layers.0",
        ),
    ],
)
def test_a_planted_fault_is_found_in_its_layer(family, parameter, place, dtype, factor, checkpoint, monkeypatch):
    plant(monkeypatch, lambda model: model.get_parameter(parameter).mul_(factor))
    verdict = verify(checkpoint(family), dtype=dtype, **QUICK)
    assert not verdict and verdict.first_departure == place, str(verdict)


def test_the_default_prompt_passes_the_window_and_a_failure_exits_non_zero(command, checkpoint, monkeypatch):
    plant(monkeypatch, lambda model: object.__setattr__(model.config, "sliding_window", 33))
    printed = command("verify", "--model", checkpoint("gemma3"), "--max-new-tokens", 1, status=1)
    assert "The first departure is in model.layers.0." in printed.out and "289 tokens" in printed.out


def test_faults_in_the_cache_the_tokenizer_and_nan_fail(checkpoint, monkeypatch):
    with monkeypatch.context() as patch:
        step = DecodeStep.__call__
        patch.setattr(DecodeStep, "__call__", lambda self: step(self).roll(1, 1))
        assert verify(checkpoint("llama"), dtype="bfloat16", **QUICK).first_departure == "decoding with the cache"
    with monkeypatch.context() as patch:
        patch.setattr(Tokenizer, "encode", lambda *args, encode=Tokenizer.encode, **kw: encode(*args, **kw)[1:])
        assert "differ in token ids, chat token ids." in verify(checkpoint("llama"), **QUICK).summary
    plant(monkeypatch, lambda model: model.model.layers[1].mlp.up_proj.weight[0].fill_(torch.nan))
    assert verify(checkpoint("llama"), **QUICK).first_departure == "model.layers.1"


def test_a_template_may_print_the_time(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "dated")
    (folder / "chat_template.jinja").write_text("{{ strftime_now('%S.%f') }}")
    assert (verdict := verify(folder, **QUICK)), str(verdict)


def test_parting_at_a_near_tie_passes_in_16_bits(checkpoint, tmp_path):
    """The head's rows come in pairs that differ by less than bfloat16 logits can show."""
    folder = edited(checkpoint("llama"), tmp_path, lambda config: config.update(tie_word_embeddings=False))
    tensors = load_file(folder / "model.safetensors")
    head = tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    head[1::2] = head[:-1:2]
    head[1::2, 0] += 1e-3
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    verdict = verify(folder, dtype="bfloat16", max_length=16)
    assert verdict and "at a near tie" in str(verdict), str(verdict)


def flat_theta(config):
    config.pop("rope_parameters", None)
    config["rope_theta"] = 100.0


@pytest.mark.parametrize(
    ("family", "edit", "key"),
    [
        ("gemma3_vision", lambda c: c["text_config"].update(final_logit_softcapping=2.0), "final_logit_softcapping"),
        ("gpt_oss", lambda c: c.update(swiglu_limit=0.5), "swiglu_limit"),
        ("olmo3", flat_theta, "rope_theta"),
        ("hunyuan", lambda c: c.update(attention_head_dim=c.pop("head_dim")), "head_dim"),
    ],
)
def test_where_transformers_is_known_to_depart_it_is_corrected_openly(family, edit, key, checkpoint, tmp_path):
    verdict = verify(edited(checkpoint(family), tmp_path, edit), **QUICK)
    assert verdict and any(key in note for note in verdict.notes), str(verdict)


@pytest.mark.parametrize("method", ["mxfp4", "fp8"])
def test_quantised_checkpoints(method, checkpoint, tmp_path):
    keys = dict(quant_method=method) | (dict(weight_block_size=[64, 64]) if method == "fp8" else {})
    family = "qwen3" if method == "fp8" else "gpt_oss"
    folder = edited(checkpoint(family), tmp_path, lambda config: config.update(quantization_config=keys))
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in list(tensors.items()):
        if method == "fp8" and name.endswith("_proj.weight"):
            tensors[name] = (tensor * 16).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.rand(len(tensor) // 64, tensor.shape[1] // 64) / 8
        elif method == "mxfp4" and name.endswith("_proj"):
            experts, inputs, outputs = tensors.pop(name).shape
            tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(120, 123, (experts, outputs, inputs // 32), dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for dtype in ("float32", "bfloat16"):
        assert (verdict := verify(folder, dtype=dtype, **QUICK)), str(verdict)


def test_a_checkpoint_that_needs_remote_code_is_refused(command, checkpoint, tmp_path):
    keys = dict(model_type="hunyuan", auto_map={"AutoConfig": "own.Config"})
    folder = edited(checkpoint("hunyuan"), tmp_path, lambda config: config.update(keys))
    (folder / "own.py").write_text("raise SystemExit('this ran')")
    assert "only by running the checkpoint's own code" in command("verify", "--model", folder, status=1).err


def test_our_model_is_gone_before_theirs_is_loaded(checkpoint, monkeypatch):
    weights, alive, load = [], [], oracle.Oracle
    plant(monkeypatch, lambda model: weights.extend(map(weakref.ref, model.parameters())))
    monkeypatch.setattr(oracle, "Oracle", lambda *args: alive.extend(w() is not None for w in weights) or load(*args))
    assert verify(checkpoint("gpt_oss"), **QUICK) and alive and not any(alive)


def test_without_transformers_it_names_the_extra(command, checkpoint, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.delitem(sys.modules, oracle.__name__)
    monkeypatch.delattr("liger_models.evaluation.oracle")
    assert 'pip install ".[verify]"' in command("verify", "--model", checkpoint("llama"), status=1).err
