"""Our models as lm-evaluation-harness sees them. Prompts are encoded as in training, and cut as its `hf` model does."""

import json
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from liger_models.data import chats
from liger_models.generation import Engine
from liger_models.generation.completion import Reply, complete, left_pad
from liger_models.generation.replies import ReplyParser
from liger_models.generation.sampling import Sampling, leave_out_unsupported
from liger_models.model import Model
from liger_models.options import suggest
from liger_models.tokenizer import Tokenizer

try:
    import lm_eval
    from lm_eval.api.model import TemplateLM
    from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
    from lm_eval.tasks import TaskManager
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ImportError as error:
    raise ImportError('Tasks need lm-evaluation-harness: run `pip install ".[harness]"` in the checkout.') from error


class _Answer(Reply):
    """A reply whose `content` leaves out its reasoning. Only there does one of `until` end it."""

    def __init__(self, parser: ReplyParser, prompt: list[int], held_back: str, until: Sequence[str]) -> None:
        super().__init__(parser.tokenizer, prompt, held_back)
        self.parser, self.until = parser, until

    @property
    def content(self) -> str:
        return self.parser.split(self.text, self.prompt)["content"]

    def add(self, token: int) -> None:
        if token not in self.parser.skipped:
            super().add(token)
            content = self.content
            self.stopped = any(text in content for text in self.until)


