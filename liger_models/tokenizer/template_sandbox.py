"""Runs a chat template within limits.

Jinja's sandbox keeps a template away from Python's internals. This one also keeps it away from the caller's objects,
and stops one that runs away.
"""

import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from datetime import date
from functools import lru_cache, wraps
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedFormatter

from liger_models.tokenizer import template_sizes

MAX_STEPS = 1_000_000  # loop iterations and calls, in one rendering
MAX_SECONDS = 10  # of CPU time, in one rendering
MAX_LENGTH = 100_000_000  # characters of output, and of any text that a template builds
MAX_INTEGER_BITS = 4096
MAX_WIDTH = 100_000  # of padding, of an indent, of a formatted field or of a batch
_CLOCK_INTERVAL = 16  # `if`s, or pieces of output, between readings; each iteration, call, filter and `set` has its own


class _Budget:
    """Steps catch a loop at once. Time catches the rest, since one filter or operator can cost any amount."""

    def __init__(self) -> None:
        self.steps, self.start, self.earliest_end = 0, time.thread_time(), time.monotonic() + MAX_SECONDS

    def check_time(self) -> None:
        # The wall clock is the cheaper to read, but alone it would refuse a sound template on a busy machine.
        if time.monotonic() > self.earliest_end and time.thread_time() - self.start > MAX_SECONDS:
            raise OverflowError(f"it takes more than {MAX_SECONDS} seconds of CPU time")

    def spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > MAX_STEPS:
            raise OverflowError(f"it takes more than {MAX_STEPS:,} loop iterations and calls")


_budget: ContextVar[_Budget] = ContextVar("budget")
_WIDENING_FILTERS = ("center", "indent", "batch", "slice", "tojson", "round")
# These take a step of Python for each item or word, and no clock is read meanwhile.
_ITEMWISE_FILTERS = {"batch", "groupby", "join", "list", "map", "max", "min", "pprint", "reject", "rejectattr", "sum"}
_ITEMWISE_FILTERS |= {"select", "selectattr", "slice", "sort", "striptags", "title", "unique", "urlize", "wordwrap"}
_WIDENING_METHODS = ("center", "ljust", "rjust", "zfill", "expandtabs")
_PLAIN = (str, int, float, list, tuple, range, set, frozenset, Mapping, date)


