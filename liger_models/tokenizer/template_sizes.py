"""How long a text operation's result will be, found before a template runs it.

`replace`, `join` and `indent` take their operation's arguments. Those of a wrong type give 0, so that the operation
raises its own error.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

_PERCENT_FIELD = re.compile(r"%(?:%|(?:\([^()]*\))?[-#0 +]*(\*|\d*)(?:\.(\*|\d*))?)")


def replace(text: Any, old: Any = None, new: Any = None, count: Any = None, *_: Any, **__: Any) -> int:
    if not (isinstance(text, str) and isinstance(old, str) and isinstance(new, str)):
        return 0
    times = min(text.count(old), count) if isinstance(count, int) and count >= 0 else text.count(old)
    return len(text) + times * (len(new) - len(old))


def join(items: list[Any], d: Any = "", *_: Any, **__: Any) -> int:
    """Items that are not text count as empty."""
    return sum(len(item) for item in items if isinstance(item, str)) + len(str(d)) * (len(items) - 1)


def indent(text: Any, width: Any = 4, *_: Any, **__: Any) -> int:
    each = len(width) if isinstance(width, str) else width
    return len(text) + text.count("\n") * each if isinstance(text, str) and isinstance(each, int) else 0


def percent_widths(pattern: str, values: Any) -> Iterator[Any]:
    """The widths and precisions in `pattern % values`."""
    rest = iter(values if isinstance(values, tuple) else () if isinstance(values, Mapping) else (values,))
    for field in _PERCENT_FIELD.finditer(pattern):
        if field[0] != "%%":
            yield from (next(rest, 0) if part == "*" else int(part) for part in field.groups() if part)
            next(rest, None)
