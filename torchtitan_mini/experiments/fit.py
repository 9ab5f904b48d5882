"""This module fits a scaling law to runs or tables, predicts from it, and says how far to trust the predictions."""

import shlex
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scipy.optimize import brentq

from torchtitan_mini.experiments.comparability import choose_metric, is_higher_better, other_training_data
from torchtitan_mini.experiments.loss_table import read_loss_table
from torchtitan_mini.experiments.runs import Run, find_runs, group_by_settings
from torchtitan_mini.experiments.scaling_law import (
    MAX_EXPONENT,
    MIN_EXPONENT,
    Point,
    ScalingLaw,
    fit_law,
    missing_for_a_fit,
)
from torchtitan_mini.utils.amounts import format_amount
from torchtitan_mini.utils.errors import UserError, raise_if_any
from torchtitan_mini.utils.tables import listed

# A table has no FLOPs. By the usual rule, a run takes this many for each parameter and token.
USUAL_FLOPS_FACTOR = 6.0
HELD_OUT_SHARE = 0.2
# With fewer runs, most resamples do not determine the law.
MIN_POINTS_FOR_INTERVALS = 9
# The two terms can be told apart only if the tokens per parameter vary by at least this factor.
MIN_RATIO_RANGE = 1.5
# A best size whose interval spans more than this factor is no guide.
MAX_SIZE_RANGE = 10

Report = dict[str, Any]


@dataclass(frozen=True)
class Ladder:
    """A Ladder holds the results to which a law is fitted."""

    points: list[Point]
    metric: str
    flops_factor: float
    """`flops_factor` is the number of FLOPs that a run takes for each parameter and token."""
    notes: list[str]
    largest: tuple[float, float] | None = None
    """`largest` has the largest model's parameters in and outside the embedding and the head, if the runs tell."""

    def non_embedding_parameters(self, parameters: float) -> int | None:
        """Return how many of a model's parameters lie outside the embedding and the head, with the runs' vocabulary.

        Those two grow with the width, which grows as the cube root of the rest.
        """
        if not self.largest:
            return None
        ends, rest = self.largest
        return round(brentq(lambda size: size + ends * (size / rest) ** (1 / 3) - parameters, 0, parameters))

    @property
    def has_one_ratio(self) -> bool:
        """Say whether all runs have about the same number of tokens per parameter."""
        ratios = [point.tokens / point.parameters for point in self.points]
        return max(ratios) < MIN_RATIO_RANGE * min(ratios)


def read_ladder(paths: Sequence[Path], metric: str | None = None) -> Ladder:
    """Read runs, folders of runs or CSV files, and refuse them if they cannot determine the law."""
    raise_if_any(f"{path}: does not exist" for path in paths if not path.exists())
    tables = list(dict.fromkeys(path.resolve() for path in paths if path.is_file()))
    if not tables:
        ladder = _ladder_of_runs(find_runs(paths), metric)
    elif not all(path.is_file() for path in paths):
        raise UserError("Give either runs or tables, since a table does not say what its losses were measured on")
    elif metric:
        raise UserError("--metric: is for runs. A table is read from its column `loss`")
    else:
        contents = [read_loss_table(file) for file in tables]
        points = [point for points, _ in contents for point in points]
        ladder = Ladder(points, "loss", USUAL_FLOPS_FACTOR, [note for _, notes in contents for note in notes])
    missing = list(missing_for_a_fit(ladder.points))
    if missing:
        raise UserError("\n".join([*(f"{problem}." for problem in missing), *ladder.notes]))
    return ladder


