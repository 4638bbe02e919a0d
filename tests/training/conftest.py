import functools
import sys
from contextlib import closing

import pytest

from tests.training.runs import run
from tests.training.world import World


@pytest.fixture(autouse=True)
def quick(monkeypatch, request):
    """A sample and a picture take longer than most of these runs. A test asks for them with `in_full`."""
    if "in_full" not in request.fixturenames:
        monkeypatch.setitem(sys.modules, "matplotlib", None)
        monkeypatch.setattr("liger_models.training.output.export.SAMPLE_TOKENS", 1)


@pytest.fixture
def in_full():
    pass


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    """A family's name -> the folder of a small checkpoint, with its tokenizer. Tests must not change it."""

    @functools.cache
    def make(family):
        return run(family, tmp_path_factory.mktemp(family), max_steps=2, save_steps=0).output_dir

    return make


@pytest.fixture(scope="session")
def gloo():
    with closing(World(2)) as world:
        yield world


@pytest.fixture(scope="session")
def nccl():
    with closing(World(2, "cuda")) as world:
        world.start()
        yield world


@pytest.fixture(params=["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def world(request):
    """Runs the test on two gloo ranks, and on two NCCL ranks that share the GPU."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def world_of_4():
    with closing(World(4)) as world:
        yield world
