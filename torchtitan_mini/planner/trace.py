"""This module runs the real build and the real step of one rank on fake tensors, as a given GPU would."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan_mini.build import build
from torchtitan_mini.config.schema import CompileConfig, Config
from torchtitan_mini.job.callbacks import declared_weight_copies
from torchtitan_mini.job.spec import RunSpec
from torchtitan_mini.model.masks import attention_mask
from torchtitan_mini.model.mixers import used_mixers
from torchtitan_mini.objectives.load import load_objective
from torchtitan_mini.parallel.expert import rows_for_each_rank
from torchtitan_mini.parallel.shards import local
from torchtitan_mini.planner.fake import CPU, fake_tensors, note_work
from torchtitan_mini.planner.ledger import CALL, WAIT, Recorder
from torchtitan_mini.planner.operators import product
from torchtitan_mini.planner.tracker import GRADIENTS, OPTIMIZER, WEIGHTS, MemoryTracker, Usage
from torchtitan_mini.runtime import device as devices
from torchtitan_mini.runtime.device import Card
from torchtitan_mini.trainer.callbacks.layer_stats import LayerStatistics
from torchtitan_mini.utils.internals.compiling import with_dynamic_rows
from torchtitan_mini.utils.internals.overriding import overridden
from torchtitan_mini.utils.stand_ins import standing_in

# Under expert parallelism, a plan assumes that a rank's experts get this multiple of the mean load in every layer.
IMBALANCE = 1.5


def trace(spec: RunSpec, card: Card, recorder: Recorder | None = None) -> list[tuple[str, Usage]]:
    """Return the peak memory in each phase of a step, for the rank of the enclosing `fake_group`.

    `recorder` receives the work of that step.
    """
    spec = spec.compiled_for(card.capability)
    tracker = MemoryTracker()
    recorder = recorder or Recorder()
    training = spec.config.training

    def label_state(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        state = [value for entry in optimizer.state.values() for value in entry.values() if isinstance(value, Tensor)]
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        for kind, tensors in {WEIGHTS: parameters, GRADIENTS: gradients, OPTIMIZER: state}.items():
            tracker.label(map(local, tensors), kind, can_be_offloaded=True)

    with ExitStack() as stack:
        gc.disable()  # The collector is off as in a real run, where a tensor in a reference cycle outlives the step.
        stack.callback(gc.enable)
        stack.enter_context(standing_in(_stand_ins(spec, card)))
        if card.is_gpu:
            stack.enter_context(overridden(F, "rms_norm", _like_fused_norm))
        stack.enter_context(fake_tensors(tracker, recorder))
        step = build(replace(spec, config=_as_traced(spec.config, card)), CPU)
        if step.model.teacher:
            tracker.label(map(local, step.model.teacher.parameters()), WEIGHTS)
        frozen = (local(weight) for weight in step.model.module.parameters() if not weight.requires_grad)
        tracker.label(frozen, WEIGHTS, can_be_offloaded=True)
        for optimizer in step.schedule.optimizers.members:
            optimizer.register_step_pre_hook(label_state)
        callback_state = _callback_state(step.model.module, declared_weight_copies(spec.config))
        tracker.label(callback_state, OPTIMIZER, can_be_offloaded=True)
        vars(step)["forward_backward"] = partial(_in_its_part, step.forward_backward, recorder)
        # A further pass only repeats the second, which finds the gradients of the first.
        passes = min(spec.accumulation, 2)
        tokens = torch.zeros(2 * passes, training.local_batch_size, training.seq_len, dtype=torch.int64, device=CPU)
        micro_batches = list(zip(tokens[:passes], tokens[passes:], strict=True))
        # An optimizer from elsewhere makes its state in the first update, so only later steps run beside it.
        if ":" in spec.config.optimizer.name:
            step(1, micro_batches)
        # A step that measures its layers needs most memory, and is too rare to count for the time.
        if spec.config.metrics.layer_freq:
            LayerStatistics(step, spec.model).measure(partial(step, 1, micro_batches))
        recorder.start_step()
        step(1, micro_batches)
        return tracker.peaks(offload=training.enable_cpu_offload and card.is_gpu)


def _callback_state(module: torch.nn.Module, weight_copies: float) -> list[Tensor]:
    """Return tensors of the size that the callbacks declare for their state. The callbacks themselves are not run."""
    shards = [local(parameter) for parameter in module.parameters()] if weight_copies else []
    return [shard.new_empty(round(weight_copies * shard.numel())) for shard in shards]


def _stand_ins(spec: RunSpec, card: Card) -> dict[Callable[..., Any], Callable[..., Any]]:
    """Return a stand-in for each function that needs real values, or that runs differently on the GPU than here."""
    objective = load_objective(spec.config.objective)  # The objective's constructor may read files into real tensors.
    stand_ins: dict[Callable[..., Any], Callable[..., Any]] = {
        load_objective: lambda config: objective,
        devices.local_device: lambda: CPU,
        rows_for_each_rank: _uneven_rows,
        with_dynamic_rows: lambda tensor: tensor,
    }
    if card.is_gpu:
        chunk = devices.logits_per_chunk(torch.device("cuda"))
        stand_ins[devices.logits_per_chunk] = lambda device: chunk
        stand_ins[devices.add_product] = _like_cublas
        stand_ins[devices.norms] = devices.fused_norms
        stand_ins[attention_mask] = lambda *_: None
        for model in spec.models:
            for mixer in used_mixers(model.args):
                stand_ins |= mixer.gpu_stand_ins()
    return stand_ins


def _in_its_part(
    forward_backward: Any, recorder: Recorder, inputs: Tensor, labels: Tensor, divisor: Tensor, is_last: bool
) -> Tensor:
    recorder.part = "last pass" if is_last else "first pass"
    loss = forward_backward(inputs, labels, divisor, is_last=is_last)
    recorder.part = "update"
    return loss


def left_out(spec: RunSpec, card: Card) -> Iterator[str]:
    """Yield a note for each feature of this run that the trace leaves out or simplifies."""
    config = spec.compiled_for(card.capability).config
    if spec.layout.expert > 1:
        yield f"experts: this allows for an imbalance of {IMBALANCE:g} x the mean load on a rank, in every layer."
    elif spec.args.moe:
        yield "experts: without expert parallelism, no imbalance of their loads changes the memory."
    if config.compile.enable and config.compile.backend != "inductor":
        yield f"compile.backend: {config.compile.backend} is traced eagerly, so what it saves is not counted."
    elif config.compile.backend_for("optimizer") and config.optimizer.implementation != "fused":
        yield "compile: the update is traced eagerly, with temporary tensors that a compiled one does not need."
    if config.callbacks:
        yield (
            f"callbacks: their state counts as optimizer state, at {declared_weight_copies(config):g} x the weights "
            "that their weight_copies declare. Their time and other memory are not counted."
        )
    if config.model.converters:
        yield "float8: the memory is that of plain layers, without the float8 copies of tensors or their scales."
    if config.parallelism.enable_async_tensor_parallel:
        yield "async tensor parallelism: its workspace of symmetric memory is not counted."
    if card.is_gpu and config.model.document_masking:
        yield "document masking: traced as causal attention, without the block mask or the time that it saves."
    if card.is_gpu:
        yield from _kernel_notes(spec, card)
    if card.is_gpu and spec.args.sliding_window:
        yield "sliding windows: the memory of FlexAttention's block mask is not counted."
    if card.is_gpu and config.training.mixed_precision_param == "float32":
        yield "float32: the copies of shared KV heads that a GPU's attention needs are not counted."


def _kernel_notes(spec: RunSpec, card: Card) -> Iterator[str]:
    """Say which kernels the mixers are planned with, since the packages on this machine may decide that."""
    dtype = devices.compute_dtype(_as_traced(spec.config, card).training.mixed_precision_param, CPU)
    notes = []
    for model in spec.models:
        for mixer in used_mixers(model.args):
            with standing_in(mixer.gpu_stand_ins()):
                notes.append(mixer.kernel_note(model.args, spec.config.model, CPU, dtype))
    yield from (f"kernels: {note}." for note in dict.fromkeys(notes) if note)


def _as_traced(config: Config, card: Card) -> Config:
    is_bfloat16 = (card.capability or (0, 0)) >= (8, 0) and config.training.mixed_precision_param == "auto"
    values = {
        "model.converters": [],
        "parallelism.enable_async_tensor_parallel": False,
        "training": {"mixed_precision_param": "bfloat16"} if is_bfloat16 else {},
    }
    # A trace's back end is a function. No config may hold one, so this change bypasses the schema.
    compile_config = config.compile.model_copy(update=_as_compiled(config.compile))
    return config.with_values(values, "derived").model_copy(update={"compile": compile_config})


def _as_compiled(config: CompileConfig) -> dict[str, Any]:
    if not (config.enable and config.backend == "inductor"):
        return {"enable": False}
    # The compiler takes a second to import, so only a compiled plan imports it.
    from torchtitan_mini.planner.compiled import like_inductor

    return {"backend": like_inductor, "components": [name for name in config.components if name != "optimizer"]}


def _uneven_rows(routing: Any, arriving: Tensor) -> list[list[int]]:
    """Return the rows that this rank sends to each expert-parallel rank and receives from each, with the imbalance."""
    note_work(WAIT)
    ranks = len(arriving)
    rows = len(routing.order)
    sent = [len(range(rank, rows, ranks)) for rank in range(ranks)]
    received = [round(IMBALANCE * rows / ranks)] * ranks
    return [sent, received]


def _like_cublas(total: Tensor | None, left: Tensor, right: Tensor, add: Any) -> Tensor:
    """Stand in for cuBLAS, which accumulates a matmul into float32 with no temporary tensor."""
    sums = 4 * len(left) * right.shape[1]
    note_work(CALL, product(left, right, sums if total is None else 2 * sums))
    return left.new_empty(len(left), right.shape[1], dtype=torch.float32) if total is None else total


def _like_fused_norm(x: Tensor, shape: Any, weight: Tensor | None = None, eps: Any = None) -> Tensor:
    """Stand in for a GPU's RMSNorm, which saves only its inputs. The CPU's also saves float32 intermediates."""
    if torch.compiler.is_compiling():
        return torch.rms_norm(x, shape, weight, eps)
    return x * (x if weight is None else weight)
