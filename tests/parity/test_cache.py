"""Each cached step's logits against transformers' and our own uncached pass, past the window and in padded batches."""

import pytest
import torch

import liger_models
from liger_models.generation import Engine, Request, Sampling, stream
from liger_models.lora import quantize_base
from tests.compare import assert_close
from tests.marks import BACKENDS, slow_where
from tests.parity.batches import UNEVEN, arrange, checkpoint, documents
from tests.tiny import TINY, oracle_logits, random_oracle

STEPS = 5  # windows are 3 or 6, and the shortest prompt has 3 tokens


def cached_logits(model, inputs, tokens):
    """[rows, STEPS, vocabulary]: one token, then two at once, and then one at a time."""
    cache = model.new_cache(len(tokens), inputs["input_ids"].shape[1] + STEPS)
    model(**inputs, past_key_values=cache)
    return torch.cat([model(part, past_key_values=cache).logits for part in tokens.split([1, 2, 1, 1], 1)], dim=1)


def repeats(backend, name):
    """These three run the decoding kernels with and without windows, sinks and experts."""
    return backend == "triton" and name not in ("llama", "gemma3_text", "gpt_oss")


@pytest.mark.parametrize("backend, name", slow_where(repeats, BACKENDS, TINY), indirect=["backend"])
@torch.no_grad()
def test_cached_steps(backend, name, device):
    model, tokens = liger_models.from_hub(checkpoint(name).name, device=device), torch.randint(80, (3, STEPS))
    inputs = {key: value.to(device) for key, value in arrange(name, "padded")[0].items()}
    if name == "internvl":  # beyond its trained length, dynamic rope gives each length its own angles
        config = TINY[name] | dict(text_config=TINY[name]["text_config"] | dict(max_position_embeddings=64))
        oracle, model = random_oracle(config), liger_models.from_config(config, device=device).eval()
        model.load_state_dict(oracle.state_dict())
    else:
        oracle = random_oracle(TINY[name])
    cached = cached_logits(model, inputs, tokens.to(device))

    for row, (ids, _, images) in enumerate(documents(name, UNEVEN)):
        whole = torch.cat([ids, tokens[row]])
        assert_close(cached[row], oracle_logits(oracle, whole, images)[-STEPS:], 1e-4, "transformers")
        if backend == "reference":
            ours = model(whole[None].to(device), **{key: x.to(device) for key, x in images.items()})
            assert_close(cached[row], ours.logits[0, -STEPS:], 1e-4, "uncached")


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize(
    "variant",
    [
        "qwen3",
        "gemma3_text",
        "qwen3_moe+lora",
        "gpt_oss+lora+4bit",
        "hunyuan_v1_moe",
        "qwen3_5_text+lora",
        "ministral3",
    ],
)
@torch.no_grad()
def test_a_graph_replays_what_plain_steps_compute(variant, rows, monkeypatch):
    sizes = dict(hidden_size=256, intermediate_size=256, head_dim=64, initializer_range=0.05)
    sizes |= dict(linear_key_head_dim=128, linear_value_head_dim=128) if "qwen3_5" in variant else {}
    config = TINY[variant.split("+")[0]] | sizes | (dict(moe_intermediate_size=256) if "qwen3_moe" in variant else {})
    model = liger_models.from_config(config, dtype=torch.bfloat16).eval()
    if "4bit" in variant:
        quantize_base(model)
    if "lora" in variant:
        for parameter in liger_models.add_lora(model).parameters():
            if parameter.requires_grad:
                parameter.normal_(std=0.02)
    prompts = torch.randint(100, (3, 150)).tolist()
    lengths = [(70 + 37 * (row // 4), 9 + row % 7) for row in range(rows)]
    requests = [Request(prompts[i // 4 % 3][:n], Sampling(new, True, seed=i)) for i, (n, new) in enumerate(lengths)]
    engine = Engine(model)
    graphed, errors = engine.generate(requests), []
    assert all(step.replay for step in engine.steps._steps.values())
    for request, new in zip(requests, graphed, strict=True):
        uncached = model.token_logprobs(torch.tensor([request.ids + new.ids], device="cuda"))[0, -len(new.ids) :]
        errors.append((uncached.cpu() - torch.tensor(new.logprobs)).abs())
    assert torch.cat(errors).median() < 3e-2  # the median, because a rounding can send one token to another expert

    moved = torch.empty(2**24, device="cuda")  # so that the next call's pages lie elsewhere
    assert [new.logprobs for new in engine.generate(requests)] == [new.logprobs for new in graphed]
    del moved
    monkeypatch.setattr("liger_models.generation.passes.can_record", lambda *_: False)
    assert [new.logprobs for new in Engine(model).generate(requests)] == [new.logprobs for new in graphed]


@pytest.mark.gpu
def test_calls_share_their_graphs_memory():
    model = liger_models.from_config(TINY["qwen3_moe"], dtype=torch.bfloat16, device="cuda")
    first, second = torch.randint(3, 90, (2, 3, 9), device="cuda")
    options = dict(max_new_tokens=6, eos_token_id=[])
    alone = [model.generate(ids, **options)[:, 9:].cpu() for ids in (first, second)]
    reserved = torch.cuda.memory_reserved()
    for _ in range(20):
        steps = list(zip(stream(model, first, **options), stream(model, second, **options), strict=True))
    assert all(torch.equal(torch.stack(tokens, 1), alone[i]) for i, tokens in enumerate(zip(*steps, strict=True)))
    assert torch.cuda.memory_reserved() - reserved <= 2**23  # a pool for each call would take 2 MiB, 40 times
