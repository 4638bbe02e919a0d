"""The GRPO jobs' reward. Every tool calls it between sampling and updating, so its call also marks that moment."""

import zlib
from typing import Any

SAMPLED = "the answers are sampled"


def reward(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    """Differs within every group, so that no tool can skip one."""
    print(SAMPLED, flush=True)
    return [zlib.crc32(completion[0]["content"].encode()) / 2**32 for completion in completions]
