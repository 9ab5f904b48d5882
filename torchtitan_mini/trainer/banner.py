"""This module writes the start of a run's log: the model, the mesh, the batch, and settings that have no effect."""

import logging
from collections.abc import Iterator

import torch

from torchtitan_mini.config.checks import idle_keys
from torchtitan_mini.config.keys import changed_keys
from torchtitan_mini.config.load import to_toml
from torchtitan_mini.config.schema import Config, ScheduleConfig
from torchtitan_mini.convert.hf_config import export_family
from torchtitan_mini.job.callbacks import idle_callback_notes
from torchtitan_mini.job.plan import PhaseRun
from torchtitan_mini.job.spec import RunSpec
from torchtitan_mini.model.contract import wildcard_layer_index
from torchtitan_mini.model.definition import ModelDefinition
from torchtitan_mini.model.families import family_of, idle_model_keys
from torchtitan_mini.model.mixers import used_mixers
from torchtitan_mini.optim.clock import TokenClock
from torchtitan_mini.optim.groups import assign_groups
from torchtitan_mini.optim.schedule import written_spans
from torchtitan_mini.runtime import device as devices
from torchtitan_mini.utils.errors import Problems, collect_problems

log = logging.getLogger(__name__)


def announce_start(config: Config) -> None:
    """Write the first line of a run's log."""
    files = f"from {config.job.config_file}, writing to {config.dump_folder}"
    log.info(f"Starting {config.job.description} {files}{unsaved_note(config)}")


def announce(job: PhaseRun, device: torch.device) -> None:
    """Describe the phase that is about to be built, and warn of settings that will not do what they seem to."""
    spec = job.spec
    config = spec.config
    dtype = devices.compute_dtype(config.training.mixed_precision_param, device)
    if config.job.print_config:
        log.info(f"Config:\n{to_toml(spec.resolved_config)}")
    log.info(_model_line(spec))
    if spec.model.freeze:
        log.info(_frozen_line(spec.model))
    degrees = " x ".join(f"{name} {degree}" for name, degree in spec.layout.mesh_degrees.items())
    if spec.layout.expert > 1:
        degrees += f", with the experts over {spec.layout.expert},"
    log.info(f"Mesh: {degrees} on {devices.name(device)}, computing in {str(dtype).removeprefix('torch.')}")
    for note in dict.fromkeys(_kernel_notes(spec, device, dtype)):
        log.info(note)
    stages = spec.stages
    if stages:
        log.info(
            f"Pipeline: {stages.schedule} on {stages.micro_batches} micro-batches. Stages have "
            f"{[len(layers) for layers in stages.layers]} layers, and run on the pipeline ranks {stages.ranks}"
        )
    if spec.document_end is not None:
        log.info(f"Conversations and texts are masked from each other. Texts end with the token {spec.document_end}")
    log.info(_batch_line(spec))
    if config.callbacks:
        log.info(f"Callbacks: {', '.join(table.name for table in config.callbacks)}")
    for note in [
        *idle_keys(spec.compiled_for(devices.capability(device)).config),
        *idle_callback_notes(config),
        *_model_notes(spec),
        *_device_notes(config, device, dtype),
        *_setting_notes(job),
        *_cuts_of_the_schedule(config.lr_scheduler, config.training.steps, spec.clock),
    ]:
        log.warning(note)


def unsaved_note(config: Config) -> str:
    """Return what the log's first and last lines add for a run that does not save."""
    return "" if config.checkpoint.enable else ". Nothing is kept of the model, since checkpoint.enable is false"


def _model_line(spec: RunSpec) -> str:
    config = spec.config
    initial_path = config.checkpoint.initial_load_path
    origin = f"from {initial_path}" if initial_path else config.model.flavor
    active = f" ({spec.model.active_parameter_count:,} active)" if spec.args.moe else ""
    return (
        f"Model: {config.model.name} {origin}, {spec.model.parameter_count:,} parameters{active}, "
        f"{spec.flops_per_token:,} FLOPs a token, {spec.args}"
    )


def _frozen_line(model: ModelDefinition) -> str:
    kinds = dict.fromkeys(wildcard_layer_index(name) for name in model.shapes if name in model.frozen)
    layers = [layer for layer in model.meta.layers if any(name.startswith(f"layers.{layer}.") for name in model.frozen)]
    where = f", where N is {', '.join(layers)}" if 0 < len(layers) < len(model.meta.layers) else ""
    return f"{model.trainable_parameter_count:,} parameters train. Frozen: {', '.join(kinds)}{where}"


def _kernel_notes(spec: RunSpec, device: torch.device, dtype: torch.dtype) -> Iterator[str]:
    for model in spec.models:
        for mixer in used_mixers(model.args):
            note = mixer.kernel_note(model.args, spec.config.model, device, dtype)
            if note:
                yield note


def _batch_line(spec: RunSpec) -> str:
    training = spec.config.training
    return (
        f"Batch: local {training.local_batch_size} x data-parallel {spec.layout.data_parallel} x accumulation "
        f"{spec.accumulation} = {spec.global_batch_size} sequences of {training.seq_len}, or "
        f"{spec.tokens_per_step:,} tokens a step, for {training.steps:,} steps"
    )


