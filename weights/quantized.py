"""The quantised formats that checkpoints are published in: MXFP4, and FP8 with scales by block or by tensor."""

from typing import Any

import torch
from torch import Tensor

from liger_models.kernels.matmul.dequantize import dequantize
from liger_models.weights.reading import USE_UNQUANTIZED, Stored


def check_quantization(quantization: Any) -> None:
    """Refuses a `quantization_config` that `decode` cannot serve."""
    method = quantization.get("quant_method") if isinstance(quantization, dict) else None
    if method == "fp8":
        match quantization.get("weight_block_size", ()):
            case None:  # one scale for each tensor
                return
            case [int(height), int(width)] if height > 0 and width > 0:
                return
        method = "fp8 without a weight_block_size"
    if method != "mxfp4":
        raise ValueError(
            f"The checkpoint is quantised with {method or 'an unnamed method'} (quantization_config); {USE_UNQUANTIZED}"
        )


def decode(tensors: dict[str, Stored], quantization: dict[str, Any]) -> dict[str, Stored]:
    """Replaces each quantised tensor and its scales by the floating-point tensor that they stand for."""
    method = quantization.get("quant_method")
    decoded = dict(tensors)
    for key, tensor in tensors.items():
        if key.endswith(".qweight"):  # their older tools leave quantization_config out
            raise ValueError(f"The checkpoint is quantised with GPTQ or AWQ (it holds {key}); {USE_UNQUANTIZED}")
        if method == "mxfp4" and key.endswith("_blocks"):
            name = key.removesuffix("_blocks")
            scales = _take_scales(decoded, f"{name}_scales", tensor.shape[:-1])
            decoded[name] = _mxfp4(decoded.pop(key), scales)
        elif method == "fp8" and tensor.dtype == "F8_E4M3" and len(tensor.shape) >= 2:
            *experts, rows, columns = tensor.shape
            height, width = (blocks := quantization["weight_block_size"]) or (rows, columns)
            grid = (*experts, -(-rows // height), -(-columns // width)) if blocks else ()
            decoded.pop(f"{key.removesuffix('weight')}activation_scale", None)  # activations are not quantised here
            decoded[key] = _fp8(tensor, _take_scales(decoded, f"{key}_scale_inv", grid), height, width)
    return decoded


def _take_scales(tensors: dict[str, Stored], key: str, shape: tuple[int, ...]) -> Stored:
    if key not in tensors:
        raise ValueError(f"The checkpoint lacks {key}, the scales of a quantised tensor. Download it again.")
    if tensors[key].shape != shape:
        raise ValueError(f"{key} has shape {list(tensors[key].shape)}, but its tensor needs {list(shape)} scales.")
    return tensors.pop(key)


def _mxfp4(blocks: Stored, scales: Stored) -> Stored:
    """Blocks [experts, out, in / 32, 16] as the [experts, in, out] of unquantised GPT-OSS."""
    if blocks.shape[3:] != (16,) or {blocks.dtype, scales.dtype} != {"U8"}:
        raise ValueError(f"{blocks.key} must be uint8 [experts, out, in / 32, 16], with uint8 scales, to be MXFP4.")
    experts, out_features, groups, _ = blocks.shape

    def copy_to(out: Tensor, start: int) -> None:
        for index, matrix in enumerate(out, start):  # an expert at a time keeps the temporaries small
            codes, exponents = (part.read(out.device, torch.uint8, index, index + 1)[0] for part in (blocks, scales))
            matrix.copy_(dequantize(codes, exponents, torch.float32).T)

    return Stored(blocks.key, (experts, groups * 32, out_features), "BF16", copy_to, mxfp4=(blocks, scales))


def _fp8(weight: Stored, scales: Stored, height: int, width: int) -> Stored:
    """A matrix, or a stack of them, with a scale for each height × width block. Blocks at the edges may be smaller."""

    def copy_to(out: Tensor, start: int) -> None:
        grid, stop = scales.read(out.device, torch.float32), start + len(out)
        values = weight.read(out.device, torch.float8_e4m3fn, start, stop).float()
        if grid.ndim:
            grid, first = (grid, start) if out.ndim == 2 else (grid[start:stop], 0)
            rows = torch.arange(first, first + out.shape[-2], device=out.device) // height
            columns = torch.arange(out.shape[-1], device=out.device) // width
            grid = grid[..., columns][..., rows, :]
        out.copy_(values.mul_(grid))  # despite its name, weight_scale_inv multiplies

    return Stored(weight.key, weight.shape, "BF16", copy_to)
