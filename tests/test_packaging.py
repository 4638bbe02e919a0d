"""The package as users install it."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LINKED = ["kernels", "architectures", "weights"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"]


def sources(top):
    """The links inside liger_models are not followed."""
    found = (Path(folder, name) for folder, _, names in os.walk(ROOT / top) for name in names)
    return sorted(path.relative_to(ROOT) for path in found if "__pycache__" not in path.parts and path.name[0] != ".")


def run(*command, cwd, **variables):
    environment = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "TRITON_INTERPRET")}
    result = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment | variables, capture_output=True, text=True, errors="replace"
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def pip(*arguments, cwd):
    run(sys.executable, "-m", "pip", *arguments, *OFFLINE, cwd=cwd)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy, as setuptools builds in place, and would pack whatever an earlier build left."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in *LINKED, "liger_models":
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def assert_whole(names):
    expected = {Path("liger_models", path) for top in LINKED for path in sources(top)}
    assert {Path(name) for name in names if ".dist-info" not in name} == expected | set(sources("liger_models"))


def assert_trains(target, elsewhere):
    elsewhere.mkdir()
    variables = dict(PYTHONPATH=str(target), HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="")
    found = run(sys.executable, "-c", "import liger_models; print(liger_models.__file__)", cwd=elsewhere, **variables)
    assert Path(found.strip()).is_relative_to(target)
    flags = ["--model", "gemma3", "--max-steps", "2", "--low-memory"]  # which has both kinds of AdamW
    run(target / "bin" / "liger-models", "train", *flags, cwd=elsewhere, **variables)
    assert len(list(elsewhere.glob("runs/*/model.safetensors"))) == 1


def test_the_wheel_runs_without_triton(checkout, tmp_path):
    pip("wheel", checkout, "--wheel-dir", tmp_path, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert_whole(archive.namelist())
        (metadata,) = (archive.read(name).decode() for name in archive.namelist() if name.endswith("/METADATA"))
    (triton,) = (line for line in metadata.splitlines() if line.startswith("Requires-Dist: triton"))
    assert 'sys_platform == "linux"' in triton
    pip("install", wheel, "--no-compile", "--target", tmp_path / "site", cwd=tmp_path)
    (tmp_path / "site" / "sitecustomize.py").write_text("import sys\nsys.modules['triton'] = None\n")
    run(sys.executable, "-c", "import sys; assert 'triton' in sys.modules", cwd=tmp_path, PYTHONPATH=tmp_path / "site")
    assert_trains(tmp_path / "site", tmp_path / "elsewhere")


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_git_url(checkout, tmp_path, monkeypatch):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
        run("git", *command, cwd=checkout)
    site = tmp_path / "site"
    for name, value in dict(COUNT="1", KEY_0="core.symlinks", VALUE_0="false").items():  # as on Windows
        monkeypatch.setenv(f"GIT_CONFIG_{name}", value)
    pip("install", f"git+{checkout.as_uri()}", "--no-compile", "--target", site, cwd=tmp_path)
    files = (path.relative_to(site) for path in site.rglob("*") if path.is_file())
    assert_whole(str(path) for path in files if path.parts[0] != "bin")


def test_a_checkout_without_symbolic_links_trains(checkout, tmp_path):
    clone = shutil.copytree(checkout, tmp_path / "clone", symlinks=True, ignore=shutil.ignore_patterns("build", ".git"))
    for name in LINKED:
        (clone / "liger_models" / name).unlink()
        (clone / "liger_models" / name).write_text(f"../{name}")  # as git writes a link on Windows
    script = shutil.copytree(ROOT / "scripts", clone / "scripts") / "train.py"
    run(sys.executable, script, "--model", "llama", "--max-steps", "1", cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    assert len(list(tmp_path.glob("runs/*/model.safetensors"))) == 1
