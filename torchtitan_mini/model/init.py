"""This module draws initial weights that depend on the seed and the parameter's name, and on no layout."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from torchtitan_mini.model.contract import ParameterRule

# Each block of rows has a generator of its own, so that a rank draws little more than its shard.
BLOCK_ROWS = 16

Shard = tuple[Tensor, tuple[slice, ...]]
"""A shard is the part of a parameter that this process stores, with its slices within the whole."""


@dataclass(frozen=True)
class InitScheme:
    """An InitScheme holds `model.init_gain` and `model.zero_init`, which replace the projections' deviations."""

    gain: float | None = None
    zero: tuple[str, ...] = ()

    @property
    def is_set(self) -> bool:
        return bool(self.gain or self.zero)

    def apply(self, rule: ParameterRule, kind: str, fan_in: int, init_std: float) -> ParameterRule:
        """Return a projection's rule under this scheme. `kind` is its entry in `ModelDefinition.projections`."""
        if kind in self.zero:
            return replace(rule, std=0.0)
        if self.gain is None:
            return rule
        # Only init_std is replaced, so a residual projection still shrinks with the depth.
        return replace(rule, std=rule.std / init_std * self.gain / math.sqrt(fan_in))


def whole(parameter: Tensor) -> Shard:
    """Return an unsharded parameter as its own single shard."""
    return parameter, tuple(slice(0, size) for size in parameter.shape)


@torch.no_grad()
def initialize(
    model: nn.Module, rules: Mapping[str, ParameterRule], seed: int, shard_of: Callable[[Tensor], Shard] = whole
) -> None:
    """Set every parameter and buffer. `model` may be a part of the one that the rules are for."""
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        values, box = shard_of(tensor)
        if values.untyped_storage().device.type == "meta" or not values.numel():
            continue  # The planner's tensors have no values to set.
        values.copy_(first_values(rules[name], seed, name, tensor.shape, box))


def first_values(rule: ParameterRule, seed: int, name: str, shape: Sequence[int], box: tuple[slice, ...]) -> Tensor:
    """Return the slices `box` of a tensor's initial values, or one number if they are all the same."""
    mean = rule.values()[box] if rule.values else torch.tensor(rule.mean)
    if not rule.std:
        return mean
    return torch.from_numpy(draw_normal(seed, name, shape, box)).mul_(rule.std).add_(mean)


def draw_normal(seed: int, name: str, shape: Sequence[int], box: tuple[slice, ...]) -> np.ndarray:
    """Generate the slices `box` of the standard normal tensor for this seed and name.

    A stack is drawn matrix by matrix.
    """
    if len(shape) > 2:
        indices = range(box[0].start, box[0].stop)
        return np.stack([draw_normal(seed, f"{name}[{index}]", shape[1:], box[1:]) for index in indices])
    if len(shape) == 2:
        return _draw_rows(seed, name, shape[1], *box)
    # A vector or a scalar is drawn as a matrix of one row.
    columns = box[0] if box else slice(0, 1)
    row = _draw_rows(seed, name, math.prod(shape), slice(0, 1), columns)
    return row.reshape(-1 if shape else ())


def _draw_rows(seed: int, name: str, width: int, rows: slice, columns: slice) -> np.ndarray:
    """Draw with NumPy. torch's CPU generator keeps only 32 bits of a seed, so the 405B's blocks would collide."""
    name_hash = int.from_bytes(hashlib.sha256(name.encode()).digest()[:16], "big")
    box = np.empty((rows.stop - rows.start, columns.stop - columns.start), dtype=np.float32)
    for start in range(rows.start - rows.start % BLOCK_ROWS, rows.stop, BLOCK_ROWS):
        first = max(start, rows.start)
        stop = min(start + BLOCK_ROWS, rows.stop)
        generator = np.random.default_rng([name_hash, start, seed])
        block = generator.standard_normal((stop - start, width), dtype=np.float32)
        box[first - rows.start : stop - rows.start] = block[first - start :, columns]
    return box
