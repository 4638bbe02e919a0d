"""LoRA's trainable token rows, against PEFT and against a model whose whole embedding and head are trained."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

from liger_models import add_lora, from_config, from_hub, merge_lora
from liger_models.kernels.losses.distillation import linear_jsd_loss
from liger_models.kernels.losses.logprobs import linear_token_logprobs
from liger_models.loading import load_weights
from liger_models.lora import adapters_off, token_rows
from liger_models.lora.files import factors
from liger_models.training.token_rows import untrained_special_tokens
from tests.chatml_base import make_base
from tests.compare import assert_close
from tests.tiny import TINY
from tests.training.runs import start, wait
from tests.weights.adapters import CONFIG, in_peft, saved_by_peft
from tests.weights.files import assert_same_logits, assert_same_weights, edit_json, edit_tensors, logits

TOKENS = (27, 5, 100)
IDS = torch.tensor([[3, 27, 9, 5, 42, 27, 75, 100]])


@torch.no_grad()
def moved(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model.eval()


def with_rows(model, tokens=TOKENS):
    return add_lora(model, r=2, target_modules=["q_proj"], trainable_token_indices=tokens)


def scored(function):
    def loss(model, ids):
        def score(hidden, labels):
            return {"loss": function(*model.head_operands(hidden), labels)}

        return model(ids, labels=ids, score=score).loss

    return loss


def distilled(hidden, head, labels):
    teacher = torch.linspace(-1, 1, 8 * len(head), device=head.device).sin().view(-1, 8)
    return linear_jsd_loss(hidden, head, teacher[: len(hidden)], teacher, labels)


LOSSES = {
    "cross-entropy": lambda model, ids: model(ids, labels=ids).loss,
    "log-probs": scored(lambda *operands: linear_token_logprobs(*operands).square().sum()),
    "distillation": scored(distilled),
    "logits": lambda model, ids: model(ids).logits.square().mean(),
}


@pytest.mark.parametrize("name", ["olmo2", "granite"])  # the second ties its head, and scales embeddings and logits
@pytest.mark.parametrize("loss", LOSSES)
def test_rows_get_the_gradients_of_a_whole_table(name, loss, backend, device):
    model, ids = moved(with_rows(from_config(TINY[name], device=device))), IDS.to(device)
    whole = merge_lora(copy.deepcopy(model))
    ours, theirs = LOSSES[loss](model, ids), LOSSES[loss](whole, ids)
    assert_close(ours, theirs, 1e-5)
    (ours + theirs).backward()
    found = list(token_rows(model))
    assert len(found) == (1 if name == "granite" else 2)
    for path, table, rows in found:
        assert_close(rows.weight.grad.T, whole.get_submodule(path).weight.grad[list(TOKENS)], 1e-4, path)
        assert table.weight.grad is None


def test_a_step_makes_one_copy_of_the_head_and_no_gradient_of_its_size():
    model, shapes = with_rows(from_config(TINY["qwen3"] | {"vocab_size": 1001}, device="cpu")), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **kwargs or {})
            if isinstance(out, torch.Tensor) and not (op.is_view or op._schema.is_mutable) and out.shape[:1] == (1001,):
                shapes.append(tuple(out.shape))
            return out

    with Watch():
        model(IDS, labels=IDS).loss.backward()
    assert [shape for shape in shapes if len(shape) == 2] == [(1001, 64), (1001, 48 + 64)]


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_rows_start_as_the_base_and_turn_off_with_the_adapters(written, name):
    base, oracle = written(name)
    model = with_rows(from_hub(base, device="meta"))
    load_weights(model, base)
    assert_same_logits(model, oracle)
    moved(model)
    with adapters_off(model):
        assert_same_logits(model, oracle)
        assert_close(model.token_logprobs(IDS.to(model.device)), from_hub(base).token_logprobs(IDS.to(model.device)), 0)
    assert not torch.allclose(logits(model), logits(oracle), atol=0.01)


@pytest.mark.filterwarnings("error:Found missing adapter keys")
@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3", "internvl"])
def test_peft_loads_our_rows(written, tmp_path, name):
    base, _ = written(name)
    model = moved(with_rows(from_hub(base), range(89, 2, -1)))
    model.save_pretrained(tmp_path)
    assert_same_logits(model, in_peft(base, tmp_path))
    reloaded = from_hub(tmp_path)
    assert_same_weights(reloaded, model)
    assert reloaded.lora.trainable_token_indices == model.lora.trainable_token_indices
    assert_same_logits(merge_lora(reloaded), model)


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("llama", list(range(3, 90))),  # the embedding alone
        ("llama", {"embed_tokens": list(range(89, 2, -1)), "lm_head": [7]}),
        ("qwen3", list(range(3, 90))),
        ("qwen3", {"model.embed_tokens": [9, 4], "lm_head": [9, 4]}),
        ("gemma3", list(range(3, 90))),
    ],
)
def test_we_load_pefts_rows_and_write_them_back(written, tmp_path, name, tokens):
    base, _ = written(name)
    theirs = moved(saved_by_peft(base, tmp_path / "theirs", target_modules=["q_proj"], trainable_token_indices=tokens))
    theirs.save_pretrained(tmp_path / "theirs")
    model = from_hub(tmp_path / "theirs")
    assert_same_logits(model, theirs)
    model.save_pretrained(tmp_path / "ours")
    assert_same_logits(model, in_peft(base, tmp_path / "ours"))


def test_generation_on_four_bit_weights_uses_the_rows(written):
    model = moved(with_rows(from_hub(written("qwen3", wide=True)[0], load_in_4bit=True), range(3, 101)))
    tokens = model.generate(IDS, max_new_tokens=6, do_sample=False)
    assert torch.equal(tokens, merge_lora(model).generate(IDS, max_new_tokens=6, do_sample=False))


def test_a_head_that_its_checkpoint_unties_gets_its_own_rows(checkpoint):
    base, _ = checkpoint("qwen3")
    with edit_tensors(base) as tensors:
        tensors["lm_head.weight"] = torch.randn(101, 48)
    model = with_rows(from_hub(base, device="meta"))
    with pytest.warns(UserWarning, match="untied"):
        load_weights(model, base)
        assert_same_logits(model, from_hub(base))
    assert "lm_head.token_rows.weight" in factors(model)


def test_rows_that_are_refused(written, tmp_path):
    base, _ = written("qwen3")
    for tokens in ([101], [-1], [4, 4]):
        with pytest.raises(ValueError, match="distinct token ids below 101"):
            with_rows(from_hub(base, device="meta"), tokens)
    with pytest.raises(ValueError, match="not among target_modules or modules_to_save"):
        add_lora(from_hub(base, device="meta"), target_modules=["lm_head"], trainable_token_indices={"lm_head": [4]})

    with_rows(from_hub(base)).save_pretrained(tmp_path)
    for tokens, message in [(None, "must list that module's token ids"), ([4], r"is \[48, 3\], not \[48, 1\]")]:
        with edit_json(tmp_path / CONFIG) as options:
            options["trainable_token_indices"] = tokens
        with pytest.raises(ValueError, match=message):
            from_hub(tmp_path)


def on_two_ranks(rank, scratch, *bases):
    dist.init_process_group("gloo", init_method=(scratch / "store").as_uri(), rank=rank, world_size=2)
    for base in bases:
        whole, sharded = models = [with_rows(from_hub(base, device="meta"), [100]) for _ in range(2)]
        for module in (*sharded.blocks(), sharded):
            fully_shard(module, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
        for model in models:
            torch.manual_seed(0)
            load_weights(model, base, device="cpu")
            model(IDS, labels=IDS).loss.backward()
            torch.optim.SGD(factors(model).values(), lr=0.1).step()
        sharded.save_pretrained(scratch / base.name)
        torch.testing.assert_close(from_hub(scratch / base.name, device="cpu").state_dict(), whole.state_dict())
    dist.destroy_process_group()


def test_two_ranks_train_and_save_a_single_row(written, tmp_path):
    bases = written("llama")[0], written("qwen3")[0]
    assert [wait(process) for process in [start(on_two_ranks, rank, tmp_path, *bases) for rank in range(2)]] == [0, 0]


def test_a_dry_run_downloads_no_weights_to_look_for_untrained_tokens(hub, tmp_path):
    tokenizer = make_base(tmp_path / "base", tied=True)
    hub.push("maker/base", tmp_path / "base")
    end = tokenizer.token_to_id("<|im_end|>")
    assert untrained_special_tokens("maker/base", None, tokenizer, {end}, dry_run=True) == ()
    assert "model.safetensors" not in hub.downloads
    assert untrained_special_tokens("maker/base", None, tokenizer, {end}) == (end,)
