"""This module implements `activation_checkpoint.mode = "auto"`: it finds the least recomputation that fits."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import count, groupby

from torchtitan_mini.config.parallelism import ZERO_BUBBLE_SCHEDULES
from torchtitan_mini.job.spec import RunSpec
from torchtitan_mini.planner.estimate import (
    Estimate,
    capacity,
    estimate,
    fullest,
    fullest_ranks,
    own_layers,
    rank_estimate,
)
from torchtitan_mini.planner.fake import fake_group
from torchtitan_mini.runtime.device import Card

POLICY_LABELS = {"full": "recomputed whole", "op": "per-op", "none": "not recomputed"}

Counts = tuple[int, int]
"""Counts has the number of a rank's layers that are recomputed whole, and those with per-operator checkpointing."""


def planned(spec: RunSpec, card: Card, short: bool = False) -> tuple[RunSpec, Estimate]:
    """Return the spec with its checkpointing decided, and its estimate.

    With `short`, a deep model's peak is extrapolated from traces of a few layers.
    """
    if spec.config.activation_checkpoint.mode == "auto":
        return choose_checkpointing(spec, card)
    # A pipeline runs each layer once for each of many micro-batches, and a sparse layer has many operators.
    return spec, estimate(spec, card, whole=not short and spec.layout.pipeline == 1 and not spec.args.moe)


def choose_checkpointing(spec: RunSpec, card: Card) -> tuple[RunSpec, Estimate]:
    """Return the spec with each layer's policy chosen, and the estimate for the rank with the highest peak.

    If nothing fits, that rank recomputes as many layers as still lower its peak.
    """
    ranks_per_stage = spec.layout.world_size // spec.layout.pipeline
    counts: dict[int, Counts] = {}
    found = []
    for rank in fullest_ranks(spec):
        with fake_group(rank, spec.layout.world_size):
            estimate = cache(partial(_estimate, spec, card, rank))
            stage = rank // ranks_per_stage
            if stage not in counts or estimate(counts[stage]).peak > capacity(card):
                counts[stage] = _least_counts(estimate, capacity(card), len(own_layers(spec)[stage]), _allows_op(spec))
            found.append(estimate(counts[stage]))
    # A pipeline rank that was not traced holds less than the last one that was, and has no need to be faster.
    by_rank = [counts[max(stage for stage in counts if stage <= rank)] for rank in range(spec.layout.pipeline)]
    return _with_counts(spec, by_rank), fullest(found)


def describe(policies: tuple[str, ...] | list[str]) -> str:
    """Describe the layers' policies for the log, with equal neighbours in one range."""
    runs = []
    for policy, run in groupby(enumerate(policies), key=lambda item: item[1]):
        first, *rest = (layer for layer, _ in run)
        layers = f"layers {first} to {rest[-1]}" if rest else f"layer {first}"
        runs.append(f"{layers} {POLICY_LABELS[policy]}")
    return ", ".join(runs)


def _least_counts(estimate: Callable[[Counts], Estimate], limit: float, layers: int, allows_op: bool) -> Counts:
    """Return the cheapest counts whose peak is within the limit.

    Per-op checkpointing repeats no matmul, so all layers get it before any is recomputed whole.
    """
    if estimate((0, 0)).peak <= limit:
        return 0, 0

    def most_op(full: int) -> int:
        return layers - full if allows_op else 0

    def excess(full: int) -> float:
        return estimate((full, most_op(full))).peak - limit

    # Recomputing a rank's last layers can cost memory, above all where the backward pass is split in two.
    most = layers
    while most and excess(0) > 0 and excess(most) > 0 and excess(most - 1) < excess(most):
        most -= 1
    full = _fewest(excess, most)
    return full, _fewest(lambda op: estimate((full, op)).peak - limit, most_op(full))


def _fewest(excess: Callable[[int], float], most: int) -> int:
    """Return the smallest count whose excess is not positive, or else `most`."""
    low, high = 0, most
    if excess(low) <= 0:
        return low
    for probe in count():
        if high - low <= 1 or excess(high) > 0:
            break
        # Layers save about the same, so interpolation is quick. Bisection handles a peak that moves to another phase.
        share = excess(low) / (excess(low) - excess(high)) if probe < 3 else 0.5
        guess = min(low + math.ceil(share * (high - low)), high - 1)
        low, high = (low, guess) if excess(guess) <= 0 else (guess, high)
    return high


def _estimate(spec: RunSpec, card: Card, rank: int, counts: Counts) -> Estimate:
    chosen = _with_counts(spec, [counts] * spec.layout.pipeline)
    policy, *others = set(chosen.checkpointing)
    if others:
        return rank_estimate(chosen, card, rank, whole=not spec.stages)
    # Where all layers are treated alike, traces of a few stand for a deep model.
    keys = {"mode": "selective", "selective_ac_option": "op"} if policy == "op" else {"mode": policy}
    alike = replace(spec, config=spec.config.with_values({"activation_checkpoint": keys}, "derived"))
    return rank_estimate(alike, card, rank, whole=False)


def _with_counts(spec: RunSpec, by_rank: list[Counts]) -> RunSpec:
    """Return the spec with these counts applied. A rank's first layers recompute, as they hold activations longest."""
    policies = {}
    for layers, (full, op) in zip(own_layers(spec), by_rank, strict=True):
        for position, layer in enumerate(layers):
            if position < full:
                policies[layer] = "full"
            elif position < full + op:
                policies[layer] = "op"
            else:
                policies[layer] = "none"
    return replace(spec, chosen_checkpointing=tuple(policies[layer] for layer in sorted(policies)))


def _allows_op(spec: RunSpec) -> bool:
    return not (spec.stages and spec.stages.schedule in ZERO_BUBBLE_SCHEDULES)
