import pytest
import torch

from liger_models import add_lora, from_hub
from liger_models.loading import load_weights
from liger_models.lora import quantize_base
from liger_models.weights import four_bit
from liger_models.weights.reading import Stored
from tests.weights.files import assert_same_logits, assert_same_weights


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["qwen3", "hunyuan_v1_moe", "gpt_oss", "gemma3"])
def test_streaming_equals_quantising_the_whole_model(written, monkeypatch, name, dtype):
    monkeypatch.setattr(four_bit, "_PIECE", 1000)  # so that pieces end inside a matrix
    folder, _ = written(name, wide=True)
    model = from_hub(folder, dtype=dtype, load_in_4bit=True)
    assert model.model.decoder.layers[0].self_attn.q_proj.weight.dtype == torch.uint8
    assert_same_weights(model, quantize_base(from_hub(folder, dtype=dtype)))


def test_only_a_piece_is_ever_dense_and_each_is_read_once(written, monkeypatch):
    sizes = []

    def read(self, *args, real=Stored.read):
        values = real(self, *args)
        if "_proj" in self.key and self.shape[-1] == 64:
            sizes.append(values.numel())
        return values

    monkeypatch.setattr(four_bit, "_PIECE", 1000)
    monkeypatch.setattr(Stored, "read", read)
    folder, oracle = written("qwen3", wide=True)
    from_hub(folder, load_in_4bit=True)
    assert max(sizes) <= 1000
    matrices = [value for name, value in oracle.named_parameters() if "_proj" in name]
    assert sum(sizes) == sum(matrix.numel() + 64 for matrix in matrices)  # the fingerprint reads a row of each


def test_mxfp4_experts_stay_packed(mxfp4_checkpoint):
    folder, stored = mxfp4_checkpoint
    model = from_hub(folder, dtype="float32", load_in_4bit=True)
    state = model.state_dict()
    for key in (key for key in stored if key.endswith(("_blocks", "_scales"))):
        assert torch.equal(state[key.removesuffix("_blocks")].cpu(), stored[key])

    decoded = from_hub(folder, dtype="float32")  # given the same NF4 attention, so only the experts differ
    for ours, theirs in zip(model.blocks(), decoded.blocks(), strict=True):
        theirs.self_attn = ours.self_attn
    assert_same_logits(model, decoded)


def test_a_model_that_expects_mxfp4_refuses_other_files(mxfp4_checkpoint, written):
    model = from_hub(mxfp4_checkpoint[0], device="meta", load_in_4bit=True)
    with pytest.raises(ValueError, match="in MXFP4, and this checkpoint does not"):
        load_weights(model, written("gpt_oss", wide=True)[0])


def test_only_the_adapter_of_a_four_bit_model_is_saved(mxfp4_checkpoint, tmp_path):
    model = from_hub(mxfp4_checkpoint[0], load_in_4bit=True)
    with pytest.raises(ValueError, match="Four-bit weights are not saved"):
        model.save_pretrained(tmp_path / "saved")
    add_lora(model).save_pretrained(tmp_path / "saved")
    assert_same_weights(from_hub(tmp_path / "saved", load_in_4bit=True), model)
