"""This module defines RunSpec, from which a rank builds its model and its step."""

import os
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import Any

from torchtitan_mini.config.parallelism import ZERO_BUBBLE_SCHEDULES
from torchtitan_mini.config.schema import CompileConfig, Config
from torchtitan_mini.model.args import ModelArgs
from torchtitan_mini.model.definition import ModelDefinition
from torchtitan_mini.model.own_forward import OwnForward
from torchtitan_mini.optim.clock import BatchSizeSegment, TokenClock
from torchtitan_mini.parallel.layout import Layout
from torchtitan_mini.parallel.stages import Stages, split_stages
from torchtitan_mini.storage.urls import is_url

PATH_KEYS = ("dump_folder", "dataset_path", "tokenizer_path", "initial_load_path", "teacher")
OLDEST_FOR_TRITON = (7, 0)


@dataclass(frozen=True)
class RunSpec:
    """A RunSpec is one phase's config, with its model and its layout on a number of ranks."""

    config: Config
    layout: Layout
    model: ModelDefinition
    eos_id: int
    chosen_checkpointing: tuple[str, ...] = ()
    """The planner chose these policies for `activation_checkpoint.mode = "auto"`.

    Without them, nothing is recomputed.
    """
    recipe_clock: TokenClock | None = None
    compile_failures: dict[str, str] = field(default_factory=dict)
    """`compile_failures` maps a component to the reason why some rank's machine cannot compile it."""
    may_run_eagerly: bool = False
    """`may_run_eagerly` is true if compiling is only the default, so that code that cannot be compiled runs eagerly."""
    own_forward: OwnForward = field(default_factory=OwnForward)
    """`own_forward` is what `resolve_run` found out about the forward pass of a user's model."""
    teacher: ModelDefinition | None = None
    """`teacher` is the model of `objective.teacher`, if the objective has one."""

    @property
    def args(self) -> ModelArgs:
        return self.model.args

    @property
    def models(self) -> list[ModelDefinition]:
        """Return the models that a step runs: the trained one, and then any teacher."""
        return [self.model, self.teacher] if self.teacher else [self.model]

    @property
    def checkpointing(self) -> tuple[str, ...]:
        """Return each layer's activation checkpointing: none, op or full."""
        config = self.config.activation_checkpoint
        layers = self.args.n_layers
        if config.mode == "auto":
            return self.chosen_checkpointing or ("none",) * layers
        if config.mode != "selective":
            return (config.mode,) * layers
        if config.selective_ac_option == "op":
            return ("op",) * layers
        return tuple("none" if number % int(config.selective_ac_option) else "full" for number in range(1, layers + 1))

    def compile_obstacles(self, capability: tuple[int, int] | None) -> dict[str, str]:
        """Say, by component, why an unset `compile.enable` leaves it eager on a GPU of that compute capability."""
        components = self.config.compile.components
        settings = self.config.parallelism
        # The compiler implements async tensor parallelism, so that setting asks for compilation.
        if settings.enable_async_tensor_parallel:
            return {}
        if capability is None:
            return dict.fromkeys(components, "there is no GPU")
        if capability < OLDEST_FOR_TRITON:
            return dict.fromkeys(components, "Triton needs a GPU of compute capability 7.0 or more")
        obstacles = dict(self.compile_failures)
        if self.layout.pipeline > 1 and settings.pipeline_parallel_schedule in ZERO_BUBBLE_SCHEDULES:
            obstacles["model"] = f"{settings.pipeline_parallel_schedule} cannot split a compiled backward pass"
        return {name: obstacles[name] for name in components if name in obstacles}

    def compiled_for(self, capability: tuple[int, int] | None) -> "RunSpec":
        """Decide an unset `compile.enable`. What a run stores keeps it unset, so that it suits any other device."""
        if self.config.compile.enable is not None:
            return self
        obstacles = self.compile_obstacles(capability)
        components = [name for name in self.config.compile.components if name not in obstacles]
        decided = (
            {"compile.enable": True, "compile.components": components} if components else {"compile.enable": False}
        )
        is_optional = not self.config.parallelism.enable_async_tensor_parallel
        return replace(self, config=self.config.with_values(decided, "derived"), may_run_eagerly=is_optional)

    @cached_property
    def stages(self) -> Stages | None:
        """Return the stages of the pipeline, if there is one."""
        if self.layout.pipeline == 1:
            return None
        training = self.config.training
        return split_stages(self.config.parallelism, self.model, training.local_batch_size, training.seq_len)

    @property
    def document_end(self) -> int | None:
        """Return the token at which attention is cut off, if documents are masked."""
        return self.eos_id if self.config.model.document_masking else None

    @property
    def global_batch_size(self) -> int:
        return self.config.training.batch_size_on(self.layout.data_parallel)

    @property
    def accumulation(self) -> int:
        """Return the number of micro-batches that each rank runs in a step."""
        return self.global_batch_size // (self.config.training.local_batch_size * self.layout.data_parallel)

    @property
    def tokens_per_step(self) -> int:
        return self.global_batch_size * self.config.training.seq_len

    @property
    def clock(self) -> TokenClock:
        """Return the whole run's map from steps to tokens. Other phases may have other batch sizes."""
        return self.recipe_clock or TokenClock((BatchSizeSegment(0, 0, self.tokens_per_step),))

    @property
    def flops_per_token(self) -> int:
        """Return the FLOPs of the model's forward and backward passes, and of a teacher's forward pass."""
        seq_len = self.config.training.seq_len
        of_teacher = self.teacher.flops_per_token(seq_len) // 3 if self.teacher else 0
        return self.model.flops_per_token(seq_len) + of_teacher

    @property
    def forward_share(self) -> Fraction:
        """Return the FLOPs of a validated token, as a share of a trained token's. Validation runs no teacher."""
        model = replace(self.model, freeze=()) if self.model.freeze else self.model
        return Fraction(model.flops_per_token(self.config.training.seq_len), 3 * self.flops_per_token)

    @property
    def teacher_spec(self) -> "RunSpec":
        """Return a spec of the teacher alone, on the same ranks, without the settings that only training needs."""
        assert self.teacher
        expert = self.layout.expert if self.teacher.args.moe else 1
        values = {"activation_checkpoint.mode": "none", "parallelism.expert_parallel_degree": expert}
        unused = ["objective", "model.converters", "training.enable_cpu_offload"]
        # [compile] bypasses the schema, which would refuse the back end that a plan's trace puts there.
        config = self.config.model_copy(update={"compile": CompileConfig()})
        config = config.with_values(values, "derived", without=unused).model_copy(
            update={"compile": self.config.compile}
        )
        layout = replace(self.layout, expert=expert)
        return replace(self, config=config, layout=layout, model=self.teacher, teacher=None)

    @property
    def resolved_config(self) -> Config:
        """Return a config that repeats the run from any directory, and on another number of ranks."""
        config = self.config.with_values({"training.global_batch_size": self.global_batch_size}, "derived")
        return with_absolute_paths(config)


def with_absolute_paths(config: Config) -> Config:
    """Return the config with its local paths made absolute. Each key keeps its origin."""
    if config.origin("job.dump_folder") == "default":
        config = config.with_values({"job.dump_folder": config.job.dump_folder}, "derived")
    absolute = Config.model_validate(_absolute(config.model_dump(exclude_unset=True)))
    return config.model_copy(update={section: getattr(absolute, section) for section in absolute.model_fields_set})


def absolute_keys(keys: dict[str, Any]) -> dict[str, Any]:
    """Return a mapping of dotted keys with its local paths made absolute."""
    return {key: value if ".kwargs" in key else _absolute(value, key.rpartition(".")[2]) for key, value in keys.items()}


def _absolute(value: Any, key: str = "") -> Any:
    if isinstance(value, dict) and key != "kwargs":
        return {name: _absolute(inner, name) for name, inner in value.items()}
    if isinstance(value, list):
        return [_absolute(inner) for inner in value]
    if key in PATH_KEYS and value and not is_url(value):
        path = os.path.expanduser(value)
        # A tokenizer, initial weights or a teacher may also be a name on the hub.
        if key in ("dump_folder", "dataset_path") or (value != "bytes" and os.path.exists(path)):
            return os.path.abspath(path)
    return value
