"""The fixed training workloads on which this project and its peers are compared.

Published dimensions, random bf16 weights, random tokens, AdamW, at most 78 GiB of GPU memory.
A name that ends in -Nl keeps only the first N layers, so that a full fine-tune fits one card.
"""

from dataclasses import dataclass
from typing import Any

import torch

MEMORY_CAP = 78 * 2**30
MODES = ("ours", "fp8", "low-memory", "low-memory-no-graphs")  # our step as it comes, and with these flags


@dataclass(frozen=True)
class Workload:
    config: dict[str, Any]
    batch: int
    length: int
    recompute: bool = False  # whether the peers need gradient checkpointing to fit
    kept_layers: int = 0  # how many layers the tuned peers then have room to leave out of it
    accumulate: int = 1
    lora_rank: int = 0
    lora_targets: tuple[str, ...] = ()  # our default's, for the peers, where PEFT's all-linear would take more
    tiles_per_row: int = 0
    image_sizes: tuple[tuple[int, int], ...] = ()  # in each row: the rows and columns of tokens of each image
    documents: int = 0  # packed documents in the row, cut at new random places in every step
    four_bit: bool = False
    alone: bool = False  # no peer is run: four bits need bitsandbytes, and the long row would take them minutes
    memory: int = MEMORY_CAP  # the free memory that our step plans for
    by_name: bool = False  # it runs only when it is named

    @property
    def tokens(self) -> int:
        return self.accumulate * self.batch * self.length

    @property
    def image_tokens(self) -> int:
        """In a row."""
        return 256 * self.tiles_per_row + sum(rows * columns for rows, columns in self.image_sizes)


def decoder(
    model_type: str, vocab: int, hidden: int, mlp: int, layers: int, heads: int, kv: int, head: int, **more: Any
) -> dict[str, Any]:
    return dict(
        model_type=model_type,
        vocab_size=vocab,
        hidden_size=hidden,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv,
        head_dim=head,
        max_position_embeddings=32768,
        **more,
    )


LLAMA_1B = decoder("llama", 128256, 2048, 8192, 16, 32, 8, 64, tie_word_embeddings=True)
QWEN3_8B = decoder("qwen3", 151936, 4096, 12288, 36, 32, 8, 128, tie_word_embeddings=False)
GPT_OSS_20B = decoder(
    "gpt_oss", 201088, 2880, 2880, 24, 64, 8, 64, num_local_experts=32, num_experts_per_tok=4, sliding_window=128
)
QWEN3_5_9B = decoder("qwen3_5_text", 248320, 4096, 12288, 32, 16, 4, 256)
QWEN3_5_35B = decoder("qwen3_5_moe_text", 248320, 2048, 512, 40, 16, 2, 256, num_experts=256, num_experts_per_tok=8)
QWEN3_5_LORA: dict[str, Any] = dict(
    lora_rank=16,
    lora_targets=(*(f"{name}_proj" for name in "q k v o out gate up down".split()), "in_proj_qkv", "in_proj_z"),  # noqa: SIM905
    by_name=True,
)
GEMMA4: dict[str, Any] = dict(
    sliding_window=1024, attention_k_eq_v=True, hidden_size_per_layer_input=0, final_logit_softcapping=30.0
)
GEMMA4_12B = decoder("gemma4_text", 262144, 3840, 15360, 48, 16, 8, 256, num_global_key_value_heads=1, **GEMMA4)
GEMMA4_26B = decoder("gemma4_text", 262144, 2816, 2112, 30, 16, 8, 256, num_global_key_value_heads=2, **GEMMA4)
GEMMA4_26B |= dict(enable_moe_block=True, num_experts=128, top_k_experts=8, moe_intermediate_size=704)
INTERNVL3_2B = dict(
    model_type="internvl",
    image_token_id=151667,
    tie_word_embeddings=False,
    text_config=decoder("qwen2", 151674, 1536, 8960, 28, 12, 2, 128, tie_word_embeddings=False),
    vision_config=dict(
        hidden_size=1024, intermediate_size=4096, num_hidden_layers=24, num_attention_heads=16, attention_bias=True
    ),
)
MROPE = dict(rope_type="default", rope_theta=5e6, mrope_section=[24, 20, 20], mrope_interleaved=True)
QWEN3_VL_8B = dict(
    model_type="qwen3_vl",
    image_token_id=151655,
    text_config=QWEN3_8B | dict(model_type="qwen3_vl_text", rope_parameters=MROPE),
    vision_config=dict(out_hidden_size=4096),
)

