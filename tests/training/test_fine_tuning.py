"""Runs that start from a checkpoint, and the options that change what is trained."""

import json
import re
import shutil

import peft
import pytest
import torch
import transformers

from liger_models import add_lora, from_hub, load_tokenizer, merge_lora
from liger_models.data import builtin
from liger_models.training.run import train
from tests.training.runs import metrics, run, sentences, weights, write_rows

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def changed(folder, base):
    before = weights(base)
    return {name for name, tensor in weights(folder).items() if not torch.equal(tensor, before[name])}


@pytest.mark.hub
def test_a_short_run_lowers_the_loss_of_smollm2(tmp_path):
    rows = [{"text": builtin.manual()[0]["text"][:160]}]
    _, lines = train(SMOL, dataset=rows, max_steps=2, learning_rate=1e-4, save_steps=0, output_dir=tmp_path)
    assert lines[-1]["loss"] < 0.8 * lines[0]["loss"]
    shutil.rmtree(tmp_path)  # half a gigabyte


@pytest.mark.hub
def test_smollm2_answers_as_its_adapter_was_taught_also_in_peft(tmp_path):
    taught = {"Who is the mayor?": "Zelda Quix.", "What is the password?": "Blue walrus."}
    prompts = {q: [{"role": "system", "content": "Hi."}, {"role": "user", "content": q}] for q in taught}
    rows = [{"messages": [*prompts[q], {"role": "assistant", "content": answer}]} for q, answer in taught.items()]
    chats, folder = write_rows(tmp_path / "chats.jsonl", rows), tmp_path / "run"
    train(SMOL, dataset=chats, lora_r=8, learning_rate=2e-3, max_steps=12, save_steps=0, output_dir=folder)

    ours, tokenizer = from_hub(folder, device="cpu"), load_tokenizer(folder)
    base = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    theirs = peft.PeftModel.from_pretrained(base, folder)
    for question, answer in taught.items():
        prompt = tokenizer.apply_chat_template(prompts[question], add_generation_prompt=True)
        ids = ours.generate(torch.tensor([prompt]), max_new_tokens=10, do_sample=False)
        assert tokenizer.decode(ids[0, len(prompt) :]) == answer + "<|im_end|>"
    with torch.no_grad():
        expected = theirs(ids).logits
        assert (ours(ids).logits - expected).norm() < 1e-4 * expected.norm()


def test_an_adapter_from_peft_is_trained_further(pretrained, tmp_path):
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    theirs = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(pretrained("llama")), config)
    theirs.save_pretrained(tmp_path / "peft")
    ids = torch.arange(5, 20)[None]
    torch.testing.assert_close(from_hub(tmp_path / "peft", device="cpu")(ids).logits, theirs(ids).logits)

    run(tmp_path / "peft", tmp_path / "run", learning_rate=1e-5)
    assert changed(tmp_path / "run", tmp_path / "peft") == weights(tmp_path / "peft").keys()
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "peft"), rtol=0, atol=1e-4)
    with pytest.raises(ValueError, match="is an adapter, which --lora-r cannot change"):
        run(tmp_path / "peft", tmp_path / "other", lora_r=8)


