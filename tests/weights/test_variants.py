"""PEFT's variants of LoRA, with PEFT as the oracle: logits, gradients, files in both directions, and merging."""

import peft
import pytest
import torch
from safetensors.torch import load_file

from liger_models import add_lora, from_hub, merge_lora
from liger_models.loading import load_weights, open_merged
from liger_models.lora import adapters_off, quantize_base
from liger_models.lora.vocabulary import resize_token_embeddings
from liger_models.weights.reading import CPU
from tests.tiny import IDS, build
from tests.weights.adapters import CONFIG, WEIGHTS
from tests.weights.files import assert_same_logits, edit_json, in_transformers, logits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

QUERY, TABLES = ["q_proj"], ["embed_tokens", "lm_head"]
NEW = [101, 102, 103]
# The checkpoint, LoraConfig's arguments, and the size that the vocabulary is given first. qwen3 and gemma3 are tied.
CASES = {
    "rslora": ("llama", dict(target_modules=["q_proj", "up_proj"], use_rslora=True), None),
    "rslora-experts": ("qwen3_moe", dict(target_modules="all-linear", use_rslora=True), None),
    "dora-biases": ("llama-biased-tied", dict(target_modules="all-linear", use_dora=True), None),
    "dora-joined": ("phi3", dict(target_modules="all-linear", use_dora=True, use_rslora=True), None),
    "dora-tables": ("gemma3_text", dict(target_modules=TABLES, use_dora=True), None),
    "dora-vision": ("internvl", dict(target_modules="all-linear", use_dora=True), None),
    "embedding": ("qwen3", dict(target_modules=["embed_tokens", *QUERY]), None),
    "embedding-vision": ("gemma3", dict(target_modules=[*TABLES, *QUERY]), None),
    "saved": ("llama", dict(target_modules=["q_proj", "up_proj"], modules_to_save=["lm_head", "norm", "1.mlp"]), None),
    "saved-head-unties": ("qwen3", dict(target_modules=QUERY, modules_to_save=["lm_head"]), None),
    "saved-embedding-unties": ("qwen3", dict(target_modules=QUERY, modules_to_save=["embed_tokens"]), None),
    "saved-tied": ("qwen3", dict(target_modules=QUERY, modules_to_save=["lm_head"], ensure_weight_tying=True), None),
    "saved-vision": ("gemma3", dict(target_modules=QUERY, modules_to_save=[*TABLES, "multi_modal_projector"]), None),
    "rows-under-a-tied-adapter": ("qwen3", dict(target_modules=["lm_head"], trainable_token_indices=[9, 25]), None),
    "rows-in-a-tied-head": ("qwen3", dict(target_modules=QUERY, trainable_token_indices={"lm_head": [9]}), None),
    "grown-rows": ("qwen3", dict(target_modules=QUERY, trainable_token_indices=NEW), 104),
    "grown-saved": ("qwen3", dict(target_modules=QUERY, modules_to_save=TABLES), 104),
    "grown-vision": ("gemma3", dict(target_modules=QUERY, trainable_token_indices=NEW), 104),
    "grown-frozen": ("gemma3_text", dict(target_modules=QUERY, trainable_token_indices=[]), 104),
    "grown-adapted": ("llama", dict(target_modules=TABLES), 104),
    "shrunk-as-trl": (
        "llama",
        dict(target_modules=QUERY, trainable_token_indices={"embed_tokens": [9]}, modules_to_save=["lm_head"]),
        98,
    ),
}
QUICK = {"dora-biases", "dora-tables", "embedding", "saved", "saved-tied", "grown-rows", "grown-adapted"}
QUICK |= {"shrunk-as-trl", "rslora-experts", "rows-under-a-tied-adapter", "saved-head-unties"}
EVERY = [pytest.param(case, marks=() if case in QUICK else pytest.mark.slow) for case in CASES]


