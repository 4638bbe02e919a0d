"""jinja2's immutable sandbox, with one limit on time and one on size."""

import time
from collections.abc import Mapping
from contextvars import ContextVar
from datetime import date
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_SECONDS = 10  # of CPU time, for one rendering
MAX_SIZE = 100_000_000  # characters of a text, items of a list, or bits of a power

_PLAIN = (str, int, float, list, tuple, range, set, frozenset, Mapping, date)
_deadlines: ContextVar[tuple[float, float]] = ContextVar("deadlines")


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def load(self, template: str) -> jinja2.Template:
        """Compiles `template` so that each loop iteration and each assignment checks the limits."""
        self.filters["_checked"] = jinja2.pass_context(lambda _, value: _checked(value))  # so it is not constant-folded
        tree = self.parse(template)
        for node in list(tree.find_all(nodes.Stmt)):
            if isinstance(node, nodes.For):
                node.test = node.test and _with_check(node.test)
                node.body.insert(0, nodes.ExprStmt(_with_check(nodes.Const(None))))
            elif isinstance(node, nodes.Assign):
                node.node = _with_check(node.node)
            elif isinstance(node, nodes.AssignBlock):
                node.filter = _with_check(node.filter)
        tree.set_lineno(1).set_environment(self)
        return self.from_string(tree)

    def render(self, template: jinja2.Template, variables: Mapping[str, Any]) -> str:
        _deadlines.set((time.monotonic() + MAX_SECONDS, time.thread_time() + MAX_SECONDS))
        pieces, length = [], 0
        for piece in template.generate(variables):
            pieces.append(piece)
            _check_size(length := length + len(piece))
        return "".join(pieces)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Jinja allows any public method: `save` of an image in a message, or `dict.update` on the message itself."""
        if callable(value) and not (isinstance(obj, _PLAIN) or type(obj).__module__.startswith("jinja2.")):
            return obj is dict and attr == "fromkeys"
        return super().is_safe_attribute(obj, attr, value)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _checked(super().call(context, function, *map(_checked, args), **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**" and isinstance(left, int):
            _check_size(left.bit_length() * right)
        for repeated, times in (left, right), (right, left):
            if isinstance(repeated, str | list | tuple) and isinstance(times, int):
                _check_size(len(repeated) * times)
        return super().call_binop(context, operator, left, right)


def _with_check(value: nodes.Node | None) -> nodes.Filter:
    return nodes.Filter(value, "_checked", [], [], None, None)


def _checked(value: Any) -> Any:
    wall, cpu = _deadlines.get()
    if time.monotonic() > wall and time.thread_time() > cpu:  # the wall clock is much faster to read
        raise TimeoutError(f"it takes more than {MAX_SECONDS} seconds of CPU time")
    if isinstance(value, str | list | tuple):
        _check_size(len(value))
    return value


def _check_size(size: int) -> None:
    if size > MAX_SIZE:
        raise OverflowError(f"it builds a text, list or number longer than {MAX_SIZE:,}")
