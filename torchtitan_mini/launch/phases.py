"""This module starts a rank's next phase. The rank saves, restarts itself with exec, and resumes.

The exec frees all of the last phase's memory, on the host and on the device. The process id stays the same, so
torchrun sees one rank that runs all phases.
"""

import atexit
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from torchtitan_mini.runtime import inherited
from torchtitan_mini.runtime.inherited import STARTS_VARIABLE

NEXT_PHASE = -1
"""A phase returns this in place of an exit status when another phase follows."""


def run_phases(run_one: Callable[[], int]) -> int:
    """Run one phase, and return its exit status. If that is NEXT_PHASE, this process starts again when it exits."""
    environment = dict(os.environ)
    folder = os.getcwd()
    status = 0

    @atexit.register  # This is registered before any library's handler, so that it runs after them all.
    def start_next_phase() -> None:
        if status == NEXT_PHASE:
            starts = int(environment.get(STARTS_VARIABLE, 0)) + 1
            start_again(environment | inherited.environment() | {STARTS_VARIABLE: str(starts)}, folder)

    status = run_one()
    return status


def start_again(environment: dict[str, str], folder: str) -> NoReturn:
    """Restart this program with exec. Only the standard streams and the lock files stay open."""
    sys.stdout.flush()
    sys.stderr.flush()
    locks = (inherited.get("descriptors") or {}).values()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # The files of C libraries would otherwise stay open.
            os.set_inheritable(descriptor, descriptor <= 2 or descriptor in locks)
    os.chdir(folder)
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