@torch.no_grad()
def moved(model):
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.05 * torch.randn(parameter.shape, generator=generator).to(parameter)
    return model.eval()


def in_transformers_with(base, size):
    model = in_transformers(base)
    if size:
        model.resize_token_embeddings(size, mean_resizing=False)
    return model


def ours(base, options, size, **load):
    model = from_hub(base, **{"device": "cpu"} | load)
    resize_token_embeddings(model, size)
    return add_lora(model, 3, 5, **options)


def take_a_step(model):
    """Equal logits after a large step show that every gradient is equal, whatever its name."""
    before = logits(model)
    model(input_ids=IDS, labels=IDS).loss.backward()
    torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.5).step()
    assert (logits(model) - before).norm() > 1e-2 * before.norm()


@pytest.mark.parametrize("case", EVERY)
def test_an_adapter_from_peft(case, written, tmp_path):
    name, options, size = CASES[case]
    config = peft.LoraConfig(r=3, lora_alpha=5, **{key: value for key, value in options.items() if value})
    theirs = moved(peft.get_peft_model(in_transformers_with(written(name)[0], size), config))
    theirs.save_pretrained(tmp_path / "theirs")
    model = from_hub(tmp_path / "theirs", device="cpu")
    assert_same_logits(model, theirs)
    if size is None:
        with adapters_off(model):
            assert torch.equal(logits(model), logits(from_hub(written(name)[0], device="cpu")))
    take_a_step(model), take_a_step(theirs)
    assert_same_logits(model, theirs)
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(from_hub(tmp_path / "again", device="cpu")), logits(model))


@pytest.mark.parametrize("case", EVERY)
def test_our_adapter_in_peft_and_merged(case, written, tmp_path):
    name, options, size = CASES[case]
    base = written(name)[0]
    model = ours(base, options, size)
    start = logits(model)
    moved(model).save_pretrained(tmp_path / "adapter")
    with adapters_off(model):
        torch.testing.assert_close(logits(model), start)
    theirs = peft.PeftModel.from_pretrained(in_transformers_with(base, size), tmp_path / "adapter")
    assert_same_logits(model, theirs)
    assert torch.equal(logits(from_hub(tmp_path / "adapter", device="cpu")), logits(model))

    merge_lora(model).save_pretrained(tmp_path / "merged")
    assert_same_logits(in_transformers(tmp_path / "merged"), theirs)
    lazy = open_merged(tmp_path / "adapter")
    assert lazy.model.config == model.config
    torch.testing.assert_close(in_pieces(lazy.tensors), dict(model.named_parameters()))


def in_pieces(tensors, rows=37):
    return {
        name: torch.cat([x.read(CPU, torch.float32, start, start + rows) for start in range(0, x.shape[0], rows)])
        for name, x in tensors.items()
    }


@pytest.mark.parametrize("case", ["dora-tables", "saved", "saved-embedding-unties", "saved-tied", "grown-rows"])
def test_an_adapter_made_on_the_meta_device_starts_as_the_base(case, written):
    name, options, size = CASES[case]
    model = ours(written(name)[0], options, size, device="meta")
    load_weights(model, written(name)[0], device="cpu")
    torch.testing.assert_close(logits(model), logits(ours(written(name)[0], options, size)))


@pytest.mark.parametrize("name", ["gemma3", "internvl-qwen3_moe", "gpt_oss", "qwen3_moe", "hunyuan_v1_moe"])
def test_all_linear_trains_what_peft_trains(name, written):
    theirs = peft.get_peft_model(in_transformers(written(name)[0]), peft.LoraConfig(r=3, target_modules="all-linear"))
    model = add_lora(from_hub(written(name)[0], device="meta"), 3, target_modules="all-linear")
    sizes = [sorted(p.numel() for p in each.parameters() if p.requires_grad) for each in (model, theirs)]
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize("target", ["o_proj", "lm_head"])
def test_dora_drops_the_inputs_that_peft_drops(target, written, tmp_path):
    base = written("llama-biased-tied")[0]
    model = moved(ours(base, dict(target_modules=[target], use_dora=True, lora_dropout=0.3), None))
    model.save_pretrained(tmp_path)
    losses = []
    for each in model, peft.PeftModel.from_pretrained(in_transformers(base), tmp_path, is_trainable=True):
        torch.manual_seed(0)
        losses.append(each.train()(input_ids=IDS[:1], labels=IDS[:1]).loss)
    torch.testing.assert_close(*losses)
    assert not torch.isclose(losses[0], model.eval()(IDS[:1], labels=IDS[:1]).loss, rtol=1e-4)


