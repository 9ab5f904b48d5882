"""This module implements Muon, which orthogonalises the momentum of each whole matrix, however it is sharded."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from pydantic import PositiveInt, ValidationError
from torch import Tensor

from torchtitan_mini.config.schema import OptimizerConfig
from torchtitan_mini.config.section import Beta, Section
from torchtitan_mini.model.contract import ParameterRule
from torchtitan_mini.optim.clipping import ClipResult
from torchtitan_mini.optim.updates import Update
from torchtitan_mini.parallel.exchange import Exchange
from torchtitan_mini.parallel.fsdp import ShardedModel
from torchtitan_mini.parallel.mesh import replica_group
from torchtitan_mini.parallel.shards import local
from torchtitan_mini.utils.compile import Compiler
from torchtitan_mini.utils.errors import UserError
from torchtitan_mini.utils.internals.compiling import allowing_graphs

# These coefficients are those of Keller Jordan's quintic Newton-Schulz iteration, which torch.optim.Muon uses too.
A, B, C = 3.4445, -4.7750, 2.0315
# A typical AdamW update has this root mean square (Liu et al., "Muon is Scalable for LLM Training").
ADAMW_UPDATE_SIZE = 0.2


class MuonOptions(Section):
    momentum: Beta = 0.95
    nesterov: bool = True
    ns_steps: PositiveInt = 5
    adjust_lr_fn: Literal["match_rms_adamw", "original"] = "match_rms_adamw"


def muon_options(config: OptimizerConfig) -> MuonOptions:
    try:
        return MuonOptions(**config.kwargs)
    except ValidationError as error:
        known = ", ".join(MuonOptions.model_fields)
        problems = [f"optimizer.kwargs.{e['loc'][0]}: {e['msg']}. Muon takes {known}" for e in error.errors()]
        raise UserError(*problems) from None


class _Scalars(NamedTuple):
    """_Scalars holds a step's scalars.

    They live on the device, so a new learning rate recompiles nothing and a skip needs no sync.
    """

    divisor: Tensor
    is_skipped: Tensor
    gradient_share: Tensor
    """The gradient has this weight in the momentum.

    A skipped step has a share of 0, a decay of 1 and a learning rate of 0.
    """
    decay: Tensor
    rate: Tensor


class Muon(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], options: MuonOptions, model: ShardedModel) -> None:
        super().__init__(groups, {})
        self.options = options
        self.compute_dtype = model.compute_dtype
        own = {parameter for group in self.param_groups for parameter in group["params"]}
        self.rules: dict[Tensor, ParameterRule] = {
            parameter: model.matrices[name] for name, parameter in model.module.named_parameters() if parameter in own
        }
        kinds = {parameter: (rule.role, *rule.parts.values()) for parameter, rule in self.rules.items()}
        stacks = {parameter for parameter, rule in self.rules.items() if rule.role == "stack"}
        # Each replica repeats the work, since the links between replicas are the slow ones.
        self.exchange = Exchange(replica_group(model.mesh), kinds, stacks)
        self._advance_momentum: Callable[..., None] = _advance_momentum
        self._apply_update: Callable[..., None] = _apply_update
        for parameter in self.rules:
            self.state[parameter] = {"momentum_buffer": torch.zeros_like(parameter)}

    def compile(self, compiler: Compiler) -> None:
        """Compile the work before and after the Newton-Schulz iteration, into one kernel each for a shape of shard."""
        self._advance_momentum = compiler(_advance_momentum)
        self._apply_update = compiler(_apply_update)

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None, *, clip: ClipResult | None = None) -> Any:
        """Update the parameters. With `clip`, also clip the gradients or skip the step."""
        device = self.param_groups[0]["params"][0].device
        scalars: dict[Tensor, _Scalars] = {}
        for group in self.param_groups:
            with_gradients = [parameter for parameter in group["params"] if parameter.grad is not None]
            scalars |= dict.fromkeys(with_gradients, self._scalars(group, clip, device))

        def fill(parameter: Any, direction: Tensor) -> None:
            average = local(self.state[parameter]["momentum_buffer"])
            self._advance_momentum(average, local(parameter.grad), direction, scalars[parameter], lookahead)

        def take(parameter: Tensor, update: Tensor) -> None:
            self._apply_update(local(parameter), update, scalars[parameter])

        lookahead = self.options.momentum if self.options.nesterov else None
        new_buffer = partial(torch.empty, dtype=self.compute_dtype, device=device)
        self.exchange.transform(list(scalars), new_buffer, fill, self._orthogonalize_parts, take)

    def _scalars(self, group: dict[str, Any], clip: ClipResult | None, device: torch.device) -> _Scalars:
        is_taken = torch.ones((), device=device) if clip is None else 1 - clip.skip
        return _Scalars(
            divisor=torch.ones((), device=device) if clip is None else clip.divisor,
            is_skipped=is_taken == 0,
            gradient_share=is_taken * (1 - self.options.momentum),
            decay=1 - is_taken * (group["lr"] * group["weight_decay"]),
            rate=is_taken * group["lr"],
        )

    def _orthogonalize_parts(self, parameter: Tensor, batch: Tensor) -> None:
        """Orthogonalise, in place, a batch of whole tensors that have the shape and parts of `parameter`."""
        parts = self.rules[parameter].matrices(batch)
        for shape in dict.fromkeys(part.shape for part in parts):
            _orthogonalize_together([part for part in parts if part.shape == shape], self.options)


def muon_update(muon: Muon, compiler: Compiler | None) -> Update:
    if compiler is None:
        return lambda clip: muon.step(clip=clip)
    muon.compile(compiler)

    def update(clip: ClipResult | None) -> None:
        with allowing_graphs(256):
            muon.step(clip=clip)

    return update


def _advance_momentum(
    average: Tensor, gradient: Tensor, direction: Tensor, scalars: _Scalars, lookahead: float | None
) -> None:
    """Move `average` towards the clipped gradient, and write what is to be orthogonalised into `direction`."""
    # A skipped step's gradient may be NaN, which no factor of 0 would remove.
    gradient = (gradient / scalars.divisor).masked_fill_(scalars.is_skipped, 0)
    average.lerp_(gradient, scalars.gradient_share)
    direction.copy_(average if lookahead is None else gradient.lerp_(average, lookahead))


def _apply_update(values: Tensor, update: Tensor, scalars: _Scalars) -> None:
    values.mul_(scalars.decay).addcmul_(update, scalars.rate, value=-1)


def _orthogonalize_together(parts: list[Tensor], options: MuonOptions) -> None:
    """Replace each matrix by its update. The parts have one shape, and go through the iteration as one batch."""
    count, groups, rows, columns = parts[0].shape
    x = parts[0].new_empty(len(parts) * count, groups * rows, columns)
    for index, part in enumerate(parts):
        # The norm is taken row by row, since a CPU's kernel adds naively.
        row_norms = torch.linalg.vector_norm(part, dim=-1, keepdim=True, dtype=torch.float32)
        norms = torch.linalg.vector_norm(row_norms, dim=(1, 2), keepdim=True)
        torch.div(part, norms.clamp_(min=1e-7), out=x[index * count : (index + 1) * count].view(part.shape))
    for _ in range(options.ns_steps):
        x = _newton_schulz_step(x)
    scale = _shape_factor(groups * rows, columns, options)
    for part, result in zip(parts, x.split(count), strict=True):
        torch.mul(result.view(part.shape), scale, out=part)


def _shape_factor(rows: int, columns: int, options: MuonOptions) -> float:
    """Return the factor by which an orthogonal update of this shape is multiplied."""
    if options.adjust_lr_fn == "original":
        # The layer's output then changes as much at any width, so that one rate serves all widths.
        return math.sqrt(max(1, rows / columns))
    # An orthogonal matrix's entries have a root mean square of 1 / sqrt(its longer side).
    return ADAMW_UPDATE_SIZE * math.sqrt(max(rows, columns))


def _newton_schulz_step(x: Tensor) -> Tensor:
    """Push the singular values of each matrix in a batch towards 1, and keep its singular vectors."""
    # The Gram matrix is that of the shorter side.
    is_wide = x.shape[1] <= x.shape[2]
    gram = torch.bmm(x, x.mT) if is_wide else torch.bmm(x.mT, x)
    polynomial = torch.baddbmm(gram, gram, gram, beta=B, alpha=C)
    del gram
    return torch.baddbmm(x, polynomial, x, beta=A) if is_wide else torch.baddbmm(x, x, polynomial, beta=A)
