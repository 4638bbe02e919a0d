"""Text to token ids and back, with the ids that transformers gives."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, overload

import tokenizers

from liger_models.tokenizer.chat_template import read_templates, render, with_content_parts
from liger_models.tokenizer.files import named_tokens, or_base_model, read_tokenizer, set_post_processor
from liger_models.tokenizer.image_tokens import IMAGE_TOKENS, ImageTokens
from liger_models.tokenizer.originals import Originals, only_adds_tokens, remove_others
from liger_models.tokenizer.pipelines import qwen2
from liger_models.weights.hub import Source
from liger_models.weights.texts import write_texts

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]] | None
Token = str | tokenizers.AddedToken

ESCAPE = "\ufdd2"  # a Unicode non-character; see `Tokenizer.for_escaped`

# What the saved tokenizer.json and chat_template.jinja already say, and pointers to code or files that are not saved.
_UNSAVED = {"added_tokens_decoder", "add_bos_token", "add_eos_token", "add_prefix_space", "chat_template", "auto_map"}

_TRAINED_TOKENS = {"pad_token": "<|pad|>", "bos_token": "<|bos|>", "eos_token": "<|eos|>", "turn_token": "<|turn|>"}
_TRAINED_TEMPLATE = """\
{{- bos_token }}
{%- if tools %}{{ turn_token + 'tools\\n' + tools | tojson + eos_token }}{% endif %}
{%- for message in messages %}
    {%- set content = message.content or '' %}
    {{- turn_token + message.role + '\\n' + (content if content is string else content | tojson) }}
    {%- if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}
    {{- eos_token }}
{%- endfor %}
{%- if add_generation_prompt %}{{ turn_token + 'assistant\\n' }}{% endif %}"""


class Tokenizer:
    """A vocabulary with its special tokens and chat template. `load_tokenizer` and `train_tokenizer` make one."""

    chat_template: str | None
    originals: Originals | None = None  # the files that it was read from

    def __init__(self, backend: tokenizers.Tokenizer, settings: dict[str, Any], templates: dict[str, str]) -> None:
        self._backend = backend
        self._settings = settings
        self.replace_templates(templates)
        self.bos_token: str | None = settings.get("bos_token")
        self.eos_token: str | None = settings.get("eos_token")
        self.pad_token: str | None = settings.get("pad_token")

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._backend.encode_special_tokens = bool(self._settings.get("split_special_tokens"))  # its copies forget

    def __len__(self) -> int:
        return self._backend.get_vocab_size()

    @property
    def bos_token_id(self) -> int | None:
        return self.token_to_id(self.bos_token)

    @property
    def eos_token_id(self) -> int | None:
        return self.token_to_id(self.eos_token)

    @property
    def pad_token_id(self) -> int | None:
        return self.token_to_id(self.pad_token)

    @property
    def special_tokens(self) -> list[str]:
        """The tokens that `decode` can skip, in the order of their ids."""
        return [token.content for _, token in sorted(self._backend.get_added_tokens_decoder().items()) if token.special]

    @property
    def added_tokens(self) -> dict[int, str]:
        """By id, the tokens that are matched whole in a text, special or not."""
        return {index: token.content for index, token in self._backend.get_added_tokens_decoder().items()}

    @property
    def stop_tokens(self) -> list[str]:
        """The tokens at which the checkpoint stops generating. They may be more than `eos_token`."""
        return self._settings.get("stop_tokens", [])

    @property
    def adds_bos(self) -> bool:
        return self.encode("a")[:1] == [self.bos_token_id]

    def add_tokens(self, new_tokens: Token | Iterable[Token], special_tokens: bool = False) -> int:
        """Adds tokens that are matched whole in any text, and returns how many the vocabulary lacked.

        `decode` can skip `special_tokens`. The model then needs `resize_token_embeddings(len(tokenizer))`.
        """
        tokens = [new_tokens] if isinstance(new_tokens, Token) else list(new_tokens)
        if not all(isinstance(token, Token) and checked(str(token)) for token in tokens):
            raise ValueError(f"add_tokens takes texts that are not empty, not {tokens!r:.80}")
        before, known = len(self), set(self.added_tokens.values())
        add = self._backend.add_special_tokens if special_tokens else self._backend.add_tokens
        add([token for token in tokens if str(token) not in known])
        vars(self).pop("_unescaping", None)
        return len(self) - before

    def added_token(self, token_id: int) -> tokenizers.AddedToken:
        """One of `added_tokens` with its options, for another tokenizer's `add_tokens`."""
        return self._backend.get_added_tokens_decoder()[token_id]

    def for_escaped(self, text: str) -> "Tokenizer":
        """The tokenizer for a text in which an added token with `ESCAPE` inside is plain text, without the `ESCAPE`."""
        return self._unescaping if ESCAPE in text else self

    @cached_property
    def _unescaping(self) -> "Tokenizer":
        """Added tokens are matched first, and only then does the normaliser remove `ESCAPE`."""
        backend = tokenizers.Tokenizer(self._backend.model)  # shares the vocabulary
        steps = [tokenizers.normalizers.Replace(ESCAPE, ""), self._backend.normalizer]
        backend.normalizer = tokenizers.normalizers.Sequence([step for step in steps if step is not None])
        backend.pre_tokenizer = self._backend.pre_tokenizer
        backend.encode_special_tokens = self._backend.encode_special_tokens
        unnormalized = []
        for _, token in sorted(self._backend.get_added_tokens_decoder().items()):
            flags = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "special")}
            unnormalized.append(tokenizers.AddedToken(token.content, normalized=False, **flags))
        backend.add_tokens(unnormalized)
        return Tokenizer(backend, self._settings, {})

    def replace_templates(self, templates: Mapping[str, str]) -> None:
        """`templates` has a "default", and may have one for "tool_use"."""
        self._other_templates = {name: text for name, text in templates.items() if name != "default"}
        self.chat_template = templates.get("default")

    @property
    def templates(self) -> dict[str, str]:
        return self._other_templates | ({} if self.chat_template is None else {"default": self.chat_template})

    def token_to_id(self, token: str | None) -> int | None:
        """None if the vocabulary has no such token."""
        return None if token is None else self._backend.token_to_id(token)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Never padded or truncated. `add_special_tokens` adds what the model expects around a text, such as BOS."""
        return self._backend.encode(checked(text), add_special_tokens=add_special_tokens).ids

    def encode_batch(self, texts: Sequence[str], add_special_tokens: bool = True) -> list[tokenizers.Encoding]:
        """Encodes on all cores. Each result has `.ids`, and `.offsets` in characters."""
        if isinstance(texts, str):
            raise ValueError("encode_batch takes a list of texts; call encode for one")
        return self._backend.encode_batch(list(map(checked, texts)), add_special_tokens=add_special_tokens)

    def decode(self, ids: Any, skip_special_tokens: bool = False) -> str:
        """`ids` is one id, or a list, array or tensor of shape [length]."""
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        ids = [ids] if isinstance(ids, int) else list(ids)
        try:
            return self._backend.decode(ids, skip_special_tokens=skip_special_tokens)
        except (TypeError, OverflowError) as error:
            raise ValueError("decode takes one row of token ids, none negative (leave out labels of -100)") from error

    @overload
    def apply_chat_template(
        self, messages: Messages, tools: Tools = ..., *, tokenize: Literal[True] = ..., **template_kwargs: Any
    ) -> list[int]: ...

    @overload
    def apply_chat_template(
        self, messages: Messages, tools: Tools = ..., *, tokenize: Literal[False], **template_kwargs: Any
    ) -> str: ...

    def apply_chat_template(
        self,
        messages: Messages,
        tools: Tools = None,
        *,
        add_generation_prompt: bool = False,
        tokenize: bool = True,
        **template_kwargs: Any,
    ) -> list[int] | str:
        """A conversation's ids, or its text. `tools` are JSON schemas; other keywords are the template's variables."""
        template = self.chat_template
        if tools is not None:
            template = self._other_templates.get("tool_use", template)
            if not all(isinstance(tool, Mapping) for tool in tools):
                raise ValueError("tools must be a list of dicts, each the JSON schema of one function")
        if template is None:
            raise ValueError(
                "This tokenizer has no chat template. Use the model's instruction-tuned version, put a "
                "chat_template.jinja in its folder, or set tokenizer.chat_template."
            )
        if refused := template_kwargs.keys() & _TRANSFORMERS_OPTIONS:
            raise ValueError(f"apply_chat_template has no option {min(refused)}: it returns a list of ids, or text")
        variables = self._named_tokens() | template_kwargs
        text = render(template, messages, tools=tools, add_generation_prompt=add_generation_prompt, **variables)
        return self.encode(text, add_special_tokens=False) if tokenize else text  # the template writes its own BOS

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes files that transformers loads. Those that it was read from stay byte for byte, unless outdated."""
        settings = {key: value for key, value in self._settings.items() if key not in _UNSAVED}
        # A null keeps transformers from adding a default token; the generic class, from rebuilding the pipeline.
        settings = {"unk_token": None} | settings | {"bos_token": None, "eos_token": None, "pad_token": None}
        settings |= self._named_tokens()
        settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
        files = {
            "tokenizer.json": self._backend.to_str(),
            "tokenizer_config.json": json.dumps(settings, indent=2, ensure_ascii=False) + "\n",
            "chat_template.jinja": self.chat_template,
            **{f"additional_chat_templates/{Path(n).name}.jinja": text for n, text in self._other_templates.items()},
        }
        target, texts = Path(folder).expanduser(), {name: text for name, text in files.items() if text is not None}
        saved = {name: text.encode() for name, text in texts.items()}
        if self.originals:
            same_templates = self.templates == self.originals.templates
            saved = self.originals.updated(texts, self._backend, self._named_tokens(), same_templates, target)
        write_texts(target, saved)
        remove_others(target, saved, bool(self.templates))

    def describe(self) -> str:
        """A text that differs between two tokenizers if they may encode a text or render a chat differently."""
        tokens = sorted(self._named_tokens().items()), self._backend.encode_special_tokens
        return f"{tokens} {sorted(self.templates.items())} {self._backend.to_str()}"

    def keep_files_of(self, base: "Tokenizer") -> None:
        """If this is `base` with at most other added tokens and templates, it is saved as changes to `base`'s files."""
        if base.originals and base.originals.files and only_adds_tokens(self._backend, base._backend):
            self.originals = base.originals

    def _named_tokens(self) -> dict[str, str]:
        own = {"bos_token": self.bos_token, "eos_token": self.eos_token, "pad_token": self.pad_token}
        return named_tokens(self._settings | own)


