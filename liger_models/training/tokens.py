"""What a run changes about a checkpoint's tokens: its chat template, its EOS, and the ids at which it stops."""

import json
import re
from pathlib import Path
from typing import Any

from liger_models.data import Corpus
from liger_models.data.chats import stop_candidates
from liger_models.data.report import blame
from liger_models.generation.sampling import token_ids
from liger_models.tokenizer import Tokenizer, load_tokenizer
from liger_models.tokenizer.chat_template import templates_in
from liger_models.training import new_tokens
from liger_models.training.new_tokens import NewTokens
from liger_models.training.parallel import Ranks
from liger_models.training.settings import TrainedModelSettings
from liger_models.weights.hub import read_json


def adjust_tokenizer(tokenizer: Tokenizer, settings: TrainedModelSettings) -> NewTokens:
    """Returns the tokens that it had to add."""
    source, eos = None, settings.eos_token
    if settings.chat_template:
        tokenizer.replace_templates({"default": settings.chat_template})
    if settings.chat_template_path:
        with blame("--chat-template-path"):
            templates, source = _read_templates(settings.chat_template_path)
            tokenizer.replace_templates(templates)
    has_template = settings.chat_template or settings.chat_template_path
    lacking = new_tokens.lacking_tokens(tokenizer, source) if has_template and settings.add_tokens else []
    if eos and tokenizer.token_to_id(eos) is None and eos not in map(str, lacking):
        if not (settings.add_tokens and new_tokens.is_tag(eos)):
            why = "A new one must be a tag, such as <|end|>." if settings.add_tokens else "--add-tokens adds it."
            raise ValueError(f"--eos-token {eos} is not a token in the vocabulary of {settings.model}. {why}")
        lacking.append(eos)
    added = new_tokens.add(tokenizer, lacking, eos)
    if settings.pad_token:
        if tokenizer.token_to_id(settings.pad_token) is None:
            raise ValueError(f"--pad-token {settings.pad_token} is not a token in the vocabulary of {settings.model}.")
        tokenizer.pad_token = settings.pad_token
    return added


def _read_templates(name: str) -> tuple[dict[str, str], Tokenizer | None]:
    """With the tokenizer that they belong to, if `name` is a model."""
    path, source = Path(name).expanduser(), None
    if path.is_file() or path.suffix in (".jinja", ".j2", ".json") or not (path.is_dir() or "/" in name):
        templates = _read_file(path)
    else:
        templates = (source := load_tokenizer(name)).templates
    if "default" not in templates:
        raise ValueError(
            f"{name} has no chat template. Give a Jinja file, JSON with a `chat_template` key, or a model that has one."
        )
    return templates, source


def _read_file(path: Path) -> dict[str, str]:
    text = path.read_text(encoding=json.detect_encoding(path.read_bytes()))
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        if not (path.suffix.lower() == ".json" and re.match(r'\s*\{\s*"', text)):  # broken JSON is not Jinja
            return {"default": text}
    return templates_in(read_json(path), path)


def extended_stop_ids(
    defaults: dict[str, Any], corpus: Corpus, added: NewTokens, settings: TrainedModelSettings, ranks: Ranks
) -> list[int] | None:
    """The generation config's stop ids with the tokens that the run teaches to end on; None if it lacks none."""
    tokenizer, known = corpus.tokenizer, token_ids(defaults.get("eos_token_id"))
    closing = corpus.report.closing_ids | added.stops | ({tokenizer.eos_token_id or 0} if settings.eos_token else set())
    stoppable = set(map(tokenizer.token_to_id, [*stop_candidates(tokenizer), tokenizer.eos_token]))
    new = {token: tokenizer.decode(token) for token in sorted(closing - set(known)) if token in stoppable}
    if not closing & stoppable and corpus.report.closing_ids:
        ranks.say("Note: the tokenizer has no EOS token, so the model does not learn to stop. Name one: --eos-token.")
    if not new:
        return None
    ranks.say(f"Note: the export's generation_config.json gains the stop token {', '.join(new.values())}.")
    return [*known, *new]
