"""`torchtitan-mini sweep` trains one run for each config file, combination of values and seed."""

import argparse
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from torchtitan_mini.cli.arguments import positive
from torchtitan_mini.cli.experiment_arguments import local_path
from torchtitan_mini.config.flags import parse_flags
from torchtitan_mini.utils.console import start_logging
from torchtitan_mini.utils.errors import Problems, UserError, raise_if_any

if TYPE_CHECKING:
    from torchtitan_mini.experiments.grid import SweepRun, Variant
    from torchtitan_mini.job.plan import Resources

LOCK_FILE = ".sweep.lock"


def main(argv: list[str]) -> None:
    parser = _parser()
    arguments, trainer_flags = parser.parse_known_args(argv)
    if arguments.card and not (arguments.dry_run or arguments.slurm):
        parser.error("--card is for --dry-run and --slurm. A sweep that runs here uses this machine's devices")

    from torchtitan_mini.experiments.grid import expand, parse_axis

    # These come first, since a space after a comma leaves a stray word among the flags.
    axes = [parse_axis(text) for text in arguments.vary]
    problems: Problems = []
    flags = parse_flags(trainer_flags, problems)
    raise_if_any(problems)
    variants = expand(arguments.files, axes, arguments.seeds, flags)
    status = _sweep(variants, arguments)
    if status:
        sys.exit(status)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torchtitan-mini sweep",
        description="Train one run for each file, combination and seed. The same command resumes a stopped sweep.",
        epilog="Any --section.key value applies to all runs. NGPU sets the ranks of each run.",
        allow_abbrev=False,
    )
    parser.add_argument("files", nargs="+", metavar="FILE", help="a config file, a folder of them, or a preset")
    parser.add_argument("--out", required=True, type=local_path, metavar="DIR", help="gets a folder for each run")
    parser.add_argument(
        "--vary",
        action="append",
        default=[],
        metavar="KEY=A,B",
        help="try each of these values. Quotes or brackets keep the commas inside a value. The flag can be repeated",
    )
    parser.add_argument("--seeds", type=positive, metavar="N", help="run each with N seeds, from training.seed up")
    parser.add_argument("--jobs", type=positive, metavar="N", help="run N at a time, and share the GPUs between them")
    parser.add_argument("--dry-run", action="store_true", help="check the runs and list their cost, and write nothing")
    parser.add_argument("--slurm", action="store_true", help="write a job array in place of running here")
    parser.add_argument("--card", metavar="NAME", help="check and predict for this GPU, such as H100, as `plan` does")
    return parser


def _sweep(variants: Sequence["Variant"], arguments: argparse.Namespace) -> int:
    # These import torch, which would delay the errors above.
    from torchtitan_mini.experiments import sweep
    from torchtitan_mini.experiments.grid import assign_folders
    from torchtitan_mini.experiments.schedule import is_done
    from torchtitan_mini.job.spec import with_absolute_paths

    resources = _resources(arguments)
    runs = assign_folders(variants, arguments.out, with_absolute_paths)
    for run in runs:
        if run.note:
            print(run.note)
    left = [run for run in runs if not is_done(run.folder)]
    costs = sweep.check_runs(left, resources)
    if arguments.dry_run:
        start_logging(shown=False)  # The planner builds each run, which would log its optimizer.
        print(sweep.cost_table(runs, costs, resources.world_size, _card_name(resources)))
        return 0
    if not os.environ.get("NGPU"):
        sweep.require_same_ranks(runs, resources.world_size)
    if resources.is_this_machine:
        sweep.prepare_data(left, resources)
    with _only_sweep_in(arguments.out):
        sweep.write_plans(left)
        print(f"{arguments.out}: {len(left)} of {len(runs)} runs to do, with NGPU={resources.world_size}", flush=True)
        if arguments.slurm:
            _write_job_array(left, resources.world_size, arguments)
            return 0
        return _run_here(runs, resources.world_size, arguments)


def _resources(arguments: argparse.Namespace) -> "Resources":
    from torchtitan_mini.job.plan import Resources
    from torchtitan_mini.planner.request import find_card
    from torchtitan_mini.runtime import device as devices

    if os.environ.get("NNODES", "1") not in ("", "1"):
        raise UserError("NNODES: each run of a sweep is on one node. To use many nodes, pass --slurm")
    own_share = 1 if arguments.slurm or arguments.card else max(1, devices.gpu_count() // (arguments.jobs or 1))
    try:
        ranks = positive(os.environ.get("NGPU") or str(own_share))
    except argparse.ArgumentTypeError as error:
        raise UserError(f"NGPU: {error}") from None
    card = find_card(arguments.card, None, ranks) if arguments.card else None
    if card and not card.is_gpu:
        raise UserError("--card: should be a GPU, since the time of CPU ranks is not predicted")
    return Resources(ranks, ranks, card)


def _card_name(resources: "Resources") -> str | None:
    """Return the GPU for which to predict times: the named one, or else this machine's if the planner knows it."""
    from torchtitan_mini.runtime import device as devices

    card = resources.card or devices.own_card(resources.ranks_on_node)
    return card.name if any(card.name == known.name for known in devices.CARDS) else None


@contextmanager
def _only_sweep_in(out: Path) -> Iterator[None]:
    from filelock import FileLock, Timeout

    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out / LOCK_FILE).acquire(timeout=1)
    except Timeout:
        raise UserError(f"--out: another sweep is running in {out}. Stop that, or wait for its end") from None
    with lock:
        yield


def _write_job_array(runs: Sequence["SweepRun"], ranks: int, arguments: argparse.Namespace) -> None:
    from torchtitan_mini.experiments.slurm import SCRIPT_FILE, job_array
    from torchtitan_mini.storage.atomic import write_atomically

    if runs:
        script = arguments.out / SCRIPT_FILE
        write_atomically(script, job_array(runs, ranks, arguments.jobs))
        print(f"Submit them with: sbatch {shlex.quote(str(script))}")


def _run_here(runs: Sequence["SweepRun"], ranks: int, arguments: argparse.Namespace) -> int:
    from torchtitan_mini.experiments.hparams import HParams
    from torchtitan_mini.experiments.schedule import Scheduler, slot_environments
    from torchtitan_mini.runtime import device as devices

    hparams = HParams(arguments.out)
    hparams.write_all()
    gpus = devices.gpu_count()
    environments = slot_environments(min(arguments.jobs or 1, len(runs)), ranks, gpus)
    may_fork = sys.platform == "linux" and not gpus and ranks == 1
    return Scheduler(runs, ranks, hparams.write).run(environments, may_fork)
