"""Between a model's LoRA adapters and the files that `liger_models.weights.adapters` reads and writes."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from liger_models.architectures.adaptable import Adaptable
from liger_models.lora import adaptable, add_lora, matrices
from liger_models.model import Model
from liger_models.weights import adapters, writing
from liger_models.weights.reading import INDEX_FILE, SINGLE_FILE, Stored


def factors(model: Model) -> dict[str, nn.Parameter]:
    """The adapters' parameters, by name."""
    return {name: value for name, value in model.named_parameters() if name.endswith(("_lora_A", "_lora_B"))}


def attach(model: Model, adapter: adapters.Adapter) -> None:
    """Adds adapters to the matrices that the file has factors for, with the file's ranks and scales."""
    paths = dict.fromkeys(path for path, _ in adapter.factors(_shapes(model), model.config.model_type))
    r, alpha, dropout = (adapter.options[name] for name in ("r", "lora_alpha", "lora_dropout"))
    add_lora(model, r, alpha * r**0.5 if adapter.options.get("use_rslora") else alpha, dropout, list(paths))
    for path, module, name in matrices(model):
        if path in paths:
            owner = adaptable(module)
            owner.add_adapter(name, *adapter.rank_and_scale(path), dropout, owner.part(name, "lora_A").dtype)


def read(model: Model, adapter: adapters.Adapter) -> dict[str, Stored]:
    """The file's factors, by their parameters' names."""
    shapes = _shapes(model)
    return {
        f"{path}{'.weight' if len(shapes[path]) == 2 else ''}_lora_{letter}": tensor
        for (path, letter), tensor in adapter.factors(shapes, model.config.model_type).items()
    }


def draw(model: Model) -> dict[str, Stored]:
    """Fresh factors, as `add_lora` starts them. Each is drawn whole on the CPU, so sharding does not change it."""

    def copy_to(shape: torch.Size, bound: float, seed: int, out: Tensor, start: int) -> None:
        whole = torch.empty(shape).uniform_(-bound, bound, generator=torch.Generator().manual_seed(seed))
        out.copy_(whole[start : start + len(out)])

    fresh = {}
    for name, parameter in factors(model).items():
        shape, seed = parameter.shape, int(torch.randint(2**62, ()))
        bound = shape[-1] ** -0.5 if name.endswith("A") else 0.0
        fresh[name] = Stored(name, tuple(shape), "F32", partial(copy_to, shape, bound, seed))
    return fresh


def write(model: Model, staging: Path, tensors: writing.Tensors) -> None:
    """Writes the adapter's two files into a folder's staging folder."""
    assert model.lora is not None
    if any((staging.parent / name).exists() for name in (SINGLE_FILE, INDEX_FILE)):
        raise ValueError(f"{staging.parent} holds a whole model, which an adapter would hide. Choose another folder.")
    adapted = {
        path: (module.part(name, "lora_A").shape[-2], module.lora_scales[name])
        for path, module, name in matrices(model)
        if isinstance(module, Adaptable) and name in module.lora_scales
    }
    options = adapters.to_options(adapted, _shapes(model), model.lora.r, model.lora.lora_alpha, model.lora.lora_dropout)
    options |= {"base_model_name_or_path": model.name_or_path, "revision": model.revision}
    writing.write_tensors(staging / adapters.WEIGHTS_FILE, dict(adapters.to_disk(tensors, adapted)))
    writing.write_json(staging / adapters.CONFIG_FILE, options)


def _shapes(model: Model) -> adapters.Shapes:
    return {
        path: module.matrix_shape(name) if isinstance(module, Adaptable) else tuple(module.weight.shape)
        for path, module, name in matrices(model)
    }
