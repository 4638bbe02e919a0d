"""Fills matrices that a model keeps in four bits, without ever holding more than a piece of one unquantised."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from liger_models.architectures.adaptable import Adaptable
from liger_models.architectures.experts import Experts
from liger_models.kernels.matmul.dequantize import NF4_BLOCK, quantize_nf4
from liger_models.kernels.matmul.fp8_frozen import is_held_in_fp8
from liger_models.weights import fp8_base
from liger_models.weights.filling import stored_tensors
from liger_models.weights.reading import Stored

_PIECE = 2**24  # elements quantised at once; their float32 temporaries take some 300 MB


def packed_matrices(model: nn.Module) -> Iterator[tuple[str, Adaptable, str]]:
    """Each four-bit or FP8 matrix: its parameter's full name, its module, and its name there."""
    for path, module in model.named_modules():
        if isinstance(module, Adaptable):
            for name in module.MATRICES:
                if module.part(name, "scales") is not None:
                    yield f"{path}.{name}", module, name


def reserve_mxfp4(model: nn.Module) -> None:
    """Gives the experts of a model on the meta device the shapes of MXFP4, so that they load as they are stored."""
    for module in model.modules():
        if isinstance(module, Experts):
            for name in module.MATRICES:
                *rows, inputs = module.matrix_shape(name)
                codes = torch.empty(*rows, inputs // 32, 16, dtype=torch.uint8, device="meta")
                module.set_quantized(name, codes, codes.new_empty(codes.shape[:-1]))


def unpacked_parameters(model: nn.Module) -> dict[str, Tensor]:
    """The parameters in the shapes that a checkpoint has for them: each four-bit matrix dense, and without scales."""
    parameters = stored_tensors(model)
    for key, module, name in packed_matrices(model):
        dense = torch.empty(module.matrix_shape(name), device="meta")
        parameters[key] = dense.mT if module.transposed else dense
        del parameters[f"{key}_scales"]
    return parameters


def pack(model: nn.Module, tensors: dict[str, Stored], dtype: torch.dtype) -> dict[str, Stored]:
    """`tensors`, with codes and scales in place of each matrix that the model keeps in four bits or in FP8."""
    packed = dict(tensors)
    for key, module, name in packed_matrices(model):
        rounds = module.part(name, "scales").is_floating_point()  # MXFP4 is loaded as it is stored
        encode = fp8_base.codes_and_scales if is_held_in_fp8(getattr(module, name)) else _nf4
        shape = module.matrix_shape(name)
        parts = encode(tensors[key], shape, module.transposed, dtype) if rounds else tensors[key].mxfp4
        if parts is None:
            raise ValueError(f"The model keeps {key} in MXFP4, and this checkpoint does not. Build it with from_hub.")
        packed[key], packed[f"{key}_scales"] = parts
    return packed


def _nf4(dense: Stored, shape: tuple[int, ...], transposed: bool, dtype: torch.dtype) -> tuple[Stored, Stored]:
    """The codes and scales of a matrix [..., out, in], which is first rounded to `dtype` as a plain load would."""
    step = max(1, _PIECE // math.prod(shape[1:]))
    waiting: dict[int, list[Tensor]] = {}  # one pass makes both parts, so the second waits here for its turn

    def copy_to(part: int, out: Tensor, start: int) -> None:
        if part not in waiting:
            stop = start + len(out)
            pieces = (dense.read(out.device, dtype, row, min(row + step, stop)) for row in range(start, stop, step))
            pairs = [quantize_nf4(piece.mT.contiguous() if transposed else piece) for piece in pieces]
            waiting.update({index: [pair[index] for pair in pairs] for index in (0, 1)})
        torch.cat(waiting.pop(part), out=out)

    blocks = (*shape[:-1], shape[-1] // NF4_BLOCK)
    return (
        Stored(dense.key, (*blocks, NF4_BLOCK // 2), "U8", partial(copy_to, 0)),
        Stored(dense.key, blocks, "BF16" if dtype == torch.bfloat16 else "F32", partial(copy_to, 1)),
    )