class Sandbox(ImmutableSandboxedEnvironment):
    """Jinja with these `extensions`, and with `filters` and `functions` beside or in place of its own."""

    intercepted_binops = frozenset({"*", "**", "%"})

    def __init__(
        self, extensions: Sequence[type[Extension]], filters: Mapping[str, Any], functions: Mapping[str, Any]
    ) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self.filters = {name: _limit(name, run) for name, run in {**self.filters, **filters}.items()}
        self.filters.update(_counted=_counted, _measured=_measured, _timed=_timed)
        del self.globals["lipsum"]  # filler text of any length, which no conversation needs
        self.globals.update(functions)
        self._compiled = lru_cache(maxsize=16)(self._with_checks)

    def render(self, template: str, variables: Mapping[str, Any]) -> str:
        _budget.set(budget := _Budget())  # before compiling, which runs the filters of constants
        compiled = self._compiled(template)
        pieces, length = [], 0
        try:
            for piece in compiled.generate(variables):
                pieces.append(piece)
                length += len(piece)
                if length > MAX_LENGTH or not len(pieces) % _CLOCK_INTERVAL:
                    _check_length(length)
                    budget.check_time()
        except Exception as error:  # a template is a program, so it can fail in any way
            raise ValueError(f"The chat template cannot render these messages: {str(error) or repr(error)}") from error
        return "".join(pieces)

    def _with_checks(self, template: str) -> jinja2.Template:
        try:
            tree = self.parse(template)
            _insert_checks(tree)
            tree.set_environment(self)
            return self.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            cause = f"at its line {error.lineno}: {error.message}"
            raise ValueError(f"The chat template is not valid Jinja, {cause}") from None
        except (RecursionError, SyntaxError):  # Jinja's parser, or Python's, on the code that Jinja writes
            raise ValueError("The chat template is nested too deeply, or has a break outside any loop.") from None

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Jinja allows any public method: `save` of an image in a message, or `dict.update` on the message itself."""
        if callable(value) and not (isinstance(obj, _PLAIN) or type(obj).__module__.startswith("jinja2.")):
            return obj is dict and attr == "fromkeys"
        return super().is_safe_attribute(obj, attr, value)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _budget.get().spend(1)
        name, text = getattr(function, "__name__", None), getattr(function, "__self__", None)
        if name in _WIDENING_METHODS:
            _check_widths(*args, *kwargs.values())
        elif name == "replace":
            _check_length(template_sizes.replace(text, *args, **kwargs))
        elif name == "join" and isinstance(text, str) and len(args) == 1:
            args = (list(args[0]),)
            _check_length(template_sizes.join(args[0], text))
        return _measured(super().call(context, function, *map(_measured, args), **kwargs))

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if (formats := super().wrap_str_format(value)) is None:
            return None

        def checked(*args: Any, **kwargs: Any) -> str:
            named = args[0] if value.__name__ == "format_map" and args else kwargs
            _NarrowFormatter(self).vformat(value.__self__, args, named)
            return formats(*args, **kwargs)

        return checked

    def call_test(self, *args: Any, **kwargs: Any) -> Any:
        """What `select` and its like call for each item."""
        _budget.get().check_time()
        return super().call_test(*args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            if isinstance(left, str):
                _check_widths(*template_sizes.percent_widths(left, right))
            return left % right
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > MAX_INTEGER_BITS:
                raise OverflowError(f"it computes a number of more than {MAX_INTEGER_BITS:,} bits")
        for repeated, times in (left, right), (right, left):
            if isinstance(repeated, str | list | tuple) and isinstance(times, int):
                _check_length(len(repeated) * times)
        return super().call_binop(context, operator, left, right)


class _NarrowFormatter(SandboxedFormatter):
    def format_field(self, value: Any, format_spec: str) -> Any:
        if isinstance(value, str | int | float):  # a date's digits are plain text
            _check_widths(*map(int, re.findall(r"\d+", format_spec)))
        return super().format_field(value, format_spec)


def _limit(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    widens, itemwise = name in _WIDENING_FILTERS, name in _ITEMWISE_FILTERS

    @wraps(function)
    def timed(*args: Any, **kwargs: Any) -> Any:
        _budget.get().check_time()
        return function(*args, **kwargs)

    if not (widens or itemwise or name in ("replace", "format")):
        return timed
    position = int(hasattr(function, "jinja_pass_arg"))  # of the value, which some filters get after a context

    @wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if widens:
            _check_widths(*args[position + 1 :], *kwargs.values())
        if itemwise and isinstance(args[position], str | list | tuple) and len(args[position]) > MAX_STEPS:
            raise OverflowError(f"it gives the filter {name} more than {MAX_STEPS:,} items or characters")
        if name == "join":
            args = (*args[:position], list(args[position]), *args[position + 1 :])
        if name in ("replace", "join", "indent"):
            _check_length(getattr(template_sizes, name)(*args[position:], **kwargs))
        if name == "format":
            _check_widths(*template_sizes.percent_widths(str(args[0]), kwargs or args[1:]))
        if name == "sum":  # each addition of lists copies the total so far
            args = (*args[:position], (_timed(None, item) for item in args[position]), *args[position + 1 :])
        return timed(*args, **kwargs)

    return checked


def _check_widths(*values: Any) -> None:
    if any(isinstance(value, int) and abs(value) > MAX_WIDTH for value in values):
        raise OverflowError(f"it asks for a width of more than {MAX_WIDTH:,}")


def _insert_checks(tree: nodes.Template) -> None:
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = _through("_counted", loop.iter)
        loop.test = loop.test and _through("_timed", loop.test)
        loop.body.insert(0, nodes.ExprStmt(_through("_timed", nodes.Const(None, lineno=loop.lineno))))
    for branch in list(tree.find_all(nodes.If))[_CLOCK_INTERVAL::_CLOCK_INTERVAL]:
        branch.test = _through("_timed", branch.test)
    for assignment in list(tree.find_all(nodes.Assign)):
        assignment.node = _through("_measured", assignment.node)
    for block in list(tree.find_all(nodes.AssignBlock)):
        block.filter = nodes.Filter(block.filter, "_measured", [], [], None, None, lineno=block.lineno)


def _through(filter_name: str, value: nodes.Node) -> nodes.Filter:
    return nodes.Filter(value, filter_name, [], [], None, None, lineno=value.lineno)


@jinja2.pass_context  # which keeps Jinja from running it just once, as it compiles
def _counted(_: Context, iterable: Iterable[Any]) -> list[Any]:
    items = list(iterable)
    _budget.get().spend(len(items))
    return items


@jinja2.pass_context
def _timed(_: Context | None, value: Any) -> Any:
    _budget.get().check_time()
    return value


def _measured(value: Any) -> Any:
    _budget.get().check_time()
    if isinstance(value, str | list | tuple):
        _check_length(len(value))
    return value


def _check_length(length: int) -> None:
    if length > MAX_LENGTH:
        raise OverflowError(f"it builds a text or list longer than {MAX_LENGTH:,}")
