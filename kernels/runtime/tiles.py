"""Launch settings by platform. Nothing is tuned at run time: `benchmarks/tune.py` measures these tables."""

import functools
from typing import NamedTuple

import torch


class Platform(NamedTuple):
    name: str  # "hopper", "interpreter", or "other" for every GPU without measured tables
    processors: int
    warp_size: int = 32


class RowTile(NamedTuple):
    """For kernels that are bound by memory."""

    elements: int  # in one program's tile
    per_thread: int
    waves: int = 1  # programs on each processor, for a kernel that loops over tiles
    stages: int = 1
    most_threads: int = 1024
    turns: int = 1  # consecutive tiles for one program


class MatmulTile(NamedTuple):
    """For kernels that are bound by arithmetic. A program owns `rows` (× `columns`) and loops in blocks of `step`."""

    rows: int
    step: int
    warps: int
    stages: int
    columns: int = 0
    registers: bool = False  # whether attention holds the rows that it owns in registers, or in shared memory


ROW_TILES = {
    "norm": RowTile(4096, 16),
    "norm_backward": RowTile(4096, 32, waves=2, stages=3, most_threads=512),
    "head_norm_backward": RowTile(1024, 16, waves=8, stages=3),
    "rope": RowTile(4096, 16),
    "rope_backward": RowTile(2048, 32, turns=4),  # where it also sums the gradients of the norms' weights
    "activation": RowTile(2048, 16),
    "cross_entropy": RowTile(8192, 16),
    "divergence": RowTile(2048, 16),
    "logprobs": RowTile(4096, 16, stages=3),
    "logprobs_backward": RowTile(8192, 32),
    "sample": RowTile(8192, 8),
    "distillation": RowTile(4096, 16),
    "route": RowTile(2048, 16),
    "move_rows": RowTile(2048, 16),
    "expert_activation": RowTile(2048, 8),
    "column_sums": RowTile(8192, 32),
    "adamw": RowTile(2048, 8),
    "adamw_8bit": RowTile(1024, 16, stages=3, turns=8),
    "dequantize": RowTile(4096, 16),
    "softmax": RowTile(4096, 16, most_threads=512),
    "softmax_backward": RowTile(4096, 16, most_threads=512),
    "sparsemax": RowTile(4096, 32, most_threads=512),
    "poly_norm": RowTile(4096, 16, most_threads=512),
    "poly_norm_backward": RowTile(4096, 16, most_threads=512),
    "group_norm": RowTile(4096, 32, most_threads=512),
    "compensated_add": RowTile(2048, 16),
    "dyt": RowTile(4096, 16),
    "dyt_backward": RowTile(1024, 8, waves=6, stages=3),
    "causal_conv": RowTile(4096, 32),
    "causal_conv_backward": RowTile(1024, 8, stages=4, turns=32),
    "gated_norm": RowTile(2048, 16),
    "gated_norm_backward": RowTile(1024, 8, waves=8, stages=3),
    "delta_step": RowTile(4096, 32),
    "embedding": RowTile(2048, 16),
    "embedding_backward": RowTile(1024, 8),
}

# For 16-bit operands. Attention is keyed by its head size, padded to a power of two.
HOPPER_TILES = {
    ("attention", 64): MatmulTile(64, 64, 4, 3),
    ("attention", 128): MatmulTile(64, 64, 4, 3, registers=True),
    ("attention", 256): MatmulTile(64, 64, 4, 3),
    ("attention", 512): MatmulTile(64, 64, 8, 1),
    ("attention_dq", 64): MatmulTile(64, 32, 4, 3, registers=True),
    ("attention_dq", 128): MatmulTile(64, 64, 4, 3, registers=True),
    ("attention_dq", 256): MatmulTile(128, 32, 8, 3),
    ("attention_dq", 512): MatmulTile(32, 64, 8, 2),
    ("attention_dkv", 64): MatmulTile(64, 64, 4, 3),
    ("attention_dkv", 128): MatmulTile(64, 64, 4, 2),
    ("attention_dkv", 256): MatmulTile(128, 32, 8, 3),
    ("attention_dkv", 512): MatmulTile(32, 64, 8, 2),
    ("decode", 64): MatmulTile(16, 64, 4, 3),
    ("decode", 128): MatmulTile(16, 32, 2, 5),
    ("decode", 256): MatmulTile(16, 32, 4, 3),
    ("decode", 512): MatmulTile(16, 32, 8, 3),
    ("delta_solve", 0): MatmulTile(64, 64, 4, 1),  # a chunk's tokens, and a step over the values
    ("delta_scan", 0): MatmulTile(64, 64, 4, 2),
    ("delta_scan_backward", 0): MatmulTile(64, 64, 4, 3),
    ("delta_keys", 0): MatmulTile(64, 32, 4, 3),
    ("matvec", 0): MatmulTile(4, 1024, 4, 1),
    ("matvec_thin", 0): MatmulTile(1, 4096, 8, 1),
    ("matvec_4bit", 0): MatmulTile(4, 1024, 4, 1),
    ("skinny", 0): MatmulTile(64, 64, 4, 6, columns=64),
    ("skinny_wide", 0): MatmulTile(64, 64, 4, 4, columns=128),
    ("skinny_4bit", 0): MatmulTile(16, 128, 4, 4, columns=64),
    ("matmul_sum", 0): MatmulTile(128, 64, 8, 3, columns=256),
    ("grouped", 0): MatmulTile(128, 64, 8, 4, columns=256),
    ("grouped_few", 0): MatmulTile(16, 128, 4, 4, columns=64),
    ("grouped_weight", 0): MatmulTile(128, 64, 8, 4, columns=256),
}
# The Gluon kernels' layouts are written for this tile. Its stages and a finished tile fill shared memory.
GLUON_TILE = MatmulTile(128, 64, 8, 3, columns=256)
INT8_TILES = {
    "few": MatmulTile(16, 128, 4, 3, columns=32),
    "hopper": MatmulTile(128, 128, 8, 4, columns=256),
    "other": MatmulTile(128, 64, 8, 3, columns=128),
}
# Added to every launch on a type of device. An XPU's compiler then picks the large register file where it helps.
LAUNCH_OPTIONS = {"xpu": {"grf_mode": "auto"}}
DECODE_WAVES = 6  # decoding divides its keys among about this many programs for each processor
KEY_PROGRAMS = 8  # at least this many programs share each tile of keys in backward, if there are heads enough
TORCH_GROUPED_MM = {"grouped", "grouped_weight"}  # the products that go to torch's own kernel on Hopper
META_STANDS_FOR: torch.device | None = None  # if set, a launch on the meta device compiles its kernel for this GPU


