"""This module loads the teacher's weights, and identifies them by a checksum that no layout changes."""

import logging
import math
import zlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from torchtitan_mini.checkpoint.manifest import MANIFEST
from torchtitan_mini.convert.formats import OwnWeights
from torchtitan_mini.convert.weights import Box, Weights
from torchtitan_mini.job.plan import PhaseRun
from torchtitan_mini.job.resume import settings
from torchtitan_mini.job.teacher import KEY, checked_teacher, teacher_tokenizer
from torchtitan_mini.model.definition import ModelDefinition
from torchtitan_mini.parallel.shards import holds_first_copy, own_shard
from torchtitan_mini.runtime.hosts import HostGroup
from torchtitan_mini.storage.paths import existing_folder
from torchtitan_mini.trainer.restore import require_same_weights
from torchtitan_mini.utils.errors import UserError, prefixed

log = logging.getLogger(__name__)

# A shard passes through host memory in blocks of about this many elements.
BLOCK_ELEMENTS = 2**24


def load_teacher(job: PhaseRun, module: nn.Module | None, hosts: HostGroup) -> str | None:
    """Fill this rank's shards of the teacher, if there is one, and return the checksum of all its stored values."""
    definition = job.spec.teacher
    if not (module and definition):
        return None
    weights = checked_teacher(job.spec)
    require_same_weights(KEY, weights, hosts)
    log.info(f"Teacher: {weights.name}, {definition.parameter_count:,} parameters")
    with prefixed(f"{KEY}: "):
        hosts.run_on_all(lambda: weights.verify(hosts.rank, hosts.size))
        shares = hosts.run_on_all(lambda: fill_teacher(module, definition, weights, hosts.rank))
    for note in hosts.run_on_rank0(lambda: list(_notes(job, weights))):
        log.warning(note)
    checksum = f"{sum(shares) % 2**64:016x}"
    _require_same_teacher(job, weights, checksum)
    return checksum


def _require_same_teacher(job: PhaseRun, weights: Weights, checksum: str) -> None:
    """Refuse to resume with other weights, unless a phase or a branch begins here and names another teacher."""
    saved = job.checkpoint.manifest if job.checkpoint else None
    if not saved or saved.teacher_checksum in (None, checksum):
        return
    name = settings(job.spec.config)[KEY]
    if (job.phase.is_starting or job.starts_a_branch) and name != saved.config[KEY]:
        return
    raise UserError(
        f"{KEY}: {weights.name} has other weights than the teacher that step {saved.step} was trained with, which "
        f"was read from {saved.config[KEY]}. Name those weights again. If that is a run that has saved since, name "
        'the step that the earlier log shows after "Teacher:". To change the teacher, add a phase that names the new '
        "one at another path"
    )


def fill_teacher(module: nn.Module, definition: ModelDefinition, weights: Weights, rank: int) -> int:
    """Fill this rank's shards, and return its share of the checksum, which is taken before any cast."""
    share = 0
    for name, tensor in module.state_dict().items():
        shard, box = own_shard(tensor)
        is_counted = _has_first_copy(tensor, rank)
        for target, block_box in _blocks(shard, box):
            values = torch.empty(target.shape, dtype=definition.tensors[name].dtype)
            weights.fill(definition, name, values, block_box)
            target.copy_(values)
            if is_counted:
                share += (2 * zlib.crc32(name.encode()) + 1) * _checksum(values, block_box)
    return share


def _has_first_copy(tensor: Tensor, rank: int) -> bool:
    """Return whether this rank is the first that holds its shard. Without FSDP, each replica has its own mesh."""
    if not isinstance(tensor, DTensor):
        return rank == 0
    return rank < tensor.device_mesh.size() and holds_first_copy(tensor, rank)


def _blocks(shard: Tensor, box: Box) -> Iterator[tuple[Tensor, Box]]:
    """Cut a shard along its first dimension, and yield each block with its slices of the whole tensor."""
    if not box:
        yield shard, box
    elif shard.numel():
        start = box[0].start
        for block in shard.split(math.ceil(BLOCK_ELEMENTS / shard[0].numel())):
            yield block, (slice(start, start + len(block)), *box[1:])
            start += len(block)


def _checksum(values: Tensor, box: Box) -> int:
    """Sum the values' bits, each times an odd factor of its index, modulo 2**64. The sums of blocks add up."""
    total = values.float().view(torch.int32).long()
    for side in reversed(box):
        total = total.mul_(2 * torch.arange(side.start, side.stop) + 1).sum(-1)
    return int(total)


def _notes(job: PhaseRun, weights: Weights) -> Iterator[str]:
    yield from weights.notes()
    teacher_class = job.spec.config.objective.teacher_class
    if teacher_class != weights.class_name:
        yield f"{KEY}_class is {teacher_class}, and those weights are of {weights.class_name or 'a built-in model'}"
    if _follows_an_unfinished_run(job.spec.config.objective.teacher or "", weights):
        yield (
            f"{KEY} names a run that has not finished, and a resume is refused once that run saves again. "
            f"Copy {weights.name} to a folder of its own, and name the copy"
        )
    theirs = teacher_tokenizer(weights) if job.tokenizer else None
    if job.tokenizer and theirs and theirs.vocab_size < job.tokenizer.vocab_size:
        yield (
            f"The teacher's tokenizer has no ids from {theirs.vocab_size:,} on, and this run's has. The teacher never "
            "learnt those tokens, so it teaches the model to avoid them"
        )
    if not theirs:
        lacking = "The teacher comes with" if job.tokenizer else "This run has"
        yield f"{lacking} no tokenizer, so make sure that the data's ids are those that the teacher was trained on"
    seq_len = job.spec.config.training.seq_len
    context_length = weights.model_keys.get("context_length") or seq_len
    if seq_len > context_length:
        yield f"The teacher was trained on up to {context_length:,} positions, and training.seq_len is {seq_len:,}"


def _follows_an_unfinished_run(name: str, weights: Weights) -> bool:
    """Return whether the name stands for the newest checkpoint of a run that has steps left."""
    if not isinstance(weights, OwnWeights) or (existing_folder(name) / MANIFEST).exists():
        return False
    return weights.checkpoint.manifest.step < weights.settings["training.steps"]
