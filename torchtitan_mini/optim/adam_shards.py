"""This module runs Adam on a rank's local shards, and clips or skips a step with no host sync."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchtitan_mini.optim.clipping import ClipResult
from torchtitan_mini.optim.updates import Update, gradients
from torchtitan_mini.parallel.shards import local
from torchtitan_mini.utils.compile import Compiler
from torchtitan_mini.utils.internals import optimizers as ops
from torchtitan_mini.utils.internals.compiling import allowing_graphs, with_dynamic_length


class _Settings(NamedTuple):
    eps: float
    is_decoupled: bool
    """`is_decoupled` is true for AdamW's weight decay, and false for Adam's."""


class _Batch(NamedTuple):
    tensors: list[tuple[Tensor, ...]]
    """Each parameter has a tuple of its values, its gradient, its two moments and its step count."""
    lr: Tensor | float
    weight_decay: float
    betas: tuple[float, float]


def update_on_shards(optimizer: torch.optim.Adam, one_at_a_time: bool, compiler: Compiler | None) -> Update:
    """Return the update of this optimizer.

    When compiled, it is one graph for all parameters, or with `one_at_a_time` one graph that serves any parameter.
    """
    clip_and_step = compiler(_clip_and_step) if compiler else _clip_and_step
    settings = _Settings(optimizer.defaults["eps"], isinstance(optimizer, torch.optim.AdamW))

    def operands(parameter: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
        state = optimizer.state[parameter]
        shards = [local(parameter), gradient, local(state["exp_avg"]), local(state["exp_avg_sq"])]
        if compiler and one_at_a_time:
            shards = [with_dynamic_length(shard) for shard in shards]
        return *shards, state["step"]

    @torch.no_grad()
    def update(clip: ClipResult | None) -> None:
        batches = []
        for group in optimizer.param_groups:
            rows = [operands(parameter, gradient) for parameter, gradient in gradients(group).items()]
            if rows:
                batches.append(_Batch(rows, group["lr"], group["weight_decay"], group["betas"]))
        divisor, skip = (None, None) if clip is None else (clip.divisor, clip.skip)
        if not one_at_a_time:
            clip_and_step(batches, divisor, skip, settings)
            return
        # Each weight decay and pair of betas has a graph of its own.
        with allowing_graphs(256):
            for batch in batches:
                for tensors in batch.tensors:
                    clip_and_step([batch._replace(tensors=[tensors])], divisor, skip, settings)

    return update


def _clip_and_step(batches: list[_Batch], divisor: Tensor | None, skip: Tensor | None, settings: _Settings) -> None:
    for batch in batches:
        _step(batch, divisor, skip, settings)


def _step(batch: _Batch, divisor: Tensor | None, skip: Tensor | None, settings: _Settings) -> None:
    """Apply Adam to one group.

    A skipped step uses gradients of 0, betas of 1 and a learning rate of 0, which change no bit.
    """
    values, grads, exp_avgs, exp_avg_sqs, steps = ([row[column] for row in batch.tensors] for column in range(5))
    is_skipped = steps[0].new_zeros((), dtype=torch.bool) if skip is None else skip > 0
    is_taken = (~is_skipped).float()
    lr = is_taken * batch.lr
    beta1, beta2 = batch.betas

    if torch.compiler.is_compiling():
        # These copies never reach memory, whereas a change to an input would.
        grads = [grad.clone() for grad in grads]
    if divisor is not None:
        ops.foreach_div_(grads, divisor)
    if batch.weight_decay and settings.is_decoupled:
        ops.foreach_mul_(values, 1 - lr * batch.weight_decay)
    elif batch.weight_decay:
        ops.foreach_add_(grads, values, alpha=batch.weight_decay)
    if skip is not None:
        for grad in grads:
            grad.masked_fill_(is_skipped, 0)  # No factor of 0 would remove a NaN.

    ops.foreach_mul_(exp_avgs, torch.where(is_skipped, 1.0, beta1))
    ops.foreach_add_(exp_avgs, grads, alpha=1 - beta1)
    ops.foreach_mul_(exp_avg_sqs, torch.where(is_skipped, 1.0, beta2))
    ops.foreach_addcmul_(exp_avg_sqs, grads, grads, 1 - beta2)

    # The bias corrections are those of a step that is taken, so that neither is 0.
    counts = torch.stack(steps) + 1
    roots = (1 - beta2**counts).sqrt()
    step_sizes = lr / (1 - beta1**counts)
    ops.foreach_add_(steps, [is_taken] * len(steps))

    denominators = ops.foreach_sqrt(exp_avg_sqs)
    ops.foreach_add_(denominators, (settings.eps * roots).unbind())
    # At a learning rate of 0 the denominators become infinite, and never 0 / 0.
    ops.foreach_div_(denominators, (step_sizes * roots).unbind())
    ops.foreach_addcdiv_(values, exp_avgs, denominators, -1)
