"""This module defines fused input projections, and the projection that writes to the residual stream."""

import math

from torch import Tensor, nn

from torchtitan_mini.model.args import ModelArgs
from torchtitan_mini.model.contract import BIAS, MATRIX, ParameterRule


class FusedLinear(nn.Linear):
    """A FusedLinear stores and multiplies several projections of one input as one matrix.

    The rows form `groups` equal groups, and each group holds its share of every part, in order.

    Any number of ranks that divides `groups` then splits the matrix into runs of whole groups, so that the stored
    layout is the same for every tensor-parallel degree.
    """

    parameter_rules = {"weight": MATRIX, "bias": BIAS}
    tensor_parallel: dict[str, str] = {}
    context_parallel = "per_position"

    def __init__(self, in_features: int, parts: dict[str, int], groups: int, bias: bool = False) -> None:
        super().__init__(in_features, sum(parts.values()), bias)
        self.rows_in_group = {name: rows // groups for name, rows in parts.items()}

    def split(self, fused: Tensor, unit: tuple[int, ...] = ()) -> tuple[Tensor, ...]:
        """Split an output of whole groups into views of its parts, each (..., groups, units in a group, *unit)."""
        sizes = [rows // math.prod(unit) for rows in self.rows_in_group.values()]
        return fused.unflatten(-1, (-1, sum(sizes), *unit)).split(sizes, dim=-1 - len(unit))

    def stack(self, fused: Tensor) -> Tensor:
        """View an output whose parts all have one size as (..., groups, parts, rows in a group)."""
        rows = list(self.rows_in_group.values())
        return fused.unflatten(-1, (-1, len(rows), rows[0]))


def residual_linear(in_features: int, args: ModelArgs, bias: bool = False) -> nn.Linear:
    """Build a projection into the residual stream, whose initial weights shrink with the model's depth."""
    layer = nn.Linear(in_features, args.dim, bias)
    # The rule is set on the layer itself, so that any rule that a subclass of its parent declares overrides it.
    vars(layer)["parameter_rules"] = {"weight": ParameterRule("matrix", std=args.residual_std), "bias": BIAS}
    return layer
