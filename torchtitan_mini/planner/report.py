"""A plan's answer, as an object for JSON and as text."""

import textwrap
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import tomli_w

from torchtitan_mini.job.fit import state_bytes
from torchtitan_mini.job.recipe_table import aligned, phase_rows, table_lines
from torchtitan_mini.job.spec import RunSpec
from torchtitan_mini.parallel.layout import Layout
from torchtitan_mini.planner.checkpointing import describe, planned
from torchtitan_mini.planner.estimate import MARGIN, capacity
from torchtitan_mini.planner.layouts import RULE, Choice, lanes_needed
from torchtitan_mini.planner.question import Question
from torchtitan_mini.planner.search import MOST_GPUS, Search
from torchtitan_mini.planner.trace import left_out
from torchtitan_mini.planner.tracker import HOST, KINDS
from torchtitan_mini.utils.device import GIB

ROWS = 5
COUNT_LABELS = {
    "parameters": "parameters",
    "active_parameters": "active parameters",
    "flops_per_token": "FLOPs a token",
    "tokens_per_step": "tokens a step",
    "total_tokens": "total tokens",
}
MEMORY_LABELS = {"optimizer": "optimizer state", "communication": "communication buffers"}


def answer(question: Question, with_search: bool) -> dict[str, Any]:
    """Of a recipe, the details are those of the phase that needs most memory."""
    card, recipe = question.card, question.recipe
    plans = [planned(spec, card) for spec in question.specs]
    fullest = max(range(len(plans)), key=lambda index: plans[index][1].peak)
    (spec, result), search = plans[fullest], Search(question.specs[fullest], card)
    config, gpus, (parameters, flops) = spec.config, spec.layout.world_size, search.sizes
    is_auto, tokens = config.activation_checkpoint.mode == "auto", recipe.clock.tokens_after(recipe.steps)
    report: dict[str, Any] = {
        "parameters": parameters,
        "active_parameters": spec.model.active_parameter_count,
        "flops_per_token": flops,
        "tokens_per_step": spec.tokens_per_step,
        "total_tokens": tokens,
        "checkpoint_gib": state_bytes(spec, with_gradients=False) / GIB,
        "gpus": gpus,
        "gpu_memory_gib": card.memory / GIB,
        "layout": asdict(spec.layout),
        "activation_checkpoint": {"mode": config.activation_checkpoint.mode, "layers": list(spec.checkpointing)},
        "fullest_rank": result.rank,
        "memory_gib": {kind: result.usage[kind] / GIB for kind in KINDS},
        "host_gib": result.usage[HOST] / GIB,
        "peak_gib": result.peak / GIB,
        "limit_gib": capacity(card) / GIB,
        "fits": result.peak <= capacity(card),
        "notes": [*question.notes, *left_out(spec, card)],
    }
    rows = phase_rows(recipe, [found.peak for _, found in plans])
    if recipe.config.phases:
        report |= {"phases": rows, "phase": recipe.remaining[fullest].name}
    if ":" in config.optimizer.name:
        report["notes"].append(f"checkpoint: the state of {config.optimizer.name} comes on top of the size above.")
    if question.mfu and question.peak_tflops:
        work = sum(row["tokens"] * own.flops_per_token for row, own in zip(rows, question.specs, strict=True))
        hours = work / (question.mfu / 100 * question.peak_tflops * 1e12) / 3600
        report |= {"mfu": question.mfu, "peak_tflops": question.peak_tflops, "gpu_hours": hours}
        report["days"] = hours / gpus / 24
    could_fit = report["fits"] or search.leanest(gpus)
    if with_search or (is_auto and not report["fits"]):
        report["layouts"] = [
            described(choice, spec) | {"overhead": costs._asdict(), "peak_gib": found.peak / GIB}
            for choice, costs, found in (search.best(ROWS if with_search else 1) if could_fit else [])
        ]
    if not (report["fits"] or report.get("layouts", could_fit)):
        fewest = search.fewest_gpus()
        report["fewest_gpus"] = fewest and fewest.layout.world_size
        report["fewest_layout"] = fewest and described(fewest, spec)
    return report


