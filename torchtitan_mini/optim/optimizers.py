"""This module builds a sharded model's optimizers from a config, or checks those that a user has built."""

import logging
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from torchtitan_mini.config.checks import optimizer_problems
from torchtitan_mini.config.schema import OptimizerConfig
from torchtitan_mini.optim.adam import build_adam
from torchtitan_mini.optim.factory import call_factory
from torchtitan_mini.optim.groups import Group, assign_groups, batch_scale, group_problems, idle_roles
from torchtitan_mini.optim.muon import Muon, muon_options
from torchtitan_mini.parallel.fsdp import ShardedModel
from torchtitan_mini.utils.errors import UserError, raise_if_any
from torchtitan_mini.utils.tables import aligned

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Optimizers:
    """Optimizers holds all optimizers of one sharded model."""

    model: ShardedModel
    members: list[Optimizer]
    """Together they hold each trainable parameter once. With `early_step_in_backward`, each holds one parameter.

    A pipeline rank whose stages are frozen has none.
    """
    peak_lrs: list[list[float]]
    """Each group of each member has a peak learning rate.

    The rates are plain floats, so that no scheduled rate can alias them.
    """
    lr: float
    """`lr` is the peak of the learning rate that is logged."""
    config: OptimizerConfig | None = None
    """`config` is None for adopted optimizers."""

    @property
    def in_backward(self) -> bool:
        return self.config is not None and self.config.early_step_in_backward


def build_optimizers(
    model: ShardedModel, config: OptimizerConfig, *, global_batch_size: int | None = None
) -> Optimizers:
    """Build the optimizers that the config describes.

    `global_batch_size` is needed only to scale the learning rates from `config.base_batch_size`.
    """
    _require_sharded(model)
    raise_if_any(optimizer_problems(config))
    raise_if_any(group_problems(model.roles, model.matrices, config))
    scale = batch_scale(config, global_batch_size)
    groups = assign_groups(model.module, model.roles, config, scale)
    partitions = [groups] if groups else []
    if config.early_step_in_backward:
        partitions = [[replace(group, parameters=[parameter])] for group in groups for parameter in group.parameters]
    members = [member for partition in partitions for member in _build_members(model, partition, config)]
    raise_if_any(coverage_problems(model, members, f"optimizer.name: {config.name}"))

    if config.base_batch_size is not None:
        batches = f"global batch {global_batch_size} over base batch {config.base_batch_size}"
        log.info(f"Learning rates are multiplied by {scale:g}: {batches}, {config.lr_scaling}")
    if groups:
        if model.pipeline:
            log.info("Parameter groups of this rank's stages:")
        _log_groups(groups, members, shows_betas=any(group.written_betas for group in config.param_groups))
    for role in idle_roles(model.roles, config):
        log.warning(f"No effect, as no parameter has that role: the group of role {role} in optimizer.param_groups")
    return Optimizers(model, members, _own_lrs(members), config.lr * scale, config)


def adopt_optimizers(model: ShardedModel, *optimizers: Optimizer) -> Optimizers:
    """Take torch optimizers that were built on the sharded model. Their current rates become the peak rates."""
    _require_sharded(model)
    members = list(optimizers)
    raise_if_any(coverage_problems(model, members, "The optimizer"))
    lrs = _own_lrs(members)
    return Optimizers(model, members, lrs, lrs[0][0])


