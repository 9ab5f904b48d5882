"""This module formats a plan's report as text."""

import textwrap
from collections.abc import Iterator
from typing import Any

from torchtitan_mini.job.phase_table import table_lines
from torchtitan_mini.parallel.layout import Layout
from torchtitan_mini.planner.checkpointing import describe
from torchtitan_mini.planner.cost import ERROR
from torchtitan_mini.planner.estimate import MARGIN
from torchtitan_mini.planner.search import MAX_GPUS
from torchtitan_mini.utils.tables import aligned

WIDTH = 116
COUNT_LABELS = {
    "parameters": "parameters",
    "active_parameters": "active parameters",
    "trainable_parameters": "trainable parameters",
    "flops_per_token": "FLOPs a token",
    "tokens_per_step": "tokens a step",
    "total_tokens": "total tokens",
}
MEMORY_LABELS = {"optimizer": "optimizer state", "communication": "communication buffers"}


def as_text(report: dict[str, Any]) -> str:
    return "\n".join([*_job_lines(report), *_time_lines(report), *_note_lines(report), *_advice_lines(report)])


def _job_lines(report: dict[str, Any]) -> Iterator[str]:
    if "phases" in report:
        yield from table_lines(report["phases"])
        yield f"\nThe phase {report['phase']!r} needs most memory. The figures below are its own, except the totals.\n"
    for name, label in COUNT_LABELS.items():
        if not name.endswith("_parameters") or report[name] < report["parameters"]:
            yield f"{label:25}{report[name]:18,}"
    yield f"{'checkpoint':25}{report['checkpoint_gib']:14,.2f} GiB"
    if (checkpointing := report["activation_checkpoint"])["mode"] == "auto":
        yield "\n" + textwrap.fill(f"Activation checkpointing: auto chose {describe(checkpointing['layers'])}.", WIDTH)
    degrees = Layout(**report["layout"]).description
    yield f"\nRank {report['fullest_rank']} needs the most memory in the layout {degrees}. At its peak:"
    for kind, size in (report["memory_gib"] | {"peak": report["peak_gib"]}).items():
        yield f"  {MEMORY_LABELS.get(kind, kind):23}{size:14,.2f} GiB"
    if report["host_gib"]:
        yield f"  {'and in host memory':23}{report['host_gib']:14,.2f} GiB"
    yield (
        f"\nIt {'fits' if report['fits'] else 'does not fit'}: the limit is {report['limit_gib']:,.2f} GiB. That keeps "
        f"{MARGIN:.0%} of {report['gpu_memory_gib']:,.4g} GiB for fragmentation, CUDA and NCCL, which no trace sees."
    )


def _time_lines(report: dict[str, Any]) -> Iterator[str]:
    if "gpu_hours" not in report:
        return
    source = f"predicted for the {report['card']}" if report["is_predicted"] else "at the given MFU"
    yield f"\nA step, {source}:"
    parts = report["step_parts"] if report["is_predicted"] else {}
    for name, seconds in (parts | {"step": report["step_seconds"]}).items():
        if seconds:
            yield f"  {name.replace('_', ' '):23}{1000 * seconds:14,.1f} ms"
    if report["is_predicted"]:
        yield f"The optimizer, with the clipping, takes {report['optimizer_share']:.1%} of that."
    yield (
        f"\nThat is {report['tokens_per_second_per_gpu']:,.0f} tokens/s a GPU, and an MFU of {report['mfu']:.1f}% of "
        f"{report['peak_tflops']:,g} TFLOP/s."
    )
    hours = f"{format_predicted(report['gpu_hours'])} GPU-hours"
    if report["validation_gpu_hours"]:
        hours += f", of which {format_predicted(report['validation_gpu_hours'])} are validation"
    yield f"The run takes {format_duration(report['days'])} and {hours}."
    for row in report.get("phases", []):
        if "gpu_hours" in row:
            step = f"{1000 * row['step_seconds']:,.1f} ms a step"
            yield f"  {row['name']}: {format_predicted(row['gpu_hours'])} GPU-hours, at {step}"
    if "cost" in report:
        yield f"At {report['price']:,g} a GPU-hour, it costs {report['cost']:,.2f}."
    if report["is_predicted"]:
        least, most = map(format_predicted, report["gpu_hours_range"])
        yield f"The speed may be off by {ERROR:.0%}: allow for {least} to {most} GPU-hours."
    yield "Start-up, compilation, saves and restarts are not counted."


def format_predicted(value: float) -> str:
    """Format a predicted value with three significant digits, which is already more than its accuracy."""
    if value >= 100:
        return f"{value:,.0f}"
    return f"{value:.3g}" if value >= 0.001 else f"{value:.6f}"


def format_duration(days: float) -> str:
    if days >= 1:
        return f"{format_predicted(days)} days"
    hours = 24 * days
    if hours >= 1:
        return f"{format_predicted(hours)} hours"
    return f"{format_predicted(60 * hours)} minutes" if 60 * hours >= 1 else f"{format_predicted(3600 * hours)} seconds"


def _note_lines(report: dict[str, Any]) -> Iterator[str]:
    if report["notes"]:
        yield "\nNotes:"
    yield from (f"  {note}" for note in report["notes"])


def _advice_lines(report: dict[str, Any]) -> Iterator[str]:
    rows = report.get("layouts")
    if rows:
        is_timed = "step_seconds" in rows[0]
        order = "the fastest first, by their predicted time" if is_timed else "in the order of their speed on GPUs"
        shown = "The list has the best layout for each pair of context and tensor degrees, and the best pipeline."
        yield "\n" + textwrap.fill(f"Layouts that fit, {order}. {shown}", WIDTH) + "\n"
        names = [name for name in rows[0]["layout"] if name != "expert" or "expert" in rows[0]["toml"]]
        table = [[*names, "local batch", "recompute", "peak GiB", *(["step, ms", "MFU, %"] if is_timed else [])]]
        for row in rows:
            settings = [*map(row["layout"].get, names), row["local_batch_size"], row["recompute"]]
            speed = [f"{1000 * row['step_seconds']:,.1f}", f"{row['mfu']:.1f}"] if is_timed else []
            table.append([*map(str, settings), f"{row['peak_gib']:.2f}", *speed])
        yield from aligned(table, ">" * len(table[0]))
        yield f"\n# The first of them:\n{rows[0]['toml'].rstrip()}"
    elif fewest := report.get("fewest_layout"):
        yield (
            f"\nNo layout fits {report['gpus']:,} GPUs at this global batch. The fewest GPUs that hold the job are "
            f"{report['fewest_gpus']:,},\nat a global batch that is a multiple of {fewest['global_batch_size']:,}:"
        )
        yield f"\n{fewest['toml'].rstrip()}"
    elif "fewest_layout" in report:
        yield f"\nNo layout fits, even on {MAX_GPUS:,} such GPUs. Lower training.seq_len, or choose a smaller model."
    elif not report["fits"]:
        yield "\nAnother layout would fit these GPUs: add --search."
