import json
import shutil

import pytest
import transformers
from huggingface_hub import constants

from liger_models import add_lora, from_config, from_hub, load_processor, load_tokenizer, merge_lora
from liger_models.images.loading import image_processor_for, load_image_processor
from liger_models.loading import load_config
from liger_models.tokenizer import train_tokenizer
from tests.weights.files import edit_json

CHAT = [{"role": "user", "content": "low lower"}]


def rendered(folder):
    return load_tokenizer(folder).apply_chat_template(CHAT)


def other_tokenizer():
    return train_tokenizer(["user user"], 300)


@pytest.fixture
def base(checkpoint):
    folder, _ = checkpoint("qwen3")
    train_tokenizer(["low lower lowest"], 300).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("opener", [from_hub, from_config])
def test_the_tokenizer_of_the_loaded_commit_is_saved(hub, base, tmp_path, opener):
    hub.push("maker/model", base)
    model, expected = opener("maker/model"), rendered(base)
    other_tokenizer().save_pretrained(base)
    hub.push("maker/model", base)
    model.save_pretrained(tmp_path / "out")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert theirs.apply_chat_template(CHAT, return_dict=False) == expected != rendered(base)


@pytest.mark.parametrize("name", ["gemma3", "internvl"])
def test_the_image_processor_is_saved(checkpoint, tmp_path, name):
    folder, _ = checkpoint(name)
    images = image_processor_for(load_config(folder))
    train_tokenizer(["low"], 300, images.special_tokens).save_pretrained(folder)
    images.save_pretrained(folder)
    from_hub(folder).save_pretrained(tmp_path / "out")
    assert {path.name for path in (tmp_path / "out").iterdir()} == {path.name for path in folder.iterdir()}
    assert load_processor(tmp_path / "out").image_processor == load_processor(folder).image_processor


def test_adapters_and_merged_models_carry_it_and_an_adapters_own_wins(base, tmp_path):
    add_lora(from_hub(base)).save_pretrained(tmp_path / "adapter")
    assert (tmp_path / "adapter/tokenizer.json").read_bytes() == (base / "tokenizer.json").read_bytes()
    other_tokenizer().save_pretrained(tmp_path / "adapter")
    merge_lora(from_hub(tmp_path / "adapter")).save_pretrained(tmp_path / "merged")
    assert rendered(tmp_path / "merged") == rendered(tmp_path / "adapter") != rendered(base)


def test_the_users_own_files_stay(base, tmp_path):
    own, model = other_tokenizer(), from_hub(base)
    own.chat_template = None
    own.save_pretrained(tmp_path / "tokenizer")
    model.save_pretrained(tmp_path / "tokenizer")
    kept = load_tokenizer(tmp_path / "tokenizer")
    assert (kept.encode("user low"), kept.chat_template) == (own.encode("user low"), None)

    (tmp_path / "template").mkdir()
    (tmp_path / "template/chat_template.jinja").write_text("mine")
    model.save_pretrained(tmp_path / "template")
    assert load_tokenizer(tmp_path / "template").chat_template == "mine"


def test_named_templates_are_carried(base, tmp_path):
    (base / "additional_chat_templates").mkdir()
    (base / "additional_chat_templates/tool_use.jinja").write_text("tools")
    from_hub(base).save_pretrained(tmp_path / "out")
    assert (tmp_path / "out/additional_chat_templates/tool_use.jinja").read_text() == "tools"


@pytest.mark.parametrize("forced", [False, True])
def test_offline_the_cache_serves_or_the_save_warns(hub, base, tmp_path, monkeypatch, forced):
    hub.push("maker/model", base)
    model = from_hub("maker/model")
    with monkeypatch.context() as patch:
        patch.setattr(hub, "reachable", False)
        patch.setattr(constants, "HF_HUB_OFFLINE", forced)
        with pytest.warns(UserWarning, match="not saved with the model.*not in the cache"):
            model.save_pretrained(tmp_path / "bare")
    assert (tmp_path / "bare/model.safetensors").exists()
    load_tokenizer("maker/model")
    hub.reachable = False
    model.save_pretrained(tmp_path / "cached")
    assert rendered(tmp_path / "cached") == rendered(base)


def test_a_source_that_is_gone_does_not_fail_the_save(base, tmp_path):
    model = from_hub(base)
    shutil.rmtree(base)
    with pytest.warns(UserWarning, match="There is no folder"):
        model.save_pretrained(tmp_path / "out")
    assert (tmp_path / "out/model.safetensors").exists()


@pytest.mark.parametrize(
    ("name", "file", "keys"),
    [
        ("qwen3_vl", "video_preprocessor_config.json", {"size": {"shortest_edge": 4096, "longest_edge": 25165824}}),
        ("gemma4-small", "processor_config.json", {"audio_seq_length": 7, "video_processor": {"num_frames": 9}}),
    ],
)
def test_settings_for_video_and_sound_are_kept(checkpoint, tmp_path, name, file, keys):
    folder, _ = checkpoint(name)
    image_processor_for(load_config(folder)).save_pretrained(folder)
    with edit_json(folder / file) as settings:
        settings |= keys
    load_image_processor(folder).save_pretrained(tmp_path / "out")
    assert json.loads((tmp_path / "out" / file).read_text()) == settings
