"""Muon: momentum, orthogonalised a whole logical matrix at a time, however that is stored and sharded."""

import math
from collections.abc import Callable
from typing import Any

import torch
from pydantic import PositiveInt, ValidationError
from torch import Tensor

from torchtitan_mini.config.schema import OptimizerConfig
from torchtitan_mini.config.section import Beta, Section
from torchtitan_mini.model.contract import ParameterRule
from torchtitan_mini.parallel.exchange import Exchange
from torchtitan_mini.parallel.fsdp import ShardedModel
from torchtitan_mini.parallel.mesh import replica_group
from torchtitan_mini.parallel.shards import local
from torchtitan_mini.utils.errors import UserError

# Keller Jordan's quintic Newton-Schulz iteration, with the coefficients that torch.optim.Muon uses too.
A, B, C = 3.4445, -4.7750, 2.0315
# The root mean square of a typical AdamW update (Liu et al., "Muon is Scalable for LLM Training").
ADAMW_UPDATE_SIZE = 0.2


class MuonOptions(Section):
    momentum: Beta = 0.95
    nesterov: bool = True
    ns_steps: PositiveInt = 5


def muon_options(config: OptimizerConfig) -> MuonOptions:
    try:
        return MuonOptions(**config.kwargs)
    except ValidationError as error:
        known = ", ".join(MuonOptions.model_fields)
        problems = [f"optimizer.kwargs.{e['loc'][0]}: {e['msg']}. Muon takes {known}" for e in error.errors()]
        raise UserError(*problems) from None


class Muon(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], options: MuonOptions, model: ShardedModel) -> None:
        super().__init__(groups, {})
        self.options, self.compute_dtype = options, model.compute_dtype
        self.rules: dict[Tensor, ParameterRule] = {
            parameter: model.matrices[name]
            for name, parameter in model.module.named_parameters()
            if name in model.matrices
        }
        stacks = {parameter for parameter, rule in self.rules.items() if rule.role == "stack"}
        # Each replica repeats the work, since the links between replicas are the slow ones.
        self.exchange = Exchange(replica_group(model.mesh), stacks)
        for group in self.param_groups:
            for parameter in group["params"]:
                self.state[parameter] = {"momentum_buffer": torch.zeros_like(parameter)}

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        group_of = {p: group for group in self.param_groups for p in group["params"] if p.grad is not None}
        updates = self.exchange.transform(list(group_of), self._momentum, self._orthogonalize_parts)
        for parameter, box, update in updates:
            lr, weight_decay = group_of[parameter]["lr"], group_of[parameter]["weight_decay"]
            local(parameter)[box].mul_(1 - lr * weight_decay).add_(update, alpha=-lr)

    def _momentum(self, parameter: Tensor) -> Tensor:
        assert parameter.grad is not None
        gradient, beta = local(parameter.grad), self.options.momentum
        average = local(self.state[parameter]["momentum_buffer"]).lerp_(gradient, 1 - beta)
        return (gradient.lerp(average, beta) if self.options.nesterov else average).to(self.compute_dtype)

    def _orthogonalize_parts(self, parameter: Tensor, whole: Tensor) -> None:
        for part in self.rules[parameter].matrices(whole):
            matrices = part.flatten(1, 2)
            # An orthogonal matrix's entries have a root mean square of 1 / sqrt(its longer side).
            scale = ADAMW_UPDATE_SIZE * math.sqrt(max(matrices.shape[1:]))
            part.copy_((orthogonalize(matrices, self.options.ns_steps) * scale).reshape(part.shape))


def orthogonalize(matrices: Tensor, steps: int) -> Tensor:
    """For each of a batch, push all singular values towards 1, and keep the singular vectors."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT, steps).mT
    sizes = torch.linalg.vector_norm(matrices, dim=-1, dtype=torch.float32).square().sum(-1).sqrt()
    x = (matrices / sizes.clamp(min=1e-7)[:, None, None]).to(matrices.dtype)
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=B, alpha=C), x, beta=A)
    return x
