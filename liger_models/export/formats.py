"""The tensors and the `quantization_config` of a model in each safetensors format."""

import zlib
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from liger_models.architectures.experts import Experts
from liger_models.export import rounding
from liger_models.export.pieces import Piece, map_pieces
from liger_models.loading import Merged, from_config
from liger_models.lora import decoder_matrices
from liger_models.weights import carried, layouts
from liger_models.weights.filling import stored_tensors
from liger_models.weights.reading import CPU, FLOATS, Stored


class Dense:
    """Every tensor in floating point. The subclasses store those in `quantized` as several, named by `SUFFIXES`."""

    SUFFIXES: tuple[str, ...] = ()

    def __init__(self, merged: Merged, base: Mapping[str, Stored], dtype: torch.dtype) -> None:
        self.merged, self.base = merged, base
        self.model = from_config(merged.model.config, dtype=dtype, device="meta")
        self.types = self.model.config.model_type, self.model.config.text.model_type
        self.dtypes = {name: x.dtype for name, x in stored_tensors(self.model).items()}  # a router may be float32
        self.quantized: set[str] = set()
        self.notes: list[str] = []  # for whoever loads the export

    def quantization_config(self) -> dict[str, Any] | None:
        return None

    def quantize(self, piece: Piece) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def on_disk(self) -> Iterator[tuple[str, Tensor]]:
        """The files' keys and tensors, one parameter in memory at a time."""
        encoded = map_pieces(self._encode, self.merged.tensors, "Writing")
        for name, pieces in groupby(encoded, lambda pair: pair[0].name):
            parts = [torch.cat(x) if x[0].ndim else x[0] for x in zip(*(parts for _, parts in pieces), strict=True)]
            for suffix, part in zip(self.SUFFIXES if name in self.quantized else [""], parts, strict=True):
                yield from ((key + suffix, tensor) for key, tensor in layouts.to_disk(name, part, self.model.config))
        yield from carried.read(self.merged.checkpoint.carried)

    def _encode(self, piece: Piece) -> tuple[Tensor, ...]:
        if piece.name in self.quantized:
            return self.quantize(piece)
        stored, dtype = self.merged.tensors[piece.name], self.dtypes[piece.name]
        unchanged = stored is self.merged.base[piece.name]
        if not stored.shape or (unchanged and (self.merged.checkpoint.adapter or FLOATS[stored.dtype] == dtype)):
            return (piece.read(self.merged.tensors, dtype),)  # there is no update to keep, or nothing to round
        exact, update, generator = self._read(piece)
        return (rounding.to_float(exact, update, dtype, generator),)

    def _read(self, piece: Piece) -> tuple[Tensor, Tensor, torch.Generator]:
        """The piece's values, their update, and its own random numbers, which are the same on any number of cores.

        The values are part of the seed, so that a fine-tune of an export is not rounded with the export's draws.
        """
        exact = piece.read(self.merged.tensors)
        seed = zlib.crc32(f"{piece} {exact.view(torch.int32).sum(dtype=torch.int32).item()}".encode())
        return exact, piece.update(exact, self.base), torch.Generator().manual_seed(seed)

    def _other_projections(self) -> list[str]:
        """The modules that a server would quantise unless it is told not to, as the files name them."""
        paths = (path for path, module in self.model.named_modules() if isinstance(module, nn.Linear))
        names = (f"{path}.weight" for path in paths if f"{path}.weight" not in self.quantized)
        keys = (key for name in names for key, _ in layouts.to_disk(name, torch.empty(0), self.model.config))
        unused = (key for key, tensor in self.merged.checkpoint.carried.items() if len(tensor.shape) > 1)
        return sorted({"lm_head", *(key.removesuffix(".weight") for key in (*keys, *unused))})


class Fp8(Dense):
    """Qwen's layout: the decoder's projections and experts in E4M3, with a scale for each block."""

    SUFFIXES = ("", "_scale_inv")

    def __init__(self, merged: Merged, base: Mapping[str, Stored], dtype: torch.dtype) -> None:
        super().__init__(merged, base, dtype)
        if self.types[1] == "gpt_oss":
            raise ValueError("GPT-OSS's stacked experts have no block-scaled FP8 layout. Use --format mxfp4.")
        found = decoder_matrices(self.model)
        self.quantized = {path if isinstance(module, Experts) else f"{path}.weight" for path, module, _ in found}
        # transformers takes a matrix's blocks to be of equal size, and vLLM fuses only projections of whole blocks.
        shapes = [self._halves(self.model.get_parameter(name), name).shape for name in self.quantized]
        sizes = {size for shape in shapes for size in shape[-2:]}
        # A stack on disk has one grid of scales for its gate and up halves, so even a narrow half is whole blocks.
        stacked = {shape[-2] for shape in shapes if len(shape) == 4 and layouts.stacks_experts(self.model.config)}
        self.block = rounding.FP8_BLOCK
        while any((size > self.block or size in stacked) and size % self.block for size in sizes):
            self.block //= 2
        if stacked:
            self.notes.append(
                "transformers 5.17 reads its experts correctly only on a GPU with FP8 (compute capability 8.9 or "
                "more). Elsewhere it drops their scales, and the model's answers are wrong."
            )

    def quantization_config(self) -> dict[str, Any]:
        config = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
        return config | {"weight_block_size": [self.block] * 2, "modules_to_not_convert": self._other_projections()}

    def quantize(self, piece: Piece) -> tuple[Tensor, ...]:
        exact, update, generator = self._read(piece)
        parts = rounding.to_fp8(
            self._halves(exact, piece.name), self._halves(update, piece.name), self.block, generator
        )
        return tuple(part.flatten(1, -2) if part.ndim == 4 else part for part in parts)

    @staticmethod
    def _halves(tensor: Tensor, name: str) -> Tensor:
        """An expert's gate and up projections are two matrices to a server, so no block may span both."""
        return tensor.unflatten(1, (2, -1)) if name.endswith(".experts.gate_up_proj") else tensor


class Mxfp4(Dense):
    """GPT-OSS's layout: the experts in four bits, with a power of two as the scale of every 32."""

    SUFFIXES = ("_blocks", "_scales")

    def __init__(self, merged: Merged, base: Mapping[str, Stored], dtype: torch.dtype) -> None:
        super().__init__(merged, base, dtype)
        if self.types != ("gpt_oss", "gpt_oss"):
            raise ValueError(f"--format mxfp4 is for GPT-OSS's experts, and this is {self.types[0]}. Try --format fp8.")
        self.quantized = {path for path, module, _ in decoder_matrices(self.model) if isinstance(module, Experts)}
        for name in sorted(self.quantized):
            if (inputs := merged.tensors[name].shape[1]) % rounding.MXFP4_BLOCK:
                raise ValueError(f"{name} has {inputs} inputs, and MXFP4 needs a multiple of {rounding.MXFP4_BLOCK}.")

    def quantization_config(self) -> dict[str, Any]:
        kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
        return {"quant_method": "mxfp4", "modules_to_not_convert": kept}

    def quantize(self, piece: Piece) -> tuple[Tensor, ...]:
        stored = self.merged.tensors[piece.name]
        if stored.mxfp4 and stored is self.merged.base[piece.name]:
            return tuple(part.read(CPU, torch.uint8, piece.start, piece.stop) for part in stored.mxfp4)
        exact, update, generator = self._read(piece)
        return rounding.to_mxfp4(exact.mT, update.mT, generator)


FORMATS = {"safetensors": Dense, "fp8": Fp8, "mxfp4": Mxfp4, "gguf": Dense}  # the last is the converter's input
