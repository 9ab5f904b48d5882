"""This module derives what the runs of earlier releases did not record: their FLOPs, and all of run.json."""

import json
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchtitan_mini.config.model import BYTES_VOCAB_SIZE
from torchtitan_mini.config.schema import Config
from torchtitan_mini.metrics.divergence import MIN_HIGH_STEPS, is_far_above
from torchtitan_mini.utils.errors import UserError

if TYPE_CHECKING:
    from torchtitan_mini.model.definition import ModelDefinition

JsonObject = dict[str, Any]


def complete_rows(rows: list[JsonObject], config: Config, folder: Path) -> None:
    """Add `tokens` and `flops` to the rows that lack them. `flops` is None where the model is unknown."""
    manifest = _newest_manifest(config, folder)
    model = _model(config, manifest)
    flops_per_token = cache(model.flops_per_token) if model else None
    seq_lens = _seq_lens(rows, config, manifest)
    previous: JsonObject = {"step": 0, "tokens": 0, "flops": 0}
    for row, seq_len in zip(rows, seq_lens, strict=True):
        if "tokens" not in row:  # Some validation rows have none.
            steps = row["step"] - previous["step"]
            row["tokens"] = previous["tokens"] + steps * config.training.batch_size_on(1) * seq_len
        if "flops" not in row and flops_per_token:
            row["flops"] = previous["flops"] + (row["tokens"] - previous["tokens"]) * flops_per_token(seq_len)
        row.setdefault("flops", None)
        previous = row


def reconstruct_summary(rows: list[JsonObject], config: Config, folder: Path) -> JsonObject:
    """Return the fields of run.json, with None for what cannot be known. An unfinished run's status is "running"."""
    manifest = _newest_manifest(config, folder)
    model = _model(config, manifest)
    last = rows[-1] if rows else {"step": 0, "tokens": 0, "flops": 0}
    validations = [row for row in rows if "loss" not in row]
    diverged_at = _diverged_at(rows)
    is_complete = last["step"] >= config.training.steps
    if config.training.tokens:
        is_complete = last["tokens"] >= config.training.tokens
    if config.validation.enable:  # The last validation follows the last step.
        is_complete = is_complete and "loss" not in last
    status = "running"
    if diverged_at is not None and (is_complete or last.get("loss") is None):
        status = "diverged"
    elif is_complete:
        status = "finished"
    losses = [row["loss"] for row in rows if "loss" in row]
    goodput = manifest.get("metrics", {}).get("goodput", {})
    return {
        "status": status,
        "reason": None,
        "signal": None,
        "step": last["step"],
        "total_steps": None if config.training.tokens else config.training.steps,
        "tokens": last["tokens"],
        "flops": last["flops"],
        "seconds": goodput.get("wall"),
        "training_seconds": goodput.get("training"),
        "loss": losses[-1] if losses else None,
        "diverged_at": diverged_at,
        "validation": validations[-1] if validations else None,
        "parameters": model.parameter_count if model else None,
        "non_embedding_parameters": model.non_embedding_parameter_count if model else None,
        "ranks": None,
        "code": None,
        "data": None,
        "tokenizer": (manifest.get("tokenizer") or {}).get("fingerprint"),
    }


def _diverged_at(rows: list[JsonObject]) -> int | None:
    """Return the step from which the logged losses stay far above their best, or are not finite."""
    best = None
    high_steps: list[int] = []
    last_loss = 0.0
    for row in rows:
        if "loss" not in row:
            continue
        last_loss = row["loss"]  # metrics.jsonl has null for a loss that is NaN or infinite.
        if last_loss is None or (best is not None and is_far_above(last_loss, best)):
            high_steps.append(row["step"])
        else:
            high_steps = []
            best = last_loss if best is None else min(best, last_loss)
    has_lasted = bool(high_steps) and high_steps[-1] - high_steps[0] + 1 >= MIN_HIGH_STEPS
    return high_steps[0] if has_lasted or last_loss is None else None


def _seq_lens(rows: list[JsonObject], config: Config, manifest: JsonObject) -> list[int]:
    """Return the sequence length of each row's step."""
    by_phase = [config.training.seq_len]
    for phase in config.phases:
        by_phase.append((phase.model_extra or {}).get("training", {}).get("seq_len", by_phase[-1]))
    # A resume may have changed the length, which only the checkpoint remembers.
    segments = manifest.get("data_state", {}).get("history", [])
    seq_lens = []
    # A validation row names no phase. It takes that of the next training row, since a phase's last step is logged.
    phase_by_step = {row["step"]: row["phase"] for row in rows if "phase" in row}
    phase_number = max(phase_by_step.values(), default=0)
    for row in reversed(rows):
        phase_number = phase_by_step.get(row["step"], phase_number)
        begun = [segment for segment in segments if segment["step"] < row["step"] <= manifest["step"]]
        seq_lens.append(begun[-1]["seq_len"] if begun else by_phase[min(phase_number, len(config.phases))])
    return seq_lens[::-1]


def _newest_manifest(config: Config, folder: Path) -> JsonObject:
    """Return the manifest of the newest checkpoint on this machine, or an empty dict."""
    files = (folder / config.checkpoint.folder).glob("step-*/manifest.json")
    by_suffix = {file.parent.name.removeprefix("step-"): file for file in files}
    by_step = {int(suffix): file for suffix, file in by_suffix.items() if suffix.isdecimal()}
    with suppress(OSError, ValueError):
        return dict(json.loads(by_step[max(by_step)].read_bytes()))
    return {}


def _model(config: Config, manifest: JsonObject) -> "ModelDefinition | None":
    """Return the run's model, or None if defining it would need the user's code, a tokenizer or imported weights."""
    if config.model.class_name:
        return None
    from torchtitan_mini.model.args import ModelArgs
    from torchtitan_mini.model.definition import ModelDefinition
    from torchtitan_mini.model.families import model_args, written_args

    with suppress(UserError):
        if config.checkpoint.initial_load_path:
            shape = {key: value for key, value in manifest.get("shape", {}).items() if key != "rope_scaling_factor"}
            return ModelDefinition(ModelArgs(**shape)) if shape else None
        if manifest:
            return ModelDefinition(model_args(config.model, manifest["shape"]["vocab_size"]))
        if config.model.tokenizer_path in (None, "bytes") or "vocab_size" in written_args(config.model):
            return ModelDefinition(model_args(config.model, BYTES_VOCAB_SIZE))
    return None
