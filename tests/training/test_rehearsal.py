"""The step on the meta device from which kernels are compiled ahead."""

import gc
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from liger_models.kernels.runtime.ahead import compiling_ahead
from tests.training.runs import assert_same_run, run
from tests.training.task_runs import task_options


@pytest.mark.parametrize("task", ["sft", "grpo"])
def test_a_rehearsal_leaves_the_run_as_it_was(task, pretrained, tmp_path, monkeypatch):
    base, rehearsed = pretrained("llama"), []
    options = dict(lora_r=4, lora_dropout=0.1, max_steps=2) | ({} if task == "sft" else task_options(task, base))
    run(base, tmp_path / "plain", **options)

    @contextmanager
    def rehearsing(device, rehearse):
        rehearsed.append(rehearse())
        yield

    monkeypatch.setattr("liger_models.training.run.compiling_ahead", rehearsing)
    run(base, tmp_path / "rehearsed", **options)
    assert rehearsed
    assert_same_run(tmp_path / "rehearsed", tmp_path / "plain")


def test_only_the_rehearsal_compiles_in_threads(monkeypatch):
    mode, seen = pytest.importorskip("triton.runtime._async_compile").active_mode, []
    monkeypatch.setenv("LIGER_MODELS_BACKEND", "triton")
    with compiling_ahead(torch.device("cuda", 0), lambda: seen.append(mode.get())):
        assert seen[0] is not None and mode.get() is None


def test_no_launcher_is_loaded_while_the_block_may_launch(monkeypatch):
    """With Triton 3.6, a kernel could get the launcher of one that another thread was loading."""
    mode, loaded = pytest.importorskip("triton.runtime._async_compile").active_mode, []
    monkeypatch.setenv("LIGER_MODELS_BACKEND", "triton")
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    active = SimpleNamespace(launcher_cls=lambda source, _: loaded.append(source))
    monkeypatch.setattr("triton.runtime.driver", SimpleNamespace(active=active))

    def rehearse():
        assert mode.get().executor.submit(lambda: SimpleNamespace(src="built", metadata=None)).result()
        assert mode.get().executor.submit(lambda: 1 / 0).exception()

    with compiling_ahead(torch.device("cuda", 0), rehearse):
        assert not loaded
    assert loaded == ["built"]


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, dict(lora_r=4, gradient_checkpointing=True)], ids=["full", "lora"])
def test_most_kernels_are_compiled_ahead(options, pretrained, tmp_path, monkeypatch):
    import triton

    base, ahead, late = pretrained("qwen3"), set(), set()

    @contextmanager
    def watched(*args):
        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda repr, **_: ahead.add(repr))
        with compiling_ahead(*args):
            yield
        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda repr, **_: late.add(repr))

    monkeypatch.setattr("liger_models.training.run.compiling_ahead", watched)
    for kernel in filter(lambda x: type(x) is triton.JITFunction, gc.get_objects()):
        kernel.device_caches.clear()  # of earlier tests
    run(base, tmp_path, device="cuda", **options)
    assert len(ahead) >= 10 and len(late) <= len(ahead) / 3, late
