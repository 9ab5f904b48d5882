"""This module formats the results of `compare` and `fit` as text, JSON and CSV."""

import csv
import io
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torchtitan_mini.experiments.runs import MAX_SHOWN_SETTINGS, format_setting
from torchtitan_mini.metrics.formats import format_duration
from torchtitan_mini.utils.amounts import format_amount
from torchtitan_mini.utils.tables import MAX_LISTED, aligned

if TYPE_CHECKING:
    from torchtitan_mini.experiments.compare import Comparison, Row

# A spreadsheet runs a cell that starts with one of these as a formula.
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
TOTALS = ("parameters", "tokens", "flops", "training_seconds")


def plain_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return aligned columns of text."""
    return "\n".join(aligned([header, *rows], "<" * len(header)))


def comparison_as_json(comparison: "Comparison") -> dict[str, Any]:
    rows = [
        {
            "settings": row.settings,
            "runs": [str(run.folder.path) for run in row.runs],
            "status": row.status,
            "mean": row.mean,
            "stderr": row.stderr,
            "within_spread": row.is_within_spread,
            **{name: row.mean_of(name) for name in TOTALS},
        }
        for row in comparison.rows
    ]
    at = comparison.budget._asdict() if comparison.budget else None
    return {"metric": comparison.metric, "at": at, "rows": rows, "notes": comparison.notes}


def comparison_as_csv(comparison: "Comparison") -> str:
    output = io.StringIO()
    # With any other line ending than the standard's, the writer leaves a carriage return in a cell without quotes.
    writer = csv.writer(output)
    header = [*comparison.rows[0].settings, "status", "metric", "mean", "stderr", "within_spread", *TOTALS, "runs"]
    writer.writerow(map(_cell, header))
    for row in comparison.rows:
        results = [row.status, comparison.metric, row.mean, row.stderr, row.is_within_spread]
        totals = [row.mean_of(name) for name in TOTALS]
        names = " ".join(run.name for run in row.runs)
        writer.writerow(map(_cell, [*row.settings.values(), *results, *totals, names]))
    return output.getvalue()


def comparison_as_text(comparison: "Comparison") -> str:
    keys = list(comparison.rows[0].settings)
    notes = list(comparison.notes)
    shows_names = len(keys) > MAX_SHOWN_SETTINGS
    if shows_names:
        notes.insert(0, f"The rows differ in {len(keys)} settings, which --csv lists.")
    described_by = ["run"] if shows_names else keys
    header = ["rank", *described_by, comparison.metric, "stderr", "runs", "tokens", "FLOPs", "time"]
    lines = []
    for rank, row in enumerate(comparison.rows, 1):
        tokens = row.mean_of("tokens")
        flops = row.mean_of("flops")
        seconds = row.mean_of("training_seconds")
        lines.append(
            [
                str(rank) if row.values else "-",
                *map(format_setting, [row.label] if shows_names else row.settings.values()),
                "-" if row.mean is None else f"{row.mean:.4f}",
                "-" if row.stderr is None else f"{row.stderr:.4f}",
                str(len(row.runs)),
                format_amount(tokens) if tokens else "-",
                f"{flops:.2e}" if flops else "-",
                format_duration(seconds) if seconds else "-",
                _status_text(row),
            ]
        )
    return _paragraphs(plain_table([*header, "status"], lines), "\n".join(notes))


def fit_as_text(report: dict[str, Any]) -> str:
    law = "{metric} = {E:.4g} + {A:.4g} / N^{alpha:.3f} + {B:.4g} / D^{beta:.3f}".format(**report)
    quality = f"It is fitted to {report['runs']} runs, and misses them by {report['mean_error']:.2%} on average."
    constants = [
        [name, f"{report[name]:.4g}", f"{low:.4g} to {high:.4g}"] for name, (low, high) in report["intervals"].items()
    ]
    parts = [f"{law}\n{quality}", plain_table(["constant", "value", "90% interval"], constants)]
    if report["held_out"]:
        parts.append(_held_out_text(report["held_out"]))
    if report["predictions"]:
        parts.append(f"Predictions:\n{_prediction_table(report['predictions'])}")
    best = report["budget"]
    if best and best["is_determined"]:
        sizes = f"{format_amount(best['parameters_low'])} to {format_amount(best['parameters_high'])}"
        factor = f"{best['flops_per_parameter_and_token']:.2g} for each parameter and token"
        title = f"The best run for {best['flops']:.3g} FLOPs, at {factor}:"
        parts.append(f"{title}\n{_prediction_table([best])}\nThe 90% interval of its parameters is {sizes}.")
        if best["non_embedding_parameters"]:
            flags = f"--size {format_amount(best['non_embedding_parameters'])} --tokens {format_amount(best['tokens'])}"
            parts.append(f"For `init`, whose size leaves out the embedding and the head:\n{flags}")
    return _paragraphs(*parts, "\n".join(report["notes"]))


def _held_out_text(runs: Sequence[dict[str, Any]]) -> str:
    rows = [
        [*_size_cells(run), f"{run['loss']:.4f}", f"{run['predicted']:.4f}", f"{run['error']:+.2%}"]
        for run in runs[-MAX_LISTED:]
    ]
    table = plain_table(["parameters", "tokens", "actual", "predicted", "error"], rows)
    lines = ["Without the largest runs, the law predicts them like this:", table]
    if len(runs) > len(rows):
        errors = [abs(run["error"]) for run in runs]
        lines.append(
            f"These are {len(rows)} of {len(runs):,}, which it misses by {statistics.fmean(errors):.2%} on average "
            f"and by {max(errors):.2%} at most. --json lists them all."
        )
    return "\n".join(lines)


def _prediction_table(predictions: Sequence[dict[str, Any]]) -> str:
    rows = [
        [
            *_size_cells(run),
            f"{run['loss']:.4f}",
            f"{run['low']:.4f} to {run['high']:.4f}",
            "{parameters:.3g} x parameters, {tokens:.3g} x tokens, {flops:.3g} x FLOPs".format(
                **run["times_the_largest"]
            ),
        ]
        for run in predictions
    ]
    return plain_table(["parameters", "tokens", "predicted", "90% interval", "against the largest fitted"], rows)


def _size_cells(run: dict[str, Any]) -> list[str]:
    return [format_amount(run["parameters"]), format_amount(run["tokens"])]


def _status_text(row: "Row") -> str:
    counts = Counter(run.status for run in row.runs)
    if len(counts) > 1:
        return ", ".join(f"{count} {status}" for status, count in counts.items())
    step = row.runs[0].summary.get("step")
    if len(row.runs) == 1 and step and row.status not in ("finished", "diverged"):
        return f"{row.status} at step {step:,}"
    return row.status


def _cell(value: Any) -> str:
    if value is None:
        return ""
    if type(value) in (int, float):
        return str(value).removesuffix(".0")
    text = value if isinstance(value, str) else format_setting(value)
    return f"'{text}" if text.lstrip(" ").startswith(FORMULA_STARTS) else text


def _paragraphs(*parts: str) -> str:
    return "\n\n".join(part for part in parts if part)
