"""LoRA adapters in PEFT's format: adapter_config.json and adapter_model.safetensors.

A matrix is known by its path: a module's for a projection (`...q_proj`), a parameter's for stacked experts
(`...experts.down_proj`). In memory the experts' factors are A [experts, r, in] and B [experts, out, r]. PEFT
flattens them to [experts × r, in] and [out, r × experts], and wraps the module once for each adapted stack.
Trainable token rows are [hidden, tokens] in memory, and [tokens, hidden] in the file.
"""

import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from einops import rearrange
from torch import Tensor

from liger_models.weights import fused_qkv
from liger_models.weights.hub import Source
from liger_models.weights.layouts import MAKERS_INTERNVL, module_in_adapter, parameter_name
from liger_models.weights.limits import LIMITS
from liger_models.weights.reading import Stored, explain_absence, open_files

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
PREFIX = "base_model.model."
ROWS_PARAMETER = ".token_rows.weight"  # in memory, after the path of the embedding or the head

Shapes = Mapping[str, tuple[int, ...]]  # every matrix that can be adapted: path -> [..., out, in]

_KEY = re.compile(r"(.+?)(?:\.base_layer)?\.lora_([AB])\.weight")
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"  # despite the name, the rows themselves
_STACKS = ("gate_up_proj", "down_proj")  # in the order in which PEFT wraps them
# Options that are read or have no effect: the tensors say which matrices are adapted, and initialisation is over.
_ACCEPTED = frozenset(
    """
    r lora_alpha lora_dropout rank_pattern alpha_pattern use_rslora base_model_name_or_path revision target_modules
    target_parameters exclude_modules layers_to_transform layers_pattern inference_mode auto_mapping peft_version
    trainable_token_indices ensure_weight_tying
    eva_config loftq_config corda_config astra_config lora_ga_config fan_in_fan_out megatron_config megatron_core
    use_qalora qalora_group_size runtime_config lora_dtype lorap_lr_ratio lorap_emb_lr
    """.split()  # noqa: SIM905
)
# Any other option must be off, or have one of these values. The other initialisations change the base weights.
_SUPPORTED: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "task_type": ["CAUSAL_LM"],
    "bias": ["none", "all", "lora_only"],  # a model without biases has none to train, and trained ones are refused
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}


