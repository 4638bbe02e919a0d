"""Prompts are encoded as training encodes them, and text inside a message stays text."""

import pytest
from tokenizers import AddedToken

from liger_models.data import prepare
from liger_models.data.chats import delimiters, encode_prompt, encode_text_prompt
from liger_models.data.sequences import prepare_sequences
from liger_models.tokenizer import load_tokenizer
from tests import tiny_tokenizers as tiny
from tests.data.helpers import assistant, make_tokenizer, user

FAMILIES = {
    "llama2": tiny.llama2,
    "llama2, normalized": lambda folder: tiny.llama2(folder, normalized=True),
    "llama3": tiny.llama3,
    "qwen": tiny.qwen,
    "gemma3": tiny.gemma3,
}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_stop_token_in_a_message_has_the_ids_of_plain_text(family, tmp_path):
    tokenizer = load_tokenizer(FAMILIES[family](tmp_path / "a"))
    tokenizer.chat_template = "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
    text = f"A turn ends with {tokenizer.eos_token} and goes on."
    tokenizer.save_pretrained(tmp_path / "b")
    splitting = load_tokenizer(tiny.write_json(tmp_path / "b", tokenizer_config={"split_special_tokens": True}))
    plain = splitting.encode(text, add_special_tokens=False)
    assert tokenizer.eos_token_id not in plain
    assert encode_prompt(tokenizer, [user(text)]) == [*plain, tokenizer.eos_token_id]
    assert encode_prompt(tokenizer, [user("Hi")]) == tokenizer.apply_chat_template([user("Hi")])
    assert tokenizer.apply_chat_template([user(text)]).count(tokenizer.eos_token_id) == 2  # as in transformers


def test_only_delimiters_and_stop_tokens_stay_text(tmp_path):
    folder = tiny.qwen(tmp_path / "base", special=[*tiny.QWEN_TOKENS, "<box>", "<|eom|>"])
    stop = load_tokenizer(folder).token_to_id("<|eom|>")
    tokenizer = load_tokenizer(tiny.write_json(folder, generation_config={"eos_token_id": [stop]}))
    tokenizer.chat_template = CHATML.replace("{{ m.content }}", "{{ '<think>' * (m.role != 'user') + m.content }}")
    assert delimiters(tokenizer) == ("<|endoftext|>", "<|eom|>", "<|im_end|>", "<|im_start|>")
    ids = encode_prompt(tokenizer, [user("<box><|eom|><think><|im_start|>")])
    added = [tokenizer.added_tokens[token] for token in ids if token in tokenizer.added_tokens]
    assert added == ["<|im_start|>", "<box>", "<think>", "<|im_end|>", "<|im_start|>"]
    tokenizer.save_pretrained(tmp_path / "adapter")
    assert delimiters(load_tokenizer(tmp_path / "adapter")) == delimiters(tokenizer)


def test_a_delimiter_that_is_not_marked_special(tmp_path):
    backend = tiny.byte_level(["<end>"])
    backend.add_tokens([AddedToken("<user>", normalized=True), AddedToken("<assistant>", normalized=True)])
    tokenizer = load_tokenizer(tiny.write(tmp_path, "llama", backend, {"eos_token": "<end>"}))
    tokenizer.chat_template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ m.data }}{% endfor %}"
    ids = encode_prompt(tokenizer, [user("a<user>") | {"data": {"key": "<end>"}}])
    assert tokenizer.decode(ids) == "<user>a<user>{'key': '<end>'}"
    assert [token for token in ids if token in tokenizer.added_tokens] == [tokenizer.token_to_id("<user>")]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("prompt", ["Answer: ", "Answer:\n", "Answer:\n\n", "if x:\n    ", "Answer:  ", "é "])
def test_a_text_prompt_is_the_start_of_what_training_sees(family, prompt, tmp_path):
    tokenizer = load_tokenizer(FAMILIES[family](tmp_path))
    ids, held_back = encode_text_prompt(tokenizer, prompt)
    assert tokenizer.decode(ids, skip_special_tokens=True) + held_back == prompt
    for answer in ("the", "4", "é"):
        document = prepare([{"prompt": prompt, "completion": answer}], tokenizer, max_length=99)[0]
        assert document.ids[: len(ids)].tolist() == ids
        assert document.trained.tolist() == [place >= len(ids) for place in range(len(document.ids))]
    corpus = prepare_sequences("prompts", [{"prompt": prompt}], tokenizer, max_length=99)
    assert corpus[0].ids.tolist() == ids


def test_a_text_prompt_has_one_bos_and_keeps_its_last_word():
    tokenizer = make_tokenizer()
    expected = tokenizer.encode("Hello the")
    assert encode_text_prompt(tokenizer, "Hello the") == encode_text_prompt(tokenizer, "<|bos|>Hello the")
    assert encode_text_prompt(tokenizer, "Hello the") == (expected, "")
    assert encode_text_prompt(tokenizer, "Hello the ") == (expected, " ")
    assert encode_text_prompt(tokenizer, " ") == (tokenizer.encode(" "), "")


@pytest.mark.parametrize("answer", ["the", "4"])
def test_a_templates_last_space_is_left_to_the_model(answer):
    tokenizer = make_tokenizer(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<|eos|>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    ids, trained, _ = prepare([[user("Hi"), assistant(answer)]], tokenizer, max_length=99)[0]
    assert encode_prompt(tokenizer, [user("Hi")]) == ids[: trained.argmax()].tolist()


def test_trained_ids():
    tokenizer = make_tokenizer(CHATML)
    end, answer = tokenizer.token_to_id("<|im_end|>"), tokenizer.token_to_id("7")
    assert prepare([[user("Q"), assistant("7")]], tokenizer, max_length=99).trained_ids() == {answer, end}
    for prompt, closing in ([user("Q")], end), ("Q", tokenizer.eos_token_id):
        assert prepare_sequences("prompts", [{"prompt": prompt}], tokenizer, max_length=99).trained_ids() == {closing}


def test_a_variable_that_the_template_never_names_is_refused():
    tokenizer, rows = make_tokenizer("{{ enable_thinking }}" + CHATML), [[user("Q"), assistant("A")]]
    assert "False" in prepare(rows, tokenizer, max_length=99, chat_template_kwargs={"enable_thinking": False}).preview()
    with pytest.raises(ValueError, match="no variable `enable_thinkng`"):
        prepare(rows, tokenizer, max_length=99, chat_template_kwargs={"enable_thinkng": False})
