"""The end of a run: the model is written, read back, and asked for the same loss and for a sample."""

import gc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from liger_models.architectures.vision import VisionLanguageConfig, images_in, join_images
from liger_models.data import Step, collate
from liger_models.data.sequences import with_prompt
from liger_models.export import Export
from liger_models.generation import generate
from liger_models.generation.completion import non_text_ids
from liger_models.generation.sampling import leave_out_unsupported, token_ids
from liger_models.loading import from_hub
from liger_models.lora import hold_base_in_fp8
from liger_models.model import Model
from liger_models.saving import save_pretrained
from liger_models.training.building import fill, holds_base_in_fp8
from liger_models.training.evaluation import evaluate, require_finite
from liger_models.training.job import Job
from liger_models.training.objective import next_token_loss
from liger_models.training.output.merged import layer_by_layer
from liger_models.training.parallel import Ranks
from liger_models.training.settings import ROW_LENGTH
from liger_models.training.tasks.reward_modeling import score_loss
from liger_models.weights.runs import MERGED_FOLDER

SAMPLE_TOKENS = 48


def write(job: Job, model: Model, run: Path, ranks: Ranks) -> float:
    """Writes the model, or its adapter, with the tokenizer. Returns the loss that they should give when read back."""
    loss = require_finite({"loss": first_row_loss(job, model, ranks)}, job.total_steps + 1)["loss"]
    save_model(job, model, run, ranks)
    return loss


def save_model(job: Job, model: Model, folder: Path, ranks: Ranks) -> None:
    ranks.on_first(lambda: job.processor.save_pretrained(folder))
    with ranks.sharing(OSError):
        save_pretrained(model, folder, process_group=ranks.hosts)
    if not model.lora:  # beside a config.json, some families' tokenizers need no change to their class
        ranks.on_first(lambda: job.processor.save_pretrained(folder))


def verify(job: Job, run: Path, trained: float, ranks: Ranks) -> None:
    """Reloads what `write` wrote, as a user would. A base that was held in FP8 is again, since it may fit only so."""
    model = _skeleton(job, run)
    model = fill(hold_base_in_fp8(model) if holds_base_in_fp8(job, model) else model, run, ranks)
    change = _change(trained, first_row_loss(job, model, ranks))
    ranks.say(f"Wrote the {'adapter' if model.lora else 'model'} to {run}. {change}")
    if ranks.rank == 0 and not (ranks.sharded or model.config.num_labels):
        ranks.say(_or_note(partial(_sample, job, model), "Note: there is no sample"))
    del model
    gc.collect()


def merge(job: Job, run: Path, trained: float, alone: Ranks) -> None:
    """Writes the merged model, if there is to be one, and says what to serve. It takes one process, and maybe hours."""
    model, target = _skeleton(job, run), run / MERGED_FOLDER

    def read_back() -> str:
        return _change(trained, first_row_loss(job, layer_by_layer(target, model.dtype, alone.device), alone))

    if merges := merges_adapter(job, model, run):
        facts = Export(run, dtype=job.settings.dtype).write(target)
        alone.say(f"Wrote the merged model to {target}. {_or_note(read_back, 'It was not read back')} {facts[-1]}")
    if refused := _refused_by_servers(model):
        served = target if merges else f"what `liger-models export --model {run} --output-dir DIR` writes"
        alone.say(
            f"Serve {served} with vLLM or llama.cpp: the adapter has {refused}, which they refuse. "
            "PEFT and liger-models load either."
        )


def _skeleton(job: Job, run: Path) -> Model:
    return from_hub(run, dtype=job.settings.dtype, device="meta", load_in_4bit=job.settings.load_in_4bit)


def merges_adapter(job: Job, model: Model, run: Path | None) -> bool:
    """If it was asked for, if servers need it, or if the folder has a merged model from before a resume."""
    stale = run is not None and (run / MERGED_FOLDER).exists()
    return bool(model.lora and (job.settings.merge_lora or model.lora.trainable_token_indices or stale))


def _refused_by_servers(model: Model) -> str:
    if (lora := model.lora) is None:
        return ""
    whole = set(lora.modules_to_save) - {"score"}  # vLLM takes a classifier's head
    parts = {"trainable token rows": lora.trainable_token_indices, "modules_to_save": whole, "DoRA": lora.use_dora}
    return " and ".join(name for name, used in parts.items() if used)


def _or_note(extra: Callable[[], str], note: str) -> str:
    """The weights are on disk by now, so a failed extra, even one out of memory, does not fail the run."""
    try:
        return extra()
    except Exception as error:
        return f"{note}, because {str(error) or type(error).__name__}"


def _change(trained: float, reloaded: float) -> str:
    if reloaded == trained:
        return f"Read back, it gives the same loss on the first documents: {trained:.4f}."
    change = f"from {trained:.4f} to {reloaded:.4f} ({reloaded - trained:+.1e})"
    return f"Read back, its loss on the first documents goes {change}."


def first_row_loss(job: Job, model: Model, ranks: Ranks) -> float:
    """On as many of the first documents as fill one row. Every rank takes the same ones."""
    corpus = job.loader.corpus
    tokens = min(corpus.row_length, ROW_LENGTH)
    count = int(np.searchsorted(np.cumsum(corpus.lengths[:tokens]), tokens, side="right"))
    documents = [corpus[index] for index in range(max(count, 1))]
    batch = collate([d if d.trained.any() else with_prompt(d, corpus) for d in documents], corpus.image_processor)
    step = Step([batch], len(batch["label_index"]) * ranks.world_size, batch["input_ids"].numel())
    ranks.wait()  # rank 0 may still be uploading its logs
    return evaluate(model, [step], score_loss if model.config.num_labels else next_token_loss, ranks)["loss"]


def _sample(job: Job, model: Model) -> str:
    """Answers the first document's prompt; or if it is plain text, goes on from its first words."""
    corpus, tokenizer = job.loader.corpus, job.processor.tokenizer
    document = corpus[0]
    is_text, length = bool(document.trained[1:2].any()), int(document.trained.argmax()) or len(document.ids)
    if is_text:
        spaces = (i for i in range(6, len(document.ids)) if tokenizer.decode(document.ids[i])[:1].isspace())
        length = min(next(spaces, 6), 16, len(document.ids) - 1)
    prompt = words = torch.from_numpy(document.ids[:length]).to(model.device)
    # A small model that always takes its likeliest word soon repeats itself.
    options: dict[str, Any] = {"do_sample": is_text} | ({"temperature": 0.7, "top_k": 20} if is_text else {})
    options |= leave_out_unsupported(model.generation_config) | {"suppress_tokens": non_text_ids(model, tokenizer)}
    if isinstance(model.config, VisionLanguageConfig):
        words = prompt[prompt != model.config.image_token_id]
        if count := len(prompt) - len(words):  # later turns may have more images
            images = images_in(collate([document], corpus.image_processor))
            shown_images = int((model.config.count_image_tokens(images).cumsum(0) <= count).sum())
            options |= join_images(model.config.split_images(images)[:shown_images])
    stops = token_ids(model.generation_config.get("eos_token_id"), tokenizer.eos_token_id)
    torch.manual_seed(job.settings.seed)
    ids = generate(model, prompt[None], max_new_tokens=SAMPLE_TOKENS, eos_token_id=stops, **options)
    before, after = tokenizer.decode(words, skip_special_tokens=is_text), tokenizer.decode(ids[0, length:])
    shown = f"{'... ' if len(before) > 400 else ''}{before[-400:]}⟦{after}⟧"
    return f"Sample, with the model's own words between ⟦ and ⟧:\n{shown}"
