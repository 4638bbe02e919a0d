"""A template or an EOS whose tokens the base model lacks, and runs with PEFT's variants of LoRA."""

import shutil

import peft
import pytest
import torch
import torch.distributed as dist
import transformers

from liger_models import from_config, from_hub, load_tokenizer
from liger_models.tokenizer import train_tokenizer
from liger_models.training.settings import TrainSettings
from liger_models.training.tokens import adjust_tokenizer
from tests.chatml_base import CHATML
from tests.families import decoder
from tests.training.runs import WORDS, assert_same_run, metrics, run, sentences, start, wait, weights
from tests.training.task_runs import assert_close_runs
from tests.weights.files import edit_json

ZEPHYR = "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content + eos_token }}\n{% endfor %}"
ZEPHYR += "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
CHATS = [{"messages": [{"role": "user", "content": x}, {"role": "assistant", "content": "the cat"}]} for x in WORDS]
PAIRS = [
    {"prompt": row["messages"][:1], "chosen": row["messages"][1:], "rejected": [{"role": "assistant", "content": "a"}]}
    for row in CHATS
]
NEW = dict(dataset=CHATS, chat_template=CHATML, max_length=64)
VARIANTS = dict(lora_r=2, use_dora=True, use_rslora=True, lora_modules_to_save=["norm"])
METHODS = {
    "full": {},
    "lora": dict(lora_r=2),
    "qlora-variants": VARIANTS | dict(load_in_4bit=True),
    "saved-head": dict(lora_r=2, lora_modules_to_save=["lm_head"]),
    "adapted-tables": dict(lora_r=2, lora_target_modules=["embed_tokens", "lm_head"]),
}


def methods(*quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in METHODS]


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """Without ChatML's tokens. The tied one has spare rows."""
    tokenizer, folders = train_tokenizer([row["text"] for row in sentences()], 300), {}
    for name, spare in ("untied", 0), ("tied", 8):
        sizes = dict(vocab_size=len(tokenizer) + spare, hidden_size=64, head_dim=16, intermediate_size=64)
        keys = dict(num_hidden_layers=1, initializer_range=0.3, tie_word_embeddings=name == "tied")
        folders[name] = tmp_path_factory.mktemp(name)
        tokenizer.save_pretrained(folders[name])
        torch.manual_seed(0)
        from_config(decoder("llama", **sizes, **keys), device="cpu").save_pretrained(folders[name])
    return folders


def resume(folder, step, **options):
    run(None, folder, resume_from_checkpoint=folder / f"checkpoint-{step}", overwrite_output_dir=True, **options)


def gained(base, **settings):
    tokenizer = load_tokenizer(base)
    added = adjust_tokenizer(tokenizer, TrainSettings("a/b", **settings))
    return {tokenizer.decode(token): like for token, like in added.rows.items()}


