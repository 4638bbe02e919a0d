import gc
import os
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from tests.marks import BACKENDS

# Without a GPU the real kernels run in Triton's interpreter, which must be chosen before Triton is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    if find_spec("triton"):
        from tests import interpreter

        interpreter.speed_up()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that tests start


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if "gpu" in item.keywords:
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def quick_collections():
    """Runs collect garbage between models. Walking all that pytest has imported would double their time."""
    if not torch.cuda.is_available():  # a frozen cycle could keep a GPU's memory
        gc.collect()
        gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its frozen objects as leaks


@pytest.fixture(autouse=True, scope="session")
def token_cache(tmp_path_factory):
    os.environ["LIGER_MODELS_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    return datasets


@pytest.fixture
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    """Runs the test once on each back end. Put its tensors on `device`."""
    monkeypatch.setenv("LIGER_MODELS_BACKEND", request.param)
    return request.param


@pytest.fixture
def triton_backend(monkeypatch):
    monkeypatch.setenv("LIGER_MODELS_BACKEND", "triton")


@pytest.fixture(scope="session")
def published():
    """A folder of published checkpoints' side files, one `owner--name` folder each. They are their makers' own."""
    folder = Path(os.environ.get("LIGER_MODELS_CONFIGS", Path(__file__).parents[2] / "shared" / "configs"))
    if not folder.is_dir():
        pytest.skip("set LIGER_MODELS_CONFIGS to a folder of published configs")
    return folder
