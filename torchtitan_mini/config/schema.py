"""This module defines each key's type, range, default and help text. `--help` and the manual are made from it."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, field_validator, model_validator

from torchtitan_mini.config.model import ModelConfig
from torchtitan_mini.config.objective import ObjectiveConfig
from torchtitan_mini.config.parallelism import ParallelismConfig
from torchtitan_mini.config.phases import MAX_PHASES, Phase
from torchtitan_mini.config.section import (
    MAX_COUNT,
    Beta,
    Count,
    Fraction,
    PositiveCount,
    Section,
    Text,
    Tokens,
    TokensOrZero,
)
from torchtitan_mini.config.validation import Source, ValidationConfig
from torchtitan_mini.storage.paths import Location, user_location, user_path

BatchSize = Annotated[int, Field(gt=0, le=2**20)]
Seconds = Annotated[int, Field(gt=0, le=10**8)]
Origin = Literal["default", "file", "flag", "phase", "weights", "derived"]
"""An override in Python counts as a flag. The initial weights give "weights", and the program computes "derived"."""


@dataclass(frozen=True)
class Provenance:
    """Provenance records where each value came from. Configs that differ only in this compare equal."""

    origins: Mapping[str, Origin] = field(default_factory=dict, compare=False)


class JobConfig(Section):
    """The [job] table says where a run writes, and what is checked before it starts."""

    config_file: Text | None = None
    """The config file: a path, or the name of a preset. Unset: $CONFIG_FILE, else debug_model.toml."""
    extends: Text | None = None
    """A config file or preset whose keys this file overrides. The path is relative to this file."""
    dump_folder: Text = "./outputs"
    """The folder where the run writes its config, metrics, traces and checkpoints."""
    description: str = "default job"
    """A description of the job, which is printed in the log."""
    print_config: bool = False
    """Log the resolved config at the start."""
    check_memory: bool = True
    """Refuse a job whose weights, gradients and optimizer state cannot fit, or a phase that is predicted not to fit."""
    check_gradients: bool = True
    """Before parallelizing a model of your own, check a small copy's gradients against a plain training loop."""
    max_restarts: Count = 0
    """How many times to restart from the newest checkpoint after a rank dies or hangs."""


class ParamGroup(Section):
    """A ParamGroup gives the parameters of a pattern or a role their own learning rate, weight decay and betas."""

    pattern: Text | None = None
    """A regular expression that is searched for in each parameter's name."""
    role: Literal["embedding", "head", "matrix", "norm", "bias", "router", "other"] | None = None
    """The kind of parameter, in place of pattern. matrix means the blocks' matrices, with those of the experts."""
    lr: NonNegativeFloat | None = None
    """The group's peak learning rate. Unset: optimizer.lr."""
    lr_factor: NonNegativeFloat | None = None
    """The group's peak learning rate as a multiple of optimizer.lr, in place of lr."""
    weight_decay: NonNegativeFloat | None = None
    """The group's weight decay. Unset: optimizer.weight_decay."""
    beta1: Beta | None = None
    """The decay rate of Adam's first moment in this group. Unset: optimizer.beta1."""
    beta2: Beta | None = None
    """The decay rate of Adam's second moment in this group. Unset: optimizer.beta2."""

    @property
    def written_betas(self) -> list[str]:
        """Return the names of the betas that the group sets."""
        return [name for name in ("beta1", "beta2") if getattr(self, name) is not None]


