"""Ranks that outlive a test, since starting them is the main cost: gloo on the CPU, or NCCL on one shared GPU.

The `world` fixture gives two ranks of each kind, and `world_of_4` four on gloo.
"""

import faulthandler
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.training.runs import SHORT, forking, metrics, quickly, run, sentences, weights

# 13 rows leave a rank without any at the end of an epoch, and 3 to evaluate leave one with a batch fewer.
COMMON = dict(dataset=sentences(13), eval_dataset=sentences(3, seed=1), max_steps=5, save_steps=3)
# Adam turns the rounding noise in a gradient that is really 0 into a whole step, unless epsilon is far above it.
COMMON |= dict(eval_steps=3, weight_decay=0.1, adam_epsilon=1e-5)
SHARDED = dict(dp_replicate_size=1)  # which an adapter's run is not by default
ROWS_PER_STEP = 4
HANG_SECONDS = 60  # on a machine that has a core for each process
LOOPBACK = "lo" if sys.platform == "linux" else "lo0"


class World:
    """`size` processes with torchrun's variables. Unless `joined` is false, they are in a process group already."""

    def __init__(self, size, device="cpu", *, joined=True):
        self.size, self.device, self.joined = size, device, joined
        self.processes, self.pipes = [], []
        self.printed = []  # by each rank, in the last call

    def call(self, function, *args, **options):
        """Each rank's result of a module-level `function`. An error on any rank fails the test."""
        outcomes = self.outcomes(function, *args, stop_at_error=True, **options)
        if errors := [outcome for outcome in outcomes if isinstance(outcome, BaseException)]:
            pytest.fail(f"{errors[0]!r}\n{self._report()}", pytrace=False)
        return outcomes

    def outcomes(self, function, *args, stop_at_error=False, **options):
        """Each rank's result, its error, or `Exited`. A hang fails the test, with every rank's stack."""
        self.start()
        seconds = HANG_SECONDS * max(1, os.getloadavg()[0] / os.cpu_count())
        for pipe in self.pipes:
            pipe.send((seconds, pickle.dumps((function, args, options))))
        found, deadline = {}, time.monotonic() + seconds
        while waiting := [pipe for pipe in self.pipes if pipe not in found]:
            if not (ready := wait(waiting, max(deadline - time.monotonic(), 0))):
                break
            for pipe in ready:
                try:
                    found[pipe] = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    process = self.processes[self.pipes.index(pipe)]
                    process.join()
                    found[pipe] = Exited(process.exitcode)
                if stop_at_error and isinstance(found[pipe], BaseException):  # the others may be waiting for it
                    deadline = min(deadline, time.monotonic() + 2)
        if waiting:
            self._print_stacks()
        outcomes = [found.get(pipe) for pipe in self.pipes]
        self.printed = [log.read_text(errors="replace") for log in self.logs]
        failed = [type(outcome) for outcome in outcomes if isinstance(outcome, BaseException)]
        if waiting or Exited in failed or (failed and (stop_at_error or len(failed) < self.size)) or not self.joined:
            self.close()  # they may be out of step
        if waiting and not (stop_at_error and failed):
            pytest.fail(f"The ranks hung for {seconds:.0f} s.\n{self._report()}", pytrace=False)
        return outcomes

    def options(self, **options):
        """Of a run on these ranks, whose step has the rows of a step of `alone`."""
        batches = ROWS_PER_STEP * options.get("cp_size", 1) // self.size
        return self._options(batches) | options

    def run(self, model, folder, **options):
        self.call(run, model, folder, **self.options(**options))
        return folder

    def alone(self, model, folder, **options):
        """The same run in this process."""
        self.start()  # they import torch meanwhile
        run(model, folder, **self._options(ROWS_PER_STEP) | options)
        return folder

    def compare(self, model, folder, layout=(), **options):
        """Trains in `folder`/one and in `folder`/ranks, which must agree. Only the ranks get the `layout` options."""
        one = self.alone(model, folder / "one", **options)
        assert_close_runs(self.run(model, folder / "ranks", **options | dict(layout)), one)

    def start(self):
        if self.processes:
            return
        self.folder = tempfile.TemporaryDirectory()
        self.logs = [Path(self.folder.name, f"{rank}.log") for rank in range(self.size)]
        # A fork cannot use CUDA if its parent has so much as counted the GPUs.
        context = forking() if self.device == "cpu" else multiprocessing.get_context("spawn")
        variables = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=_free_port(), WORLD_SIZE=self.size, LOCAL_RANK=0)
        variables |= dict(
            GLOO_SOCKET_IFNAME=LOOPBACK, NCCL_SOCKET_IFNAME=LOOPBACK, NCCL_IB_DISABLE=1, NCCL_RAS_ENABLE=0
        )
        for rank, log in enumerate(self.logs):
            log.touch()
            ours, theirs = context.Pipe()
            # NCCL refuses two ranks on one GPU, unless they claim to be on different hosts.
            own = variables | dict(RANK=rank, NCCL_HOSTID=f"rank{rank}")
            self.processes.append(context.Process(target=_serve, args=(theirs, own, log, self.device, self.joined)))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        if self.processes:
            self.folder.cleanup()
        self.processes, self.pipes = [], []

    def _options(self, batches):
        return COMMON | dict(device=self.device, per_device_train_batch_size=1, gradient_accumulation_steps=batches)

    def _print_stacks(self):
        for process in self.processes:
            if process.is_alive():
                os.kill(process.pid, signal.SIGUSR1)
        time.sleep(1)

    def _report(self):
        return "\n".join(f"---- rank {rank} ----\n{text[-8000:]}" for rank, text in enumerate(self.printed))