class HarnessModel(TemplateLM):
    """Pass it as the `model` of `lm_eval.simple_evaluate`. `max_length` defaults to the model's own limit."""

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        *,
        batch_size: int = 4,
        max_length: int | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if batch_size < 1:
            raise ValueError(f"The batch size is {batch_size}, but must be at least 1.")
        self.model, self.tokenizer, self.batch_size, self._device = model.eval(), tokenizer, batch_size, model.device
        self.max_length = max_length or model.config.text.max_position_embeddings
        self.template_variables = dict(chat_template_kwargs or {})
        chats.require_variables(tokenizer, self.template_variables)
        self._chats: set[str] = set()  # the requests' texts that came from the template, which alone may add a BOS
        self.parser = ReplyParser(tokenizer, think_tags=True)  # no task asks for them, so they are never the answer

    @property
    def eot_token_id(self) -> int | None:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int | None:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        return str(self.model.name_or_path).replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        """With one BOS if the tokenizer adds it, unless `add_special_tokens` is false."""
        ids = self.tokenizer.for_escaped(string).encode(string, False)
        return ids if add_special_tokens is False else chats.with_bos(self.tokenizer, ids)

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        if context not in self._chats:
            return super()._encode_pair(context, continuation)
        question = self.tok_encode(context.rstrip(), False)  # as for a text, last white space goes with the answer
        return question, self.tok_encode(context + continuation, False)[len(question) :]

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Without a generation prompt, the text ends inside the last message, which the model is to continue."""
        options: dict[str, Any] = self.template_variables | {"add_generation_prompt": add_generation_prompt}
        text = chats.render_prompt(self.tokenizer, chat_history, **options)
        if not add_generation_prompt:
            last = chats.escape(self.tokenizer, chat_history[-1]["content"])
            start = text.rindex(last.strip())
            text = text[:start] + (last.lstrip() if text.startswith(last.lstrip(), start) else last.strip())
        self._chats.add(text)
        return text

    @torch.no_grad()
    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        """Each continuation's log-probability, and whether it is the greedy one. Only its own logits are built."""
        by_input = defaultdict(list)  # the one-token answers to a question share a pass
        for number, (_texts, context, answer) in enumerate(requests):
            if not 0 < len(answer) <= self.max_length:
                raise ValueError(f"A task's answer has {len(answer)} tokens, but must have 1 to {self.max_length}.")
            by_input[tuple(self._tail(context + answer[:-1], self.max_length))].append((number, answer))
        rows, results = list(by_input), {}
        for batch in self._batches(rows, "Scoring answers"):
            longest = max(len(answer) for i in batch for _, answer in by_input[rows[i]])
            logits = self.model(**self._inputs([rows[i] for i in batch]), logits_to_keep=longest).logits
            for i, own in zip(batch, logits, strict=True):
                for number, answer in by_input[rows[i]]:
                    scores, targets = own[-len(answer) :].float(), torch.tensor(answer, device=own.device)
                    total = scores.log_softmax(-1).gather(1, targets[:, None]).sum().item()
                    results[number] = total, torch.equal(scores.argmax(-1), targets)
        return [results[number] for number in range(len(requests))]

    @torch.no_grad()
    def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
        """Each whole text's log-probability, with no logits."""
        rows, sources = [], []
        for number, request in enumerate(requests):
            # The first window opens with the prefix token, which is BOS if there is one.
            ids = self.tokenizer.encode(request.args[0].removeprefix(self.tokenizer.bos_token or ""), False)
            for window in get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, context_len=1):
                context, scored = make_disjoint_window(window)
                rows.append(context + scored)
                sources.append((number, len(scored)))
        totals = [0.0] * len(requests)
        for batch in self._batches(rows, "Scoring texts"):
            logprobs = self.model.token_logprobs(**self._inputs([rows[i] for i in batch]))
            for (number, count), own in zip((sources[i] for i in batch), logprobs, strict=True):
                totals[number] += own[-count:].sum().item()
        return totals

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
        groups = defaultdict(list)  # a batch shares its options
        for number, request in enumerate(requests):
            groups[json.dumps(request.args[1], sort_keys=True)].append(number)
        texts: dict[int, str] = {}
        for numbers in groups.values():
            replies = self._generate([requests[n].args[0] for n in numbers], requests[numbers[0]].args[1])
            texts.update(zip(numbers, replies, strict=True))
        return [texts[number] for number in range(len(requests))]

    def _generate(self, prompts: list[str], asked: dict[str, Any]) -> list[str]:
        options = dict(normalize_gen_kwargs(asked))
        until, count = [text for text in options.pop("until") if text], options.pop("max_gen_toks")
        if count >= self.max_length:
            raise ValueError(f"A task asks for {count} new tokens, which needs a --max-length above {self.max_length}.")
        if not options["do_sample"]:  # many tasks list these beside greedy decoding, on which they have no effect
            options = {k: v for k, v in options.items() if k not in ("temperature", "top_k", "top_p", "min_p")}
        try:
            Sampling.resolve({}, options)
        except TypeError as error:
            raise ValueError(f"A task's generation_kwargs cannot be followed: {error}.") from None
        options = leave_out_unsupported(self.model.generation_config) | options
        replies = []
        for prompt in prompts:
            if prompt in self._chats:
                ids = chats.encode_rendered(self.tokenizer, prompt)
                held_back = prompt[chats.prompt_end(self.tokenizer, prompt, len(prompt)) :]
            else:
                ids, held_back = chats.encode_text_prompt(self.tokenizer, prompt)
            replies.append(_Answer(self.parser, self._tail(ids, self.max_length - count), held_back, until))
        with tqdm(total=len(replies), desc="Generating", unit=" replies", delay=2, disable=None) as progress:
            for finished in complete(Engine(self.model), replies, max_new_tokens=count, **options):
                progress.update(len(finished))
        if unanswered := sum(not (reply.stopped or reply.content) for reply in replies):
            warnings.warn(
                f"{unanswered} of {len(replies)} replies reached {count} tokens before their answer began, and count "
                "as wrong. Raise --max-new-tokens, or turn reasoning off with --chat-template-kwargs.",
                stacklevel=1,
            )
        return [postprocess_generated_text(reply.content, until, None) for reply in replies]

    def _tail(self, ids: list[int], room: int) -> list[int]:
        if len(ids) > room:
            warnings.warn(f"Some questions lose their start, to fit in {self.max_length:,} tokens.", stacklevel=1)
        return ids[-room:]

    def _batches(self, rows: Sequence[Sequence[int]], title: str) -> Iterator[list[int]]:
        """The rows' numbers, longest first, so that a batch too large for the memory fails at once."""
        order = sorted(range(len(rows)), key=lambda i: -len(rows[i]))
        for start in tqdm(range(0, len(rows), self.batch_size), title, unit=" batches", delay=2, disable=None):
            yield order[start : start + self.batch_size]

    def _inputs(self, rows: Sequence[Sequence[int]]) -> dict[str, Any]:
        ids, mask = left_pad(rows, self.model.device)
        # Given positions choose our attention over cuDNN, which plans anew for each length.
        return {"input_ids": ids, "attention_mask": mask, "position_ids": mask.cumsum(1) - 1}


def find_tasks(names: Sequence[str], include_path: str | None = None) -> Any:
    """The harness's task manager, once it is known to have every name. A name may also be a task's YAML file."""
    if include_path and not Path(include_path).is_dir():
        raise NotADirectoryError(f"There is no folder {include_path!r} of tasks.")
    manager = TaskManager(include_path=include_path)
    for name in names:
        if name not in manager.all_tasks and not Path(name).is_file():
            hint = suggest(name, manager.all_tasks)
            raise ValueError(f"There is no task or task file {name}.{hint} `lm-eval ls tasks` lists them.")
    return manager


def run_tasks(model: HarnessModel, names: Sequence[str], manager: Any, **options: Any) -> dict[str, dict[str, float]]:
    """Each task's metrics and their standard errors, such as `acc` and `acc_stderr`."""
    output = lm_eval.simple_evaluate(model, tasks=list(names), task_manager=manager, log_samples=False, **options)
    # A metric's key is "name,filter". The other keys hold labels, and an error that is unknown is "N/A".
    return {
        task: {key.removesuffix(",none"): float(x) for key, x in found.items() if "," in key and not isinstance(x, str)}
        for task, found in output["results"].items()
    }
