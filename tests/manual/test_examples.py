"""Each page's code blocks run from top to bottom in one folder and one namespace, as a reader would run them.

The Hub is offline, and its cache holds stand-ins. A block whose first line is `# NAME.py` or `# NAME.yaml` is also
that file, and one that begins `# Under torchrun` runs as the only rank. Whatever does not run is listed in `NOT_RUN`.
The released manual's examples run too, except those that today's pages have word for word.
"""

import argparse
import functools
import io
import re
import runpy
import shlex
import sys
import tomllib
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import datasets
import pytest
import torch
import torch.distributed as dist
from huggingface_hub import constants

import liger_models
from liger_models.architectures.decoder import Backbone
from liger_models.architectures.registry import FAMILIES
from liger_models.commands.main import main
from liger_models.data import prepare
from tests.manual import stand_ins
from tests.manual.pages import PAGES, RELEASED, ROOT, blocks, examples, examples_not_in, files, read, spans

EXAMPLES = {page: examples(page) for page in PAGES} | {page: examples_not_in(PAGES, page) for page in RELEASED}


def extras_exist(words, *_):
    extras = tomllib.loads(read("pyproject.toml"))["project"]["optional-dependencies"]
    assert {name for names in re.findall(r"\[(.*?)\]", " ".join(words)) for name in names.split(",")} <= extras.keys()


def paths_exist(words, *_):
    assert [word for word in words if word.startswith("tests") and not (ROOT / word).exists()] == []


def only_the_gpu_is_missing(words, patch, capsys):
    patch.setattr(torch.cuda, "device_count", lambda: 0)
    assert run_script(words[1:], patch) == 2
    assert "needs a CUDA GPU" in capsys.readouterr().err


def module_takes_its_flags(words, patch, _):
    def parse_and_stop(parser):
        parse_args(parser)
        sys.exit(0)

    path, parse_args = find_spec(words[2]).origin, argparse.ArgumentParser.parse_args
    if "parse_args()" in Path(path).read_text(encoding="utf-8"):
        patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
        assert run_script([path, *words[3:]], patch) == 0


def layout_is_possible(words, patch, _):
    """On the 4 nodes of 8 GPUs that the page has."""
    assert run_script([*words[words.index("scripts/train.py") :], "--dry-run", "--world-size=32"], patch) == 0


# How a command or a block begins -> (why it does not run here, what is checked instead)
NOT_RUN = {
    "python3 -m venv ": ("makes an environment; .ci/run runs the README's", None),
    "pip install ": ("needs the network; .ci/run runs the README's", extras_exist),
    "pytest ": ("would run the tests inside a test", paths_exist),
    "compute-sanitizer ": ("needs a GPU", None),
    "vllm serve ": ("needs a GPU and vLLM", None),
    "liger-models export --format gguf ": ("needs llama.cpp; the export's own tests run it where it is found", None),
    "torchrun --nnodes ": ("needs several nodes", layout_is_possible),
    "srun ": ("needs Slurm", layout_is_possible),
    "llama-": ("needs llama.cpp", None),
    "ollama ": ("needs Ollama's server", None),
    "python scripts/benchmark.py ": ("needs a GPU", only_the_gpu_is_missing),
    "python -m benchmarks.": ("needs a GPU, or minutes", module_takes_its_flags),
    '"ernie4_5": decoder(': ("one line of a table; tests/parity/test_options.py takes it from the page", None),
    '"mistral": decoder(': ("that line in the released manual, which tests/families now has", None),
}


def listed(text):
    return next((start for start in NOT_RUN if f"{text} ".startswith(start)), None)


def run_script(words, patch):
    """Runs a file as the main program, and returns its exit status."""
    patch.setattr(sys, "argv", words)
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(str(ROOT / words[0]), run_name="__main__")
    return ended.value.code


@contextmanager
def as_only_rank(patch):
    for name, value in dict(RANK=0, LOCAL_RANK=0, WORLD_SIZE=1, MASTER_ADDR="127.0.0.1", MASTER_PORT=0).items():
        patch.setenv(name, str(value))
    try:
        yield
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def shortened(words):
    """A training run stops after two steps, and samples four tokens."""
    if words[0] not in ("train", "scripts/train.py"):
        return words
    return [*words, "--max-steps=2", *(["--max-completion-length=4"] if "grpo" in words else [])]


