"""This module checks one phase: its config, its model, its layout and the kind of device.

The checks read no data, and download nothing but a teacher's config.json. Each adds to one list, so that a user sees
all problems at once.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from torchtitan_mini import data
from torchtitan_mini.config.checks import config_problems, optimizer_problems
from torchtitan_mini.config.model import BYTES_VOCAB_SIZE, ModelConfig
from torchtitan_mini.config.parallelism import ZERO_BUBBLE_SCHEDULES
from torchtitan_mini.config.schema import CompileConfig, Config, OptimizerConfig
from torchtitan_mini.job.callbacks import callback_problems
from torchtitan_mini.job.feature_checks import card_problems, float8_shape_problems, setting_problems
from torchtitan_mini.job.init_scheme import init_scheme_problems
from torchtitan_mini.job.objective import objective_problems
from torchtitan_mini.job.spec import RunSpec
from torchtitan_mini.job.teacher import define_teacher
from torchtitan_mini.metrics.formats import TAKEN_NAMES
from torchtitan_mini.model.contract import position_mixers, wildcard_layer_index
from torchtitan_mini.model.definition import ModelDefinition
from torchtitan_mini.model.families import model_args, written_args
from torchtitan_mini.model.init import InitScheme
from torchtitan_mini.model.own_forward import OwnForward, examine_forward
from torchtitan_mini.model.probe import ignores_document_masks
from torchtitan_mini.model.trial import block_faults, lost_first_values
from torchtitan_mini.optim.factory import import_factory
from torchtitan_mini.optim.groups import group_problems
from torchtitan_mini.parallel.layout import Layout, expert_problems, resolve_layout, split_problems
from torchtitan_mini.parallel.stages import KEY, split_stages
from torchtitan_mini.runtime.device import Card
from torchtitan_mini.storage.paths import user_path
from torchtitan_mini.utils.divisors import divisors
from torchtitan_mini.utils.errors import Problem, Problems, collect_problems, prefixed, raise_if_any


class CheckedPhase(NamedTuple):
    """A CheckedPhase has what could be resolved of a phase, despite any problems."""

    spec: RunSpec | None
    tokenizer: data.Tokenizer | None


def check_phase(
    config: Config, world_size: int, card: Card, ranks_on_node: int, problems: Problems, is_resumed: bool = False
) -> CheckedPhase:
    """Check a config without phases, and add what is wrong to `problems`.

    A tokenizer that decides the vocabulary is opened if it is on this machine. Otherwise bytes stand in for it.
    """
    name = config.model.tokenizer_path
    tokenizer = None
    if collect_problems(problems, tokenizer_decides_vocabulary, config.model) and name and user_path(name).exists():
        tokenizer = collect_problems(problems, data.load_tokenizer, name, config.model.eos_id)
    model = collect_problems(problems, define_model, config, tokenizer)
    spec = _build_spec(config, world_size, model, tokenizer, problems)
    spec = _with_teacher(spec, collect_problems(problems, define_teacher, config.objective), problems)
    if model:
        problems += _optimizer_problems(config.optimizer, model)
        if not config.checkpoint.initial_load_path:
            problems += init_scheme_problems(model)
        problems += objective_problems(config, model)
        forward = examine_forward(model, config.training.seq_len)
        problems += _own_forward_problems(config, model, forward, is_resumed)
        problems += _own_model_problems(config, model, is_resumed)
        spec = replace(spec, own_forward=forward) if spec else None
    problems += card_problems(config, model.args if model else None, card.capability, ranks_on_node)
    problems += _compile_problems(config.compile)
    problems += callback_problems(config)
    if config.job.max_restarts and not config.checkpoint.enable:
        problems.append("job.max_restarts: needs checkpoint.enable, or each restart would begin the run again")
    return CheckedPhase(spec, tokenizer)


def resolve_spec(
    config: Config,
    world_size: int,
    tokenizer: data.Tokenizer | None = None,
    model: ModelDefinition | None = None,
    teacher: ModelDefinition | None = None,
) -> RunSpec:
    """Resolve a config's models and layout, for any device.

    A given `model` is reused if the config describes it. A given `teacher` saves opening the config's.
    """
    problems: Problems = []
    model = collect_problems(problems, define_model, config, tokenizer, model)
    spec = _build_spec(config, world_size, model, tokenizer, problems)
    spec = _with_teacher(spec, teacher or collect_problems(problems, define_teacher, config.objective), problems)
    raise_if_any(problems)
    assert spec
    return spec


def resolve_spec_for(
    model: ModelDefinition, config: Config, world_size: int, teacher: ModelDefinition | None = None
) -> RunSpec:
    """Resolve a config with this model and this teacher in place of those that it describes."""
    problems: Problems = []
    spec = _with_teacher(_build_spec(config, world_size, model, None, problems), teacher, problems)
    raise_if_any(problems)
    assert spec
    return spec


def tokenizer_decides_vocabulary(config: ModelConfig) -> bool:
    """Return whether the model takes its vocabulary size from a tokenizer that has to be opened."""
    return config.tokenizer_path not in (None, "bytes") and "vocab_size" not in written_args(config)


def define_model(
    config: Config, tokenizer: data.Tokenizer | None, known: ModelDefinition | None = None
) -> ModelDefinition:
    """Return the model that the config describes, which is `known` itself if that is the same."""
    vocab_size = BYTES_VOCAB_SIZE
    if tokenizer:
        vocab_size = tokenizer.vocab_size
    elif known:
        vocab_size = known.args.vocab_size
    args = model_args(config.model, vocab_size)
    init = InitScheme(config.model.init_gain, tuple(config.model.zero_init))
    model = ModelDefinition(args, config.model.class_name, config.model.kwargs, tuple(config.training.freeze), init)
    if model == known:
        return known
    _ = model.rules  # Reading the rules builds the model, and refuses a parameter that has no rule.
    raise_if_any(
        f"model.name: a block's sum is called {name!r}. Choose a Python name that the log does not use"
        for name in model.meta.sums.blocks_with
        if name in TAKEN_NAMES or not name.isidentifier()
    )
    return model


def _build_spec(
    config: Config, world_size: int, model: ModelDefinition | None, tokenizer: data.Tokenizer | None, problems: Problems
) -> RunSpec | None:
    """Check the layout against the model, and return the spec if both could be resolved."""
    problems += config_problems(config)
    problems += setting_problems(config)
    layout = collect_problems(problems, resolve_layout, config.parallelism, world_size)
    if layout:
        problems += _batch_problems(config, layout)
    if not model:
        return None
    problems += _split_problems(config, model)
    eos_id = tokenizer.eos_id if tokenizer and config.model.eos_id is None else config.model.eos_id
    if config.model.document_masking and (eos_id or 0) >= model.args.vocab_size:
        problems.append(f"model.eos_id: {eos_id} is outside model.vocab_size {model.args.vocab_size}")
    if not layout:
        return None
    problems += _expert_problems(layout, model)
    # Without a plan for tensor parallelism, which is reported above, the shapes are not known.
    problems += collect_problems([], list, float8_shape_problems(config, model, layout)) or []
    return RunSpec(config, layout, model, BYTES_VOCAB_SIZE - 1 if eos_id is None else eos_id)


def _with_teacher(spec: RunSpec | None, teacher: ModelDefinition | None, problems: Problems) -> RunSpec | None:
    """Give a spec its teacher, and check that the layout can split that model too."""
    if not (spec and teacher):
        return spec
    spec = replace(spec, teacher=teacher)
    if spec.layout.pipeline > 1:
        problems.append(
            f"{KEY}_degree: in a pipeline, the last stage would have to run the whole teacher while the other stages "
            "wait. Set this to 1, and split both models by FSDP or tensor parallelism"
        )
        return spec
    alone = spec.teacher_spec
    found = [*_split_problems(alone.config, teacher), *_expert_problems(alone.layout, teacher)]
    problems += [f"objective.teacher: the layout cannot split it. {each}" for each in found if each not in problems]
    return spec


def _expert_problems(layout: Layout, model: ModelDefinition) -> Iterator[str]:
    yield from expert_problems(layout, model.args)
    if layout.expert > 1 and not model.has_plain_sparse_blocks:
        yield "parallelism.expert_parallel_degree: cannot take apart a sparse block with a forward of its own"


def _split_problems(config: Config, model: ModelDefinition) -> Problems:
    """Return what keeps tensor, context or pipeline parallelism from splitting the model."""
    settings = config.parallelism
    training = config.training
    problems: Problems = list(split_problems(settings, model.args, training.seq_len))
    if settings.tensor_parallel_degree > 1 and not problems:
        collect_problems(problems, _require_even_splits, model, settings.tensor_parallel_degree)
    if settings.context_parallel_degree > 1:
        collect_problems(problems, prefixed("parallelism.context_parallel_degree: ")(position_mixers), model.meta)
    if settings.pipeline_parallel_degree > 1:
        collect_problems(problems, split_stages, settings, model, training.local_batch_size, training.seq_len)
        problems += _zero_bubble_problems(config)
        if model.args.tie_embeddings and config.optimizer.early_step_in_backward:
            problems.append(
                "optimizer.early_step_in_backward: in a pipeline, a tied embedding has its whole gradient only after "
                "the backward pass. Turn this off, or set model.tie_embeddings = false"
            )
    return problems


@prefixed("parallelism.tensor_parallel_degree: ")
def _require_even_splits(model: ModelDefinition, degree: int) -> None:
    problems = []
    for name, dim in model.split_dims.items():
        slices = model.shapes[name][dim]
        if dim == 0:  # The rows of a fused matrix are split in groups that have a share of each part.
            slices //= sum(model.rules[name].parts.values()) or 1
        if slices % degree:
            problems.append(f"{degree} does not divide the {slices} slices of {wildcard_layer_index(name)}")
    raise_if_any(problems)


def _own_model_problems(config: Config, model: ModelDefinition, is_resumed: bool) -> Iterator[str]:
    """Try a small copy of a user's model class for the usual mistakes."""
    if not model.class_name:
        return
    if not is_resumed:  # A run that has trained with such a mistake continues with it.
        faults = block_faults(model, config.training.seq_len)
        if not config.checkpoint.initial_load_path:
            faults += lost_first_values(model)
        yield from (f"model.name: {fault}" for fault in faults)
    if config.model.document_masking and ignores_document_masks(model):
        yield (
            f"model.document_masking: in {model.class_name}, a document still sees the one before it. "
            "Pass positions.mask to whatever mixes positions, or turn this off"
        )