# transformers takes these as options. As template variables they would be silently ignored.
_TRANSFORMERS_OPTIONS = {"chat_template", "continue_final_message", "max_length", "padding", "truncation"}
_TRANSFORMERS_OPTIONS |= {"return_assistant_tokens_mask", "return_dict", "return_tensors", "tokenizer_kwargs"}
_TRANSFORMERS_OPTIONS |= {"sanitize_control_tokens"}


def load_tokenizer(
    id_or_folder: str | os.PathLike[str],
    revision: str | None = None,
    token: str | None = None,
    *,
    base_model: str | os.PathLike[str] | None = None,
) -> Tokenizer:
    """The tokenizer of a Hub checkpoint or a folder. An adapter that has none takes its base model's."""
    source = Source(id_or_folder, revision, token, base_model=base_model)
    source = or_base_model(source, "tokenizer_config.json", "tokenizer.json")
    backend, settings = read_tokenizer(source)
    templates = read_templates(source, settings)
    originals = Originals.read(source, backend, settings, templates)
    config = source.read_json("config.json") or {}
    if stops := _stop_tokens(backend, source.read_json("generation_config.json") or config):
        settings = settings | {"stop_tokens": stops}  # saved with the tokenizer, as an adapter has neither file
    if config.get("model_type") in ("internvl", "internvl_chat"):
        # The maker's own layout ships its text backbone's tokenizer settings and template, which know no images.
        images = IMAGE_TOKENS["internvl"]
        settings = _name_image_tokens(backend, images) | settings
        for key, template in templates.items():
            if images.placeholder not in template:
                templates[key] = with_content_parts(template, images.placeholder + images.after_placeholder)
    tokenizer = Tokenizer(backend, settings, templates)
    tokenizer.originals = originals
    return tokenizer


