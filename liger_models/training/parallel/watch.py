"""Tells every rank how the run has ended. It goes through the ranks' store, which works while a collective is stuck."""

import os
import sys
import threading
import time
from contextlib import suppress

import torch.distributed as dist

POLL_SECONDS = 1
GRACE_SECONDS = 10  # for a rank that has heard of a failure to stop by itself
_OUTCOME, _HEARD = "outcome", "heard"


class Watch:
    """The outcome is the message of the first rank to fail, or empty. A thread on each rank waits for it."""

    def __init__(self, store: dist.Store, world_size: int) -> None:
        self.store, self.world_size = store, world_size
        self.outcome = "Rank 0, or the launcher, went away before the run had finished."  # unless it is heard
        self.ending = threading.Event()
        self.thread = threading.Thread(target=self._listen, daemon=True)
        self.thread.start()

    def end(self, outcome: str | None) -> str:
        """Returns the run's outcome, which is this `outcome` unless another came first. With None, it waits for one."""
        if outcome is not None:
            with suppress(RuntimeError):
                self.store.compare_set(_OUTCOME, "", f":{outcome}")  # an empty value would count as none
        self.ending.set()
        self.thread.join()
        if outcome is None:
            return self.outcome
        deadline = time.monotonic() + 3 * POLL_SECONDS  # the store may live in this process
        try:
            while self.store.add(_HEARD, 0) < self.world_size and time.monotonic() < deadline:
                time.sleep(0.01)
        except RuntimeError:
            return outcome
        return self.outcome

    def _listen(self) -> None:
        pause = 0.005
        try:
            while not self.store.check([_OUTCOME]):
                if self.ending.wait(0 if self.ending.is_set() else POLL_SECONDS):
                    time.sleep(pause := min(2 * pause, POLL_SECONDS))
            self.outcome = self.store.get(_OUTCOME).decode()[1:]
            self.store.add(_HEARD, 1)
        except RuntimeError:  # training needs no store, so its loss alone stops nothing
            return
        if self.outcome and not self.ending.wait(GRACE_SECONDS):
            # No exception reaches a thread that waits for a GPU. NCCL's own watchdog ends the process too, but later.
            print(f"error: {self.outcome}", file=sys.stderr, flush=True)
            os._exit(1)
