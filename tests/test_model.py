"""The root module's arguments, and the faults that whole models are known for."""

import pytest
import torch
from torch import nn

import liger_models
from liger_models.architectures.registry import parse_config
from liger_models.lora import quantize_base
from liger_models.training.memory.activations import Recompute, apply_recompute
from tests.compare import assert_close, assert_same_step, gradients
from tests.parity.batches import arrange
from tests.tiny import IDS, IMAGE_TOKEN, TINY, build


def test_every_way_to_describe_packed_documents_agrees():
    model, ids = build("hunyuan_v1_dense"), IDS[:1]
    positions, bounds = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]]), torch.tensor([0, 3, 8], dtype=torch.int32)
    shifted = ids.masked_fill(positions == 0, -100).roll(-1)
    alone = (2 * model(ids[:, :3], labels=ids[:, :3]).loss + 4 * model(ids[:, 3:], labels=ids[:, 3:]).loss) / 6
    for inputs in (
        dict(position_ids=positions, labels=ids),
        dict(cu_seq_lens_q=bounds, cu_seq_lens_k=bounds.clone(), max_length_q=5, max_length_k=5, labels=ids),
        dict(position_ids=positions, shift_labels=shifted, label_index=(shifted[0] != -100).nonzero()[:, 0]),
    ):
        assert_close(model(ids, **inputs).loss, alone, 1e-6)


def test_padding_may_lie_anywhere():
    model, mask = build(), torch.tensor([[0, 1, 1, 0, 0, 1, 1, 0], [0] * 8])
    logits = model(IDS, mask).logits
    assert_close(logits[mask == 1], model(IDS[mask == 1][None]).logits[0], 1e-5)
    assert model(IDS, torch.zeros_like(mask), labels=IDS).loss == 0


def test_micro_batches_add_up_to_the_whole():
    model, labels = build(), IDS.clone()
    labels[0, 3:] = -100  # 2 and 7 labels
    parts = sum(model(IDS[i, None], labels=labels[i, None], num_items_in_batch=9).loss for i in range(2))
    assert_same_step((model, parts), (model, model(IDS, labels=labels).loss))


@pytest.mark.parametrize("name", ["qwen3", "gpt_oss"])
def test_no_labels_give_zero_loss_and_zero_gradients(name, backend, device):
    model, ids = build(name, device), IDS.to(device)
    out = model(ids, labels=torch.full_like(ids, -100), return_token_accuracy=True)
    assert out.loss == 0 and out.token_accuracy == 0
    assert not any(gradient.any() for gradient in gradients(model, out.loss))


def test_token_logprobs_and_accuracy_equal_those_of_the_logits(backend, device):
    model, mask = build("gemma3_text", device), torch.tensor([[1] * 8, [0, 0, 1, 1, 1, 1, 1, 0]], device=device)
    ids, weights, counted = IDS.to(device), torch.randn(2, 7, device=device), (mask[:, :-1] & mask[:, 1:]).bool()
    logits = model(ids, mask).logits[:, :-1]
    expected = logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0] * counted
    ours = model.token_logprobs(ids, mask)
    assert_close(ours, expected, 1e-5)
    assert_same_step((model, (ours * weights).sum()), (model, (expected * weights).sum()), 1e-4)

    labels = torch.cat([ids[:, :4], logits.argmax(-1)[:, 3:]], dim=1)
    accuracy = (logits.argmax(-1) == labels[:, 1:])[counted].float().mean()
    assert_close(model(ids, mask, labels=labels, return_token_accuracy=True).token_accuracy, accuracy, 1e-6)


@pytest.mark.parametrize("name", ["hunyuan_v1_moe", "gemma3"])
def test_recomputing_changes_nothing(name):
    model, (inputs, labels, _) = (
        build(name, **({} if name == "gemma3" else dict(attention_dropout=0.3))).train(),
        arrange(name, "packed"),
    )
    losses = []
    for layers in (0, 1):
        apply_recompute(model, Recompute(layers))
        torch.manual_seed(1)
        losses.append((model, model(**inputs, labels=labels).loss))
    assert [bool(block.wrapper) for block in model.blocks()][-2:] == [True, False]
    assert_same_step(*losses)