class OptimizerConfig(Section):
    """The [optimizer] table chooses the optimizer and its hyperparameters."""

    name: Text = "AdamW"
    """The optimizer: AdamW, Adam, Muon, or your own as package.module:factory."""
    lr: NonNegativeFloat = 8e-4
    """The peak learning rate."""
    beta1: Beta = 0.9
    """The decay rate of Adam's first moment."""
    beta2: Beta = 0.95
    """The decay rate of Adam's second moment."""
    eps: PositiveFloat = 1e-8
    """The constant that is added to Adam's denominator."""
    weight_decay: NonNegativeFloat = 0.1
    """The weight decay of every parameter whose group does not set another."""
    implementation: Literal["fused", "foreach", "for-loop"] = "fused"
    """Which of PyTorch's Adam implementations to use."""
    tensor_lr: bool = True
    """Keep each group's learning rate in a tensor, so that changing the rate causes no recompilation."""
    early_step_in_backward: bool = False
    """Update each parameter during the backward pass and free its gradient. This rules out clipping and
    accumulation."""
    base_batch_size: BatchSize | None = None
    """The global batch size that the learning rates were tuned for. If set, they are scaled to the actual batch
    size."""
    lr_scaling: Literal["linear", "sqrt"] = "linear"
    """Scale the learning rates by global_batch_size / base_batch_size (linear), or by its square root (sqrt)."""
    kwargs: dict[str, Any] = {}
    """Keyword arguments for an optimizer factory. Muon takes momentum, nesterov, ns_steps and adjust_lr_fn."""
    param_groups: Annotated[list[ParamGroup], Field(max_length=4096)] = []
    """Tables with the keys pattern or role, lr or lr_factor, weight_decay, beta1 and beta2. A parameter belongs to the
    first group that matches it."""


class ScheduleConfig(Section):
    """The [lr_scheduler] table sets the warm-up, the stable part and the decay of the learning rate."""

    warmup_steps: Count = 200
    """The number of steps over which the learning rate rises to its peak."""
    warmup_tokens: TokensOrZero | None = None
    """The warm-up in tokens, in place of warmup_steps. If any key is in tokens, the schedule follows the tokens
    seen."""
    warmup_start_factor: Fraction | None = None
    """The first step's learning rate, as a fraction of the peak. It may be 0. Unset: 1 / warmup_steps."""
    decay_type: Literal["linear", "cosine", "sqrt"] = "linear"
    """The shape of the decay."""
    decay_ratio: Fraction | None = None
    """The fraction of the schedule, at its end, over which the rate decays. Unset: all steps after the warm-up."""
    decay_steps: Count | None = None
    """The length of the decay in steps, in place of decay_ratio."""
    decay_tokens: TokensOrZero | None = None
    """The length of the decay in tokens, in place of decay_ratio."""
    min_lr_factor: Fraction = 0.0
    """The learning rate that the decay approaches, as a fraction of the peak."""
    total_steps: PositiveCount | None = None
    """The length of the schedule in steps. Later steps keep its last rate. Unset: the length of the run."""
    total_tokens: Tokens | None = None
    """The length of the schedule in tokens, in place of total_steps."""

    @property
    def follows_tokens(self) -> bool:
        """Return whether the schedule is a function of the tokens seen, and not of the step."""
        return (self.warmup_tokens, self.decay_tokens, self.total_tokens) != (None, None, None)


class WeightedSource(Source):
    """A WeightedSource is one source of the training mix."""

    name: Text | None = None
    """The name by which logs, flags and resumes know this source. Unset: a resume knows the source by its content."""
    weight: NonNegativeFloat = 1.0
    """This source's share of the sequences, relative to the other weights. With 0, only its holdout is read."""