WORKLOADS = {
    "llama-3.2-1b": Workload(LLAMA_1B, 4, 4096),
    "llama-3.2-1b-packed": Workload(LLAMA_1B, 1, 16384, documents=24),
    "qwen3-0.6b": Workload(decoder("qwen3", 151936, 1024, 3072, 28, 16, 8, 128, tie_word_embeddings=True), 4, 4096),
    "qwen3-8b": Workload(QWEN3_8B, 2, 4096, recompute=True, kept_layers=24),
    "qwen3-8b-accumulated": Workload(QWEN3_8B, 2, 4096, recompute=True, kept_layers=9, accumulate=4),
    "qwen3-8b-lora": Workload(QWEN3_8B, 1, 4096, lora_rank=16),
    "gemma3-1b": Workload(decoder("gemma3_text", 262144, 1152, 6912, 26, 4, 1, 256, sliding_window=512), 2, 4096),
    "olmo3-7b": Workload(
        decoder("olmo3", 100278, 4096, 11008, 32, 32, 32, 128, sliding_window=4096),
        1,
        8192,
        recompute=True,
        kept_layers=24,
    ),
    "hunyuan-1.8b": Workload(
        decoder("hunyuan_v1_dense", 120818, 2048, 6144, 32, 16, 4, 128, tie_word_embeddings=True), 2, 4096
    ),
    "qwen3-30b-a3b-6l": Workload(
        decoder(
            "qwen3_moe",
            151936,
            2048,
            6144,
            6,
            32,
            4,
            128,
            num_experts=128,
            num_experts_per_tok=8,
            moe_intermediate_size=768,
            norm_topk_prob=True,
        ),
        4,
        4096,
    ),
    "gpt-oss-20b-4l": Workload(GPT_OSS_20B | {"num_hidden_layers": 4}, 2, 4096),
    "internvl3-2b": Workload(INTERNVL3_2B, 4, 2048, tiles_per_row=5),
    "qwen3-8b-qlora": Workload(QWEN3_8B, 1, 4096, lora_rank=16, four_bit=True, alone=True, memory=11 * 2**30),
    "qwen3-8b-lora-128k": Workload(QWEN3_8B, 1, 131072, lora_rank=16, alone=True, memory=40 * 2**30),
    "gpt-oss-20b-qlora": Workload(GPT_OSS_20B, 1, 4096, lora_rank=16, four_bit=True, alone=True, memory=29 * 2**29),
    "qwen3-vl-8b-lora": Workload(
        QWEN3_VL_8B,
        1,
        4096,
        image_sizes=((15, 20), (32, 24), (8, 8), (22, 40)),  # 640 × 480, 768 × 1024, 256 × 256 and 1280 × 704
        lora_rank=16,
        lora_targets=("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),
        by_name=True,
    ),
    "gemma4-12b-lora": Workload(GEMMA4_12B, 1, 2048, lora_rank=16, by_name=True),
    "gemma4-26b-a4b-6l": Workload(GEMMA4_26B | {"num_hidden_layers": 6}, 1, 4096, by_name=True),
    "qwen3.5-9b-lora": Workload(QWEN3_5_9B, 1, 4096, **QWEN3_5_LORA),
    "qwen3.5-9b-lora-packed": Workload(QWEN3_5_9B, 1, 4096, documents=6, **QWEN3_5_LORA),
    "qwen3.5-35b-a3b-4l-packed": Workload(QWEN3_5_35B | {"num_hidden_layers": 4}, 1, 16384, documents=24, by_name=True),
}


def random_batch(work: Workload) -> dict[str, Any]:
    """One micro-batch on the host: `input_ids`, unshifted `labels`, and any `position_ids` or images."""
    ids = torch.randint(10, 100_000, (work.batch, work.length))
    if work.documents:
        cuts = (torch.randperm(work.length - 1)[: work.documents - 1] + 1).sort().values
        lengths = torch.tensor([0, *cuts, work.length]).diff().tolist()
        positions = torch.cat([torch.arange(length) for length in lengths])[None]
        return {"input_ids": ids, "labels": ids.masked_fill(positions == 0, -100), "position_ids": positions}
    if not work.image_tokens:
        return {"input_ids": ids, "labels": ids}
    image_token = work.config["image_token_id"]
    start = 4
    for count in [rows * columns for rows, columns in work.image_sizes] or [work.image_tokens]:
        ids[:, start : start + count] = image_token
        start += count + 4
    if work.image_sizes:
        grids = torch.tensor([(1, 2 * rows, 2 * columns) for rows, columns in work.image_sizes] * work.batch)
        images = {"pixel_values": torch.randn(int(grids.prod(1).sum()), 1536).bfloat16(), "image_grid_thw": grids}
        images["mm_token_type_ids"] = (ids == image_token).long()
    else:
        images = {"pixel_values": torch.randn(work.batch * work.tiles_per_row, 3, 448, 448).bfloat16()}
    return {"input_ids": ids, "labels": ids.masked_fill(ids == image_token, -100), **images}
