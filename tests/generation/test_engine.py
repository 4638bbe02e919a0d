"""The engine against the uncached model in float32, whatever the order, the budget, the chunks and the pages."""

import functools
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import liger_models
from liger_models.generation import Engine, Request, Sampling
from liger_models.lora import quantize_base
from tests.parity.batches import UNEVEN, checkpoint, documents
from tests.tiny import TINY, random_oracle

TEXT = torch.randint(3, 80, (4, 60), generator=torch.Generator().manual_seed(0)).tolist()


@functools.cache
def tiny(name):
    model = liger_models.from_config(TINY[name], device="cpu").eval()
    model.load_state_dict(random_oracle(TINY[name]).state_dict())
    return model


@torch.no_grad()
def assert_greedy(model, request, generation):
    ids = torch.tensor([[*request.ids, *generation.ids]], device=model.device)
    logits = model(ids, **request.pixel_values or {}).logits[0, len(request.ids) - 1 : -1]
    best, stops = logits.log_softmax(-1).max(-1), request.sampling.stop_ids
    assert generation.ids == best.indices.tolist() and not set(generation.ids[:-1]) & set(stops)
    assert generation.logprobs == pytest.approx(best.values.tolist(), abs=1e-4)
    assert generation.finish_reason == ("stop" if generation.ids[-1] in stops else "length")
    assert generation.ids[-1] in stops or len(generation.ids) == request.sampling.max_new_tokens


def counting(model):
    """The tokens of each pass, and the handle that stops the count."""
    counts = []
    return counts, model.register_forward_pre_hook(lambda _, args: counts.append(args[0].numel()))


groups = st.tuples(st.integers(0, 3), st.integers(1, 40), st.lists(st.integers(1, 14), min_size=1, max_size=3))


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "gpt_oss", "qwen3_5_text"])
@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.lists(groups, min_size=1, max_size=4), st.integers(1, 5), st.integers(1, 50), st.booleans(), st.booleans())
def test_greedy_tokens_equal_the_uncached_models(name, drawn, max_rows, chunk_tokens, tight, lookahead):
    model, stops = tiny(name), list(range(0, 100, 9))
    requests = [
        Request(TEXT[text][:length], Sampling(count, eos_token_id=stops))
        for text, length, counts in drawn
        for count in counts
    ]
    engine = Engine(model, max_rows=max_rows, chunk_tokens=chunk_tokens, page_size=4)
    store, engine.lookahead, finished = engine.store, int(lookahead), {}
    engine.max_bytes = store.bytes_of(store.pages_for(0, 40) + store.pages_for(39, 54)) if tight else None
    for grown in engine.run(requests):
        finished |= {each.index: each for each in grown}
        assert len(grown) <= max_rows and store.bytes_of(store.capacity) <= (engine.max_bytes or 2**30)
    for index, request in enumerate(requests):
        assert_greedy(model, request, finished[index])
    assert not store.capacity.total()


