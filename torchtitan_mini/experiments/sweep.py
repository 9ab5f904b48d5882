"""This module checks a sweep's runs, lists what they cost, and prepares their folders."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tqdm import tqdm

from torchtitan_mini.experiments.grid import SweepRun, raise_named
from torchtitan_mini.experiments.runs import SEED_KEY, settings_of
from torchtitan_mini.experiments.schedule import is_done, status_of
from torchtitan_mini.experiments.tables import plain_table
from torchtitan_mini.job.plan import Resources, RunPlan
from torchtitan_mini.job.prepare import prepare
from torchtitan_mini.job.resolve import resolve_run
from torchtitan_mini.launch.restarts import require_restartable
from torchtitan_mini.metrics.formats import format_duration
from torchtitan_mini.storage.atomic import write_atomically
from torchtitan_mini.utils.amounts import format_amount
from torchtitan_mini.utils.errors import Problem, UserError

# These settings change neither a run's data nor the time of its steps.
NUMERIC_KEYS = (SEED_KEY, "lr_scheduler.", "optimizer.lr", "optimizer.beta", "optimizer.eps", "optimizer.weight_decay")


@dataclass(frozen=True)
class Cost:
    """A Cost is what a run has still to do."""

    parameters: int
    tokens: int
    flops: int


def check_runs(runs: Sequence[SweepRun], resources: Resources) -> dict[str, Cost]:
    """Resolve every run, and raise all of their problems. Return the costs by the runs' names.

    Each run's log goes to a file, so the notes on settings that have no effect are printed here.
    """
    costs = {}
    notes: dict[str, str] = {}
    problems: dict[Problem, str] = {}
    for run in _with_progress(runs, "Checking"):
        try:
            plan = resolve_run(run.config, resources)
            require_restartable(plan.current.spec.config, has_launcher=True)
        except UserError as error:
            for problem in error.problems:
                problems.setdefault(problem, run.name)
        else:
            costs[run.name] = _cost(plan)
            for note in plan.notes:
                notes.setdefault(note, run.name)
    raise_named(problems)
    for note, name in notes.items():
        print(f"[{name}] {note}")
    return costs


def prepare_data(runs: Sequence[SweepRun], resources: Resources) -> None:
    """Tokenize and check the data here, so that each run finds it in the cache."""
    for run in _with_progress(list({_workload(run): run for run in runs}.values()), "Preparing data"):
        try:
            # The plans are not kept from the check, since each holds a tokenizer.
            prepare(resolve_run(run.config, resources))
        except UserError as error:
            raise_named(dict.fromkeys(error.problems, run.name))


def require_same_ranks(runs: Sequence[SweepRun], ranks: int) -> None:
    """Refuse to go on with another number of ranks if that would give the remaining runs another batch size."""
    if all(run.config.training.global_batch_size or is_done(run.folder) for run in runs):
        return
    for run in runs:
        earlier = run.folder.summary().get("ranks") if run.folder.summary_file.exists() else None
        if earlier not in (None, ranks):
            raise UserError(
                f"{run.name} ran with NGPU={earlier}, and the remaining runs would get NGPU={ranks}. That changes "
                f"their batch size, since training.global_batch_size is unset. Set NGPU={earlier} to keep it, or "
                f"NGPU={ranks} to accept the change"
            )


def write_plans(runs: Sequence[SweepRun]) -> None:
    """Write each config into its folder, so that a later sweep recognizes the run and `compare` lists it."""
    for run in runs:
        file = run.folder.planned_config_file
        if run.is_new and file.exists() and file.read_text("utf-8") != run.toml:
            raise UserError(f"--out: another sweep has taken {run.folder.path} meanwhile. Run this command again")
    for run in runs:
        write_atomically(run.folder.planned_config_file, run.toml)


def cost_table(runs: Sequence[SweepRun], costs: dict[str, Cost], ranks: int, card: str | None) -> str:
    """List the runs with what each has still to do. For a card, the planner also predicts their time."""
    hours: dict[str, float] = {}
    rows = []
    total_hours = 0.0
    for run in runs:
        if is_done(run.folder) or run.name not in costs:
            rows.append([run.name, status_of(run.folder), "-", "-", "-", "-"])
            continue
        cost = costs[run.name]
        time = "-"
        if card:
            if _workload(run) not in hours:
                hours[_workload(run)] = _gpu_hours_per_flop(run, ranks, card)
            total_hours += hours[_workload(run)] * cost.flops
            time = format_duration(3600 * hours[_workload(run)] * cost.flops / ranks)
        amounts = [format_amount(cost.parameters), format_amount(cost.tokens), f"{cost.flops:.2e}"]
        rows.append([run.name, status_of(run.folder), *amounts, time])
    table = plain_table(["run", "status", "parameters", "tokens left", "FLOPs left", "time left"], rows)
    total = f"In all: {sum(cost.flops for cost in costs.values()):.2e} FLOPs"
    if card:
        return f"{table}\n\n{total}, and a predicted {total_hours:,.2f} GPU-hours with {ranks} x {card} for each run"
    return f"{table}\n\n{total}. With --card, this also predicts the time"


def _cost(plan: RunPlan) -> Cost:
    tokens = 0
    flops = 0
    for run in plan.phases:
        steps = run.phase.last_step - max(run.phase.step, plan.current.steps_taken)
        tokens += steps * run.spec.tokens_per_step
        flops += steps * run.spec.tokens_per_step * run.spec.flops_per_token
    return Cost(plan.current.spec.model.parameter_count, tokens, flops)


def _gpu_hours_per_flop(run: SweepRun, ranks: int, card: str) -> float:
    from torchtitan_mini.planner.report import make_report
    from torchtitan_mini.planner.request import Hardware, resolve_request

    request = resolve_request(run.config, Hardware(gpus=ranks, card=card))
    whole = _cost(resolve_run(run.config, Resources(ranks, ranks, request.card)))
    return float(make_report(request, with_search=False)["gpu_hours"] / whole.flops)


def _workload(run: SweepRun) -> str:
    """Return a key that is the same for runs with the same data and the same time."""
    return repr([pair for pair in settings_of(run.config).items() if not pair[0].startswith(NUMERIC_KEYS)])


def _with_progress(runs: Sequence[SweepRun], description: str) -> Iterator[SweepRun]:
    yield from tqdm(runs, description, leave=False, delay=2, unit="run", disable=not sys.stderr.isatty())
