import re
import shlex
import subprocess
import sys
from dataclasses import fields
from importlib import import_module
from pathlib import Path

import pytest

from liger_models.commands.flags import parse
from liger_models.training.settings import flag


@pytest.mark.parametrize("name", ["eval", "generate", "verify"])
def test_the_manual_names_every_flag_and_help_needs_no_torch(name):
    root, settings = Path(__file__).parents[2], import_module(f"liger_models.commands.{name}").Settings
    manual = (root / "docs" / "evaluation.md").read_text(encoding="utf-8")
    assert [spec.name for spec in fields(settings) if f"`{flag(spec.name)}`" not in manual] == []
    lines = re.findall(f"scripts/{name}.py (--.*)", manual)
    assert len([parse(settings, shlex.split(line), prog=name, description=None) for line in lines]) >= 2
    script = [sys.executable, "-X", "importtime", root / "scripts" / f"{name}.py", "--help"]
    done = subprocess.run(script, capture_output=True, text=True, check=True)
    assert "--model-revision" in done.stdout and "torch" not in done.stderr
