"""Runs a checkpoint here and in transformers, one after the other, and says whether the two agree."""

import gc
from datetime import datetime
from itertools import cycle, islice, takewhile, zip_longest
from typing import Any

import torch
from torch import Tensor

from liger_models.architectures.experts import Experts
from liger_models.architectures.layout import IGNORE
from liger_models.data import builtin
from liger_models.evaluation.trace import Sample, Trace, decoding_logits, recording, subsample
from liger_models.evaluation.verdict import Check, Verdict, judge
from liger_models.generation import generate
from liger_models.images.processor import Processor, load_processor
from liger_models.kernels.runtime import backend_name
from liger_models.loading import Device, DType, Location, Token, check_weights, from_hub, load_config
from liger_models.model import Model
from liger_models.tokenizer.files import or_base_model
from liger_models.tokenizer.pipelines import MISNAMED
from liger_models.weights.checkpoint import Checkpoint
from liger_models.weights.hub import Source

DEFAULT_LENGTH = 256
AWKWARD_TEXT = " It's 3.14159,  isn't it?\n\n\tdef f(x):\r\n    return x**2  # naïve café, 1234567 東京 Привет 🙂 "
CHAT = [
    {"role": "user", "content": "What is 12 + 30?"},
    {"role": "assistant", "content": "42."},
    {"role": "user", "content": AWKWARD_TEXT},
]
PIXEL_TOLERANCE = 1e-5


def verify(
    id_or_folder: Location,
    *,
    revision: str | None = None,
    token: Token = None,
    base_model: Location | None = None,
    dtype: DType = None,
    device: Device = None,
    text: str | None = None,
    max_length: int | None = None,
    max_new_tokens: int = 16,
) -> Verdict:
    """Compares token ids, every layer, logits, loss and a greedy continuation; with an image too, for a vision model.

    The prompt is the first `max_length` tokens of `text`. By default it is taken from Python's manual, and has 256
    tokens more than the model's sliding window. The other options are those of `from_hub`.
    """
    from liger_models.evaluation import oracle  # which imports transformers

    if max_new_tokens < 1 or (max_length is not None and max_length < 1) or text == "":
        raise ValueError("Verifying needs a prompt of at least 1 token, and at least 1 new token.")
    where: dict[str, Any] = {"revision": revision, "token": token, "base_model": base_model}
    source = Source(id_or_folder, **where)
    checkpoint, verdict = Checkpoint(source), Verdict("")
    their_config = oracle.open_config(checkpoint, verdict.notes)
    load_config(id_or_folder, **where)  # which says best why a folder is no model
    check_weights(id_or_folder, **where)
    processor = load_processor(id_or_folder, **where)
    length = _prompt_length(checkpoint.config.text, max_length, max_new_tokens, verdict.notes)
    text = text or _prose(16 * length)
    prompts = {"text": {"input_ids": torch.tensor([processor.tokenizer.encode(text)[:length]])}}
    files = or_base_model(source, "tokenizer_config.json", "tokenizer.json")
    corrected = {"fix_mistral_regex": True} if files.has("tekken.json") else {}  # as ours is
    their_class = "PreTrainedTokenizerFast" if checkpoint.config.model_type in MISNAMED else "AutoTokenizer"
    _compare_tokenizers(verdict, processor, oracle.load(their_class, files, **corrected), text)
    if processor.image_processor:
        prompts["image"] = _compare_processors(verdict, processor, oracle, files)

    model = from_hub(id_or_folder, dtype=dtype, device=device, unquantized_base=True, **where)
    dtype, device = model.dtype, model.device
    verdict.title = (
        f"{source} ({model.config.model_type}) in {str(dtype).removeprefix('torch.')} on {device}, "
        f"on the {backend_name(device)} back end, against transformers {oracle.VERSION}"
    )
    paths = {module: path for path, module in model.named_modules()}
    layers, is_moe = [paths[block] for block in model.blocks()], any(isinstance(m, Experts) for m in paths)
    samples = [_continue(model, name, inputs, max_new_tokens) for name, inputs in prompts.items()]
    ours = [_trace(model, sample, layers) for sample in samples]
    del model, paths
    free_memory()

    theirs = oracle.Oracle(checkpoint, their_config, dtype, device, verdict.notes)
    rounded: list[Trace] = []
    if dtype.itemsize == 2:
        rounded = [theirs.trace(sample, layers) for sample in samples]
        theirs.upcast(layers)
    for sample, own, their_rounded in zip_longest(samples, ours, rounded):
        judge(verdict, sample, own, theirs.trace(sample, layers), their_rounded, is_moe)
    del theirs
    free_memory()
    return verdict


