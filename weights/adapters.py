"""LoRA adapters in PEFT's format: adapter_config.json and adapter_model.safetensors.

A matrix is known by its path: a module's for a projection (`...q_proj`), a parameter's for stacked experts
(`...experts.down_proj`). In memory the experts' factors are A [experts, r, in] and B [experts, out, r]. PEFT
flattens them to [experts × r, in] and [out, r × experts], and wraps the module once for each adapted stack.
Trainable token rows are [hidden, tokens] in memory, and [tokens, hidden] in the file. The file may also hold whole
parameters: those of `modules_to_save`, and a frozen embedding or head, which PEFT saves if it is resized or adapted.
"""

import itertools
import re
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from einops import rearrange
from torch import Tensor

from liger_models.architectures.adaptable import LoraSettings, lora_scale
from liger_models.weights import fused_qkv
from liger_models.weights.hub import Source
from liger_models.weights.layouts import MAKERS_INTERNVL, from_disk, module_in_adapter, parameter_name
from liger_models.weights.limits import LIMITS
from liger_models.weights.reading import Stored, explain_absence, open_files

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
PREFIX = "base_model.model."
ROWS_PARAMETER = ".token_rows.weight"  # in memory, after the path of the embedding or the head
ROUTERS = (".mlp.gate", ".mlp.router")  # in transformers they are not nn.Linear

Shapes = Mapping[str, tuple[int, ...]]  # every matrix that can be adapted: path -> [..., out, in]

_KEY = re.compile(r"(.+?)(?:\.base_layer)?\.lora_(?:(?:embedding_)?([AB])|(magnitude)_vector)(?:\.weight)?")
_FROZEN_COPY = re.compile(r"(\.token_adapter)?\.base_layer(?=\.weight$)")
_REPEATED = (".original_module.weight", ".modules_to_save.weight")  # beside a resized table in modules_to_save
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"  # despite the name, the rows themselves
_IN_VISION_MODEL = "model.language_model."  # where a decoder that is loaded alone has "model."
_STACKS = ("gate_up_proj", "down_proj")  # in the order in which PEFT wraps them
# Options that are read or have no effect: the tensors say which matrices are adapted, and initialisation is over.
_ACCEPTED = frozenset(
    """
    r lora_alpha lora_dropout rank_pattern alpha_pattern use_rslora base_model_name_or_path revision target_modules
    target_parameters exclude_modules layers_to_transform layers_pattern inference_mode auto_mapping peft_version
    trainable_token_indices ensure_weight_tying use_dora modules_to_save
    eva_config loftq_config corda_config astra_config lora_ga_config fan_in_fan_out megatron_config megatron_core
    use_qalora qalora_group_size runtime_config lora_dtype lorap_lr_ratio lorap_emb_lr
    """.split()  # noqa: SIM905
)
# Any other option must be off, or have one of these values. The other initialisations change the base weights.
_SUPPORTED: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "task_type": ["CAUSAL_LM", "SEQ_CLS"],
    "bias": ["none", "all", "lora_only"],  # a model without biases has none to train, and trained ones are refused
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}


