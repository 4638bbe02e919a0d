"""Pixtral's images: the pixels and tokens are transformers', and sizes that cannot be right are refused."""

import numpy as np
import pytest
import torch
from PIL import Image
from transformers.models.pixtral.image_processing_pil_pixtral import PixtralImageProcessorPil

from liger_models.data import collate, prepare
from liger_models.images.loading import image_processor_for, load_image_processor
from tests.data.helpers import assistant, make_tokenizer, trained_texts, trl_template, user
from tests.tiny import IMAGE_TOKEN, build


def picture(width, height):
    return Image.fromarray(np.random.default_rng(width).integers(256, size=(height, width, 3), dtype=np.uint8))


def test_transformers_reads_our_settings_and_makes_the_same_pixels(tmp_path):
    model = build("mistral3", "meta")
    model.save_config(tmp_path)
    (ours := image_processor_for(model.config)).save_pretrained(tmp_path)
    assert load_image_processor(tmp_path) == ours
    pictures = [picture(*size) for size in [(5, 7), (24, 24), (25, 13), (31, 100), (97, 19)]]
    oracle = PixtralImageProcessorPil.from_pretrained(tmp_path)
    theirs, inputs = oracle(pictures, patch_size=ours.token_side, return_tensors="pt"), ours.inputs(pictures)
    torch.testing.assert_close(inputs, {key: theirs[key] for key in inputs})
    assert model.config.count_image_tokens(inputs).tolist() == [ours.count_tokens(*each.size) for each in pictures]
    assert ours.count_tokens(1000, 1) == 4  # transformers would make it no pixel high


def test_the_real_template_gets_rows_of_image_tokens_that_are_not_trained():
    processor = image_processor_for(build("mistral3", "meta").config)
    special = ["[INST]", "[/INST]", *processor.special_tokens]
    tokenizer = make_tokenizer(trl_template("mistral_medium_3_5.jinja"), special, bos_token="<s>", eos_token="</s>")
    row = {"messages": [user("What?"), assistant("Noise.")], "images": [picture(18, 11)]}
    corpus = prepare([row], tokenizer, image_processor=processor, max_length=4096)
    text = tokenizer.decode(corpus[0].ids.tolist())
    assert "[INST][IMG][IMG][IMG][IMG_BREAK][IMG][IMG][IMG][IMG_END]What?[/INST]" in text
    assert trained_texts(corpus) == ["Noise.</s>"]
    assert collate([corpus[0]], processor)["image_sizes"].tolist() == [[12, 18]]


@pytest.mark.parametrize(
    ("sizes", "message"),
    [([[12, 15]], "multiples of 6"), ([[6, 24]], "within pixel_values"), ([12, 12], r"image_sizes \[images, 2\]")],
)
def test_sizes_that_do_not_fit_the_pixels(sizes, message):
    ids = torch.tensor([[3, *[IMAGE_TOKEN] * 4]])
    with pytest.raises(ValueError, match=message):
        build("mistral3")(ids, pixel_values=torch.zeros(1, 3, 12, 18), image_sizes=torch.tensor(sizes))
