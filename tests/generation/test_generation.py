import pytest
import torch
import transformers

import liger_models
from liger_models.generation.sampling import Sampling
from liger_models.kernels.losses.sampling import sample
from tests.tiny import TINY, random_oracle

PROMPTS, MASK = torch.tensor([[0, 0, 0, 0, 5, 9], [7, 8, 3, 4, 11, 12]]), torch.tensor([[0] * 4 + [1] * 2, [1] * 6])


@pytest.fixture
def models(device):
    oracle, model = random_oracle(TINY["llama"]), liger_models.from_config(TINY["llama"], device=device)
    model.load_state_dict(oracle.state_dict())
    return model, oracle


def test_greedy_batches_equal_transformers_and_stop_row_by_row(models):
    model, oracle = models
    free = model.generate(PROMPTS, MASK, max_new_tokens=12)
    first, second = free[:, 6:].tolist()
    stops = [first[0], next(token for token in second[2:] if token not in [first[0], *second[:2]])]
    options = dict(max_new_tokens=12, eos_token_id=stops, pad_token_id=0)
    ours = model.generate(PROMPTS, MASK, **options)
    assert torch.equal(ours, oracle.generate(PROMPTS, attention_mask=MASK, **options))
    assert ours.shape[1] < free.shape[1] and ours[0, -1] == 0
    right_padded = model.generate(PROMPTS[:1].roll(2, 1), MASK[:1].roll(2, 1), max_new_tokens=12)
    assert torch.equal(right_padded[0, 6:], free[0, 6:])
    assert model.training


def test_repetition_penalty_equals_transformers(models):
    model, oracle = models
    ours = model.generate(PROMPTS[1:], max_new_tokens=30, repetition_penalty=1.8)
    assert torch.equal(ours, oracle.generate(PROMPTS[1:], max_new_tokens=30, repetition_penalty=1.8))
    assert not torch.equal(ours, model.generate(PROMPTS[1:], max_new_tokens=30))


@pytest.mark.parametrize(("top_k", "top_p", "min_p"), [(7, 1.0, 0.0), (0, 0.8, 0.0), (0, 1.0, 0.1), (20, 0.9, 0.05)])
def test_sampling_draws_from_transformers_distribution(top_k, top_p, min_p):
    logits = 2 * torch.randn(1, 60)
    scores = transformers.TemperatureLogitsWarper(0.7)(None, logits)
    warpers = transformers.TopKLogitsWarper(top_k or 60), transformers.TopPLogitsWarper(top_p)
    for warper in (*warpers, transformers.MinPLogitsWarper(min_p)):
        scores = warper(None, scores)
    rows, (seeds, counters) = logits.expand(20000, -1), torch.cartesian_prod(torch.arange(200), torch.arange(100)).T
    tokens, _ = sample(rows, rows, seeds, counters, temperature=0.7, top_k=top_k, top_p=top_p, min_p=min_p)
    shares = tokens.bincount(minlength=60) / 20000
    assert torch.allclose(shares, scores.softmax(-1)[0], atol=0.012)
    assert not shares[scores[0].isinf()].any()


def test_a_seed_repeats_and_the_checkpoints_defaults_apply(models):
    model, _ = models
    model.generation_config |= dict(do_sample=True, temperature=2.0, max_new_tokens=9, eos_token_id=[])
    first, again, other = (model.generate(PROMPTS, MASK, seed=seed) for seed in (1, 1, 2))
    assert first.shape == (2, 15) and torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(model.generate(PROMPTS, MASK, top_k=1), model.generate(PROMPTS, MASK, do_sample=False))


def test_max_length_counts_the_prompt_and_yields_to_max_new_tokens(models):
    model, _ = models
    model.generation_config |= dict(max_length=9, eos_token_id=[])
    options = [{}, dict(max_new_tokens=5), dict(max_length=7)]
    assert [model.generate(PROMPTS, MASK, **each).shape[1] for each in options] == [9, 11, 7]


