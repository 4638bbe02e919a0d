"""A model object that `train` is given in place of a name. It is trained in place, and planned on a meta copy."""

import copy
import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from liger_models.architectures.config import Config
from liger_models.architectures.fusion import has_hooks
from liger_models.images.loading import load_image_processor
from liger_models.images.processor import Processor, load_processor
from liger_models.loading import from_config
from liger_models.lora.files import factors
from liger_models.model import Model, Origin
from liger_models.options import flag
from liger_models.tokenizer import Tokenizer
from liger_models.training.memory.embeddings import is_mapped, place_embeddings
from liger_models.training.memory.measure import free_bytes
from liger_models.weights import filling, four_bit
from liger_models.weights.checkpoint import Checkpoint
from liger_models.weights.hub import Source

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_POLICIES = ("wrapper", "tile_tokens", "keep_codes", "low_memory_loss", "fp8")  # what a run sets on its modules
_SAMPLE = 1024  # values of each tensor that its fingerprint reads


class GivenModel:
    def __init__(self, model: Any, processing_class: Any = None) -> None:
        require_ours(model)
        self.model: Model = model
        _require_savable(model)
        self.processor = copy.deepcopy(_processor(model, processing_class))  # a run may add tokens
        self._skeleton = meta_copy(model)
        self.fingerprints = {name: _fingerprint(param) for name, param in model.named_parameters()}

    def empty(self) -> Model:
        """The model as it was given, on the meta device."""
        return copy.deepcopy(self._skeleton)

    def settings(self, options: dict[str, Any]) -> dict[str, Any]:
        """`options`, with the settings that the object decides. Raises for those that would need another object."""
        model, dtype = self.model, str(self.model.dtype).removeprefix("torch.")
        if dtype not in ("bfloat16", "float32"):
            raise ValueError(f"This model is {dtype}, but train takes bfloat16 or float32. Load it with that dtype.")
        if options.get("task") == "reward" and not model.config.num_labels:
            raise ValueError("--task reward trains a model with a score head. Load it with from_hub(num_labels=1).")
        own = {"dtype": dtype, "load_in_4bit": any(four_bit.packed_matrices(model))}
        for name in (*own, "from_scratch", "model_revision", "base_model"):
            if options.get(name) and options[name] != own.get(name):
                raise ValueError(
                    f"{flag(name)} says how to load a model, but this one is loaded. Tell from_hub instead."
                )
        device = model.device.type if torch.distributed.is_torchelastic_launched() else str(model.device)
        found = options | {"dtype": dtype}
        found |= {"cuda_graphs": False} if any(map(has_hooks, model.modules())) else {}  # a replay would skip them
        return found | {"device": options.get("device") or device}

    def names(self) -> dict[str, Any]:
        """What a new run records as its model. Without a checkpoint, that is a name which nothing can load."""
        name = self.model.name_or_path or f"<given in Python>/{self.model.config.model_type}"
        return {"model": name, "model_revision": self.model.revision}

    @contextmanager
    def training(self, config: Config, device: torch.device, *, lora: bool) -> Iterator[None]:
        """Afterwards the model is as it came, but for its weights and any new adapter."""
        model = self.model.to(device)
        if not lora or (model.name_or_path and not _holds_its_checkpoint(model)):
            model.name_or_path = model.revision = None  # no adapter may cite that checkpoint as its base
        if config.num_labels:  # it scores the last token that is not this one
            model.config.pad_token_id = model.config.text.pad_token_id = config.text.pad_token_id  # type: ignore[misc]
        mode = model.training
        policies = {module: {k: v for k, v in vars(module).items() if k in _POLICIES} for module in model.modules()}
        trainable = [] if lora else [param for param in model.parameters() if param.requires_grad]
        try:
            yield
        finally:
            model.train(mode)
            for module, before in policies.items():
                for name in _POLICIES:
                    vars(module).pop(name, None)
                vars(module).update(before)
            for param in trainable:  # a vision tower is frozen for data without images
                param.requires_grad_(True)
            place_embeddings(model, on_host=False)

    @contextmanager
    def making_room(self) -> Iterator[None]:
        """The export is read back as a second model. This one waits on the host if the GPU cannot hold both."""
        device = self.model.device
        crowded = device.type != "cpu" and free_bytes(device) < 1.5 * resident_bytes(self.model)
        if moves := crowded and not any(map(filling.is_sharded, self.model.parameters())):
            self.model.cpu()
        try:
            yield
        finally:
            if moves:
                self.model.to(device)

    def exported(self, run: Path) -> None:
        """From now on the model's tokenizer is the run's, which may have another template or more tokens."""
        origin = self.model.origin or Origin("", None, None)
        self.model.origin = replace(origin, name=str(run.absolute()), revision=None)


