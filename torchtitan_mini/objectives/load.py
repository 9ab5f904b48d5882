"""This module makes the objective that a config names."""

import copy
import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from torchtitan_mini.config.objective import ObjectiveConfig
from torchtitan_mini.objectives.base import Z_LOSS, Objective
from torchtitan_mini.objectives.distill import Distill
from torchtitan_mini.objectives.terms import own_weights
from torchtitan_mini.utils.errors import UserError, raise_if_any
from torchtitan_mini.utils.imports import describe_constructor_error, import_named
from torchtitan_mini.utils.stand_ins import replaceable


@replaceable
def load_objective(config: ObjectiveConfig) -> Objective:
    """Return a new instance of the config's objective, or refuse one that cannot be built or would not train."""
    if config.name == "cross_entropy":
        return Objective()
    if config.name == "distill":
        return Distill(config.alpha, config.temperature)
    if ":" not in config.name:
        raise UserError(
            f"objective.name: should be cross_entropy, distill or package.module:Class, not {config.name!r}"
        )
    kind = import_named("objective.name", config.name)
    if not (isinstance(kind, type) and issubclass(kind, Objective)):
        raise UserError(f"objective.name: {config.name} should be a subclass of torchtitan_mini.Objective")
    try:
        objective = kind(**copy.deepcopy(config.kwargs))
    except Exception as error:  # A user's constructor may fail in any way.
        raise UserError(
            f"objective.kwargs: {config.name} cannot be built from them. {describe_constructor_error(error)}"
        ) from None
    raise_if_any(f"objective.name: {config.name} {fault}" for fault in _faults(objective))
    return objective


def logged_terms(objective: Objective, z_loss: float) -> list[str]:
    """Return the names of the terms that are logged beside the plain cross-entropy."""
    names = list(own_weights(objective))
    if z_loss:
        names.append(Z_LOSS)
    return names


def move_to(objective: Objective, device: torch.device) -> Objective:
    """Move the tensors and modules among the objective's attributes to a device, and return the objective."""
    for name, value in _tensor_attributes(objective).items():
        setattr(objective, name, value.to(device))
    return objective


def _tensor_attributes(objective: Objective) -> dict[str, Tensor | nn.Module]:
    """Return the tensors and modules that the objective or its classes hold."""
    attributes = {name: value for owner in reversed(type(objective).__mro__) for name, value in vars(owner).items()}
    attributes |= vars(objective)
    return {name: value for name, value in attributes.items() if isinstance(value, Tensor | nn.Module)}


def _faults(objective: Objective) -> Iterator[str]:
    weights = objective.weights
    if not isinstance(weights, Mapping) or not all(_is_finite_number(weight) for weight in weights.values()):
        yield f"should have weights that map each term's name to a finite number, not {weights!r}"
        return
    if not any(weights.values()):
        yield "has no term with a weight other than 0, so it would train nothing"
    if not own_weights(objective) and type(objective).terms is not Objective.terms:
        yield 'computes terms that its weights do not name. Name each, as in weights = {"my_loss": 1.0}'
    holders = _tensor_attributes(objective)
    if isinstance(objective, nn.Module):
        holders["self"] = objective
    for name, value in holders.items():
        tensors = value.parameters() if isinstance(value, nn.Module) else [value]
        if any(tensor.requires_grad for tensor in tensors):
            yield f"has parameters in {name}, which no optimizer would train. Move them to the model, or freeze them"


def _is_finite_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
