"""This module assigns the parameters to groups, each with its own learning rate, weight decay and betas."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from torch import nn

from torchtitan_mini.config.schema import OptimizerConfig, ParamGroup
from torchtitan_mini.model.contract import ParameterRule
from torchtitan_mini.utils.errors import UserError

REST = "(the rest)"
Roles = Mapping[str, str]
"""Roles maps each parameter's name to the role by which a group can choose it."""


@dataclass(frozen=True)
class Group:
    """A Group holds parameters with the hyperparameters that they share."""

    label: str
    lr: float
    weight_decay: float
    betas: tuple[float, float]
    parameters: list[nn.Parameter] = field(default_factory=list)


def batch_scale(config: OptimizerConfig, global_batch_size: int | None) -> float:
    """Return the factor that scales the learning rates from `base_batch_size` to the global batch size."""
    if config.base_batch_size is None:
        return 1.0
    if global_batch_size is None:
        raise UserError("optimizer.base_batch_size: needs global_batch_size, to scale the learning rates")
    ratio = global_batch_size / config.base_batch_size
    return ratio if config.lr_scaling == "linear" else math.sqrt(ratio)


def assign_groups(module: nn.Module, roles: Roles, config: OptimizerConfig, scale: float = 1.0) -> list[Group]:
    """Return the non-empty groups of the trainable parameters. `module` may be a pipeline rank's part of the model."""
    groups = [_with_defaults(group, config, scale) for group in [*config.param_groups, ParamGroup()]]
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            groups[group_index(name, roles, config)].parameters.append(parameter)
    return [group for group in groups if group.parameters]


def group_index(name: str, roles: Roles, config: OptimizerConfig) -> int:
    """Return the index of the first group that matches a parameter, or the number of groups if none does."""
    matching = (index for index, group in enumerate(config.param_groups) if _matches(group, name, roles))
    return next(matching, len(config.param_groups))


def group_problems(roles: Roles, matrices: Mapping[str, ParameterRule], config: OptimizerConfig) -> Iterator[str]:
    """Yield a problem for each group that cannot do what it says in this model.

    Frozen parameters count as members, since another phase may train them.
    """
    members: dict[int, list[str]] = {}
    for name in roles:
        members.setdefault(group_index(name, roles, config), []).append(name)
    for index, group in enumerate(config.param_groups):
        key = f"optimizer.param_groups[{index}]"
        problem = _split_matrix(group, matrices)
        if not (problem or index in members):
            problem = _why_empty(group, roles)
        if problem:
            yield f"{key}.role: {problem}" if group.role else f"{key}.pattern: {group.pattern!r} {problem}"
        elif config.name == "Muon" and index in members and all(name in matrices for name in members[index]):
            for beta in group.written_betas:
                yield f"{key}.{beta}: is Adam's, and Muon trains all of this group. Set optimizer.kwargs.momentum"


def idle_roles(roles: Roles, config: OptimizerConfig) -> list[str]:
    """Return the groups' roles that the model lacks. They are allowed, so that one recipe can serve many models."""
    return [group.role for group in config.param_groups if group.role and group.role not in roles.values()]


def _with_defaults(group: ParamGroup, config: OptimizerConfig, scale: float) -> Group:
    """Return an empty Group, which takes from `config` the values that `group` leaves unset."""
    lr = config.lr if group.lr is None else group.lr
    if group.lr_factor is not None:
        lr *= group.lr_factor
    beta1 = config.beta1 if group.beta1 is None else group.beta1
    beta2 = config.beta2 if group.beta2 is None else group.beta2
    return Group(
        label=f"role {group.role}" if group.role else group.pattern or REST,
        lr=scale * lr,
        weight_decay=config.weight_decay if group.weight_decay is None else group.weight_decay,
        betas=(beta1, beta2),
    )


def _matches(group: ParamGroup, name: str, roles: Roles) -> bool:
    return bool(re.search(group.pattern, name)) if group.pattern else roles[name] == group.role


def _split_matrix(group: ParamGroup, matrices: Mapping[str, ParameterRule]) -> str | None:
    """Describe the problem if a pattern matches only some parts of a fused matrix, such as `wq` of `wqkv`."""
    if not group.pattern:
        return None
    for name, rule in matrices.items():
        parent, _, fused = name.removesuffix(".weight").rpartition(".")
        hits = [bool(re.search(group.pattern, f"{parent}.{part}.weight")) for part in rule.parts]
        if any(hits) and not (all(hits) and re.search(group.pattern, name)):
            return f"names some of {', '.join(rule.parts)}, which are one parameter here. Match {fused}"
    return None


def _why_empty(group: ParamGroup, roles: Roles) -> str | None:
    """Say why a group gets no parameter, or return None if that is allowed."""
    if any(_matches(group, name, roles) for name in roles):
        return "matches only parameters that an earlier group has taken"
    if group.pattern:
        kinds = dict.fromkeys(re.sub(r"\.\d+\.", ".N.", name) for name in roles)
        return f"matches no parameter. The names are {', '.join(kinds)}"
    if group.role == "head":
        # Every language model has a head, which would train at some other group's rate.
        return (
            "no parameter has the role head. If the head is tied, it trains with the embedding's group, so remove "
            'this one. In a module of your own, give its weight ParameterRule("head")'
        )
    return None
