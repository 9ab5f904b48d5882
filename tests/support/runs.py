"""This module has runs that save, faults to inject into them, and optimizers as users write them."""

import io
import os
import resource
import shutil
import signal
from contextlib import ExitStack, nullcontext, redirect_stdout
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch

from support.plain import TINY, plan_for
from support.ranks import flags, metrics, on_ranks
from torchtitan_mini import Callback
from torchtitan_mini.checkpoint.drafts import HashedFile
from torchtitan_mini.checkpoint.reading import open_checkpoint
from torchtitan_mini.cli import rank as rank_program
from torchtitan_mini.job.prepare import prepare
from torchtitan_mini.launch.phases import NEXT_PHASE
from torchtitan_mini.parallel.shards import local
from torchtitan_mini.runtime.inherited import STARTS_VARIABLE
from torchtitan_mini.trainer import trainer
from torchtitan_mini.utils.console import start_logging


def contents(folder):
    """Return the bytes and the time of all that is in a folder, to show that nothing has changed it."""
    return {path: (path.is_file() and path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}


def write_tokens(path, count=4000, seed=0):
    np.save(path, np.random.default_rng(seed).geometric(0.1, count).clip(max=256).astype(np.uint16))
    return path


def saving_run(folder, tokens=4000):
    return TINY | {
        "job.dump_folder": folder / "run",
        "training.dataset_path": write_tokens(folder / "tokens.npy", tokens),
        "training.local_batch_size": 4,
        "training.global_batch_size": 8,
        "training.steps": 6,
        "optimizer.lr": 0.003,
        "metrics.enable_tensorboard": False,
        "checkpoint.enable": True,
        "checkpoint.interval": 2,
    }


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """Return the settings of a finished run of 6 steps, saved at 2, 4 and 6. Tests must not change its folder."""
    settings = saving_run(tmp_path_factory.mktemp("unbroken"))
    run(settings)
    return settings


def copy_of(settings, tmp_path, up_to=6):
    """Copy a run to another folder, as if it had been killed before the saves after step `up_to`."""
    folder = shutil.copytree(settings["job.dump_folder"], tmp_path / "copy")
    for step in steps_saved(settings):
        if step > up_to:
            shutil.rmtree(folder / "checkpoint" / f"step-{step}")
    return settings | {"job.dump_folder": folder}


def without(settings, *keys):
    return {key: value for key, value in settings.items() if key not in keys}


def step_folder(settings, step):
    return settings["job.dump_folder"] / "checkpoint" / f"step-{step}"


def steps_saved(settings):
    return sorted(int(path.name[5:]) for path in settings["job.dump_folder"].glob("checkpoint/step-*"))


def curve(settings, key="loss"):
    return [line[key] for line in metrics(settings["job.dump_folder"], key)]


def tensors(settings, step):
    """Return the weights and the optimizer state, as torch's own reader gives them."""
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    file = io.BytesIO()
    dcp_to_torch_save(step_folder(settings, step), file)
    return torch.load(io.BytesIO(file.getvalue()))


def manifest(settings, step):
    return open_checkpoint(step_folder(settings, step)).manifest


def assert_same_tensors(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def check_at_launch(settings, ranks=1):
    """Do what the launcher does before it starts a rank."""
    plan, _ = prepare(plan_for(settings, ranks))
    return plan.current


def run(settings, *faults, ranks=1, status=0):
    """Run all phases of the trainer, with each fault's context around it on every rank. Return rank 0's log."""
    logs = []
    while True:
        outcomes = on_ranks(ranks, _run, flags(settings), faults, len(logs))
        statuses = [found for found, _ in outcomes]
        logs.append(outcomes[0][1])
        if statuses != [NEXT_PHASE] * ranks:
            assert statuses == [status] * ranks
            return "".join(logs)


def run_until(step, settings, *faults, ranks=1):
    return run(settings, partial(signal_in_step, step), *faults, ranks=ranks, status=128 + signal.SIGTERM)


def _run(argv, faults, earlier_starts):
    if earlier_starts:
        os.environ[STARTS_VARIABLE] = str(earlier_starts)
    with ExitStack() as stack, redirect_stdout(io.StringIO()) as output:
        start_logging()
        for fault in faults:
            stack.enter_context(fault())
        return rank_program.run_phase(argv), output.getvalue()


def with_callback(callback):
    """Add a callback that the config does not name, so that a run with a fault has the config of one without."""
    built_in = trainer.built_in_callbacks
    return mock.patch.object(trainer, "built_in_callbacks", lambda *arguments: [*built_in(*arguments), callback])


def before_each_step(action):
    """Call `action(run, step)` as each step begins."""

    class BeforeEachStep(Callback):
        def around_step(self, run):
            action(run, run.step)
            return nullcontext()

    return with_callback(BeforeEachStep())


def is_last_rank():
    return int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1


def signal_in_step(at, number=signal.SIGTERM):
    return before_each_step(lambda _, step: step == at and is_last_rank() and os.kill(os.getpid(), number))


def killed_while_saving_step(step, after_bytes=50_000):
    write = HashedFile.write

    def write_then_die(file, data):
        if f"step-{step}" in str(file.name) and file.size > after_bytes:
            os.kill(os.getpid(), signal.SIGKILL)
        return write(file, data)

    return mock.patch.object(HashedFile, "write", write_then_die)


def disk_fills_in_step(at, size=20_000):
    """From step `at` on, have the kernel limit the last rank's files to `size` bytes."""
    limit = resource.RLIMIT_FSIZE, (size, size)
    return before_each_step(lambda _, step: step == at and is_last_rank() and resource.setrlimit(*limit))


def put_nan_into_a_gradient(parameters):
    local(next(iter(parameters.values())).grad).view(-1)[0] = torch.nan


def nan_gradient_in_steps(*steps):
    """Put a NaN into one element of the last rank's shard of a gradient. The loss stays finite."""

    class Poison(Callback):
        def before_update(self, run):
            if run.step in steps and is_last_rank():
                put_nan_into_a_gradient(run.parameters)

    return with_callback(Poison())


class Homemade(torch.optim.Optimizer):
    """This optimizer makes its state in the first step and works on local shards.

    It counts in plain numbers in three places.
    """

    def __init__(self, groups, keeps="nothing"):
        super().__init__(groups, {"calls": 0})
        self.keeps = keeps

    @torch.no_grad()
    def step(self):
        self.state["all calls"] = self.state.get("all calls", 0) + 1
        for group in self.param_groups:
            group["calls"] += 1
            for parameter in group["params"]:
                gradient = parameter.grad.to_local()
                state = self.state[parameter]
                older, newer = state.get("past", (gradient * 0, gradient * 0))
                scale = state.get("scale", 1.0)
                state.update(past=(newer, gradient.clone()), scale=scale * 0.9)
                state["kept"] = {"nothing": None, "own norm": gradient.norm(), "object": object()}[self.keeps]
                lr = group["lr"] * scale * (10 + group["calls"] + self.state["all calls"])
                parameter.to_local().sub_(lr * (gradient + older + newer))


class Factored(torch.optim.Optimizer):
    """This optimizer keeps DTensors that are not laid out as their parameter: a number for each row and column."""

    def __init__(self, groups):
        super().__init__(groups, {})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter]
                squares = parameter.grad.square()
                for name, dim in (("rows", -1), ("columns", 0)):
                    new = squares.sum(dim, keepdim=True)
                    state[name] = state[name] + new if name in state else new
                parameter.sub_(group["lr"] * parameter.grad / (state["rows"] + state["columns"] + 1e-6).sqrt())
