"""Two CPU ranks under FSDP2."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from liger_models import add_lora, from_hub
from liger_models.loading import load_weights
from liger_models.training.parallel import SHARDS_INTEGERS
from liger_models.weights.reading import Stored
from tests.training.runs import start, wait


def load(folder, *, shard, lora=False, **options):
    model = from_hub(folder, device="meta", **options)
    if lora:
        add_lora(model, r=3)
    if shard:
        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        for module in (*model.blocks(), model):
            fully_shard(module, mesh=mesh)
    torch.manual_seed(0)
    load_weights(model, folder, device="cpu")
    return model


def check(folder, saved, **options):
    whole, model = load(folder, shard=False, **options), load(folder, shard=True, **options)
    assert dict(model.named_parameters()).keys() == dict(whole.named_parameters()).keys()  # so ties are kept
    ids = torch.arange(3, 10)[None]
    for each in (model, whole):  # a step shows that FSDP2 has taken up the loaded tensors
        each(ids, labels=ids).loss.backward()
        torch.optim.SGD([value for value in each.parameters() if value.requires_grad], lr=0.1).step()
    torch.testing.assert_close(model(ids, labels=ids).loss, whole(ids, labels=ids).loss)
    model.save_pretrained(saved, max_shard_size="50KB")
    reloaded = from_hub(saved, device="cpu", load_in_4bit=options.get("load_in_4bit", False))
    torch.testing.assert_close(reloaded.state_dict(), whole.state_dict())
    return model


def main(rank, scratch, tied, vision_moe, wide_moe):
    dist.init_process_group("gloo", init_method=(scratch / "store").as_uri(), rank=rank, world_size=2)
    check(vision_moe, scratch / "vision")  # 5 experts split unevenly, and one rank has no row of the class token
    check(wide_moe, scratch / "adapter", lora=True, load_in_4bit=SHARDS_INTEGERS)
    check(scratch / "adapter", scratch / "adapter-again", load_in_4bit=SHARDS_INTEGERS)
    model = check(tied, scratch / "tied")

    with pytest.raises(OSError, match="ould not save"):  # on both ranks, and neither hangs
        model.save_pretrained(tied / "config.json")

    sizes, real = [], Stored.read
    Stored.read = lambda *args: sizes.append((values := real(*args)).numel()) or values
    model = load(tied, shard=True)
    assert sum(sizes) == sum(parameter.to_local().numel() for parameter in model.parameters())
    dist.destroy_process_group()


def test_two_ranks_load_their_rows_and_save_together(written, tmp_path):
    folders = [written("qwen3")[0], written("internvl-qwen3_moe")[0], written("qwen3_moe", wide=True)[0]]
    assert [wait(process) for process in [start(main, rank, tmp_path, *folders) for rank in range(2)]] == [0, 0]
