"""This module finds the checkpoint that a job resumes from, and checks that it may. It only reads."""

import glob
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchtitan_mini.checkpoint.folder import DAMAGED, newest_manifest, saved_steps
from torchtitan_mini.checkpoint.manifest import CorruptCheckpointError, Manifest, as_json, read_manifest
from torchtitan_mini.checkpoint.reading import Checkpoint
from torchtitan_mini.config.keys import dotted_keys, flatten
from torchtitan_mini.config.schema import Config
from torchtitan_mini.data import Tokenizer
from torchtitan_mini.job.spec import PATH_KEYS, RunSpec, with_absolute_paths
from torchtitan_mini.model.args import ModelArgs
from torchtitan_mini.storage.paths import Location, user_location
from torchtitan_mini.storage.urls import is_url
from torchtitan_mini.utils.errors import UserError

NEW_RUN = "For a new run, pass another --job.dump_folder"
BATCH = "training.global_batch_size"
# No weight's meaning is lost when these keys change, and a longer context needs them to.
ROPE_KEYS = ("rope_theta", "rope_local_theta", "rope_scaling", "scale_local_rope")
# A job that changes one of these keys goes back to `checkpoint.load_step` again.
COMMAND_KEYS = ("checkpoint.load_", "optimizer", "lr_scheduler", "training", "objective", "callbacks", "start_")


@dataclass(frozen=True, kw_only=True)
class TrainedState:
    """A TrainedState describes what a job continues: a checkpoint, or the end of a phase that has yet to run."""

    name: str
    """`name` is what messages call this state."""
    advice: str
    """`advice` is the sentence that ends those messages."""
    settings: dict[str, Any]
    args: ModelArgs
    class_name: str | None
    tokenizer_fingerprint: str | None
    has_group_state: bool = False
    is_average: bool = False

    @classmethod
    def of_checkpoint(cls, checkpoint: Checkpoint) -> "TrainedState":
        saved = checkpoint.manifest
        return cls(
            name=str(checkpoint.path),
            advice=NEW_RUN,
            settings=saved.config,
            args=checkpoint.args,
            class_name=saved.class_name,
            tokenizer_fingerprint=saved.tokenizer["fingerprint"] if saved.tokenizer else None,
            has_group_state=_has_group_state(saved),
            is_average=bool(saved.average_of),
        )

    @classmethod
    def after_phase(cls, name: str, spec: RunSpec, tokenizer: Tokenizer | None) -> "TrainedState":
        return cls(
            name=f"the phase {name!r}",
            advice="That cannot change within a run",
            settings=settings(spec.resolved_config),
            args=spec.args,
            class_name=spec.config.model.class_name,
            tokenizer_fingerprint=tokenizer.fingerprint if tokenizer else None,
        )


def find_checkpoint(
    config: Config, verify: Callable[[Checkpoint], object] = Checkpoint.verify_tokenizer
) -> tuple[Checkpoint | None, dict[Location, CorruptCheckpointError]]:
    """Return the checkpoint to resume from, if there is one, and the damaged newer ones that were passed over."""
    if not config.checkpoint.enable:
        return None, {}
    folder = config.checkpoint_folder
    damaged: dict[Location, CorruptCheckpointError] = {}
    for step, path in reversed(_candidates(config).items()):
        try:
            checkpoint = Checkpoint(path, read_manifest(path))
            if checkpoint.manifest.step != step:
                raise CorruptCheckpointError(f"{path} holds step {checkpoint.manifest.step}")
            verify(checkpoint)
            return checkpoint, damaged
        except CorruptCheckpointError as damage:
            damaged[path] = damage
    reasons = [str(damage) for damage in damaged.values()]
    if not reasons:  # An earlier job may have set all of the run's checkpoints aside.
        reasons = [f"{path} is damaged" for path in saved_steps(folder / DAMAGED).values()]
    if reasons:
        raise UserError(f"{folder} has no valid checkpoint to resume from: {'; '.join(reasons)}. {NEW_RUN}")
    return None, {}


