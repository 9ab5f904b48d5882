"""This module ranks runs by a metric, with the spread over their seeds, and says how far the ranking can be trusted."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from torchtitan_mini.config.keys import nearest
from torchtitan_mini.experiments.comparability import choose_metric, is_higher_better
from torchtitan_mini.experiments.runs import (
    MAX_SHOWN_SETTINGS,
    NOT_STARTED,
    Run,
    Settings,
    differing_keys,
    format_setting,
    group_by_settings,
)
from torchtitan_mini.utils.amounts import format_amount
from torchtitan_mini.utils.errors import UserError
from torchtitan_mini.utils.tables import listed

# A row has the last of these statuses that any of its runs has, and rows are listed in this order.
STATUSES = ("finished", NOT_STARTED, "running", "stopped", "failed", "diverged")
CONFIDENCE = 0.95
UNITS = {"tokens": "tokens", "flops": "FLOPs", "time": "seconds of training"}


class Budget(NamedTuple):
    """A Budget is the point at which runs are compared. Without an amount, it is the most that all have reached."""

    axis: str
    amount: float | None = None


class Spread(NamedTuple):
    """A Spread is the variance of a metric over seeds, with its degrees of freedom."""

    variance: float
    freedom: int


@dataclass
class Row:
    """A Row holds the runs that differ only in their seed."""

    settings: Settings
    """`settings` has only the keys that differ between rows."""
    runs: list[Run]
    values: list[float]
    """`values` has one value for each seed. It is empty unless the row can be ranked."""
    is_within_spread: bool | None = None
    """`is_within_spread` says whether chance could explain the distance from the best row. None means unknown."""

    @property
    def status(self) -> str:
        return max((run.status for run in self.runs), key=STATUSES.index)

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.values) if self.values else None

    @property
    def stderr(self) -> float | None:
        return statistics.stdev(self.values) / math.sqrt(len(self.values)) if len(self.values) > 1 else None

    @property
    def label(self) -> str:
        """Return the settings on one line, or the first run's name if there are none or too many."""
        if not 0 < len(self.settings) <= MAX_SHOWN_SETTINGS:
            return self.runs[0].name
        return ", ".join(f"{key} = {format_setting(value)}" for key, value in self.settings.items())

    def mean_of(self, field: str) -> float | None:
        """Return the runs' mean of a field of run.json, if all have it."""
        values = [run.summary.get(field) for run in self.runs]
        return None if None in values else statistics.fmean(value or 0 for value in values)


@dataclass(frozen=True)
class Comparison:
    """A Comparison lists the ranked rows, best first, and then those that cannot be ranked."""

    metric: str
    budget: Budget | None
    rows: list[Row]
    notes: list[str]


def compare(runs: Sequence[Run], metric: str | None = None, budget: Budget | None = None) -> Comparison:
    """Rank the runs by the metric's last value, or by its value at a budget. Only finished runs are ranked."""
    metric, notes = choose_metric(runs, metric)
    finished = [run for run in runs if run.is_finished]
    _require_metric(finished, metric)
    if budget and finished:
        budget = _settle_budget(finished, metric, budget)
    groups = group_by_settings(runs)
    keys = differing_keys([group[0].settings for group in groups])
    rows = [
        Row({key: group[0].settings.get(key) for key in keys}, group, _values_by_seed(group, metric, budget))
        for group in groups
    ]
    sign = -1 if is_higher_better(metric) else 1
    ranked = sorted((row for row in rows if row.values), key=lambda row: sign * statistics.fmean(row.values))
    others = sorted((row for row in rows if not row.values), key=lambda row: STATUSES.index(row.status))
    spread_of_all = _pooled_spread(ranked)
    for row in ranked[1:]:
        # Two rows with one seed each borrow the spread of the others.
        spread = _pooled_spread([ranked[0], row]) or spread_of_all
        row.is_within_spread = _is_within_spread(ranked[0], row, spread) if spread else None
    incomplete = [row for row in others if row.status not in ("finished", "diverged")]
    if any(run.is_finished for row in incomplete for run in row.runs):
        notes.append("A row is ranked once all of its seeds have finished. To rank some now, name only their folders.")
    notes += _repeat_notes(ranked)
    notes += _spread_notes(ranked)
    notes += _edge_notes(ranked, others)
    notes += _budget_notes(ranked, others, metric, budget)
    return Comparison(metric, budget, ranked + others, notes)


def _require_metric(finished: Sequence[Run], metric: str) -> None:
    for run in finished:
        if run.final(metric) is None:
            rows = run.folder.metrics()
            names = {name for row in rows for name, value in row.items() if isinstance(value, int | float)}
            hint = f" The nearest is {nearest(metric, sorted(names))}." if names else ""
            raise UserError(f"{run.folder.path} has not logged {metric}.{hint} Choose a metric with --metric")