def _model_notes(spec: RunSpec) -> Iterator[str]:
    """Yield the ways in which the model differs from what transformers or torchtitan would make of its keys."""
    config = spec.config.model
    args = spec.args
    family = family_of(config.name)
    if spec.teacher and spec.teacher.args.linear_attention:  # The teacher reads this key too.
        config = config.model_copy(update={"linear_attention_backend": "auto"})
    yield from idle_model_keys(config, args, is_imported=bool(spec.config.checkpoint.initial_load_path))
    yield from _weight_decay_notes(spec)
    if not config.class_name:
        problems: Problems = []
        exported = collect_problems(problems, export_family, args, family)
        if not exported:
            yield f"This model trains, but `export` will refuse it: {problems[0]}"
        elif exported.model_type != family.model_type:
            yield f"With these switches, an export is transformers' {exported.model_type}, not {family.model_type}"
    if args.pad_token_id >= 0:
        yield (
            f"As in transformers, the embedding of token {args.pad_token_id} gets no gradient as an input, since it is "
            "the padding. To train it, set model.pad_token_id = -1"
        )
    if args.moe and config.name in ("qwen3", "deepseek_v3"):
        balancing = args.moe.aux_loss_coeff, args.moe.router_z_loss_coeff, args.moe.load_balance_coeff
        if balancing != (0, 0, 0.001):
            yield (
                "The experts are balanced by model.moe.aux_loss_coeff {:g}, router_z_loss_coeff {:g} and "
                "load_balance_coeff {:g}. torchtitan has a bias of 0.001 alone".format(*balancing)
            )
    if config.name == "deepseek_v3" and config.flavor != "debugmodel" and not config.document_masking:
        yield "torchtitan masks documents from each other in this flavor. For the same, set model.document_masking"


def _weight_decay_notes(spec: RunSpec) -> Iterator[str]:
    """Yield a line if weight decay acts on parameters that a mixer wants to be left out of it."""
    leaves = tuple(f".{leaf}" for mixer in used_mixers(spec.args) for leaf in mixer.harmed_by_weight_decay)
    if not leaves:
        return
    model = spec.model
    config = spec.config.optimizer
    groups = assign_groups(model.meta, model.roles, config)
    decayed = {parameter for group in groups if group.weight_decay for parameter in group.parameters}
    names = [name for name, weight in model.meta.named_parameters() if weight in decayed and name.endswith(leaves)]
    if not names:
        return
    harmed = list(dict.fromkeys(name.rpartition(".")[2] for name in names))
    advice = f'start optimizer.param_groups with {{pattern = "{"|".join(harmed)}", weight_decay = 0}}'
    # A new first group would lose the learning rate of the role's group, and might leave that group empty.
    for role in {model.roles[name] for name in names} & {group.role for group in config.param_groups}:
        advice = f"set weight_decay = 0 in the group of role {role}, and put it before any pattern that matches them"
    yield (
        f"Weight decay acts on {' and '.join(harmed)}, and over a long run changes how long a layer remembers. "
        f"To prevent that, {advice}"
    )


def _device_notes(config: Config, device: torch.device, dtype: torch.dtype) -> Iterator[str]:
    """Yield the settings that are slow or have no effect on this device."""
    if dtype == torch.bfloat16 and not devices.has_bfloat16(device):
        yield f"This {devices.name(device)} only emulates bfloat16: a step can take 10 to 100 times float32's time"
    if devices.is_gpu(device):
        return
    if config.training.enable_cpu_offload:
        yield "training.enable_cpu_offload saves nothing without a GPU"
    if config.checkpoint.async_mode == "async_with_pinned_mem":
        yield "checkpoint.async_mode: without a GPU nothing is pinned, so this is the same as async"
    recorder_keys = [key for key in changed_keys(config) if key.startswith(("comm.trace_", "comm.save_"))]
    if recorder_keys:
        yield f"No effect without a GPU, as the flight recorder is NCCL's: {', '.join(recorder_keys)}"


def _setting_notes(job: PhaseRun) -> Iterator[str]:
    """Yield the settings that have no effect with this layout, model or data."""
    config = job.spec.config
    is_unshared = job.spec.layout.data_parallel * job.spec.layout.context == 1
    if config.training.mixed_precision_reduce == "bfloat16" and is_unshared:
        yield "training.mixed_precision_reduce: no two ranks share weights, so this only rounds gradients to bfloat16"

    checkpointing = config.activation_checkpoint
    option = checkpointing.selective_ac_option
    layers = job.spec.args.n_layers
    is_written = "selective_ac_option" in checkpointing.model_fields_set
    if is_written and checkpointing.mode == "selective" and option != "op" and int(option) > layers:
        yield f"Nothing is recomputed: activation_checkpoint.selective_ac_option is above the model's {layers} layers"

    if job.tokenizer is None:
        unread = []
        if config.model.tokenizer_path is not None:
            unread.append("model.tokenizer_path")
        if config.model.eos_id is not None and not config.model.document_masking:
            unread.append("model.eos_id")
        if unread:
            yield f"No effect while all data is token files: {', '.join(unread)}"

    has_dashboard = config.metrics.enable_tensorboard or config.metrics.enable_wandb
    if config.metrics.layer_freq and not (has_dashboard or config.callbacks):
        yield "No effect while metrics.enable_tensorboard is false: metrics.layer_freq"


def _cuts_of_the_schedule(schedule: ScheduleConfig, steps: int, clock: TokenClock) -> Iterator[str]:
    """Yield a line if the warm-up or the decay is longer than the schedule has room for."""
    total, warmup, decay = written_spans(schedule, steps, clock)
    unit = "tokens" if schedule.follows_tokens else "steps"
    values = schedule.model_dump(exclude_none=True)
    if warmup > total:
        key = "warmup_tokens" if "warmup_tokens" in values else "warmup_steps"
        yield f"lr_scheduler.{key} {values[key]} is cut to the schedule's {total} {unit}"
    elif decay > total - warmup:
        for key in values.keys() & {"decay_ratio", "decay_steps", "decay_tokens"}:
            yield f"lr_scheduler.{key} {values[key]} is cut to the {unit} that the warm-up leaves"