class TrainingConfig(Source):
    """The [training] table sets the data, the batch size, the length of the run and the precision."""

    sources: Annotated[list[WeightedSource], Field(max_length=4096)] = []
    """A mix of sources: tables with name, weight and the six keys above. training.sources.NAME.KEY sets one key."""
    shuffle: bool = True
    """Shuffle the sequences, in a different order for each epoch. The seed decides the order."""
    lanes: Annotated[int, Field(gt=0, le=2**16)] | None = None
    """The number of independent readers of a hub stream. Each rank owns whole lanes. Unset: chosen from the batch
    size."""
    skip_sequences: Count = 0
    """The total number of sequences to skip, for example to get past a loss spike."""
    seq_len: Annotated[int, Field(gt=0, le=2**24)] = 2048
    """The number of tokens in a sequence."""
    local_batch_size: BatchSize = 8
    """The number of sequences in one forward pass of a data-parallel rank, or in one run of its pipeline schedule."""
    global_batch_size: BatchSize | None = None
    """The number of sequences in a step, reached by gradient accumulation. Unset: local_batch_size times the
    data-parallel degree."""
    steps: PositiveCount = 10000
    """The number of optimizer steps in the run."""
    tokens: Tokens | None = None
    """The run's length in tokens, such as 20e9 or 1.5T, in place of steps. It ends with the step that reaches this
    count."""
    max_norm: NonNegativeFloat = 1.0
    """Clip the global gradient norm to this value. 0 turns clipping off."""
    max_skipped_steps: PositiveCount = 3
    """End the run after this many skipped steps in a row. A step is skipped if its loss or gradient is NaN or
    infinite."""
    spike_sigma: PositiveFloat | None = None
    """Skip a step whose loss or gradient norm is this many standard deviations above the mean of the last 128 steps."""
    z_loss: NonNegativeFloat = 0.0
    """The weight of the z-loss, which is the mean over the targets of logsumexp(logits) squared."""
    freeze: Annotated[list[Text], Field(max_length=4096)] = []
    """Regular expressions, as in optimizer.param_groups, for the parameters that are not trained."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """The seed of the initial weights and of the data order. Neither depends on the parallel layout."""
    mixed_precision_param: Literal["auto", "bfloat16", "float32"] = "auto"
    """The compute dtype. Master weights are always float32. auto: bfloat16 on a GPU that supports it, else float32."""
    mixed_precision_reduce: Literal["float32", "bfloat16"] = "float32"
    """The dtype in which gradients are reduced across ranks. Micro-batches always accumulate in float32."""
    loss_chunk_tokens: PositiveCount | None = None
    """The most tokens whose logits are held at once. Unset: chosen from the vocabulary size and the device."""
    enable_cpu_offload: bool = False
    """Keep the weights, gradients and optimizer state in host memory, and run the optimizer there."""
    gc_freq: PositiveCount = 50
    """Run Python's garbage collector only every this many steps, so that all ranks pause together."""

    @field_validator("sources")
    @classmethod
    def _needs_a_positive_weight(cls, sources: list[WeightedSource]) -> list[WeightedSource]:
        if sources and not any(source.weight for source in sources):
            raise ValueError("every weight is 0, so there is nothing to train on")
        return sources

    @field_validator("freeze")
    @classmethod
    def _needs_regular_expressions(cls, patterns: list[str]) -> list[str]:
        for pattern in patterns:
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
        return patterns

    def batch_size_on(self, data_ranks: int) -> int:
        """Return the global batch size of a job with this many data-parallel ranks."""
        return self.global_batch_size or self.local_batch_size * data_ranks


class CompileConfig(Section):
    """The [compile] table says what torch.compile is applied to."""

    enable: bool | None = None
    """Use torch.compile. Unset: on a GPU, compile whatever can be compiled. With true, a failure to compile is an
    error."""
    components: list[Literal["model", "loss", "optimizer"]] = ["model", "loss", "optimizer"]
    """What to compile: each block (model), the output head with the loss (loss), and the update (optimizer)."""
    backend: Text = "inductor"
    """The torch.compile back end."""

    def backend_for(self, component: str) -> str | None:
        """Return the back end that compiles this component, or None if it runs eagerly."""
        return self.backend if self.enable and component in self.components else None


class ActivationCheckpointConfig(Section):
    """The [activation_checkpoint] table trades memory for recomputation in the backward pass."""

    mode: Literal["none", "selective", "full", "auto"] = "auto"
    """Which activations the backward pass recomputes to save memory. auto recomputes only what it must for the job to
    fit."""
    selective_ac_option: Literal["op"] | Annotated[str, Field(pattern=r"^[1-9][0-9]{0,14}$")] | PositiveCount = "2"
    """op saves only the outputs of attention and matrix products. A number N recomputes every Nth block. Without a
    mode, this key implies selective."""

    @property
    def is_mode_written(self) -> bool:
        return "mode" in self.model_fields_set

    @model_validator(mode="after")
    def _option_alone_means_selective(self) -> "ActivationCheckpointConfig":
        if self.model_fields_set == {"selective_ac_option"}:
            # The assignment bypasses pydantic, so that the mode still counts as unset and cannot override one that the
            # file sets.
            vars(self)["mode"] = "selective"
        return self


