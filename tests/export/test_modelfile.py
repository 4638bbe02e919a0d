"""The Modelfile's choices. test_llama_cpp.py has Ollama render its template."""

import pytest

from liger_models import load_tokenizer
from liger_models.export.ollama import modelfile
from tests import tiny_tokenizers

TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}[assistant]{{ mood }}"


@pytest.fixture
def tokenizer(tmp_path):
    return load_tokenizer(tiny_tokenizers.llama2(tmp_path, chat_template="{{ bos_token }}" + TURNS))


def test_it_has_the_runs_prompt_stops_and_sampling_but_no_second_bos(tokenizer):
    settings = {"system_prompt": "Be brief.", "chat_template_kwargs": '{"mood": "(calm)"}'}
    text = modelfile(tokenizer, {"eos_token_id": [0], "temperature": 0.6}, settings)
    assert "{{ else }}[system]Be brief.</s>[user]{{ end }}" in text and "[assistant](calm)" in text
    assert "<s>" not in text
    parameters = {line.removeprefix("PARAMETER ") for line in text.splitlines()[2:]}
    assert parameters == {'stop "<unk>"', 'stop "</s>"', "temperature 0.6", "repeat_penalty 1.0"}


def test_a_template_may_refuse_system_messages_or_be_absent(tokenizer):
    tokenizer.chat_template = "{{ raise_exception('no') if messages[0].role == 'system' }}" + TURNS
    assert 'TEMPLATE """[user]{{ range' in modelfile(tokenizer, {}, {})
    tokenizer.chat_template = None
    assert 'TEMPLATE """{{ .Prompt }}"""' in modelfile(tokenizer, {}, {})