@dataclass(frozen=True)
class StoredAdapter:
    source: Source
    options: dict[str, Any]  # adapter_config.json

    def base(self) -> Source:
        if not isinstance(name := self.options.get("base_model_name_or_path"), str) or not name:
            raise FileNotFoundError("it is not set.")
        return Source(name, self.options.get("revision"), self.source.token)

    def rank_and_scale(self, path: str, factor: Stored, layout: str) -> tuple[int, float]:
        """Of the matrix at `path`, whose A is `factor`, in a base with this `layout`."""
        in_base = _name_in_base(path, layout)
        names = [_peft_name(name) for name in (path, in_base, path.replace(_IN_VISION_MODEL, "model."))]
        r, alpha = self._option("r", "rank_pattern", names), self._option("lora_alpha", "alpha_pattern", names)
        rank = factor.shape[0] if in_base.endswith(".qkv") and factor.shape else r  # see `fused_qkv.split`
        return rank, lora_scale(r, alpha, bool(self.options.get("use_rslora")))

    def factors(self, shapes: Shapes, model_type: str) -> dict[tuple[str, str], Stored]:
        """(path, "A", "B" or "magnitude") -> that factor, in its shape in memory."""
        factors = {}
        for key, tensor in self._tensors.items():
            if ".lora_" not in key:
                continue  # see `whole_tensors` and `token_rows`
            path = None
            if match := _KEY.fullmatch(key.removeprefix(PREFIX)):
                path = parameter_name(f"{match[1]}.", model_type).removesuffix(".")
                path = self._which_stack(key, path, shapes) if path.endswith(".experts") else path
            if not match or path is None or path not in shapes or (match[3] and not self.options.get("use_dora")):
                raise self._misfit(key)
            if (path, part := match[2] or match[3]) in factors:
                raise ValueError(f"{self.source} adapts {path} twice, the second time as {key}.")
            factors[path, part] = _unflatten(tensor, part, shapes[path][0]) if len(shapes[path]) == 3 else tensor
        if self.options.get("use_dora") and not any(part == "magnitude" for _, part in factors):
            raise ValueError(f"{self.source} sets use_dora, but {WEIGHTS_FILE} has no lora_magnitude_vector.")
        return factors

    def token_rows(self, tables: Iterable[str], model_type: str) -> dict[str, tuple[list[int], Stored]]:
        """Path -> its trainable tokens and their rows. `tables` are the paths of the embedding and the head."""
        embedding, head = tables
        asked = self.options.get("trainable_token_indices") or {}
        asked = asked if isinstance(asked, dict) else {embedding: asked}
        if len(asked) == 1:  # a tied head may repeat the embedding's rows
            asked = asked | {head: next(iter(asked.values()))}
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

    def whole_tensors(self, model_type: str) -> dict[str, Stored]:
        """The tensors that take the place of the base's, by parameter name."""
        whole = {
            _FROZEN_COPY.sub("", key.removeprefix(PREFIX)): tensor
            for key, tensor in self._tensors.items()
            if ".lora_" not in key and not key.endswith((_TOKEN_ROWS, *_REPEATED))
        }
        return from_disk(whole, model_type)

    def saved_modules(self, tables: Sequence[str], model_type: str, parameters: Collection[str]) -> list[str]:
        """The paths of `modules_to_save`, as the tensors show them. PEFT also lists names that the model lacks."""
        names, paths = self.options.get("modules_to_save") or [], []
        if self.options.get("ensure_weight_tying") and any(_leaf(name) in map(_leaf, tables) for name in names):
            names = [*names, *tables]
        for name, tensor in self.whole_tensors(model_type).items():
            path = name.rpartition(".")[0]
            if name.endswith(".bias") and self.options.get("bias", "none") != "none":
                raise _unsupported(self.source, "bias", self.options["bias"])
            if path in tables and not any(_leaf(path) == _leaf(each) for each in names):
                continue
            if not names or name not in parameters:
                raise self._misfit(tensor.key)
            paths.append(path)
        for name in self.options.get("modules_to_save") or []:
            if any(f".{name}." in f".{x}" for x in parameters) and not any(f".{name}." in f".{x}." for x in paths):
                raise ValueError(f"{self.source} has {name} in modules_to_save, but {WEIGHTS_FILE} lacks its weights.")
        return paths

    def vocab_size(self, tables: Sequence[str], model_type: str, of_base: int) -> int:
        """As a whole table in the file has it, or else the base's with the token rows that follow its last."""
        whole = self.whole_tensors(model_type)
        for path in tables:
            if (table := whole.get(f"{path}.weight")) and len(table.shape) == 2 and table.shape[0]:
                return table.shape[0]
        tokens = {token for ids, _ in self.token_rows(tables, model_type).values() for token in ids}
        return next(size for size in itertools.count(of_base) if size not in tokens)

    def num_labels(self) -> int | None:
        """Of a sequence classifier's adapter."""
        if self.options.get("task_type") != "SEQ_CLS":
            return None
        if not ((score := self._tensors.get(f"{PREFIX}score.weight")) and score.shape):
            raise ValueError(f"{self.source} has the task_type SEQ_CLS, but its head, score.weight, was not saved.")
        return score.shape[0]

    def _misfit(self, key: str) -> ValueError:
        return ValueError(
            f"{key} in {self.source} is not a LoRA factor of a matrix in its base model, nor a weight of its "
            "modules_to_save. Check the base model, or merge the adapter with PEFT and load the result."
        )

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
    if not isinstance(names := options.get("modules_to_save") or [], list) or not all(type(x) is str for x in names):
        raise ValueError(f"In {CONFIG_FILE} of {source}, modules_to_save must be a list of names.")
    return StoredAdapter(source, options)


