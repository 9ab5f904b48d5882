"""This module runs a node's ranks under torchrun, forwards signals to them, and reports why they failed."""

import logging
import math
import os
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from pathlib import Path

import psutil
from torch.distributed import DistError
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure
from torch.distributed.run import parse_args, run

from torchtitan_mini.config.schema import Config
from torchtitan_mini.launch import worker
from torchtitan_mini.launch.failures import ErrorReport, Failure, Kind, rank_on_host
from torchtitan_mini.launch.nodes import Nodes
from torchtitan_mini.launch.restarts import restart_after
from torchtitan_mini.launch.watchdog import Watchdog
from torchtitan_mini.metrics.run_folder import RunFolder
from torchtitan_mini.runtime.inherited import HEARTBEATS_VARIABLE, LAUNCHER_VARIABLE, STOP_SIGNALS
from torchtitan_mini.runtime.signals import heeded_signals
from torchtitan_mini.utils.console import shown_ranks

CRASH_LOG_LINES = 30
POLL_SECONDS = 0.25
# After a failure, the ranks have this long to report it, and NCCL's flight recorder has this long to write its file.
ERROR_REPORT_SECONDS = 10
# After a stop, the ranks have this long to close their files.
CLOSING_SECONDS = 30
# After the ranks are killed, torchrun has this long to notice.
REAPING_SECONDS = 5
HINTS = {
    -signal.SIGKILL: ". The usual cause is that the machine ran out of memory",
    -signal.SIGABRT: ". On GPUs, that is how NCCL ends a rank that has waited longer than comm.train_timeout_seconds",
}


def launch(ranks: int, nodes: Nodes, config: Config) -> int:
    """Run the pinned config on this node's ranks, and return the exit status. A restart replaces the process."""
    # torchrun would print a table of all ranks' errors, which hides the first one.
    logging.disable(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="torchtitan-mini-") as logs, closing(nodes):
        local = _RankSupervisor(ranks, nodes, config, Path(logs))
        failure = local.run()
        if not failure:
            return 0
        has_diverged = local.watchdog.has_diverged()
        # A node that was asked to stop will not come back, whatever else has failed.
        cause = nodes.agree_on_cause(failure._replace(kind=Kind.STOP) if local.signals else failure)
    folder = RunFolder(config.dump_folder) if nodes.own == 0 else None
    if folder and cause.kind != Kind.STOP:
        folder.record_failure(cause.what, cause.has_given_up)
    elif folder and local.signals:
        folder.record_stop(local.signals[0])
    if cause.kind != Kind.STOP and (nodes.count > 1 or config.job.max_restarts):
        print(f"First failure: {cause.what}", file=sys.stderr)
        if local.signals:  # A stop signal arrived while the nodes were agreeing on the cause.
            return 128 + local.signals[0]
        if config.job.max_restarts:
            restart_after(cause, config.job.max_restarts, has_diverged, folder)
    is_told_to_stop = cause.kind == Kind.STOP and failure.kind >= Kind.LOST_CONTACT
    return cause.status if is_told_to_stop else failure.status


