"""This module searches for the fastest layouts that fit, and for the fewest GPUs on which any does."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import product
from typing import NamedTuple

from tqdm import tqdm

from torchtitan_mini.config.parallelism import ParallelismConfig
from torchtitan_mini.job.checks import resolve_spec
from torchtitan_mini.job.machine import state_bytes
from torchtitan_mini.job.spec import RunSpec
from torchtitan_mini.parallel.layout import Layout, split_problems
from torchtitan_mini.planner.cluster import Cluster
from torchtitan_mini.planner.estimate import Estimate, capacity, estimate, with_layers
from torchtitan_mini.planner.fake import fake_group
from torchtitan_mini.planner.layouts import CHECKPOINTING, Choice, choices, expert_degrees
from torchtitan_mini.planner.rough import RoughRule
from torchtitan_mini.planner.timing import step_parts
from torchtitan_mini.planner.trace import trace
from torchtitan_mini.planner.tracker import ACTIVATIONS
from torchtitan_mini.runtime.device import Card
from torchtitan_mini.utils.divisors import divisors
from torchtitan_mini.utils.errors import collect_problems

MAX_GPUS = 16384
# A longer pattern of layers takes too long to trace just for a lower bound.
MAX_TRACED_PERIOD = 8


class Found(NamedTuple):
    """A Found holds a choice that fits, with its spec and its estimate."""

    choice: Choice
    spec: RunSpec
    estimate: Estimate


class Search:
    def __init__(self, spec: RunSpec, card: Card, cluster: Cluster | None = None) -> None:
        """Prepare a search for one job. Without a `cluster`, layouts are ranked as on nodes of H100s."""
        self.spec = spec
        self.card = card
        self.cluster = cluster or Cluster()
        self.dense_layers = spec.args.moe.first_dense_layers if spec.args.moe else 0
        self.layer_parameters = min(
            sum(weight.numel() for weight in block.parameters()) for block in spec.model.meta.layers.values()
        )
        is_offloaded = spec.config.training.enable_cpu_offload and card.is_gpu
        self.state = 0 if is_offloaded else state_bytes(spec)
        self.state_without_gradients = 0 if is_offloaded else state_bytes(spec, with_gradients=False)
        self._kept = cache(self._kept_activations)

    def best(self, count: int) -> list[Found]:
        """Return up to `count` layouts that fit, the fastest first.

        They are the best for each pair of context and tensor degrees, and one pipeline, since those are slow to trace.
        """
        candidates = sorted(
            choices(self.spec, self.cluster.gpus_per_node), key=RoughRule(self.spec, self.cluster).seconds
        )
        found: dict[tuple[int, ...], Found] = {}
        with tqdm(
            desc="Layouts that fit", total=count, leave=False, bar_format="{l_bar}{bar}| {elapsed}{postfix}"
        ) as bar:
            for tried, choice in enumerate(candidates):
                degrees = (choice.layout.context, choice.layout.tensor) if choice.layout.pipeline == 1 else ()
                bar.set_postfix_str(f"{tried:,} of {len(candidates):,} tried", refresh=False)
                bar.update(len(found) - bar.n)
                result = None if degrees in found else self.fitting(choice)
                if result:
                    found[degrees] = result
                if len(found) == count:
                    break
        return sorted(found.values(), key=self.seconds)

    def seconds(self, found: Found) -> float:
        return sum(step_parts(found.spec, found.estimate.ledgers, self.cluster))

    def fewest_gpus(self) -> Choice | None:
        """Return a layout that fits on the fewest GPUs, if there is one.

        It tries the first twelve possible counts, in whole nodes above one node, and then multiples of eight nodes.
        """
        least = self.state / capacity(self.card)
        node = self.cluster.gpus_per_node
        near = [gpus for gpus in [*range(1, node), *range(node, MAX_GPUS + 1, node)] if gpus >= least][:12]
        far = [gpus for gpus in range(8 * node, MAX_GPUS + 1, 8 * node) if gpus > max(near, default=MAX_GPUS)]
        leanest = cache(self.leanest)

        def counts() -> Iterator[int]:
            yield from near
            yield from far[bisect_left(far, True, key=lambda gpus: bool(leanest(gpus))) :][:1]

        return next(filter(None, map(leanest, tqdm(counts(), desc="Cluster sizes", unit="", leave=False))), None)

    def leanest(self, gpus: int) -> Choice | None:
        """Return the layout that needs least memory on these GPUs, if it fits.

        That layout runs one sequence at a time, split over as many ranks as possible, with full recomputation.
        """
        heads = self.spec.args.n_heads
        degrees = product(divisors(heads, self.cluster.gpus_per_node), divisors(heads))
        splits = [(tensor * context, tensor) for tensor, context in degrees]
        for ranks, tensor in sorted((split for split in splits if gpus % split[0] == 0), reverse=True):
            layout = Layout(shard=gpus // ranks, context=ranks // tensor, tensor=tensor)
            expert = expert_degrees(self.spec, gpus // tensor)[-1]
            choice = Choice(replace(layout, expert=expert), 1, gpus // ranks, "full")
            if self.resolved(choice):
                return choice if self.fitting(choice) else None
        return None

    def fitting(self, choice: Choice) -> Found | None:
        """Trace a choice, and return the result if it fits."""
        if self.floor(choice) > capacity(self.card):
            return None
        spec = self.resolved(choice)
        if not spec:
            return None
        result = estimate(spec, self.card, whole=False, give_up=True)
        return Found(choice, spec, result) if result.peak <= capacity(self.card) else None

    def floor(self, choice: Choice) -> float:
        """Return a lower bound on the peak, from state and saved activations.

        It rules out most choices with no trace.
        """
        layout = choice.layout
        config = self.spec.config
        shard_count = layout.world_size // layout.replicate
        period = self._traceable_period()
        if self.state / shard_count > capacity(self.card) or not period:
            return self.state / shard_count
        n_layers = self.spec.args.n_layers
        layers = n_layers // layout.pipeline
        periods = max(layers - self.dense_layers, 0) // period
        activations = self._kept(layout.tensor, choice.recompute, period) * periods / layout.context
        if layout.pipeline == 1:
            accumulates = choice.global_batch_size > choice.local_batch_size * layout.data_parallel
            return (
                self.state if accumulates else self.state_without_gradients
            ) / shard_count + activations * choice.local_batch_size
        # A full pipeline's first rank holds a micro-batch for each rank, and its layers' gradients are not sharded.
        size = config.parallelism.pipeline_parallel_microbatch_size
        in_flight = min(layout.pipeline * size, choice.local_batch_size - size)
        gathered = 4 if config.parallelism.fsdp_reshard_after_forward == "always" else 4 + 2
        layer_parameters = self.layer_parameters / (layout.tensor * layout.expert)
        return (
            self.state_without_gradients / shard_count + activations * in_flight + gathered * layer_parameters * layers
        )

    def _traceable_period(self) -> int | None:
        """Return the period of the layers, or None if `_kept_activations` cannot trace one."""
        args = self.spec.args
        period = self.spec.model.layer_period
        if not period or period > MAX_TRACED_PERIOD:
            return None
        # A model that lists its layers has no entries for a trace that is deeper than the model itself.
        lists_layers = args.layer_types or args.no_rope_layers
        traced_layers = self.dense_layers + 1 + math.lcm(period, 2) + 1
        return None if lists_layers and traced_layers > args.n_layers else period

    def _kept_activations(self, tensor: int, recompute: str, period: int) -> float:
        """Return the bytes that `period` consecutive layers save of one sequence for the backward pass."""
        config = self.spec.config.with_values(
            {
                "training": {"local_batch_size": 1, "global_batch_size": 1},
                "activation_checkpoint": CHECKPOINTING[recompute][0],
            },
            "derived",
            without=["objective"],
        )
        if any(
            split_problems(ParallelismConfig(tensor_parallel_degree=tensor), self.spec.args, config.training.seq_len)
        ):
            return math.inf
        spec = replace(self.spec, config=config, layout=Layout(tensor=tensor), teacher=None)
        # The span has whole periods, and an even number of layers for checkpointing of every second one.
        span = math.lcm(period, 2)
        first = self.dense_layers + 1
        with fake_group(0, tensor):
            phases = trace(with_layers(spec, [first + span + 1]), self.card)
        before, after = (next(usage for name, usage in phases if f"layers.{i}" in name) for i in (first, first + span))
        return (after[ACTIVATIONS] - before[ACTIVATIONS]) * period / span

    def resolved(self, choice: Choice) -> RunSpec | None:
        """Return the spec of a choice, or None if the trainer would refuse it."""
        config = collect_problems([], self.spec.config.with_values, choice.settings, "derived")
        if config is None:
            return None
        resolve = partial(resolve_spec, model=self.spec.model, teacher=self.spec.teacher)
        return collect_problems([], resolve, config, choice.layout.world_size)