def settings(config: Config) -> dict[str, Any]:
    """Return the config as a checkpoint stores it: JSON values by dotted key, with absolute paths."""
    return as_json(flatten(with_absolute_paths(config)))


def changes(saved: dict[str, Any], present: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return the saved and the current value of each key that differs."""
    return {key: (saved[key], value) for key, value in present.items() if key in saved and saved[key] != value}


def has_gone(path: str) -> bool:
    """Return whether nothing is left at a path that a checkpoint recorded. A name on the hub never goes."""
    if not is_url(path):
        return os.path.isabs(path) and not (os.path.exists(path) or glob.glob(path, recursive=True))
    try:
        return not (glob.has_magic(path) or user_location(path).exists())
    except (OSError, UserError):  # The job may no longer have a key to that store.
        return True


def edits(saved: dict[str, Any], present: dict[str, Any], saved_dump: str, dump: Path) -> set[str]:
    """Return the keys that differ, other than by paths that have moved."""

    def is_same(old: Any, new: Any, key: str) -> bool:
        if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
            return all(is_same(*pair, "") for pair in zip(old, new, strict=True))
        if isinstance(old, dict) and isinstance(new, dict):
            return all(is_same(old.get(name), new.get(name), name) for name in old | new)
        if old == new or not (key.endswith(PATH_KEYS) and isinstance(old, str) and isinstance(new, str)):
            return old == new
        has_same_name = os.path.basename(old.rstrip("/")) == os.path.basename(new.rstrip("/"))
        # One path may be a copy in an object store. If it holds other data, the resume is refused.
        if is_url(old) or is_url(new):
            return has_same_name
        has_moved_with_the_run = os.path.relpath(old, saved_dump) == os.path.relpath(new, dump)
        return has_moved_with_the_run or (has_same_name and has_gone(old))

    return {key for key in saved.keys() & present.keys() if not is_same(saved[key], as_json(present[key]), key)}


def with_saved_batch(config: Config, data_ranks: int, saved: int) -> Config:
    """Give an unset global batch its saved value, if this layout can reach that."""
    micro_batches, rest = divmod(saved, config.training.local_batch_size * data_ranks)
    if config.training.global_batch_size or rest or (micro_batches > 1 and config.optimizer.early_step_in_backward):
        return config
    return config.with_values({BATCH: saved}, "derived")


def with_saved_retention(config: Config, saved: Manifest) -> Config:
    """Keep the run's rules for deleting checkpoints where the config has none, so that no default deletes more."""
    earlier = saved.base_config
    latest = earlier["checkpoint.keep_latest_k"]
    every = earlier["checkpoint.keep_every"]
    keeps_more = {}
    if latest == 0 or latest > config.checkpoint.keep_latest_k:
        keeps_more["checkpoint.keep_latest_k"] = latest
    if every is not None:
        keeps_more["checkpoint.keep_every"] = every
    unwritten = {key: value for key, value in keeps_more.items() if not config.is_written(key)}
    return config.with_values(unwritten, "derived")


def is_excluded(part: str, config: Config, manifest: Manifest) -> bool:
    """Return whether `checkpoint.exclude_from_loading` keeps this part of the checkpoint from being loaded now.

    An exclusion acts once for each change. Left in the command, it would otherwise act again after every crash.
    """
    has_acted = part in manifest.config["checkpoint.exclude_from_loading"]
    is_regrouped = _has_group_state(manifest) and _has_other_groups(config, manifest.config)
    is_new = _has_other_optimizer(config, manifest.config) or is_regrouped
    return part in config.checkpoint.exclude_from_loading and (is_new or not has_acted)


def _has_group_state(manifest: Manifest) -> bool:
    """Return whether the optimizer has saved state that belongs to a whole group of parameters."""
    return any(name.endswith((".group", ".shared")) for name in manifest.optimizer)


def _has_other_groups(config: Config, saved: dict[str, Any]) -> bool:
    def grouping(values: dict[str, Any]) -> tuple[list[Any], bool, list[str]]:
        choices = [(group["pattern"], group["role"]) for group in values["optimizer.param_groups"]]
        return choices, values["optimizer.early_step_in_backward"], values.get("training.freeze", [])

    return grouping(saved) != grouping(settings(config))


def _has_other_optimizer(config: Config, saved: dict[str, Any]) -> bool:
    names = {config.optimizer.name, saved["optimizer.name"]}
    return len(names) > 1 and names != {"Adam", "AdamW"}


def resume_problems(
    spec: RunSpec, tokenizer: Tokenizer | None, before: TrainedState, drops_optimizer: bool
) -> Iterator[str]:
    """Yield a problem for each change that a resume, a branch or a later phase may not make."""
    config = spec.config
    where = before.name
    if before.is_average:
        yield f"checkpoint.initial_load_model_only: {where} is an average, and has only weights. Leave this key out"
    if tokenizer and before.tokenizer_fingerprint not in (None, tokenizer.fingerprint):
        yield f"model.tokenizer_path, model.eos_id: {where} was trained with another tokenizer. {before.advice}"
    if before.class_name != config.model.class_name:
        yield (
            f"model.name: is {config.model.name}, but {where} was trained as {before.settings['model.name']}. "
            f"{before.advice}, and take these weights with checkpoint.initial_load_path"
        )
    for name, (saved, present) in before.args.differences(spec.args).items():
        if not name.startswith(ROPE_KEYS):
            yield f"model.{name}: is {present}, but {where} has {saved}. {before.advice}"
    if drops_optimizer:
        return
    drop = 'To drop that, set checkpoint.exclude_from_loading = ["optimizer"]'
    if _has_other_optimizer(config, before.settings):
        saved_name = before.settings["optimizer.name"]
        yield f"optimizer.name: is {config.optimizer.name}, but {where} has the state of {saved_name}. {drop}"
    elif before.has_group_state and _has_other_groups(config, before.settings):
        is_refrozen = before.settings.get("training.freeze", []) != config.training.freeze
        key = "training.freeze" if is_refrozen else "optimizer.param_groups"
        yield f"{key}: {where} has state that belongs to its own grouping of the parameters. {drop}"


def _candidates(config: Config) -> dict[int, Location]:
    """Return the saved steps that the job may resume from, oldest first."""
    folder = config.checkpoint_folder
    wanted = config.checkpoint.load_step
    steps = saved_steps(folder)
    if wanted == -1:
        return steps
    newest = newest_manifest(folder)
    if newest and newest.step > wanted and _is_same_command(config, newest):
        return {step: path for step, path in steps.items() if step >= wanted}
    if wanted not in steps:
        found = f"only the steps {', '.join(map(str, steps))}" if steps else "no checkpoint"
        raise UserError(f"checkpoint.load_step: there is no step {wanted}, and {folder} has {found}")
    return {wanted: steps[wanted]}


def _is_same_command(config: Config, later: Manifest) -> bool:
    """Return whether this same command saved the later checkpoint, which means that this is a restart."""
    saved = later.base_config
    present = settings(config)
    pairs = [(saved, present)]
    phases_begun = len(later.phases or []) - 1
    for index in range(phases_begun):
        old = _keys_of_phase(saved, index)
        new = _keys_of_phase(present, index)
        pairs.append((dict.fromkeys(new) | old, dict.fromkeys(old) | new))
    for old, new in pairs:
        may_differ = {"training.steps", "training.tokens", "training.local_batch_size"}
        if not (old.get(BATCH) and new.get(BATCH)):
            may_differ.add(BATCH)
        edited = edits(old, new, saved["job.dump_folder"], config.dump_folder) - may_differ
        if any(key.startswith(COMMAND_KEYS) for key in edited):
            return False
    return True


def _keys_of_phase(values: dict[str, Any], index: int) -> dict[str, Any]:
    phases = values["phases"]
    return dotted_keys(phases[index]) if index < len(phases) else {}
