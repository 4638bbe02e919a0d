import functools

import pytest
import torch

import liger_models
from liger_models.commands.main import main
from liger_models.data import builtin
from liger_models.training import small_models
from liger_models.training.run import train


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A family's name -> the folder of a small random checkpoint with its tokenizer. Tests must not change it."""

    @functools.cache
    def make(family, dtype="float32"):
        config, processor = small_models.fit_to_texts(family, [builtin.manual()[0]["text"]])
        torch.manual_seed(0)
        model, folder = liger_models.from_config(config, device="cpu", dtype=dtype), tmp_path_factory.mktemp(family)
        with torch.no_grad():  # at its initial scale, a model only repeats its last token
            for name, parameter in model.named_parameters():  # Gemma3's tied, scaled embedding drowns all the rest
                strong = family == "gemma3_vision" and "post_" in name
                parameter.add_(torch.randn_like(parameter), alpha=4 if strong else 0.08)
        model.save_pretrained(folder)
        processor.save_pretrained(folder)
        return folder

    return make


@pytest.fixture(scope="session")
def adapter(checkpoint, tmp_path_factory):
    torch.manual_seed(0)
    model = liger_models.add_lora(liger_models.from_hub(checkpoint("llama"), device="cpu"), r=4)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05 * parameter.requires_grad)
    model.save_pretrained(folder := tmp_path_factory.mktemp("adapter"))
    return folder


@pytest.fixture(scope="session")
def says_yes(tmp_path_factory):
    """It has learnt by heart that "Answer: " goes on with "yes", whose token holds the space."""
    rows, folder = [{"prompt": "Answer: ", "completion": "yes"}] * 8, tmp_path_factory.mktemp("yes")
    train("llama", dataset=rows, output_dir=folder, max_steps=25, warmup_steps=0, save_steps=0, device="cpu")
    assert len(liger_models.load_tokenizer(folder).encode(" yes", add_special_tokens=False)) == 1
    return folder


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs `liger-models WORDS` in an empty folder, expects an exit status, and returns what was printed."""
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "")  # so that `main` leaves nothing behind
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        capsys.readouterr()
        returned = main([str(word) for word in words])
        printed = capsys.readouterr()
        assert returned == status, printed.out + printed.err
        return printed

    return run