@dataclass(frozen=True)
class StoredAdapter:
    source: Source
    options: dict[str, Any]  # adapter_config.json

    def base(self) -> Source:
        if not isinstance(name := self.options.get("base_model_name_or_path"), str) or not name:
            raise FileNotFoundError(f"it is not set. Put the base model's Hub id or folder in {CONFIG_FILE}.")
        return Source(name, self.options.get("revision"), self.source.token)

    def rank_and_scale(self, path: str, factor: Stored, layout: str) -> tuple[int, float]:
        """Of the matrix at `path`, whose A is `factor`, in a base with this `layout`."""
        in_base = _name_in_base(path, layout)
        names = _peft_name(path), _peft_name(in_base)
        r, alpha = self._option("r", "rank_pattern", names), self._option("lora_alpha", "alpha_pattern", names)
        rank = factor.shape[0] if in_base.endswith(".qkv") and factor.shape else r  # see `fused_qkv.split`
        return rank, alpha / (r**0.5 if self.options.get("use_rslora") else r)

    def factors(self, shapes: Shapes, model_type: str) -> dict[tuple[str, str], Stored]:
        """(path, "A" or "B") -> that factor, in its shape in memory."""
        factors = {}
        for key, tensor in self._tensors.items():
            if key.endswith((".base_layer.weight", _TOKEN_ROWS)):
                continue  # see `base_copies` and `token_rows`
            path = None
            if match := _KEY.fullmatch(key.removeprefix(PREFIX)):
                path = parameter_name(f"{match[1]}.", model_type).removesuffix(".")
                path = self._which_stack(key, path, shapes) if path.endswith(".experts") else path
            if key.endswith(".bias") and self.options.get("bias", "none") != "none":
                raise _unsupported(self.source, "bias", self.options["bias"])
            if not match or path is None or path not in shapes:
                raise ValueError(
                    f"{key} in {self.source} is not a LoRA factor of a projection or of stacked experts in its base "
                    "model. Check the base model, or merge the adapter with PEFT and load the result."
                )
            if (path, match[2]) in factors:
                raise ValueError(f"{self.source} adapts {path} twice, the second time as {key}.")
            factors[path, match[2]] = (
                _unflatten(tensor, match[2], shapes[path][0]) if len(shapes[path]) == 3 else tensor
            )
        return factors

    def token_rows(self, tables: Iterable[str], model_type: str) -> dict[str, tuple[list[int], Stored]]:
        """Path -> its trainable tokens and their rows. `tables` are the paths of the embedding and the head."""
        embedding, head = tables
        asked = self.options.get("trainable_token_indices") or {}
        asked = asked if isinstance(asked, dict) else {embedding: asked}
        found = {}
        for key, tensor in self._tensors.items():
            if key.endswith(_TOKEN_ROWS):
                module = key.removeprefix(PREFIX).removesuffix(_TOKEN_ROWS)
                path = parameter_name(f"{module}.", model_type).removesuffix(".")
                ids = next((ids for name, ids in asked.items() if name in (module, path) or path.endswith(name)), None)
                if path not in (embedding, head) or not isinstance(ids, list) or not all(type(i) is int for i in ids):
                    raise ValueError(
                        f"{self.source} has {key}, so trainable_token_indices in {CONFIG_FILE} must list that "
                        "module's token ids, and it must be the embedding or the head."
                    )
                found[path] = ids, tensor.map(lambda rows: rows.transpose(0, -1))
        if asked and not found:
            raise ValueError(f"{self.source} sets trainable_token_indices, but {WEIGHTS_FILE} has no token rows.")
        return found

    def base_copies(self, model_type: str) -> dict[str, Stored]:
        """PEFT saves the head's own weight beside an adapter on it. These are such tensors, by parameter name."""
        return {
            parameter_name(key.removeprefix(PREFIX).replace(".base_layer.", "."), model_type): tensor
            for key, tensor in self._tensors.items()
            if key.endswith(".base_layer.weight")
        }

    @cached_property
    def _tensors(self) -> dict[str, Stored]:
        if (path := self.source.get(WEIGHTS_FILE)) is None:
            raise explain_absence(self.source, WEIGHTS_FILE)
        tensors = open_files([path])
        if not any(".lora_" in key for key in tensors):
            raise ValueError(f"{path} holds no LoRA tensors. Save the adapter again.")
        for key in tensors:
            if not key.startswith(PREFIX):
                raise ValueError(f"{key} in {path} has the wrong prefix. PEFT's keys begin with {PREFIX}")
        return fused_qkv.split(tensors)

    def _option(self, name: str, patterns: str, modules: Iterable[str]) -> Any:
        for pattern, value in (self.options.get(patterns) or {}).items():
            if any(re.fullmatch(rf"(.*\.)?({pattern})", module) for module in modules):
                return value
        return self.options[name]

    def _which_stack(self, key: str, module: str, shapes: Shapes) -> str | None:
        """A key does not say which of the experts' stacks it adapts, but the shapes of its pair do."""
        pair = [re.sub(r"lora_[AB]\.weight$", f"lora_{letter}.weight", key) for letter in "BA"]
        for half in pair:
            if half not in self._tensors:
                raise ValueError(f"{self.source} has {key} but lacks {half}.")
        shape = self._tensors[pair[0]].shape[:1] + self._tensors[pair[1]].shape[1:]
        return next((path for name in _STACKS if shapes.get(path := f"{module}.{name}", ())[1:] == shape), None)


def read_adapter(source: Source) -> StoredAdapter | None:
    """The adapter in `source`, if that is what it holds. An option that would change the result is an error."""
    options = source.read_json(CONFIG_FILE)
    if options is None:
        return None
    options = {"r": 8, "lora_alpha": 8, "lora_dropout": 0.0} | options  # PEFT's defaults
    for name, value in options.items():
        if value and name not in _ACCEPTED and value not in _SUPPORTED.get(name, []):
            raise _unsupported(source, name, value)
    try:
        ranks, alphas = (dict(options.get(name) or {}) for name in ("rank_pattern", "alpha_pattern"))
        for pattern in ranks | alphas:
            re.compile(f"({pattern})")
        valid = all(isinstance(r, int) and 0 < r <= LIMITS["r"] for r in (options["r"], *ranks.values())) and all(
            isinstance(x, int | float) for x in (options["lora_alpha"], options["lora_dropout"], *alphas.values())
        )
    except (TypeError, ValueError, re.error):
        valid = False
    if not valid:
        raise ValueError(
            f"In {CONFIG_FILE} of {source}, r must be a positive integer up to {LIMITS['r']:,}, lora_alpha and "
            "lora_dropout numbers, and rank_pattern and alpha_pattern maps from regular expressions to such values."
        )
    return StoredAdapter(source, options)


