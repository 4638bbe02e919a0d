"""--ep-size against one process."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from liger_models import from_config, load_tokenizer
from liger_models.architectures.experts import Experts
from liger_models.data import builtin
from liger_models.kernels.runtime.language import INTERPRETED
from liger_models.loading import load_config
from liger_models.lora import add_lora
from liger_models.training import job_plan
from liger_models.training.memory.offload import Offloader
from liger_models.training.memory.saved_tensors import SavedTensors
from liger_models.training.parallel import Ranks, sharding
from liger_models.training.parallel.choosing import arrange, require_possible
from liger_models.training.parallel.experts import spread_experts
from liger_models.training.settings import TrainSettings
from tests.tiny import TINY
from tests.training.fp8_cases import needs_fp8
from tests.training.runs import assert_same_run, run, sentences
from tests.training.task_runs import pairs, task_options
from tests.training.world import assert_close_runs

EP = dict(ep_size=2)
PICTURES = dict(dataset=builtin.drawings(3, 32) + sentences(10), max_length=256)
PAIRS = dict(task="dpo", dataset=pairs(), eval_dataset=pairs()[:3], packing=None)
CASES = {
    "qlora": ("qwen3_moe", dict(load_in_4bit=True, lora_r=3)),
    "balance": ("mixtral", dict(output_router_logits=True, gradient_checkpointing=True)),
    "float32-router": ("hunyuan_moe", dict(dtype="bfloat16", gradient_checkpointing=True)),
    "shared-expert": ("qwen3_next", dict(gradient_checkpointing=True, lora_r=3, merge_lora=True)),
    "qwen3_5": ("qwen3_5_moe_vision", PICTURES),
    "gemma4": ("gemma4_vision", PICTURES | dict(gradient_checkpointing=True)),
    "from-scratch": ("gpt_oss", dict(from_scratch=True)),
    "low-memory": ("qwen3_moe", dict(low_memory=True, max_grad_norm=1.0, activation_offloading=True, dtype="bfloat16")),
    "fp8": ("qwen3_moe", dict(fp8=True, dtype="bfloat16")),
    "fp8-base": ("gpt_oss", dict(fp8=True, dtype="bfloat16", lora_r=4, low_memory=True)),
    "reference": ("qwen3_moe", PAIRS),
    "trained-whole": (
        "qwen3_moe",
        PAIRS | dict(lora_r=3, lora_target_modules=["q_proj"], lora_modules_to_save=["experts"]),
    ),
}


def lopsided_layer(device, backend, idle):
    """Ranks with 7 and 1 tokens. With `idle`, no token chooses an expert of the second rank."""
    config = TINY["gpt_oss"] | dict(num_local_experts=6, num_experts_per_tok=2, num_hidden_layers=1, layer_types=None)
    model = from_config(config, dtype="float32", device=device)
    add_lora(model, 4)
    whole = model.model.layers[0].mlp.experts.requires_grad_()
    for param in whole.parameters():
        param.detach().normal_(std=0.1)
    spread, own = copy.deepcopy(whole), slice(7, 8) if dist.get_rank() else slice(7)
    spread_experts(spread, dist.init_device_mesh(device, (2,)))
    x, dy, logits = (torch.randn(8, width, device=device) for width in (48, 48, 6))
    logits[:, 3:] -= 100 * idle

    def results(experts, rows):
        inputs = [tensor[rows].clone().requires_grad_() for tensor in (x, logits)]
        (y := experts(*inputs)).backward(dy[rows])
        return [y, *(tensor.grad for tensor in inputs)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LIGER_MODELS_BACKEND", backend)
        torch.testing.assert_close(results(spread, own), [tensor[own] for tensor in results(whole, slice(8))])
    for name, param in spread.named_parameters():
        assert len(param.to_local()) == 3
        torch.testing.assert_close(param.grad.full_tensor(), whole.get_parameter(name).grad)


@pytest.mark.parametrize("idle", [False, True])
def test_a_layer_with_lopsided_routing(world, idle):
    if world.device == "cuda" or INTERPRETED:
        world.call(lopsided_layer, world.device, "triton", idle)
    world.call(lopsided_layer, world.device, "reference", idle)


def offloaded_sizes():
    experts = Experts(4, 16, 8, top_k=2)
    for param in experts.parameters():
        param.detach().normal_()
    spread_experts(experts, dist.init_device_mesh("cpu", (2,)))
    x, offloader = torch.randn(3, 16, requires_grad=True), Offloader()
    offload = offloader.for_layer(x, 1000, carry=False)
    with pytest.MonkeyPatch.context() as patch, SavedTensors((), offload).active():
        patch.setenv("LIGER_MODELS_BACKEND", "triton")
        y = experts(x, torch.tensor([1.0, 0, 1, 0]).expand(3, 4))
    sizes = [len(each().data) for each in offload.sent]
    del y
    return sizes


@pytest.mark.skipif(not INTERPRETED, reason="the kernels run on the CPU only in Triton's interpreter")
def test_offloading_takes_the_rows_and_leaves_the_weights(gloo):
    for sizes in gloo.call(offloaded_sizes):
        assert max(sizes) == 6 * 16 * 4  # the smaller stack has 16 rows


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_spread_experts_train_as_one_process(gloo, pretrained, tmp_path, case):
    family, options = CASES[case]
    gloo.compare(pretrained(family), tmp_path, EP, **options)
    assert "the experts over 2" in gloo.printed[0]


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["qlora", "low-memory", pytest.param("fp8-base", marks=needs_fp8)])
def test_they_do_on_nccl(nccl, pretrained, tmp_path, case):
    family, options = CASES[case]
    nccl.compare(pretrained(family), tmp_path, EP, **options)


def run_gathered_on_older_torch(*args, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(job_plan, "with_gathered_weights", lambda plan, *_: replace(plan, keep_gathered=True))
        patch.setattr(sharding, "SHARDS_INTEGERS", False)
        run(*args, **options)


@pytest.mark.slow
def test_weights_that_stay_gathered_and_codes_that_fsdp2_leaves_alone(world_of_4, pretrained, tmp_path):
    base, options = pretrained("qwen3_moe"), dict(load_in_4bit=True, gradient_checkpointing=True, max_steps=3)
    one = world_of_4.alone(base, tmp_path / "one", **options)
    world_of_4.call(run_gathered_on_older_torch, base, tmp_path / "four", **world_of_4.options(**options | EP))
    assert_close_runs(tmp_path / "four", one)


def test_a_run_with_biases_recomputation_and_clipping_resumes_exactly(world, pretrained, tmp_path):
    base, options = pretrained("gpt_oss"), dict(gradient_checkpointing=True, max_grad_norm=0.1, max_steps=4)
    world.compare(base, tmp_path, EP, **options)
    world.run(base, tmp_path / "resumed", resume_from_checkpoint=tmp_path / "ranks/checkpoint-3", **options)
    assert "the experts over 2" in world.printed[0]
    assert_same_run(tmp_path / "resumed", tmp_path / "ranks")


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        (EP, {}),
        pytest.param(EP | dict(dp_replicate_size=2), dict(lora_r=3), marks=pytest.mark.slow),
        pytest.param(dict(ep_size=4, cp_size=2), dict(output_router_logits=True), marks=pytest.mark.slow),
    ],
    ids=["sharded", "copies", "context"],
)
def test_other_layouts_combine_with_it_and_resume_it(world_of_4, pretrained, tmp_path, layout, options):
    """One process takes the first step, the ranks the second, and one process the third."""
    base, options = pretrained("gpt_oss"), options | dict(max_steps=3, save_steps=1)
    one, ranks = world_of_4.alone(base, tmp_path / "one", **options), tmp_path / "ranks"
    world_of_4.run(base, ranks, resume_from_checkpoint=one / "checkpoint-1", **options | layout)
    assert_close_runs(ranks, one)
    options |= dict.fromkeys(layout, 1)
    world_of_4.alone(base, tmp_path / "again", resume_from_checkpoint=ranks / "checkpoint-2", **options)
    assert_close_runs(tmp_path / "again", one)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["grpo", "distill"])
def test_sampling_and_a_teacher_whose_experts_do_not_split(gloo, pretrained, tmp_path, name):
    base, teacher = pretrained("qwen3_moe"), tmp_path / "teacher"
    from_config(replace(load_config(base), num_experts=3), device="cpu").save_pretrained(teacher)
    load_tokenizer(base).save_pretrained(teacher)
    gloo.compare(base, tmp_path, EP, packing=None, **task_options(name, teacher))


@pytest.mark.parametrize(
    ("family", "world_size", "flags", "message"),
    [
        ("qwen3", 2, EP, "qwen3 model has no experts. .* has --ep-size 1.$"),
        ("gpt_oss", 4, dict(ep_size=3), "must divide .* has --ep-size 4.$"),
        ("gpt_oss", 8, dict(ep_size=4), "4 experts do not split evenly over the 8 .* has --dp-replicate-size 2.$"),
    ],
)
def test_an_impossible_layout_is_refused_with_the_nearest(pretrained, family, world_size, flags, message):
    settings, config = TrainSettings(family, **flags), load_config(pretrained(family))
    with pytest.raises(ValueError, match=message):
        require_possible(arrange(Ranks(torch.device("cpu"), world_size=world_size), settings), config, settings)
