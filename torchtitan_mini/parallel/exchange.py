"""Work that needs whole matrices, spread over the ranks that hold their shards."""

import math
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from torchtitan_mini.parallel.shards import holds_first_copy, local, shard_box

Box = tuple[slice, ...]


def transform_whole(
    parameters: list[Tensor],
    shard_for: Callable[[Tensor], Tensor],
    transform: Callable[[Tensor, Tensor], None],
    group: dist.ProcessGroup | None,
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each parameter: put the ranks' `shard_for` together on one rank, change it in place there, and hand back
    each rank's part. In a round, every rank holds one whole matrix at most, and they are of like size."""
    rank, world_size = dist.get_rank(group), dist.get_world_size(group)
    by_size = sorted(parameters, key=lambda parameter: parameter.numel())
    for start in range(0, len(by_size), world_size):
        owned = by_size[start : start + world_size]  # Rank r owns the rth.
        shards = [shard_for(parameter) for parameter in owned]
        nothing = shards[0].new_empty(0)
        idle = world_size - len(owned)
        boxes = [shard_box(owned[rank], other) for other in range(world_size)] if rank < len(owned) else []

        outgoing = [shard if holds_first_copy(p, rank) else nothing for p, shard in zip(owned, shards, strict=True)]
        expected = [_size(box) if holds_first_copy(owned[rank], other) else 0 for other, box in enumerate(boxes)]
        received = _all_to_all(outgoing + [nothing] * idle, expected or [0] * world_size, group)

        results = [nothing] * world_size
        if boxes:
            whole = nothing.new_empty(owned[rank].shape)
            for box, piece in zip(boxes, received, strict=True):
                if piece.numel():
                    whole[box] = piece.view_as(whole[box])
            transform(owned[rank], whole)
            results = [whole[box] for box in boxes]
        returned = _all_to_all(results, [shard.numel() for shard in shards] + [0] * idle, group)
        for parameter, piece in zip(owned, returned, strict=False):
            yield parameter, piece.view_as(local(parameter))


def _size(box: Box) -> int:
    return math.prod(side.stop - side.start for side in box)


def _all_to_all(
    outgoing: list[Tensor], incoming_sizes: list[int], group: dist.ProcessGroup | None
) -> tuple[Tensor, ...]:
    flat = torch.cat([tensor.flatten() for tensor in outgoing])
    incoming = flat.new_empty(sum(incoming_sizes))
    dist.all_to_all_single(incoming, flat, incoming_sizes, [tensor.numel() for tensor in outgoing], group)
    return incoming.split(incoming_sizes)
