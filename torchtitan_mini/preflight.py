"""All that can be found wrong before a rank starts, cheapest first. The launcher runs it, and so does each rank."""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from torchtitan_mini import data
from torchtitan_mini import device as devices
from torchtitan_mini.checkpoint import resume
from torchtitan_mini.checkpoint.folder import checkpoint_folder
from torchtitan_mini.checkpoint.initial import OwnWeights, contradictions, open_initial, require_tensors, with_shape_of
from torchtitan_mini.checkpoint.reading import Checkpoint
from torchtitan_mini.compiler import compile_problems
from torchtitan_mini.config.aliases import checkout_data_problems, checkout_tokenizer_problems
from torchtitan_mini.config.checks import optimizer_problems
from torchtitan_mini.config.load import load_config
from torchtitan_mini.config.schema import Config, OptimizerConfig
from torchtitan_mini.convert.weights import Weights
from torchtitan_mini.errors import UserError, refuse
from torchtitan_mini.fit import require_fit
from torchtitan_mini.model.flavors import ModelShape, written_shape
from torchtitan_mini.model.llama import meta_llama
from torchtitan_mini.optim.factory import import_factory
from torchtitan_mini.optim.groups import assign_groups
from torchtitan_mini.parallel import support
from torchtitan_mini.parallel.layout import resolve_layout
from torchtitan_mini.paths import user_path
from torchtitan_mini.plan import (
    BYTES_VOCAB_SIZE,
    Plan,
    attempt,
    global_batch_size,
    masking_problems,
    resolve,
    resolve_parts,
    validation_source,
)


@dataclass(frozen=True)
class Job:
    plan: Plan
    tokenizer: data.Tokenizer | None
    checkpoint: Checkpoint | None = None
    """What it resumes from, if the ranks find its files sound."""
    initial: Weights | None = None

    def finished_note(self) -> str | None:
        steps = self.plan.config.training.steps
        if self.checkpoint and self.checkpoint.manifest.step >= steps:
            return f"This run has already finished: {self.checkpoint.path} is saved, and training.steps is {steps}"
        return None

    def prepare_data(self) -> None:
        """Tokenize what is not cached, and meet the data's problems now."""
        self.training_data().close()
        self.validation_data()

    def training_data(self, dp_rank: int = 0) -> data.TrainingData:
        """At the place where the run goes on."""
        if not self.checkpoint:
            return self._training_data(dp_rank, None)
        config, saved = self.plan.config, self.checkpoint.manifest
        if "dataloader" in config.checkpoint.exclude_from_loading:
            afresh = self._training_data(dp_rank, None)
            has_changed = any(resume.data_problems(afresh.identity(), self.checkpoint))
            has_changed |= config.training.lanes not in (None, saved.data_state["lanes"])
            if resume.starts_afresh("dataloader", config, saved, has_changed):
                return afresh
        resumed = self._training_data(dp_rank, saved.data_state)
        refuse(resume.data_problems(resumed.identity(), self.checkpoint))
        return resumed

    def _training_data(self, dp_rank: int, state: dict[str, Any] | None) -> data.TrainingData:
        plan = self.plan
        return data.TrainingData(
            plan.config.training,
            self.tokenizer,
            vocab_size=plan.shape.vocab_size,
            global_batch_size=plan.global_batch_size,
            dp_rank=dp_rank,
            dp_degree=plan.layout.data_parallel,
            state=state,
        )

    def validation_data(self, dp_rank: int = 0) -> data.ValidationData | None:
        plan, steps = self.plan, self.plan.config.validation.steps
        if not plan.config.validation.enable:
            return None
        return data.ValidationData(
            validation_source(plan.config),
            self.tokenizer,
            vocab_size=plan.shape.vocab_size,
            seq_len=plan.config.training.seq_len,
            max_sequences=None if steps == -1 else steps * plan.global_batch_size,
            dp_rank=dp_rank,
            dp_degree=plan.layout.data_parallel,
        )


