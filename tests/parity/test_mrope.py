"""M-RoPE where it matters most: several images of different sizes, after which positions lag far behind."""

import pytest
import torch
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

import liger_models
from liger_models.architectures.vision import join_images
from liger_models.generation import Engine, Request, Sampling
from liger_models.images.loading import PUBLISHED
from liger_models.nn import MRoPE
from tests.compare import assert_close
from tests.parity.batches import checkpoint
from tests.tiny import IMAGE_TOKEN, TINY, oracle_inputs, oracle_logits, random_oracle


def document(*grids):
    """Three words before each image of these rows and columns of tokens, and after the last."""
    generator = torch.Generator().manual_seed(len(grids))
    ids, images = torch.randint(3, 80, (3,), generator=generator).tolist(), []
    for rows, columns in grids:
        ids += [IMAGE_TOKEN] * (rows * columns) + torch.randint(3, 80, (3,), generator=generator).tolist()
        pixels = torch.randn(4 * rows * columns, 54, generator=generator)
        images.append(dict(pixel_values=pixels, image_grid_thw=torch.tensor([[1, 2 * rows, 2 * columns]])))
    return torch.tensor(ids), join_images(images)


DOCUMENTS = [document((3, 4), (4, 2), (1, 1)), document(), document((2, 5))]


@pytest.fixture(scope="module", params=["qwen3_vl", "qwen3_5"])
def models(request):
    return liger_models.from_hub(checkpoint(request.param).name, device="cpu"), random_oracle(TINY[request.param])


@torch.no_grad()
def test_packed_documents_and_branches_equal_transformers(models):
    ours, theirs = models
    ids, images = zip(*DOCUMENTS, strict=True)
    positions = [torch.arange(len(row)) for row in ids]
    expected = [oracle_logits(theirs, *each) for each in DOCUMENTS]
    packed = ours(torch.cat(ids)[None], position_ids=torch.cat(positions)[None], **join_images(images[::2]))
    assert_close(packed.logits[0], torch.cat(expected), 1e-4)

    # A branch leaves the first document between its first two images, and has an image of its own.
    first_image = ours.config.split_images(images[0])[0]
    branch = oracle_logits(theirs, torch.cat([ids[0][:16], ids[2]]), join_images([first_image, images[2]]))[16:]
    tree = dict(position_ids=torch.cat([positions[0], 16 + positions[2], positions[1]])[None], shared_prefixes=True)
    found = ours(torch.cat([ids[0], ids[2], ids[1]])[None], **tree, **join_images(images[::2])).logits[0]
    assert_close(found, torch.cat([expected[0], branch, expected[1]]), 1e-4)


@torch.no_grad()
def test_a_cache_takes_images_in_later_calls(models):
    ours, theirs = models
    (ids, images), cache = DOCUMENTS[0], ours.new_cache(1, 64)
    first, *rest = ours.config.split_images(images)
    calls = zip(ids.tensor_split([15, 16, 32]), (first, {}, join_images(rest), {}), strict=True)
    logits = [ours(part[None], past_key_values=cache, **own).logits[0] for part, own in calls]
    assert_close(torch.cat(logits), oracle_logits(theirs, ids, images), 1e-4)


@torch.no_grad()
def test_generation_equals_transformers(models):
    ours, theirs = models
    options = dict(max_new_tokens=5, eos_token_id=100, suppress_tokens=[IMAGE_TOKEN, 100], do_sample=False)
    expected = [
        theirs.generate(ids[None], **images, **oracle_inputs(theirs, ids[None]), **options)[0, -5:].tolist()
        for ids, images in DOCUMENTS
    ]
    ids = torch.nn.utils.rnn.pad_sequence([ids for ids, _ in DOCUMENTS], batch_first=True, padding_side="left")
    images = join_images([images for _, images in DOCUMENTS if images])
    assert ours.generate(ids, ids != 0, **images, **options)[:, -5:].tolist() == expected

    sampling = Sampling(5, suppress_tokens=(IMAGE_TOKEN, 100))
    requests = [Request(ids.tolist(), sampling, images or None) for ids, images in DOCUMENTS for _ in range(2)]
    replies = Engine(ours, max_rows=3, chunk_tokens=2, page_size=4).generate(requests)
    assert [reply.ids for reply in replies] == [each for each in expected for _ in range(2)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(image_grid_thw=None), "takes pixel_values with image_grid_thw"),
        (dict(pixel_values=None), "image_grid_thw needs pixel_values"),
        (dict(image_grid_thw=torch.tensor([[2, 2, 10]])), "videos are not supported"),
        (dict(image_grid_thw=torch.tensor([[1, 4, 8]])), "must count the rows"),
        (dict(input_ids=DOCUMENTS[0][0][None]), "as many image tokens"),
        (dict(pixel_values=torch.zeros(1, 3, 12, 12)), r"must be \[patches, 54\]"),
        (dict(pixel_values_videos=torch.zeros(4, 54)), "pixel_values_videos"),
    ],
)
def test_bad_inputs_are_named(changes, message):
    ids, images = DOCUMENTS[2]
    with pytest.raises((TypeError, ValueError), match=message):
        liger_models.from_config(TINY["qwen3_vl"], device="cpu")(**dict(input_ids=ids[None]) | images | changes)


@pytest.mark.slow
@torch.no_grad()
def test_a_pass_with_images_compiles_whole():
    (ids, images), model = DOCUMENTS[0], liger_models.from_config(TINY["qwen3_vl"], device="cpu")
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_close(compiled(ids[None], **images).logits, model(ids[None], **images).logits, 1e-5)


def test_the_published_processor_picks_transformers_sizes():
    processor = PUBLISHED["qwen3_vl"]
    for width, height in (2 ** (7.5 * torch.rand(500, 2, generator=torch.Generator().manual_seed(0)) + 5.5)).tolist():
        sides = smart_resize(int(height), int(width), 32, 256**2, 4096**2)
        assert processor.count_tokens(int(width), int(height)) == sides[0] * sides[1] // 32**2
    with pytest.raises(ValueError, match="too narrow"):
        processor.count_tokens(201, 1)


@pytest.mark.parametrize(
    ("interleaved", "axes", "size"), [(True, [0, 1, 2, 0, 1, 0], 12), (False, [0, 0, 0, 1, 1, 2], 16)]
)
def test_the_module_turns_each_pair_by_its_axis(interleaved, axes, size, device):
    q, k = (torch.randn(2, 5, heads, size, device=device) for heads in (3, 1))
    positions = torch.randint(9, (3, 2, 5), device=device)
    angles = positions[axes].permute(1, 2, 0)[:, :, None] * 30.0 ** (-torch.arange(6, device=device) / 6)
    for x, found in zip((q, k), MRoPE([3, 2, 1], 30.0, interleaved=interleaved)(q, k, positions), strict=True):
        turned = torch.complex(x[..., :6], x[..., 6:12]) * torch.exp(1j * angles)
        assert_close(found, torch.cat([turned.real, turned.imag, x[..., 12:]], -1), 1e-5)
