"""This module is the program that torchrun starts for each rank. It reads the config from the environment."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from torchtitan_mini.config.schema import Config
from torchtitan_mini.launch.failures import ErrorReport
from torchtitan_mini.launch.lock import hand_over, hold_folders
from torchtitan_mini.launch.phases import NEXT_PHASE, run_phases
from torchtitan_mini.launch.pins import pinned_config, require_pinned_code
from torchtitan_mini.runtime.heartbeat import heartbeat
from torchtitan_mini.runtime.inherited import (
    HEARTBEATS_VARIABLE,
    LAUNCHER_VARIABLE,
    RestartState,
    follows_a_phase,
    leads_the_job,
)
from torchtitan_mini.utils.collector import reduce_full_collections
from torchtitan_mini.utils.console import shown_ranks, start_logging
from torchtitan_mini.utils.errors import Problem, lost_contact

FIRST_ERROR = "first-error.json"
FLIGHT_RECORD_SECONDS = 5


def run_as_process(run_one_phase: Callable[[], int]) -> None:
    """Make this process a rank: set up its log and its heartbeat, run all phases, and report any error."""
    reduce_full_collections()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        launcher = int(os.environ.get(LAUNCHER_VARIABLE) or os.getppid())
        threading.Thread(target=_end_with, args=[launcher], daemon=True).start()
    RestartState.present().pass_on()  # A later phase needs to know when the job began.
    try:
        if os.environ.get(HEARTBEATS_VARIABLE):
            heartbeat.start(Path(os.environ[HEARTBEATS_VARIABLE]), int(os.environ["RANK"]))
        start_logging(int(os.environ.get("LOCAL_RANK", 0)) in shown_ranks())
        status = run_phases(run_one_phase)
    except BaseException as error:
        if not isinstance(error, KeyboardInterrupt):
            _report(error)
        heartbeat.fail()
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):  # The log may be on a full disk.
                stream.flush()
        if lost_contact(error) and os.environ.get("TORCH_NCCL_DUMP_ON_TIMEOUT") == "1":
            # gloo and NCCL time out together, and NCCL's flight recorder needs a moment to write its file.
            time.sleep(FLIGHT_RECORD_SECONDS)
        # An orderly exit would wait for collectives that will never finish.
        os._exit(128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1)
    if status:
        sys.exit(status)


def run_phase(config: Config, problems: Sequence[Problem | str] = ()) -> int:
    """Run the job's next phase. Return 0 at the run's end, 128 plus the number of a stop signal, or NEXT_PHASE."""
    if os.environ.get("LOCAL_RANK", "0") == "0":
        require_pinned_code()
    with ExitStack() as folders:
        if follows_a_phase() and leads_the_job():  # Do this first, since importing torch can outlast a lease.
            folders.enter_context(hold_folders(config))
        from torchtitan_mini.launch.rank import set_up_and_train
        from torchtitan_mini.runtime.signals import end_on_signals

        status = set_up_and_train(config, problems, folders)
        if status == NEXT_PHASE:
            end_on_signals()
            hand_over(folders)
        return status


def _report(error: BaseException) -> None:
    """Report the error if this is the node's first rank to fail. The others fail only because that one has gone."""
    report = ErrorReport.of(error, who=f"Rank {os.environ.get('RANK', 0)}")
    own_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if own_file:
        try:
            # torchrun gives each rank a folder for that file, inside one folder for the current attempt.
            with open(Path(own_file).parents[1] / FIRST_ERROR, "x", encoding="utf-8") as file:
                file.write(report.to_json())
        except FileExistsError:
            return
        except OSError:
            pass  # The report is shown below.
        else:
            if LAUNCHER_VARIABLE in os.environ:  # Our launcher shows it, even if this rank's output is hidden.
                return
    report.show()


def _end_with(launcher: int) -> None:
    """Kill this rank once its launcher has died. torchrun gives it its own session, so nothing else would."""
    while os.getppid() == launcher:
        time.sleep(0.1)
    # Its children, such as compilers, are killed too, unless it shares its process group with others.
    os.kill(0 if os.getpgrp() == os.getpid() else os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    run_as_process(lambda: run_phase(pinned_config()))
