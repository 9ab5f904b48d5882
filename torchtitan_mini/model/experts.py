"""This module defines the experts. Their weights are stacked, so names and initial values depend on no layout."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchtitan_mini.model.args import ModelArgs
from torchtitan_mini.model.contract import ParameterRule
from torchtitan_mini.model.feed_forward import gate_slopes, gated
from torchtitan_mini.model.grouped import combine, dispatch, group_ends, grouped_mm
from torchtitan_mini.model.local import to_local


class Routing(NamedTuple):
    """A Routing says how the tokens' choices, `top_k` for each token, are sorted by expert."""

    order: Tensor
    """This permutation sorts the choices."""
    inverse: Tensor
    """This permutation undoes `order`."""
    weights: Tensor
    """`weights` holds the routing weights, in sorted order."""
    counts: Tensor
    """`counts` has the number of choices that each expert gets."""


class StackedLinear(nn.Module):
    """A StackedLinear multiplies each expert's rows by that expert's matrix."""

    context_parallel = "per_position"
    # For both of an expert's projections, dimension 2 is the hidden width.
    tensor_parallel = {"weight": 2}

    def __init__(self, size: tuple[int, ...], rule: ParameterRule, parts: tuple[str, ...] = ()) -> None:
        """Take the `size` (experts, rows, columns), or for a fused projection (experts, parts, rows, columns)."""
        super().__init__()
        self.weight = nn.Parameter(torch.empty(size))
        self.parameter_rules = {"weight": rule}
        self.rows_in_group = dict.fromkeys(parts, 1)

    def forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        return grouped_mm(rows, to_local(self.weight).flatten(1, -2).mT, ends)


class Experts(nn.Module):
    """Experts runs every token through the experts that it chose. Under tensor parallelism, the result is partial."""

    tensor_parallel: dict[str, str] = {}
    context_parallel = "per_position"

    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        assert args.moe
        moe = args.moe
        self.top_k = moe.top_k
        self.hidden_act = args.hidden_act
        active = moe.top_k / moe.num_experts
        input_rule = ParameterRule("stack", std=args.init_std, active=active)
        output_rule = ParameterRule("stack", std=args.residual_std, active=active)
        self.w13 = StackedLinear((moe.num_experts, 2, moe.hidden_dim, args.dim), input_rule, parts=("w1", "w3"))
        self.w2 = StackedLinear((moe.num_experts, args.dim, moe.hidden_dim), output_rule)

    def forward(self, tokens: Tensor, routing: Routing) -> Tensor:
        rows = self.dispatch(tokens, routing)
        return self.combine(self.multiply(rows, routing.weights, routing.counts), routing)

    def dispatch(self, tokens: Tensor, routing: Routing) -> Tensor:
        return dispatch(tokens, routing.order, routing.inverse, self.top_k)

    def multiply(self, rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        ends = group_ends(counts, rows.dtype)
        return self.w2(self.activate(self.w13(rows, ends), weights), ends)

    def activate(self, both: Tensor, weights: Tensor) -> Tensor:
        """Apply the gate and the routing weights. Weighting after `w2` would keep its wider result for backward."""
        pairs = both.unflatten(-1, (2, both.shape[-1] // 2))
        if torch.compiler.is_compiling():
            return _WeightedGate.apply(pairs, weights, self.hidden_act)
        return gated(pairs, self.hidden_act) * weights[:, None].to(both.dtype)

    def combine(self, rows: Tensor, routing: Routing) -> Tensor:
        return combine(rows, routing.order, routing.inverse, self.top_k)


class _WeightedGate(torch.autograd.Function):
    """This function keeps no unweighted result, and computes both gradients in one pass over memory."""

    @staticmethod
    def forward(ctx: Any, pairs: Tensor, weights: Tensor, hidden_act: str) -> Tensor:
        ctx.save_for_backward(pairs, weights)
        ctx.hidden_act = hidden_act
        return (gated(pairs, hidden_act) * weights[:, None]).to(pairs.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        pairs, weights = ctx.saved_tensors
        unweighted = grad.unsqueeze(-2) * gate_slopes(pairs, ctx.hidden_act)
        # The result is linear in the up projection, so it is that times its slope. Both halves are summed, and one
        # is then dropped, since the compiler fuses only loops of one size.
        for_weights = (unweighted * pairs).sum(-1)[:, 1]
        return (unweighted * weights[:, None, None]).to(pairs.dtype), for_weights, None