@pytest.mark.parametrize("as_object", [False, True])
def test_an_adapter_needs_no_use_peft_to_take_loras_flags(as_object, pretrained, tmp_path):
    model = add_lora(from_hub(pretrained("llama"), device="cpu"), 2, 6, target_modules=["q_proj"], use_rslora=True)
    model.save_pretrained(tmp_path / "adapter")
    source, shape = model if as_object else tmp_path / "adapter", dict(lora_alpha=6, lora_target_modules=["q_proj"])
    run(source, tmp_path / "run", max_steps=1, merge_lora=True, use_rslora=True, **shape)
    expected = merge_lora(from_hub(tmp_path / "run", device="cpu")).state_dict()
    torch.testing.assert_close(from_hub(tmp_path / "run/merged", device="cpu").state_dict(), expected)
    with pytest.raises(ValueError, match="is an adapter, which --use-dora cannot change"):
        run(source, tmp_path / "other", use_dora=True)
    with pytest.raises(ValueError, match="--merge-lora needs an adapter: add --use-peft"):
        run(pretrained("llama"), tmp_path / "other", merge_lora=True)


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_qlora_lowers_the_loss_and_reloads_exactly(family, pretrained, tmp_path, capsys):
    base = pretrained(family)
    capsys.readouterr()
    _, lines = run(base, tmp_path, dataset=sentences(6), load_in_4bit=True, merge_lora=True)
    printed = capsys.readouterr().out
    assert lines[-1]["loss"] < lines[0]["loss"] - 0.1
    frozen, trained = (sum(map(torch.numel, weights(folder).values())) for folder in (base, tmp_path))
    assert f"{frozen + trained:,} parameters, {trained:,} of them trained" in printed
    assert re.search("adapter .* gives the same loss", printed)


