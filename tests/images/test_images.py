import base64
import io
import json
import random
import shutil
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image, ImageColor
from transformers import AutoProcessor, AutoTokenizer, GotOcr2ImageProcessorPil, ProcessorMixin
from transformers.image_utils import load_image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from liger_models.images.files import open_image
from liger_models.images.loading import image_processor_for, load_image_processor
from liger_models.images.processor import Processor, load_processor
from liger_models.loading import load_config
from liger_models.tokenizer import train_tokenizer
from tests import tiny_tokenizers as tiny

pytestmark = pytest.mark.filterwarnings("ignore:__array_wrap__")  # from transformers' ProcessorMixin

IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
CONFIGS = {
    "gemma3": {"vision_config": {"image_size": 56, "patch_size": 14}, "text_config": {}, "mm_tokens_per_image": 4},
    "qwen3_vl": {"vision_config": {"patch_size": 4, "out_hidden_size": 4096}},
    "internvl": {
        "vision_config": {"image_size": [56, 56], "patch_size": [14, 14]},
        "text_config": {"model_type": "qwen2"},
        "image_seq_length": 4,
    },
}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else 'IMAGE' }}{% endfor %}{% endif %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant{% endif %}"
)


def noise(width, height, channels=3):
    return Image.fromarray(np.random.default_rng(width).integers(0, 256, (height, width, channels), np.uint8))


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def chat(*images):
    first, *rest = [{"type": "image", "image": image} for image in images]
    return [
        {"role": "user", "content": [first, {"type": "text", "text": "What is this?"}]},
        {"role": "assistant", "content": "Noise."},
        {"role": "user", "content": [{"type": "text", "text": "And these?\n"}, *rest]},
    ]


def checkpoint(folder, family, **settings):
    """A small model's side files, spelled as transformers 4 published them."""
    if family == "gemma3":
        tiny.gemma3(folder)
        pixels = {"image_processor_type": "Gemma3ImageProcessor", "do_pan_and_scan": None, "do_convert_rgb": None}
        name, image = "Gemma3Processor", "<start_of_image>"
    elif family == "qwen3_vl":
        tokens = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
        tiny.qwen(folder, family, [*tiny.QWEN_TOKENS, *tokens])
        pixels = {"image_processor_type": "Qwen2VLImageProcessorFast", "patch_size": 4, "merge_size": 2}
        pixels |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        settings = {"size": {"shortest_edge": 256, "longest_edge": 9000}} | settings
        name, image = "Qwen3VLProcessor", "".join(tokens[:3])
    else:
        names = ["start_image_token", "end_image_token", "context_image_token", "video_token"]
        tokens = dict(zip(names, [*tiny.INTERNVL_TOKENS, "<video>"], strict=True))
        tiny.qwen(folder, family, [*tiny.QWEN_TOKENS, *tokens.values()], extra_special_tokens=tokens)
        pixels = {"image_processor_type": "GotOcr2ImageProcessorFast", "crop_to_patches": False, **IMAGENET}
        name, image = "InternVLProcessor", "<IMG_CONTEXT>\n"
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("IMAGE", image))
    return tiny.write_json(
        folder,
        config={"model_type": family, **CONFIGS[family]},
        processor_config={"processor_class": name, "image_seq_length": 4},
        preprocessor_config=pixels | {"size": {"height": 56, "width": 56}} | settings,
    )


@pytest.fixture
def transformers_processor(monkeypatch):
    """AutoProcessor on the PIL back end, less the video processors, which need torchvision."""
    no_video = SimpleNamespace(from_pretrained=lambda *args, **kwargs: None)
    load = {"tokenizer": AutoTokenizer, "image_processor": AutoImageProcessor, "video_processor": no_video}
    monkeypatch.setattr("transformers.processing_utils.MODALITY_TO_AUTOPROCESSOR_MAPPING", load)
    monkeypatch.setattr(ProcessorMixin, "check_argument_for_proper_class", lambda *args: None)
    return lambda folder: AutoProcessor.from_pretrained(folder, backend="pil")


