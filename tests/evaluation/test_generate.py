"""`generate`: its prompts, its options, its stream of text, and the chat."""

import io
import json
import shutil
from pathlib import Path

import pytest
import torch

import liger_models
from liger_models.commands.generate_settings import GenerateSettings
from liger_models.commands.prompts import read_prompts
from liger_models.commands.responder import Responder
from liger_models.data import builtin, prepare
from liger_models.data.chats import encode_text_prompt
from liger_models.generation import Engine
from liger_models.generation.completion import Reply, complete, non_text_ids
from liger_models.generation.sampling import Chooser
from liger_models.tokenizer import load_tokenizer
from tests import tiny_tokenizers
from tests.scripted import REPLIES, dictate, write_checkpoint
from tests.tiny import TINY
from tests.training.runs import write_rows

PROMPTS = ["Well, the assert statement checks a condition", "none", "if x:  y"]


def user(content):
    return {"role": "user", "content": content}


def expected(folder, messages, images=(), **options):
    """The reply to one chat, straight from the model."""
    model, processor = liger_models.from_hub(folder), liger_models.load_processor(folder)
    inputs = processor.apply_chat_template(messages, images=list(images), add_generation_prompt=True)
    options["suppress_tokens"] = non_text_ids(model, processor.tokenizer)
    new = model.generate(**inputs, max_new_tokens=6, **options)[0, inputs["input_ids"].shape[1] :]
    return processor.tokenizer.decode(new[new != processor.tokenizer.eos_token_id]).rstrip("\ufffd")


@pytest.fixture
def generate(command, checkpoint):
    def run(*words, family="llama", status=0):
        return command("generate", "--model", checkpoint(family), "--max-new-tokens", 6, *words, status=status)

    return run


def completions(printed):
    return [json.loads(line)["completion"] for line in printed.out.splitlines()]


def test_uneven_prompts_in_a_batch_get_the_replies_that_they_get_alone(generate, checkpoint):
    alone = [expected(checkpoint("llama"), [user(prompt)]) for prompt in PROMPTS]
    assert len(set(alone)) == 3
    assert completions(generate("--json", "--prompt", *PROMPTS[:2], "--prompt", PROMPTS[2])) == alone
    Path("prompts.txt").write_text("\r\n\r\n".join(PROMPTS), encoding="utf-16", newline="")
    write_rows(Path("prompts.jsonl"), [{"prompt": PROMPTS[0]}, {"messages": [user(PROMPTS[1])]}, PROMPTS[2]])
    for file in ("prompts.txt", "prompts.jsonl"):
        assert completions(generate("--json", "--prompt-file", file, "--batch-size", 2)) == alone
    assert generate("--prompt", *PROMPTS).out.endswith(f"--- 3: 'if x:  y' ---\n{alone[2]}\n")
    streamed = generate("--prompt", PROMPTS[0])
    assert streamed.out == alone[0] + "\n" and "cut at --max-new-tokens 6" in streamed.err


def test_several_samples_keep_their_rows_columns_and_end_at_a_stop_string(generate):
    rows = [{"id": 7, "prompt": "a", "completion": "gold"}, {"id": 8, "prompt": "b", "completion": "silver"}]
    line = ["--json", "--prompt-file", write_rows(Path("rows.jsonl"), rows), "--num-return-sequences", 3, "--seed", 1]
    lines = list(map(json.loads, generate(*line).out.splitlines()))
    assert [(each["id"], each["sample"], each["input_completion"]) for each in lines] == [
        (row["id"], sample, row["completion"]) for row in rows for sample in range(3)
    ]
    texts = [each["completion"] for each in lines]
    assert len(set(texts)) == 6 and all(each["logprob"] < 0 for each in lines)
    assert completions(generate(*line, "--batch-size", 2)) == texts
    stop = texts[0][3:6]
    assert completions(generate(*line, "--stop-strings", stop)) == [text.partition(stop)[0] for text in texts]


def test_a_stream_never_shows_the_start_of_a_stop_string(checkpoint):
    tokenizer = load_tokenizer(checkpoint("llama"))
    reply = Reply(tokenizer, [], stop_strings=["Q: "])
    for token in tokenizer.encode("A Q. BQ: C", add_special_tokens=False):
        reply.add(token)
        assert "A Q. B".startswith(reply.text)
    assert reply.stopped and reply.text == "A Q. B"