def test_dora_on_four_bits_starts_exactly_as_its_base_and_merges(tmp_path):
    build("llama", hidden_size=64, head_dim=16, intermediate_size=64).save_pretrained(tmp_path / "base")
    load = dict(dtype="bfloat16", load_in_4bit=True)
    model = add_lora(from_hub(tmp_path / "base", device="meta", **load), 3, use_dora=True)
    load_weights(model, tmp_path / "base", device="cpu")
    assert torch.equal(logits(model), logits(from_hub(tmp_path / "base", device="cpu", **load)))

    model = moved(add_lora(quantize_base(from_hub(tmp_path / "base", device="cpu")), 3, use_dora=True))
    model.save_pretrained(tmp_path / "adapter")
    expected, lazy = logits(model), open_merged(tmp_path / "adapter")
    torch.testing.assert_close(logits(merge_lora(model)), expected)
    torch.testing.assert_close(in_pieces(lazy.tensors), dict(model.named_parameters()))
    assert lazy.tensors["lm_head.weight"] is lazy.base["lm_head.weight"]


def test_new_rows_alone_are_saved_and_start_as_the_mean(written, tmp_path):
    model = from_hub(written("llama")[0], device="cpu")
    mean = model.lm_head.weight.mean(0)
    assert resize_token_embeddings(model, 102, pad_to_multiple_of=8).num_embeddings == 104
    torch.testing.assert_close(model.lm_head.weight[101:], mean.expand(3, -1))
    add_lora(model, 2).save_pretrained(tmp_path)
    assert model.lora.trainable_token_indices == tuple(NEW)
    assert all(104 not in tensor.shape for tensor in load_file(tmp_path / WEIGHTS).values())
    with pytest.raises(ValueError, match="Resize it first"):
        resize_token_embeddings(model, 105)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("qwen3_moe", dict(use_dora=True), "DoRA does not apply to experts"),
        ("llama", dict(modules_to_save=["head"]), "modules_to_save has 'head'"),
        ("llama", dict(target_modules=QUERY, modules_to_save=["self_attn"]), "nothing is left to adapt"),
    ],
)
def test_what_is_refused_leaves_the_model_as_it_was(name, options, message):
    model = build(name, device="meta")
    with pytest.raises(ValueError, match=message):
        add_lora(model, **options)
    assert model.lora is None and all(parameter.requires_grad for parameter in model.parameters())


def test_base_model_opens_an_adapter_made_on_bitsandbytes_weights(checkpoint, written, tmp_path):
    packed, original = checkpoint("llama")[0], written("llama")[0]
    model = moved(ours(packed, {}, None))
    model.save_pretrained(tmp_path / "adapter")
    with edit_json(packed / "config.json") as config:
        config["quantization_config"] = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    with pytest.raises(ValueError, match=r"bitsandbytes.* --base-model"):
        from_hub(tmp_path / "adapter")
    opened = from_hub(tmp_path / "adapter", base_model=original, device="cpu")
    assert torch.equal(logits(opened), logits(model))
    opened.save_pretrained(tmp_path / "again")
    assert str(original) in (tmp_path / "again" / CONFIG).read_text()
    with pytest.raises(ValueError, match="only an adapter takes --base-model"):
        from_hub(original, base_model=original)
