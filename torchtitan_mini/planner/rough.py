"""This module estimates a step's time with no trace, to order the thousands of candidates of a search."""

import math
from statistics import fmean

from torchtitan_mini.job.spec import RunSpec
from torchtitan_mini.model.mixers import layer_mixers
from torchtitan_mini.parallel.stages import STAGES_A_RANK
from torchtitan_mini.planner.cluster import Cluster
from torchtitan_mini.planner.layouts import CHECKPOINTING, Choice
from torchtitan_mini.planner.ledger import Collective, CollectiveKind
from torchtitan_mini.planner.timing import CALL_SECONDS, bubble, exposed_seconds
from torchtitan_mini.planner.trace import IMBALANCE
from torchtitan_mini.runtime.roofline import Kernel, kernel_seconds
from torchtitan_mini.utils.internals.fsdp_in_place import MAX_SHARDS

# These figures are rounded from traces: the host's calls for one layer and micro-batch, and the bytes moved for a
# parameter.
LAYER_CALLS = 150
UPDATE_BYTES = 36
FSDP_COPY_BYTES = 16
IN_PLACE_BYTES = 4
ACCUMULATION_BYTES = 10
# Muon's five iterations take about this many FLOPs for each parameter, times the shorter side of its matrix.
MUON_FLOPS = 25


def _copied_bytes(weights: float, shards: int) -> float:
    return weights * (IN_PLACE_BYTES if shards <= MAX_SHARDS else FSDP_COPY_BYTES)