def require_ours(model: Any) -> None:
    if not isinstance(model, Model) or any(".base_layer." in name for name, _ in model.named_parameters()):
        raise TypeError(
            f"This takes a model from liger_models.from_hub or from_config, not a {type(model).__name__} of "
            "transformers or PEFT. For adapters, use liger_models.add_lora."
        )
    if any(param.is_meta or filling.is_sharded(param) for param in model.parameters()):
        raise ValueError("The model's weights are on the meta device, or sharded. Pass a whole, loaded model.")


def meta_copy(model: Model) -> Model:
    """Without its hooks, which may read values, and without what an earlier plan has set."""
    twins: dict[int, Any] = {id(buffer): buffer.to("meta") for buffer in model.buffers()}
    twins |= {id(param): nn.Parameter(param.detach().to("meta"), param.requires_grad) for param in model.parameters()}
    twins |= {id(hooks := getattr(module, name)): type(hooks)() for module in model.modules() for name in _HOOKS}
    twins |= {id(block.wrapper): None for block in model.blocks()} | {id(model.carried): {}}
    return copy.deepcopy(model, twins).train()


def resident_bytes(model: Model, optimizer: torch.optim.Optimizer | None = None) -> int:
    """What these take on a GPU already. A plan counts them as still to be allocated."""
    states = (tensor for state in (optimizer.state.values() if optimizer else ()) for tensor in state.values())
    return sum(tensor.nbytes for tensor in (*model.parameters(), *states) if not (tensor.is_cpu or is_mapped(tensor)))


def _require_savable(model: Model) -> None:
    """Now, and not at the first checkpoint."""
    known = dict(from_config(model.config, device="meta").named_parameters(remove_duplicate=False))
    known = factors(model) if model.lora else known
    if lost := [name for name, param in model.named_parameters() if param.requires_grad and name not in known]:
        holder, way_out = ("the model's checkpoints", "train it in a loop of your own")
        if model.lora:
            holder, way_out = "an adapter", "name its module in add_lora's modules_to_save"
        raise ValueError(f"{lost[0]} is trainable, but has no place in {holder}. Freeze it, or {way_out}.")


def _processor(model: Model, given: Any) -> Processor:
    if isinstance(given, Processor):
        return given
    origin = model.origin
    if isinstance(given, Tokenizer):
        has_images = origin and model.vision_modules()
        images = load_image_processor(origin.name, origin.revision, origin.token) if origin and has_images else None
        return Processor(given, images)
    if hasattr(given, "save_pretrained"):  # one of transformers'
        with tempfile.TemporaryDirectory() as folder:
            given.save_pretrained(folder)
            return load_processor(folder)
    if given is not None:
        raise TypeError(f"processing_class takes a tokenizer or a processor, not a {type(given).__name__}.")
    if origin is None:
        raise ValueError("This model was not loaded from a checkpoint, so pass its tokenizer as processing_class.")
    return load_processor(origin.name, origin.revision, origin.token)


def _fingerprint(param: Tensor) -> str:
    values = param.detach().flatten()[:: param.numel() // _SAMPLE | 1]
    return hashlib.sha256(values.float().cpu().numpy().tobytes()).hexdigest()


def _holds_its_checkpoint(model: Model) -> bool:
    """Whether the weights under an adapter are still those that were loaded. Four-bit ones cannot have been trained."""
    assert model.name_or_path
    try:
        stored = Checkpoint(Source(model.name_or_path, model.revision, getattr(model.origin, "token", None))).tensors
    except OSError:
        return False
    return all(
        torch.equal(param[: stored[name].shape[0]], stored[name].read(param.device, param.dtype))  # tokens may be added
        for name, param in model.named_parameters()
        if name in stored and param.is_floating_point() and not (model.lora and param.requires_grad)
    )
