"""The command line: flags, config files, errors, and the script as a user starts it."""

import json
import os
import shlex
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from liger_models.commands import flags, generate, train
from liger_models.commands.main import COMMANDS, main, settings_class
from liger_models.options import option
from liger_models.training.output import checkpoint
from liger_models.training.settings import TrainSettings
from tests.training.runs import assert_same_run, metrics, run, sentences, write_rows

SCRIPT = Path(__file__).parents[2] / "scripts" / "train.py"


def parse(line):
    return train.parse(line.split(), "train")[0]


@pytest.fixture(autouse=True)
def own_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "")  # so that what `main` sets is undone
    monkeypatch.delenv("PYTORCH_ALLOC_CONF")
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--learning_rate 2e-4 --max-steps=1e3", dict(learning_rate=2e-4, max_steps=1000)),
        ("--dataset_name my_data.jsonl --output_dir=my_run", dict(dataset="my_data.jsonl", output_dir="my_run")),
        ("--no_packing --use-peft", dict(packing=False, use_peft=True)),
        ("--packing False --master-weights 1", dict(packing=False, master_weights=True)),
        ("--use-peft --lora-target-modules a,b c", dict(use_peft=True, lora_target_modules=("a", "b", "c"))),
        ("--gradient-checkpointing", dict(gradient_checkpointing=True)),
        ("--gradient-checkpointing 1", dict(gradient_checkpointing=1)),
        ("--gradient-checkpointing auto", {}),
        ("--output-dir a --resume-from-checkpoint", dict(output_dir="a", resume_from_checkpoint=True)),
    ],
)
def test_flags(line, expected):
    assert repr(parse(f"--model_name_or_path a/b {line}")) == repr(TrainSettings("a/b", **expected))  # as 1 == True


def test_text_that_begins_like_a_flag_keeps_its_underscores():
    line = ["--model", "a/b", "--prompt", text := "-- count by user_id\nSELECT", "--max_new_tokens=2"]
    assert flags.parse(generate.GenerateSettings, line, prog="generate", description=None).prompt == (text,)


YAML = "model: a/b\nlearning-rate: 2e-5\n# a comment\n\npacking: no\nreport_to: [wandb]\nmax_steps: 5\nlora_r:\n"
JSON = dict(model="a/b", learning_rate=2e-5, packing=False, report_to="wandb", max_steps=5, lora_r=None)


@pytest.mark.parametrize("text", [YAML, YAML.replace("\n", "\r\n"), json.dumps(JSON), json.dumps(JSON, indent="\t")])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_as_people_save_it_and_flags_over_it(text, encoding):
    name = "run.json" if text.startswith("{") else "run.yaml"
    Path(name).write_bytes(text.encode(encoding))
    assert parse(f"--max-steps 9 --config {name}") == TrainSettings(**JSON | dict(max_steps=9))


def generating(config, *line, name="c.yaml"):
    Path(name).write_bytes(config.encode())
    kind = settings_class(generate)
    return flags.parse(kind, ["--model=a", f"--config={name}", *line], prog="generate", description=None)


def test_template_variables_are_taken_as_written():
    texts = ["007", "12:30", "2024-01-01T10:00:00Z"]
    config = f"chat_template_kwargs:\n  no: [{', '.join(texts)}]\n  010: {{b: [&z 0, -0.50, '7', no, ~, *z]}}"
    expected = {"no": texts, "010": {"b": [0, -0.5, "7", False, None, 0]}}
    assert repr(json.loads(generating(config).chat_template_kwargs)) == repr(expected)


@pytest.mark.parametrize("word", ["auto", "None", "none"])
def test_none_and_auto_unset_a_setting_but_are_words_in_free_text(word):
    @dataclass
    class Chat:
        system: str | None = option(None, "a system message", verbatim=True)
        prompt: tuple[str, ...] = option((), "prompts", verbatim=True)

    assert flags.parse(Chat, ["--system", word, "--prompt", word], prog="", description=None) == Chat(word, (word,))
    Path("c.yaml").write_text(f"output_dir: {word}\ndtype: {word}\nmax_steps: 3\neval_dataset: b")
    line = f"--model a --config c.yaml --device {word} --max-steps {word} --eval-dataset {word}"
    assert parse(line) == TrainSettings("a")


def test_json_is_read_as_json():
    text = 'a \x85 b \u2028 c\u2029\x7f\x9f\uffff\ufeff 🙂 \\\x85 " : \t'
    values = dict(system=text, prompt=[text], chat_template_kwargs=dict(a=[1.1, "7"]))
    read = generating(json.dumps(values, ensure_ascii=False, indent="\t"), name="c.json")
    assert (read.system, read.prompt, read.chat_template_kwargs) == (text, (text,), '{"a": [1.1, "7"]}')