def free_memory() -> None:
    """Releases a deleted model's device memory before the next one is loaded."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def _prose(characters: int) -> str:
    return "".join(islice(cycle("\n".join(row["text"] for row in builtin.manual())), characters))


def _prompt_length(config: Any, asked: int | None, new_tokens: int, notes: list[str]) -> int:
    """Past the sliding window, but within the model's positions: beyond them transformers' dynamic ropes are wrong."""
    window = max(config.window(config.layer_type(index)) or 0 for index in range(config.num_hidden_layers))
    wanted, room = asked or window + DEFAULT_LENGTH, config.max_position_embeddings - new_tokens
    if room < 1:
        raise ValueError(f"The model has {config.max_position_embeddings} positions: lower --max-new-tokens.")
    if asked and asked > room:
        notes.append(f"The prompt is cut to {room:,} tokens, to stay within the model's positions.")
    if min(wanted, room) + new_tokens <= window:
        notes.append(f"The text is no longer than the sliding window of {window:,} tokens, which goes unchecked.")
    return min(wanted, room)


def _compare_ids(name: str, ours: list[int], theirs: list[int]) -> Check:
    places = [place for place, (a, b) in enumerate(zip_longest(ours, theirs)) if a != b]
    detail = f"from token {places[0]}: {ours[places[0] :][:4]} against {theirs[places[0] :][:4]}" if places else ""
    return Check(name, len(places), 0, detail or f"all {len(ours):,} are equal")


def _compare_tokenizers(verdict: Verdict, processor: Processor, theirs: Any, text: str) -> None:
    ours, text = processor.tokenizer, AWKWARD_TEXT + text
    verdict.checks.append(_compare_ids("token ids", ours.encode(text), theirs(text, verbose=False).input_ids))
    if ours.chat_template and theirs.chat_template:
        options: dict[str, Any] = {"add_generation_prompt": True, "strftime_now": datetime.now().strftime}  # one clock
        expected = theirs.apply_chat_template(CHAT, return_dict=False, **options)
        verdict.checks.append(_compare_ids("chat token ids", ours.apply_chat_template(CHAT, **options), expected))
    elif ours.chat_template or theirs.chat_template:
        verdict.notes.append("Only one of the tokenizers finds a chat template, so chats are not compared.")


def _compare_processors(verdict: Verdict, processor: Processor, oracle: Any, files: Source) -> dict[str, Tensor]:
    """Returns our inputs for a drawn picture, which both models then get."""
    images, picture = processor.image_processor, builtin.drawings(1, size=300)[0]["images"][0]
    assert images is not None
    text = f"{images.placeholder}\nThe colour and the shape of the figure in this picture are"
    ids = processor.tokenizer.encode(images.expand(text, [picture.size]))
    inputs = images.inputs([picture])
    pixels = inputs["pixel_values"]
    try:
        theirs = oracle.load("AutoProcessor", files, backend="pil")(text=text, images=[picture], return_tensors="pt")
    except (ImportError, ValueError) as error:  # InternVL's needs torchvision, for videos
        reason = " ".join(str(error).split()).partition(". ")[0]
        verdict.notes.append(f"Image preprocessing is not compared, as transformers' processor fails: {reason}.")
    else:
        same_shape = pixels.shape == theirs.pixel_values.shape
        error_size = (pixels - theirs.pixel_values).abs().max().item() if same_shape else torch.inf
        verdict.checks.append(_compare_ids("image token ids", ids, theirs.input_ids[0].tolist()))
        verdict.checks.append(Check("pixels", error_size, PIXEL_TOLERANCE, " × ".join(map(str, pixels.shape))))
    if (positions := inputs.get("image_position_ids")) is not None:  # the layers' states at padding mean nothing
        inputs = {name: x[:, positions[0, :, 0] >= 0] for name, x in inputs.items()}
    return {"input_ids": torch.tensor([ids]), **inputs}


def _continue(model: Model, name: str, inputs: dict[str, Any], count: int) -> Sample:
    """The prompt followed by our greedy continuation, which goes through the cache and past any stop token."""
    model.generation_config = {}
    prompt, image_id = inputs["input_ids"][0].tolist(), getattr(model.config, "image_token_id", -1)
    generated = generate(model, **inputs, max_new_tokens=count)[0, len(prompt) :].tolist()
    new = list(takewhile(lambda token: token != image_id, generated))  # read back, it would ask for an image
    ids = torch.tensor([prompt + new])
    return Sample(name, inputs | {"input_ids": ids}, ids.masked_fill(ids == image_id, IGNORE), len(new))


@torch.no_grad()
def _trace(model: Model, sample: Sample, layers: list[str]) -> Trace:
    inputs = sample.on(model.device)
    with recording(model, layers, split_residual=True) as states:
        logits = model(**inputs, output_router_logits=False).logits
    loss = model(**inputs, labels=sample.labels.to(model.device), output_router_logits=False).loss  # as in training
    return Trace(states, subsample(logits), loss.cpu(), decoding_logits(logits, sample))