def test_an_output_file_resumes_after_a_kill_and_is_never_mixed(generate):
    line = ["--prompt", *PROMPTS, "--num-return-sequences", 2, "--seed", 1, "--output", "out/replies.jsonl"]
    generate(*line)
    whole = (path := Path("out/replies.jsonl")).read_text().splitlines(keepends=True)
    path.write_text(whole[4] + whole[1] + whole[0][:40])
    assert "has 2 of 6 replies" in generate(*line).err
    resumed = path.read_text().splitlines(keepends=True)
    assert [json.loads(x)["completion"] for x in resumed] == [json.loads(x)["completion"] for x in whole]
    path.write_text("".join(resumed) + '{"request": "0", "prompt": [{"role": "user"}')
    assert "has 6 of 6 replies" in generate(*line).err
    assert "is no reply to these prompts" in generate(*line, "--temperature", 2, status=1).err
    assert "is no reply to these prompts" in generate(*line, family="gemma3", status=1).err
    assert path.read_text() == "".join(resumed) and list(path.parent.iterdir()) == [path]
    Path("notes.txt").write_text("mine")
    assert "line 1" in generate("--prompt", "a", "--output", "notes.txt", status=1).err
    assert Path("notes.txt").read_text() == "mine"


def test_a_training_row_becomes_the_prompt_that_was_trained(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "model")
    template = folder / "chat_template.jinja"
    template.write_text("{{ mood }}" + template.read_text())
    answer, tools = {"role": "assistant", "content": "GOLD"}, [{"type": "function", "function": {"name": "zap"}}]
    pair = {"prompt": "The sky is", "completion": " blue"}
    rows = [
        {"messages": [user("Q"), answer | {"weight": 0}, user("R"), answer], "system": "Be a pirate."},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "GOLD"}]},
        {"instruction": "Q", "input": "R", "output": "GOLD", "system": "Be brief."},
        {"prompt": "Q", "completion": [answer]},
        pair,
        *(pair | extra for extra in [{"system_prompt": "S"}, {"tools": tools}, {"functions": tools}]),
        pair | {"chat_template_kwargs": {"mood": "glad"}},
    ]
    responder = Responder(GenerateSettings(str(folder), prompt_file=str(write_rows(tmp_path / "rows.jsonl", rows))))
    prompts = [prompt.ids for prompt in read_prompts(responder)]
    corpus = prepare(rows, responder.tokenizer, max_length=512)
    assert prompts == [document.ids[: document.trained.argmax()].tolist() for document in corpus]
    texts = [responder.tokenizer.decode(ids) for ids in prompts[4:]]
    assert texts[0] == "<|bos|>The sky is"
    assert all(word in text for word, text in zip(["system\nS", "zap", "zap", "glad"], texts[1:], strict=True))


@pytest.mark.filterwarnings("default:generation_config.json sets")
def test_a_checkpoints_unsupported_option_is_left_out_with_a_warning(command, generate, checkpoint):
    shutil.copytree(checkpoint("llama"), "model")
    Path("model/generation_config.json").write_text('{"no_repeat_ngram_size": 3}')
    printed = command("generate", "--model", "model", "--max-new-tokens", 6, "--prompt", "Hi")
    assert "no_repeat_ngram_size=3" in printed.err and printed.out == generate("--prompt", "Hi").out


def test_a_checkpoints_option_of_the_wrong_type_is_named(command, checkpoint):
    shutil.copytree(checkpoint("llama"), "model")
    line = ["generate", "--model", "model", "--prompt", "Hi"]
    for key, value in dict(temperature="0.7", do_sample="false", top_k=2.5, max_new_tokens=[2]).items():
        Path("model/generation_config.json").write_text(json.dumps({key: value}))
        assert f"{key} is {value!r} in generation_config.json; it must be" in command(*line, status=1).err
    Path("model/generation_config.json").write_text('{"temperature": "0.7", "top_k": 5.0, "max_new_tokens": 2.0}')
    assert "cut at --max-new-tokens 2" in command(*line, "--temperature", 0.7, "--seed", 0).err


def test_a_raw_prompt_is_continued(generate, checkpoint):
    model, tokenizer = liger_models.from_hub(checkpoint("llama")), load_tokenizer(checkpoint("llama"))
    new = model.generate(torch.tensor([tokenizer.encode("if x")]), max_new_tokens=6)[0, -6:]
    assert generate("--no-chat", "--prompt", "if x").out == tokenizer.decode(new).rstrip("\ufffd") + "\n"


def test_a_prompts_last_space_is_part_of_the_answers_token(command, says_yes):
    line = ["generate", "--model", says_yes, "--no-chat", "--prompt"]
    assert [command(*line, prompt).out for prompt in ("Answer: ", "Answer:")] == ["yes\n", " yes\n"]


def test_a_templates_last_space_is_held_back_too(says_yes, command):
    folder = shutil.copytree(says_yes, "model")
    Path(folder, "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}: ")
    assert command("generate", "--model", folder, "--prompt", "Answer").out == "yes\n"


