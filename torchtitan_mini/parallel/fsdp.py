"""This module applies FSDP2. Every layout uses it, even one rank, so that all get the same mixed precision."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import pairwise

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import Shard

from torchtitan_mini.model.contract import ParameterRule
from torchtitan_mini.model.sums import NamedSums
from torchtitan_mini.objectives.chunked import ChunkedLoss
from torchtitan_mini.parallel.forward_backward import ForwardBackward
from torchtitan_mini.parallel.mesh import fsdp_mesh, set_timeout
from torchtitan_mini.parallel.shards import local
from torchtitan_mini.runtime import device as devices
from torchtitan_mini.utils.internals.fsdp import narrow_reductions
from torchtitan_mini.utils.internals.fsdp_in_place import communicate_in_place, needs_prefetch


@dataclass(frozen=True)
class ShardedModel:
    """A ShardedModel holds a module whose parameters are final. Optimizers are built from it and from nothing else."""

    module: nn.Module
    mesh: DeviceMesh
    device: torch.device
    compute_dtype: torch.dtype
    matrices: Mapping[str, ParameterRule]
    """`matrices` holds the matrices that Muon trains, by name."""
    roles: Mapping[str, str]
    """`roles` holds the role by which a group can choose each parameter, for all stages of a pipeline."""
    blocks: Mapping[str, nn.Module] = field(default_factory=dict)
    """`blocks` holds the blocks that may update their buffers from `sums`, by layer."""
    sums: NamedSums = field(default_factory=lambda: NamedSums({}))
    pipeline: ForwardBackward | None = None
    """In a pipeline, `module` has only this rank's stages, and `pipeline` runs them."""
    step_context: Callable[[nn.Module], AbstractContextManager[object]] = nullcontext
    """The step enters this context with `module`, around its forward and backward passes."""
    expert_mesh: DeviceMesh | None = None
    loss: ChunkedLoss = field(default_factory=ChunkedLoss)
    """`loss` is the loss that the output head of the trainer's own model calls."""
    teacher: nn.Module | None = None
    """This frozen model is sharded beside `module`. Its weights are NaN until they are loaded."""
    frozen: Collection[str] = ()
    """These parameters and buffers keep their values."""

    @property
    def update_device(self) -> torch.device:
        """Return the device on which the weights are stored and updated. With offloading, that is the CPU."""
        return next(self.module.parameters()).device

    def set_timeout(self, seconds: int) -> None:
        """Set how long a collective of any of the model's process groups may wait."""
        set_timeout(self.mesh, seconds, self.expert_mesh)


def apply_fsdp(
    module: nn.Module,
    units: Sequence[nn.Module],
    mesh: DeviceMesh,
    compute_dtype: torch.dtype,
    *,
    reduce_dtype: torch.dtype = torch.float32,
    stay_gathered: Collection[nn.Module] = (),
    forward_only: Collection[nn.Module] = (),
    stacks: Collection[nn.Parameter] = (),
    cpu_offload: bool = False,
    pin_memory: bool = True,
    cast_inputs: bool = False,
) -> None:
    """Shard each unit on its own, and all other parameters with `module`. Gradients are summed, never averaged.

    The units in `stay_gathered` keep their gathered weights for the backward pass, and those in `forward_only` do not
    read their weights in it. `stacks` are the parameters that hold one matrix for each expert.
    """
    data_mesh = fsdp_mesh(mesh)
    pin = pin_memory and devices.is_gpu(torch.device(mesh.device_type))
    placements = {stack: _even_split(stack, data_mesh.shape[-1]) for stack in stacks}
    for unit in [*units, module]:
        sharded = fully_shard(
            unit,
            mesh=data_mesh,
            reshard_after_forward=unit not in stay_gathered,
            shard_placement_fn=placements.get if stacks else None,
            mp_policy=MixedPrecisionPolicy(compute_dtype, torch.float32, cast_forward_inputs=cast_inputs),
            offload_policy=CPUOffloadPolicy(pin_memory=pin) if cpu_offload else OffloadPolicy(),
        )
        if reduce_dtype != torch.float32:
            narrow_reductions(unit, reduce_dtype)
        if unit in forward_only:
            sharded.set_unshard_in_backward(False)
        # The step divides the loss once, by the global number of targets. gloo can only sum.
        sharded.set_force_sum_reduction_for_comms(True)
        if data_mesh.size() > 1:
            sharded.set_gradient_divide_factor(1.0)
        if not cpu_offload:
            has_replicas = data_mesh.ndim > 1
            reduces_in_place = reduce_dtype == torch.float32 and not has_replicas
            communicate_in_place(unit, data_mesh.shape[-1], reduces=reduces_in_place)
    _prefetch_in_order(module)


def _prefetch_in_order(module: nn.Module) -> None:
    """Have each unit start the gather of the next, which then runs while it computes."""
    units = [unit for unit in module.modules() if isinstance(unit, FSDPModule)]
    for unit, following in pairwise(units):
        if needs_prefetch(following):
            unit.set_modules_to_forward_prefetch([following])


def _even_split(stack: nn.Parameter, ranks: int) -> Shard:
    """Return the first dimension of a stack of experts that the ranks divide evenly.

    FSDP's default, the first, would pad 8 experts to 64 on 64 ranks, and leave 56 ranks with nothing.
    """
    taken = {placement.dim for placement in getattr(stack, "placements", []) if placement.is_shard()} - {0}
    even = (dim for dim, size in enumerate(local(stack).shape) if dim not in taken and size % ranks == 0)
    return Shard(next(even, 0))
