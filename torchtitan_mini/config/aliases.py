"""Other spellings of our keys, in files and flags alike."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Alias:
    key: str
    values: dict[bool, Any] | None = None
    """For a switch that stands for two of the key's values."""


ALIASES = {
    "optimizer.fused": Alias("optimizer.implementation", {True: "fused", False: "foreach"}),
    "training.batch_size": Alias("training.local_batch_size"),
    "training.warmup_steps": Alias("lr_scheduler.warmup_steps"),
    "training.data_parallel_degree": Alias("parallelism.data_parallel_shard_degree"),
    "training.tensor_parallel_degree": Alias("parallelism.tensor_parallel_degree"),
    "training.compile": Alias("compile.enable"),
    "debug.seed": Alias("training.seed"),
}


def translate(written: dict[str, Any], problems: list[str]) -> dict[str, Any]:
    """One file's or one command line's values, under our own keys."""
    values: dict[str, Any] = {}
    spelling: dict[str, str] = {}
    for name, value in written.items():
        alias = ALIASES.get(name, Alias(name))
        if alias.values and not isinstance(value, bool):
            problems.append(f"{name}: should be true or false, not {value!r}")
            continue
        value = alias.values[value] if alias.values else value
        if alias.key in values and values[alias.key] != value:
            problems.append(f"{name}: disagrees with {spelling[alias.key]}, which is the same setting. Keep one")
        values[alias.key], spelling[alias.key] = value, name
    return values
