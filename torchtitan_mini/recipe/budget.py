"""This module finds the size and the length with the lowest predicted loss for a number of GPU-hours."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from torchtitan_mini.job.validation_cost import FORWARD_SHARE
from torchtitan_mini.planner.cost import HOUR
from torchtitan_mini.recipe import rules
from torchtitan_mini.recipe.layout import (
    STATE_SHARE,
    Machine,
    TooLarge,
    fit_to,
    ranked_choices,
    spec_of,
    state_share,
)
from torchtitan_mini.recipe.recipe import Recipe, rounded
from torchtitan_mini.recipe.settings import validation_count
from torchtitan_mini.recipe.shapes import MAX_SIZE, MIN_SIZE
from torchtitan_mini.utils.errors import UserError

SIZE_RATIO = 1.2
SIZES = [int(rounded(MIN_SIZE * SIZE_RATIO**step)) for step in range(int(math.log(MAX_SIZE / MIN_SIZE, SIZE_RATIO)))]
# A job takes longer than this just to start.
MIN_SECONDS = 10
MIN_STEPS = 20
# The search starts from the size that this MFU would give, at 20 tokens a parameter.
FIRST_MFU = 0.3
# A run is planned to take this share of its budget, so that no rounding takes it over.
BUDGET_SHARE = 0.99

RecipeOf = Callable[[int, int | None], Recipe]
"""A RecipeOf returns the recipe for a size and a number of tokens, which is the usual one if it is None."""


def best_run(recipe_of: RecipeOf, gpu_hours: float, machine: Machine) -> tuple[int, int]:
    """Return the best size and tokens by the planner's rough times, corrected by the trace of one candidate."""
    seconds = gpu_hours * HOUR / machine.gpus
    if seconds < MIN_SECONDS:
        raise _too_small(gpu_hours, machine, MIN_SECONDS)

    @cache
    def rough_speed(index: int) -> float:
        """Return the tokens a second of one size, or 0 if it does not fit."""
        recipe = recipe_of(SIZES[index], None).batched_for(machine.gpus)
        # At its best batch, a small model waits for its host. `fit_to` would raise that batch.
        recipe = replace(recipe, batch_size=rules.MAX_BATCH_GROWTH * recipe.batch_size)
        spec = spec_of(recipe, machine)
        if state_share(spec, machine) > STATE_SHARE:
            return 0
        return recipe.tokens_per_step / ranked_choices(spec, machine)[0][0]

    def loss(index: int, rough_seconds: float) -> float:
        if not (0 <= index < len(SIZES) and rough_speed(index)):
            return math.inf
        recipe = recipe_of(SIZES[index], None)
        return rules.predicted_loss(recipe.active_size + recipe.head_size, rough_speed(index) * rough_seconds)

    def descend(index: int, rough_seconds: float) -> int:
        """Walk to the size whose neighbours are no better. The stride steps over the bumps of rounded shapes."""
        for stride in (4, 2, 1):
            while loss(index - stride, rough_seconds) < loss(index, rough_seconds):
                index -= stride
            while loss(index + stride, rough_seconds) < loss(index, rough_seconds):
                index += stride
        return index

    usual = math.sqrt(FIRST_MFU * machine.cluster.rates.bfloat16 * gpu_hours * HOUR / (6 * 20))
    index = min(range(len(SIZES)), key=lambda index: abs(math.log(SIZES[index] / usual)))
    while index and not rough_speed(index):
        index = max(index - 4, 0)
    index = descend(index, seconds)
    while True:
        try:
            traced, _ = fit_to(recipe_of(SIZES[index], max(round(rough_speed(index) * seconds), 1)), machine)
            break
        except TooLarge:
            if not index:
                raise
            index = max(index - 2, 0)
    assert traced.timing
    rough_seconds = seconds * traced.tokens_per_step / traced.timing.step_seconds / rough_speed(index)
    index = min(descend(index, rough_seconds), index + 2)
    return SIZES[index], round(rough_speed(index) * rough_seconds)


def within_budget(recipe: Recipe, gpu_hours: float, machine: Machine) -> Recipe:
    """Return a recipe that has been fitted to the machine, with as many steps as the budget pays for."""
    assert recipe.timing
    paid_steps = BUDGET_SHARE * gpu_hours * HOUR / machine.gpus / recipe.timing.step_seconds
    longest = replace(recipe, tokens=math.ceil(paid_steps) * recipe.tokens_per_step)
    validated = validation_count(longest) * recipe.data.validation_tokens
    steps = math.floor(paid_steps - validated * FORWARD_SHARE / recipe.tokens_per_step)
    if steps < MIN_STEPS:
        raise _too_small(gpu_hours, machine, (paid_steps - steps + 2 * MIN_STEPS) * recipe.timing.step_seconds)
    reason = f"Of all sizes and lengths that {gpu_hours:g} GPU-hours buy, these have the lowest predicted loss."
    return replace(recipe, tokens=steps * recipe.tokens_per_step, length_reason=reason)


def _too_small(gpu_hours: float, machine: Machine, seconds: float) -> UserError:
    enough = rounded(1.1 * seconds * machine.gpus / HOUR)
    return UserError(
        f"--gpu-hours: {gpu_hours:g} gives {machine} only {gpu_hours * HOUR / machine.gpus:.2g} seconds, which is too "
        f"short for any model. Give at least {enough:g}"
    )
