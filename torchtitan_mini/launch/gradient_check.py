"""This module compares a model's gradients in each layout of four CPU ranks with those of a plain loop."""

import json
import math
import os
import tempfile
from collections import Counter
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchtitan_mini.build import build
from torchtitan_mini.config.schema import Config
from torchtitan_mini.job.checks import resolve_spec_for
from torchtitan_mini.job.objective import objective_problems
from torchtitan_mini.job.phase_keys import ONE_SOURCE
from torchtitan_mini.job.plan import Resources
from torchtitan_mini.job.resolve import resolve_run
from torchtitan_mini.job.spec import RunSpec
from torchtitan_mini.model.contract import wildcard_layer_index
from torchtitan_mini.model.definition import ModelDefinition
from torchtitan_mini.model.init import initialize
from torchtitan_mini.model.sums import HEAD
from torchtitan_mini.model.transformer import Transformer
from torchtitan_mini.objectives.load import load_objective
from torchtitan_mini.objectives.reference import PlainLoss
from torchtitan_mini.parallel.layout import DEGREE_KEYS, Layout
from torchtitan_mini.parallel.mesh import data_rank, sum_over_ranks
from torchtitan_mini.parallel.shards import local, own_shard
from torchtitan_mini.runtime.device import Card
from torchtitan_mini.utils.errors import UserError, raise_if_any

RANKS = 4
LOCAL_BATCH = 2
GLOBAL_BATCH = 16
LAYOUTS = [
    Layout(shard=4),
    Layout(replicate=2, shard=2),
    Layout(shard=2, tensor=2),
    Layout(shard=2, context=2),
    Layout(pipeline=2, shard=2),
    Layout(context=2, tensor=2),
    Layout(pipeline=2, tensor=2),
    Layout(pipeline=2, context=2),
]
SPARSE_LAYOUTS = [Layout(shard=4, expert=2), Layout(context=2, tensor=2, expert=2)]
# A comparison resets these keys, since it draws its own weights and tokens, and takes no optimizer step.
UNCOMPARED = (
    *("job", "optimizer", "parallelism", "checkpoint", "validation", "callbacks", "phases"),
    *("model.converters", "model.tokenizer_path", "training.enable_cpu_offload"),
    *("training.sources", "training.lanes", *ONE_SOURCE),
)
MAX_PARAMETERS = 50_000_000
MAX_POSITIONS = 256
# The tolerance is relative to a gradient's norm. Rounding in float32 comes to about a hundredth of it.
TOLERANCE = 1e-4
# A weight that starts at 0 would hide the gradients of all layers before it.
NOISE = 0.05
MODEL_SEED = 0
TEACHER_SEED = 1
# This joins a block's name to the name of one of its sums.
SUM_OF = "'s "


@dataclass(frozen=True)
class Comparison:
    """A Comparison has one model, resolved for a plain loop and for some layouts with equally many ranks."""

    plain: RunSpec
    specs: list[RunSpec]
    rows: int = 1
    """The plain loop passes this many sequences a call. With 1, a model that mixes them differs in every layout."""
    is_training: bool = True
    """False turns dropout off, whose random numbers differ between layouts."""


def check_gradients(config: Config) -> bool:
    """Print a line for each layout. Return True if none gave a wrong gradient, even if some were refused."""
    if config.checkpoint.initial_load_path:
        print("checkpoint.initial_load_path is not read, so [model] alone gives the model's shape", flush=True)
    if config.phases:
        print("The keys of [[phases]] are not checked. To check a phase, give its keys as flags", flush=True)
    config = for_comparing(config)
    without_objective = config.with_values({}, "derived", without=["objective"])
    model = resolve_run(without_objective, Resources(1, 1, Card("CPU", math.inf, None))).current.spec.model
    raise_if_any(objective_problems(config, model))
    # The real teacher may be far too large, so one of the model's own size stands in for it.
    teacher = ModelDefinition(model.args) if config.objective.used_teacher else None
    plain = resolve_spec_for(model, config, 1, teacher)
    if plain.model.parameter_count > MAX_PARAMETERS:
        raise UserError(
            f"The model has {plain.model.parameter_count:,} parameters, and a check takes at most {MAX_PARAMETERS:,}. "
            "Shrink it with flags such as --model.flavor debugmodel, --model.dim and --model.n_layers"
        )
    print(
        f"{config.model.name} in float32, on {GLOBAL_BATCH} random sequences of {config.training.seq_len}", flush=True
    )
    specs = []
    for layout in [*LAYOUTS, *SPARSE_LAYOUTS] if plain.args.moe else LAYOUTS:
        try:
            specs.append(resolve_spec_for(plain.model, with_layout(config, layout), RANKS, teacher))
        except UserError as refusal:
            print(f"{layout.description}: refused", *refusal.problems, sep="\n  ", flush=True)
    comparison = Comparison(plain, specs)
    if plain.model.class_name and not is_repeatable(comparison):
        print("It draws random numbers in training, so it is compared in evaluation mode", flush=True)
        comparison = replace(comparison, is_training=False)
    return not (specs and compare(comparison, is_shown=True))


