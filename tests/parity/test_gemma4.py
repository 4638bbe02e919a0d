"""What the shared tests do not reach in Gemma 4: borrowed keys, saved buffers, unused weights, images, replies."""

import gc
import json
import weakref

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from liger_models import add_lora, from_config, from_hub
from liger_models.export import Export
from liger_models.generation.replies import ReplyParser
from liger_models.generation.tool_calls import tool_call
from liger_models.images.loading import PUBLISHED, load_image_processor
from liger_models.training.memory.activations import Recompute, apply_recompute
from liger_models.training.tasks.tools import ToolUse
from tests.compare import assert_close
from tests.data.helpers import TOOL, assistant, make_tokenizer, trl_template, user
from tests.parity.batches import checkpoint
from tests.tiny import IDS, TINY, build, write_checkpoint


@pytest.mark.parametrize(
    "recompute",
    [pytest.param(Recompute(layers=5, offloaded=5), marks=pytest.mark.slow), Recompute(layers=2, qkvs=4, offloaded=3)],
)
def test_borrowed_keys_send_their_gradients_back(recompute, backend, device):
    model, ids, found = from_hub(checkpoint("gemma4_text").name, device=device), IDS[:1].to(device), []
    for plan in (Recompute(), recompute):
        apply_recompute(model, plan)
        found.append(torch.autograd.grad(model(ids, labels=ids).loss, list(model.parameters())))
    for (name, _), kept, recomputed in zip(model.named_parameters(), *found, strict=True):
        assert_close(recomputed, kept, 1e-5, name)


def test_a_pass_without_backward_is_freed():
    model, contexts = build("gemma4_text"), []
    apply_recompute(model, Recompute(layers=5))
    model.model.layers[0].register_forward_pre_hook(lambda _, args: contexts.append(weakref.ref(args[2])))
    model(IDS, labels=IDS)
    gc.collect()
    assert contexts[0]() is None


def test_borrowers_cache_nothing():
    assert len(build("gemma4_text").new_cache(1, 8).store.states) == 3


def test_buffers_and_unused_weights_reach_saves_and_exports(tmp_path):
    oracle = write_checkpoint("gemma4-small", base := tmp_path / "base")
    unused = [
        "audio_tower.layers.0.norm",
        "embed_audio.embedding_projection",
        "language_model.layers.4.self_attn.k_proj",
    ]
    tensors = load_file(base / "model.safetensors") | {f"model.{name}.weight": torch.randn(3, 2) for name in unused}
    save_file(tensors, base / "model.safetensors", metadata={"format": "pt"})
    model = from_hub(base, device="cpu")
    assert (
        dict(model.named_buffers()).keys()
        == oracle.state_dict().keys() - dict(oracle.named_parameters(remove_duplicate=False)).keys()
    )
    model.save_pretrained(tmp_path / "saved")
    add_lora(model, 2).save_pretrained(tmp_path / "adapter")
    Export(tmp_path / "adapter", "safetensors").write(tmp_path / "merged")
    for folder in ("saved", "merged"):
        torch.testing.assert_close(load_file(tmp_path / folder / "model.safetensors"), tensors, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (dict(num_kv_shared_layers=3), "num_kv_shared_layers"),
        (dict(use_bidirectional_attention="all"), "use_bidirectional_attention"),
        (dict(per_layer_config={"0": {"head_dim": 8}}), "per_layer_config"),
        (dict(per_layer_config={"2": {"head_dim": 8}, "4": {"head_dim": 16}}), "per_layer_config"),
        (dict(enable_moe_block=True), "top_k_experts"),
        (dict(rope_scaling={"rope_type": "linear", "factor": 2.0}), "keyed by layer type"),
    ],
)
def test_unsupported_configs_are_refused(keys, message):
    with pytest.raises(ValueError, match=message):
        from_config(TINY["gemma4_text"] | keys, device="meta")


def test_unsupported_inputs_are_refused():
    model = build("gemma4-small")
    for name in ("input_features", "pixel_values_videos"):
        with pytest.raises(TypeError, match=name):
            model(IDS, **{name: torch.zeros(1, 2, 3)})
    with pytest.raises(ValueError, match="needs input_ids"):
        model(inputs_embeds=torch.zeros(1, 2, 48))
    with pytest.raises(ValueError, match="per-layer embeddings cannot grow"):
        model.resize_token_embeddings(102)
    assert len(model.get_input_embeddings().weight) == 101


@pytest.mark.parametrize("size", [(300, 300), (640, 427), (35, 900), (4000, 5), (4, 1500)])
def test_images_are_cut_as_transformers_cuts_them(size):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8))
    theirs = transformers.Gemma4ImageProcessorPil()(image, return_tensors="pt")
    ours, count = PUBLISHED["gemma4"].inputs([image]), PUBLISHED["gemma4"].count_tokens(*size)
    assert count == theirs.num_soft_tokens_per_image[0]
    torch.testing.assert_close(ours, {name: theirs[name] for name in ours})

    # The unified model's patches are the squares that the other's tower pools.
    whole = PUBLISHED["gemma4_unified"].inputs([image])
    positions = whole["image_position_ids"][0, :count]
    columns, rows = (positions.amax(0) + 1).tolist()
    squares = theirs.pixel_values[0, : 9 * count].view(rows, 3, columns, 3, 16, 16, 3).permute(0, 2, 1, 4, 3, 5, 6)
    torch.testing.assert_close(whole["pixel_values"][0, :count], squares.reshape(count, -1))
    assert positions.tolist() == [[x, y] for y in range(rows) for x in range(columns)]


@pytest.mark.parametrize("model_type", ["gemma4", "gemma4_unified"])
def test_a_saved_processor_keeps_its_budget(model_type, tmp_path):
    PUBLISHED[model_type].save_pretrained(tmp_path)
    assert load_image_processor(tmp_path) == PUBLISHED[model_type]
    settings = json.loads((file := tmp_path / "processor_config.json").read_text())
    settings["image_processor"]["max_soft_tokens"] = 70
    file.write_text(json.dumps(settings))
    assert load_image_processor(tmp_path).count_tokens(100, 100) == 64


@pytest.mark.parametrize("template", ["gemma4_v5.jinja", "gemma4_v10.jinja"])
def test_thoughts_and_calls_are_read_as_the_template_writes_them(template):
    tokenizer = make_tokenizer(trl_template(template), special=['<|"|>'])
    calls = [tool_call("weather", {"city": 'Oslo, {"a": 1}\n', "days": [1, 2.5], "unit": {"si": True, "x y": None}})]
    chat = [user("Weather?"), assistant("", tool_calls=calls, reasoning_content="Ask.")]
    reply = tokenizer.decode(tokenizer.apply_chat_template(chat, tools=[TOOL])).rpartition("<|turn>model\n")[2]
    read = ReplyParser(tokenizer, tools=[TOOL]).parse(tokenizer.encode(reply, add_special_tokens=False), [])
    assert read == chat[1]

    def echo(text: str) -> str:
        """Repeats.

        Args:
            text: Any.
        """
        return text

    tools = ToolUse([echo], None, tokenizer, {})
    after = tools.result_ids(tools.run([[tool_call("echo", {"text": "hi"})]])[0], {}, 99)
    expected = '<|tool_response>response:echo{value:<|"|>hi<|"|>}<tool_response|>'
    assert tokenizer.decode([tools.stop_id, *after]) == expected
