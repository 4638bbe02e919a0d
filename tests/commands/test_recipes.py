"""TRL's keys, in config files, as flags and as keywords."""

import json
import os
import re
import shlex
import signal
import sys
from dataclasses import MISSING, fields
from importlib import import_module
from pathlib import Path

import pytest
import yaml

import liger_models
from liger_models.commands import train
from liger_models.commands.main import main
from liger_models.training.settings import TrainSettings
from liger_models.training.settings.trl_keys import KEYS, Effect, Inert, Refused
from tests.data.helpers import assistant, user
from tests.manual import stand_ins
from tests.training.runs import assert_same_run, before_step, metrics, write_rows

RECIPES = Path(os.environ.get("LIGER_MODELS_RECIPES", Path(__file__).parents[3] / "shared" / "recipes"))
OWN_SCRIPTS = re.compile(r"benchmarks|callbacks|code_language|code_eval_\w+|dataset_mixer|dataset_splits")
CONFIGS = {
    "trl:SFTConfig": "--task sft",
    "trl:DPOConfig": "--task dpo",
    "trl:KTOConfig": "--task kto",
    "trl:RewardConfig": "--task reward",
    "trl:GRPOConfig": "--task grpo --reward a:b",
    "trl:DistillationConfig": "--task distill --teacher a/b --lmbda 1",
    "trl.experimental.orpo:ORPOConfig": "--task orpo",
    "trl.experimental.cpo:CPOConfig": "--task cpo",
    "trl.experimental.gkd:GKDConfig": "--task distill --teacher a/b --lmbda 0",
    "transformers:TrainingArguments": "",
}


@pytest.fixture(autouse=True)
def own_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "")  # so that `main` leaves nothing behind
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return str(stand_ins.write_checkpoint("llama", tmp_path_factory.mktemp("llama")))


def parse(keys, line=""):
    Path("r.yaml").write_text(yaml.safe_dump({"model_name_or_path": "a/b"} | keys))
    return train.parse(["--config", "r.yaml", *shlex.split(line)], "train")


def defaults(name):
    module, _, kind = name.partition(":")
    specs = fields(getattr(import_module(module), kind))
    return {spec.name: spec.default_factory() if spec.default is MISSING else spec.default for spec in specs}


@pytest.mark.parametrize("config", CONFIGS)
def test_every_field_is_in_the_table_and_is_accepted_at_its_default(config):
    pytest.importorskip("trl")
    keys = {}
    for name in "trl:ModelConfig", "trl:ScriptArguments", "trl:DatasetMixtureConfig", config:
        keys |= defaults(name)
    keys |= defaults("trl.scripts.grpo:GRPOScriptArguments") if "GRPO" in config else {}
    assert keys.keys() - KEYS.keys() == set()
    settings, recipe = parse(json.loads(json.dumps(keys)), f"--model a/b {CONFIGS[config]}")
    assert (settings.learning_rate, settings.max_steps, settings.lora) == (keys["learning_rate"], None, False)
    assert not settings.do_eval and settings.shuffle_dataset == ("KTO" not in config)
    assert {"lora_r", "save_on_each_node", "fp16"} <= set(recipe.inert) and settings.ddp_timeout == keys["ddp_timeout"]


def test_each_key_does_what_its_group_says():
    names, (plain, _) = {spec.name for spec in fields(TrainSettings)}, parse({})
    by_value = dict(bf16=True, use_cpu=True, no_cuda=True, warmup_ratio=0.1, train_sampling_strategy="sequential")
    by_value |= dict(router_aux_loss_coef=0, lora_target_parameters=["a"], reward_model_name_or_path="a/b")
    by_value |= dict(parallelism_config={"cp_size": 2})
    assert {key for key, entry in KEYS.items() if entry == Effect()} - names == by_value.keys()
    assert {entry.setting for entry in KEYS.values() if isinstance(entry, Effect)} <= {*names, None}
    assert all(isinstance(KEYS[key], Effect) for key in names & KEYS.keys())

    inert = [key for key, entry in KEYS.items() if isinstance(entry, Inert)]
    settings, recipe = parse(dict.fromkeys(inert, "7"))
    assert settings == plain and sorted(recipe.inert) == sorted(inert)
    refused = {key: entry for key, entry in KEYS.items() if isinstance(entry, Refused)}
    with pytest.raises(ValueError, match=f"have {len(refused)} problems") as caught:
        parse(dict.fromkeys(refused, 7) | dict(packing=True, load_in_4bit=True))
    assert all(f"r.yaml: {key} is refused: {entry.reason}." in str(caught.value) for key, entry in refused.items())


