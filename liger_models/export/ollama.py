"""An Ollama Modelfile. Ollama does not run Jinja, so the chat template is translated into a Go template."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from liger_models.export.llama_cpp import GGUF_FILE
from liger_models.generation.sampling import token_ids
from liger_models.tokenizer import Tokenizer

MODELFILE = "Modelfile"
_CONTENT = "\ufdd0"  # a Unicode non-character, which stands for a message's text
_SAMPLING = {"temperature": "temperature", "top_k": "top_k", "top_p": "top_p", "repetition_penalty": "repeat_penalty"}
_TURNS = ("user", "assistant", "user")
_SYSTEM = "{{ if .System }}%s{{ .System }}%s{{ else }}%s{{ end }}"
_MESSAGES = (
    "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
    '{{ if eq .Role "user" }}{{ .Content }}{{ if $last }}%s{{ else }}%s{{ end }}'
    '{{ else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}%s{{ end }}{{ end }}{{ end }}'
)


def modelfile(tokenizer: Tokenizer, defaults: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    """`defaults` is the generation config, and `settings` are the run's."""
    variables = json.loads(settings.get("chat_template_kwargs") or "{}")
    template = _go_template(tokenizer, variables, settings.get("system_prompt")) if tokenizer.chat_template else None
    stops = token_ids(defaults.get("eos_token_id"), tokenizer.eos_token_id)
    sampling = {"repetition_penalty": 1.0} | dict(defaults)  # Ollama's own default penalises repeats
    lines = [f"FROM ./{GGUF_FILE}", f'TEMPLATE """{template or "{{ .Prompt }}"}"""']
    lines += [f'PARAMETER stop "{tokenizer.decode(token)}"' for token in dict.fromkeys(stops)]
    lines += [f"PARAMETER {name} {sampling[key]}" for key, name in _SAMPLING.items() if sampling.get(key) is not None]
    return "\n".join(lines) + "\n"


def _go_template(tokenizer: Tokenizer, variables: Mapping[str, Any], system_prompt: str | None) -> str | None:
    """Made of the text that the Jinja template puts around the messages of a sample conversation."""

    def around(roles: Sequence[str]) -> list[str]:
        messages = [{"role": role, "content": _CONTENT} for role in roles]
        try:
            text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **variables)
        except ValueError:  # some templates refuse a system message
            return []
        text = text.removeprefix(tokenizer.bos_token or "") if tokenizer.adds_bos else text  # Ollama adds it again
        return text.split(_CONTENT)

    plain, with_system = around(_TURNS), around(["system", "user"])
    if len(plain) != len(_TURNS) + 1:
        return None
    start, before_reply, after_reply, prompt = map(_literal, plain)
    if len(with_system) == 3:
        before, after = map(_literal, with_system[:2])
        default = before + _literal(system_prompt) + after if system_prompt else start
        start = _SYSTEM % (before, after, default)
    return start + _MESSAGES % (prompt, before_reply, after_reply)


def _literal(text: str) -> str:
    """Text as it stands, or as a Go string if it holds what Go or the Modelfile would read as syntax."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if re.search(r'[{"\r]', text) else text