def run_command(command, capsys):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stdin", io.StringIO("Hello\n"))  # for a chat
        if start := listed(command):
            if check := NOT_RUN[start][1]:
                check(shlex.split(command), patch, capsys)
            return
        match shlex.split(command):
            case ["liger-models", *words]:
                assert main(shortened(words)) == 0
            case ["python", *words] if words[0].startswith("scripts/"):
                assert run_script(shortened(words), patch) == 0
            case ["torchrun", "--nproc-per-node", count, *words] if {"--cp-size", "--ep-size"} & {*words}:
                assert run_script([*words, "--dry-run", f"--world-size={count}"], patch) == 0
            case ["torchrun", "--nproc-per-node", _, *words]:
                with as_only_rank(patch):
                    assert run_script(shortened(words), patch) == 0
            case _:
                pytest.fail(f"{command!r} neither runs nor is listed in NOT_RUN")


def run_python(page, block, names, monkeypatch):
    code = compile("\n" * block.line + block.text, ROOT / page, "exec")  # so that a traceback shows the page's line
    if block.text.startswith("# Under torchrun"):
        with pytest.MonkeyPatch.context() as patch, as_only_rank(patch):
            exec(code, names)
    else:
        exec(code, names)
    for value in names.values():  # a new family is registered, as its recipe says
        if isinstance(value, type) and issubclass(value, Backbone) and value.__module__ == __name__:
            monkeypatch.setitem(FAMILIES, value.config_class.model_type, value)


def read_rows(block, processor):
    Path("rows.jsonl").write_text(block.text, encoding="utf-8")
    report = prepare("rows.jsonl", processor.tokenizer, image_processor=processor.image_processor, max_length=99).report
    assert report.documents == len(re.findall(r"(?m)^\{", block.text))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return functools.cache(lambda family: stand_ins.write_checkpoint(family, tmp_path_factory.mktemp(family)))


@pytest.fixture
def reader(page, checkpoint, tmp_path, monkeypatch):
    """A folder with the reader's files, and stand-ins for what the page would download."""
    code = "".join(block.text for block in blocks(page))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "")  # so that `main` leaves nothing behind
    monkeypatch.setenv("LIGER_MODELS_TRACEBACK", "1")
    monkeypatch.setattr(sys, "path", sys.path.copy())  # to which scripts and reward files add their folders
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("liger_models.training.output.export.SAMPLE_TOKENS", 1)
    monkeypatch.setitem(sys.modules, "matplotlib", None)  # a picture takes longer than these runs
    stand_ins.fill_cache(tmp_path / "cache", code, checkpoint)
    stand_ins.write_files(code, checkpoint)
    if any(task in code for task in stand_ins.TASKS):  # the harness looks for its own tasks beside this file
        monkeypatch.setattr("lm_eval.tasks.manager.__file__", str(stand_ins.write_tasks(tmp_path / "tasks") / "_.py"))


@pytest.mark.parametrize("page", [page for page in EXAMPLES if page in PAGES or EXAMPLES[page]])
def test_the_pages_examples_run(page, reader, checkpoint, monkeypatch, capsys):
    for name, block in files(page).items():
        assert any(name in other.text for other in blocks(page) if other != block), f"nothing reads {name}"
        Path(name).write_text(block.text, encoding="utf-8")
    names = {"__name__": __name__}
    for block in EXAMPLES[page]:
        if block.language == "command":
            print(f"{page}:{block.line}: {block.text}")
            run_command(block.text, capsys)
        elif listed(block.text):
            continue
        elif block.language == "python":
            run_python(page, block, names, monkeypatch)
        elif block.language == "json":
            read_rows(block, liger_models.load_processor(checkpoint("gemma3_vision")))
        elif block.language == "tree":
            for name in re.findall(r"\w+(?:/|\.py)", block.text):
                assert any(ROOT.glob(f"[!.]*/**/{name}")) or (ROOT / name).exists(), f"{page} names {name}"
        else:
            pytest.fail(f"{page}:{block.line} neither runs nor is listed in NOT_RUN")
    for span in filter(listed, spans(page)):
        run_command(span, capsys)


def test_all_that_is_listed_is_in_the_manual():
    texts = [span for page in PAGES for span in spans(page)]
    texts += [block.text for page in EXAMPLES for block in EXAMPLES[page]]
    assert NOT_RUN.keys() - set(map(listed, texts)) == set()


def test_a_released_example_is_left_out_only_if_todays_pages_run_it(tmp_path):
    old, new = tmp_path / "old.md", tmp_path / "new.md"
    kept = ["a = 1\n", "train --output-dir out", "train --config run.yaml", "eval --model out"]
    text = f"```python\n{kept[0]}```\n```yaml\n# run.yaml\nseed: 1\n```\n```sh\nverify\n{kept[1]}\n{kept[2]}\n```\n"
    old.write_text(f"{text}```sh\n{kept[3]}\n```\n")
    new.write_text(text.replace("seed: 1", "seed: 2"))
    assert examples_not_in([old], old) == []
    assert [example.text for example in examples_not_in([new], old)] == kept
    assert all(map(examples, RELEASED)) and RELEASED
