"""This module loads what a run starts from: a valid checkpoint, initial weights, or nothing."""

import logging
import operator
import uuid
from dataclasses import dataclass, field, replace
from typing import Any

from torchtitan_mini.checkpoint import folder as folders
from torchtitan_mini.checkpoint.manifest import CorruptCheckpointError
from torchtitan_mini.checkpoint.reading import Checkpoint
from torchtitan_mini.checkpoint.tensors import TrainingState, load_weights
from torchtitan_mini.config.model import INIT_KEYS
from torchtitan_mini.config.schema import Config
from torchtitan_mini.convert.warm_start import WarmStart
from torchtitan_mini.convert.weights import Weights
from torchtitan_mini.job import resume
from torchtitan_mini.job.branch import trunk_reference
from torchtitan_mini.job.init_scheme import init_scheme_notes
from torchtitan_mini.job.initial_weights import initial_notes
from torchtitan_mini.job.plan import PhaseRun
from torchtitan_mini.job.rewarm import rewarm_for
from torchtitan_mini.metrics.history import RunningTotals
from torchtitan_mini.metrics.recorder import FileOffsets, adopt_lines
from torchtitan_mini.optim.schedule import Rewarm
from torchtitan_mini.parallel.shards import own_shard
from torchtitan_mini.runtime import device as devices
from torchtitan_mini.runtime.hosts import HostGroup
from torchtitan_mini.storage.paths import Location
from torchtitan_mini.trainer.run_facts import saved_flops
from torchtitan_mini.utils.errors import UserError

log = logging.getLogger(__name__)

# These keys change the gradient's norm, so the spike guard must not judge the next steps by the earlier ones.
GRADIENT_KEYS = ("objective.", "training.freeze")


@dataclass(frozen=True)
class RestoredState:
    """A RestoredState says where a run stands before this job's first step."""

    run_id: str = ""
    step: int = 0
    """The run has already taken this many steps."""
    schedule_start: int = 0
    """The learning-rate schedule began after this many steps."""
    totals: RunningTotals = field(default_factory=RunningTotals)
    metrics: FileOffsets | None = None
    went_back: bool = False
    """`went_back` is true if checkpoint.load_step has just set later checkpoints aside."""
    trunk: dict[str, Any] | None = None
    """In a branch, this names the checkpoint that the run started from."""
    rewarm: Rewarm | None = None


def valid_checkpoint(config: Config, hosts: HostGroup) -> Checkpoint | None:
    """Return the checkpoint to resume from, after the ranks have verified it. Set newer, damaged ones aside."""
    checkpoint, damaged = resume.find_checkpoint(
        config, verify=lambda candidate: hosts.run_on_all(lambda: candidate.verify(hosts.rank, hosts.size))
    )
    store = folders.store_at(config.checkpoint_folder)
    new_paths = hosts.run_on_rank0(lambda: [store.set_aside(path.name, folders.DAMAGED) for path in damaged])
    for damage, new_path in zip(damaged.values(), new_paths, strict=True):
        log.warning(f"{damage}. That checkpoint is set aside as {new_path}")
    return checkpoint


def load(job: PhaseRun, state: TrainingState, hosts: HostGroup) -> RestoredState:
    """Fill the model and the optimizers from the job's checkpoint or initial weights, if it has either."""
    for note in job.recipe.notes:
        log.warning(note)
    if job.checkpoint and job.starts_a_branch:
        start = _branch(job, job.checkpoint, state, hosts)
    elif job.checkpoint:
        log.info(f"Resuming from step {job.checkpoint.manifest.step}, {job.checkpoint.path}")
        start = _resume(job, job.checkpoint, state, hosts)
        hosts.run_on_rank0(lambda: _fetch_metrics(job.spec.config, start.metrics))
    else:
        start = RestoredState(run_id=hosts.run_on_rank0(lambda: uuid.uuid4().hex))
        if job.initial:
            _load_initial(job, job.initial, state, hosts)
        else:
            for note in init_scheme_notes(job.spec.model):
                log.warning(note)
    if job.spec.config.checkpoint.enable:
        hosts.run_on_rank0(folders.store_at(job.spec.config.checkpoint_folder).clear_partial)
    return start