def _settle_budget(finished: Sequence[Run], metric: str, budget: Budget) -> Budget:
    ends = [run.curve(metric, budget.axis)[0][-1] for run in finished]
    for run, end in zip(finished, ends, strict=True):
        if math.isnan(end):
            raise UserError(
                f"--at: {run.folder.path} is from an earlier release, and has no record of its {budget.axis}"
            )
    return budget if budget.amount else Budget(budget.axis, float(min(ends)))


def _values_by_seed(group: Sequence[Run], metric: str, budget: Budget | None) -> list[float]:
    """Return a value for each seed, or none unless every run has one: the seeds that survive would flatter the row."""
    by_seed: dict[int, list[float]] = {}
    for run in group:
        value = _value(run, metric, budget) if run.is_finished else None
        if value is None:
            return []
        # A repeat of a seed says nothing about the spread.
        by_seed.setdefault(run.config.training.seed, []).append(value)
    return [statistics.fmean(values) for values in by_seed.values()]


def _value(run: Run, metric: str, budget: Budget | None) -> float | None:
    if not budget or budget.amount is None:
        return run.final(metric)
    positions, values = run.curve(metric, budget.axis)
    if not positions[0] <= budget.amount <= positions[-1]:
        return None
    return float(np.interp(budget.amount, positions, values))


def _pooled_spread(rows: Sequence[Row]) -> Spread | None:
    """Return the rows' common spread, or None if each has one seed."""
    repeated = [row for row in rows if len(row.values) > 1]
    freedom = sum(len(row.values) - 1 for row in repeated)
    if not freedom:
        return None
    variance = sum((len(row.values) - 1) * statistics.variance(row.values) for row in repeated) / freedom
    return Spread(variance, freedom)


def _is_within_spread(best: Row, other: Row, spread: Spread) -> bool:
    """Apply a t-test to the distance between the rows' means."""
    error = math.sqrt(spread.variance * (1 / len(best.values) + 1 / len(other.values)))
    distance = abs(statistics.fmean(other.values) - statistics.fmean(best.values))
    return bool(distance <= stdtrit(spread.freedom, (1 + CONFIDENCE) / 2) * error)


def _repeat_notes(ranked: Sequence[Row]) -> Iterator[str]:
    ranks = [str(rank) for rank, row in enumerate(ranked, 1) if len(row.values) < len(row.runs)]
    if ranks:
        subject = f"Rank {ranks[0]} has" if len(ranks) == 1 else f"Ranks {listed(ranks)} have"
        yield f"{subject} runs with the same settings and the same seed. Their mean counts as one seed."


def _spread_notes(ranked: Sequence[Row]) -> Iterator[str]:
    if len(ranked) < 2:
        return
    ties = [str(rank) for rank, row in enumerate(ranked, 1) if row.is_within_spread]
    if ranked[1].is_within_spread is None:
        yield "Each row has one seed, so a small difference may be chance. More seeds would show that."
    elif len(ties) == 1:
        yield f"The difference between rank 1 and rank {ties[0]} is within the spread over seeds."
    elif ties:
        yield f"The differences between rank 1 and ranks {listed(ties)} are within the spread over seeds."
    else:
        yield "Rank 1 leads by more than the seeds' noise."


def _edge_notes(ranked: Sequence[Row], others: Sequence[Row]) -> Iterator[str]:
    if not ranked:
        return
    # A value whose run has diverged, or has yet to finish, is a part of the grid too.
    tried = [*ranked, *others]
    for key, best in ranked[0].settings.items():
        values = {row.settings[key] for row in tried if type(row.settings[key]) in (int, float)}
        if type(best) not in (int, float) or len(values) < 2 or not _varies_alone(key, tried):
            continue
        if best == max(values):
            yield f"The best {key}, {best}, is at the edge of the grid. Try a higher value."
        elif best == min(values) and best != 0:
            yield f"The best {key}, {best}, is at the edge of the grid. Try a lower value."


def _varies_alone(key: str, rows: Sequence[Row]) -> bool:
    """Return whether two rows differ only in this key. Otherwise it is no axis of a grid, but follows other keys."""
    rest = {repr(row.settings | {key: None}) for row in rows}
    return len(rest) < len(rows)


def _budget_notes(ranked: Sequence[Row], others: Sequence[Row], metric: str, budget: Budget | None) -> Iterator[str]:
    if not budget or budget.amount is None:
        lengths = [row.mean_of("tokens") or 0 for row in ranked]
        if lengths and max(lengths) > 1.02 * min(lengths):
            yield "The rows have trained on different numbers of tokens. --at compares at equal tokens, flops or time."
        return
    amount = f"{format_amount(budget.amount)} {UNITS[budget.axis]}"
    ends = [run.curve(metric, budget.axis)[0][-1] for row in ranked for run in row.runs]
    yield f"The values are those at {amount}, interpolated between logged steps."
    if ends and max(ends) > 1.02 * budget.amount:
        yield "A run that goes on beyond that point has not finished its learning rate's decay there, which costs it."
    if any(row.status == "finished" for row in others):
        yield f"A finished row without a rank has not logged {metric} on both sides of that point."
