"""The tokens that a run's chat template or EOS needs and the vocabulary lacks, and the rows that they start from."""

import re
from contextlib import suppress
from dataclasses import dataclass, field

from liger_models.tokenizer import Token, Tokenizer
from liger_models.weights.resizing import NewRows

_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_DELIMITER = re.compile(r"<[|｜][\w▁.:/-]+[|｜]>|<(?:start|end)_of_turn>")  # DeepSeek's bars are wide
# Zephyr's template, which many recipes carry, heads its turns with these. Its models were trained on them as text.
_ROLE_HEADINGS = {f"<|{role}|>" for role in ("system", "user", "assistant", "tool")}
_ANSWER = "\ufdd0"


@dataclass(frozen=True)
class NewTokens:
    rows: NewRows = field(default_factory=dict)  # by their ids
    stops: frozenset[int] = frozenset()  # those of them that end a reply


def lacking_tokens(tokenizer: Tokenizer, source: Tokenizer | None) -> list[Token]:
    """The delimiters in the tokenizer's templates that it has no token for.

    If the templates came from another tokenizer, the `source`, its added tokens say which are delimiters.
    """
    text = "\n".join([*tokenizer.templates.values(), _probe(tokenizer)])  # a template may put a tag together
    found: list[Token]
    if source is None:
        found = [tag for tag in dict.fromkeys(_DELIMITER.findall(text)) if tag not in _ROLE_HEADINGS]
    else:
        used = [token for token, tag in sorted(source.added_tokens.items()) if is_tag(tag) and tag in text]
        found = list(map(source.added_token, used))
    return [token for token in found if tokenizer.token_to_id(str(token)) is None]


def is_tag(text: str) -> bool:
    """An added token is matched anywhere, so one that is an ordinary word would cut up the words that hold it."""
    return bool(_TAG.fullmatch(text))


def add(tokenizer: Tokenizer, tokens: list[Token], eos_token: str | None) -> NewTokens:
    """Adds `tokens`, and makes `eos_token` the EOS.

    A new token that ends a reply starts as the old EOS, which the model already knows when to write. From the mean
    of all rows, a short run at the usual learning rates would not raise it above the other tokens.
    """
    old_eos = tokenizer.eos_token_id
    for token in tokens:
        tokenizer.add_tokens(token, special_tokens=isinstance(token, str))
    tokenizer.eos_token = eos_token or tokenizer.eos_token
    ids = {index for token in tokens if (index := tokenizer.token_to_id(str(token))) is not None}
    ending = tokenizer.encode(_probe(tokenizer).partition(_ANSWER)[2], add_special_tokens=False) if ids else []
    closing = [token for token in ending if token in tokenizer.added_tokens][:1]
    stops = frozenset(token for token in ids if token in closing or token == tokenizer.eos_token_id)
    return NewTokens({token: old_eos if token in stops else None for token in sorted(ids)}, stops)


def _probe(tokenizer: Tokenizer) -> str:
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": _ANSWER}]
    for messages in [{"role": "system", "content": "S"}, *turns], turns:
        with suppress(ValueError):  # the data's own error will say what is wrong with the template
            return tokenizer.apply_chat_template(messages, tokenize=False)
    return ""
