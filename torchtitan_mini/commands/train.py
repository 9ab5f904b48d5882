"""Check the job, then run its ranks under torchrun."""

import logging
import os
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from torchtitan_mini import worker
from torchtitan_mini.config.reference import help_text
from torchtitan_mini.console import shown_ranks
from torchtitan_mini.errors import UserError

log = logging.getLogger(__name__)

CRASH_LOG_LINES = 30


def main(argv: list[str]) -> None:
    if {"-h", "--help"} & set(argv):
        print(help_text())
        return
    from torchtitan_mini import device as devices
    from torchtitan_mini.checkpoint.manifest import Damaged
    from torchtitan_mini.lock import require_free_folders
    from torchtitan_mini.preflight import preflight

    ranks, nodes = _number("NGPU", devices.gpu_count() or 1, least=1), _number("NNODES", 1, least=1)
    if beyond := sorted(shown_ranks() - set(range(ranks))):
        raise UserError(f"LOG_RANK: this node has no rank {beyond[0]}, since NGPU is {ranks}")
    options = [f"--nproc-per-node={ranks}", *_rendezvous(nodes)]
    if hidden := [rank for rank in range(ranks) if rank not in shown_ranks()]:
        options.append("--redirects=" + ",".join(f"{rank}:3" for rank in hidden))
    job = preflight(argv, ranks * nodes, ranks)
    if nodes == 1 or int(os.environ["NODE_RANK"]) == 0:
        require_free_folders(job.plan.config)
    if not (note := job.finished_note()):
        # Here, tokenizing has all cores and trips no rank's timeout.
        job.prepare_data()
    elif nodes == 1 and job.checkpoint:
        # Damage is for the ranks to deal with. So is the checking on many nodes, where they share it.
        with suppress(Damaged):
            job.checkpoint.verify()
            log.info(note)
            return

    for name, value in devices.process_environment(ranks).items():
        os.environ.setdefault(name, value)
    os.environ[worker.LAUNCHER_VARIABLE] = str(os.getpid())
    with tempfile.TemporaryDirectory(prefix="torchtitan-mini-") as logs:
        sys.exit(_torchrun([*options, f"--log-dir={logs}"], argv, Path(logs)))


def _torchrun(options: list[str], argv: list[str], logs: Path) -> int:
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import parse_args, run

    heard = _forward_signals()
    # torchrun would bury the one error that matters under a table of all ranks.
    logging.disable(logging.ERROR)
    arguments = parse_args([*options, "--signals-to-handle=SIGQUIT", "--module", worker.__name__])
    # Set afterwards, so that torchrun's parser takes none of the user's flags for an abbreviation of its own.
    arguments.training_script_args = argv
    try:
        run(arguments)
    except SignalException as stop:
        return 128 + stop.sigval
    except ChildFailedError as failed:
        failures = list(failed.failures.values())
        return _stop_status(failures, heard) or _explain(failures, logs)
    return 0


def _forward_signals() -> list[int]:
    """torchrun's own handlers would kill the ranks in the middle of a long save, and drop their exit status."""
    from torchtitan_mini.signals import heeded_signals

    heard: list[int] = []

    def forward(number: int, _: object) -> None:
        insists = number == signal.SIGINT and number in heard
        heard.append(number)
        reached = 0
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                if worker.__name__ in child.cmdline():
                    child.send_signal(signal.SIGKILL if insists else number)
                    reached += 1
        if insists or not (reached or heard[1:]):
            sys.exit(128 + number)

    for number in heeded_signals():
        signal.signal(number, forward)
    return heard


def _stop_status(failures: list[Any], heard: list[int]) -> int | None:
    """The ranks have saved and stopped, or a signal came while they had nothing to save."""
    from torchtitan_mini.signals import STOP_SIGNALS

    statuses = {failure.exitcode for failure in failures}
    stops = [number for number in STOP_SIGNALS if 128 + number in statuses]
    stops_at_once = [number for number in heard if -number in statuses]
    return next((128 + number for number in [*stops, *stops_at_once]), None)


def _explain(failures: list[Any], logs: Path) -> int:
    """Print why the job failed, and give its exit status."""
    # SIGTERM is how torchrun ends the others. A rank that died of another signal had no chance to report.
    crashed = [failure for failure in failures if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM]
    reports = [file.read_text(encoding="utf-8") for file in logs.rglob(worker.FIRST_ERROR) if file.stat().st_size]
    if reports and not crashed:
        print(reports[0], file=sys.stderr)
        return 1
    # A rank that only outlived its neighbour ends with 1.
    followers = {1: 1, -signal.SIGTERM: 2}
    first = min(crashed or failures, key=lambda failure: (followers.get(failure.exitcode, 0), failure.timestamp))
    for file in logs.rglob(f"{first.local_rank}/stderr.log"):
        print(*file.read_text(errors="replace").splitlines()[-CRASH_LOG_LINES:], sep="\n", file=sys.stderr)
    ending = f"was killed by {first.signal_name()}" if first.exitcode < 0 else f"exited with status {first.exitcode}"
    hint = ". The usual cause is that the machine ran out of memory" if first.exitcode == -signal.SIGKILL else ""
    print(f"Error: rank {first.local_rank} of this node {ending}{hint}", file=sys.stderr)
    return 128 - first.exitcode if first.exitcode < 0 else first.exitcode


def _rendezvous(nodes: int) -> list[str]:
    if nodes == 1:
        # On a free port, so that runs can share a machine.
        return ["--standalone", "--local-addr=127.0.0.1"]
    if missing := [name for name in ("NODE_RANK", "MASTER_ADDR") if not os.environ.get(name)]:
        raise UserError(f"NNODES: {nodes} nodes also need {' and '.join(missing)}")
    if (node := _number("NODE_RANK", 0, least=0)) >= nodes:
        raise UserError(f"NODE_RANK: should be below NNODES, which is {nodes}, not {node}")
    address, port = os.environ["MASTER_ADDR"], _number("MASTER_PORT", 29500, least=1)
    return [f"--nnodes={nodes}", f"--node-rank={node}", f"--master-addr={address}", f"--master-port={port}"]


def _number(variable: str, default: int, least: int) -> int:
    text = os.environ.get(variable) or str(default)
    if not text.isdecimal() or int(text) < least:
        raise UserError(f"{variable}: should be a whole number from {least} up, not {text!r}")
    return int(text)