def test_config_files_are_merged_in_order():
    Path("a.yaml").write_text("model: a/b\nseed: 7\nmax_steps: 1\nmax_length: 8")
    Path("b.json").write_text('{"max_steps": 2, "max_length": 16}')
    merged = parse("--max-length 32 --config a.yaml --config b.json")
    assert merged == TrainSettings("a/b", seed=7, max_steps=2, max_length=32)


LORA = dict(lora_r=8, lora_alpha=4, lora_target_modules=("q_proj",), load_in_4bit=True, merge_lora=True)


def test_turning_lora_off_overrides_earlier_files_and_yields_to_later_ones():
    Path("lora.json").write_text(json.dumps(LORA))
    Path("full.yaml").write_text("use_peft: false")
    for off in ("--no-use-peft", "--use_peft false", "--config full.yaml"):
        assert parse(f"--model a/b --config lora.json {off}") == TrainSettings("a/b")
    assert parse("--model a/b --config full.yaml --config lora.json") == TrainSettings("a/b", **LORA)


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("name", ["settings.json", "copy.json"])
def test_a_runs_record_of_lora_repeats_it(name, recorded):
    """Version 0.1.0 recorded `use_peft: false` beside the rank."""
    settings = TrainSettings("a/b", lora_r=8).with_defaults()
    assert settings.to_dict()["use_peft"] is True
    Path(name).write_text(json.dumps(settings.to_dict() | dict(use_peft=recorded)))
    assert parse(f"--config {name}") == settings
    assert not parse(f"--config {name} --no-use-peft").lora


def test_a_checkpoint_that_records_lora_as_false_resumes_with_its_adapter(capsys):
    base = run("llama", "base", max_steps=1, save_steps=0).output_dir
    run(base, "whole", dataset=write_rows(Path("rows.jsonl"), sentences()), lora_r=2, max_steps=2, save_steps=1)
    file = Path("whole/checkpoint-1", checkpoint.STATE_FILE)
    state = json.loads(file.read_text())
    state["settings"]["use_peft"] = False
    file.write_text(json.dumps(state))
    assert main(["train", "--resume-from-checkpoint", str(file.parent), "--output-dir", "resumed"]) == 0
    assert_same_run("resumed", "whole")
    assert json.loads(Path("resumed/settings.json").read_text())["use_peft"] is True
    assert "differs from an unbroken" not in capsys.readouterr().out


def test_a_repeated_dataset_gets_a_warning():
    with pytest.warns(match="--dataset is repeated, so only b is used") as caught:
        settings = parse("--model a/b --dataset a --dataset_name b --eval-dataset c --eval-dataset c")
    assert (settings.dataset, settings.eval_dataset, len(caught)) == ("b", "c", 1)


ALIASES = "chat_template_kwargs:\n  a0: &a0 [x]\n" + "".join(
    f"  a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 10)}]\n" for n in range(10)
)


