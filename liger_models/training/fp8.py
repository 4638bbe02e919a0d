"""Training with FP8 matmuls in the decoder's projections, the experts and the head."""

import torch
from torch import nn

from liger_models.architectures.adaptable import AdaptedLinear
from liger_models.architectures.decoder import Block
from liger_models.architectures.experts import Experts
from liger_models.kernels.matmul.fp8_projection import ScaleCache
from liger_models.kernels.matmul.fp8_quantize import ALIGNMENT, is_aligned
from liger_models.kernels.runtime import backend_name
from liger_models.lora import decoder_matrices, holds_fp8
from liger_models.lora.targets import PROJECTION
from liger_models.model import Model


def check_device(device: torch.device) -> None:
    """Raises unless `device` has the FP8 matmuls, or is a CPU, which emulates them."""
    if device.type in ("cpu", "meta"):
        return
    needed = "FP8 training needs an NVIDIA GPU of compute capability 9.0 or later, such as an H100"
    if device.type != "cuda":
        raise ValueError(f"{needed}, not a {device.type} device. Train without it.")
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip or card.major < 9:
        capability = "" if torch.version.hip else f" ({card.major}.{card.minor})"
        raise ValueError(f"{needed}; this one is {card.name}{capability}. Train without it.")


def _tower_linears(model: Model) -> dict[str, nn.Linear]:
    """Those in a vision tower's layers that are trained whole, and whose sizes suit FP8."""
    found: dict[str, nn.Linear] = {}
    decoder = set(model.model.decoder.modules())
    for path, block in model.named_modules():
        if isinstance(block, Block) and block not in decoder:
            linears = {name: m for name, m in block.named_modules(prefix=path) if isinstance(m, nn.Linear)}
            plain = all(type(m) in (nn.Linear, AdaptedLinear) and m.weight.requires_grad for m in linears.values())
            if plain and all(is_aligned(m.weight.shape) for m in linears.values()):
                found |= linears
    return found


def enable_fp8(model: Model, device: torch.device | str | None = None, *, like: Model | None = None) -> str:
    """Has the projections, experts and head multiply in FP8 whenever `model` is in training mode. No weight changes.

    `device` is where it will run, if it is not there yet. A frozen vision tower is left out, unless the same tower is
    trained in the model that this one is the reference of, `like`. Returns a sentence on what is and is not in FP8.
    """
    device = torch.device(device or model.device)
    check_device(device)
    dtype = str(model.dtype).removeprefix("torch.")
    if device.type == "cuda" and model.dtype != torch.bfloat16:
        raise ValueError(f"FP8 training needs a bfloat16 model, but this one is {dtype}.")
    others = (
        name for name, m in model.model.decoder.layers.named_modules() if type(m) not in (nn.Linear, AdaptedLinear)
    )
    if wrapped := list(filter(PROJECTION.search, others)):
        raise ValueError(f"layers.{wrapped[0]} has been wrapped or replaced. Turn FP8 on before doing that.")
    found, modules = list(decoder_matrices(model)), dict(model.named_modules())
    linears = {path: module for path, module, _ in found if isinstance(module, nn.Linear)}
    for path, linear in linears.items():
        if not is_aligned((linear.out_features, linear.in_features)):
            raise ValueError(
                f"FP8 needs matrices whose sides are multiples of {ALIGNMENT}, "
                f"but {path} is {linear.out_features} × {linear.in_features}."
            )
    tower = [m for m in map(modules.get, _tower_linears(like or model)) if isinstance(m, nn.Linear)]
    experts = [(m, name) for _, m, name in found if isinstance(m, Experts) and is_aligned(m.matrix_shape(name))]
    for adapted in map(AdaptedLinear.convert, (*linears.values(), *tower)):
        adapted.fp8 = adapted.fp8 or ScaleCache()
    for module, name in experts:
        module.fp8 = {name: ScaleCache(), **module.fp8}
    model.fp8 = model.fp8 or ScaleCache()

    parts = [f"{len(linears)} projections", *["the experts"] * bool(experts), *["the vision tower"] * bool(tower)]
    emulated = device.type == "cpu" or backend_name(device) == "reference"
    held = " The frozen base is held in FP8, and evaluation uses it as rounded." if holds_fp8(model) else ""
    return (
        f"FP8{', emulated, which is slower' * emulated}: {', '.join(parts)} and the head's cross-entropy. "
        f"The rest, and evaluation, stay in {dtype}.{held}"
    )