@functools.cache
def platform(device: torch.device) -> Platform:
    if device.type == "meta" and META_STANDS_FOR:
        return platform(META_STANDS_FOR)
    if device.type in ("cpu", "meta"):
        return Platform("interpreter", 2)
    if device.type != "cuda":
        return Platform("other", 64)
    card = torch.cuda.get_device_properties(device)
    hopper = card.major == 9 and not torch.version.hip
    return Platform("hopper" if hopper else "other", card.multi_processor_count, card.warp_size)


def row_tile(name: str, width: int, device: torch.device) -> tuple[int, int, int]:
    """Rows in a tile of whole rows, their padded width, and the warps for it."""
    block = 1 << (width - 1).bit_length()
    rows = max(1, ROW_TILES[name].elements // block)
    return rows, block, warps(name, rows * block, device)


def register_limit(width: int) -> int:
    """The most elements that a program holds. Without wide loads, their addresses take registers too."""
    return 16384 if width % 8 == 0 else 8192


def long_row_tile(name: str, width: int, device: torch.device) -> tuple[int, int, int]:
    """As `row_tile`, for a kernel that loops over a row which is longer than its block. Such a row is alone."""
    longest = register_limit(width)
    return row_tile(name, width, device) if width <= longest else (1, longest // 2, warps(name, longest // 2, device))


def warps(name: str, elements: int, device: torch.device) -> int:
    threads = min(elements // ROW_TILES[name].per_thread, ROW_TILES[name].most_threads)
    return max(1, threads // platform(device).warp_size)


def matmul_tile(name: str, like: torch.Tensor, head: int = 0) -> MatmulTile:
    measured = platform(like.device).name == "hopper" and like.element_size() == 2 and head <= 512
    if measured or name.startswith("matvec"):  # which needs no shared memory
        return HOPPER_TILES[name, head and max(head, 64)]
    # Everything else gets tiles that fit 64 KiB of shared memory.
    row_bytes = (head or 64) * like.element_size()
    rows = max(16, min(64, 8192 // row_bytes))
    return MatmulTile(rows, min(rows, 32), 8 if head > 256 else 4, 2 if row_bytes <= 256 else 1, columns=rows)


def delta_tile(name: str, like: torch.Tensor, key_block: int) -> MatmulTile:
    card, row_bytes = platform(like.device), key_block * like.element_size()
    if card.name == "interpreter" or (card.name == "hopper" and like.element_size() == 2 and key_block <= 128):
        return HOPPER_TILES[name, 0]
    if row_bytes <= 256 and like.element_size() == 2:
        return MatmulTile(64, 16 if name == "delta_keys" else 32, 4, 1)
    return MatmulTile(64, 16, 256 // card.warp_size, 1)


def skinny_tile(x: torch.Tensor, columns: int, *, four_bit: bool) -> MatmulTile:
    """For the few rows of a decoding step."""
    card = platform(x.device)
    if card.name != "hopper" or x.element_size() != 2:
        return MatmulTile(16 if len(x) <= 16 else 32, 64, 4, 2, columns=32)
    if four_bit and len(x) <= 32:
        return HOPPER_TILES["skinny_4bit", 0]
    fills = len(x) > 64 and -(-len(x) // 64) * columns >= 128 * card.processors  # wide tiles reread the rows less
    return HOPPER_TILES["skinny_wide" if fills else "skinny", 0]