class CheckpointConfig(Section):
    """The [checkpoint] table says when and where a run saves, and what it loads."""

    enable: bool = True
    """Save checkpoints, and resume from the newest valid one."""
    folder: Text = "checkpoint"
    """Where checkpoints are saved: a path relative to job.dump_folder, or an fsspec URL such as s3://bucket/run."""
    interval: PositiveCount = 500
    """Save every this many steps, and after the last step."""
    keep_latest_k: Count = 10
    """How many of the newest checkpoints to keep. 0 keeps all of them."""
    keep_every: PositiveCount | None = None
    """Also keep every checkpoint whose step is a multiple of this number."""
    check_space: bool = True
    """Refuse a job whose checkpoints will not fit on their disk."""
    async_mode: Literal["disabled", "async", "async_with_pinned_mem"] = "disabled"
    """Whether checkpoints are written in the background, from a copy in host memory."""
    initial_load_path: Text | None = None
    """The initial weights: a checkpoint of this trainer or of torchtitan, or a Hugging Face model. They are ignored
    once the run has its own checkpoint."""
    initial_load_model_only: bool = True
    """Load only the weights from initial_load_path. false also loads the optimizer, the step and the data position,
    which branches that run."""
    load_step: Annotated[int, Field(ge=-1, le=MAX_COUNT)] = -1
    """Go back to the checkpoint of this step, once, and set later checkpoints aside. -1: the newest checkpoint."""
    exclude_from_loading: list[Literal["dataloader", "optimizer", "lr_scheduler"]] = []
    """The parts to reset, once, on a resume. Resetting the dataloader allows a different corpus or order."""


class MetricsConfig(Section):
    """The [metrics] table says what is logged, how often and where."""

    log_freq: PositiveCount = 10
    """Log every this many steps, and also the first and the last step."""
    layer_freq: PositiveCount | None = None
    """Every this many steps, log the RMS of each parameter, its gradient and its update, and of each block's output."""
    enable_tensorboard: bool = True
    """Write TensorBoard events."""
    save_tb_folder: Text = "tb"
    """The folder for TensorBoard events, relative to job.dump_folder."""
    enable_wandb: bool = False
    """Log to Weights & Biases. This needs the wandb package."""
    peak_tflops: PositiveFloat | None = None
    """One device's peak TFLOP/s, for MFU. Unset: the dense bfloat16 peak of a known GPU. Other devices log no MFU."""


class ProfilingConfig(Section):
    """The [profiling] table turns on profiler traces and memory snapshots."""

    enable_profiling: bool = False
    """Write a profiler trace for each rank."""
    save_traces_folder: Text = "profile_traces"
    """The folder for profiler traces, relative to job.dump_folder."""
    profile_freq: PositiveCount = 10
    """Write a trace or memory snapshot every this many steps."""
    profiler_warmup: Count = 3
    """The number of steps that the profiler runs before it records."""
    profiler_active: PositiveCount = 1
    """The number of steps in a trace."""
    enable_memory_snapshot: bool = False
    """Write snapshots of the CUDA allocator, including one when memory runs out."""
    save_memory_snapshot_folder: Text = "memory_snapshot"
    """The folder for memory snapshots, relative to job.dump_folder."""


class CommConfig(Section):
    """The [comm] table sets the timeouts of collectives, and NCCL's flight recorder."""

    init_timeout_seconds: Seconds = 300
    """How long a rank waits for the other ranks until the first step ends, and during the first validation."""
    train_timeout_seconds: Seconds = 100
    """How long a rank waits for the other ranks at any other time."""
    trace_buf_size: Annotated[int, Field(ge=0, le=10**7)] = 20000
    """How many collectives NCCL's flight recorder keeps, to write out on a timeout. 0 turns the recorder off."""
    save_traces_folder: Text = "comm_traces"
    """The folder for the flight recorder's files, relative to job.dump_folder."""
    save_traces_file_prefix: Text = "rank_"
    """The prefix of the flight recorder's file names."""


class DebugConfig(Section):
    """The [debug] table holds settings that trade speed for reproducibility."""

    deterministic: bool = False
    """Use only deterministic kernels, so that a run on a GPU is reproducible bit for bit."""