def assert_same_inputs(ours, theirs, messages):
    expected = theirs.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    inputs = ours.apply_chat_template(messages, add_generation_prompt=True)
    assert inputs.keys() == expected.keys() - {"attention_mask", "token_type_ids", "mm_token_type_ids"}
    for key, value in inputs.items():
        torch.testing.assert_close(value, expected[key], rtol=0, atol=0)
    return inputs


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma3", {}),
        ("gemma3", {"resample": 3, "image_mean": 0.3, "image_std": [0.1, 0.2, 0.3], "rescale_factor": 0.01}),
        ("gemma3", {"do_normalize": False}),
        ("internvl", {}),
        ("internvl", {"min_patches": 3, "max_patches": 6, "resample": 2, "do_rescale": False}),
        ("internvl", {"max_patches": 1}),
        ("qwen3_vl", {}),
        ("qwen3_vl", {"min_pixels": 3000, "max_pixels": 4000, "resample": 2}),
    ],
)
def test_matches_transformers_and_saves_for_it(family, settings, transformers_processor, tmp_path):
    folder, saved = checkpoint(tmp_path / "published", family, **settings), tmp_path / "saved"
    messages = chat(noise(56, 56), noise(131, 113), noise(40, 170), noise(1, 5), noise(500, 20))
    ours, theirs = load_processor(folder), transformers_processor(folder)
    assert_same_inputs(ours, theirs, messages)
    assert_same_inputs(ours, theirs, [{"role": "user", "content": "No image."}])

    ours.save_pretrained(saved)
    assert load_image_processor(saved) == ours.image_processor  # as beside an adapter, with no config.json
    shutil.copy(folder / "config.json", saved)
    assert_same_inputs(ours, transformers_processor(saved), messages)
    assert_same_inputs(load_processor(saved), theirs, messages)


def test_reads_the_one_file_that_transformers_5_saves(transformers_processor, tmp_path):
    theirs = transformers_processor(checkpoint(tmp_path, "gemma3", image_mean=[0.1, 0.2, 0.3]))
    (tmp_path / "preprocessor_config.json").unlink()
    theirs.save_pretrained(tmp_path)
    assert_same_inputs(load_processor(tmp_path), theirs, chat(noise(30, 20)))


def test_tile_counts_match_transformers(tmp_path):
    ours = load_image_processor(checkpoint(tmp_path, "internvl"))
    theirs = GotOcr2ImageProcessorPil(size={"height": 56, "width": 56}, crop_to_patches=True)
    rng = random.Random(0)
    sizes = [(rng.randint(1, 600), rng.randint(1, 600)) for _ in range(1000)]
    sizes += [(width, height) for width in range(14, 300, 14) for height in range(14, 300, 14)]  # ties
    for width, height in sizes:
        assert ours.count_tiles(width, height) == theirs.get_number_of_image_patches(height, width)


def test_published_gemma3(published, transformers_processor, tmp_path):
    shutil.copytree(published / "google--gemma-3-4b-it", tiny.gemma3(tmp_path), dirs_exist_ok=True)
    ours = load_processor(tmp_path)
    inputs = assert_same_inputs(ours, transformers_processor(tmp_path), chat(noise(640, 480), noise(9, 9)))
    assert (inputs["input_ids"] == ours.tokenizer.token_to_id("<image_soft_token>")).sum() == 2 * 256
    assert ours.image_processor == image_processor_for(load_config(tmp_path))


def native_internvl(published, folder, **changes):
    source = published / "OpenGVLab--InternVL3-8B"
    tiny.vocab_and_merges(
        folder, chat_template=json.loads((source / "tokenizer_config.json").read_bytes())["chat_template"]
    )
    shutil.copy(source / "preprocessor_config.json", folder)
    return tiny.write_json(folder, config=json.loads((source / "config.json").read_bytes()) | changes)


def test_internvl_in_its_makers_layout(published, transformers_processor, tmp_path):
    folder, saved = native_internvl(published, tmp_path / "native"), tmp_path / "saved"
    ours, images = load_processor(folder), [noise(300, 300), noise(700, 690)]
    inputs = ours.apply_chat_template(chat(*images), add_generation_prompt=True)

    # The maker's code writes each image and a newline into plain text, and tiles where the file says to crop.
    one, five = (f"<img>{'<IMG_CONTEXT>' * count}</img>\n" for count in (256, 1280))
    contents = [one + "What is this?", "Noise.", "And these?\n" + five]
    plain = [message | {"content": content} for message, content in zip(chat(*images), contents, strict=True)]
    expected = AutoTokenizer.from_pretrained(folder, trust_remote_code=False).apply_chat_template(
        plain, add_generation_prompt=True
    )
    assert inputs["input_ids"].tolist() == [expected["input_ids"]]
    tiler = GotOcr2ImageProcessorPil(size={"height": 448, "width": 448}, crop_to_patches=True, **IMAGENET)
    assert torch.equal(inputs["pixel_values"], tiler(images, return_tensors="pt")["pixel_values"])

    ours.save_pretrained(tiny.write_json(saved, config=load_config(folder).to_dict()))
    assert_same_inputs(ours, transformers_processor(saved), chat(*images))
    again = load_processor(saved)
    assert (len(again.tokenizer), again.tokenizer.chat_template) == (len(ours.tokenizer), ours.tokenizer.chat_template)


