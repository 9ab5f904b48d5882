"""This module routes tokens to experts, and computes the losses and counts that balance the experts' loads."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_mini.model.args import ModelArgs
from torchtitan_mini.model.contract import ParameterRule
from torchtitan_mini.model.experts import Experts, Routing
from torchtitan_mini.model.feed_forward import FeedForward
from torchtitan_mini.model.grouped import dispatch, sorting
from torchtitan_mini.model.local import from_local, gathered, own_positions, to_local

# This constant guards a division by a sum of sigmoids, which may all round to 0.
TINY = 1e-20


class Router(nn.Module):
    """A Router scores the experts for each token, and chooses the best `top_k`."""

    tensor_parallel = {"weight": "replicate"}
    context_parallel = "per_position"

    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        assert args.moe
        self.moe = args.moe
        self.weight = nn.Parameter(torch.empty(args.moe.num_experts, args.dim))
        # The bias exists even while it stays 0, so that a resume can turn this kind of balancing on or off.
        self.expert_bias = nn.Buffer(torch.empty(args.moe.num_experts))
        self.parameter_rules = {
            "weight": ParameterRule("router", std=args.init_std),
            "expert_bias": ParameterRule("bias"),
        }

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the logits, scores, chosen experts and their weights for this rank's positions, using float32."""
        logits = F.linear(to_local(x).float(), to_local(self.weight).float())
        scores = logits.softmax(-1) if self.moe.score_func == "softmax" else logits.sigmoid()
        choices = self._choose(scores.detach() + self.expert_bias)
        weights = scores.gather(-1, choices)
        if self.moe.route_norm:
            weights = weights / (weights.sum(-1, keepdim=True) + TINY)
        return logits, scores, choices, weights * self.moe.route_scale

    def _choose(self, biased_scores: Tensor) -> Tensor:
        if self.moe.num_expert_groups > 1:
            groups = biased_scores.unflatten(-1, (self.moe.num_expert_groups, -1))
            best = groups.topk(2).values.sum(-1).topk(self.moe.num_limited_groups).indices
            is_open = (best[..., None] == torch.arange(groups.shape[-2], device=best.device)).any(-2)
            biased_scores = groups.where(is_open[..., None], -torch.inf).flatten(-2)
        return biased_scores.topk(self.moe.top_k).indices


class SequenceSum(nn.Module):
    """A SequenceSum marks a sum over positions, to which context parallelism adds the other ranks' sums."""

    tensor_parallel: dict[str, str] = {}
    context_parallel = "sum"

    def forward(self, local_sum: Tensor) -> Tensor:
        return local_sum


class MoE(nn.Module):
    """MoE holds a router and experts. The block calls them one by one, since expert parallelism splits the graph."""

    tensor_parallel = {"shared_expert_gate": "replicate"}
    context_parallel = "per_position"

    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        assert args.moe
        self.moe = args.moe
        self.router = Router(args)
        self.experts = Experts(args)
        self.shared_experts = FeedForward(args, args.moe.shared_width) if args.moe.shared_width else None
        if args.moe.shared_expert_gate:
            self.shared_expert_gate = nn.Linear(args.dim, 1, bias=False)
            self.parameter_rules = {"shared_expert_gate.weight": ParameterRule("router", std=args.init_std)}
        self.sequence_sum = SequenceSum()

    def run_shared_experts(self, x: Tensor) -> Tensor | None:
        """Return the output of the shared experts, or None if there are none."""
        if self.shared_experts is None:
            return None
        output = self.shared_experts(x)
        return output * self.shared_expert_gate(x).sigmoid() if self.moe.shared_expert_gate else output

    def route(self, x: Tensor, is_unpadded: Tensor | None = None) -> tuple[Routing, dict[str, Tensor]]:
        """Choose each token's experts, and return the sorted choices with the block's sums.

        A tensor-parallel rank routes its own positions and gathers the others' choices, so no two ranks can disagree.
        """
        logits, scores, own_choices, own_weights = self.router(x)
        choices = gathered(from_local(own_choices, x))
        weights = gathered(from_local(own_weights, x))
        # A GPU's sort takes a pass for each byte of a key.
        keys = choices.flatten().to(torch.uint8 if self.moe.num_experts <= 256 else torch.int32)
        order, inverse = sorting(keys)
        # Padding visits experts too, so that no shape depends on the data. It counts in none of the sums.
        everything = choices.new_ones(choices.shape[:2], dtype=torch.bool)
        counts = self._count(choices, everything)
        is_counted = everything if is_unpadded is None else is_unpadded
        own_is_counted = own_positions(is_counted, like=x)

        # The balance loss is linear in the scores, so with a whole sequence's counts it is a sum over tokens.
        in_sequence = self.sequence_sum(self._count(choices, is_counted)).float()
        shares = in_sequence / in_sequence.sum(-1, keepdim=True).clamp(min=1)
        normalized = scores / (scores.sum(-1, keepdim=True) + TINY)
        score_sums = normalized.where(own_is_counted[..., None], 0).sum(1)
        sums = {
            "aux_loss": self.moe.num_experts * (shares * score_sums).sum(),
            "expert_load": self._count(own_choices, own_is_counted).sum(0).float(),
        }
        if self.moe.router_z_loss_coeff:
            sums["router_z_loss"] = logits.logsumexp(-1).square().where(own_is_counted, 0).sum()
        return Routing(order, inverse, dispatch(weights.flatten(), order, inverse), counts.sum(0)), sums

    def _count(self, choices: Tensor, is_counted: Tensor) -> Tensor:
        """Count the choices for each sequence and expert. `bincount` would make the host wait."""
        flat = choices.flatten(1)
        ones = is_counted[..., None].expand_as(choices).long().flatten(1)
        return flat.new_zeros(len(flat), self.moe.num_experts).scatter_add(1, flat, ones)
