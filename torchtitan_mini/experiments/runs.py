"""This module reads run folders for `compare` and `fit`, and finds the settings in which the runs differ."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from torchtitan_mini.config.keys import flatten
from torchtitan_mini.config.schema import Config
from torchtitan_mini.metrics.run_folder import RunFolder, Summary
from torchtitan_mini.utils.errors import UserError

SEED_KEY = "training.seed"
# These keys say where a run's files are, and so differ between any two runs.
LOCATION_KEYS = ("job.dump_folder", "job.config_file", "job.extends")
NOT_STARTED = "not started"
# This metric is the mean of val_bpb/NAME over the validation sets, as val_loss is the mean of their losses.
MEAN_BITS_PER_BYTE = "val_bpb"
AXES = {"tokens": "tokens", "flops": "flops", "time": "training_seconds"}
# A metric's last value is first looked for in this much of the end of metrics.jsonl.
TAIL_BYTES = 2**16
# Runs that differ in more settings than this, as those of a ladder do, are shown by name.
MAX_SHOWN_SETTINGS = 6

Settings = dict[str, Any]


@dataclass
class Run:
    """A Run holds what `compare` and `fit` read of one folder."""

    folder: RunFolder
    config: Config
    summary: Summary
    _columns: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)
    _finals: dict[str, float | None] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: RunFolder) -> "Run":
        """Read a run. A run that a sweep has planned but not started has only a config and a status."""
        if folder.has_run():
            return cls(folder, folder.config(), folder.summary())
        if folder.summary_file.exists():
            return cls(folder, folder.planned_config(), folder.summary())
        return cls(folder, folder.planned_config(), {"status": NOT_STARTED})

    @property
    def name(self) -> str:
        return self.folder.path.name

    @property
    def status(self) -> str:
        return str(self.summary["status"])

    @property
    def is_finished(self) -> bool:
        return self.status == "finished"

    @cached_property
    def settings(self) -> Settings:
        """Return all settings but the seed and the run's own location."""
        return _without_seed(self.config)

    @property
    def validation_metrics(self) -> list[str]:
        """Return the names in the run's last validation."""
        return list(self.summary.get("validation") or {})

    def curve(self, metric: str, axis: str = "tokens") -> tuple[np.ndarray, np.ndarray]:
        """Return the x and y values of a metric's curve.

        `axis` chooses x, and values that are not finite are left out.
        """
        if not self.folder.has_run():
            return np.empty(0), np.empty(0)
        names = self._columns_of(metric)
        if metric not in self._columns:
            self._columns[metric] = self.folder.columns(["step", *AXES.values(), *names])
        columns = self._columns[metric]
        values = np.mean([columns[name] for name in names], axis=0)
        positions = columns[AXES[axis]]
        is_known = np.isfinite(positions)
        if is_known.any():  # Only training rows have a time, so interpolate it for validation rows.
            positions = np.interp(columns["step"], columns["step"][is_known], positions[is_known])
        is_logged = np.isfinite(values)
        return positions[is_logged], values[is_logged]

    def final(self, metric: str) -> float | None:
        """Return the metric's last value, or None if the run has never logged it."""
        if not self.folder.has_run():
            return None
        if metric not in self._finals:
            values = np.mean(list(self.folder.columns(self._columns_of(metric), TAIL_BYTES).values()), axis=0)
            values = values[np.isfinite(values)]
            if not values.size:
                _, values = self.curve(metric)
            self._finals[metric] = float(values[-1]) if values.size else None
        return self._finals[metric]

    def _columns_of(self, metric: str) -> list[str]:
        """Return the names in metrics.jsonl whose mean the metric is."""
        if metric != MEAN_BITS_PER_BYTE:
            return [metric]
        return [name for name in self.validation_metrics if name.startswith(f"{metric}/")] or [metric]