def make_report(
    ladder: Ladder, law: ScalingLaw, targets: Sequence[tuple[float, float]], budget: float | None
) -> Report:
    """Return what `fit --json` prints. Each target is the parameters and the tokens of a run to predict."""
    constants = law.constants()
    misses = [law.predict(point.parameters, point.tokens).value / point.loss - 1 for point in ladder.points]
    held_out = _predict_the_largest(ladder.points)
    best = _best_for_budget(ladder, law, budget) if budget else None
    notes = [*ladder.notes, *_warnings(ladder, law, has_held_out=bool(held_out))]
    if best and not best["is_determined"]:
        notes.append("These runs do not determine the best size for that budget. Add more sizes, or more seeds.")
    return {
        **{name: interval.value for name, interval in constants.items()},
        "intervals": {name: [interval.low, interval.high] for name, interval in constants.items()},
        "metric": ladder.metric,
        "runs": len(ladder.points),
        "mean_error": statistics.fmean(map(abs, misses)),
        "held_out": held_out,
        "predictions": [_prediction(ladder, law, *target) for target in targets],
        "budget": best,
        "notes": notes,
    }


def knows_best_size(ladder: Ladder, law: ScalingLaw, product: float) -> bool:
    """Say whether the runs narrow down the best size for this product of parameters and tokens."""
    sizes = law.best_for(product)["parameters"]
    return not ladder.has_one_ratio and sizes.high < MAX_SIZE_RANGE * sizes.low


def _ladder_of_runs(runs: Sequence[Run], asked: str | None) -> Ladder:
    metric, notes = choose_metric(runs, asked)
    if is_higher_better(metric):
        raise UserError(f"--metric: the law describes a loss, and {metric} is not a loss")
    unfinished = [f"{run.name} ({run.status})" for run in runs if not run.is_finished]
    if unfinished:
        notes.append(f"These runs are left out, since they have not finished: {listed(unfinished)}.")
    finished = [run for run in runs if run.is_finished]
    raise_if_any(problem for run in finished for problem in _run_problems(run, metric))

    # The law describes well-tuned runs. So where several settings share a size and a length, the best one counts.
    candidates: dict[tuple[float, float], list[list[Run]]] = {}
    for group in group_by_settings(finished):
        seeds = list({run.config.training.seed: run for run in group}.values())
        first = _point(seeds[0], metric)
        candidates.setdefault((first.parameters, first.tokens), []).append(seeds)
    fitted = []
    for settings in candidates.values():
        fitted += min(settings, key=lambda seeds: statistics.fmean(_point(run, metric).loss for run in seeds))
    if any(len(settings) > 1 for settings in candidates.values()):
        notes.append("Where runs of one size and length differ in other settings, only the best setting is fitted.")

    factor = USUAL_FLOPS_FACTOR
    parts = None
    if fitted:
        largest = max((run.summary for run in fitted), key=lambda summary: summary["flops"])
        factor = largest["flops"] / (largest["parameters"] * largest["tokens"])
        rest = largest.get("non_embedding_parameters")
        parts = (largest["parameters"] - rest, rest) if rest else None
        notes += _ladder_notes(fitted)
    return Ladder([_point(run, metric) for run in fitted], metric, factor, notes, parts)


def _point(run: Run, metric: str) -> Point:
    """Pair the metric's last value with the tokens at that step, since a recipe's last phase may not validate."""
    tokens, losses = run.curve(metric)
    return Point(run.summary["parameters"], float(tokens[-1]), float(losses[-1]))


def _ladder_notes(runs: Sequence[Run]) -> Iterator[str]:
    pair = other_training_data(runs)
    if pair:
        yield f"{pair} have different training data. One law holds for one mix, so fit each mix by itself."
    if len({bool(run.settings.get("model.moe.num_experts")) for run in runs}) > 1:
        yield "Only some of the runs set model.moe.num_experts. Sparse and dense models follow different laws."
    largest = max((run.summary for run in runs), key=lambda summary: summary["parameters"])
    if largest.get("non_embedding_parameters"):
        yield (
            "N counts all parameters, also in --predict. The largest model has "
            f"{format_amount(largest['parameters'])}, of which {format_amount(largest['non_embedding_parameters'])} "
            "are outside the embedding and the head."
        )
    shared = {_init_flags(run) for run in runs}
    if len(shared) == 1:
        yield f"The law holds for these runs' context and tokenizer. To keep them, give `init` {shared.pop()}"