@pytest.mark.parametrize(
    ("line", "config", "message"),
    [
        ("trian", "", "Did you mean train?"),
        ("train", "", "--model is required"),
        ("train --model", "", "expected one argument"),
        ("train --model gema3", "", "Did you mean gemma3?"),
        ("train --model ./absent --dataset c.yaml", "", "There is no folder './absent'"),
        ("train --model llama --dataset absent.jsonl", "", "absent.jsonl"),
        ("train --model llama --lerning_rate=1", "", "--lerning-rate is not a flag. Did you mean --learning-rate?"),
        ("train --model llama --max-step 1", "", "Did you mean --max-steps?"),
        ("train --model llama --max-steps 1.5", "", "--max-steps takes a whole number"),
        ("train --model llama --max-steps 0", "", "--max-steps must be a number of at least 1"),
        ("train --model llama --learning-rate nan", "", "--learning-rate must be a number"),
        ("train --model llama --num-train-epochs 1e308", "", "of at most 1,000,000,000, not 1.000e+308"),
        ("train --model llama --max-grad-norm 1e30", "", "--max-grad-norm must be a number of at most"),
        ("train --model llama --save-steps 2.5", "", "a whole number of steps or a fraction below 1"),
        ("train --model llama --packing maybe", "", "--packing takes true or false"),
        ("train --model llama --dtype float16", "", "--dtype takes one of bfloat16, float32"),
        ("train --model llama --lora-alpha 8", "", "--lora-alpha needs an adapter"),
        ("train --model llama --eval-steps 8", "", "add --eval-dataset"),
        ("train --model llama --resume-from-checkpoint", "", "needs a folder"),
        ("train --model llama --resume-from-checkpoint .", "", "is not a checkpoint"),
        ("train --model llama --output-dir c.yaml", "", "Not a directory"),
        ("train --model llama --save-strategy epoch --save-steps 8", "", "no effect with --save-strategy epoch"),
        ("train --config c.yaml", "model: llama\nsave_strategy: no\nsave_steps: 8", "with --save-strategy no"),
        ("train --model llama --dataset c.yaml --dataset-train-split train[:1]", "", "has no split 'train[:1]'"),
        ("train --model llama --dataset c.yaml --dataset-config en", "", "has no configuration 'en'"),
        ("train --model llama --dataset c.yaml --dataset-text-field body", "words", "values only for ['text']"),
        ("generate --model a/b --device meta --prompt hi", "", "--device meta holds no weights"),
        ("train --config c.yaml", "model: a/b\ndataset:", "Fine-tuning a/b needs a --dataset"),
        ("train --model a/b --dataset none", "", "Fine-tuning a/b needs a --dataset"),
        ("train --model a/b --dataset=", "", "--dataset takes one name"),
        ("train --model llama --load-best-model-at-end", "", "add --eval-dataset"),
        ("train --model llama --eval-dataset a --eval-strategy no --early-stopping-patience 1", "", "turns off"),
        pytest.param("train --config c.yaml", ALIASES, "but not the list or mapping on line 2", id="aliases"),
        ("train --config c.yaml", "chat_template_kwargs: &a {a: *a}", "an alias (*name) may repeat one value"),
        ("train --config absent.yaml", "", "absent.yaml"),
        ("train --config c.yaml", "seed: 1\nlora_rank: 8", "lora_rank is not a setting. Did you mean lora_r?"),
        ("train --config c.yaml", "seed: 1\nseed: 2", "seed is set twice"),
        ("train --config c.yaml", "seed: [1]", "c.yaml: seed takes a whole number"),
        ("train --config c.yaml", "1: 2", "c.yaml: 1 is not a setting"),
        ("train --config c.yaml", "- seed", "must hold names and values"),
        ("train --config c.yaml", "seed: [", "line 1, column 8"),
        pytest.param("train --config c.yaml", "seed: " + "[" * 3000, "c.yaml cannot be read", id="nested"),
        ("train --config c.yaml", "seed: !!python/name:math.pi ''", "seed takes a whole number"),
        ("train --config c.yaml", "model: a/b\nmodel_name_or_path: c/d", "also set under another spelling"),
        ("train --config c.yaml", "model: a/b\nuse_peft: false\nlora_r: 8", "c.yaml turns LoRA off, but sets lora_r"),
        ("train --model a/b --no-use-peft --load-in-4bit", "", "The command turns LoRA off"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(line, config, message, capsys):
    Path("c.yaml").write_text(config)
    assert main(line.split()) == 1
    printed = capsys.readouterr().err
    assert printed.startswith("error: ") and message in printed
    assert os.listdir() == ["c.yaml"]  # noqa: PTH208


def test_the_allocator_gets_a_default_that_the_user_can_override(monkeypatch):
    main(["train"])
    assert os.environ["PYTORCH_ALLOC_CONF"] == "expandable_segments:True"
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "max_split_size_mb:64")
    main(["train"])
    assert os.environ["PYTORCH_ALLOC_CONF"] == "max_split_size_mb:64"


@pytest.mark.parametrize("name", COMMANDS)
def test_help_does_not_import_torch(name):
    script = SCRIPT.with_stem(name)
    done = subprocess.run([sys.executable, "-X", "importtime", script, "--help"], capture_output=True, text=True)
    assert done.returncode == 0 and "--model-revision" in done.stdout
    assert "liger_models.commands.flags" in done.stderr and "torch" not in done.stderr


def test_ctrl_c_through_a_pipe_saves_one_rank_and_the_printed_command_continues_elsewhere():
    """As in `train | tee log`, where Ctrl-C also ends the reader."""
    write_rows(Path("rows.jsonl"), sentences())
    rank = dict(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # as torchrun sets
    line = "--model llama --dataset rows.jsonl --device cpu --max-length 32 --max-steps 100000 --save-steps 0"
    command = [sys.executable, SCRIPT, *line.split(), "--output-dir", "my run"]
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    printed = ""
    with subprocess.Popen(command, env=os.environ | rank | dict(PYTHONIOENCODING="ascii"), **pipes) as process:
        while "1/100000" not in printed and (text := process.stdout.readline()):
            printed += text
        process.send_signal(signal.SIGINT)
        process.stdout.close()
        message = process.stderr.read()
    assert process.returncode == 130 and "Running on cpu" in printed and "Traceback" not in message

    (saved,) = Path("my run").glob("checkpoint-*")
    last = int(saved.name.partition("-")[2]) + 1
    advised = shlex.split(message.partition("To go on")[2].splitlines()[1])
    Path("elsewhere").mkdir()
    assert subprocess.run([*advised, f"--max-steps={last}"], cwd="elsewhere", **pipes).returncode == 0
    assert metrics("my run")[-1]["step"] == last and not any(Path("elsewhere").iterdir())
