"""The training loop."""

import gc
import logging
from contextlib import ExitStack, closing

import numpy as np
import torch
import torch.distributed as dist

from torchtitan_mini import device as devices
from torchtitan_mini.build import build
from torchtitan_mini.errors import UserError
from torchtitan_mini.metrics.history import History
from torchtitan_mini.metrics.meter import Meter
from torchtitan_mini.metrics.profiling import profiling
from torchtitan_mini.metrics.recorder import Recorder
from torchtitan_mini.model.llama import meta_llama
from torchtitan_mini.model.size import flops_per_token
from torchtitan_mini.parallel.mesh import data_rank, set_timeout
from torchtitan_mini.plan import Plan
from torchtitan_mini.preflight import Job
from torchtitan_mini.startup import announce, resolved_toml
from torchtitan_mini.step import MicroBatch
from torchtitan_mini.validation import validation_loss

log = logging.getLogger(__name__)


def train(job: Job, device: torch.device) -> None:
    plan, config, training = job.plan, job.plan.config, job.plan.config.training
    announce(job, device)
    train_step = build(plan, device)
    model, history = train_step.model, History()
    with ExitStack() as stack:
        data = stack.enter_context(closing(job.training_data(data_rank(model.mesh))))
        held_out = job.validation_data(data_rank(model.mesh))
        for line in data.describe():
            log.info(line)
        recorder = Recorder(plan.dump_folder, config.metrics, resolved_toml(plan), writes_files=dist.get_rank() == 0)
        stack.callback(recorder.close)
        profile = stack.enter_context(profiling(config.profiling, plan.dump_folder, steps_done=0))
        gc.disable()
        stack.callback(gc.enable)
        meter = _meter(plan, device)

        for step in range(1, training.steps + 1):
            with meter.waiting_for_data():
                batch = micro_batches(data.next_batch(), training.local_batch_size, device)
            result = train_step(step, batch)
            history.add(result, plan.tokens_per_step)
            if step == 1 or step % config.metrics.log_freq == 0 or step == training.steps:
                recorder.training(meter.report(step, result.lr, history, data.epochs()))
                _require_finite(history, plan, step)
            if held_out and step % config.validation.freq == 0:
                history.settle()
                with meter.paused():
                    rows = training.local_batch_size
                    recorder.validation(step, validation_loss(model, held_out.batches(rows), rows, training.seq_len))
            if step == 1:
                set_timeout(model.mesh, config.comm.train_timeout_seconds)
            if step % training.gc_freq == 0:
                gc.collect(1)
            profile(step)
    log.info("Training completed")


def micro_batches(sequences: np.ndarray, rows: int, device: torch.device) -> list[MicroBatch]:
    tokens = devices.upload(torch.from_numpy(sequences), device)
    return [(part[:, :-1].contiguous(), part[:, 1:].contiguous()) for part in tokens.split(rows)]


def _meter(plan: Plan, device: torch.device) -> Meter:
    config = plan.config
    return Meter(
        device,
        flops_per_token(meta_llama(plan.shape), config.training.seq_len),
        config.metrics.peak_tflops or devices.peak_tflops(devices.name(device)),
        plan.tokens_per_step / plan.layout.world_size,
        config.training.steps,
    )


def _require_finite(history: History, plan: Plan, step: int) -> None:
    history.settle()
    if history.longest_skip and plan.config.optimizer.early_step_in_backward:
        raise UserError(
            f"By step {step} a loss or gradient was not finite, and optimizer.early_step_in_backward cannot skip a step"
        )
    if history.longest_skip >= plan.config.training.max_skipped_steps:
        raise UserError(
            f"By step {step}, {history.longest_skip} steps in a row had a loss or gradient that is not finite "
            "(training.max_skipped_steps). Lower optimizer.lr, or jump over the data with training.skip_sequences"
        )