GRPO = dict(task="grpo", reward_funcs=["a:b"])
MEANINGS = [
    (dict(bf16=True), dict(dtype="bfloat16")),
    (dict(bf16=False), dict(dtype="float32")),
    (dict(bf16=False, torch_dtype="bfloat16"), dict(dtype="bfloat16")),
    (dict(bf16=True, dtype="float32"), dict(dtype="bfloat16", master_weights=True)),
    (dict(torch_dtype="auto", max_steps=-1, save_total_limit=0), {}),
    (dict(use_cpu=True, max_seq_length=64), dict(device="cpu", max_length=64)),
    (dict(warmup_ratio=0.1, warmup_steps=0), dict(warmup_steps=0.1)),
    (dict(warmup_ratio=0.1, warmup_steps=5), dict(warmup_steps=5)),
    (dict(evaluation_strategy="epoch"), dict(eval_strategy="epoch", do_eval=True)),
    (dict(train_sampling_strategy="sequential"), dict(shuffle_dataset=False)),
    (dict(train_sampling_strategy="sequential", shuffle_dataset=True), {}),
    (dict(train_sampling_strategy="random", shuffle_dataset=False), {}),
    (dict(loss_type="nll", fp16=False, attn_implementation="sdpa", seed=1, data_seed=1), dict(seed=1)),
    (dict(router_aux_loss_coef=0.0), dict(output_router_logits=False)),
    (dict(use_peft=True, lora_target_parameters=["a", "b"]), dict(use_peft=True, lora_target_modules=["a", "b"])),
    (GRPO | dict(scale_rewards=False), dict(task="grpo", reward="a:b", scale_rewards="none")),
    (GRPO | dict(shuffle_dataset=False), dict(task="grpo", reward="a:b", shuffle_dataset=False)),
    (
        dict(task="grpo", reward_funcs=["think_format_reward", "a.b.c"], reward_model_name_or_path="d/e-0.6B"),
        dict(task="grpo", reward=["d/e-0.6B", "trl.rewards:think_format_reward", "a.b:c"]),
    ),
]


@pytest.mark.parametrize(("keys", "meaning"), MEANINGS)
def test_a_key_means_the_same_in_a_file_as_a_flag_and_as_a_keyword(keys, meaning, monkeypatch):
    expected = TrainSettings("a/b", **meaning)
    assert parse(keys)[0] == expected
    line = " ".join(f"--{key} {' '.join(x) if isinstance(x, list) else x}" for key, x in keys.items())
    assert parse({}, line)[0] == expected
    if "auto" not in keys.values():
        monkeypatch.setattr("liger_models.training.run.run", lambda settings, *_, **__: settings)
        assert liger_models.train(model_name_or_path="a/b", **keys) == expected


@pytest.mark.parametrize(
    ("keys", "inert"),
    [
        (dict(save_strategy="no"), dict(save_steps=100)),
        (dict(eval_strategy="no"), dict(eval_steps=100, per_device_eval_batch_size=2)),
        (dict(use_peft=False), dict(lora_r=8, lora_alpha=4)),
        (dict(lr_scheduler_type="constant"), dict(warmup_ratio=0.1)),
        (dict(datasets=[dict(path="a/b")]), dict(dataset_name="c/d", dataset_config="all")),
        (dict(task="orpo"), dict(max_completion_length=64)),
        (GRPO, dict(use_bias_correction_kl=True, sapo_temperature_neg=1.05)),
    ],
)
def test_a_recipes_key_that_another_switches_off_is_named(keys, inert):
    settings, recipe = parse(keys | inert)
    assert settings == parse(keys)[0] and sorted(recipe.inert) == sorted(inert)


def test_simpo_is_a_loss_of_trls_cpo():
    assert parse(dict(loss_type="simpo"), "--task cpo")[0] == TrainSettings("a/b", task="simpo", cpo_alpha=1)


