"""Which layers form each stage of a pipeline, and which rank runs it. Imports no torch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, count, pairwise

from torchtitan_mini.config.schema import Config, ParallelismConfig
from torchtitan_mini.errors import UserError, refuse
from torchtitan_mini.model.flavors import ModelShape

KEY = "parallelism.pipeline_parallel"
# The fewest and the most stages that a schedule runs on one rank.
STAGES_A_RANK = {
    "GPipe": (1, 1),
    "1F1B": (1, 1),
    "Interleaved1F1B": (2, math.inf),
    "InterleavedZeroBubble": (2, math.inf),
    "ZBVZeroBubble": (2, 2),
}


@dataclass(frozen=True)
class Stages:
    """The first stage also has the embedding, and the last has the final norm and the head."""

    schedule: str
    layers: list[range]
    ranks: list[int]
    micro_batches: int
    """Into which one local batch is cut."""


def plan_stages(config: Config, shape: ModelShape) -> Stages:
    settings = config.parallelism
    degree, schedule = settings.pipeline_parallel_degree, settings.pipeline_parallel_schedule
    number = _stage_count(settings, shape.n_layers)
    refuse([*_stage_problems(settings, shape, number), *_batch_problems(config), *_zero_bubble_problems(config)])
    is_v_shaped = schedule == "ZBVZeroBubble"
    ranks = [min(stage, number - 1 - stage) if is_v_shaped else stage % degree for stage in range(number)]
    if parts := settings.module_fqns_per_model_part:
        sizes = _written_sizes(parts, shape.n_layers)
    else:
        sizes = _balanced_sizes(config, shape, ranks)
    layers = [range(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]
    micro_batches = config.training.local_batch_size // settings.pipeline_parallel_microbatch_size
    return Stages(schedule, layers, ranks, micro_batches)


def _stage_count(settings: ParallelismConfig, n_layers: int) -> int:
    degree = settings.pipeline_parallel_degree
    if settings.module_fqns_per_model_part:
        return len(settings.module_fqns_per_model_part)
    if settings.pipeline_parallel_layers_per_stage:
        return degree * math.ceil(n_layers / (degree * settings.pipeline_parallel_layers_per_stage))
    return degree * STAGES_A_RANK[settings.pipeline_parallel_schedule][0]


def _balanced_sizes(config: Config, shape: ModelShape, ranks: list[int]) -> list[int]:
    """Each layer in turn goes to the cheapest stage. Costs are in layers, by FLOPs, so the embedding is free."""
    settings = config.parallelism
    projections = 2 * (shape.n_heads + shape.n_kv_heads) * shape.head_dim + 3 * shape.ffn_hidden_dim
    layer = shape.dim * projections + shape.n_heads * shape.head_dim * config.training.seq_len
    head = settings.pipeline_parallel_last_stage_less_layers
    sizes, costs = [1] * len(ranks), [1.0] * len(ranks)
    costs[0] += settings.pipeline_parallel_first_stage_less_layers
    costs[-1] += shape.dim * shape.vocab_size / layer if head is None else head

    def burden(stage: int) -> tuple[float, float, int]:
        # Between equals the later one wins, since earlier stages hold more activations.
        return costs[stage], sum(cost for cost, rank in zip(costs, ranks, strict=True) if rank == ranks[stage]), -stage

    for _ in range(shape.n_layers - len(ranks)):
        stage = min(range(len(ranks)), key=burden)
        sizes[stage] += 1
        costs[stage] += 1
    return sizes


def _written_sizes(parts: list[list[str]], n_layers: int) -> list[int]:
    in_order = ["tok_embeddings", *(f"layers.{index}" for index in range(n_layers)), "norm", "output"]
    sizes = [sum(name.startswith("layers.") for name in part) for part in parts]
    if [name for part in parts for name in part] != in_order or not all(sizes):
        raise UserError(
            f"parallelism.module_fqns_per_model_part: should name tok_embeddings, layers.0 to layers.{n_layers - 1}, "
            "norm and output, once each and in that order, with a layer in every stage"
        )
    return sizes


def _stage_problems(settings: ParallelismConfig, shape: ModelShape, number: int) -> Iterator[str]:
    degree, schedule = settings.pipeline_parallel_degree, settings.pipeline_parallel_schedule
    fewest, most = STAGES_A_RANK[schedule]
    if shape.tie_embeddings:
        yield (
            f"{KEY}_degree: the first and the last stage cannot share a tied embedding. "
            "Set model.tie_embeddings = false, or this degree to 1"
        )
    if degree * fewest > shape.n_layers:
        other = f', or {KEY}_schedule = "1F1B"' if degree <= shape.n_layers else ""
        yield (
            f"{KEY}_degree: {degree} with {schedule} makes {degree * fewest} stages, and model.n_layers is "
            f"{shape.n_layers}. Use a degree of at most {max(1, shape.n_layers // fewest)}{other}"
        )
    elif number % degree or not fewest <= number // degree <= min(most, shape.n_layers // degree):
        key = "parallelism.module_fqns_per_model_part"
        yield (
            f"{key if settings.module_fqns_per_model_part else f'{KEY}_layers_per_stage'}: makes {number} stages of "
            f"{shape.n_layers} layers, but {schedule} takes {fewest}{'' if most == fewest else ' or more'} on each of "
            f"{degree} ranks, with a layer in each. Leave the key out for {degree * fewest} stages"
        )


def _batch_problems(config: Config) -> Iterator[str]:
    settings, local = config.parallelism, config.training.local_batch_size
    degree, schedule = settings.pipeline_parallel_degree, settings.pipeline_parallel_schedule
    size = settings.pipeline_parallel_microbatch_size

    def suits(micro_batches: int) -> bool:
        rounds = micro_batches // degree
        return rounds > 0 and not (schedule.startswith("Interleaved") and micro_batches % rounds)

    if local % size or not suits(local // size):
        nearest = size * next(filter(suits, count(math.ceil(local / size))))
        in_rounds = ", in equal rounds" if schedule.startswith("Interleaved") else ""
        yield (
            f"training.local_batch_size: {local} makes {local / size:g} micro-batches of {KEY}_microbatch_size {size}, "
            f"but {schedule} on {degree} ranks needs {degree} or more whole ones{in_rounds}. {nearest} would work"
        )


def _zero_bubble_problems(config: Config) -> Iterator[str]:
    """These schedules run each backward pass in two halves, for the inputs and later for the weights."""
    schedule, recompute = config.parallelism.pipeline_parallel_schedule, config.activation_checkpoint
    obstacles = {
        'compiled blocks. Take "model" out of compile.components': (
            config.compile.enable and "model" in config.compile.components
        ),
        'per-operator recomputation. Set activation_checkpoint.mode = "none"': (
            recompute.mode == "selective" and recompute.selective_ac_option == "op"
        ),
        "freed weights. Leave parallelism.fsdp_reshard_after_forward out": (
            config.parallelism.fsdp_reshard_after_forward == "always"
        ),
    }
    for obstacle, is_there in obstacles.items():
        if is_there and schedule.endswith("ZeroBubble"):
            yield f"{KEY}_schedule: {schedule} cannot split the backward pass of {obstacle}, or use Interleaved1F1B"
