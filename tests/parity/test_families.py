"""Every family against transformers in float32, on both back ends.

The oracle sees each document alone, so padding and packing are held to "as if alone", whatever transformers does.
"""

import functools

import pytest
import torch
import torch.nn.functional as F

import liger_models
from tests.compare import assert_close
from tests.marks import BACKENDS, slow_where
from tests.parity.batches import EVEN, UNEVEN, arrange, checkpoint, documents
from tests.tiny import TINY, auto_class, oracle_logits, random_oracle

TOLERANCE = 1e-4
VARIANTS = {"mistral", "ministral", "mixtral", "smollm3", "qwen3_vl_moe", "qwen3_5_text", "qwen3_5_moe", "gemma4_text"}


@functools.cache
def expected(name, lengths):
    logits, gradients, total = [], {}, 0.0
    count = sum((labels[1:] != -100).sum() for _, labels, _ in documents(name, lengths))
    for ids, labels, images in documents(name, lengths):
        oracle = random_oracle(TINY[name])  # a new one, since its dynamic rope remembers earlier calls
        logits.append(oracle_logits(oracle, ids, images))
        loss = F.cross_entropy(logits[-1][:-1], labels[1:], reduction="sum") / count
        loss.backward()
        total += loss.detach()
        for key, parameter in oracle.named_parameters():
            gradients[key] = gradients.get(key, 0) + (0 if parameter.grad is None else parameter.grad)
    return torch.cat(logits).detach(), total, gradients


def repeats(backend, name, layout):
    """A variant runs its family's kernels, and a layout reaches them only as spans and positions."""
    variant = "-" in name or name in VARIANTS
    return backend == "triton" and (variant or (layout != "packed" and name not in ("llama", "gemma3", "gpt_oss")))


@pytest.mark.parametrize(
    "backend, name, layout", slow_where(repeats, BACKENDS, TINY, ["plain", "padded", "packed"]), indirect=["backend"]
)
def test_logits_loss_and_every_gradient(backend, name, layout, device):
    logits, loss, gradients = expected(name, EVEN if layout == "plain" else UNEVEN)
    model = liger_models.from_hub(checkpoint(name).name, device=device)
    inputs, labels, real = arrange(name, layout)
    inputs = {key: value.to(device) for key, value in inputs.items()}

    with torch.no_grad():
        assert_close(model(**inputs).logits.cpu()[real], logits, TOLERANCE, "logits")
    out = model(**inputs, labels=labels.to(device))
    assert out.logits is None
    assert_close(out.loss, loss, TOLERANCE, "loss")
    out.loss.backward()
    assert dict(model.named_parameters()).keys() == gradients.keys()
    for key, parameter in model.named_parameters():
        if "vision" in key and key.endswith("k_proj.bias"):  # softmax ignores it, so both gradients are rounding noise
            assert parameter.grad.norm() < TOLERANCE * gradients[key.replace("k_proj", "q_proj")].norm()
        else:
            assert_close(parameter.grad, gradients[key], TOLERANCE, key)


@pytest.mark.parametrize("name", TINY)
def test_transformers_loads_what_we_save(name, tmp_path):
    model = liger_models.from_config(TINY[name], device="cpu").eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    model.save_pretrained(tmp_path)
    oracle, report = auto_class(TINY[name]).from_pretrained(
        tmp_path, attn_implementation="eager", experts_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    ids, _, images = next(documents(name, UNEVEN))
    ours = model(ids[None], **images).logits[0]
    assert_close(ours, oracle_logits(oracle, ids, images), TOLERANCE)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_balance_loss(name, backend, device):
    oracle, model = random_oracle(TINY[name]), liger_models.from_hub(checkpoint(name).name, device=device)
    ids, mask = torch.randint(1, 100, (2, 9)), torch.tensor([[1] * 9, [1] * 4 + [0] * 5])
    inputs = dict(input_ids=ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100))
    theirs = oracle(**inputs, output_router_logits=True)
    ours = model(**{key: value.to(device) for key, value in inputs.items()}, output_router_logits=True)
    assert_close(ours.aux_loss, theirs.aux_loss, TOLERANCE)
    assert_close(ours.loss, theirs.loss, TOLERANCE)
    (ours.loss + ours.aux_loss).backward()
    (theirs.loss + theirs.aux_loss).backward()
    for key, parameter in oracle.named_parameters():
        assert_close(model.get_parameter(key).grad, parameter.grad, TOLERANCE, key)


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "olmo3"])
def test_hidden_states(name):
    ids = torch.randint(100, (2, 9))
    ours = liger_models.from_hub(checkpoint(name).name, device="cpu")(ids, output_hidden_states=True).hidden_states
    theirs = random_oracle(TINY[name])(ids, output_hidden_states=True).hidden_states
    for a, b in zip(ours, theirs, strict=True):
        assert_close(a, b, TOLERANCE)


def test_gemma3_caps_its_logits_with_images_too():
    """transformers skips the cap in its multimodal class, so it is applied to the oracle's logits here."""
    config = TINY["gemma3"] | dict(text_config=TINY["gemma3"]["text_config"] | dict(final_logit_softcapping=2.0))
    oracle, model = random_oracle(config), liger_models.from_config(config, device="cpu")
    model.load_state_dict(oracle.state_dict())
    ids, labels, images = next(documents("gemma3", UNEVEN))
    capped = 2 * torch.tanh(oracle_logits(oracle, ids, images) / 2)
    assert_close(model(ids[None], **images).logits[0], capped, TOLERANCE)
    loss = model(ids[None], **images, labels=labels[None]).loss
    assert_close(loss, F.cross_entropy(capped[:-1], labels[1:]), TOLERANCE)