def test_shuffle_dataset_false_is_random_in_a_recipe_and_sequential_in_our_flags_and_files():
    settings, recipe = parse(dict(shuffle_dataset=False))
    assert settings.shuffle_dataset and "train_sampling_strategy: sequential" in recipe.notes[0]
    assert not parse(dict(train_sampling_strategy="random"), "--no-shuffle-dataset")[0].shuffle_dataset
    Path("settings.json").write_text(json.dumps(TrainSettings("a/b", shuffle_dataset=False).to_dict()))
    Path("own.yaml").write_text("model: a/b\nshuffle_dataset: false")
    for name in "settings.json", "own.yaml":
        assert not train.parse(["--config", name], "train")[0].shuffle_dataset


def test_a_file_is_a_recipe_only_with_a_key_in_trls_spelling():
    def meaning(text):
        Path("r.yaml").write_text(f"shuffle_dataset: false\nlr_scheduler_type: constant\nwarmup_steps: 5\n{text}")
        settings, _ = train.parse(["--config", "r.yaml", "--model", "a/b"], "train")
        return settings.shuffle_dataset, settings.warmup_steps

    assert meaning("") == meaning("model: a/b\nbf16: true") == (False, 5)
    assert meaning("bf16: true") == meaning("model_name_or_path: a/b\ndataset: c/d") == (True, None)


MIXTURE = dict(datasets=[dict(id="007", config="no", weight=0.5)], test_split_size=10)


@pytest.mark.parametrize(
    ("keys", "line", "meaning"),
    [
        (dict(dataset_mixture=MIXTURE), "", dict(dataset_mixture=MIXTURE)),
        (dict(dataset_mixture=MIXTURE), "--dataset c/d", dict(dataset="c/d")),
        (dict(datasets=[dict(path="a/b")], test_split_size=9), "--dataset c/d", dict(dataset="c/d", do_eval=True)),
        (dict(dataset_name="a/b", dataset_config="all"), "--dataset c/d", dict(dataset="c/d")),
        (dict(dataset_name="a/b", dataset_config="all"), "--dataset a/b", dict(dataset="a/b", dataset_config="all")),
        (dict(dataset_config="all"), "--dataset c/d", dict(dataset="c/d", dataset_config="all")),
        (dict(model_revision="v1"), "--model c/d", dict(model="c/d")),
        (GRPO | dict(reward_weights=[0.1]), "--reward c:d", dict(task="grpo", reward="c:d")),
        (dict(bf16=True, torch_dtype="bfloat16"), "--dtype float32", dict(dtype="float32")),
        (dict(warmup_steps=9), "--warmup-ratio 0.1", dict(warmup_steps=0.1)),
        (dict(warmup_ratio=0.1), "--warmup-steps 0", dict(warmup_steps=0)),
        (dict(chat_template="a:\t\n"), "--no-bf16", dict(chat_template="a:\t\n", dtype="float32")),
        (dict(chat_template="a"), "--chat-template-path b", dict(chat_template_path="b")),
        (dict(do_eval=False, eval_strategy="no"), "--eval-dataset c", dict(eval_dataset="c")),
        (dict(use_peft=False, lora_r=8), "--use-peft", dict(use_peft=True, lora_r=8)),
    ],
)
def test_a_flag_replaces_a_recipes_key_with_those_that_go_with_it(keys, line, meaning):
    assert parse(keys, line)[0] == TrainSettings(**dict(model="a/b") | meaning)


def test_all_errors_come_in_one_message_and_only_typos_get_a_suggestion():
    keys = dict(lerning_rate=1, output_dataset_name="a", fp16=True, seed="x", warmup_ratio=2, optim="sgd", adam_beta1=7)
    with pytest.raises(ValueError, match="have 10 problems") as caught:
        parse(keys | dict(beta=1), "--pass-rate 1 --bf16 maybe")
    message = str(caught.value).replace("-", "_")
    assert all(key in message for key in [*keys, "__beta does not apply", "pass_rate", "bf16"])
    assert re.findall(r"Did you mean (\w+)", message) == ["learning_rate"]


def test_the_notice_lists_the_defaults_that_a_run_takes(checkpoint, capsys):
    def listed(config):
        Path("r.yaml").write_text(config)
        line = ["--model", checkpoint, "--dataset", "chats.jsonl", "--use-peft", "--lora-r", "4", "--dry-run"]
        assert main(["train", *line, *["--config", "r.yaml"] * bool(config)]) == 0
        return yaml.safe_load("\n".join(re.findall(r".*# here: .*", capsys.readouterr().out)))

    write_rows(Path("chats.jsonl"), stand_ins.CHATS)
    lora = dict(lora_alpha=32, lora_dropout=0.05, lora_target_modules=["q_proj", "v_proj"], learning_rate=2e-5)
    assert listed("lora_target_modules: null") == lora | dict(max_length=1024, assistant_only_loss=False)
    assert listed("max_length: null\nassistant_only_loss: true") == lora
    assert listed("") is None