def test_a_delimiter_in_a_question_stays_text_as_in_training(checkpoint):
    responder, question = Responder(GenerateSettings(str(checkpoint("llama")))), user("Does <|eos|> end a turn?")
    ids = responder.encode([question], []).ids
    assert ids.count(responder.tokenizer.eos_token_id) == 1 and question["content"] in responder.tokenizer.decode(ids)


def test_a_raw_prompt_with_an_image_has_one_bos(checkpoint, tmp_path):
    builtin.drawings(1)[0]["images"][0].save(image := tmp_path / "a.png")
    responder = Responder(GenerateSettings(str(checkpoint("gemma3_vision")), chat=False))
    assert responder.encode("<|bos|>What?", [image]).ids == responder.encode("What?", [image]).ids


def test_every_sampling_option_reaches_the_model(generate, checkpoint):
    options = dict(temperature=3.0, top_k=40, top_p=0.9, min_p=0.2, repetition_penalty=1.5, seed=5)
    flags = [f"--{name}={value}" for name, value in options.items()]
    chat = [{"role": "system", "content": "Be brief."}, user("Hi")]
    sampled = generate("--prompt", "Hi", "--system", "Be brief.", *flags).out
    assert sampled == expected(checkpoint("llama"), chat, do_sample=True, **options) + "\n"
    greedy = generate("--prompt", "Hi", "--system", "Be brief.", "--temperature", 0).out
    assert sampled != greedy == expected(checkpoint("llama"), chat) + "\n"


@pytest.mark.parametrize("family", ["gemma3_vision", "internvl"])
def test_images_from_flags_and_rows(family, generate, checkpoint):
    Path("set").mkdir()
    for name, row in zip("ab", builtin.drawings(2, 40), strict=True):
        row["images"][0].save(f"set/{name}.png")
    question = [user([{"type": "image"}, {"type": "text", "text": "What?"}])]
    a, b = (expected(checkpoint(family), question, [f"set/{name}.png"]) for name in "ab")
    assert generate("--prompt", "What?", "--image", "set/a.png", family=family).out == a + "\n"
    rows = [{"prompt": "What?", "image": "b.png"}, {"prompt": "What?"}, {"messages": question, "images": ["a.png"]}]
    own = [user([{"type": "image", "image": "a.png"}, {"type": "text", "text": "What?"}])]
    rows += [{"prompt": "What?", "image_path": "b.png"}, {"messages": own, "file_name": "b.png"}]
    printed = generate("--json", "--prompt-file", write_rows(Path("set/rows.jsonl"), rows), family=family)
    assert completions(printed) == [b, expected(checkpoint(family), [user("What?")]), a, b, a] and a != b


@pytest.mark.parametrize("write", [tiny_tokenizers.llama2, tiny_tokenizers.qwen])
def test_the_stream_never_holds_half_a_character(write, tmp_path):
    tokenizer, text = load_tokenizer(write(tmp_path)), "naïve 東京 🙂 ok 🙂"
    reply = Reply(tokenizer, [])
    for token in tokenizer.encode(text, add_special_tokens=False):
        reply.add(token)
        assert text.startswith(reply.text)
    assert reply.text == text and len(reply.ids) > len(text)


def test_the_stream_keeps_a_leading_space_and_outlasts_invalid_bytes(tmp_path):
    tokenizer = load_tokenizer(tiny_tokenizers.llama2(tmp_path))
    reply = Reply(tokenizer, tokenizer.encode("\ufffd"), continues=True)
    for token in ("▁the", "<0x0A>", "<0xE6>", "▁the", "▁the"):
        reply.add(tokenizer.token_to_id(token))
    assert reply.text == " the\n\ufffd the the"


@pytest.mark.parametrize("write", [tiny_tokenizers.llama2, tiny_tokenizers.qwen])
@pytest.mark.parametrize("first", ["4", " ", " the"])
def test_the_first_token_begins_with_the_space_that_was_held_back(first, write, tmp_path, monkeypatch):
    """The model likes `first` best, then a lone space. In the second row, nothing is held back."""
    tokenizer = load_tokenizer(write(tmp_path))
    model = liger_models.from_config(TINY["llama"] | dict(vocab_size=len(tokenizer), eos_token_id=None))
    liked = [tokenizer.encode("\0" + text, add_special_tokens=False)[-1] for text in (" ", first)]
    bias = torch.zeros(len(tokenizer), device=model.device)
    bias[liked[0]], bias[liked[1]] = 100, 200
    choose = Chooser.choose
    monkeypatch.setattr(Chooser, "choose", lambda self, logits, *rest: choose(self, logits + bias, *rest))
    replies = [Reply(tokenizer, *encode_text_prompt(tokenizer, text), continues=True) for text in ("Year: ", "Year:")]
    list(complete(Engine(model), replies, max_new_tokens=2))
    assert [reply.text for reply in replies] == [{"4": "4", " ": " ", " the": "the the"}[first], first * 2]


