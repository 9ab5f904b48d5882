"""This module is the program that `mini.train` starts. Its one argument is the caller's process id.

A job with one rank and no restarts needs no launcher. This process is then that rank, so torch is imported once.
"""

import os
import signal
import sys
import threading
import time

from torchtitan_mini.launch import worker
from torchtitan_mini.launch.failures import ErrorReport
from torchtitan_mini.launch.node import run_node
from torchtitan_mini.launch.pins import pinned_config
from torchtitan_mini.utils.collector import reduce_full_collections
from torchtitan_mini.utils.console import start_logging


def main(caller: int) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # SIGTERM must stop the run, even if the caller ignores it.
    threading.Thread(target=_stop_with, args=[caller], daemon=True).start()
    config = pinned_config()
    if os.environ["NGPU"] == "1" and not config.job.max_restarts:
        worker.run_as_process(lambda: worker.run_phase(config))
        return
    reduce_full_collections()
    try:
        start_logging()
        status = run_node(config)
    except Exception as error:
        ErrorReport.of(error, who="The launcher").show()
        status = 1
    sys.exit(status)


def _stop_with(caller: int) -> None:
    """Save and stop once the caller has exited, so that no run outlives a script that was killed."""
    while os.getppid() == caller:
        time.sleep(0.25)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    main(int(sys.argv[1]))
