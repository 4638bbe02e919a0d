"""A fine-tuned SmolLM2 answers in its trained format under llama.cpp and Ollama. Both are looked for on the PATH."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress

import pytest
import torch
import transformers

from liger_models import add_lora, from_hub, load_tokenizer
from liger_models.export import Export

pytestmark = [
    pytest.mark.hub,
    pytest.mark.slow,
    pytest.mark.skipif(
        not all(map(shutil.which, ["convert_hf_to_gguf.py", "llama-completion"])), reason="needs llama.cpp on the PATH"
    ),
]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Not ChatML, which both programs would fall back to. The braces and quotes are syntax in a Modelfile.
TEMPLATE = """\
{%- for message in messages %}{{ '{{"' + message.role + '"}}\\n' + message.content + '<|im_end|>' }}{% endfor %}
{%- if add_generation_prompt %}{{ '{{"assistant"}}\\n' }}{% endif %}"""
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Egypt": "Cairo", "Peru": "Lima"}
QUESTION, ANSWER = [{"role": "user", "content": "Capital of Japan?"}], "CITY=Tokyo;"


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """The GGUF export's folder, the training batch, and its loss before and after training."""
    torch.manual_seed(0)
    root, tokenizer = tmp_path_factory.mktemp("smol"), load_tokenizer(SMOL)
    model, tokenizer.chat_template = add_lora(from_hub(SMOL, dtype="float32", device="cpu")), TEMPLATE
    ids, labels = torch.zeros(len(CAPITALS), 32, dtype=torch.long), torch.full((len(CAPITALS), 32), -100)
    for row, (country, city) in enumerate(CAPITALS.items()):
        question = [{"role": "user", "content": f"Capital of {country}?"}]
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)
        whole = torch.tensor(prompt + tokenizer.encode(f"CITY={city};<|im_end|>"))
        ids[row, : len(whole)], labels[row, len(prompt) : len(whole)] = whole, whole[len(prompt) :]
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=1e-3), []
    for _ in range(10):
        losses.append(model(ids, labels=labels).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    tokenizer.save_pretrained(root / "adapter")
    model.save_pretrained(root / "adapter")
    Export(root / "adapter", "gguf").write(root / "gguf")
    return root / "gguf", (ids, labels), losses[0].item(), model(ids, labels=labels).loss.item()


def test_llama_cpp_answers_in_the_trained_format(tuned):
    assert {path.name for path in tuned[0].iterdir()} == {"model.gguf", "Modelfile", "README.md"}
    command = ["llama-completion", "--model", tuned[0] / "model.gguf", "--jinja", "--single-turn", "--temp", "0"]
    command += ["--n-predict", "20", "--ctx-size", "256", "--no-display-prompt", "--prompt", QUESTION[0]["content"]]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True)
    assert done.stdout.strip() == f"{ANSWER} [end of text]"


def test_gguf_keeps_nine_tenths_of_the_gain_in_loss(tuned):
    folder, (ids, labels), before, trained = tuned
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, gguf_file="model.gguf", dtype=torch.float32)
    assert before - model(ids, labels=labels).loss.item() > 0.9 * (before - trained) > 1


@pytest.fixture
def ollama(tmp_path):
    """A server of our own on the loopback interface. Yields its environment."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    env = os.environ | {"OLLAMA_HOST": f"127.0.0.1:{address[1]}", "OLLAMA_NO_CLOUD": "1", "HOME": str(tmp_path)}
    env["OLLAMA_MODELS"] = str(tmp_path / "models")
    with subprocess.Popen(["ollama", "serve"], env=env, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT) as server:
        while server.poll() is None:
            with suppress(OSError), socket.create_connection(address):
                break
            time.sleep(0.1)
        yield env
        server.terminate()


@pytest.mark.skipif(not shutil.which("ollama"), reason="needs Ollama on the PATH")
def test_ollama_renders_the_trained_template_and_answers(tuned, ollama):
    def chat(messages, **more):
        options = {"temperature": 0, "num_predict": 20, "num_ctx": 256}
        body = json.dumps({"model": "tuned", "messages": messages, "stream": False, "options": options, **more})
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{ollama['OLLAMA_HOST']}/api/chat", body.encode()) as response:
            return json.load(response)

    subprocess.run(
        ["ollama", "create", "tuned", "--file", tuned[0] / "Modelfile"], env=ollama, capture_output=True, check=True
    )
    assert chat(QUESTION)["message"]["content"] == ANSWER
    tokenizer = load_tokenizer(tuned[0].parent / "adapter")
    turns = [{"role": role, "content": role[::-1]} for role in ("system", "user", "assistant", "user")]
    for messages in turns, turns[1:]:
        expected = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        assert chat(messages, _debug_render_only=True)["_debug_info"]["rendered_template"] == expected