def _own_forward_problems(
    config: Config, model: ModelDefinition, forward: OwnForward, is_resumed: bool
) -> Iterator[str]:
    # A run that has trained on such a loss continues with it.
    if forward.fault and not is_resumed:
        yield f"model.name: the forward of {model.class_name} {forward.fault}"
    if not forward.has_own_loss:
        return
    own_loss = f"the forward of {model.class_name} computes its own loss"
    if config.validation.enable and not forward.gives_logits:
        yield f"validation.enable: {own_loss}, so validation scores its logits. Return those when labels is None"
    if config.training.z_loss and not forward.calls_head_loss:
        yield (
            f"training.z_loss: is part of the built-in loss, and {own_loss}. Leave this key out. To have the term, "
            "add the targets' sum of logits.logsumexp(-1).square(), times its weight, in that forward"
        )
    for name in ("tensor", "context", "pipeline"):
        if getattr(config.parallelism, f"{name}_parallel_degree") > 1:
            yield (
                f"parallelism.{name}_parallel_degree: {own_loss}, which needs all logits on one rank. Set this to 1, "
                "or pass the labels on to the built-in forward"
            )


def _optimizer_problems(config: OptimizerConfig, model: ModelDefinition) -> Problems:
    problems: Problems = []
    if ":" in config.name:
        collect_problems(problems, import_factory, config.name)
    if config.name == "Muon":
        # Muon imports DTensor, which would delay every other job's errors by a second.
        from torchtitan_mini.optim.muon import muon_options

        collect_problems(problems, muon_options, config)
    faulty_keys = [Problem.of(problem).key or "" for problem in optimizer_problems(config)]
    if not any(key.endswith(".pattern") for key in faulty_keys):
        problems += group_problems(model.roles, model.block_matrices, config)
    return problems


