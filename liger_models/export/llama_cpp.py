"""GGUF, through llama.cpp's own converter."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from liger_models.model import Model
from liger_models.weights.hub import Source
from liger_models.weights.reading import CPU, open_weights

GGUF_FILE, CONVERTER = "model.gguf", "convert_hf_to_gguf.py"
_OUTTYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}
_ROWS = 4096  # read at once


def find_converter(place: str | None) -> Path:
    """`place` is a checkout of llama.cpp, its installation prefix, or the script. By default the PATH is searched."""
    root = Path(place or ".").expanduser()
    paths = [root, root / CONVERTER, root / "bin" / CONVERTER] if place else [Path(shutil.which(CONVERTER) or root)]
    if (script := next(filter(Path.is_file, paths), None)) is None:
        raise FileNotFoundError(
            f"--format gguf runs llama.cpp's {CONVERTER}, which is not {f'in {place}' if place else 'on the PATH'}. "
            "Clone https://github.com/ggml-org/llama.cpp, and give its folder as --llama-cpp."
        )
    if missing := [name for name in ("gguf", "sentencepiece", "transformers") if find_spec(name) is None]:
        raise ImportError(f"llama.cpp's converter needs {', '.join(missing)}: pip install {' '.join(missing)}")
    return script


def convert(script: Path, folder: Path, file: Path, name: str, dtype: torch.dtype) -> None:
    """The file has the folder's own dtype, so that nothing is rounded a second time."""
    command = [sys.executable, str(script), str(folder), f"--outfile={file}", f"--outtype={_OUTTYPES[dtype]}"]
    command += [f"--model-name={name}"]
    env = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode or not file.is_file():
        ending = "\n".join(done.stderr.strip().splitlines()[-8:])
        raise ValueError(f"llama.cpp's converter failed, so nothing was exported. Its output ends:\n{ending}")


def check(file: Path, folder: Path, model: Model) -> str:
    """Raises unless the file has the decoder's projections as `folder` has them. llama.cpp reorders their rows."""
    import gguf

    reader = gguf.GGUFReader(file)
    architecture = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}.get(
        reader.fields["general.architecture"].contents(), gguf.MODEL_ARCH.LLAMA
    )
    names = gguf.get_tensor_name_map(architecture, model.config.text.num_hidden_layers)
    converted, count = {tensor.name: tensor for tensor in reader.tensors}, 0
    for key, stored in open_weights(Source(folder)).items():
        name = names.get_name(key.replace("language_model.", ""), try_suffixes=(".weight",)) or ""
        tensor = converted.get(name)
        if tensor is None or len(stored.shape) != 2 or tuple(tensor.shape[::-1]) != stored.shape:
            continue  # the converter shifts some norms, stacks experts and trims padding
        # A map of its own, since the reader's would keep every page of the file resident.
        data = np.memmap(file, tensor.data.dtype, "r", int(tensor.data_offset), tensor.data.shape)
        ours, theirs = [], []
        for start in range(0, stored.shape[0], _ROWS):
            ours.append(_checksums(stored.read(CPU, torch.float32, start, start + _ROWS).numpy()))
            theirs.append(_checksums(gguf.dequantize(data[start : start + _ROWS], tensor.tensor_type)))
        if not np.array_equal(np.sort(np.concatenate(ours)), np.sort(np.concatenate(theirs))):
            raise ValueError(f"llama.cpp's converter changed the values of {key}, so nothing was exported.")
        count += 1
    if not count:
        raise ValueError("llama.cpp's converter wrote none of the model's matrices, so nothing was exported.")
    return f"{GGUF_FILE} has {len(converted)} tensors. The {count} matrices that keep their shape have the same rows."


def _checksums(rows: np.ndarray) -> np.ndarray:
    return rows.view(np.int32).sum(-1, dtype=np.int64)
