"""All that can be found wrong before a rank starts, cheapest first. The launcher runs it, and so does each rank."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from torchtitan_mini import data
from torchtitan_mini import device as devices
from torchtitan_mini.compiler import compile_problems
from torchtitan_mini.config.checks import optimizer_problems
from torchtitan_mini.config.load import load_config
from torchtitan_mini.config.schema import Config, OptimizerConfig
from torchtitan_mini.errors import refuse
from torchtitan_mini.fit import require_fit
from torchtitan_mini.model.flavors import ModelShape, written_shape
from torchtitan_mini.model.llama import meta_llama
from torchtitan_mini.optim.factory import import_factory
from torchtitan_mini.optim.groups import assign_groups
from torchtitan_mini.plan import (
    BYTES_VOCAB_SIZE,
    Plan,
    attempt,
    global_batch_size,
    resolve,
    resolve_parts,
    validation_source,
)


@dataclass(frozen=True)
class Job:
    plan: Plan
    tokenizer: data.Tokenizer | None

    def prepare_data(self) -> None:
        """Tokenize what is not cached, and meet the data's problems now."""
        self.training_data().close()
        self.validation_data()

    def training_data(self, dp_rank: int = 0) -> data.TrainingData:
        plan = self.plan
        return data.TrainingData(
            plan.config.training,
            self.tokenizer,
            vocab_size=plan.shape.vocab_size,
            global_batch_size=plan.global_batch_size,
            dp_rank=dp_rank,
            dp_degree=plan.layout.data_parallel,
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
    layout, shape = resolve_parts(config, world_size, BYTES_VOCAB_SIZE, problems)
    if shape:
        problems += _optimizer_problems(config.optimizer, shape)
    global_batch, data_ranks = (global_batch_size(config, layout), layout.data_parallel) if layout else (1, 1)
    problems += data.training_data_problems(config.training, global_batch, data_ranks)
    if config.validation.enable:
        problems += data.source_problems(validation_source(config), "validation")
    problems += data.tokenizer_problems(config.model.tokenizer_path or "bytes")
    problems += _machine_problems(config, devices.local_device(), ranks_on_node)
    refuse(problems)

    # First without the tokenizer, which may be a download and can only make the model larger.
    require_fit(resolve(config, world_size), ranks_on_node)
    tokenizer = _tokenizer(config)
    plan = resolve(config, world_size, tokenizer.vocab_size if tokenizer else BYTES_VOCAB_SIZE)
    require_fit(plan, ranks_on_node)
    return Job(plan, tokenizer)


def _tokenizer(config: Config) -> data.Tokenizer | None:
    """Token files need none, so none is downloaded for them unless it decides the vocabulary."""
    sources = [*data.training_sources(config.training), *([validation_source(config)] * config.validation.enable)]
    name = config.model.tokenizer_path
    is_at_hand = name is not None and (name == "bytes" or Path(name).expanduser().exists())
    if data.needs_tokenizer(sources) or is_at_hand or (name and "vocab_size" not in written_shape(config.model)):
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
    yield from compile_problems(config.compile, device)
    if 0 < devices.gpu_count() < ranks_on_node:
        yield f"NGPU: is {ranks_on_node}, but this node shows {devices.gpu_count()} GPUs"
    if config.profiling.enable_memory_snapshot and not devices.is_gpu(device):
        yield "profiling.enable_memory_snapshot: records the CUDA allocator, and this machine has no GPU"
    folder = Path(config.job.dump_folder).expanduser().absolute()
    nearest = next(path for path in [folder, *folder.parents] if os.path.exists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        yield f"job.dump_folder: {nearest} is not a folder that can be written to"
