"""Rows with images: their spellings, their tokens, cuts, and ranks."""

import base64
import io
import json
from dataclasses import replace
from functools import partial

import pytest
import torch
from PIL import ExifTags, Image

from liger_models.data import Loader, builtin, collate, prepare
from liger_models.data.images import find_image
from liger_models.data.sequences import prepare_sequences
from liger_models.images.files import open_image
from liger_models.images.loading import PUBLISHED
from tests.data.helpers import assistant, make_tokenizer, trained_texts, trl_template, user

IMAGE = {"type": "image"}
QUESTION = {"type": "text", "text": "What?"}
RED = Image.new("RGB", (8, 8), "red")
WIDE = Image.linear_gradient("L").resize((32, 8)).convert("RGB")  # four tiles and a thumbnail


def processor(family="internvl", tokens=4):
    tiles = 4 if family == "internvl" else 1
    return replace(
        PUBLISHED[family],
        size=(8, 8),
        image_seq_length=tokens,
        image_mean=(0.5,) * 3,
        image_std=(0.5,) * 3,
        resample=Image.Resampling.BICUBIC,
        max_patches=tiles,
    )


def read(source, images=None, max_length=4096):
    images = images or processor()
    return prepare(source, make_tokenizer(special=images.special_tokens), max_length=max_length, image_processor=images)


def chat(*parts, **columns):
    return {"messages": [user([*parts, QUESTION]), assistant("Red.")], **columns}


def png(image, kind="PNG"):
    buffer = io.BytesIO()
    image.save(buffer, kind)
    return buffer.getvalue()


def image_tokens(corpus, ids):
    return int((ids == corpus.tokenizer.token_to_id(corpus.image_processor.image_token)).sum())


@pytest.mark.parametrize("template", ["qwen3_vl.jinja", "qwen3_5_nothink.jinja"])
def test_images_at_their_own_size_under_real_templates(template):
    images = replace(PUBLISHED["qwen3_vl"], patch_size=2, min_pixels=16)
    read = partial(prepare, tokenizer=make_tokenizer(trl_template(template)), image_processor=images)
    corpus = read([chat(IMAGE, IMAGE, images=[WIDE, RED]), chat()], max_length=999)
    assert [image_tokens(corpus, document.ids) for document in corpus] == [16 + 4, 0]
    assert [trained_texts(corpus, index) for index in range(2)] == [["Red.<|im_end|>"]] * 2
    assert collate(list(corpus), images)["image_grid_thw"].tolist() == [[1, 4, 16], [1, 4, 4]]
    with pytest.raises(ValueError, match=r"row 1: .*'video'"):
        read([chat({"type": "video", "video": "cat.mp4"})], max_length=999)
    with pytest.raises(ValueError, match=r"row 1: .*too narrow"):
        read([chat(IMAGE, images=[Image.new("RGB", (1, 201))])], max_length=999)


def test_1_and_5_tiles_and_a_text_row_in_one_batch():
    corpus = read([chat(IMAGE, images=[RED]), chat(), chat(IMAGE, images=[WIDE])], processor(tokens=256))
    assert [image_tokens(corpus, document.ids) for document in corpus] == [256, 0, 1280]
    assert [trained_texts(corpus, index) for index in range(3)] == [["Red.<|eos|>"]] * 3
    batch = collate(list(corpus), corpus.image_processor)
    assert torch.equal(batch["pixel_values"], corpus.image_processor.pixel_values([RED, WIDE]))
    assert "<img><IMG_CONTEXT>×1280</img>\nWhat?" in corpus.preview(3)


def test_gemma3s_own_template_with_two_images(published):
    images = processor("gemma3")
    template = json.loads((published / "google--gemma-3-4b-it/chat_template.json").read_text())["chat_template"]
    tokenizer = make_tokenizer(template, images.special_tokens)
    messages = [user([IMAGE, QUESTION]), assistant("Red."), user([QUESTION, IMAGE]), assistant("Grey.")]
    corpus = prepare([{"messages": messages, "images": [RED, WIDE]}], tokenizer, max_length=999, image_processor=images)
    assert tokenizer.decode(corpus[0].ids) == images.expand(
        tokenizer.apply_chat_template(messages, tokenize=False), [RED.size, WIDE.size]
    )
    assert trained_texts(corpus) == ["Red.<end_of_turn>", "Grey.<end_of_turn>"]


