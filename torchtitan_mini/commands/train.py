"""Check the job, then run its ranks under torchrun."""

import logging
import os
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

from torchtitan_mini import worker
from torchtitan_mini.config.reference import help_text
from torchtitan_mini.console import shown_ranks
from torchtitan_mini.errors import UserError

CRASH_LOG_LINES = 30


def main(argv: list[str]) -> None:
    if {"-h", "--help"} & set(argv):
        print(help_text())
        return
    from torchtitan_mini import device as devices
    from torchtitan_mini.preflight import preflight

    ranks, nodes = _number("NGPU", devices.gpu_count() or 1, least=1), _number("NNODES", 1, least=1)
    if beyond := sorted(shown_ranks() - set(range(ranks))):
        raise UserError(f"LOG_RANK: this node has no rank {beyond[0]}, since NGPU is {ranks}")
    options = [f"--nproc-per-node={ranks}", *_rendezvous(nodes)]
    if hidden := [rank for rank in range(ranks) if rank not in shown_ranks()]:
        options.append("--redirects=" + ",".join(f"{rank}:3" for rank in hidden))
    # Here, tokenizing has all cores and trips no rank's timeout.
    preflight(argv, ranks * nodes, ranks).prepare_data()

    for name, value in devices.process_environment(ranks).items():
        os.environ.setdefault(name, value)
    os.environ[worker.LAUNCHER_VARIABLE] = str(os.getpid())
    with tempfile.TemporaryDirectory(prefix="torchtitan-mini-") as logs:
        sys.exit(_torchrun([*options, f"--log-dir={logs}"], argv, Path(logs)))


def _torchrun(options: list[str], argv: list[str], logs: Path) -> int:
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import parse_args, run

    # torchrun would bury the one error that matters under a table of all ranks.
    logging.disable(logging.ERROR)
    arguments = parse_args([*options, "--module", worker.__name__])
    # Set afterwards, so that torchrun's parser takes none of the user's flags for an abbreviation of its own.
    arguments.training_script_args = argv
    try:
        run(arguments)
    except SignalException as stop:
        return 128 + stop.sigval
    except ChildFailedError as failed:
        return _explain(list(failed.failures.values()), logs)
    return 0


def _explain(failures: list[Any], logs: Path) -> int:
    """Print why the job failed, and give its exit status."""
    # SIGTERM is how torchrun ends the others. A rank that died of another signal had no chance to report.
    crashed = [failure for failure in failures if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM]
    reports = [file.read_text(encoding="utf-8") for file in logs.rglob(worker.FIRST_ERROR)]
    if reports and not crashed:
        print(reports[0], file=sys.stderr)
        return 1
    first = min(crashed or failures, key=lambda failure: (failure.exitcode == -signal.SIGTERM, failure.timestamp))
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