def test_a_requests_samples_do_not_depend_on_the_others():
    model, sampling = tiny("qwen3"), Sampling(9, do_sample=True, top_p=0.9, repetition_penalty=1.3)
    requests = [Request(TEXT[i // 3][: 5 + i // 3], replace(sampling, seed=i)) for i in range(6)]
    together = [each.ids for each in Engine(model).generate(requests)]
    assert [each.ids for each in Engine(model, max_rows=2).generate(requests[::-1])] == together[::-1]
    assert len(set(map(tuple, together))) == 6


def test_a_group_reads_and_stores_its_prompt_once():
    (counts, hook), engine = counting(tiny("llama")), Engine(tiny("llama"), page_size=4)
    for _ in engine.run([Request(TEXT[0][:40], Sampling(4))] * 8):
        assert engine.store.capacity[None] == 10 + 8
    hook.remove()
    assert counts == [40, 8, 8, 8]


def test_a_finished_row_is_refilled_while_others_run():
    (counts, hook), model = counting(tiny("llama")), tiny("llama")
    Engine(model, max_rows=2).generate([Request(TEXT[i][:5], Sampling(count)) for i, count in enumerate([6, 2, 3])])
    hook.remove()
    assert counts == [10, 2, 5, 2, 2, 1, 1]


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_a_chat_reads_only_its_new_tokens(name):
    model, ids = tiny(name), TEXT[0][:21]
    engine = Engine(model, remember=True, page_size=4)
    for turn, dropped in enumerate([0, 0, 2, 30, 0]):  # a template may rewrite the end of the last turn
        ids = ids[: len(ids) - dropped] + TEXT[1][turn * 5 :][:5]
        counts, hook = counting(model)
        (reply,) = engine.generate([request := Request(ids, Sampling(7))])
        hook.remove()
        assert_greedy(model, request, reply)
        window_is_gone = dropped == 30 and name != "llama"
        assert counts[0] == len(ids) if not turn or window_is_gone else counts[0] <= 6
        ids = ids + reply.ids


@pytest.mark.parametrize("name", [name for name, config in TINY.items() if "vision_config" in config])
def test_images_stay_whole_under_small_chunks(name):
    config = TINY[name] | dict(text_config=TINY[name]["text_config"] | dict(max_position_embeddings=64))
    model = liger_models.from_config(config, device="cpu").eval()
    model.load_state_dict(liger_models.from_hub(checkpoint(name).name, device="cpu").state_dict())
    sampling = Sampling(3, suppress_tokens=(model.config.image_token_id,))
    requests = [
        Request(
            ids.tolist() + TEXT[0][:9],
            sampling,
            images | {"pixel_values": sign * images["pixel_values"]} if images else None,
        )
        for ids, _, images in documents(name, UNEVEN)
        for sign in (1, -1)
    ]
    for request, reply in zip(requests, Engine(model, chunk_tokens=2, page_size=4).generate(requests), strict=True):
        assert_greedy(model, request, reply)


@pytest.mark.parametrize("name", ["qwen3", "gpt_oss", "qwen3_5_text"])
def test_the_triton_kernels_with_lora_on_four_bit_weights(name, device, triton_backend):
    sizes = dict(hidden_size=64, intermediate_size=64, head_dim=16, num_attention_heads=4, num_hidden_layers=1)
    sizes |= dict(num_key_value_heads=2, layer_types=None, sliding_window=20 if name == "gpt_oss" else None)
    sizes |= dict(linear_value_head_dim=16) if name == "qwen3_5_text" else {}  # its one layer is recurrent
    model = liger_models.from_config(TINY[name] | sizes | dict(initializer_range=0.2), device=device, dtype="float32")
    quantize_base(model)
    for parameter in liger_models.add_lora(model, 4).parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.1)
    requests = [Request(TEXT[0][:35], Sampling(count)) for count in (3, 2)]
    for request, reply in zip(requests, Engine(model, chunk_tokens=20, page_size=16).generate(requests), strict=True):
        assert_greedy(model, request, reply)


@pytest.mark.parametrize("lookahead", [0, 1])
@pytest.mark.parametrize("stops", [False, True])
def test_a_chat_reuses_a_recurrent_state_only_from_its_end(lookahead, stops):
    """With lookahead, the state has also taken in the token that stopped the reply."""
    model, ids = tiny("qwen3_5_text"), TEXT[0][:9]
    engine = Engine(model, remember=True, page_size=4)
    engine.lookahead = lookahead
    for turn, dropped in enumerate([0, 0, 1, 2, 0]):
        ids = [*ids[: len(ids) - dropped], (ids[-dropped] + 1) % 100, *TEXT[1][:3]]  # which differs from what it drops
        stop = Engine(model).generate([Request(ids, Sampling(3))])[0].ids[-1:] if stops else []
        counts, hook = counting(model)
        (reply,) = engine.generate([request := Request(ids, Sampling(6, eos_token_id=stop))])
        hook.remove()
        assert_greedy(model, request, reply)
        unread = 1 - (stops and lookahead)
        assert counts[0] == (4 + unread - dropped if turn and dropped <= unread else len(ids))
        ids = ids + reply.ids


def test_recurrent_states_count_against_the_budget_and_a_lone_answer_takes_its_prompts():
    model, requests = tiny("qwen3_5_text"), [Request(text[:8], Sampling(4)) for text in TEXT]
    state = 4 * (4 * 12 * 10 + 3 * (2 * 2 * 12 + 4 * 10))  # the rule's, and the convolution's last inputs
    one = 3 * Engine(model, page_size=4).store.page_bytes[None] + state
    for room in (1, 2, 4):
        assert max(map(len, Engine(model, room * one, page_size=4).run(requests))) == room
    with pytest.raises(ValueError, match=f"needs {one:,} bytes"):
        Engine(model, one - 1, page_size=4).generate(requests)


def test_a_lone_row_starts_anew_where_longrope_switches():
    model, request = tiny("phi3"), Request(TEXT[0][:13], Sampling(8))
    (reply,) = Engine(model, page_size=4).generate([request])
    for step, logprob in enumerate(reply.logprobs):
        ids = torch.tensor([request.ids + reply.ids[: step + 1]])
        assert logprob == pytest.approx(model(ids[:, :-1]).logits[0, -1].log_softmax(-1)[ids[0, -1]].item(), abs=1e-4)


def test_a_remembered_request_gives_way_to_one_that_waits():
    model, requests = tiny("llama"), [Request(text[:9], Sampling(4)) for text in TEXT[:3]]
    replies = Engine(model, max_rows=1, remember=True, page_size=4).generate(requests)
    for request, reply in zip(requests, replies, strict=True):
        assert_greedy(model, request, reply)


@pytest.mark.parametrize("lookahead", [0, 1])
def test_the_reader_may_end_a_request_while_another_starts(lookahead):
    model, requests = tiny("llama"), [Request(TEXT[i][:5], Sampling(count)) for i, count in enumerate([9, 2, 3, 2])]
    engine, seen = Engine(model, max_rows=2), {}
    engine.lookahead = lookahead
    for grown in engine.run(requests):
        seen |= {each.index: each for each in grown}
        if 2 in seen:
            seen[0].finish_reason = "stop"
    assert len(seen[0].ids) == 2 + lookahead
    for index in 1, 2, 3:
        assert_greedy(model, requests[index], seen[index])


def test_an_unfinished_run_never_answers_for_a_later_one():
    engine, request = Engine(tiny("llama")), Request(TEXT[1][:5], Sampling(2))
    next(steps := engine.run([Request(TEXT[0][:5], Sampling(9))]))
    with pytest.raises(RuntimeError, match="unfinished"):
        engine.generate([request])
    steps.close()
    assert_greedy(engine.model, request, *engine.generate([request]))


def test_a_tight_budget_does_not_follow_small_changes_of_the_free_memory(monkeypatch):
    gib, engine = 2**30, Engine(tiny("llama"))
    engine.store.device = torch.device("cuda")

    def budget_for(wanted, free):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, 80 * gib))
        return engine._budget(wanted)

    assert {budget_for(100 * gib, 62 * gib + change * 2**20) for change in (-300, 0, 300)} == {52 * gib}
    assert budget_for(53 * gib, 62 * gib) == 53 * gib


def test_a_request_that_can_never_fit_is_refused():
    with pytest.raises(ValueError, match=r"a request of 80 tokens needs .* but max_bytes is 1,000"):
        Engine(tiny("llama"), 1000).generate([Request(TEXT[0], Sampling(20))])