def _compile_problems(config: CompileConfig) -> Iterator[str]:
    if config.enable and not config.components:
        yield "compile.components: is empty, so compile.enable would compile nothing"
    # Listing the back ends imports the compiler.
    if config.enable and config.backend != "inductor" and config.backend not in torch.compiler.list_backends(()):
        yield f"compile.backend: torch has no back end {config.backend!r}. The usual one is inductor"


def _batch_problems(config: Config, layout: Layout) -> Iterator[str]:
    local = config.training.local_batch_size
    total = config.training.batch_size_on(layout.data_parallel)
    at_once = local * layout.data_parallel
    if total % at_once:
        advice = ""
        if total % layout.data_parallel == 0:
            fitting = divisors(total // layout.data_parallel, local)[-1]
            advice = f". With training.local_batch_size {fitting}, the global batch can stay"
        yield (
            f"training.global_batch_size: {total} is not a multiple of {at_once}, which is training.local_batch_size "
            f"{local} x the data-parallel degree {layout.data_parallel}{advice}"
        )
    elif total > at_once and config.optimizer.early_step_in_backward:
        yield (
            "optimizer.early_step_in_backward: cannot accumulate, but training.global_batch_size "
            f"{total} takes {total // at_once} micro-batches. Raise training.local_batch_size, or turn this off"
        )


def _zero_bubble_problems(config: Config) -> Iterator[str]:
    """Refuse what a zero-bubble schedule cannot split into a backward pass for the inputs and one for the weights."""
    schedule = config.parallelism.pipeline_parallel_schedule
    if schedule not in ZERO_BUBBLE_SCHEDULES:
        return
    checkpointing = config.activation_checkpoint
    obstacles = {
        'compiled blocks. Take "model" out of compile.components': (
            config.compile.enable and "model" in config.compile.components
        ),
        'per-op activation checkpointing. Set activation_checkpoint.mode = "none"': (
            checkpointing.mode == "selective" and checkpointing.selective_ac_option == "op"
        ),
        "freed weights. Leave parallelism.fsdp_reshard_after_forward out": (
            config.parallelism.fsdp_reshard_after_forward == "always"
        ),
    }
    for obstacle, is_there in obstacles.items():
        if is_there:
            yield f"{KEY}_schedule: {schedule} cannot split the backward pass of {obstacle}, or use Interleaved1F1B"
