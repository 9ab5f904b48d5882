"""This module applies a phase's keys on top of the config that held before it."""

from typing import Any

from torchtitan_mini.config.keys import dotted_keys
from torchtitan_mini.config.phases import Phase
from torchtitan_mini.config.schema import Config, Source
from torchtitan_mini.job.held_out import validation_source
from torchtitan_mini.model.resolve import overlay

Keys = dict[str, Any]

EXCLUDE = "checkpoint.exclude_from_loading"
ONE_SOURCE = tuple(f"training.{key}" for key in Source.model_fields)


def keys_of(phase: Phase) -> Keys:
    """Return the dotted keys that the phase sets."""
    return dotted_keys(phase.model_extra or {})


def with_phases(config: Config, phases: list[Keys]) -> Config:
    """Return the config in the last of these phases. Every key holds from its phase on, except for an exclusion."""
    excluded = config.checkpoint.exclude_from_loading
    config = config.with_values({}, "derived", without=["phases"])
    for keys in phases:
        config = _with_keys(config, keys | {EXCLUDE: list(dict.fromkeys(excluded + keys.get(EXCLUDE, [])))})
    return config


def _with_keys(config: Config, keys: Keys) -> Config:
    """Set a phase's keys, and drop the earlier ones that say the same thing in another form."""
    replaced: list[str] = []
    if keys.get("training.sources"):
        replaced += ONE_SOURCE
        column = validation_source(config).text_column
        # Validation may have taken its text column from [training], where the phase is about to remove it.
        if column != "text":
            config = config.with_values({"validation.text_column": column}, "derived")
    elif keys.keys() & {"training.dataset", "training.dataset_path"}:
        replaced += ["training.sources", *(key for key in ONE_SOURCE if key.startswith("training.dataset"))]
    if keys.get("optimizer.name", config.optimizer.name) != config.optimizer.name:
        replaced.append("optimizer.kwargs")
    if keys.get("objective.name", config.objective.name) != config.objective.name:
        replaced.append("objective.kwargs")
    if keys.get("objective.teacher", config.objective.teacher) != config.objective.teacher:
        replaced.append("objective.teacher_class")
    model = _of_model(dotted_keys(config.model_dump(exclude_unset=True)))
    replaced += [f"model.{key}" for key in model.keys() - overlay(model, _of_model(keys)).keys()]
    return config.with_values(keys, "phase", without=replaced)


def _of_model(keys: Keys) -> Keys:
    return {key.removeprefix("model."): value for key, value in keys.items() if key.startswith("model.")}
