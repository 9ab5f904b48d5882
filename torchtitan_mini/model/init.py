"""First weights that depend on the seed and the parameter's name, and on no layout."""

import hashlib
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from torchtitan_mini.model.llama import Llama

# Each block of rows has a generator of its own, so that a rank draws little more than its shard.
BLOCK_ROWS = 16
STD = 0.02
RESIDUAL_WRITERS = ("wo.weight", "w2.weight")

Shard = tuple[Tensor, tuple[slice, ...]]
"""The part of a parameter that this process stores, and where in the whole it lies."""


def whole(parameter: Tensor) -> Shard:
    return parameter, tuple(slice(0, size) for size in parameter.shape)


@torch.no_grad()
def initialize(model: Llama, seed: int, shard_of: Callable[[Tensor], Shard] = whole) -> None:
    """Set every parameter. What has no rule here is an error, since its storage holds garbage."""
    for name, _ in model.named_buffers():
        raise NotImplementedError(f"The buffer {name} needs a rule in {__name__}")
    for name, parameter in model.named_parameters():
        values, box = shard_of(parameter)
        owner = model.get_submodule(name.rpartition(".")[0])
        if name.endswith(".bias"):
            values.zero_()
        elif isinstance(owner, nn.RMSNorm | nn.LayerNorm):
            values.fill_(1)
        elif parameter.ndim == 2:
            if values.untyped_storage().device.type == "meta":
                continue  # The planner's tensors have no values to set.
            # GPT-2's rule: what all blocks add to the residual stream stays the same size at any depth.
            std = STD / math.sqrt(2 * model.shape.n_layers) if name.endswith(RESIDUAL_WRITERS) else STD
            values.copy_(torch.from_numpy(draw_normal(seed, name, parameter.shape[1], *box)).mul_(std))
        else:
            raise NotImplementedError(f"The parameter {name} needs a rule in {__name__}")


def draw_normal(seed: int, name: str, width: int, rows: slice, columns: slice) -> np.ndarray:
    """A box of the standard normal matrix that belongs to this seed and name.

    NumPy draws, because torch's CPU generator keeps only 32 bits of a seed: the 405B's blocks would collide.
    """
    name_hash = int.from_bytes(hashlib.sha256(name.encode()).digest()[:16], "big")
    box = np.empty((rows.stop - rows.start, columns.stop - columns.start), dtype=np.float32)
    for start in range(rows.start - rows.start % BLOCK_ROWS, rows.stop, BLOCK_ROWS):
        first, stop = max(start, rows.start), min(start + BLOCK_ROWS, rows.stop)
        generator = np.random.default_rng([name_hash, start, seed])
        block = generator.standard_normal((stop - start, width), dtype=np.float32)
        box[first - rows.start : stop - rows.start] = block[first - start :, columns]
    return box