def _unsupported(source: Source, name: str, value: Any) -> ValueError:
    return ValueError(
        f"{source} sets {name} to {value!r} in {CONFIG_FILE}, and only plain LoRA is supported. "
        "Merge the adapter with PEFT, and load the result."
    )


def to_options(
    adapted: Mapping[str, tuple[int, float]],
    shapes: Shapes,
    layout: str,
    r: int,
    lora_alpha: float,
    lora_dropout: float,
) -> dict[str, Any]:
    """adapter_config.json for the `adapted` matrices, path -> (rank, scale), without the base model's name."""
    if layout == MAKERS_INTERNVL:  # whose own code has the same names in memory as on disk
        shapes = {_name_in_base(path, layout): shape for path, shape in shapes.items()}
        in_base = ((_name_in_base(path, layout), *pair) for path, pair in adapted.items())
        adapted = {name: (3 * rank if name.endswith(".qkv") else rank, scale) for name, rank, scale in in_base}
    parameters = [_peft_name(path) for path in adapted if len(shapes[path]) == 3 or _peft_name(path) != path]
    modules = {path for path in adapted if _peft_name(path) not in parameters}
    leaves = {_leaf(path) for path in modules}
    # Short names only where they mean the same: PEFT would take `down_proj` for the experts' too.
    same = modules == {path for path in shapes if _leaf(path) in leaves} and not any(map(str.isdigit, leaves))
    if same and all(len(shape) == 2 for shape in shapes.values()):
        modules = leaves
    elif layout != MAKERS_INTERNVL:  # PEFT renames an adapter's keys as transformers does, but not its targets
        modules |= {_name_in_base(path, layout) for path in modules}
    if parameters and lora_dropout:
        warnings.warn("PEFT has no dropout on experts, so the adapter is saved with lora_dropout 0.", stacklevel=2)
    overrides = {re.escape(_peft_name(path)): pair for path, pair in adapted.items() if pair != (r, lora_alpha / r)}
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": r,
        "lora_alpha": lora_alpha,
        "lora_dropout": 0.0 if parameters else lora_dropout,
        "target_modules": sorted(modules),
        "rank_pattern": {pattern: rank for pattern, (rank, _) in overrides.items()},
        "alpha_pattern": {pattern: rank * scale for pattern, (rank, scale) in overrides.items()},
    } | ({"target_parameters": parameters} if parameters else {})


def to_disk(factors: Iterable[tuple[str, Tensor]], adapted: Mapping[str, Any], layout: str) -> dict[str, Tensor]:
    """PEFT's keys and shapes for the factors and token rows, which come by their parameters' names."""
    tensors = {}
    for name, tensor in factors:
        if name.endswith(ROWS_PARAMETER):  # PEFT looks for these under the module's name in memory alone
            module, tensor = name.removesuffix(ROWS_PARAMETER), tensor.T
            key = (_name_in_base(module, layout) if layout == MAKERS_INTERNVL else module) + _TOKEN_ROWS
        else:
            matrix, _, letter = name.rpartition("_lora_")
            module, _, leaf = matrix.rpartition(".")
            if tensor.ndim == 3:
                tensor = rearrange(tensor, "e r i -> (e r) i" if letter == "A" else "e o r -> o (r e)")
                if leaf == _STACKS[0] and f"{module}.{_STACKS[1]}" in adapted:
                    module += ".base_layer"
            key = f"{module_in_adapter(module, layout)}.lora_{letter}.weight"
        tensors[PREFIX + key] = tensor.to("cpu").contiguous()
    return fused_qkv.fuse(tensors)


def _unflatten(flat: Stored, letter: str, experts: int) -> Stored:
    axis = "AB".index(letter)
    if len(flat.shape) != 2 or flat.shape[axis] % experts:
        raise ValueError(f"{flat.key} has shape {list(flat.shape)}, which does not divide among {experts} experts.")
    pattern = "(e r) i -> e r i" if letter == "A" else "o (r e) -> e o r"
    return flat.map(lambda tensor: rearrange(tensor, pattern, e=experts))


def _name_in_base(path: str, layout: str) -> str:
    """The module of the base's files that holds the matrix at `path`."""
    return fused_qkv.fused_name(module_in_adapter(path, layout))


def _peft_name(path: str) -> str:
    """transformers' routers are not nn.Linear, so PEFT reaches them through their parameter."""
    return f"{path}.weight" if path.endswith((".mlp.gate", ".mlp.router")) else path


def _leaf(path: str) -> str:
    return path.rpartition(".")[2]
