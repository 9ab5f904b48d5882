"""This module checks combinations of keys: those that contradict each other, and those that have no effect."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torchtitan_mini.config.keys import all_keys, changed_keys, flatten
from torchtitan_mini.config.schema import Config, OptimizerConfig, ParamGroup
from torchtitan_mini.utils.errors import Problem

MAX_STEP_TOKENS = 2**30
BUILT_IN_OPTIMIZERS = ("AdamW", "Adam", "Muon")
ADAM_KEYS = ("beta1", "beta2", "eps", "implementation", "tensor_lr")
SAVING_KEYS = ("folder", "interval", "keep_", "check_space", "async_mode", "exclude_from_loading")


@dataclass(frozen=True)
class OnlyIf:
    """An OnlyIf says that the keys with these prefixes take effect only if `switch` has a value that `enables`."""

    switch: str
    prefixes: tuple[str, ...]
    enables: Callable[[Any], bool] = bool
    exceptions: tuple[str, ...] = ()

    def idle_among(self, keys: list[str], switch_value: Any) -> list[str]:
        """Return those of the keys that have no effect while the switch has this value."""
        if self.enables(switch_value):
            return []
        return [key for key in keys if key.startswith(self.prefixes) and key not in (self.switch, *self.exceptions)]


ONLY_IF = (
    OnlyIf("compile.enable", ("compile.",), lambda enable: enable is not False),
    OnlyIf("checkpoint.enable", tuple(f"checkpoint.{name}" for name in SAVING_KEYS)),
    OnlyIf("validation.enable", ("validation.",), exceptions=("validation.holdout",)),
    OnlyIf("metrics.enable_tensorboard", ("metrics.save_tb_folder",)),
    OnlyIf("activation_checkpoint.mode", ("activation_checkpoint.",), lambda mode: mode == "selective"),
    OnlyIf("profiling.enable_profiling", ("profiling.save_traces_folder", "profiling.profiler_")),
    OnlyIf("profiling.enable_memory_snapshot", ("profiling.save_memory_snapshot_folder",)),
    OnlyIf(
        "parallelism.pipeline_parallel_degree",
        ("parallelism.pipeline_", "parallelism.module_fqns_per_model_part"),
        lambda degree: degree > 1,
    ),
    OnlyIf(
        "parallelism.module_fqns_per_model_part",
        tuple(f"parallelism.pipeline_parallel_{start}" for start in ("layers_", "first_stage_", "last_stage_")),
        lambda stages: not stages,
    ),
    OnlyIf("model.converters", ("quantize.",)),
    OnlyIf("checkpoint.keep_latest_k", ("checkpoint.keep_every",)),
    OnlyIf("optimizer.early_step_in_backward", ("training.max_skipped_steps",), lambda is_early: not is_early),
)


def config_problems(config: Config) -> Iterator[Problem]:
    """Yield the problems of keys that are valid on their own, but not together."""
    yield from optimizer_problems(config.optimizer)
    training = config.training
    if config.optimizer.early_step_in_backward and training.max_norm > 0:
        yield Problem(
            "optimizer.early_step_in_backward",
            "clipping needs every gradient before the first update",
            "Set training.max_norm = 0, or turn this off",
        )
    if config.optimizer.early_step_in_backward and training.spike_sigma:
        yield Problem(
            "training.spike_sigma", "optimizer.early_step_in_backward cannot skip a step", "Keep one of the two"
        )
    if config.model.kwargs and not config.model.class_name:
        yield Problem(
            "model.kwargs", f"{config.model.name} takes none", "They are for a model.name such as package.module:Class"
        )
    checkpoint = config.checkpoint
    if checkpoint.load_step != -1 and not checkpoint.enable:
        yield Problem("checkpoint.load_step", "needs checkpoint.enable, or the run would start from random weights")
    if not (checkpoint.initial_load_model_only or checkpoint.initial_load_path):
        yield Problem(
            "checkpoint.initial_load_model_only",
            "a branch needs checkpoint.initial_load_path, which names the checkpoint to branch from",
        )
    step_tokens = training.batch_size_on(1) * training.seq_len
    if step_tokens > MAX_STEP_TOKENS:
        yield Problem(
            "training.seq_len",
            f"with this batch size a step has {step_tokens:,} tokens, and the limit is {MAX_STEP_TOKENS:,}",
        )
    if config.validation.steps == 0:
        yield Problem("validation.steps", "should be positive, or -1 for all of the data")
    profiling = config.profiling
    if profiling.enable_profiling and profiling.profile_freq < profiling.profiler_warmup + profiling.profiler_active:
        yield Problem(
            "profiling.profile_freq", "should be at least profiling.profiler_warmup + profiling.profiler_active"
        )


def optimizer_problems(config: OptimizerConfig) -> Iterator[Problem]:
    """Yield the problems of the [optimizer] table that can be found without a model."""
    if ":" in config.name:
        yield from _factory_problems(config)
    elif config.name not in BUILT_IN_OPTIMIZERS:
        yield Problem("optimizer.name", f"should be AdamW, Adam, Muon or package.module:factory, not {config.name!r}")
    elif config.kwargs and config.name != "Muon":
        yield Problem(
            "optimizer.kwargs",
            f"{config.name} takes none",
            f"To pass other arguments, set optimizer.name to torch.optim:{config.name}",
        )
    if config.lr_scaling != "linear" and config.base_batch_size is None:
        yield Problem("optimizer.lr_scaling", "needs optimizer.base_batch_size")
    for index, group in enumerate(config.param_groups):
        yield from _group_problems(f"optimizer.param_groups[{index}]", group, config.name)


def _group_problems(key: str, group: ParamGroup, optimizer_name: str) -> Iterator[Problem]:
    if group.pattern and group.role:
        yield Problem(f"{key}.pattern", "cannot be set together with role", "Keep one of the two")
    elif not (group.pattern or group.role):
        yield Problem(f"{key}.pattern", "is missing", "Set it, or role in its place")
    elif group.pattern:
        try:
            re.compile(group.pattern)
        except re.error as error:
            yield Problem(f"{key}.pattern", f"{group.pattern!r} is not a regular expression: {error}")
    if group.lr is not None and group.lr_factor is not None:
        yield Problem(f"{key}.lr_factor", "cannot be set together with lr", "Keep one of the two")
    if ":" in optimizer_name:
        for beta in group.written_betas:
            yield Problem(f"{key}.{beta}", f"is not passed to {optimizer_name}", "Set the betas in your factory")


def _factory_problems(config: OptimizerConfig) -> Iterator[Problem]:
    for name in ADAM_KEYS:
        key = f"optimizer.{name}"
        if getattr(config, name) != all_keys()[key].default:
            yield Problem(key, f"is not passed to {config.name}", "Give its arguments in [optimizer.kwargs]")
    for name in sorted({"lr", "weight_decay"} & config.kwargs.keys()):
        yield Problem(
            f"optimizer.kwargs.{name}", "each parameter group's value would override it", f"Set optimizer.{name}"
        )


def idle_keys(config: Config) -> Iterator[str]:
    """Yield log lines that name the keys that were changed from their defaults and have no effect."""
    yield from config._notes
    values = flatten(config)
    changed = list(changed_keys(config))
    unreported = changed
    for rule in ONLY_IF:
        idle = rule.idle_among(unreported, values[rule.switch])
        if idle:
            yield f"No effect while {rule.switch} is {_shown(values[rule.switch])}: {', '.join(idle)}"
            unreported = [key for key in unreported if key not in idle]
    if config.objective.idle_keys:
        yield f"No effect while objective.name is {config.objective.name}: {', '.join(config.objective.idle_keys)}"

    profiling = config.profiling
    is_profiling = profiling.enable_profiling or profiling.enable_memory_snapshot
    steps = config.training.steps
    if "profiling.profile_freq" in changed and not is_profiling:
        yield "No effect while profiling is off: profiling.profile_freq"
    if config.validation.holdout and not config.validation.enable:
        yield "validation.holdout is set aside, but not scored while validation.enable is false"
    if (config.metrics.layer_freq or 0) > steps:
        yield f"No layer statistics are logged: metrics.layer_freq is above training.steps {steps}"
    if is_profiling and profiling.profile_freq > steps:
        yield f"Nothing is profiled: profiling.profile_freq is above training.steps {steps}"
    schedule = config.lr_scheduler
    warmup = "lr_scheduler.warmup_steps" if schedule.warmup_tokens is None else "lr_scheduler.warmup_tokens"
    if values[warmup] == 0 and schedule.warmup_start_factor is not None:
        yield f"No effect while {warmup} is 0: lr_scheduler.warmup_start_factor"


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return "set" if value else "empty"
    return str(value).lower()