class _RankSupervisor:
    """A _RankSupervisor runs and watches this node's ranks until they end. A restart creates a new one."""

    def __init__(self, count: int, nodes: Nodes, config: Config, logs: Path) -> None:
        self.signals: list[int] = []
        self.watchdog = Watchdog(logs, config.comm.init_timeout_seconds)
        self._count = count
        self._nodes = nodes
        self._config = config
        self._logs = logs
        self._hang: Failure | None = None
        self._killed: set[int] = set()
        self._was_idle_at_signal = False
        # A rank of an earlier attempt that is stuck in the kernel survives even SIGKILL.
        self._earlier = set(psutil.Process().children())
        self._found: set[psutil.Process] = set()

    def run(self) -> Failure | None:
        """Run the ranks until they exit. If they fail, print the cause and return it."""
        os.environ[LAUNCHER_VARIABLE] = str(os.getpid())
        if self._config.job.max_restarts:
            os.environ[HEARTBEATS_VARIABLE] = str(self._logs)
        for number in heeded_signals():
            signal.signal(number, self._forward)
        torchrun = self._start_torchrun()
        self._watch(torchrun)
        error = torchrun.exception() if torchrun.done() else None
        if torchrun.done() and not error:
            return None
        if isinstance(error, ChildFailedError):
            return self._explain([each for each in error.failures.values() if each.pid not in self._killed])
        if error and not (isinstance(error, DistError) and self._nodes.count > 1):
            raise error
        return self._explain([])

    def _start_torchrun(self) -> Future[None]:
        """Run torchrun in a thread, so that it installs no signal handlers and cannot block on a dead node."""
        options = [f"--nproc-per-node={self._count}", f"--log-dir={self._logs}"]
        options += self._nodes.torchrun_options(self._config.comm.init_timeout_seconds)
        hidden = [rank for rank in range(self._count) if rank not in shown_ranks()]
        if hidden:
            options.append("--redirects=" + ",".join(f"{rank}:3" for rank in hidden))
        arguments = parse_args([*options, "--module", worker.__name__])
        outcome = Future[None]()

        def run_to_the_end() -> None:
            try:
                outcome.set_result(run(arguments))
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=run_to_the_end, name="torchrun", daemon=True).start()
        return outcome

    def _watch(self, torchrun: Future[None]) -> None:
        """Wait for torchrun. Kill the ranks if one hangs, or if they keep running after a failure on any node."""
        deadline = math.inf
        while not wait([torchrun], POLL_SECONDS).done:
            hang = self.watchdog.find_hang(self._pids()) if self._config.job.max_restarts else None
            if deadline == math.inf and (self._nodes.has_failed() or self._first_report()):
                is_stop = self._nodes.alarm and self._nodes.alarm.kind == Kind.STOP
                deadline = time.monotonic() + (CLOSING_SECONDS if is_stop else ERROR_REPORT_SECONDS)
            elif deadline == math.inf:
                self._hang = hang
            if self._hang or self._was_idle_at_signal or time.monotonic() > deadline:
                self._killed = self._signal(signal.SIGKILL)
                wait([torchrun], REAPING_SECONDS if self._found else 0)
                return

    def _pids(self) -> list[int]:
        if len(self._found) < self._count:
            for child in set(psutil.Process().children()) - self._earlier:
                with suppress(psutil.Error):
                    if worker.__name__ in child.cmdline():
                        self._found.add(child)
        return [rank.pid for rank in list(self._found) if rank.is_running()]

    def _signal(self, number: int) -> set[int]:
        """Send a signal to the ranks, and return the ids of the processes that it reached."""
        reached = set()
        for pid in self._pids():
            with suppress(ProcessLookupError):
                os.kill(pid, number)
                reached.add(pid)
        return reached

    def _forward(self, number: int, _: object) -> None:
        """Pass a signal on to the ranks. torchrun's own handler would kill them in the middle of a long save."""
        if number == signal.SIGINT and number in self.signals:  # A second Ctrl-C does not wait for the save.
            self._signal(signal.SIGKILL)
            sys.exit(128 + number)
        if not self._signal(number) and not self.signals:
            self._was_idle_at_signal = True
        self.signals.append(number)

    def _first_report(self) -> ErrorReport | None:
        """Return the report of the first rank that raised an error, if there is one."""
        reports = map(ErrorReport.read, self._logs.glob(f"*/*/{worker.FIRST_ERROR}"))
        return next(filter(None, reports), None)

    def _explain(self, exits: list[ProcessFailure]) -> Failure:
        """Print why the ranks have ended, and return that as a Failure."""
        # torchrun ends the surviving ranks with SIGTERM. A rank that died of another signal could not report.
        crashes = [each for each in exits if each.exitcode < 0 and -each.exitcode not in STOP_SIGNALS]
        stop = self._stop_signal({each.exitcode for each in exits}, bool(crashes))
        if stop:
            return Failure(Kind.STOP, time.time(), signal.Signals(stop).name, status=128 + stop)
        if self._hang:
            _show_error(f"{self._hang.what}, so the ranks of this node were killed")
            return self._hang
        report = self._first_report()
        if report and not crashes:
            report.show()
            activity = self.watchdog.activity_of(report.pid)
            what = f"{_sentence(rank_on_host(report.rank), 'failed', activity)}: {report.reason}"
            # An outage of a store is not the step's fault, so it does not count as a repeated failure of that step.
            activity = "" if report.is_transient else activity
            failure = Failure(report.kind, report.time, what, activity, has_given_up=report.has_given_up)
        elif exits:
            failure = self._explain_crash(min(crashes or exits, key=_likelihood_order))
        else:
            _show_error(
                "another node has failed or gone, so the ranks of this one were killed. If the others waited longer "
                "than comm.train_timeout_seconds, the rank that hung may be here"
            )
            failure = Failure(Kind.BYSTANDER, time.time(), f"{rank_on_host(None)} did not start, or did not end")
        return min([failure, *self.watchdog.suspects()])

    def _stop_signal(self, statuses: set[int], has_crashed: bool) -> int | None:
        """Return the stop signal that ended the ranks, with or without a save. Return None if they failed."""
        if self._was_idle_at_signal:
            return self.signals[0]
        if self.signals or not has_crashed:
            for number in STOP_SIGNALS:
                if 128 + number in statuses:
                    return number
        # If anything else went wrong, a SIGTERM came from torchrun and was no request to stop.
        is_only_sigterm = statuses == {-signal.SIGTERM} and not (self._killed or self._first_report())
        from_outside = [number for number in STOP_SIGNALS if number != signal.SIGTERM or is_only_sigterm]
        return next((number for number in [*self.signals, *from_outside] if -number in statuses), None)

    def _explain_crash(self, crash: ProcessFailure) -> Failure:
        for file in self._logs.rglob(f"{crash.local_rank}/stderr.log"):
            print(*file.read_text(errors="replace").splitlines()[-CRASH_LOG_LINES:], sep="\n", file=sys.stderr)
        status = crash.exitcode
        activity = self.watchdog.activity_of(crash.pid)
        ending = f"was killed by {crash.signal_name()}" if status < 0 else f"exited with status {status}"
        what = _sentence(rank_on_host(self._nodes.own * self._count + crash.local_rank), ending, activity)
        _show_error(what + HINTS.get(status, ""))
        return Failure(Kind.CRASH, crash.timestamp, what, activity, 128 - status if status < 0 else status)


def _likelihood_order(ended: ProcessFailure) -> tuple[int, int]:
    """Sort the likeliest cause first. A rank that fails only because another did exits with 1 or gets SIGTERM."""
    return {1: 1, -signal.SIGTERM: 2}.get(ended.exitcode, 0), ended.timestamp


def _sentence(*parts: str) -> str:
    return " ".join(filter(None, parts))


def _show_error(text: str) -> None:
    ErrorReport(message=f"Error: {text}").show()
