"""Tiny checkpoints, and batches of documents in each layout."""

import functools
import tempfile

import torch
import torch.nn.functional as F

from tests.tiny import IMAGE_TOKEN, TINY, images, write_checkpoint

UNEVEN, EVEN = (19, 3, 11), (13, 13)
IMAGE_STARTS = (1, 7), (), (5,)  # in each document; they also number the images


@functools.cache
def checkpoint(name):
    folder = tempfile.TemporaryDirectory()
    write_checkpoint(name, folder.name)
    return folder


def documents(name, lengths):
    """Each document's ids, labels and image inputs. In vision models the first has two images, and the third one."""
    generator = torch.Generator().manual_seed(1)
    for length, starts in zip(lengths, IMAGE_STARTS, strict=False):
        ids = torch.randint(0, IMAGE_TOKEN, (length,), generator=generator)
        starts = starts if "vision_config" in TINY[name] else ()
        for start in starts:
            ids[start : start + 4] = IMAGE_TOKEN
        labels = ids.masked_fill((ids == IMAGE_TOKEN) | (ids % 4 == 0), -100)
        yield ids, labels, images(TINY[name], starts)


def arrange(name, layout):
    """The inputs and labels of one batch, and where its real tokens are."""
    ids, labels, _ = zip(*documents(name, EVEN if layout == "plain" else UNEVEN), strict=True)
    inputs = images(TINY[name], sum(IMAGE_STARTS[: len(ids)], ()))
    if layout == "packed":
        inputs["position_ids"] = torch.cat([torch.arange(len(row)) for row in ids])[None]
        ids, labels = torch.cat(ids)[None], torch.cat(labels)[None]
        return inputs | dict(input_ids=ids), labels, torch.ones_like(ids, dtype=torch.bool)

    def pad(rows, value):  # the second row on the right, the third on the left
        gaps = [len(rows[0]) - len(row) for row in rows]
        return torch.stack(
            [F.pad(row, (gaps[i], 0) if i == 2 else (0, gaps[i]), value=value) for i, row in enumerate(rows)]
        )

    mask = pad([torch.ones_like(row) for row in ids], 0)
    if layout == "padded":
        inputs["attention_mask"] = mask
    return inputs | dict(input_ids=pad(ids, 7)), pad(labels, 7), mask.bool()
