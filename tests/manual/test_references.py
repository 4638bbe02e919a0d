"""What the manual's prose points to exists: pages, headings, files, flags, public names and their signatures."""

import inspect
import re
from dataclasses import fields
from importlib import import_module

import pytest

import liger_models
from liger_models.commands.main import COMMANDS, settings_class
from liger_models.options import flag
from liger_models.training.settings.recipe import OTHER_KEYS
from tests.manual.pages import PAGES, ROOT, prose, read, spans

# The pages that describe a command's flags; for the other commands, docs/evaluation.md.
DESCRIBED_IN = {
    "train": ["docs/fine-tuning.md", "docs/post-training.md", "docs/several-gpus.md"],
    "export": ["docs/deploy.md"],
}
FOLDERS = "architectures|benchmarks|docs|kernels|liger_models|scripts|tests|weights"
TO_BE_WRITTEN = {"architectures/families/ernie4_5.py"}


def settings(command):
    return fields(settings_class(import_module(f"liger_models.commands.{command}")))


def anchors(page):
    """As GitHub makes them from headings."""
    titles = re.findall(r"(?m)^#+ (.*)", prose(page))
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    for link in re.findall(r"\]\((?!https?://)(.*?)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.is_file(), link
        assert not anchor or anchors(target).count(anchor) == 1, link


def test_the_readme_links_to_every_page():
    assert [page for page in PAGES[1:] if f"]({page})" not in read("README.md")] == []


def test_named_files_exist():
    paths = {span for page in PAGES for span in spans(page) if re.fullmatch(f"({FOLDERS})/[a-z0-9_/.]*", span)}
    assert {path for path in paths if not (ROOT / path).exists()} == TO_BE_WRITTEN


def test_named_flags_exist():
    names = {name for command in COMMANDS for spec in settings(command) for name in (spec.name, *_other_names(spec))}
    benchmarks = "".join(map(read, ROOT.glob("benchmarks/*.py")))
    known = {
        *map(flag, names | OTHER_KEYS.keys()),
        "--config",
        "--help",
        *re.findall(r'add_argument\(\s*"(--[\w-]+)"', benchmarks),
    }
    ours = [span for page in PAGES for span in spans(page) if span.startswith(("--", "liger-models", *COMMANDS))]
    assert set(re.findall(r"--[a-z][\w-]*", " ".join(ours))) - known == set()


def _other_names(spec):
    return [spec.metadata.get("alias", spec.name), *([f"no_{spec.name}"] if "bool" in str(spec.type) else [])]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_described(command):
    pages = DESCRIBED_IN.get(command, ["docs/evaluation.md"])
    described = {span.split()[0] for page in pages for span in spans(page)}
    assert {flag(spec.name) for spec in settings(command)} - described == set()


def test_every_public_name_is_described():
    words = set(re.findall(r"\w+", "".join(map(read, PAGES))))
    assert {*liger_models.__all__, *liger_models.functional.__all__, *liger_models.nn.__all__} - words == set()


@pytest.mark.parametrize("page", ["docs/operations.md", "docs/losses.md"])
def test_signatures_are_the_functions_own(page):
    """A page may leave parameters out, but not move one, or change its name, kind or default."""
    calls = [re.fullmatch(r"(\w+)\(([^/]*?)(, \.\.\.)?\)", span) for span in spans(page)]
    calls = [call for call in calls if call and call[1] in liger_models.functional.__all__ and "," in call[2]]
    assert len(calls) >= 10
    for call in calls:
        own = inspect.signature(getattr(liger_models.functional, call[1])).parameters
        for place, shown in enumerate(inspect.signature(eval(f"lambda {call[2]}: 0")).parameters.values()):
            assert shown == own[shown.name].replace(annotation=shown.empty), call[0]
            assert shown.kind is shown.KEYWORD_ONLY or list(own)[place] == shown.name, call[0]