def test_spellings_of_an_image(tmp_path):
    WIDE.save(tmp_path / "wide.png")
    url = "data:image/png;base64," + base64.b64encode(png(WIDE)).decode()
    rows = [
        chat(IMAGE, images=["wide.png"]),
        chat(image=str(tmp_path / "wide.png")),
        chat({"type": "image", "path": "wide.png"}),
        chat({"type": "image_url", "image_url": {"url": url}}),
        {"image": "wide.png", "conversations": [{"from": "human", "value": "<image>\nWhat?"}, assistant("Red.")]},
        {"image": "wide.png", "prompt": "What?", "completion": "Red."},
        *(chat(**{name: "wide.png"}) for name in ("image_path", "img", "file_name")),
        chat(IMAGE, image_url=url),
        chat({"type": "image", "path": "wide.png"}, image_path="wide.png"),
        {"messages": [user("<image>What?") | {"images": ["wide.png"]}, assistant("Red.")]},
        {"messages": [user("What?") | {"images": [url.partition(",")[2]]}, assistant("Red.")]},
        {"messages": [user("What?") | {"images": ["wide.png"]}, assistant("Red.")], "image": "wide.png"},
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    expected = collate([read([chat(IMAGE, images=[WIDE])])[0]], processor())
    documents = [*read(tmp_path / "rows.json"), *read([chat(IMAGE, images=[{"bytes": png(WIDE), "path": "gone.png"}])])]
    assert len(documents) == 15 and read(tmp_path / "rows.json").report.places == {}
    for document in documents:
        torch.testing.assert_close(collate([document], processor()), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "row",
    [
        chat(image_url="https://example.invalid/a.png"),
        chat(videos=["a.mp4"]),
        chat(images=[RED], image=WIDE),
        chat({"type": "text", "text": "<image>"}),
        chat({"type": "text", "text": "<audio>"}, images=[RED]),
        {"messages": [user("What?") | {"videos": ["a.mp4"]}, assistant("Red.")]},
        {"text": "<image>Red."},
        {"text": "<image>Red.", "file_name": "a.png"},
    ],
)
def test_media_that_the_model_is_not_given_are_counted(row):
    assert read([row, chat()]).report.places == {"unused_media": ["row 1"]}


def test_a_turned_tiff_is_measured_upright(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    WIDE.convert("L").save(tmp_path / "a.tif", exif=exif)
    assert open_image(tmp_path / "a.tif").tobytes() == WIDE.transpose(Image.Transpose.ROTATE_270).tobytes()
    assert find_image("a.tif", tmp_path)[1:] == (8, 32)


@pytest.mark.parametrize("broken", [0, 39])
@pytest.mark.parametrize(
    ("kind", "columns"),
    [
        (None, {"completion": "A"}),
        ("pairs", {"chosen": "A", "rejected": "B"}),
        ("labelled", {"completion": "A", "label": True}),
        ("prompts", {}),
    ],
)
def test_a_jpeg_cut_in_half_is_found_with_its_row(kind, columns, broken, tmp_path):
    whole, images = png(Image.effect_noise((64, 64), 50), "JPEG"), processor()
    for number in range(40):
        (tmp_path / f"{number}.jpg").write_bytes(whole[: len(whole) // 2] if number == broken else whole)
    rows = [{"prompt": "Q", "image": tmp_path / f"{number}.jpg", **columns} for number in range(40)]
    reader = partial(prepare_sequences, kind) if kind else prepare
    reader = partial(reader, tokenizer=make_tokenizer(special=images.special_tokens), image_processor=images)
    with pytest.raises(ValueError, match=rf"^row {broken + 1}: cannot read the image .*{broken}\.jpg: .*truncated"):
        reader(rows, max_length=99)
    del rows[broken]
    assert [document.images for document in reader(rows, max_length=99)][:: 1 + (kind == "pairs")] == [
        [row["image"]] for row in rows
    ]


def test_a_transparent_image_reaches_the_batch_on_its_background(tmp_path):
    clear, white = Image.new("RGBA", (8, 8)), Image.new("RGB", (8, 8), "white")
    for image in clear, white:
        image.paste("red", (1, 3, 7, 7))
        image.paste("black", (3, 1, 4, 2))
    clear.save(tmp_path / "a.png")
    corpus = read([chat(images=[image]) for image in (clear, png(clear), tmp_path / "a.png")])
    assert torch.equal(collate(list(corpus), processor())["pixel_values"], processor().pixel_values([white] * 3))


def test_a_data_sets_image_column(tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = [{"question": "What?", "answer": "Red.", "images": [WIDE]}]
    datasets.Dataset.from_list(rows).save_to_disk(tmp_path)
    torch.testing.assert_close(*(collate(list(read(source)), processor()) for source in (tmp_path, rows)))


@pytest.mark.parametrize("mode", ["L", "RGBA", "CMYK", "P"])
def test_modes_and_exif_turns(mode, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    path = tmp_path / ("a.jpg" if mode in ("L", "CMYK") else "a.png")
    stored = WIDE.convert(mode, palette=Image.Palette.ADAPTIVE).transpose(Image.Transpose.ROTATE_90)
    stored.save(path, exif=exif, quality=100)
    batch, expected = (collate(list(read([chat(images=[image])])), processor()) for image in (path, WIDE))
    assert torch.equal(batch["input_ids"], expected["input_ids"])
    assert (batch["pixel_values"] - expected["pixel_values"]).abs().mean() < 0.01  # JPEG is off by a level or so


@pytest.mark.parametrize("family", ["internvl", "gemma3"])
def test_no_cut_splits_an_image(family):
    images = processor(family)
    messages = [user([IMAGE]), assistant("A"), user([IMAGE, IMAGE]), assistant("B")]
    row = {"messages": messages, "images": [RED, WIDE, RED]}
    whole = read([row], images)[0]
    counts = set()
    for max_length in range(whole.trained.argmax() + 1, len(whole.ids) + 1):
        corpus = read([row], images, max_length)
        ids, _, kept = corpus[0]
        text = corpus.tokenizer.decode(ids)
        assert len(ids) <= max_length and ids.tolist() == whole.ids[: len(ids)].tolist()
        assert image_tokens(corpus, ids) == 4 * len(images.pixel_values(kept))
        assert text.count(images.special_tokens[0]) == text.count(images.special_tokens[2]) == len(kept)
        counts.add(len(kept))
    assert counts == {1, 2, 3}


def test_all_ranks_run_the_vision_tower_if_one_does():
    corpus = read([chat(images=[WIDE]), chat(), chat(), chat(), chat()])
    options = {"batch_size": 1, "accumulate": 3, "packing": False, "shuffle": False, "world_size": 2}
    first, second = (next(Loader(corpus, rank=rank, **options).steps()) for rank in range(2))
    assert [len(batch.get("pixel_values", ())) for batch in first.batches] == [5, 0, 0]
    assert [len(batch.get("pixel_values", ())) for batch in second.batches] == [1, 0, 0]
    assert [image_tokens(corpus, batch["input_ids"]) for batch in second.batches] == [4, 0, 0]
    labels = sum(len(batch["label_index"]) for batch in first.batches + second.batches)
    assert labels == first.num_labels == corpus.report.trained_tokens


def test_an_image_that_vanishes_later_is_named(tmp_path):
    RED.save(tmp_path / "a.png")
    corpus = read([chat(images=[tmp_path / "a.png"])])
    (tmp_path / "a.png").unlink()
    with pytest.raises(FileNotFoundError, match=r"a\.png"):
        next(Loader(corpus, batch_size=1).steps())


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (chat(IMAGE, IMAGE, images=[RED]), "places for 2 images, but the row lists 1"),
        (chat(IMAGE), "places for 1 images, but the row lists 0"),
        (chat(images=["missing.png"]), r"there is no image .*missing\.png"),
        (chat(images=[b"not a picture"]), "cannot read the image"),
        (chat(images=[png(WIDE, "JPEG")[:-9]]), "cannot read the image that the row holds: .*truncated"),
        (chat(image_path="missing.png"), r"there is no image .*missing\.png"),
        (chat(images=["https://example.invalid/a.png"]), "not downloaded"),
        (chat({"type": "text", "text": "<IMG_CONTEXT>"}), "holds <IMG_CONTEXT>, but the row has no image"),
        (chat({"type": "text", "text": "<IMG_CONTEXT>"}, images=[RED]), "<IMG_CONTEXT> 2 times"),
        ({"text": "<image> is red.", "image": RED}, "a caption cannot place its images"),
    ],
)
def test_bad_rows(row, cause):
    with pytest.raises(ValueError, match=f"^row 1: .*{cause}"):
        read([row])


def test_a_text_model_refuses_images():
    with pytest.raises(ValueError, match="row 1: the row has images, but this model takes none"):
        prepare([chat(images=[RED])], make_tokenizer(), max_length=99)


def test_drawings_are_seeded_and_their_captions_follow_from_their_pixels():
    rows = builtin.drawings(200, 32, seed=0)
    assert rows[:5] == builtin.drawings(5, 32, seed=0) != builtin.drawings(5, 32, seed=1)
    colours = {(row["messages"][1]["content"].split()[1], row["images"][0].getpixel((16, 16))) for row in rows}
    assert len(colours) == len(dict(colours)) == len({pixel for _, pixel in colours}) == 6
    assert read(rows[:5]).report.images == 5


@pytest.mark.parametrize("pale", [(10, 15, 11, 16), (10, 10, 11, 30), (2, 2, 3, 3)], ids=["pixel", "fringe", "speck"])
def test_a_few_pale_pixels_leave_a_cut_outs_background_white(pale):
    image = Image.new("RGBA", (40, 40))
    image.paste("red", (10, 10, 30, 30))
    image.paste((250, 250, 250, 255), pale)
    assert open_image(image).getpixel((39, 39)) == (255, 255, 255)
