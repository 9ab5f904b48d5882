"""This module runs a sweep's runs on this node, a few at a time, and reports their progress."""

import os
import signal
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from torchtitan_mini.experiments.grid import SweepRun
from torchtitan_mini.experiments.runs import NOT_STARTED
from torchtitan_mini.launch.fork_server import ForkServer
from torchtitan_mini.launch.process import RunFailedError, RunProcess, base_environment
from torchtitan_mini.metrics.formats import format_duration
from torchtitan_mini.metrics.run_folder import RunFolder
from torchtitan_mini.runtime.inherited import STOP_SIGNALS
from torchtitan_mini.utils.errors import UserError

POLL_SECONDS = 0.05
PROGRESS_SECONDS = 30


@dataclass
class Slot:
    """A Slot is a share of the node, which runs one run after another."""

    environment: Mapping[str, str]
    server: ForkServer | None
    run: SweepRun | None = None
    process: RunProcess | None = None
    began: float = 0.0


def status_of(folder: RunFolder) -> str:
    return str(folder.summary()["status"]) if folder.summary_file.exists() else NOT_STARTED


def is_done(folder: RunFolder) -> bool:
    """Say whether a run has its result: it has finished or diverged, or one of its callbacks has ended it."""
    if not folder.summary_file.exists():
        return False
    summary = folder.summary()
    return summary["status"] in ("finished", "diverged") or (summary["status"] == "stopped" and not summary["signal"])


def slot_environments(jobs: int, ranks: int, gpus: int) -> list[dict[str, str]]:
    """Return the variables that give each of `jobs` runs its devices. With too few GPUs, runs share them."""
    if not gpus:
        # A run keeps the threads that it would have alone, since their number changes the rounding of sums. So that
        # runs can share cores, an idle thread must not spin.
        sharing = {"OMP_WAIT_POLICY": os.environ.get("OMP_WAIT_POLICY", "PASSIVE")} if jobs > 1 else {}
        return [sharing] * jobs
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",")[:gpus] if visible else [str(index) for index in range(gpus)]
    return [
        {"CUDA_VISIBLE_DEVICES": ",".join(names[(job * ranks + rank) % gpus] for rank in range(ranks))}
        for job in range(jobs)
    ]


class Scheduler:
    """A Scheduler starts the runs that are not done. On a stop signal, it lets those that are running save and stop."""

    def __init__(self, runs: Sequence[SweepRun], ranks: int, on_end: Callable[[RunFolder], None]) -> None:
        self._runs = runs
        self._ranks = ranks
        self._on_end = on_end
        self._waiting = deque(run for run in runs if not is_done(run.folder))
        self._ended = len(runs) - len(self._waiting)
        self._awaited: set[str] = set()
        self._signal: int | None = None
        self._last_report = time.monotonic()

    def run(self, environments: Sequence[dict[str, str]], may_fork: bool) -> int:
        """Run one run at a time in each environment, and return the exit status."""
        with ExitStack() as stack:
            slots: list[Slot] = []
            for environment in environments:
                server = None
                if may_fork and len(slots) < len(self._waiting):
                    server = stack.enter_context(closing(ForkServer(base_environment(self._ranks) | environment)))
                slots.append(Slot(environment, server))
            stack.callback(self._stop_all, slots)
            stack.enter_context(self._catching_signals())
            while not self._signal and (self._waiting or any(slot.process for slot in slots)):
                for slot in slots:
                    self._advance(slot)
                self._report_progress(slots)
                time.sleep(POLL_SECONDS)
        counts = Counter(status_of(run.folder) for run in self._runs)
        print(f"Runs: {', '.join(f'{count} {status}' for status, count in counts.items())}", flush=True)
        if all(is_done(run.folder) for run in self._runs):
            return 0
        print("The same command goes on with the rest", flush=True)
        return 128 + self._signal if self._signal else 1

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        def note(number: int, _: object) -> None:
            self._signal = number

        # Under nohup, SIGHUP stays ignored.
        heeded = [number for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
        earlier = {number: signal.signal(number, note) for number in heeded}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def _advance(self, slot: Slot) -> None:
        if slot.process and slot.process.has_ended():
            self._finish(slot)
        if slot.process or not self._waiting:
            return
        run = self._waiting.popleft()
        if run.folder.is_in_use():  # After a sweep is killed, its runs take a moment to save and stop.
            if run.name not in self._awaited:
                print(f"{run.name}: waiting for the job that is running in its folder", flush=True)
            self._awaited.add(run.name)
            self._waiting.append(run)
        elif is_done(run.folder):
            self._ended += 1
            self._on_end(run.folder)
        else:
            slot.run = run
            slot.began = time.monotonic()
            slot.process = RunProcess(
                run.config, self._ranks, log_file=run.folder.log_file, environment=slot.environment, server=slot.server
            )

    def _finish(self, slot: Slot) -> None:
        """Wait for the slot's run, and report how it has ended."""
        assert slot.run and slot.process
        folder = slot.run.folder
        process = slot.process
        slot.process = None
        cause: list[str] = []
        with process:
            try:
                process.wait()
                outcome = _outcome(folder)
            except (UserError, RunFailedError) as error:
                if self._signal:  # It was stopped while it was starting.
                    outcome = status_of(folder)
                else:
                    # The first line says how a process has died, and the last ones end a traceback or its log.
                    first, *others = str(error).strip().splitlines()
                    cause = [first, *others[-2:]]
                    outcome = "\n  ".join([f"failed, and its log is {folder.log_file}", *cause])
        self._ended += 1
        seconds = format_duration(time.monotonic() - slot.began)
        print(f"[{self._ended}/{len(self._runs)}] {slot.run.name} ({seconds}): {outcome}", flush=True)
        # On a full disk these writes fail and end the sweep, so they come after the run's own error is shown.
        if cause and not folder.summary_file.exists():
            folder.write_summary({"status": "failed", "reason": " ".join(cause), "signal": None, "step": 0})
        self._on_end(folder)

    def _stop_all(self, slots: Sequence[Slot]) -> None:
        with ExitStack() as stack:  # A second Ctrl-C leaves this block, which kills all that are left.
            running = [slot for slot in slots if slot.process]
            for slot in running:
                assert slot.process
                stack.enter_context(slot.process).stop()
            for slot in running:
                self._finish(slot)

    def _report_progress(self, slots: Sequence[Slot]) -> None:
        if time.monotonic() < self._last_report + PROGRESS_SECONDS:
            return
        self._last_report = time.monotonic()
        for slot in slots:
            if slot.run and slot.process and status_of(slot.run.folder) == "running":
                summary = slot.run.folder.summary()
                loss = "" if summary["loss"] is None else f", loss {summary['loss']:.4f}"
                print(f"{slot.run.name}: step {summary['step']:,} of {summary['total_steps']:,}{loss}", flush=True)


def _outcome(folder: RunFolder) -> str:
    summary = folder.summary()
    if summary["status"] == "running":
        return "stopping, since the process that started it was killed"
    if summary["status"] != "finished":
        return f"{summary['status']} after step {summary['step']:,}: {summary['reason']}"
    if summary["validation"]:
        return f"finished, val_loss {summary['validation']['val_loss']:.4f}"
    return "finished" if summary["loss"] is None else f"finished, loss {summary['loss']:.4f}"
