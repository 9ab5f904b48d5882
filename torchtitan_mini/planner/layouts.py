"""The layouts that a job could have, and a rough rule for which to try first."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import Any, NamedTuple

from torchtitan_mini.data.sources import default_lanes, is_stream, training_sources
from torchtitan_mini.job.spec import RunSpec
from torchtitan_mini.parallel.layout import DEGREE_KEYS, Layout
from torchtitan_mini.utils.divisors import divisors

NODE = 8
# Round figures for an H100: 400 TFLOP/s in training, 400 GB/s inside a node, and one link of 50 GB/s out of it.
FLOPS_A_BYTE = 1000
RULE = (
    "least overhead first, which is recomputation + pipeline bubble + communication, as shares of the step's FLOPs. "
    f"A byte costs {FLOPS_A_BYTE:,} FLOPs in a node of {NODE}, and up to {NODE * FLOPS_A_BYTE:,} between nodes. "
    "Without a pipeline, FSDP's mostly overlap with the work, and count a quarter. The bubble is 1F1B's. "
    "Shown is the best for each pair of context and tensor degrees, and the best pipeline. "
    "This is an order to try them in, and promises no speed"
)
# The settings and the overhead of each. A forward pass is a third of a step; op repeats only its cheap operators.
CHECKPOINTING: dict[str, tuple[dict[str, str], float]] = {
    "none": ({"mode": "none"}, 0),
    "op": ({"mode": "selective", "selective_ac_option": "op"}, 1 / 20),
    "every 2nd": ({"mode": "selective", "selective_ac_option": "2"}, 1 / 6),
    "full": ({"mode": "full"}, 1 / 3),
}


class Overhead(NamedTuple):
    recompute: float
    bubble: float
    communication: float


@dataclass(frozen=True)
class Choice:
    layout: Layout
    local_batch_size: int
    global_batch_size: int
    recompute: str

    @property
    def settings(self) -> dict[str, dict[str, Any]]:
        return {
            "training": {"local_batch_size": self.local_batch_size, "global_batch_size": self.global_batch_size},
            "parallelism": {DEGREE_KEYS[name]: degree for name, degree in asdict(self.layout).items()},
            "activation_checkpoint": CHECKPOINTING[self.recompute][0],
        }


def lanes_needed(spec: RunSpec, global_batch_size: int, data_ranks: int) -> int | None:
    """A value for training.lanes, if the job streams and its own would not go round."""
    training = spec.config.training
    streams = any(map(is_stream, training_sources(training)))
    return data_ranks if streams and (training.lanes or default_lanes(global_batch_size)) % data_ranks else None


def expert_degrees(spec: RunSpec, sharers: int) -> list[int]:
    return divisors(math.gcd(spec.args.moe.num_experts if spec.args.moe else 1, sharers))


def choices(spec: RunSpec) -> Iterator[Choice]:
    """At the plan's GPUs and global batch. Some are impossible, which is for the trainer's own checks to say."""
    gpus, batch, heads = spec.layout.world_size, spec.global_batch_size, spec.args.n_heads
    degrees = product(divisors(gpus, spec.args.n_layers), divisors(heads), divisors(heads, NODE))
    for pipeline, context, tensor in degrees:
        data, spare = divmod(gpus, pipeline * context * tensor)
        if spare or batch % data or heads % (context * tensor):
            continue
        # Shards over all ranks, over one node, or over none, and as the config has them.
        shards = {data, NODE // (context * tensor), 1, spec.layout.shard} & set(divisors(data))
        for shard, local, recompute in product(sorted(shards, reverse=True), divisors(batch // data), CHECKPOINTING):
            layout = Layout(pipeline=pipeline, replicate=data // shard, shard=shard, context=context, tensor=tensor)
            for expert in expert_degrees(spec, shard * context):
                yield Choice(replace(layout, expert=expert), local, batch, recompute)


def overhead(choice: Choice, spec: RunSpec, parameters: int, flops_per_token: int) -> Overhead:
    layout, args = choice.layout, spec.args
    pipeline, tensor, sharers = layout.pipeline, layout.tensor, layout.shard * layout.context
    passes = choice.global_batch_size // (choice.local_batch_size * layout.data_parallel)
    tokens = spec.tokens_per_step / (layout.data_parallel * layout.context)
    weights, layer_tokens = parameters / (pipeline * tensor), tokens * args.n_layers / pipeline
    in_attention = 2 * (args.n_heads + args.n_kv_heads) * args.head_dim / tensor
    fsdp_bytes = (2 + 2 + 4) / 4 if pipeline == 1 else 2 + 4  # Gathers in bfloat16, and sums in float32.
    moe, of_experts, routed = args.moe, 0.0, 0.0
    if moe:
        sparse_layers = (args.n_layers - moe.first_dense_layers) / pipeline
        of_experts = sparse_layers * 3 * moe.num_experts * moe.hidden_dim * args.dim / tensor
        routed = sparse_layers * tokens * moe.top_k * args.dim
    # A group's size, the distance between its ranks, and the bytes that one of them handles in a step.
    groups = [
        (tensor, 1, 8 * 2 * layer_tokens * args.dim),  # Eight collectives a block, in bfloat16.
        # Q, K, V and the result, in each direction. Across nodes, an all-to-all cannot pass data on inside them.
        (layout.context, tensor if layout.context * tensor <= NODE else NODE, 2 * 2 * layer_tokens * in_attention),
        (sharers, tensor, fsdp_bytes * (weights - of_experts) * passes),
        (sharers // layout.expert, layout.expert * tensor, fsdp_bytes * of_experts / layout.expert * passes),
        # There and back, in each direction.
        (layout.expert, tensor if layout.expert * tensor <= NODE else NODE, 4 * 2 * routed),
        (layout.replicate, sharers * tensor, 2 * 4 * weights / sharers),
        (pipeline, layout.world_size // pipeline, 2 * 2 * tokens * args.dim / tensor),
    ]
    # A group that leaves the node has the links of only its own ranks there.
    sent = sum(size * (1 - 1 / n) * (1 if n * apart <= NODE else min(apart, NODE)) for n, apart, size in groups)
    micro_batches = choice.local_batch_size / spec.config.parallelism.pipeline_parallel_microbatch_size
    work = flops_per_token * spec.tokens_per_step / layout.world_size
    return Overhead(CHECKPOINTING[choice.recompute][1], (pipeline - 1) / micro_batches, sent * FLOPS_A_BYTE / work)