def test_only_delimiters_are_added_and_a_stop_starts_as_the_old_eos(bases, tmp_path):
    base, eos = bases["untied"], load_tokenizer(bases["untied"]).eos_token_id
    assert gained(base, chat_template=CHATML) == {"<|im_start|>": None, "<|im_end|>": eos}
    assert gained(base, chat_template=CHATML, add_tokens=False) == {}
    assert gained(base, chat_template="<think></think>" + ZEPHYR) == {}
    assert gained(base, chat_template=ZEPHYR, eos_token="<END>") == {"<END>": eos}
    with pytest.raises(ValueError, match="must be a tag"):
        gained(base, eos_token="END")

    source = load_tokenizer(base)  # a model's own added tokens say which of its template's tags are tokens
    assert source.add_tokens(["<|user|>", "<|assistant|>", "<|unused|>", "<|eos|>"], special_tokens=True) == 3
    source.chat_template = "<|text|>" + ZEPHYR
    source.save_pretrained(tmp_path)
    assert gained(base, chat_template_path=str(tmp_path)) == {"<|user|>": None, "<|assistant|>": None}


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("base", "method"),
    [
        ("untied", "lora"),
        ("tied", "full"),
        *(pytest.param(base, name, marks=pytest.mark.slow) for base in ("untied", "tied") for name in [*METHODS][2:]),
    ],
)
def test_chatml_on_a_base_model_gives_replies_that_stop(bases, tmp_path, base, method):
    options = NEW | METHODS[method] | dict(learning_rate=2e-2, max_steps=40, logging_steps=40, save_steps=0)
    options |= dict(lora_r=8) if method != "full" else {}
    run(bases[base], tmp_path, pad_token="<|im_start|>", **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    prompt = tokenizer.apply_chat_template(CHATS[0]["messages"][:1], add_generation_prompt=True, return_tensors="pt")
    model = from_hub(tmp_path, device="cpu", unquantized_base=True)
    assert model.config.vocab_size == max(len(tokenizer), from_hub(bases[base], device="meta").config.vocab_size)
    assert model.generation_config["pad_token_id"] == tokenizer.pad_token_id == len(tokenizer) - 2
    reply = from_hub(tmp_path, device="cpu").generate(prompt["input_ids"], max_new_tokens=12)
    assert tokenizer.decode(reply[0, prompt["input_ids"].shape[1] :]) == "the cat<|im_end|>"
    loader = transformers.AutoModelForCausalLM if method == "full" else peft.AutoPeftModelForCausalLM
    torch.testing.assert_close(loader.from_pretrained(tmp_path)(reply).logits, model(reply).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", methods("full", "qlora-variants"))
def test_dpo_starts_from_its_reference_and_resumes_exactly(bases, tmp_path, method):
    options = NEW | METHODS[method] | dict(task="dpo", dataset=PAIRS, max_steps=3, save_steps=2)
    run(bases["untied"], tmp_path / "whole", **options)
    losses = [line["loss"] for line in metrics(tmp_path / "whole") if "loss" in line]
    assert losses[0] == pytest.approx(0.693147) and losses[2] < 0.69
    shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    resume(tmp_path / "resumed", 2, **options)
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")


def test_other_models_gain_the_tokens_or_are_refused(bases, tmp_path):
    base = bases["tied"]
    run(base, tmp_path / "dpo", task="dpo", ref_model=base, lora_r=2, max_steps=1, **NEW | dict(dataset=PAIRS))
    assert metrics(tmp_path / "dpo")[0]["loss"] == pytest.approx(0.693147)
    with pytest.raises(ValueError, match="lacks the tokens that this run adds"):
        run(base, None, task="distill", teacher=base, dry_run=True, **NEW)
    with pytest.raises(ValueError, match="is an adapter, whose vocabulary cannot gain <END>"):
        run(tmp_path / "dpo", None, eos_token="<END>", dry_run=True, **NEW)


def test_a_run_from_before_tokens_were_added_goes_on_without_them(bases, tmp_path):
    options = NEW | dict(lora_r=2, max_length=128, max_steps=2)
    run(bases["untied"], tmp_path, add_tokens=False, save_steps=1, **options)
    with edit_json(tmp_path / "checkpoint-1" / "trainer_state.json") as state:
        del state["settings"]["add_tokens"]
    resume(tmp_path, 1, **options)
    assert load_tokenizer(tmp_path).token_to_id("<|im_end|>") is None


def test_a_run_from_when_all_linear_meant_the_default_keeps_its_matrices(pretrained, tmp_path):
    run(pretrained("qwen3_moe"), tmp_path / "whole", lora_r=2, save_steps=3)
    shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    with edit_json(tmp_path / "resumed" / "checkpoint-3" / "trainer_state.json") as state:
        state["settings"]["lora_target_modules"] = ["all-linear"]
    resume(tmp_path / "resumed", 3)
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")


def test_all_linear_beside_modules_to_save_resumes_and_trains_further_with_the_same_flags(pretrained, tmp_path):
    shape = dict(lora_r=2, lora_target_modules=["all-linear"], lora_modules_to_save=["gate"], max_steps=2)
    run(pretrained("qwen3_moe"), tmp_path / "whole", save_steps=1, **shape)
    shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    resume(tmp_path / "resumed", 1, max_steps=2)
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")
    run(tmp_path / "whole", tmp_path / "further", **shape)
    assert weights(tmp_path / "further").keys() == weights(tmp_path / "whole").keys()
    with pytest.raises(ValueError, match="which --lora-target-modules and --lora-modules-to-save cannot change"):
        run(tmp_path / "whole", None, lora_r=2, lora_target_modules=["q_proj"], lora_modules_to_save=["norm"])


def test_base_model_finds_a_base_that_has_moved(bases, tmp_path):
    base, moved = shutil.copytree(bases["untied"], tmp_path / "a" / "base"), tmp_path / "elsewhere"
    options = NEW | dict(max_steps=2, save_steps=1)
    run(base, tmp_path / "whole", lora_r=2, **options)
    shutil.copytree(tmp_path / "whole", tmp_path / "run")
    base.rename(moved)
    with pytest.raises(FileNotFoundError, match="--base-model"):
        run(tmp_path / "whole", None, dry_run=True, **options)
    further = options | dict(task="dpo", dataset=PAIRS)
    run(tmp_path / "whole", tmp_path / "further", base_model=moved, **further)
    resume(tmp_path / "further", 1, **further)
    assert from_hub(tmp_path / "further", device="meta").name_or_path == str(moved)
    resume(tmp_path / "run", 1, base_model=moved, **options)
    assert_same_run(tmp_path / "run", tmp_path / "whole")


SHARDED = NEW | dict(task="dpo", dataset=PAIRS, max_steps=3, save_steps=0, adam_epsilon=1e-4)
SHARDED_CASES = {
    "full": ("untied", {}),
    "variants": ("tied", METHODS["qlora-variants"] | dict(lora_modules_to_save=["input_layernorm", "lm_head"])),
    "tables": ("untied", METHODS["adapted-tables"] | dict(use_dora=True)),
    "rows": ("untied", METHODS["lora"]),
}


def on_two_ranks(rank, root, bases):
    dist.init_process_group("gloo", init_method=(root / "store").as_uri(), rank=rank, world_size=2)
    for name, (base, options) in SHARDED_CASES.items():
        run(bases[base], root / name, per_device_train_batch_size=2, **SHARDED | options)
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_train_as_one_process_does(bases, tmp_path):
    assert [wait(process) for process in [start(on_two_ranks, rank, tmp_path, bases) for rank in range(2)]] == [0, 0]
    for name, (base, options) in SHARDED_CASES.items():
        run(bases[base], tmp_path / f"{name}-alone", **SHARDED | options)
        assert_close_runs(tmp_path / name, tmp_path / f"{name}-alone")


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["variants", "tables"])
def test_variants_train_alike_with_and_without_graphs(bases, tmp_path, case):
    base, options = SHARDED_CASES[case]
    options = SHARDED | options | dict(device="cuda", max_steps=8)
    losses = []
    for graphs in False, True:
        run(bases[base], tmp_path / str(graphs), cuda_graphs=graphs, **options)
        losses.append([line["loss"] for line in metrics(tmp_path / str(graphs)) if "loss" in line])
    assert losses[0][0] == pytest.approx(0.693, abs=0.02) and losses[0][-1] < 0.67
    assert losses[1] == pytest.approx(losses[0], abs=0.03)