def _stop_tokens(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> list[str]:
    ids = config.get("eos_token_id")
    ids = ids if isinstance(ids, list) else [ids]
    return [token.content for index, token in sorted(backend.get_added_tokens_decoder().items()) if index in ids]


def train_tokenizer(texts: Iterable[str], vocab_size: int, extra_special_tokens: Sequence[str] = ()) -> Tokenizer:
    """A byte-level BPE of `vocab_size` tokens (fewer if `texts` run out of pairs), with a plain chat template.

    With an image processor's `special_tokens` as `extra_special_tokens`, the template takes that family's images.
    """
    special = list(dict.fromkeys([*_TRAINED_TOKENS.values(), *extra_special_tokens]))
    images = next((family for family in IMAGE_TOKENS.values() if set(family.special) <= set(special)), None)
    if images is IMAGE_TOKENS["internvl"] and "<video>" not in special:
        special.append("<video>")
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    if vocab_size < (smallest := len(alphabet) + len(special)):
        raise ValueError(f"vocab_size is {vocab_size}, but the bytes and special tokens alone need {smallest}")

    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    qwen2(backend, {})  # transformers forces this pipeline on Qwen2 models, so it is the one that suits every family
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    set_post_processor(backend, _TRAINED_TOKENS["bos_token"], None)
    template = with_content_parts(_TRAINED_TEMPLATE, images.placeholder + images.after_placeholder if images else "")
    settings = _TRAINED_TOKENS | (_name_image_tokens(backend, images) if images else {})
    return Tokenizer(backend, settings, {"default": template})


def _name_image_tokens(backend: tokenizers.Tokenizer, images: ImageTokens) -> dict[str, str]:
    """The names under which transformers' processor looks these tokens up. InternVL's also wants a video token."""
    candidates = [("video_token", "<|video_pad|>"), ("video_token", "<video>"), *images.named.items()]
    return {key: token for key, token in candidates if backend.token_to_id(token) is not None}


def checked(text: str) -> str:
    """`text`, if it can be tokenized."""
    if not isinstance(text, str):
        raise ValueError(f"Only a str can be encoded, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        around = text[max(0, error.start - 20) : error.end + 20]
        raise ValueError(f"The text holds half of a surrogate pair, in {around!a}. Remove or repair it.") from None
    return text
