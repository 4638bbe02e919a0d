"""Toy data and a short run for each post-training task."""

import random

import pytest
import torch

from tests.training.runs import WORDS, metrics, run, sentences, weights


def words(generator, most):
    return "".join(" " + word for word in generator.choices(WORDS, k=generator.randint(1, most)))


def pairs(count=7, seed=0):
    """The chosen answer ends with a cat, and the rejected one with a dog."""
    draw = random.Random(seed)
    return [
        dict(prompt="the" + words(draw, 4), chosen=words(draw, 5) + " cat", rejected=words(draw, 5) + " dog")
        for _ in range(count)
    ]


def prompts(count=5, seed=0):
    return [dict(prompt=row["prompt"], wanted="cat") for row in pairs(count, seed)]


def mentions(completions, wanted, **_):
    return [text.count(word) for text, word in zip(completions, wanted, strict=True)]


def checksum(completion_ids):
    """Differs between nearly any two completions, so that every step has a gradient."""
    return [sum(ids) / 1000 for ids in completion_ids]


def fading(completion_ids, prompts, trainer_state):
    """Nothing tells the answers to some prompts apart, and in the second step to any."""
    teaches = [len(prompt) % 4 and trainer_state.global_step != 1 for prompt in prompts]
    return [score if varied else 0.1 for score, varied in zip(checksum(completion_ids), teaches, strict=True)]


def task_options(name, teacher):
    """Every task, and the variants that take another path. All have a short last step in an epoch."""
    paired = dict(task=name, dataset=pairs(), eval_dataset=pairs(3, seed=1))
    sampled = dict(dataset=prompts(), eval_dataset=prompts(3, seed=1), max_completion_length=4)
    special = {
        "grpo": sampled | dict(task="grpo", reward=checksum, num_generations=2, num_iterations=2, beta=0.1),
        "lean-grpo": sampled | dict(task="grpo", reward=fading, num_generations=2, weight_decay=0.1),
        "distill": dict(task=name, teacher=teacher, dataset=sentences(14), eval_dataset=sentences(3, seed=1)),
        "on-policy": sampled | dict(task="distill", teacher=teacher, lmbda=1),
    }
    # Adam turns the rounding noise in a gradient that is really 0 into a whole step, unless epsilon is far above it.
    return special.get(name, paired) | dict(max_steps=3, eval_steps=0, save_steps=0, adam_epsilon=1e-4)


NAMES = ["dpo", "orpo", "cpo", "simpo", "kto", "reward", "grpo", "distill", "on-policy"]


def run_task(name, model, teacher, folder, **options):
    return run(model, folder, **task_options(name, teacher) | options)


def assert_close_runs(folder, expected):
    for line, expected_line in zip(metrics(folder), metrics(expected), strict=True):
        assert line == pytest.approx(expected_line, rel=1e-4, abs=1e-5)  # margins are differences of sums near -40
    torch.testing.assert_close(weights(folder), weights(expected))