class Float8Config(Section):
    """The [quantize.linear.float8] table sets torchao's options for float8 linear layers."""

    enable_fsdp_float8_all_gather: bool = False
    """Let FSDP all-gather the weights in float8."""
    precompute_float8_dynamic_scale_for_fsdp: bool = False
    """Compute the scales of all weights for the float8 all-gather together, once a step."""
    recipe_name: Literal["tensorwise", "rowwise", "rowwise_with_gw_hp"] | None = None
    """tensorwise (unset) uses one scale per tensor, and rowwise one per row. rowwise_with_gw_hp also computes the
    weights' gradients in the compute dtype."""
    filter_fqns: list[str] = []
    """Do not convert a layer whose name contains one of these strings."""
    emulate: bool = False
    """Emulate float8 on a device that does not support it."""


class QuantizeLinearConfig(Section):
    float8: Float8Config = Float8Config()


class QuantizeConfig(Section):
    linear: QuantizeLinearConfig = QuantizeLinearConfig()


class CallbackConfig(Section):
    """A CallbackConfig is one [[callbacks]] table."""

    name: Text
    """The class, as package.module:Class. It derives from torchtitan_mini.Callback."""
    kwargs: dict[str, Any] = {}
    """Keyword arguments for the class."""


class Config(Section):
    """A Config holds every setting of a run. It is immutable, and `with_values` returns a changed copy."""

    job: JobConfig = JobConfig()
    model: ModelConfig = ModelConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    lr_scheduler: ScheduleConfig = ScheduleConfig()
    training: TrainingConfig = TrainingConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    parallelism: ParallelismConfig = ParallelismConfig()
    compile: CompileConfig = CompileConfig()
    activation_checkpoint: ActivationCheckpointConfig = ActivationCheckpointConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    validation: ValidationConfig = ValidationConfig()
    metrics: MetricsConfig = MetricsConfig()
    profiling: ProfilingConfig = ProfilingConfig()
    comm: CommConfig = CommConfig()
    debug: DebugConfig = DebugConfig()
    quantize: QuantizeConfig = QuantizeConfig()
    callbacks: Annotated[list[CallbackConfig], Field(max_length=64)] = []
    """Your own code to run during training: tables with the keys name (package.module:Class) and kwargs."""
    phases: Annotated[list[Phase], Field(max_length=MAX_PHASES)] = []
    """Later phases of the run: tables with name, start_step or start_tokens, and any keys that change from then on."""

    _notes: tuple[str, ...] = ()
    """`_notes` holds log lines about the torchtitan keys that were written and have no effect here."""
    _provenance: Provenance = Provenance()

    @property
    def dump_folder(self) -> Path:
        return user_path(self.job.dump_folder)

    @property
    def checkpoint_folder(self) -> Location:
        folder = user_location(self.checkpoint.folder)
        return self.dump_folder / folder if isinstance(folder, Path) else folder

    @property
    def float8(self) -> Float8Config | None:
        """Return the float8 settings, or None if float8 is off."""
        return self.quantize.linear.float8 if "float8" in self.model.converters else None

    def with_values(self, values: Mapping[str, Any], origin: Origin = "flag", without: Iterable[str] = ()) -> "Config":
        """Return a checked copy with these dotted keys set, and with the keys or sections in `without` at defaults.

        The values act as flags do, so that training.tokens replaces training.steps. With the origin "derived" or
        "weights", they set exactly the keys that are given.
        """
        # The import is late, since config/load.py imports this module.
        from torchtitan_mini.config.load import changed_config

        return changed_config(self, values, origin, without)

    def origin(self, key: str) -> Origin:
        """Return where the value of a dotted key came from. A default that the user wrote out is not "default"."""
        from torchtitan_mini.config.keys import is_set  # The import is late, since config/keys.py imports this module.

        return self._provenance.origins.get(key, "file") if is_set(self, key) else "default"

    def is_written(self, key: str) -> bool:
        """Return whether the user set the key in a file, a flag or a phase."""
        return self.origin(key) in ("file", "flag", "phase")

    def to_json(self) -> str:
        """Serialize the config for another process, with the origin of each value."""
        values = self.model_dump(exclude_unset=True)
        return json.dumps({"values": values, "origins": self._provenance.origins, "notes": self._notes})

    @classmethod
    def from_json(cls, text: str) -> "Config":
        """Rebuild the config that `to_json` serialized."""
        stored = json.loads(text)
        config = cls.model_validate(stored["values"])
        config._notes = tuple(stored["notes"])
        config._provenance = Provenance(stored["origins"])
        return config
