"""Adapters as PEFT saves and loads them."""

import peft
import torch
from safetensors.torch import load_file

from tests.weights.files import in_transformers

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


@torch.no_grad()
def trained(model):
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.normal_(std=0.1)
    return model.eval()


def saved_by_peft(base, folder, **options):
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "task_type": "CAUSAL_LM"} | options)
    model = trained(peft.get_peft_model(in_transformers(base), config))
    model.save_pretrained(folder)
    return model


def in_peft(base, folder):
    return peft.PeftModel.from_pretrained(in_transformers(base), folder)


def modules_in(folder):
    return {key.removeprefix("base_model.model.").rpartition(".lora_")[0] for key in load_file(folder / WEIGHTS)}