def _init_flags(run: Run) -> str:
    """Return the flags for those of the run's settings that change the loss, and that `init` would choose anew."""
    flags = ["--seq-len", str(run.config.training.seq_len)]
    if run.summary.get("tokenizer"):  # A run on token files may have none.
        flags += ["--tokenizer", run.config.model.tokenizer_path or "bytes"]
    return shlex.join(flags)


def _run_problems(run: Run, metric: str) -> Iterator[str]:
    if not run.summary["parameters"]:
        yield f"{run.folder.path}: is from an earlier release and does not tell its size. Fit a table instead"
    if (run.final(metric) or 0) <= 0:
        yield f"{run.folder.path}: has logged no positive {metric}"


def _prediction(ladder: Ladder, law: ScalingLaw, parameters: float, tokens: float) -> Report:
    loss = law.predict(parameters, tokens)
    beyond = {
        "parameters": parameters / max(point.parameters for point in ladder.points),
        "tokens": tokens / max(point.tokens for point in ladder.points),
        "flops": parameters * tokens / max(point.parameters * point.tokens for point in ladder.points),
    }
    return {
        "parameters": round(parameters),
        "tokens": round(tokens),
        "loss": loss.value,
        "low": loss.low,
        "high": loss.high,
        "times_the_largest": beyond,
    }


def _best_for_budget(ladder: Ladder, law: ScalingLaw, flops: float) -> Report:
    if ladder.has_one_ratio:
        raise UserError(
            "--budget: all runs have about the same tokens per parameter, so they cannot show whether more "
            "parameters or more tokens pay better. Add shorter and longer runs"
        )
    if flops <= ladder.flops_factor:
        raise UserError(f"--budget: {flops:g} FLOPs are less than one token takes")
    best = law.best_for(flops / ladder.flops_factor)
    return {
        "flops": flops,
        "flops_per_parameter_and_token": ladder.flops_factor,
        **_prediction(ladder, law, best["parameters"].value, best["tokens"].value),
        "non_embedding_parameters": ladder.non_embedding_parameters(best["parameters"].value),
        "is_determined": knows_best_size(ladder, law, flops / ladder.flops_factor),
        "parameters_low": round(best["parameters"].low),
        "parameters_high": round(best["parameters"].high),
    }


def _predict_the_largest(points: Sequence[Point]) -> list[Report]:
    """Fit again without the runs that have the most FLOPs, and return how well that law predicts them."""
    products = sorted({point.parameters * point.tokens for point in points}, reverse=True)
    for count in range(max(1, round(HELD_OUT_SHARE * len(products))), 0, -1):
        kept = [point for point in points if point.parameters * point.tokens < products[count - 1]]
        if not any(missing_for_a_fit(kept)):
            break
    else:
        return []
    law = fit_law(kept, resamples=0)
    held_out = []
    for point in sorted(set(points) - set(kept)):
        predicted = law.predict(point.parameters, point.tokens).value
        counts = {"parameters": round(point.parameters), "tokens": round(point.tokens)}
        held_out.append(counts | {"loss": point.loss, "predicted": predicted, "error": predicted / point.loss - 1})
    return held_out


def _warnings(ladder: Ladder, law: ScalingLaw, has_held_out: bool) -> Iterator[str]:
    if ladder.has_one_ratio:
        yield (
            "All runs have about the same tokens per parameter, so the law's two terms cannot be told apart. "
            "Its predictions hold only at that ratio."
        )
    if len(ladder.points) < MIN_POINTS_FOR_INTERVALS:
        yield f"With fewer than {MIN_POINTS_FOR_INTERVALS} runs, the intervals are unreliable."
    if not has_held_out:
        yield "There are too few runs to leave the largest out, so nothing has tested this law."
    for name, subject in (("alpha", "size"), ("beta", "length")):
        if not MIN_EXPONENT < law.constants()[name].value < MAX_EXPONENT:
            yield f"{name} is at its bound, so the loss does not follow a power of these runs' {subject}."