def test_attention_dropout_acts_in_training_only():
    model = build("hunyuan_v1_dense", attention_dropout=0.1)
    assert torch.equal(model(IDS).logits, model(IDS).logits)
    assert not torch.equal(model.train()(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("name", ["gemma3", "hunyuan_v1_moe", "internvl"])
def test_hooked_modules_are_called(name):
    model, (inputs, labels, _), called = build(name), arrange(name, "plain"), set()
    fused = model(**inputs, labels=labels).loss
    modules = {module for module in model.modules() if not isinstance(module, nn.ModuleList | nn.ModuleDict)}
    for module in modules:
        module.register_forward_hook(lambda module, *_: called.add(module))
    assert_same_step((model, model(**inputs, labels=labels).loss), (model, fused))
    assert called == modules


@pytest.mark.parametrize("trained", ["lm_head", "embed_tokens", "norm"])
def test_a_partly_frozen_model_trains_the_rest(trained, backend, device):
    model, ids = build("llama", device), IDS.to(device)
    whole = dict(zip(dict(model.named_parameters()), gradients(model, model(ids, labels=ids).loss), strict=True))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trained in name)
    model(ids, labels=ids).loss.backward()
    for name, parameter in model.named_parameters():
        if trained in name:
            assert_close(parameter.grad, whole[name], 1e-5, name)
        else:
            assert parameter.grad is None


@pytest.mark.parametrize("four_bit", [False, True])
@pytest.mark.parametrize(
    ("name", "more", "use_dora"),
    [("qwen3", [], False), ("gpt_oss", ["gate_up_proj", "down_proj"], False), ("qwen2", ["embed_tokens"], True)],
)
def test_fused_lora_equals_the_reference_and_its_own_merge(name, more, use_dora, four_bit, device, monkeypatch):
    model, ids = (
        build(name, device, hidden_size=64, intermediate_size=64, head_dim=16, tie_word_embeddings=False),
        IDS.to(device),
    )
    targets = ["all-linear", "lm_head", *more]
    liger_models.add_lora(quantize_base(model) if four_bit else model, 3, target_modules=targets, use_dora=use_dora)
    for key, parameter in model.named_parameters():
        if parameter.requires_grad and not key.endswith("magnitude"):
            nn.init.normal_(parameter, std=0.05)
    losses = []
    for backend in ("triton", "reference"):
        monkeypatch.setenv("LIGER_MODELS_BACKEND", backend)
        loss = model(ids, labels=ids).loss
        losses.append(torch.cat([loss[None], *(g.flatten() for g in gradients(model, loss))]))
    assert_close(*losses, 1e-4)
    assert_close(liger_models.merge_lora(model)(ids, labels=ids).loss, loss, 1e-5)


def test_rope_angles_survive_a_cast_and_earlier_calls():
    model, begins = build("hunyuan_v1_dense", max_position_embeddings=7), torch.tensor([True, False])
    cos, _ = model.to(torch.bfloat16).model.ropes["full_attention"].tables(torch.tensor([256, 257]), begins)
    assert cos[:, 0].tolist() == pytest.approx(torch.tensor([256.0, 257.0]).cos().tolist())
    model.float()
    assert_close(model(IDS).logits[:, :7], model(IDS[:, :7]).logits, 1e-5)  # one token past its maximum length


@pytest.mark.parametrize("name", ["gemma3", "gpt_oss", "internvl"])
def test_autocast(name, backend, device):
    model, (inputs, labels, _) = build(name, device), arrange(name, "packed")
    inputs = {key: value.to(device) for key, value in (inputs | dict(labels=labels)).items()}
    with torch.autocast(device, torch.bfloat16):
        loss = model(**inputs).loss
    assert loss.dtype == torch.float32
    assert_same_step((model, loss), (model, model(**inputs).loss), 0.15)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (dict(input_ids=IDS, label=IDS), "'label'"),
        (dict(input_ids=IDS, output_attentions=True), "output_attentions"),
        (dict(input_ids=IDS[0]), "batch, length"),
        ({}, "either input_ids or inputs_embeds"),
        (dict(input_ids=IDS, attention_mask=torch.ones(2, 1, 8, 8)), "attention_mask has shape"),
        (dict(input_ids=IDS, labels=IDS + 100), "outside the vocabulary"),
        (dict(input_ids=IDS, output_router_logits=True), "no balance loss"),
        (dict(input_ids=IDS, pixel_values=torch.zeros(1, 3, 9, 9)), "images of shape"),
        (dict(input_ids=IDS.clamp(max=IMAGE_TOKEN), pixel_values=torch.zeros(1, 3, 12, 12)), "4 image tokens"),
    ],
)
def test_bad_inputs_are_named(inputs, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build("internvl")(**inputs)


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("llama", dict(model_type="mamba"), "mamba"),
        ("llama", dict(partial_rotary_factor=0.5), "partial_rotary_factor"),
        ("llama", dict(rope_scaling=dict(rope_type="longrope")), "longrope"),
        ("llama", dict(rope_scaling=dict(type="linear", factor=2, mrope_section=[1])), "mrope_section"),
        ("llama", dict(hidden_act="relu"), "hidden_act"),
        ("llama", dict(hidden_size="48"), "hidden_size"),
        ("llama", dict(num_key_value_heads=3), "num_key_value_heads"),
        ("qwen2", dict(use_mrope=True), "use_mrope"),
        ("gemma3_text", dict(attn_logit_softcapping=50.0), "attn_logit_softcapping"),
        ("olmo3", dict(layer_types=["full_attention"]), "layer_types"),
        ("hunyuan_v1_moe", dict(num_shared_expert=[1, 2]), "num_shared_expert"),
        ("hunyuan_v1_dense", dict(use_cla=True), "use_cla"),
        ("internvl", dict(model_type="internvl_chat", llm_config=dict(model_type="internlm3")), "internlm3"),
    ],
)
def test_a_config_key_takes_effect_or_raises(name, keys, message):
    with pytest.raises(ValueError, match=message):
        parse_config(TINY[name] | keys)


def test_an_unknown_rope_key_is_reported_and_kept():
    scaling = dict(type="linear", factor=2, factr=3)
    with pytest.warns(UserWarning, match="factr"):
        assert parse_config(TINY["llama"] | dict(rope_scaling=scaling)).to_dict()["rope_scaling"] == scaling


def test_an_unknown_config_key_is_reported_and_kept():
    with pytest.warns(UserWarning, match="hiden_size"):
        assert parse_config(TINY["llama"] | dict(hiden_size=8)).to_dict()["hiden_size"] == 8
