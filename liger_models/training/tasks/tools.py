"""The tools that a model may call in a rollout: running its calls, and the tokens that bring the results back."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from liger_models.data import chats
from liger_models.data.messages import as_object
from liger_models.generation.replies import ReplyParser
from liger_models.generation.tool_calls import Call, tool_call
from liger_models.tokenizer import Tokenizer
from liger_models.training.tasks import user_code
from liger_models.training.tasks.tool_schemas import tool_schema

Message = dict[str, Any]
_MARK = "q7probe9z"  # an argument by which to find a call in a rendered chat
_LONGEST_TOKEN = 128  # characters
_QUESTION = {"role": "user", "content": "Q"}


class Result(NamedTuple):
    message: Message
    failed: bool


class Tools:
    def __init__(self, given: Sequence[str | user_code.Function]) -> None:
        self.functions: dict[str, user_code.Function] = {}
        for name, function in (user_code.find_function(item, "--tools") for item in given):
            if self.functions.setdefault(name, function) is not function:
                raise ValueError(f"--tools has two functions called {name}, and the model calls them by name.")
        self.schemas = [tool_schema(name, function) for name, function in self.functions.items()]

    def run(self, calls: Sequence[Sequence[Call]]) -> list[list[Result]]:
        """The results of each reply's calls. Async tools all run at once; the others run in order."""
        started = [[(call, self._start(**call["function"])) for call in own] for own in calls]
        return [[_result(call, future) for call, future in own] for own in started]

    def _start(self, name: str, arguments: Any) -> Future[Any]:
        future = Future[Any]()
        try:
            if name not in self.functions:
                raise ValueError(f"Tool {name} not found.")
            returned = self.functions[name](**copy.deepcopy(arguments))  # rewards get the arguments as they were
            if inspect.iscoroutine(returned):
                return user_code.start(returned)
            future.set_result(returned)
        except (Exception, SystemExit) as error:
            future.set_exception(error)
        return future


def _result(call: Call, future: Future[Any]) -> Result:
    try:
        text, failed = str(future.result()), False
    except (Exception, SystemExit) as error:
        text, failed = str({"error": str(error) or type(error).__name__}), True
    # A lone surrogate, which JSON's escapes can spell, has no tokens.
    message = {"role": "tool", "name": call["function"]["name"], "content": text.encode(errors="replace").decode()}
    return Result(message | ({"tool_call_id": call["id"]} if "id" in call else {}), failed)


class ToolUse(Tools):
    """Tools under a chat template, which gets the `variables`. Raises if its calls cannot be read back."""

    def __init__(
        self,
        given: Sequence[str | user_code.Function],
        max_rounds: int | None,
        tokenizer: Tokenizer,
        variables: Mapping[str, Any],
    ) -> None:
        super().__init__(given)
        self.max_rounds, self.tokenizer, self.variables = max_rounds, tokenizer, variables
        self.parser, name = ReplyParser(tokenizer, tools=self.schemas), next(iter(self.functions))
        call, closing, after = self._render([{"role": "tool", "name": name, "content": f"{_MARK}R"}], {})
        self.stop_id = tokenizer.token_to_id(closing)  # the token that ends a call, and need not end an answer
        prompt = chats.render_prompt(tokenizer, [_QUESTION], self.schemas, **variables)
        while not call.startswith(prompt):  # its last lines may open a <think> block, which the call lacks
            prompt = prompt[: prompt.rfind("\n", 0, -1) + 1]
        reply, before = (tokenizer.encode(text, add_special_tokens=False) for text in (call[len(prompt) :], prompt))
        read = self.parser.parse(reply, before)
        functions = [each["function"] for each in read.get("tool_calls", [])]
        if functions != [{"name": name, "arguments": {"x": _MARK}}] or f"{_MARK}R" not in after:
            raise ValueError(
                "--tools: the chat template leaves out tool calls or their results, or writes calls in an unknown "
                "form. Give --chat-template-path one that writes them as Qwen's, Llama 3's or Mistral's does."
            )

    def result_ids(self, results: Sequence[Result], row: Mapping[str, Any], room: int) -> list[int] | None:
        """The tokens from the end of a reply with calls to the start of the next. None if they fill all the `room`."""
        if sum(len(result.message["content"]) for result in results) > room * _LONGEST_TOKEN:
            return None  # before it overruns the template's sandbox
        own = as_object(row.get("chat_template_kwargs"), "`chat_template_kwargs`")
        ids = chats.encode_rendered(self.tokenizer, self._render([result.message for result in results], own)[2])
        return ids if len(ids) < room else None

    def _render(self, results: Sequence[Message], row_variables: Mapping[str, Any]) -> tuple[str, str, str]:
        """A made-up chat with these results: its text up to the token that ends the calls, that token, and the rest.

        The real chat is not rendered: templates rewrite earlier turns, and text may not tokenize back to its ids.
        """
        results = [{"tool_call_id": chats.PROBE_CALL["id"]} | result for result in results]
        first: Message = results[0]
        calls = [tool_call(first["name"], {"x": _MARK}, first["tool_call_id"])]  # one, as some templates refuse more
        chat: list[Any] = [_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *results]
        text = chats.render_prompt(self.tokenizer, chat, self.schemas, **{**self.variables, **row_variables})
        start = text.find(_MARK)
        ends = [(text.find(token, start), token) for token in chats.delimiters(self.tokenizer) if token in text[start:]]
        place, closing = min(ends, default=(len(text), ""))
        return text[:place], closing, text[place + len(closing) :]