def test_each_row_ends_at_any_stop_token(checkpoint):
    model, tokenizer = liger_models.from_hub(checkpoint("llama")), load_tokenizer(checkpoint("llama"))
    prompts = [tokenizer.encode(prompt) for prompt in PROMPTS[:2]]
    first, second = (model.generate(torch.tensor([ids]), max_new_tokens=6)[0, -6:].tolist() for ids in prompts)
    model.generation_config["eos_token_id"] = stops = [first[1], second[4]]
    replies = [Reply(tokenizer, ids) for ids in prompts]
    list(complete(Engine(model), replies, max_new_tokens=6))
    assert [len(reply.ids) for reply in replies] == [
        min(row.index(s) for s in stops if s in row) for row in (first, second)
    ]
    assert all(reply.stopped for reply in replies)


def test_a_chat_over_a_pipe_remembers_and_forgets(generate, checkpoint, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n\nAnd then?\n/help\n/reset\nAnd then?\n/exit\nUnheard\n"))
    first, fresh = (expected(checkpoint("llama"), [user(text)]) for text in ("Hi", "And then?"))
    second = expected(checkpoint("llama"), [user("Hi"), {"role": "assistant", "content": first}, user("And then?")])
    assert generate().out == f"{first}\n{second}\n{fresh}\n" and second != fresh


@pytest.mark.parametrize("template", REPLIES)
def test_a_chat_remembers_the_answer_without_its_reasoning(template, command, monkeypatch):
    tokenizer, prompts, reply = write_checkpoint("model", template), [], Responder.stream
    dictate(monkeypatch, tokenizer, REPLIES[template][0])
    monkeypatch.setattr(
        Responder, "stream", lambda self, prompt, turn: prompts.append(prompt) or reply(self, prompt, turn)
    )
    monkeypatch.setattr("sys.stdin", io.StringIO("2 + 2?\nSure?\n"))
    command("generate", "--model", "model")
    chat = [user("2 + 2?"), {"role": "assistant", "content": "4"}, user("Sure?")]
    assert prompts[1].ids == tokenizer.apply_chat_template(chat, add_generation_prompt=True)


def test_rows_that_pad_the_vocabulary_are_never_chosen(tmp_path):
    tokenizer = write_checkpoint(tmp_path, "qwen3", padding=4000)
    model, reply = liger_models.from_hub(tmp_path), Reply(tokenizer, tokenizer.encode("Hi"))
    assert model.generate(torch.tensor([reply.prompt]), max_new_tokens=6).max() >= len(tokenizer)
    list(complete(Engine(model), [reply], max_new_tokens=6))
    assert len(reply.ids) == 6 and max(reply.ids) < len(tokenizer)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--prompt a --top-p 1.5", "between 0 and 1"),
        ("--prompt a --no-do-sample --top-k 5", "--top-k has no effect on greedy"),
        ("--prompt a --no-chat --system b", "--system needs a chat template"),
        ("--prompt a --image absent.png", "there is no image"),
        ("--prompt a --image a.png", "takes no images"),
        ("--prompt a --chat-template-kwargs [1]", "takes a JSON object"),
        ("--prompt-file rows.jsonl", "rows.jsonl, line 2: a row needs `prompt`"),
        ('--prompt a --chat-template-kwargs {"tokenize":true}', "--chat-template-kwargs cannot set `tokenize`"),
        ('--prompt a --chat-template-kwargs {"messages":1}', "--chat-template-kwargs cannot set `messages`"),
        ('--prompt a --chat-template-kwargs {"enable_thinkng":false}', "no variable `enable_thinkng`"),
        ("--prompt-file keys.jsonl", "keys.jsonl, line 1: `chat_template_kwargs` cannot set `tools`"),
        ("--prompt-file empty.txt", "holds no prompt"),
        ("--no-chat", "A chat needs"),
        ("--json", "--json needs --prompt"),
    ],
)
def test_mistakes(flags, message, generate):
    builtin.drawings(1)[0]["images"][0].save("a.png")
    write_rows(Path("rows.jsonl"), [{"prompt": "a"}, {"title": "b"}])
    write_rows(Path("keys.jsonl"), [{"prompt": "a", "chat_template_kwargs": {"tools": []}}])
    Path("empty.txt").touch()
    assert message in generate(*flags.split(), family="internvl" if "absent" in flags else "llama", status=1).err
