"""This module decides whether a job that has failed starts again.

torchrun's own restarts cannot tell a user's mistake from a fault of the machine, and they rely on a store that dies
with node 0. So each launcher restarts itself with exec, and the nodes hold a new rendezvous.
"""

import os
import sys
import time
from collections.abc import Callable

from torchtitan_mini.config.schema import Config
from torchtitan_mini.launch.failures import Failure, Kind
from torchtitan_mini.launch.phases import start_again
from torchtitan_mini.metrics.run_folder import RunFolder
from torchtitan_mini.runtime.inherited import RestartState
from torchtitan_mini.utils.errors import UserError, is_transient

MAX_REPEATED_FAILURES = 3
OUTAGE_PATIENCE_SECONDS = 3600
OUTAGE_PAUSE_SECONDS = 10


def require_restartable(config: Config, has_launcher: bool) -> None:
    """Refuse `job.max_restarts` if the job was started in a way that cannot restart its ranks."""
    if not config.job.max_restarts:
        return
    if not has_launcher:
        raise UserError(
            "job.max_restarts: nothing would restart these ranks. Start the job with run_llama_train.sh or "
            "`torchtitan-mini train`, or set the key to 0"
        )
    if sys.platform != "linux":
        raise UserError("job.max_restarts: needs Linux, whose clocks tell a thread that hangs from one that works")


def retry_during_outages(start_job: Callable[[], int]) -> int:
    """Start the job. After a restart or a SLURM requeue, retry while an object store or the hub is down.

    The outage may be what ended the last attempt. A first start fails at once, since its user is there to see why.
    """
    is_unattended = RestartState.present().restarts > 0 or os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    deadline = time.monotonic() + OUTAGE_PATIENCE_SECONDS
    while True:
        try:
            return start_job()
        except (UserError, OSError) as error:
            if not (is_unattended and is_transient(error) and time.monotonic() < deadline):
                raise
            print(f"The job waits for this to pass: {error}", file=sys.stderr)
        time.sleep(OUTAGE_PAUSE_SECONDS)


def restart_after(
    failure: Failure, max_restarts: int, has_diverged: bool = False, folder: RunFolder | None = None
) -> None:
    """Restart the job, or print why not and return. All nodes get the same failure, so they decide the same.

    Node 0 passes the run's `folder`, in which the restart is recorded.
    """
    following = RestartState.present().after_failure(failure.activity)
    if failure.kind == Kind.MISTAKE:
        reason = "a restart would not fix that"
    elif has_diverged:
        reason = "the run had diverged, and would do so again. The warning above says how to go back"
    elif following.failures_there >= MAX_REPEATED_FAILURES:
        reason = f"it has failed {failure.activity} {following.failures_there} times in a row"
    elif following.restarts > max_restarts:
        reason = f"job.max_restarts is {max_restarts}, and that is used up"
    else:
        print(f"Restart {following.restarts} of at most {max_restarts}, from the newest checkpoint", file=sys.stderr)
        if folder:
            folder.record_restart(failure.what)
        following.pass_on()
        start_again(dict(os.environ), os.getcwd())
    print(f"The job is not restarted: {reason}", file=sys.stderr)
