"""One rank fails, is signalled or has a slow disk, and the others follow it."""

import os
import signal
import time
from contextlib import closing
from dataclasses import replace
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from liger_models.data import Loader
from liger_models.export import Export
from liger_models.training import evaluation
from liger_models.training.output import checkpoint, reporting
from liger_models.training.parallel import Layout, join_ranks, watch
from liger_models.weights import writing
from tests.training.runs import assert_same_run, before_step, run
from tests.training.world import Exited, World, assert_close_runs

SHORT = dict(max_steps=3, save_steps=2, eval_dataset=None, eval_steps=0.25)


def run_with(fault, rank, *args, **options):
    """`fault(patch)` sets up what happens on that `rank` alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(watch, "GRACE_SECONDS", 2)
        if rank == int(os.environ["RANK"]):
            fault(patch)
        run(*args, **options)


def failing(patch, owner, name, error, after=0):
    real, calls = getattr(owner, name), []

    def method(*args, **options):
        calls.append(None)
        if len(calls) > after:
            raise error
        return real(*args, **options)

    patch.setattr(owner, name, method)


def terminated(patch):
    before_step(patch, 1, lambda _: signal.raise_signal(signal.SIGTERM))


def test_a_signal_to_one_rank_saves_all_and_the_run_resumes(world, pretrained, tmp_path):
    base, options = pretrained("hunyuan_moe"), SHORT | dict(dtype="bfloat16", low_memory=True)  # its router is fp32
    outcomes = world.outcomes(run_with, terminated, 1, base, tmp_path / "stopped", **world.options(**options))
    assert [outcome.args for outcome in outcomes] == [(128 + signal.SIGTERM,)] * 2
    assert "Rank 1 received SIGTERM" in world.printed[0] and "To go on from step 1" in world.printed[0]
    resumed = world.run(base, tmp_path / "stopped", resume_from_checkpoint=True, **options)
    compare = assert_same_run if world.device == "cpu" else assert_close_runs  # a GPU adds in no fixed order
    compare(resumed, world.run(base, tmp_path / "whole", **options))


def bad_data(patch):
    failing(patch, Loader, "_build", OSError("it went wrong here"), after=1)


def bad_logger(patch):
    failing(patch, reporting.Reporter, "log_training", RuntimeError("it went wrong here"))


@pytest.mark.parametrize(("fault", "rank"), [(bad_data, 1), (bad_logger, 0)])
def test_an_error_between_steps_saves_all(fault, rank, gloo, pretrained, tmp_path):
    outcomes = gloo.outcomes(run_with, fault, rank, pretrained("llama"), tmp_path, **gloo.options(**SHORT))
    assert all("it went wrong here" in str(outcome) for outcome in outcomes)
    assert f"Rank {rank} failed" in str(outcomes[1 - rank])
    assert checkpoint.read_resumable(tmp_path / "checkpoint-1")["step"] == 1


def full_disk(patch):
    failing(patch, writing, "write_tensors", OSError("No space left on device"))


@pytest.mark.parametrize("copies", [1, 2])
def test_a_save_that_fails_on_rank_0_fails_on_all(copies, gloo, pretrained, tmp_path):
    options = gloo.options(dp_replicate_size=copies, **SHORT)
    outcomes = gloo.outcomes(run_with, full_disk, 0, pretrained("llama"), tmp_path, **options)
    assert all(isinstance(outcome, OSError) and "No space left" in str(outcome) for outcome in outcomes)


def test_a_folder_that_is_refused_is_refused_on_all(gloo, pretrained):
    outcomes = gloo.outcomes(run, pretrained("llama"), pretrained("gemma3"), **gloo.options())
    assert all(isinstance(outcome, FileExistsError) for outcome in outcomes)


def broken_step(patch):
    def fail(*_):
        raise RuntimeError("only here")

    before_step(patch, 3, lambda model: model.blocks()[-1].register_forward_hook(fail))


def test_an_error_inside_a_step_stops_the_rank_that_waits_for_it(world, pretrained, tmp_path):
    other, own = world.outcomes(run_with, broken_step, 1, pretrained("llama"), tmp_path, **world.options(**SHORT))
    assert str(own) == "only here" and "To go on from step 2" in world.printed[1]
    assert isinstance(other, Exited) and other.args == (1,)
    assert "error: Rank 1 failed: RuntimeError('only here')" in world.printed[0]
    assert list(checkpoint.checkpoints(tmp_path)) == [2]


def broken_evaluation(patch):
    failing(patch, evaluation, "add_metrics", RuntimeError("only here"))


@pytest.mark.parametrize("fault", [broken_step, pytest.param(broken_evaluation, marks=pytest.mark.slow)])
def test_whole_copies_save_after_an_error_inside_a_pass(fault, gloo, pretrained, tmp_path):
    options = gloo.options(lora_r=2, max_steps=3, eval_steps=2, save_steps=0)
    outcomes = gloo.outcomes(run_with, fault, 1, pretrained("llama"), tmp_path, **options)
    assert list(map(str, outcomes)) == ["Rank 1 failed: RuntimeError('only here')", "only here"]
    assert checkpoint.read_resumable(tmp_path / "checkpoint-2")["step"] == 2


def run_on_a_slow_disk(base, folder, **options):
    """Returns, for each file of weights, its size and how many more gathers rank 1 had begun than rank 0."""
    gather, write, files = writing.gathered, writing.write_tensors, []
    counts = [folder.with_name(f"gathers-{rank}") for rank in range(2)]

    def gathered(tensor):
        with counts[dist.get_rank()].open("a") as file:
            file.write(".")
        return gather(tensor)

    def write_tensors(path, tensors):
        time.sleep(0.1)
        files.append((sum(x.nbytes for x in tensors.values()), len(counts[1].read_text()) - len(counts[0].read_text())))
        write(path, tensors)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writing, "gathered", gathered)
        patch.setattr(writing, "write_tensors", write_tensors)
        patch.setattr(checkpoint, "FILE_BYTES", 2**18)
        run(base, folder, **options)
    return files


def test_no_collective_waits_for_the_disk_and_rank_0_holds_one_file(world, pretrained, tmp_path):
    options = world.options(**SHORT | dict(max_steps=2))
    *files, export = world.call(run_on_a_slow_disk, pretrained("llama"), tmp_path / "run", **options)[0]
    assert len(files) > 2 and all(size <= 2**18 and ahead == 0 for size, ahead in files) and export[1] == 0


def merging_alone(patch):
    def write(*_):
        raise OSError(f"no room; in a group: {dist.is_initialized()}")

    patch.setattr(Export, "write", write)


def test_a_launched_run_merges_after_leaving_the_group_and_all_hear_how_it_ends(world, pretrained, tmp_path):
    options = world.options(lora_r=2, merge_lora=True, dp_replicate_size=1, **SHORT)
    with closing(World(2, world.device, joined=False)) as launched:
        outcomes = launched.outcomes(run_with, merging_alone, 0, pretrained("llama"), tmp_path, **options)
    assert list(map(str, outcomes)) == ["no room; in a group: False", "Rank 0 failed: no room; in a group: False"]


def timeouts():
    with join_ranks("cpu", ddp_timeout=777) as ranks:
        groups = [dist.group.WORLD, *replace(ranks, layout=Layout(2, 1)).mesh("dp_replicate", "fsdp").get_all_groups()]
        return [group._get_backend(torch.device("cpu")).options._timeout for group in (ranks.hosts, *groups)]


def test_ddp_timeout_limits_every_collective_but_those_that_wait_for_a_disk():
    with closing(World(2, joined=False)) as launched:
        hosts, *others = launched.call(timeouts)[0]
    assert hosts > timedelta(days=7) and set(others) == {timedelta(seconds=777)}


def join_again_and_again(port):
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", MASTER_PORT=str(port))
    for turn in range(5):
        time.sleep(0.2 * (turn % 2 == int(os.environ["RANK"])))  # the first to come must wait for the other's address
        with join_ranks("cpu", ddp_timeout=30) as ranks:
            total = ranks.sum(torch.tensor(turn))
    return int(total)


def test_a_script_joins_for_several_runs_through_the_launchers_store():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    with closing(World(2, joined=False)) as launched:
        assert launched.call(join_again_and_again, store.port) == [8, 8]


def join_over(interface):
    os.environ["GLOO_SOCKET_IFNAME"] = interface
    with join_ranks("cpu"):
        pass


def test_where_gloo_cannot_connect_the_error_names_its_variable():
    with closing(World(1, joined=False)) as launched:
        (error,) = launched.outcomes(join_over, "absent0")
    assert isinstance(error, ConnectionError) and "set GLOO_SOCKET_IFNAME" in str(error)
