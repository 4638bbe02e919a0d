"""Signals and a closed pipe ask a run to stop. It does so between steps, where it can be saved."""

import errno
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from typing import Any, Self, TextIO

from liger_models.training.parallel import Ranks


class Interrupts(ExitStack):
    """Inside, Ctrl-C, SIGTERM, SIGHUP and a closed pipe wait for `check`, and printing never raises."""

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self.ranks = ranks
        self.received: list[int] = []
        self.cause: tuple[int, int] | None = None  # the first rank to have received a signal, and the signal
        self.raised: BaseException | None = None  # by `check`
        self.at_once = False  # after a second Ctrl-C, which does not wait

    def __enter__(self) -> Self:
        numbers = [signal.SIGINT, signal.SIGTERM]
        if os.name == "posix" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
            numbers.append(signal.SIGHUP)
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            for number in numbers:
                self.callback(signal.signal, number, signal.signal(number, self._handle))
        self.enter_context(redirect_stdout(_SafeStream(sys.stdout, self.received)))
        self.enter_context(redirect_stderr(_SafeStream(sys.stderr, self.received)))
        return self

    def _handle(self, number: int, _: object) -> None:
        if number == signal.SIGINT and number in self.received:
            self.at_once = True
            raise KeyboardInterrupt
        self.received.append(number)

    def agree(self) -> int:
        """The signal that any rank has received, or 0."""
        if self.ranks.max(len(self.received)) and not self.cause:
            own = [(self.ranks.rank, number) for number in self.received[:1]]
            self.cause = self.ranks.gather(own)[0]
        return self.cause[1] if self.cause else 0

    def check(self) -> None:
        """Raises on every rank if any has been asked to stop."""
        if number := self.agree():
            self.raised = KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
            raise self.ranks.share(self.raised)


class _SafeStream:
    """A text stream that drops what it cannot write, and adds SIGPIPE to `signals` once its reader has gone."""

    def __init__(self, stream: TextIO, signals: list[int]) -> None:
        self._stream, self._signals = stream, signals

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[..., object], *args: str) -> None:
        try:
            action(*args)
        except OSError as error:
            if error.errno == errno.EPIPE:
                self._signals.append(getattr(signal, "SIGPIPE", signal.SIGTERM))
            if error.errno in (errno.EPIPE, errno.EIO):  # or Python's last flush would change the exit status
                with open(os.devnull, "w") as nowhere:  # noqa: PTH123
                    os.dup2(nowhere.fileno(), self._stream.fileno())
