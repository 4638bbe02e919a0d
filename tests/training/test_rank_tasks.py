"""Each task on two ranks, against one process."""

import pytest

from tests.marks import mark_slow
from tests.training.runs import metrics
from tests.training.task_runs import NAMES, task_options
from tests.training.world import SHARDED


@pytest.mark.parametrize("name", mark_slow([*NAMES, "lean-grpo"], "orpo", "cpo", "simpo", "on-policy"))
def test_every_task_equals_one_process(name, world, pretrained, tmp_path):
    options = task_options(name, pretrained("llama"))
    if name in ("distill", "on-policy"):  # a student that starts as its teacher has nothing to learn
        options |= dict(from_scratch=True, packing=False if name == "distill" else None)
    if name == "dpo":
        options |= dict(lora_r=2, lora_target_modules=["all-linear", "lm_head"])
    if name == "kto":  # it pairs a prompt with the answer of the next row
        options |= dict(per_device_train_batch_size=2)
    if "max_completion_length" in options and world.device != "cpu":  # in bf16, the more samples, the likelier a tie
        options |= dict(max_steps=2, eval_strategy="no", eval_steps=0.25)
        if name == "grpo":  # and a ratio at the clip's edge may fall on either side
            options |= dict(epsilon=0.9, epsilon_high=9)
    world.compare(pretrained("llama"), tmp_path, SHARDED, **options)
    if name == "lean-grpo":
        assert [line["grad_norm"] > 0 for line in metrics(tmp_path / "ranks")[:2]] == [True, False]
