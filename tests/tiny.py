"""The tiny configs of every family and variant, and checkpoints of them that transformers writes."""

import copy
import importlib
import pkgutil

import torch
import transformers

import liger_models
from tests import families
from tests.families import IMAGE_TOKEN as IMAGE_TOKEN
from tests.families import YARN as YARN

GROUPS = [importlib.import_module(f"tests.families.{each.name}") for each in pkgutil.iter_modules(families.__path__)]
TINY = {name: config for group in GROUPS for name, config in group.TINY.items()}
GROUP_OF_TYPE = {config["model_type"]: group for group in GROUPS for config in group.TINY.values()}


def auto_class(config):
    return transformers.AutoModelForImageTextToText if "vision_config" in config else transformers.AutoModelForCausalLM


def random_oracle(config):
    """A float32 transformers model in which norms, biases, sinks and scales are random too."""
    torch.manual_seed(0)
    parsed = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    model = auto_class(config).from_config(
        parsed, attn_implementation="eager", experts_implementation="eager", dtype=torch.float32
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 or name.endswith("bias"):
                parameter.add_(torch.randn_like(parameter), alpha=0.2)
            elif "vision" in name or "projector" in name:
                parameter.normal_(std=parameter[0].numel() ** -0.5)
        if hasattr(group := GROUP_OF_TYPE.get(config["model_type"]), "randomize"):
            group.randomize(model)
    return model.eval()


def images(config, numbers):
    """The image inputs for these numbered images, of 4 tokens each. Empty if there are none, or the model is blind."""
    return GROUP_OF_TYPE[config["model_type"]].images(config, numbers) if numbers and "vision_config" in config else {}


def oracle_inputs(oracle, ids):
    group = GROUP_OF_TYPE[oracle.config.model_type]
    return group.oracle_inputs(oracle, ids) if hasattr(group, "oracle_inputs") else {}


def oracle_logits(oracle, ids, images):
    """For one document."""
    more = oracle_inputs(oracle, ids[None]) if images else {}
    return oracle(input_ids=ids[None], use_cache=False, **images, **more).logits[0]


def write_checkpoint(name, folder):
    model = random_oracle(TINY[name])
    model.save_pretrained(folder)
    return model


IDS = torch.tensor([[3, 9, 27, 81, 42, 25, 75, 23], [5, 25, 24, 19, 95, 71, 52, 58]])


def build(name="qwen3", device="cpu", **keys):
    return liger_models.from_config(TINY[name] | keys, device=device).eval()