def _unsupported(source: Source, name: str, value: Any) -> ValueError:
    return ValueError(
        f"{source} sets {name} to {value!r} in {CONFIG_FILE}, which is not supported. "
        "Merge the adapter with PEFT, and load the result."
    )


def to_options(
    adapted: Mapping[str, tuple[int, float]], shapes: Shapes, layout: str, lora: LoraSettings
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
    # In a vision model it would also take a tower's wrappers, or fit a decoder loaded alone and leave it untrained.
    if same and all(len(shape) == 2 and not path.startswith(_IN_VISION_MODEL) for path, shape in shapes.items()):
        modules = leaves
    elif layout != MAKERS_INTERNVL:  # PEFT renames an adapter's keys as transformers does, but not its targets
        modules |= {_name_in_base(path, layout) for path in modules}
    if parameters and lora.lora_dropout:
        warnings.warn("PEFT has no dropout on experts, so the adapter is saved with lora_dropout 0.", stacklevel=2)
    usual = lora.r, lora_scale(lora.r, lora.lora_alpha, lora.use_rslora)
    overrides = {re.escape(_peft_name(path)): pair for path, pair in adapted.items() if pair != usual}
    alphas = {name: scale * (rank**0.5 if lora.use_rslora else rank) for name, (rank, scale) in overrides.items()}
    optional = {
        "target_parameters": parameters,
        "modules_to_save": [_whole_name(path, layout) for path in lora.modules_to_save],
        "use_rslora": lora.use_rslora,
        "use_dora": lora.use_dora,
    }
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": lora.r,
        "lora_alpha": lora.lora_alpha,
        "lora_dropout": 0.0 if parameters else lora.lora_dropout,
        "target_modules": sorted(modules),
        "rank_pattern": {pattern: rank for pattern, (rank, _) in overrides.items()},
        "alpha_pattern": alphas,
    } | {name: value for name, value in optional.items() if value}


def to_disk(
    parameters: Iterable[tuple[str, Tensor]], adapted: Collection[str], layout: str, wrappers: Mapping[str, str]
) -> dict[str, Tensor]:
    """PEFT's keys and shapes for an adapter's parameters. `wrappers` has what follows a frozen table's path."""
    tensors = {}
    for name, tensor in parameters:
        matrix, is_factor, part = name.rpartition("_lora_")
        module, _, leaf = (matrix if is_factor else name).rpartition(".")
        if name.endswith(ROWS_PARAMETER):
            key, tensor = _whole_name(name.removesuffix(ROWS_PARAMETER), layout) + _TOKEN_ROWS, tensor.T
        elif not is_factor:
            key = ".".join(filter(None, [_whole_name(module, layout), wrappers.get(module), leaf]))
        elif part == "magnitude":
            key = f"{module_in_adapter(module, layout)}.lora_magnitude_vector"
        elif _leaf(module) == "embed_tokens":
            key = f"{module_in_adapter(module, layout)}.lora_embedding_{part}"
        else:
            if tensor.ndim == 3:
                tensor = rearrange(tensor, "e r i -> (e r) i" if part == "A" else "e o r -> o (r e)")
                if leaf == _STACKS[0] and f"{module}.{_STACKS[1]}" in adapted:
                    module += ".base_layer"
            key = f"{module_in_adapter(module, layout)}.lora_{part}.weight"
        tensors[PREFIX + key] = tensor.to("cpu").contiguous()
    return fused_qkv.fuse(tensors)


def _whole_name(module: str, layout: str) -> str:
    """PEFT looks for token rows and whole modules under their names in memory alone."""
    if layout != MAKERS_INTERNVL:
        return module
    name = module_in_adapter(module, layout).replace("multi_modal_projector.layer_norm", "mlp1.0")
    return "mlp1" if name == "multi_modal_projector" else name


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
    return f"{path}.weight" if path.endswith(ROUTERS) else path


def _leaf(path: str) -> str:
    return path.rpartition(".")[2]
