"""What a run tells W&B, which is a stand-in here."""

import sys
from types import SimpleNamespace

import pytest

from tests.training.runs import run


@pytest.fixture
def started(monkeypatch):
    """The arguments of each call of `wandb.init`, with the run's id and the command line that W&B would record."""
    calls = []

    def init(**options):
        calls.append({"id": f"run-{len(calls)}", "argv": list(sys.argv)} | options)
        return SimpleNamespace(id=calls[-1]["id"], log=lambda values, step: None, finish=lambda: None)

    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=init))
    return calls


def test_a_resumed_run_continues_its_wandb_run_unless_it_goes_back(pretrained, started, tmp_path):
    def train(**options):
        run(pretrained("llama"), tmp_path, save_steps=1, **{"report_to": "wandb"} | options)

    train(max_steps=1)
    train(max_steps=2, resume_from_checkpoint=True, report_to="none")
    train(max_steps=3, resume_from_checkpoint=True)
    train(max_steps=2, resume_from_checkpoint=tmp_path / "checkpoint-1", overwrite_output_dir=True)
    assert [(call["id"], call.get("resume")) for call in started] == [
        ("run-0", None),
        ("run-0", "allow"),
        ("run-2", None),
    ]


def test_wandb_gets_the_names_and_not_the_hub_token(pretrained, started, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["liger-models", "--hub-token=hf_secret"])
    names = dict(run_name="first", wandb_project="project", wandb_entity="team", wandb_run_group="sweep")
    result = run(pretrained("llama"), None, max_steps=1, report_to="wandb", hub_token="hf_secret", **names)
    assert [started[0][name] for name in ("name", "project", "entity", "group")] == list(names.values())
    assert "hf_secret" not in repr(started) and result.output_dir.name.startswith("first-")


def test_a_dry_run_does_not_need_wandb(pretrained, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert run(pretrained("llama"), tmp_path / "run", report_to="wandb", dry_run=True).output_dir is None
    assert not list(tmp_path.iterdir())