def as_text(report: dict[str, Any]) -> str:
    return "\n".join([*_job_lines(report), *_advice_lines(report)])


def described(choice: Choice, spec: RunSpec) -> dict[str, Any]:
    settings = choice.settings
    if not spec.args.moe:
        del settings["parallelism"]["expert_parallel_degree"]
    if lanes := lanes_needed(spec, choice.global_batch_size, choice.layout.data_parallel):
        settings["training"]["lanes"] = lanes
    return asdict(choice) | {"toml": tomli_w.dumps(settings)}


def _job_lines(report: dict[str, Any]) -> Iterator[str]:
    if "phases" in report:
        yield from table_lines(report["phases"])
        yield f"\nThe phase {report['phase']!r} needs most memory. But for the totals, what follows is of that one.\n"
    for name, label in COUNT_LABELS.items():
        if name != "active_parameters" or report[name] < report["parameters"]:
            yield f"{label:25}{report[name]:18,}"
    yield f"{'checkpoint':25}{report['checkpoint_gib']:14,.2f} GiB"
    if "days" in report:
        yield "\nAt {mfu:g}% of {peak_tflops:,g} TFLOP/s: {days:,.2f} days, {gpu_hours:,.0f} GPU-hours".format(**report)
    if (checkpointing := report["activation_checkpoint"])["mode"] == "auto":
        yield "\n" + textwrap.fill(f"Activation checkpointing: auto chose {describe(checkpointing['layers'])}.", 116)
    degrees = Layout(**report["layout"]).description
    yield f"\nRank {report['fullest_rank']}, the fullest of {degrees}, at its peak:"
    for kind, size in (report["memory_gib"] | {"peak": report["peak_gib"]}).items():
        yield f"  {MEMORY_LABELS.get(kind, kind):23}{size:14,.2f} GiB"
    if report["host_gib"]:
        yield f"  {'and in host memory':23}{report['host_gib']:14,.2f} GiB"
    yield (
        f"\nIt {'fits' if report['fits'] else 'does not fit'}: the limit is {report['limit_gib']:,.2f} GiB. That keeps "
        f"{MARGIN:.0%} of {report['gpu_memory_gib']:,.4g} GiB for fragmentation, CUDA and NCCL, which no trace sees."
    )
    yield from (f"  {note}" for note in report["notes"])


def _advice_lines(report: dict[str, Any]) -> Iterator[str]:
    if rows := report.get("layouts"):
        yield "\n" + textwrap.fill(f"Layouts that fit, {RULE}.", 116) + "\n"
        names = [name for name in rows[0]["layout"] if name != "expert" or "expert" in rows[0]["toml"]]
        table = [[*names, "local batch", "recompute", "peak GiB", "overhead, %"]]
        for row in rows:
            shares = [100 * share for share in row["overhead"].values()]
            total = f"{' + '.join(f'{share:2.0f}' for share in shares)} = {sum(shares):3.0f}"
            settings = [*map(row["layout"].get, names), row["local_batch_size"], row["recompute"]]
            table.append([*map(str, settings), f"{row['peak_gib']:.2f}", total])
        yield from aligned(table, ">" * len(table[0]))
        yield f"\n# The first of them:\n{rows[0]['toml'].rstrip()}"
    elif fewest := report.get("fewest_layout"):
        yield (
            f"\nNo layout fits {report['gpus']:,} GPUs at this global batch. The fewest GPUs that hold the job are "
            f"{report['fewest_gpus']:,},\nat a global batch that is a multiple of {fewest['global_batch_size']:,}:"
        )
        yield f"\n{fewest['toml'].rstrip()}"
    elif "fewest_layout" in report:
        yield f"\nNo layout fits, even on {MOST_GPUS:,} such GPUs. Lower training.seq_len, or choose a smaller model."
    elif not report["fits"]:
        yield "\nAnother layout would fit these GPUs: add --search."