def end_loading(job: PhaseRun, hosts: HostGroup) -> None:
    """Release a branch's link to its trunk's checkpoint, if no save will do so. Call this once all is read from it."""
    config = job.spec.config
    if job.starts_a_branch and not config.checkpoint.enable:
        hosts.run_on_all(lambda: None)  # No rank may still be reading.
        folders.release_branch_point(config.checkpoint_folder)


def require_same_weights(key: str, weights: Weights, hosts: HostGroup) -> None:
    """Refuse a path at which the ranks have opened different weights. All ranks call this together."""
    versions = hosts.agree({weights.version}, operator.or_)
    if len(versions) > 1:
        raise UserError(
            f"{key}: the ranks found different weights there ({', '.join(sorted(versions))}). "
            "If that run is still saving, give the folder of one step"
        )


def _branch(job: PhaseRun, checkpoint: Checkpoint, state: TrainingState, hosts: HostGroup) -> RestoredState:
    """Resume from another run's checkpoint, as a new run with its own id and its own metrics."""
    config = job.spec.config
    trunk = trunk_reference(config, checkpoint)
    log.info(f"Branching from step {trunk['step']} of {trunk['path']}")
    try:
        hosts.run_on_all(lambda: checkpoint.verify(hosts.rank, hosts.size))
    except CorruptCheckpointError as damage:
        folders.release_branch_point(config.checkpoint_folder)
        raise UserError(
            f"checkpoint.initial_load_path: step {trunk['step']} of {trunk['path']} is damaged: {damage}"
        ) from None
    start = _resume(job, checkpoint, state, hosts)
    return replace(start, run_id=hosts.run_on_rank0(lambda: uuid.uuid4().hex), metrics=None, trunk=trunk)


def _resume(job: PhaseRun, checkpoint: Checkpoint, state: TrainingState, hosts: HostGroup) -> RestoredState:
    config = job.spec.config
    saved = checkpoint.manifest
    _log_changes(job, checkpoint)
    hosts.run_on_all(lambda: load_weights(checkpoint, state.module, job.spec.model.shapes))
    reset_parts = _parts_to_reset(job)
    if "optimizer" in reset_parts:
        log.info("The optimizer starts again without any state (checkpoint.exclude_from_loading)")
    else:
        hosts.run_on_all(lambda: state.load_optimizers(checkpoint))
    resets_schedule = "lr_scheduler" in reset_parts
    schedule_start = saved.step if resets_schedule else saved.schedule_start
    if schedule_start:
        log.info(f"The schedule begins after step {schedule_start} (checkpoint.exclude_from_loading)")
    rewarm = None if resets_schedule else rewarm_for(job, saved)

    abandoned: list[Location] = []
    if not job.starts_a_branch:
        abandoned = hosts.run_on_rank0(lambda: _abandon_after(saved.step, config.checkpoint_folder))
    for new_path in abandoned:
        log.warning(f"checkpoint.load_step goes back to step {saved.step}. A later checkpoint is kept as {new_path}")
    if config.checkpoint.load_step not in (-1, saved.step):
        log.info(f"checkpoint.load_step: this run has gone back to step {config.checkpoint.load_step} already")
    totals = replace(RunningTotals(**saved.tally), flops=saved_flops(saved, job.spec.model))
    edited = resume.edits(saved.config, resume.settings(config), saved.config["job.dump_folder"], config.dump_folder)
    if any(key.startswith(GRADIENT_KEYS) for key in edited):
        totals.forget_losses()
    return RestoredState(
        run_id=saved.run_id,
        step=saved.step,
        schedule_start=schedule_start,
        totals=totals,
        metrics=saved.metrics,
        went_back=bool(abandoned),
        trunk=saved.trunk,
        rewarm=rewarm,
    )