def test_makers_tiling_settings(published, tmp_path):
    assert load_image_processor(native_internvl(published, tmp_path, max_dynamic_patch=4)).count_tiles(5000, 5000) == 5
    assert load_image_processor(native_internvl(published, tmp_path, dynamic_image_size=False)).count_tiles(50, 5) == 1
    for key, value in ("use_thumbnail", False), ("pad2square", True):
        with pytest.raises(ValueError, match=key):
            load_image_processor(native_internvl(published, tmp_path, **{key: value}))


@pytest.mark.parametrize("family", CONFIGS)
def test_from_scratch(family, transformers_processor, tmp_path):
    images = image_processor_for(
        load_config(tiny.write_json(tmp_path, config={"model_type": family, **CONFIGS[family]}))
    )
    assert load_image_processor(tmp_path) == images
    ours = Processor(train_tokenizer(tiny.CORPUS, 300, images.special_tokens), images)
    ours.save_pretrained(tmp_path)
    theirs = transformers_processor(tmp_path)
    inputs = assert_same_inputs(ours, theirs, chat(noise(56, 56), noise(112, 56)))
    tokens = (inputs["input_ids"] == ours.tokenizer.token_to_id(images.image_token)).sum()
    assert tokens == len(inputs["pixel_values"]) * (1 / 4 if family == "qwen3_vl" else 4)
    assert len(theirs.tokenizer) == 300


@pytest.mark.parametrize(
    "setting",
    [
        {"do_pan_and_scan": True},
        {"do_center_crop": True},
        {"do_resize": False},
        {"size": {"shortest_edge": 56}},
        {"size": 64},
        {"resample": 9},
        {"image_std": [1, 0, 1]},
        {"max_patches": 10**9},
    ],
    ids=str,
)
def test_unsupported_setting_is_named(setting, tmp_path):
    (key,) = setting
    with pytest.raises(ValueError, match=key):
        load_image_processor(checkpoint(tmp_path, "internvl" if key == "max_patches" else "gemma3", **setting))


def test_adapter_takes_its_base_models_processor(tmp_path):
    base = checkpoint(tmp_path / "base", "internvl", max_patches=6)
    adapter = tiny.write_json(tmp_path / "adapter", adapter_config={"base_model_name_or_path": str(base)})
    assert load_processor(adapter).image_processor.max_patches == 6


def test_text_model(tmp_path):
    processor = load_processor(tiny.qwen(tmp_path, chat_template="{{ messages[0].content }}"))
    assert processor.image_processor is None
    parts = [{"type": "text", "text": "the "}, {"type": "text", "text": "class"}]
    inputs = processor.apply_chat_template([{"role": "user", "content": parts}])
    assert {key: value.tolist() for key, value in inputs.items()} == {
        "input_ids": [processor.tokenizer.encode("the class")]
    }
    with pytest.raises(ValueError, match="takes no images"):
        processor.apply_chat_template(chat(noise(8, 8)))


def test_every_way_to_give_an_image(tmp_path):
    processor, image, path = load_processor(checkpoint(tmp_path, "internvl")), noise(90, 40), tmp_path / "a.png"
    image.save(path)
    uri = "data:image/png;base64," + base64.b64encode(encoded(image)).decode()
    expected = processor.image_processor.pixel_values([image])
    parts = [{"image": image}, {"image": path}, {"image": encoded(image)}, {"path": str(path)}, {"url": str(path)}]
    for part in [*parts, {"type": "image_url", "image_url": {"url": uri}}, {}]:
        messages = [{"role": "user", "content": [{"type": "image"} | part]}]
        inputs = processor.apply_chat_template(messages, images=[] if part else [image])
        assert torch.equal(inputs["pixel_values"], expected)
        assert messages[0]["content"] == [{"type": "image"} | part]