class RoughRule:
    """A RoughRule estimates the step time of any layout of one job, from formulas."""

    def __init__(self, spec: RunSpec, cluster: Cluster) -> None:
        self.spec = spec
        self.cluster = cluster
        self.exchanged_width = fmean(mixer.exchanged_width(spec.args) for mixer in layer_mixers(spec.args))
        self.world_size = spec.layout.world_size
        own_flops = spec.flops_per_token * spec.tokens_per_step / self.world_size
        self.computing = kernel_seconds(Kernel("product", 0, own_flops), cluster.rates)
        moe = spec.args.moe
        self.orthogonalizing = 0.0
        if spec.config.optimizer.name == "Muon":
            side = min(moe.hidden_dim, spec.args.dim) if moe else spec.args.dim
            flops = MUON_FLOPS * side * spec.model.non_embedding_parameter_count
            self.orthogonalizing = kernel_seconds(Kernel("product", 0, flops), cluster.rates)
        self.sparse_layers = spec.args.n_layers - moe.first_dense_layers if moe else 0
        self.expert_parameters = self.sparse_layers * 3 * moe.num_experts * moe.hidden_dim * spec.args.dim if moe else 0
        self.experts_share = (
            6 * self.expert_parameters * moe.top_k / moe.num_experts / spec.flops_per_token if moe else 0
        )

    def seconds(self, choice: Choice) -> float:
        layout = choice.layout
        settings = self.spec.config.parallelism
        sequences = settings.pipeline_parallel_microbatch_size if layout.pipeline > 1 else choice.local_batch_size
        micro_batches = choice.local_batch_size / sequences
        passes = choice.global_batch_size // (choice.local_batch_size * layout.data_parallel)

        recomputed = CHECKPOINTING[choice.recompute][1]
        busy = self.computing * (1 + recomputed) / passes
        # Recomputing a third of the work repeats half of the collectives.
        busy += micro_batches * (1 + 1.5 * recomputed) * self._blocking(choice, sequences)
        if layout.expert > 1:
            busy += (IMBALANCE - 1) * self.experts_share * self.computing / passes
        host = micro_batches * self.spec.args.n_layers / layout.pipeline * LAYER_CALLS * CALL_SECONDS
        busy = max(busy, host * (1 + recomputed))

        weights = self.spec.model.parameter_count / (layout.pipeline * layout.tensor)
        experts = self.expert_parameters / (layout.pipeline * layout.tensor)
        shard_count = layout.shard * layout.context
        sharding = self._sharding(choice, weights - experts, shard_count, layout.tensor)
        sharding += self._sharding(
            choice, experts / layout.expert, shard_count // layout.expert, layout.expert * layout.tensor
        )
        gathered = weights - experts + experts / layout.expert
        replicas = self._collective(
            "all_reduce", 4 * weights / shard_count, layout.replicate, shard_count * layout.tensor
        )
        if layout.pipeline > 1:
            # A stage adds each micro-batch's gradients to whole ones in float32.
            busy += micro_batches * self._memory_seconds(ACCUMULATION_BYTES * gathered)
            stages = STAGES_A_RANK[settings.pipeline_parallel_schedule][0]
            idling = busy * bubble(settings.pipeline_parallel_schedule, layout.pipeline, stages, micro_batches)
            waiting = passes * (idling + (sharding + replicas) / stages)
        else:
            waiting = (passes - 1) * self._exposed(sharding, busy) + self._exposed(sharding + replicas, busy)
        copied = _copied_bytes(weights - experts, shard_count)
        copied += _copied_bytes(experts / layout.expert, shard_count // layout.expert)
        moving = self._memory_seconds(passes * copied + UPDATE_BYTES * weights / shard_count)
        # Each replica repeats Muon's work.
        updating = self.orthogonalizing * layout.replicate / self.world_size
        return passes * busy + waiting + moving + updating

    def _blocking(self, choice: Choice, sequences: int) -> float:
        """Return the seconds of the collectives that a micro-batch waits for, in both passes and with copies."""
        layout = choice.layout
        args = self.spec.args
        tokens = sequences * self.spec.config.training.seq_len / layout.context
        hidden = 2 * tokens * args.dim
        layer = 8 * self._collective("all_gather", hidden, layout.tensor, 1)
        if layout.tensor > 1 and sequences > 1:
            # The positions of several sequences do not arrive in their order.
            layer += 8 * self._memory_seconds(2 * hidden)
        if layout.context > 1:
            # Each of the four exchanges carries half of the width on average, at two bytes a value.
            heads = tokens * self.exchanged_width / layout.tensor
            layer += 4 * (
                self._collective("all_to_all", heads, layout.context, layout.tensor) + self._memory_seconds(4 * heads)
            )
        seconds = layer * args.n_layers / layout.pipeline
        if args.moe and layout.expert > 1:
            rows = IMBALANCE * hidden * args.moe.top_k
            trip = self._collective("all_to_all", rows, layout.expert, layout.tensor) + self._memory_seconds(2 * rows)
            seconds += 4 * trip * self.sparse_layers / layout.pipeline
        stride = self.world_size // layout.pipeline
        return seconds + 2 * self._collective("send", hidden / layout.tensor, layout.pipeline, stride)

    def _sharding(self, choice: Choice, weights: float, ranks: int, stride: int) -> float:
        """Return the seconds of FSDP's collectives in one pass."""
        if not weights:
            return 0
        layers = math.ceil(self.spec.args.n_layers / choice.layout.pipeline)
        gathers = 1 if choice.layout.pipeline > 1 else 2
        gather = self._collective("all_gather", 2 * weights / layers, ranks, stride)
        if ranks <= MAX_SHARDS and choice.layout.replicate == choice.layout.pipeline == 1:
            reduction = self._collective("all_to_all", 2 * weights / layers, ranks, stride)
        else:
            reduction = self._collective("reduce_scatter", 4 * weights / layers, ranks, stride)
        return layers * (gathers * gather + reduction)

    def _exposed(self, background: float, busy: float) -> float:
        return exposed_seconds(background, background / self.spec.args.n_layers, busy)

    def _collective(self, kind: CollectiveKind, size: float, ranks: int, stride: int) -> float:
        return self.cluster.seconds(Collective(kind, size, ranks, stride), self.world_size)

    def _memory_seconds(self, size: float) -> float:
        return kernel_seconds(Kernel("eager", size), self.cluster.rates)
