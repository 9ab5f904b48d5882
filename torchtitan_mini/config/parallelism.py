"""This module defines the [parallelism] table."""

from typing import Annotated, Literal

from pydantic import Field

from torchtitan_mini.config.model import Layers
from torchtitan_mini.config.section import Section

MAX_RANKS = 2**20

Count = Annotated[int, Field(gt=0, le=MAX_RANKS)]
PipelineSchedule = Literal["GPipe", "1F1B", "Interleaved1F1B", "InterleavedZeroBubble", "ZBVZeroBubble"]
# These schedules split each backward pass into one for the inputs and one for the weights.
ZERO_BUBBLE_SCHEDULES = ("InterleavedZeroBubble", "ZBVZeroBubble")


class ParallelismConfig(Section):
    """The [parallelism] table says how the model and the batch are split across ranks."""

    data_parallel_shard_degree: Annotated[int, Field(ge=-1, le=MAX_RANKS)] = -1
    """The number of ranks that shard one copy of the weights (FSDP). -1: all ranks that the other degrees leave
    over."""
    data_parallel_replicate_degree: Count = 1
    """The number of replicas of the weights. Together with sharding, this is HSDP."""
    tensor_parallel_degree: Count = 1
    """The number of ranks that split each matrix product, the sequence between products, and the loss."""
    pipeline_parallel_degree: Count = 1
    """The number of ranks that the layers are divided among."""
    pipeline_parallel_schedule: PipelineSchedule = "1F1B"
    """The pipeline schedule. The interleaved and zero-bubble schedules run two or more stages on each rank."""
    pipeline_parallel_microbatch_size: Count = 1
    """The number of sequences in each micro-batch that a pipeline cuts the local batch into."""
    pipeline_parallel_layers_per_stage: Count | None = None
    """Use enough stages that they have at most this many layers on average. Unset: as few stages as the schedule
    allows."""
    pipeline_parallel_first_stage_less_layers: Layers = 0
    """How many layers the embedding counts as when the stages are balanced."""
    pipeline_parallel_last_stage_less_layers: Layers | None = None
    """How many layers the output head counts as when the stages are balanced. Unset: estimated from its FLOPs."""
    module_fqns_per_model_part: list[list[str]] | None = None
    """The modules of each stage, as lists of tok_embeddings, layers.N, norm and output. Unset: the stages are
    balanced."""
    context_parallel_degree: Count = 1
    """The number of ranks that split each sequence. Inside attention, these ranks split the heads instead."""
    expert_parallel_degree: Count = 1
    """The number of ranks that split the experts. They are taken from the FSDP ranks, so the world size does not
    change."""
    fsdp_reshard_after_forward: Literal["default", "always", "never"] = "default"
    """Whether to free gathered weights after the forward pass. default frees them, except with tied weights, one shard
    or a pipeline."""
    enable_async_tensor_parallel: bool = False
    """Overlap tensor-parallel communication with matrix products. This needs CUDA and a compiled model."""