def compare(comparison: Comparison, is_shown: bool) -> dict[str, str]:
    """Start the ranks, and return the layouts with wrong gradients, each with what is wrong."""
    ranks = comparison.specs[0].layout.world_size
    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.multiprocessing.spawn(_rank, (folder, comparison, is_shown), ranks)
        except (torch.multiprocessing.ProcessRaisedException, torch.multiprocessing.ProcessExitedException) as error:
            raise UserError(f"The model fails in that layout.{error}") from None
        return json.loads(Path(folder, "wrong.json").read_text())


def is_repeatable(comparison: Comparison) -> bool:
    """Return whether the plain loop's gradients are finite, and the same whatever torch's generator draws."""
    results = []
    with torch.random.fork_rng(devices=[]):
        for seed in (0, 1):
            torch.default_generator.manual_seed(seed)
            results.append(_plain_loop(comparison))
    first, second = results
    return all((first[name] - second[name]).norm() <= 0.1 * TOLERANCE * scale for name, scale in _scales(first).items())


def for_comparing(config: Config) -> Config:
    """Return the config in float32, with only the model, the loss, freezing, recomputation and compilation."""
    values = {
        "training.local_batch_size": LOCAL_BATCH,
        "training.global_batch_size": GLOBAL_BATCH,
        "training.seq_len": min(config.training.seq_len, MAX_POSITIONS),
        "training.mixed_precision_param": "float32",
        "training.mixed_precision_reduce": "float32",
        "model.eos_id": 0,
    }
    checkpointing = config.activation_checkpoint
    if checkpointing.mode == "auto" and checkpointing.is_mode_written:
        values |= {"activation_checkpoint.mode": "selective", "activation_checkpoint.selective_ac_option": "op"}
    return config.with_values(values, "derived", without=UNCOMPARED)


def with_layout(config: Config, layout: Layout) -> Config:
    """Return the config with the degrees of that layout."""
    degrees = {f"parallelism.{DEGREE_KEYS[name]}": degree for name, degree in asdict(layout).items()}
    return config.with_values(degrees, "derived")