class Exited(Exception):
    """A rank's process ended with the status `args[0]`."""


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _serve(pipe, variables, log, device, joined):
    os.environ.update({name: str(value) for name, value in variables.items()})
    with log.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    quickly()
    with suppress(EOFError):
        while True:
            seconds, message = pipe.recv()
            log.write_text("")
            signal.alarm(int(seconds) + 30)  # which ends a rank that hangs after pytest has gone
            try:
                if joined and not dist.is_initialized():
                    store = log.with_name("store").as_uri()
                    where = dict(init_method=store, rank=variables["RANK"], world_size=variables["WORLD_SIZE"])
                    dist.init_process_group("gloo" if device == "cpu" else "nccl", **where)
                function, args, options = pickle.loads(message)
                torch.manual_seed(0)
                outcome = pickle.dumps(function(*args, **options))
            except BaseException as error:
                traceback.print_exc()
                outcome = _pickled(error)
            signal.alarm(0)
            sys.stdout.flush()
            pipe.send_bytes(outcome)


def _pickled(error):
    try:
        pickle.loads(message := pickle.dumps(error))
    except Exception:
        return pickle.dumps(RuntimeError(repr(error)))
    return message


def assert_close_runs(folder, expected):
    """To float32's rounding, or to bfloat16's if the run was in that."""
    exact = '"dtype": "float32"' in Path(expected, "settings.json").read_text()
    # A preference task's margins are differences of sums near -40.
    tolerance = dict(rel=1e-4, abs=1e-5) if exact else dict(rel=2**-5, abs=2**-6)
    for line, expected_line in zip(metrics(folder), metrics(expected), strict=True):
        assert line.keys() == expected_line.keys()
        for name, value in expected_line.items():
            if exact or "accura" not in name:  # which jumps when two logits change places
                limits = dict(rel=1e-5 if exact else 2**-8) if name == "loss" and value > 2 else tolerance
                limits = dict(rel=tolerance["rel"]) if name == "grad_norm" else limits
                assert line[name] == pytest.approx(value, **limits), f"{name} at step {line['step']}"
    found, wanted = weights(folder), weights(expected)
    if exact:
        torch.testing.assert_close(found, wanted)
        return
    assert found.keys() == wanted.keys()
    for name, tensor in wanted.items():  # each step moves a weight by about the learning rate
        assert (found[name].float() - tensor.float()).abs().mean() < SHORT["learning_rate"] / 2, name