def find_runs(paths: Sequence[Path]) -> list[Run]:
    """Read each path as a run, or else as a folder of runs. A run that is named twice counts once."""
    folders: dict[Path, RunFolder] = {}
    for path in paths:
        if not path.is_dir():
            raise UserError(f"{path}: is not a folder" if path.exists() else f"{path}: does not exist")
        found = [RunFolder(path)] if _holds_a_run(RunFolder(path)) else run_folders_in(path)
        if not found:
            raise UserError(f"{path}: holds no run, and neither does any folder directly inside it")
        for folder in found:
            folders.setdefault(folder.path.resolve(), folder)
    runs = [Run.read(folder) for folder in folders.values()]
    _complete_waiting_runs(runs)
    return runs


def run_folders_in(parent: Path) -> list[RunFolder]:
    """Return the folders directly inside `parent` that hold a run, or the plan for one."""
    folders = map(RunFolder, sorted(parent.iterdir()) if parent.is_dir() else [])
    return [folder for folder in folders if _holds_a_run(folder)]


def settings_of(config: Config) -> Settings:
    """Return a config by dotted keys, without its location. Tables and lists of tables are split into their keys."""
    settings: Settings = {}
    for key, value in flatten(config).items():
        if key not in LOCATION_KEYS:
            settings.update(_leaf_settings(key, value))
    return settings


def differing_keys(settings: Sequence[Settings]) -> list[str]:
    """Return the keys whose value is not the same in all of the settings."""
    keys = dict.fromkeys(key for of_run in settings for key in of_run)
    return [key for key in keys if any(of_run.get(key) != settings[0].get(key) for of_run in settings)]


def group_by_settings(runs: Sequence[Run]) -> list[list[Run]]:
    """Group the runs that differ only in their seed."""
    groups: dict[str, list[Run]] = {}
    for run in runs:
        groups.setdefault(_as_key(run.settings), []).append(run)
    return list(groups.values())


def format_setting(value: Any) -> str:
    """Return a setting's value on one line, much as a config file has it."""
    if value is None:
        return "unset"
    if isinstance(value, str) and value.isprintable():
        return value
    return json.dumps(value, default=str)


def _as_key(settings: Settings) -> str:
    return json.dumps(settings, sort_keys=True, default=str)


def _without_seed(config: Config) -> Settings:
    return {key: value for key, value in settings_of(config).items() if key != SEED_KEY}


def _complete_waiting_runs(runs: Sequence[Run]) -> None:
    """Give the runs that have not begun the settings that the others derived as they began, such as the batch size.

    Without those, a seed that is still waiting would get a row of its own, and its finished seeds would be ranked.
    """
    waiting = [run for run in runs if not run.folder.has_run()]
    begun = [run for run in runs if run.folder.has_run() and run.folder.planned_config_file.is_file()]
    if not (waiting and begun):
        return
    plans = [_without_seed(run.folder.planned_config()) for run in begun]
    disputed = differing_keys([run.settings for run in begun])
    derived = [key for key in differing_keys([plans[0], begun[0].settings]) if key not in disputed]
    settings_by_plan: dict[str, Settings] = {}
    for plan, run in zip(plans, begun, strict=True):
        settings_by_plan.setdefault(_as_key(plan), run.settings)
    for run in waiting:
        planned = _as_key(run.settings)
        if planned in settings_by_plan:
            run.settings = settings_by_plan[planned]
        else:
            unwritten = [key for key in derived if run.settings.get(key) == plans[0].get(key)]
            run.settings = run.settings | {key: begun[0].settings.get(key) for key in unwritten}


def _holds_a_run(folder: RunFolder) -> bool:
    return folder.has_run() or folder.planned_config_file.is_file()


def _leaf_settings(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield a dotted key and a value for each plain value inside a table or a list of tables."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _leaf_settings(f"{key}.{name}", inner)
    elif isinstance(value, list) and all(isinstance(table, dict) for table in value):
        for index, table in enumerate(value):
            if key == "training.sources" and table.get("name"):
                yield from _leaf_settings(
                    f"{key}.{table['name']}", {name: table[name] for name in table if name != "name"}
                )
            else:
                yield from _leaf_settings(f"{key}[{index}]", table)
    else:
        yield key, value
