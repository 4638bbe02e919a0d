"""Checks stored tensors against a model on the meta device, then streams them into it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from liger_models.weights.reading import CPU, FLOATS, Stored

_ROWS_AT_ONCE = 4096  # when comparing two tensors


def stored_tensors(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """What a checkpoint holds: the parameters, and the buffers, which are never trained or sharded."""
    return dict(module.named_parameters(prefix)) | dict(module.named_buffers(prefix))


def check_fit(parameters: Mapping[str, Tensor], tensors: Mapping[str, Stored | Tensor], what: object) -> None:
    """Raises one error that names the missing, unexpected and misshapen tensors."""
    problems: dict[str, list[str]] = {
        "missing": [name for name in parameters if name not in tensors],
        "unexpected": [],
        "misshapen": [],
        "not floating point": [],
    }
    for name, tensor in tensors.items():
        key = tensor.key if isinstance(tensor, Stored) else name
        if name not in parameters:
            problems["unexpected"].append(key)
        elif tensor.shape != parameters[name].shape:
            problems["misshapen"].append(f"{key} is {list(tensor.shape)}, not {list(parameters[name].shape)}")
        elif FLOATS.get(str(tensor.dtype), tensor.dtype) not in FLOATS.values():
            problems["not floating point"].append(f"{key} is {tensor.dtype}")
    lines = [f"  {kind}: {_first_few(names)}" for kind, names in problems.items() if names]
    if lines:
        advice = "Check that the weights and the config come from the same checkpoint."
        raise ValueError("\n".join([f"The tensors of {what} do not fit the model.", *lines, advice]))


def fill(parameters: Mapping[str, Tensor], tensors: Mapping[str, Stored], device: torch.device) -> None:
    """Gives each parameter its stored values, on `device` and in the parameter's own dtype."""
    total = sum(parameter.nbytes for parameter in parameters.values())
    with tqdm(desc="Loading", total=total, unit="B", unit_scale=True, delay=2, leave=False, disable=None) as bar:
        for name, parameter in parameters.items():
            values = _read_like(parameter, tensors[name], device)
            if isinstance(parameter, nn.Parameter):
                values = nn.Parameter(values, parameter.requires_grad)
            # A swap keeps the Parameter object, which ties, FSDP2 and optimizers hold on to.
            torch.utils.swap_tensors(parameter, values)
            bar.update(parameter.nbytes)


def overwrite(weights: Mapping[str, Tensor], tensors: Mapping[str, Stored]) -> None:
    """Copies stored values into tensors that already have their memory."""
    for name, weight in weights.items():
        weight.copy_(_read_like(weight, tensors[name], weight.device))


def equal(a: Stored, b: Stored) -> bool:
    """Whether two stored matrices hold the same values."""
    if a.shape != b.shape or len(a.shape) != 2:
        return False
    pieces = ((CPU, torch.float32, row, row + _ROWS_AT_ONCE) for row in range(0, a.shape[0], _ROWS_AT_ONCE))
    return all(torch.equal(a.read(*piece), b.read(*piece)) for piece in pieces)


def is_sharded(tensor: Tensor) -> bool:
    """Whether this is a DTensor, without the slow import of that class."""
    return hasattr(tensor, "device_mesh")


def local_rows(tensor: Any) -> range:
    """The rows of a DTensor that this rank holds, split as torch.chunk splits them; all the rows of a plain tensor."""
    rows = range(tensor.shape[0])
    axes = enumerate(tensor.placements if is_sharded(tensor) else ())
    # A strided shard splits what the later axes of the mesh have left, as FSDP2 does with a rank's own experts.
    for axis, placement in sorted(axes, key=lambda pair: hasattr(pair[1], "split_factor")):
        if getattr(placement, "dim", None) == 0:
            size = -(-len(rows) // tensor.device_mesh.size(axis))
            rows = rows[size * tensor.device_mesh.get_local_rank(axis) :][:size]
        elif not placement.is_replicate():
            raise ValueError(f"A tensor is placed as {placement}. Only sharding by rows, as in FSDP2, is supported.")
    return rows


def _read_like(parameter: Tensor, stored: Stored, device: torch.device) -> Tensor:
    """The whole tensor, or for a DTensor this rank's rows."""
    if not is_sharded(parameter):
        return stored.read(device, parameter.dtype)
    from torch.distributed.tensor import DTensor

    assert isinstance(parameter, DTensor)
    mesh, placements, rows = parameter.device_mesh, parameter.placements, local_rows(parameter)
    local = stored.read(device, parameter.dtype, rows.start, rows.stop)
    return DTensor.from_local(local, mesh, placements, shape=parameter.shape, stride=parameter.stride())


def _first_few(names: list[str], limit: int = 5) -> str:
    return "; ".join(names[:limit]) + (f"; and {len(names) - limit} more" if len(names) > limit else "")
