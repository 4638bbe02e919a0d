"""Attention over a tree of documents equals attention over each of its documents alone."""

import random

import pytest
import torch

from liger_models.kernels.attention.flash import attention, attention_reference
from liger_models.kernels.attention.spans import Tree, attention_spans
from tests.kernels.call import Call
from tests.kernels.checks import check


def tree_call(documents, heads, kv_heads, size, *, window=None, images=(), sinks=False):
    """`documents` are (shared tokens, own tokens). `images` are ranges of positions with bidirectional attention."""
    paths, positions = [[]], []
    for shared, own in documents:
        paths.append(paths[-1][:shared] + list(range(len(positions), len(positions) + own)))
        positions += range(shared, shared + own)
    positions, unshared = torch.tensor(positions), torch.tensor([token for path in paths for token in path])
    two_way = torch.isin(positions, torch.tensor([p for image in images for p in image])) if images else None
    tree = Tree.from_positions(positions)
    spans = attention_spans(positions <= positions.roll(1), window=window, two_way=two_way, tree=tree)
    plain = attention_spans(positions[unshared] == 0, window=window, two_way=two_way[unshared] if images else None)
    copy = torch.empty_like(positions).scatter_reduce(
        0, unshared, torch.arange(len(unshared)), "amax", include_self=False
    )

    def reference(q, k, v, sinks=None):
        return attention_reference(q[unshared], k[unshared], v[unshared], plain, size**-0.5, sinks)[copy]

    inputs = [torch.randn(len(positions), count, size) for count in (heads, kv_heads, kv_heads)]
    inputs += [torch.randn(heads) + 2] * sinks
    return Call(lambda q, k, v, sinks=None: attention(q, k, v, spans, sinks=sinks), reference, inputs)


def random_documents(draw, count, longest):
    documents, length = [], 0
    for _ in range(count):
        shared = draw.randrange(length) if length and draw.random() < 0.8 else 0
        documents.append((shared, draw.choice([1, 2, draw.randint(1, longest), draw.randint(1, longest)])))
        length = sum(documents[-1])
    return documents


@pytest.mark.parametrize("seed", range(8))
def test_random_trees(seed, backend, device):
    draw = random.Random(seed)
    options = dict(window=[None, 2, 9, 70][seed % 4], sinks=seed > 3)
    with torch.device(device):
        check(tree_call(random_documents(draw, 10, 70), 2, 1, 16, **options), torch.float32)


@pytest.mark.parametrize("window", [None, 5])
def test_images_in_a_prompt_and_in_its_answers(window, backend, device):
    documents, images = [(0, 75), (40, 30), (40, 5), (0, 12), (0, 1)], [range(3, 38), range(50, 60)]
    with torch.device(device):
        check(tree_call(documents, 2, 1, 16, window=window, images=images), torch.float32)


def test_the_keys_of_a_sibling_are_never_read(triton_backend, device):
    """A masked block would spread its NaN, as 0 × NaN."""
    with torch.device(device):
        call = tree_call([(0, 256), (128, 128)], 1, 1, 16)
    q, k, v = call.inputs
    k[128:256], v[128:256] = torch.nan, torch.nan
    out = call.op(q.requires_grad_(), k, v)[256:]
    assert out.isfinite().all() and torch.autograd.grad(out.sum(), q)[0][256:].isfinite().all()


def test_positions_describe_the_tree():
    tree = Tree.from_positions(torch.tensor([0, 1, 2, 3, 3, 4, 1, 0, 1]))
    assert tree.parents.tolist() == [-1, 0, 1, 2, 2, 4, 0, -1, 7]
    assert tree.ends.tolist() == [7, 6, 6, 4, 6, 6, 7, 9, 9]
    assert tree.document_counts().tolist() == [3, 2, 2, 1, 1, 1, 1, 1, 1]
    for positions in ([1, 2, 0], [0, 2, 3], [0, 1, -1]):
        with pytest.raises(ValueError, match="must start at 0"):
            Tree.from_positions(torch.tensor(positions))


GROUP = [(0, 1290), (1023, 257), (1023, 3), (1023, 190), (1100, 64), (1023, 300), (0, 700), (511, 250), (0, 1), (0, 1)]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((16, 8, 128), {}),
        ((32, 8, 128), dict(window=400)),
        ((16, 2, 64), dict(sinks=True)),
        ((16, 2, 64), dict(window=128, sinks=True)),
        ((4, 1, 256), dict(images=[range(200, 456)])),
        ((4, 1, 256), dict(window=512, images=[range(200, 456)])),
    ],
)
def test_published_sizes(sizes, options):
    with torch.device("cuda"):
        check(tree_call(GROUP, *sizes, **options), torch.bfloat16)
