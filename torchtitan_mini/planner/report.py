"""This module assembles the report that `plan --json` prints."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import tomli_w

from torchtitan_mini.job.machine import state_bytes
from torchtitan_mini.job.phase_table import phase_rows
from torchtitan_mini.job.spec import RunSpec
from torchtitan_mini.job.validation_cost import planned_validation
from torchtitan_mini.planner.checkpointing import planned
from torchtitan_mini.planner.cost import phase_costs, run_cost, step_speed, unchecked_features
from torchtitan_mini.planner.estimate import capacity
from torchtitan_mini.planner.layouts import Choice, lanes_needed
from torchtitan_mini.planner.request import PlanRequest
from torchtitan_mini.planner.search import Found, Search
from torchtitan_mini.planner.timing import unknown_operators, update_share
from torchtitan_mini.planner.trace import left_out
from torchtitan_mini.planner.tracker import HOST, KINDS
from torchtitan_mini.runtime.device import GIB

ROWS = 5


def make_report(request: PlanRequest, with_search: bool) -> dict[str, Any]:
    """Plan the job and return the report. With phases, the details describe the one that needs most memory."""
    card = request.card
    recipe = request.recipe
    plans = [planned(spec, card) for spec in request.specs]
    fullest = max(range(len(plans)), key=lambda index: plans[index][1].peak)
    spec, result = plans[fullest]
    search = Search(request.specs[fullest], card, request.cluster)
    config = spec.config
    gpus = spec.layout.world_size
    is_auto = config.activation_checkpoint.mode == "auto"
    tokens = recipe.clock.tokens_after(recipe.steps)
    report: dict[str, Any] = {
        "parameters": spec.model.parameter_count,
        "active_parameters": spec.model.active_parameter_count,
        "trainable_parameters": spec.model.trainable_parameter_count,
        "flops_per_token": spec.flops_per_token,
        "tokens_per_step": spec.tokens_per_step,
        "total_tokens": tokens,
        "checkpoint_gib": state_bytes(spec, with_gradients=False) / GIB,
        "gpus": gpus,
        "card": card.name,
        "gpu_memory_gib": card.memory / GIB,
        "layout": asdict(spec.layout),
        "activation_checkpoint": {"mode": config.activation_checkpoint.mode, "layers": list(spec.checkpointing)},
        "fullest_rank": result.rank,
        "memory_gib": {kind: result.usage[kind] / GIB for kind in KINDS},
        "host_gib": result.usage[HOST] / GIB,
        "peak_gib": result.peak / GIB,
        "limit_gib": capacity(card) / GIB,
        "fits": result.peak <= capacity(card),
        "notes": [*request.notes, *left_out(spec, card)],
    }
    rows = phase_rows(recipe, [found.peak for _, found in plans])
    if recipe.config.phases:
        report |= {"phases": rows, "phase": recipe.remaining[fullest].name}
    if ":" in config.optimizer.name:
        report["notes"].append(f"checkpoint: the state of {config.optimizer.name} comes on top of the size above.")
    if request.has_time:
        costs = phase_costs(request, plans)
        report |= costs[fullest] | run_cost(request, costs)
        if report["is_predicted"]:
            report["optimizer_share"] = update_share(spec, result.ledgers, request.cluster)
        by_step = {phase.step + 1: cost for phase, cost in zip(recipe.remaining, costs, strict=True)}
        for row in rows:
            row |= by_step.get(row["first_step"], {})
        report["unknown_operators"] = sorted({name for _, found in plans for name in unknown_operators(found.ledgers)})
        report["notes"] += dict.fromkeys(_time_notes(request, costs, report["unknown_operators"]))
    could_fit = report["fits"] or search.leanest(gpus)
    if with_search or (is_auto and not report["fits"]):
        best = search.best(ROWS if with_search else 1) if could_fit else []
        report["layouts"] = [_layout_row(request, found) for found in best]
    if not (report["fits"] or report.get("layouts", could_fit)):
        fewest = search.fewest_gpus()
        report["fewest_gpus"] = fewest and fewest.layout.world_size
        report["fewest_layout"] = fewest and choice_report(fewest, spec)
    return report


def choice_report(choice: Choice, spec: RunSpec) -> dict[str, Any]:
    """Return a search's choice for the report, with the TOML that selects it."""
    settings = choice.settings
    if not spec.args.moe:
        del settings["parallelism"]["expert_parallel_degree"]
    if lanes := lanes_needed(spec, choice.global_batch_size, choice.layout.data_parallel):
        settings["training"]["lanes"] = lanes
    return asdict(choice) | {"toml": tomli_w.dumps(settings)}


def _layout_row(request: PlanRequest, found: Found) -> dict[str, Any]:
    row = choice_report(found.choice, found.spec) | {"peak_gib": found.estimate.peak / GIB}
    if request.card.is_gpu:
        # One MFU for all layouts would say nothing of their order.
        row |= step_speed(replace(request, mfu=None), found.spec, found.estimate)
    return row


def _time_notes(request: PlanRequest, costs: list[dict[str, Any]], unknown: list[str]) -> Iterator[str]:
    for phase, spec in zip(request.recipe.remaining, request.specs, strict=True):
        note = planned_validation(phase, spec.forward_share).note
        if note:
            yield note
    if request.mfu:
        return
    if unknown:
        yield (
            f"unknown cost: {', '.join(unknown)}. Only the bytes of these operators are counted, so a step may take "
            "longer. torch.utils.flop_counter.register_flop_formula tells a plan an operator's FLOPs."
        )
    phases = zip(request.specs, costs, strict=True)
    unchecked = dict.fromkeys(name for spec, cost in phases for name in unchecked_features(request, spec, cost))
    if unchecked:
        yield f"time: it may be further off, since no real run has checked it for {' or '.join(unchecked)}."