def _rank(rank: int, folder: str, comparison: Comparison, is_shown: bool) -> None:
    """Run one rank of the comparison. Rank 0 writes the wrong layouts into `folder`."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    ranks = comparison.specs[0].layout.world_size
    is_shown = is_shown and rank == 0
    expected = _plain_loop(comparison)
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(minutes=10), ranks, rank)
    wrong_layouts = {}
    for spec in comparison.specs:
        layout = spec.layout.description
        if is_shown:
            print(f"{layout}: ", end="", flush=True)
        own_errors = _errors(replace(spec, model=comparison.plain.model), comparison.is_training, expected)
        all_errors: list[Any] = [None] * ranks
        dist.all_gather_object(all_errors, own_errors)
        errors = sorted((item for own in all_errors for item in own.items()), key=lambda item: -item[1])
        wrong = dict.fromkeys(wildcard_layer_index(name) for name, error in errors if error > TOLERANCE)
        if wrong:
            wrong_layouts[layout] = f"by up to {errors[0][1]:.1e}, in {', '.join(wrong)}"
        if is_shown:
            print(f"WRONG, {wrong_layouts[layout]}" if wrong else f"right, to within {errors[0][1]:.1e}", flush=True)
    if rank == 0:
        Path(folder, "wrong.json").write_text(json.dumps(wrong_layouts))
    dist.destroy_process_group()


def _tokens(spec: RunSpec) -> Tensor:
    size = spec.global_batch_size, spec.config.training.seq_len + 1
    return torch.randint(spec.args.vocab_size, size, generator=torch.Generator().manual_seed(0))


def _draw_weights(module: nn.Module, model: ModelDefinition, seed: int) -> None:
    rules = dict(model.rules)
    for name, _ in module.named_parameters():
        rules[name] = replace(rules[name], std=max(rules[name].std, NOISE))
    initialize(module, rules, seed=seed, shard_of=own_shard)


def _plain_model(model: ModelDefinition, spec: RunSpec, seed: int) -> Transformer:
    module = model.copy().to_empty(device="cpu")
    module.document_end = spec.document_end
    _draw_weights(module, model, seed)
    return module


def _plain_loop(comparison: Comparison) -> dict[str, Tensor]:
    """Compute the gradients and the named sums in one process, with whole logits and torch's own loss."""
    spec = comparison.plain
    tokens = _tokens(spec)
    model = _plain_model(spec.model, spec, MODEL_SEED).train(comparison.is_training)
    teacher = _plain_model(spec.teacher, spec, TEACHER_SEED) if spec.teacher else None
    plain_loss = PlainLoss(model, load_objective(spec.config.objective), spec.config.training.z_loss, teacher)
    model.output.loss = plain_loss
    sums: dict[tuple[str, str], Tensor] = {}

    def keep_sums(layer: str) -> Any:
        return lambda _, inputs, output: sums.update({(layer, name): value for name, value in output[1].items()})

    for layer in {layer for layer, _ in model.sums.rules}:
        model.layers[layer].register_forward_hook(keep_sums(layer))
    labels = tokens[:, 1:].numel()
    totals: dict[str, Any] = {}
    for rows in tokens.split(comparison.rows):
        loss = model(rows[:, :-1].contiguous(), rows[:, 1:].contiguous())
        blocks_with = Counter(name for _, name in sums)
        for (layer, name), value in sums.items():
            loss = loss + model.sums.rules[layer, name].weight * value.sum() / blocks_with[name]
            key = f"layers.{layer}{SUM_OF}{name}"
            totals[key] = totals.get(key, 0) + value.detach() / labels
        (loss / labels).backward()
    totals |= {f"layers.{HEAD}{SUM_OF}{name}": total / labels for name, total in plain_loss.sums.items()}
    return {name: _gradient(parameter) for name, parameter in model.named_parameters()} | totals


def _errors(spec: RunSpec, is_training: bool, expected: dict[str, Tensor]) -> dict[str, float]:
    """Return the error of each of this rank's shards, as a share of the whole gradient's norm."""
    step = build(spec, torch.device("cpu"))
    model = step.model
    _draw_weights(model.module, spec.model, MODEL_SEED)
    if model.teacher and spec.teacher:
        _draw_weights(model.teacher, spec.teacher, TEACHER_SEED)
    model.module.train(is_training)
    rows = _tokens(spec).chunk(spec.layout.data_parallel)[data_rank(model.mesh)].split(LOCAL_BATCH)
    step.compute_gradients([(part[:, :-1].contiguous(), part[:, 1:].contiguous()) for part in rows])
    differences = {
        name: local(_gradient(parameter)) - expected[name][own_shard(parameter)[1]]
        for name, parameter in model.module.named_parameters()
    }
    for (layer, name), mean in model.sums.end(sum_over_ranks).items():
        differences[f"layers.{layer}{SUM_OF}{name}"] = mean - expected[f"layers.{layer}{SUM_OF}{name}"]
    scales = _scales(expected)
    errors = {name: float(error.norm()) / scales[name] for name, error in differences.items()}
    return {name: error if math.isfinite(error) else math.inf for name, error in errors.items()}


def _scales(expected: dict[str, Tensor]) -> dict[str, float]:
    """Return each gradient's norm, with a floor for one that is 0 but for rounding, as that of a key's bias is."""
    norms = {name: float(values.norm()) for name, values in expected.items()}
    least = 1e-3 * max(norm for name, norm in norms.items() if SUM_OF not in name)
    return {name: max(norm, least) for name, norm in norms.items()}


def _gradient(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