def preflight(argv: list[str], world_size: int, ranks_on_node: int) -> Job:
    config, problems = load_config(argv)
    checkpoint, _ = attempt(problems, resume.find_checkpoint, config) or (None, None)
    initial_path = None if checkpoint else config.checkpoint.initial_load_path
    initial = attempt(problems, open_initial, initial_path) if initial_path else None
    if initial:
        problems += contradictions(initial, config)
        config = with_shape_of(initial, config)
    elif checkpoint and config.checkpoint.initial_load_path:  # They may have gone by now.
        config = with_shape_of(OwnWeights(checkpoint), config)
    if checkpoint and (layout := attempt(problems, resolve_layout, config.parallelism, world_size)):
        config = resume.with_saved_batch(config, layout, checkpoint.manifest)
    layout, shape = resolve_parts(config, world_size, BYTES_VOCAB_SIZE, problems)
    if shape:
        problems += _optimizer_problems(config.optimizer, shape)
    global_batch, data_ranks = (global_batch_size(config, layout), layout.data_parallel) if layout else (1, 1)
    # A resume may keep its saved lanes, so there the data checks them as it opens.
    problems += data.training_data_problems(config.training, global_batch, 1 if checkpoint else data_ranks)
    if config.validation.enable:
        problems += data.source_problems(validation_source(config), "validation")
    problems += checkout_data_problems(config)
    problems += checkout_tokenizer_problems(config) or data.tokenizer_problems(config.model.tokenizer_path or "bytes")
    problems += _machine_problems(config, devices.local_device(), ranks_on_node)
    refuse(problems)

    # First without the tokenizer, which may be a download and can only make the model larger.
    require_fit(resolve(config, world_size), ranks_on_node)
    tokenizer = _tokenizer(config, initial or checkpoint)
    plan = resolve(config, world_size, *([tokenizer.vocab_size, tokenizer.eos_id] if tokenizer else []))
    if config.model.document_masking and tokenizer is None and config.model.eos_id is None:
        raise UserError("model.document_masking: token files do not say which token ends a document. Set model.eos_id")
    refuse(masking_problems(plan, on_gpu=devices.gpu_count() > 0))
    require_fit(plan, ranks_on_node)
    if checkpoint:
        refuse(resume.resume_problems(plan, tokenizer, checkpoint))
    if initial:
        require_tensors(initial, plan.shape)
    return Job(plan, tokenizer, checkpoint, initial)


def _tokenizer(config: Config, origin: Weights | Checkpoint | None) -> data.Tokenizer | None:
    """Token files need none, so none is downloaded for them unless it decides the vocabulary or the masks."""
    sources = [*data.training_sources(config.training), *([validation_source(config)] * config.validation.enable)]
    name = config.model.tokenizer_path
    # A resume takes the checkpoint's copy, since the initial weights may have gone by then.
    is_inherited = name is None and config.checkpoint.initial_load_path is not None
    if is_inherited and origin and (tokenizer := origin.tokenizer(config.model.eos_id)):
        return tokenizer
    is_at_hand = name is not None and (name == "bytes" or user_path(name).exists())
    decides_eos = config.model.document_masking and config.model.eos_id is None
    decides = name and (decides_eos or "vocab_size" not in written_shape(config.model))
    if data.needs_tokenizer(sources) or is_at_hand or decides:
        return data.load_tokenizer(name or "bytes", config.model.eos_id)
    return None


def _optimizer_problems(config: OptimizerConfig, shape: ModelShape) -> list[str]:
    problems: list[str] = []
    if ":" in config.name:
        attempt(problems, import_factory, config.name)
    if config.name == "Muon":
        # Here, since it brings DTensor, whose import would delay every other job's errors by a second.
        from torchtitan_mini.optim.muon import muon_options

        attempt(problems, muon_options, config)
    if config.param_groups and not any(".pattern" in problem for problem in optimizer_problems(config)):
        attempt(problems, assign_groups, meta_llama(shape), config)
    return problems


def _machine_problems(config: Config, device: torch.device, ranks_on_node: int) -> Iterator[str]:
    if 0 < devices.gpu_count() < ranks_on_node:
        yield f"NGPU: is {ranks_on_node}, but this node shows {devices.gpu_count()} GPUs"
        return  # This rank's device may not exist.
    updates_on_host = config.training.enable_cpu_offload and "optimizer" in config.compile.components
    yield from compile_problems(config.compile, for_cpu=updates_on_host or not devices.is_gpu(device))
    yield from support.card_problems(config, devices.capability(device), ranks_on_node)
    if support.uses_float8(config) and not find_spec("torchao"):
        yield "model.converters: float8 needs the torchao package. Install it with `pip install torchao`"
    if config.profiling.enable_memory_snapshot and not devices.is_gpu(device):
        yield "profiling.enable_memory_snapshot: records the CUDA allocator, and this machine has no GPU"
    if config.metrics.enable_wandb and not find_spec("wandb"):
        yield "metrics.enable_wandb: needs the wandb package. Install it with `pip install wandb`"
    yield from _folder_problems("job.dump_folder", user_path(config.job.dump_folder)) or (
        _folder_problems("checkpoint.folder", checkpoint_folder(config)) if config.checkpoint.enable else []
    )


def _folder_problems(key: str, folder: Path) -> list[str]:
    nearest = next(path for path in [folder.absolute(), *folder.absolute().parents] if os.path.lexists(path))
    try:
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as probe:
            probe.write(b"?")
    except OSError as error:
        return [f"{key}: {nearest} is not a folder that can be written to ({error.strerror})"]
    return []
