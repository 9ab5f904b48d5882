"""This module verifies what a user's model declares about parallelism, before a job relies on it.

A small copy of the model is split as declared, and its gradients are compared with a plain loop's.
"""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from torchtitan_mini.data.cache.cache_folder import cache_folder, digest_of, write_json
from torchtitan_mini.job.checks import resolve_spec_for
from torchtitan_mini.job.spec import RunSpec
from torchtitan_mini.launch import gradient_check
from torchtitan_mini.launch.gradient_check import Comparison
from torchtitan_mini.model.probe import small_copies
from torchtitan_mini.parallel.layout import Layout
from torchtitan_mini.runtime import inherited
from torchtitan_mini.utils.errors import UserError, raise_if_any

log = logging.getLogger(__name__)

# Each kind of parallelism relies on these declarations of the model.
RELIED_ON = {
    "pipeline": "first_stage and last_stage",
    "context": "context_parallel",
    "tensor": "tensor_parallel",
    "expert": "experts",
}
ROWS = 4
HOW_TO_SKIP = "To train without this comparison, set job.check_gradients = false"


def verify_declarations(specs: list[RunSpec]) -> None:
    """Refuse a job in any of whose phases a false declaration would give wrong gradients. Call `pin_code` first."""
    tried: set[Path] = set()
    for spec in [*specs, *(each.teacher_spec for each in specs if each.teacher)]:
        kinds = [kind for kind in RELIED_ON if getattr(spec.layout, kind) > 1]
        if not (spec.model.class_name and kinds and spec.config.job.check_gradients):
            continue
        record = _record_of(spec, kinds)
        if record in tried or record.exists():
            continue
        tried.add(record)
        if _verify(spec, kinds):
            with suppress(OSError):  # Then the next start compares again.
                write_json(record, {"model": spec.model.class_name, "verified": kinds})


def _record_of(spec: RunSpec, kinds: list[str]) -> Path:
    """Return the file that marks this version of the code as verified, so that a requeued job skips the check."""
    config = spec.config
    code = sorted(map(str, inherited.get("code").values()))
    settings = [config.model.document_masking, config.training.z_loss, config.training.seq_len]
    digest = digest_of(code, torch.__version__, repr(spec.model), settings, kinds)
    return cache_folder().parents[1] / "verified" / f"{digest}.json"


def _verify(spec: RunSpec, kinds: list[str]) -> bool:
    """Refuse a false declaration. Return False if no copy of the model runs on a CPU, so that none was compared."""
    name = spec.model.class_name
    relied_on = ", ".join(RELIED_ON[kind] for kind in kinds)
    comparison = next(_comparisons(spec, kinds), None)
    if comparison is None:
        log.warning(
            f"Not verified, as no small copy of {name} gives repeatable gradients on a CPU: its {relied_on}. "
            "A false declaration would give wrong gradients"
        )
        return False
    log.info(f"Verifying the {relied_on} of {name}, on a small copy")
    try:
        wrong = gradient_check.compare(comparison, is_shown=False)
    except UserError as error:
        raise UserError(f"model.name: the {relied_on} of {name} cannot hold. {HOW_TO_SKIP}. {error}") from None
    raise_if_any(
        f"model.name: in the layout {layout}, the gradients of {name} differ from a plain loop's, {difference}. "
        f"Correct its {relied_on}, or choose a layout that does not rely on that. {HOW_TO_SKIP}"
        for layout, difference in wrong.items()
    )
    return True


def _comparisons(spec: RunSpec, kinds: list[str]) -> Iterator[Comparison]:
    """Yield a comparison for each small size at which the model can be split and its plain loop is repeatable."""
    layouts = _small_layouts(kinds)
    plain = {"training.global_batch_size": ROWS, "compile.enable": False, "activation_checkpoint.mode": "none"}
    # A user's own objective may not suit a small copy's vocabulary.
    config = gradient_check.for_comparing(spec.config).with_values(plain, "derived", without=["objective"])
    for model in small_copies(spec.model):
        with suppress(Exception):  # A user's code may fail in any way at sizes that it was not written for.
            specs = [
                resolve_spec_for(model, gradient_check.with_layout(config, layout), layout.world_size)
                for layout in layouts
            ]
            # A model may mix the sequences of one call, so the plain loop gets calls of the same size as the layout's.
            rows = 1 if "pipeline" in kinds else config.training.local_batch_size
            comparison = Comparison(resolve_spec_for(model, config, 1), specs, rows)
            for is_training in (True, False):
                candidate = replace(comparison, is_training=is_training)
                if gradient_check.is_repeatable(candidate):
                    yield candidate


def _small_layouts(kinds: list[str]) -> list[Layout]:
    """Return layouts of at most four ranks that have a degree of 2 for each kind, two kinds at a time."""
    groups = [kinds] if len(kinds) <= 2 else [kinds[:2], kinds[-2:]]
    layouts = [Layout(**dict.fromkeys(group, 2)) for group in groups]
    # The experts have no ranks of their own, and take those that shard the weights.
    ranks = 2 ** len(groups[0])
    return [replace(layout, shard=ranks // layout.world_size) for layout in layouts]