def coverage_problems(model: ShardedModel, members: list[Optimizer], who: str) -> Iterator[str]:
    """Yield a problem unless the optimizers hold exactly the model's trainable parameters, each once."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in model.module.named_parameters()}
    held = Counter(parameter for group in _all_groups(members) for parameter in group["params"])
    if foreign := [parameter for parameter in held if parameter not in names]:
        yield (
            f"{who} holds {len(foreign)} parameters that are not the model's present ones, and would train nothing "
            "with them. Sharding replaces every parameter: build the optimizer after it, on the same model"
        )
    elif left_out := [name for parameter, name in names.items() if parameter.requires_grad and parameter not in held]:
        more = f" and {len(left_out) - 3} more" if len(left_out) > 3 else ""
        yield f"{who} leaves out the trainable {', '.join(left_out[:3])}{more}"
    elif twice := [names[parameter] for parameter, count in held.items() if count > 1]:
        yield f"{who} would update {twice[0]} twice"


def _require_sharded(model: object) -> None:
    if not isinstance(model, ShardedModel):
        raise UserError(f"Optimizers take the result of shard_module, not a {type(model).__name__}")


def _build_members(model: ShardedModel, groups: list[Group], config: OptimizerConfig) -> Iterator[Optimizer]:
    if ":" in config.name:
        yield call_factory(_for_torch(groups), config)
        return
    if config.name == "Muon":
        matrices = {parameter for name, parameter in model.module.named_parameters() if name in model.matrices}
        if not model.matrices:
            raise UserError("optimizer.name: Muon trains the matrices of the blocks, and this model names none")
        if for_muon := _for_torch([replace(g, parameters=[p for p in g.parameters if p in matrices]) for g in groups]):
            yield Muon(for_muon, muon_options(config), model)
        groups = [replace(g, parameters=[p for p in g.parameters if p not in matrices]) for g in groups]
    if for_adam := _for_torch(groups, with_betas=True):
        yield build_adam(for_adam, config)


def _for_torch(groups: list[Group], with_betas: bool = False) -> list[dict[str, Any]]:
    """Return torch's parameter groups, split by mesh.

    An operator on a list of DTensors assumes that any plain tensor is on the mesh of the first one.
    """
    for_torch = []
    for group in groups:
        by_mesh: dict[Any, list[Tensor]] = {}
        for parameter in group.parameters:
            by_mesh.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
        settings: dict[str, Any] = {"lr": group.lr, "weight_decay": group.weight_decay}
        if with_betas:
            settings["betas"] = group.betas
        for_torch += [{"params": parameters, **settings} for parameters in by_mesh.values()]
    return for_torch


def _all_groups(members: list[Optimizer]) -> list[dict[str, Any]]:
    return [group for member in members for group in member.param_groups]


def _own_lrs(members: list[Optimizer]) -> list[list[float]]:
    """Read the learning rates, and give each group its own tensor, since torch lets all groups share the default."""
    for group in _all_groups(members):
        if "initial_lr" in group:
            raise UserError("The optimizer already has a torch scheduler, whose rates the schedule would overwrite")
        lr = group.get("lr")
        if lr is None or not (math.isfinite(lr) and lr >= 0):
            raise UserError(f"optimizer: every group's lr should be finite and not negative, but one is {lr}")
        if isinstance(lr, Tensor):
            group["lr"] = lr.detach().clone()
    return [[float(group["lr"]) for group in member.param_groups] for member in members]


def _log_groups(groups: list[Group], members: list[Optimizer], shows_betas: bool) -> None:
    """Log a table of the groups. It reads the optimizers, since a user's factory may have changed their settings."""
    labels = {parameter: group.label for group in groups for parameter in group.parameters}
    sizes: Counter[tuple[str, ...]] = Counter()
    for member in members:
        for group in member.param_groups:
            lr = f"{float(group.get('lr') or 0):.3g}"
            decay = f"{group.get('weight_decay', 0):g}"
            betas = ", ".join(f"{beta:g}" for beta in group.get("betas", ())) if shows_betas else ""
            for parameter in group["params"]:
                sizes[labels.get(parameter, "(frozen)"), type(member).__name__, lr, decay, betas] += parameter.numel()
    table = [["group", "optimizer", "parameters", "rate", "decay", "betas" if shows_betas else ""]]
    for (label, name, *settings), size in sizes.items():
        table.append([label, name, f"{size:,}", *settings])
    for line in aligned(table, "<<>><<"):
        log.info(f"  {line.rstrip()}")