def test_a_recipe_resumes_with_its_own_command_and_repeats_from_its_record(checkpoint, monkeypatch, capsys):
    monkeypatch.setattr("liger_models.training.output.export.SAMPLE_TOKENS", 1)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    write_rows(Path("chats.jsonl"), stand_ins.CHATS)
    keys = dict(
        model_name_or_path=checkpoint, dataset_mixture=dict(datasets=[dict(id="chats.jsonl")], test_split_size=2)
    )
    keys |= dict(use_cpu=True, bf16=False, max_steps=-1, num_train_epochs=1, warmup_ratio=0.3, shuffle_dataset=False)
    keys |= dict(per_device_train_batch_size=2, save_steps=1, eval_strategy="epoch", eval_steps=9, logging_steps=1)
    Path("r.yaml").write_text(yaml.safe_dump(keys))
    commands = dict(
        whole="--config r.yaml",
        resumed="--config r.yaml --resume-from-checkpoint whole/checkpoint-1",
        repeated="--config whole/settings.json",
    )
    for folder, line in commands.items():
        assert main(["train", *line.split(), "--output-dir", folder]) == 0
        assert_same_run(folder, "whole")
    assert "eval_loss" in metrics("whole")[-1] and "differs from an unbroken" not in capsys.readouterr().out


def test_a_recipe_that_is_run_again_does_not_delete_its_unfinished_run(checkpoint, monkeypatch, capsys):
    monkeypatch.setattr("liger_models.training.output.export.SAMPLE_TOKENS", 1)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    write_rows(Path("chats.jsonl"), stand_ins.CHATS)
    keys = dict(model_name_or_path=checkpoint, dataset_name="chats.jsonl", use_cpu=True, max_steps=2)
    Path("r.yaml").write_text(yaml.safe_dump(keys | dict(output_dir="run", overwrite_output_dir=True)))
    line = ["train", "--config", "r.yaml"]
    before_step(monkeypatch, 1, lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        main(line)
    assert main(line) == 1 and "--resume-from-checkpoint, or replace" in capsys.readouterr().err
    assert Path("run/checkpoint-1").exists()
    assert train.parse([*line[1:], "--overwrite-output-dir"], "train")[0].overwrite_output_dir
    assert main([*line, "--resume-from-checkpoint"]) == 0
    assert train.parse(line[1:], "train")[0].overwrite_output_dir


@pytest.mark.parametrize("path", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.stem)
def test_a_published_recipe_passes_a_dry_run_or_fails_for_its_own_scripts_keys(path, checkpoint, capsys):
    task, keys = path.name.partition("--")[0], yaml.safe_load(path.read_text(encoding="utf-8"))
    pairs = [dict(chosen=[user(q), assistant(a)], rejected=[user(q), assistant("0")]) for q, a in stand_ins.SUMS]
    prompts = [dict(prompt=q) for q, _ in stand_ins.SUMS]
    write_rows(Path("rows.jsonl"), dict(sft=stand_ins.CHATS, grpo=prompts).get(task, pairs))
    line = ["train", "--config", "r.yaml", "--task", task, "--model", checkpoint, "--dataset", "rows.jsonl"]
    line += ["--dry-run", *["--reward", "rewards.py:one"] * (task == "grpo")]
    Path("rewards.py").write_text("def one(completions, **_):\n    return [1.0] * len(completions)")
    Path("r.yaml").write_bytes(path.read_bytes())
    if own := set(filter(OWN_SCRIPTS.fullmatch, keys)):
        assert main(line) == 1
        assert {text.split()[1] for text in capsys.readouterr().err.splitlines()[1:]} == own
        Path("r.yaml").write_text(yaml.safe_dump({key: keys[key] for key in keys.keys() - own}))
    assert main(line) == 0, capsys.readouterr().err
    assert capsys.readouterr().out.count("cannot change the result here") == 1
    assert {file.name for file in Path().iterdir()} <= {"r.yaml", "rows.jsonl", "rewards.py", "__pycache__"}