@pytest.mark.parametrize("option", [dict(top_h=0.3), dict(exponential_decay_length_penalty=[2, 5.0])])
def test_a_checkpoints_unsupported_option_raises_until_it_is_turned_off(option):
    (key,) = option
    with pytest.raises(ValueError, match=f"pass {key}=0"):
        Sampling.resolve(option, {})
    assert Sampling.resolve(option, {key: 0}) == Sampling()


def test_a_streamer_gets_the_prompt_then_each_token(models):
    class Streamer(list):
        put = list.append

        def end(self):
            self.append("end")

    streamer = Streamer()
    out = models[0].generate(PROMPTS, MASK, max_new_tokens=3, streamer=streamer)
    assert streamer[-1] == "end" and torch.equal(torch.column_stack(streamer[:-1]), out)
    assert torch.equal(models[0].generate(PROMPTS, max_new_tokens=0), PROMPTS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(num_beams=4), "num_beams"),
        (dict(max_length=6), "the prompt has 6"),
        (dict(max_tokens=4), "max_tokens"),
        (dict(temperature=0.7), "do_sample=True"),
        (dict(do_sample=True, temperature=0), "temperature"),
        (dict(do_sample=True, top_p=95), "top_p"),
        (dict(attention_mask=torch.zeros(2, 6)), "a real token in every row"),
    ],
)
def test_an_option_takes_effect_or_raises(options, message, models):
    with pytest.raises((ValueError, TypeError), match=message):
        models[0].generate(PROMPTS, **options)


@torch.no_grad()
def test_a_cache_is_a_ring_and_says_what_it_cannot_take():
    model = liger_models.from_config(TINY["gemma3_text"], device="cpu")
    assert model.new_cache(1, 6400).store.capacity == {6: 2, None: 100}
    cache = model.new_cache(2, 8)
    with pytest.raises(ValueError, match="exactly one prompt"):
        model(PROMPTS, position_ids=torch.tensor([[0, 1, 2, 0, 1, 2]]), past_key_values=cache)
    model(PROMPTS, MASK, past_key_values=cache)
    model(PROMPTS[:, :2], past_key_values=cache)
    with pytest.raises(ValueError, match="no room"):
        model(PROMPTS[:, :1], past_key_values=cache)


@pytest.mark.parametrize("key", ["max_new_tokens", "max_length"])
def test_an_absurd_length_is_refused(key):
    with pytest.raises(ValueError, match=r"max_new_tokens is .* below 134,217,728"):
        Sampling.resolve({key: 10**20}, {})
    assert Sampling.resolve({key: 10**20}, {"max_new_tokens": 5}).max_new_tokens == 5


def test_suppressed_tokens_equal_transformers(models):
    model, oracle = models
    banned = model.generate(PROMPTS, MASK, max_new_tokens=6)[:, 6:].unique().tolist()
    options = dict(max_new_tokens=6, suppress_tokens=banned, eos_token_id=[], pad_token_id=0)
    expected = oracle.generate(PROMPTS, attention_mask=MASK, **options | dict(eos_token_id=None))
    assert torch.equal(model.generate(PROMPTS, MASK, **options), expected)
    with pytest.raises(ValueError, match="list of token ids"):
        model.generate(PROMPTS, MASK, suppress_tokens=[-1])


@pytest.mark.gpu
def test_suppressed_tokens_are_never_drawn_from_a_replayed_step():
    model = liger_models.from_config(TINY["llama"], device="cuda", dtype="bfloat16")
    options = dict(max_new_tokens=40, do_sample=True, top_k=0, seed=0, eos_token_id=[])
    assert model.generate(PROMPTS, MASK, **options)[:, 8:].max() >= 10
    new = model.generate(PROMPTS, MASK, suppress_tokens=range(10, model.config.vocab_size), **options)[:, 6:]
    assert new.max() < 10 and len(new.unique()) > 1
