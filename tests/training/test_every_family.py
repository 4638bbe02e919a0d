"""What every registered family must do in training, generation and export.

The rest of that list also runs on every tiny or small model: parity, packing and saving in `tests/parity`, file
layouts in `test_layouts.py`, and `test_shared_prefixes.py`, `test_planner.py`, `test_main_job.py` and `test_verify.py`.
"""

import copy
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from liger_models import add_lora, from_config, from_hub
from liger_models.architectures.registry import FAMILIES
from liger_models.data import builtin
from liger_models.export import Export
from liger_models.generation import Engine, Request, Sampling
from liger_models.lora import quantize_base
from liger_models.training import small_models
from liger_models.training.fp8 import enable_fp8
from liger_models.training.memory.activations import Recompute, apply_recompute
from liger_models.training.small_models import SMALL
from tests.compare import assert_close, relative_error
from tests.marks import slow_where
from tests.parity.batches import checkpoint
from tests.tiny import IDS, TINY
from tests.training.fp8_cases import needs_fp8
from tests.training.runs import metrics, run, sentences, start, wait, weights
from tests.weights.adapters import in_peft, trained
from tests.weights.files import in_transformers

# In these, the shared layers only repeat what another family's do.
REPEATS = {"qwen2", "qwen3", "olmo2", "granite", "glm4", "hunyuan", "hunyuan_v1_dense", "mistral", "ministral"}
REPEATS |= {"mixtral", "smollm3", "qwen3_vl_moe", "qwen3_5_text", "qwen3_5_moe_text"}
every_tiny = pytest.mark.parametrize("name", slow_where(lambda name: "-" in name or name in REPEATS, TINY))
every_small = pytest.mark.parametrize("family", slow_where(REPEATS.__contains__, SMALL))


def load(name):
    return from_hub(checkpoint(name).name, device="cpu")


def step(model):
    """The gradients of one loss, as one vector. A tower gets none from text."""
    model.zero_grad()
    model(IDS, labels=IDS).loss.backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def small(family, dtype):
    return from_config(small_models.config(family).to_dict(), dtype=dtype, device="cpu").train()


def test_every_family_has_a_tiny_config():
    configs = [part for config in TINY.values() for part in (config, config.get("text_config", config))]
    assert {config["model_type"] for config in configs if "model_type" in config} >= FAMILIES.keys()


@every_tiny
@torch.no_grad()
def test_an_adapter_loads_in_peft_and_its_export_in_transformers(name, tmp_path):
    model = trained(add_lora(load(name), 3))
    model.save_pretrained(adapter := tmp_path / "adapter")
    Export(adapter, "safetensors").write(tmp_path / "merged")
    logits = model(IDS).logits
    assert relative_error(load(name)(IDS).logits, logits) > 0.01
    assert_close(in_peft(Path(checkpoint(name).name), adapter)(input_ids=IDS).logits, logits, 1e-4, "PEFT")
    assert_close(in_transformers(tmp_path / "merged")(input_ids=IDS).logits, logits, 1e-4, "export")


@every_tiny
def test_no_level_of_recomputation_changes_a_gradient(name):
    model = load(name)
    expected, layers = step(model), len(model.model.decoder.layers)
    for level in range(1, 6):
        apply_recompute(model, Recompute.at(level * layers, layers))
        assert_close(step(model), expected, 1e-5, f"level {level}")


@every_tiny
@torch.no_grad()
def test_the_engine_gives_the_uncached_models_tokens(name):
    """Rows share a prompt, wait for a free place, and cross windows, pages and chunks."""
    model, prompt = load(name), IDS.flatten().tolist()
    banned = tuple(range(80, model.config.text.vocab_size))  # image tokens are among them
    cases = (7, 4), (7, 2), (2, 5), (6, 3)  # within the length at which dynamic RoPE begins to change
    requests = [Request(prompt[:n], Sampling(new, eos_token_id=[], suppress_tokens=banned)) for n, new in cases]
    replies = Engine(model, max_rows=3, chunk_tokens=5, page_size=4).generate(requests)
    for request, reply in zip(requests, replies, strict=True):
        logits = model(torch.tensor([[*request.ids, *reply.ids]])).logits[0, len(request.ids) - 1 : -1]
        assert reply.ids == logits[:, :80].argmax(-1).tolist() and len(reply.ids) == request.sampling.max_new_tokens


@every_small
def test_qlora_has_nearly_loras_gradients(family):
    dense = small(family, "float32")
    quantize_base(rounded := copy.deepcopy(dense))
    found = []
    for model in (rounded, dense):
        torch.manual_seed(0)
        found.append(step(add_lora(model, 4)))
    assert 0.01 < relative_error(*found) < 0.6  # NF4 errs by 9% in each weight; unrelated gradients would give 1.4


@needs_fp8
@every_small
def test_fp8_has_nearly_the_same_gradients(family):
    plain = small(family, "bfloat16")
    enable_fp8(model := copy.deepcopy(plain))
    assert 0.01 < relative_error(step(model), step(plain)) < 0.3


def two_steps(family, base, folder, rows_per_rank):
    rows = sentences(8) + builtin.drawings(2, 32) * bool(SMALL[family].outer)
    options = dict(dataset=rows, max_length=128, packing=False, max_steps=2, save_steps=0, adam_epsilon=1e-4)
    run(base, folder, per_device_train_batch_size=rows_per_rank, gradient_accumulation_steps=1, **options)


def rank_main(rank, root, bases):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    dist.init_process_group("gloo", init_method=(root / "store").as_uri(), rank=rank, world_size=2)
    for family, base in bases.items():
        two_steps(family, base, root / family, 2)
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def sharded(request, pretrained, tmp_path_factory):
    """One pair of processes trains all the families whose test was selected."""
    root = tmp_path_factory.mktemp("sharded")
    tests = (item for item in request.session.items if "sharded" in item.fixturenames and item.module is request.module)
    bases = {family: pretrained(family) for family in (item.callspec.params["family"] for item in tests)}
    assert [wait(process) for process in [start(rank_main, rank, root, bases) for rank in range(2)]] == [0, 0]
    return root


@pytest.mark.slow  # test_ranks.py has each kind of layer
@pytest.mark.parametrize("family", SMALL)
def test_two_ranks_train_as_one(family, sharded, pretrained, tmp_path):
    two_steps(family, pretrained(family), tmp_path, 4)
    for line, expected in zip(metrics(sharded / family), metrics(tmp_path), strict=True):
        assert line == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(weights(sharded / family), weights(tmp_path))