def _parts_to_reset(job: PhaseRun) -> list[str]:
    """Return the parts in checkpoint.exclude_from_loading that this resume resets. Each is reset only once."""
    excluded = job.spec.config.checkpoint.exclude_from_loading
    to_reset: list[str] = [part for part in excluded if job.data.is_reset(part)]
    loaded = [part for part in excluded if part not in to_reset]
    if loaded:
        log.info(f"checkpoint.exclude_from_loading was applied already, so this resume loads {', '.join(loaded)}")
    return to_reset


def _fetch_metrics(config: Config, offsets: FileOffsets | None) -> None:
    """Fetch the copy of metrics.jsonl that an object store keeps, since the run may have moved to this machine."""
    if not offsets:
        return
    copy = folders.store_at(config.checkpoint_folder).copied_metrics()
    if copy is not None:
        adopt_lines(config.dump_folder, copy, offsets)


def _abandon_after(step: int, folder: Location) -> list[Location]:
    store = folders.store_at(folder)
    later = [path for saved_step, path in store.steps().items() if saved_step > step]
    return [store.set_aside(path.name, folders.ABANDONED) for path in later]


def _log_changes(job: PhaseRun, checkpoint: Checkpoint) -> None:
    """Log each key that differs from the checkpoint's config, and warn of the changes that are easy to overlook."""
    spec = job.spec
    changed = resume.changes(checkpoint.manifest.config, resume.settings(spec.resolved_config))
    if checkpoint.args.rope_scaling == spec.args.rope_scaling:  # A default may be written out in only one of them.
        changed = {key: both for key, both in changed.items() if not key.startswith("model.rope_scaling.")}
    # A run from initial weights takes the keys that it left unset from its checkpoint once it resumes.
    stored = {f"model.{key}": (None, value) for key, value in checkpoint.args.as_keys().items()}
    changed = {key: both for key, both in changed.items() if stored.get(key) != both}
    if set(changed.get("compile.enable", ())) == {None, devices.is_gpu(devices.local_device())}:
        del changed["compile.enable"]  # On this device, the unset key means the same as the written one.
    for key, (saved, present) in changed.items():
        log.info(f"Changed since the checkpoint: {key} from {saved!r} to {present!r}")
    idle = [key for key, (_, present) in changed.items() if key in INIT_KEYS and present]
    if idle:
        log.warning(f"No effect while the weights come from a checkpoint: {', '.join(idle)}")
    rope = [f"model.{key}" for key in checkpoint.args.differences(spec.args)]
    if rope and not job.phase.is_starting:
        log.warning(f"RoPE's settings differ from those that the weights were trained with: {', '.join(rope)}")
    if "training.global_batch_size" in changed and spec.config.training.global_batch_size is None:
        log.warning(
            f"The saved global batch of {changed['training.global_batch_size'][0]} cannot be kept with "
            f"training.local_batch_size {spec.config.training.local_batch_size} on {spec.layout.data_parallel} "
            f"data-parallel ranks, so a step now takes {spec.global_batch_size} sequences"
        )


def _load_initial(job: PhaseRun, initial: Weights, state: TrainingState, hosts: HostGroup) -> None:
    log.info(f"Taking the initial weights from {initial.name}")
    require_same_weights("checkpoint.initial_load_path", initial, hosts)

    def fill() -> None:
        start = WarmStart(initial, job.spec.model, job.spec.config.training.seed)
        for name, weight in state.module.state_dict().items():
            start.fill(name, *own_shard(weight))

    hosts.run_on_all(lambda: initial.verify(hosts.rank, hosts.size))
    hosts.run_on_all(fill)
    for note in initial_notes(initial, job.spec.config.model, job.spec.model, job.tokenizer):
        log.warning(note)