@pytest.mark.parametrize(
    ("content", "images", "message"),
    [
        ([{"type": "image"}], [], "has no image"),
        ("Hi", [noise(8, 8)], "have no place"),
        ([{"type": "image"}], "a.png", "must be a list"),
        ([{"type": "video", "video": "a.mp4"}], [], "not video"),
        (["Hi"], [], "not str"),
        ([{"type": "text"}], [], 'needs a string under "text"'),
        ("What is <start_of_image>?", [], "1 <start_of_image> for 0 image"),
        ("What is <image_soft_token>?", [], "holds <image_soft_token>"),
    ],
)
def test_bad_messages(content, images, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_processor(checkpoint(tmp_path, "gemma3")).apply_chat_template(
            [{"role": "user", "content": content}], images=images
        )


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("1", "PNG", {}),
        ("L", "JPEG", {}),
        ("LA", "PNG", {}),
        ("RGBA", "PNG", {}),
        ("RGBA", "WEBP", {}),
        ("CMYK", "JPEG", {}),
        ("P", "GIF", {}),
        ("P", "PNG", {}),
    ],
)
def test_opaque_colour_modes_open_as_in_transformers(mode, format, options, tmp_path):
    path = tmp_path / "image"
    path.write_bytes(encoded(noise(12, 7).convert(mode), format, **options))
    assert open_image(path).mode == "RGB"
    assert np.array_equal(open_image(path), load_image(str(path)))


@pytest.mark.parametrize(("format", "dtype"), [("PNG", "<u2"), ("TIFF", ">u2"), ("TIFF", "<i4")])
def test_16_bits_are_scaled_not_clipped(format, dtype):
    grey = noise(12, 7).convert("L")
    deep = Image.fromarray((np.asarray(grey, np.int64) * 257).astype(dtype))
    assert np.array_equal(open_image(encoded(deep, format)), grey.convert("RGB"))


@pytest.mark.parametrize(("ink", "ground"), [(0, 255), (255, 0)])
def test_ink_on_a_clear_ground_stays_visible(ink, ground):
    image = Image.new("RGBA", (2, 1), (ink, ink, ink, 0))
    image.putpixel((0, 0), (ink, ink, ink, 255))
    assert np.asarray(open_image(image)).tolist() == [[[ink] * 3, [ground] * 3]]


@pytest.mark.parametrize(("mode", "format"), [("RGBA", "PNG"), ("LA", "PNG"), ("P", "PNG"), ("RGBA", "WEBP")])
@pytest.mark.parametrize(
    ("title", "bars", "ground"), [("black", "red", 255), ("white", "red", 0), ("black", "white", 128)]
)
def test_a_small_title_on_a_transparent_chart_stays_visible(mode, format, title, bars, ground):
    image = Image.new("RGBA", (100, 100), (*ImageColor.getrgb(title), 0))
    image.paste(bars, (10, 20, 90, 90))
    image.paste(title, (40, 5, 50, 6))
    opened = open_image(encoded(image.convert(mode), format, lossless=True))
    assert opened.getpixel((45, 5)) == ImageColor.getrgb(title) and opened.getpixel((45, 7)) == (ground,) * 3


@pytest.mark.parametrize("alpha", [0, 255])
def test_an_alpha_channel_that_marks_nothing_is_dropped(alpha):
    image = noise(12, 7)
    image.putalpha(alpha)
    assert np.array_equal(open_image(image), image.convert("RGB"))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
def test_exif_turns_the_image_once(format):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown a quarter turn clockwise
    expected = np.rot90(np.asarray(open_image(encoded(noise(12, 7), format))), -1)
    turned = encoded(noise(12, 7), format, exif=exif)
    for source in turned, Image.open(io.BytesIO(turned)), open_image(turned):
        assert np.array_equal(open_image(source), expected)


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"<html>",
        encoded(noise(64, 64))[:999],
        encoded(noise(64, 64), "JPEG")[:999],
        encoded(Image.new("F", (2, 2)), "TIFF"),
    ],
    ids=["empty", "html", "cut png", "cut jpeg", "floats"],
)
def test_broken_image_is_named(content, tmp_path):
    (tmp_path / "broken.png").write_bytes(content)
    with pytest.raises(ValueError, match=r"broken\.png"):
        open_image(tmp_path / "broken.png")


@pytest.mark.filterwarnings("ignore")
def test_damaged_file_opens_or_raises_value_error():
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x010F: "maker", 0x011A: 72.0})
    whole, refused = encoded(noise(4, 3), "JPEG", exif=exif), 0
    for index, byte in product(range(100), [0, 2, 5, 12]):
        try:
            assert open_image(whole[:index] + bytes([byte]) + whole[index + 1 :]).mode == "RGB"
        except ValueError:
            refused += 1
    assert refused


def test_what_is_not_an_image(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.png"):
        open_image(tmp_path / "absent.png")
    (tmp_path / "a.png").write_bytes(encoded(noise(2, 2)))
    with pytest.raises(ValueError, match="is a URL"):
        open_image((tmp_path / "a.png").as_uri())
    with pytest.raises(ValueError, match="not ndarray"):
        open_image(np.zeros((2, 2, 3)))
