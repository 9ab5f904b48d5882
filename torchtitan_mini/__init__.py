"""The build stages, for people who keep their own loop. These names are the whole public API: see docs/api.md."""

import importlib
from typing import Any

_HOMES = {
    "CompileConfig": "config.schema",
    "OptimizerConfig": "config.schema",
    "ParamGroup": "config.schema",
    "ScheduleConfig": "config.schema",
    "UserError": "errors",
    "process_group": "parallel.mesh",
    "Layout": "parallel.layout",
    "build_mesh": "parallel.mesh",
    "shard_module": "build",
    "build_optimizers": "optim.optimizers",
    "adopt_optimizers": "optim.optimizers",
    "build_schedule": "optim.schedule",
    "build_step": "step",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    # On first use, so that `--help` does not wait for torch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
