"""A user's own optimizer, named as `package.module:factory`."""

import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from torchtitan_mini.config.schema import OptimizerConfig
from torchtitan_mini.errors import UserError


def import_factory(name: str) -> Callable[..., Any]:
    # Last, so that a file there hides no installed package.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        factory = pkgutil.resolve_name(name)
    except Exception as error:
        raise UserError(f"optimizer.name: cannot import {name}: {type(error).__name__}: {error}") from None
    if not callable(factory):
        raise UserError(f"optimizer.name: {name} is no function or class")
    return factory


def call_factory(groups: list[dict[str, Any]], config: OptimizerConfig) -> Optimizer:
    try:
        optimizer = import_factory(config.name)(groups, **config.kwargs)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"optimizer.name: {config.name} refused its groups or optimizer.kwargs: {error}") from None
    if not isinstance(optimizer, Optimizer):
        raise UserError(f"optimizer.name: {config.name} returned {type(optimizer).__name__}, not a torch optimizer")
    return optimizer