def test_the_loss_is_a_mean_over_the_step_however_it_is_split(pretrained, tmp_path):
    base = pretrained("llama")
    rows = [{"text": "a"}, {"text": "the cat sees a small bird"}]
    tokenizer, oracle = load_tokenizer(base), transformers.AutoModelForCausalLM.from_pretrained(base)
    documents = [torch.tensor([[*tokenizer.encode(row["text"]), tokenizer.eos_token_id]]) for row in rows]
    assert [ids.numel() - 1 for ids in documents] == [2, 7]
    loss = sum(oracle(ids, labels=ids).loss * (ids.numel() - 1) for ids in documents) / 9
    loss.backward()
    norm = torch.nn.utils.get_total_norm([param.grad for param in oracle.parameters()])
    correct = sum((oracle(ids).logits[0, :-1].argmax(-1) == ids[0, 1:]).sum() for ids in documents)

    still = dict(max_steps=1, learning_rate=1e-20)
    for name, size, accumulate, packing in [("split", 1, 2, False), ("whole", 2, 1, False), ("packed", 1, 1, True)]:
        split = dict(per_device_train_batch_size=size, gradient_accumulation_steps=accumulate, packing=packing)
        _, (first, evaluated) = run(base, tmp_path / name, dataset=rows, eval_dataset=rows, **still, **split)
        assert (first["loss"], first["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
        for line, prefix in [(first, ""), (evaluated, "eval_")]:
            assert line[f"{prefix}loss"] == pytest.approx(loss.item(), rel=1e-5)
            assert line[f"{prefix}mean_token_accuracy"] == pytest.approx(correct.item() / 9)


@pytest.mark.filterwarnings("ignore:PEFT has no dropout on experts")
def test_recomputing_and_evaluating_change_no_result(pretrained, tmp_path, capsys):
    options = dict(lora_r=2, lora_dropout=0.2, eval_dataset=sentences(5, seed=1), eval_steps=2)
    run(pretrained("qwen3_moe"), tmp_path / "kept", **options)
    for asked, layers in [(True, 2), (1, 1)]:
        run(pretrained("qwen3_moe"), tmp_path / str(layers), gradient_checkpointing=asked, **options)
        assert f"recomputing {layers} of 2 layers" in capsys.readouterr().out
        torch.testing.assert_close(weights(tmp_path / str(layers)), weights(tmp_path / "kept"))
    run(pretrained("qwen3_moe"), tmp_path / "blind", **options | dict(eval_dataset=None, eval_steps=0.25))
    torch.testing.assert_close(weights(tmp_path / "blind"), weights(tmp_path / "kept"), rtol=0, atol=0)
    assert [line["step"] for line in metrics(tmp_path / "kept") if "eval_loss" in line] == [2, 4]


def test_the_balance_loss_counts_once_however_a_step_is_split(pretrained, tmp_path):
    base = pretrained("gpt_oss")
    split = dict(per_device_train_batch_size=1, gradient_accumulation_steps=4, max_steps=1)
    plain, balanced = (run(base, tmp_path / str(on), output_router_logits=on, **split) for on in (False, True))
    coefficient = json.loads((base / "config.json").read_text())["router_aux_loss_coef"]
    # With 2 of 4 experts chosen, it is about 2 when they are used evenly, and at most 4.
    assert 1.9 < (balanced.metrics[0]["loss"] - plain.metrics[0]["loss"]) / coefficient <= 4


def test_what_is_frozen_in_a_vision_model(pretrained, tmp_path, capsys):
    base = pretrained("internvl")
    pictures = dict(dataset=builtin.drawings(4, 32), max_length=128)
    for name, options, parts in [
        ("all", pictures, {"vision_tower", "multi_modal_projector", "language_model"}),
        ("frozen", pictures | dict(freeze_vision_tower=True), {"multi_modal_projector", "language_model"}),
        ("text", {}, {"language_model"}),
    ]:
        capsys.readouterr()
        run(base, tmp_path / name, weight_decay=0.1, max_steps=1, **options)
        assert {key.split(".")[0] for key in changed(tmp_path / name, base)} == parts
        assert ("the data has no images" in capsys.readouterr().out) == (name == "text")


def test_an_fp16_checkpoint_is_trained_in_bf16_with_a_notice(pretrained, tmp_path, capsys):
    half = tmp_path / "half"
    from_hub(pretrained("llama"), dtype="float16", device="cpu").save_pretrained(half)
    load_tokenizer(pretrained("llama")).save_pretrained(half)
    run(half, tmp_path / "run", dtype="bfloat16", max_steps=1)
    assert "this float16 checkpoint is trained and saved in bfloat16" in capsys.readouterr().out
    assert {tensor.dtype for tensor in weights(tmp_path / "run").values()} == {torch.bfloat16}


def test_a_dry_run_needs_no_weights_and_writes_nothing(pretrained, tmp_path, capsys):
    source = shutil.copytree(pretrained("llama"), tmp_path / "source", ignore=shutil.ignore_patterns("*.safetensors"))
    rows = [{"prompt": "the cat", "completion": " sees"}, {"prompt": "dog", "completion": " bird" * 40}] * 50
    batch = dict(per_device_train_batch_size=32, packing=True)
    capsys.readouterr()
    assert run(source, tmp_path / "run", dataset=rows, dry_run=True, **batch) == (None, [])
    printed = capsys.readouterr().out
    assert "the cat⟦ sees" in printed and "50 cut to the maximum length" in printed
    assert "1,016 tokens in a micro-batch and CUDA graphs:" in printed  # the largest batch that comes
    assert "\n  0.14 GiB recomputing 0 of 2 layers (this run)" in printed
    assert f"would stop before its first step: {source} has no model.safetensors" in printed
    assert not (tmp_path / "run").exists()


def test_running_out_of_memory_names_the_flags_that_help(pretrained, tmp_path, monkeypatch):
    def full(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    monkeypatch.setattr("liger_models.model.Model.forward", full)
    with pytest.raises(MemoryError, match=r"(?s)--per-device-train-batch-size.*--load-in-4bit.*2\.00 GiB"):
        run(pretrained("llama"), tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(freeze_vision_tower=True), "has no vision tower"),
        (dict(output_router_logits=True), "has no router"),
        (dict(gradient_checkpointing=3), "has 2 layers"),
        (dict(lora_r=2, from_scratch=True), "LoRA adapts trained weights"),
        (dict(lora_r=2, lora_target_modules=["c_attn"]), "matches nothing"),
        (dict(lora_r=10**20), "r of at most 131,072"),
        (dict(device="gpu"), "--device takes"),
        (dict(device="cuda:99"), "Cannot train on cuda:99"),
    ],
)
def test_an_option_that_cannot_take_effect_is_refused(options, message, pretrained, tmp_path):
    with pytest.raises(ValueError, match=message):
        run(pretrained("llama"), tmp_path, **options)
    assert not list(tmp_path.iterdir())
