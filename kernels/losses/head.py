"""What the losses that include the output projection share: its checks, its products, and leaving out ignored rows."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from liger_models.kernels.losses.scaling import scale_into, scaled
from liger_models.kernels.runtime import autocast, cdiv, has_no_data

REFERENCE_ROWS = 256


def checked_head(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, prefix: str = ""
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Checks the operands, and casts them as torch.autocast would. `prefix` names them in errors."""
    hidden, weight, bias = autocast(hidden), autocast(weight), None if bias is None else autocast(bias)
    width = hidden.shape[-1]
    if weight.ndim != 2 or weight.shape[1] != width or weight.dtype != hidden.dtype:
        raise ValueError(
            f"{prefix}weight must be {hidden.dtype} [classes, {width}], not {weight.dtype} {list(weight.shape)}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"{prefix}bias has shape {tuple(bias.shape)}, but there are {weight.shape[0]} classes")
    return hidden, weight, bias


def sum_dtype(accum_dtype: torch.dtype | None, weight: Tensor, chunks: int) -> torch.dtype:
    """The dtype that sums the head's gradient over `chunks`. In float32, the error does not grow with their number."""
    own = accum_dtype == weight.dtype or chunks <= 1
    return weight.dtype if own else torch.promote_types(weight.dtype, torch.float32)


def check_accum_dtype(accum_dtype: torch.dtype | None, weight: Tensor) -> None:
    if accum_dtype not in (None, torch.float32, weight.dtype):
        raise ValueError(f"accum_dtype is {accum_dtype}; it must be None, torch.float32 or the head's {weight.dtype}")


class LabelledRows:
    """The rows whose flat `target` is not ignored. To `skip` the others takes a host sync; else they become zeros."""

    def __init__(self, target: Tensor, ignore_index: int, skip: bool) -> None:
        self.mask, self.skip = target != ignore_index, skip and not torch.compiler.is_compiling()
        index = self.mask.nonzero()[:, 0] if self.skip else None
        self.index = None if index is None or len(index) == len(target) else index
        self.target = target if self.index is None else target[self.index]

    def select(self, hidden: Tensor) -> Tensor:
        rows = hidden.reshape(self.mask.shape[0], hidden.shape[-1])
        if not self.skip:
            return torch.where(self.mask[:, None], rows, 0.0)
        return rows if self.index is None else rows.index_select(0, self.index)

    def restore(self, values: Tensor) -> Tensor:
        """A value for every row, from one for each selected row."""
        return values if self.index is None else values.new_zeros(self.mask.shape).index_copy(0, self.index, values)


def in_chunks(reference: Callable[..., tuple[Tensor, ...]], *inputs: Tensor) -> tuple[Tensor, ...]:
    """A row-wise `reference`, run on a chunk of the `inputs`' rows at a time, and recomputed in backward."""
    chunks = zip(*(x.split(REFERENCE_ROWS) for x in inputs), strict=True)
    kind = inputs[0].device.type
    # Autocast has been applied already. A second time, it would sum the head's gradient in 16 bits.
    with nullcontext() if kind == "meta" else torch.autocast(kind, enabled=False):
        results = [checkpoint(reference, *chunk, use_reentrant=False) for chunk in chunks]
    return tuple(torch.cat(parts) for parts in zip(*results, strict=True))


def padded(classes: int) -> int:
    """The stride that keeps rows of logits aligned for any vocabulary."""
    return cdiv(classes, 64) * 64


def aligned_parts(classes: int) -> list[slice]:
    """The last few classes, and the rest. cuBLAS runs at under half its speed on a size that is not a multiple of 8."""
    whole = classes - classes % 8
    return [slice(whole, classes), slice(0, whole)] if 0 < whole < classes else [slice(0, classes)]


def logits_into(storage: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Fills the start of the flat `storage`. Returns the logits with their rows' padding, and without it."""
    rows, classes = hidden.shape[0], weight.shape[0]
    buffer = storage[: rows * padded(classes)].view(rows, padded(classes))
    for part in aligned_parts(classes):
        buffer[:, part].addmm_(hidden, weight[part].T, beta=0)
    return buffer, buffer[:, :classes] if bias is None else buffer[:, :classes].add_(bias)


def add_product(total: Tensor, a: Tensor, b: Tensor, first: bool) -> None:
    """`total += a @ b`, rounded only to `total`'s dtype. The `first` call ignores what `total` holds."""
    if has_no_data(total):
        return
    if a.dtype != total.dtype and a.is_cuda:
        torch.addmm(total, a, b, beta=int(not first), out_dtype=total.dtype, out=total)
    else:
        total.addmm_(a.to(total.dtype), b.to(total.dtype), beta=int(not first))


def add_hidden_gradient(total: Tensor, dlogits: Tensor, weight: Tensor, first: bool) -> None:
    """`add_product` of `dlogits @ weight`."""
    for index, part in enumerate(aligned_parts(weight.shape[0])):
        add_product(total, dlogits[:, part], weight[part], first and index == 0)


def add_weight_gradient(total: Tensor, dlogits: Tensor, hidden: Tensor, first: bool) -> None:
    """`add_product` of `dlogits.T @ hidden`."""
    for part in aligned_parts(total.shape[0]):
        add_product(total[part], dlogits[:, part].T, hidden, first)


def add_head_gradients(
    dweight: Tensor | None, dbias: Tensor | None, dlogits: Tensor, hidden: Tensor, factor: Tensor | None, first: bool
) -> None:
    """The logits' gradient is `dlogits` times any `factor` by row. The hidden states take that, being far narrower."""
    if dweight is not None:
        add_weight_gradient(dweight, dlogits, hidden if factor is None else scaled(hidden, factor, hidden.dtype), first)
    if dbias is not None:
        dbias += dlogits.sum(0, dtype=dbias.dtype) if factor is None else factor.to(dlogits.dtype) @ dlogits


class Gradients:
    """The `needed` gradients of `hidden`, `weight` and a bias, from the logits' gradient a chunk of rows at a time."""

    def __init__(
        self, hidden: Tensor, weight: Tensor, needed: list[bool], chunk_rows: int, accum_dtype: torch.dtype | None
    ) -> None:
        self.hidden, self.weight = hidden, weight
        dtype = sum_dtype(accum_dtype, weight, cdiv(hidden.shape[0], chunk_rows))
        wide = torch.promote_types(dtype, torch.float32)
        self.dhidden = hidden.new_empty(hidden.shape) if needed[0] else None
        self.dweight = weight.new_empty(weight.shape, dtype=dtype) if needed[1] else None
        self.dbias = weight.new_zeros(weight.shape[0], dtype=wide) if needed[2] else None

    def add(self, chunk: slice, dlogits: Tensor, factor: Tensor | None = None) -> None:
        if self.dhidden is not None:
            rows = self.dhidden[chunk]
            add_hidden_gradient(rows, dlogits, self.weight, first=True)
            if factor is not None:
                scale_into(rows, rows, factor)
        add_head_gradients(self.dweight, self.dbias, dlogits, self.hidden[chunk], factor, first=chunk.start == 0)
