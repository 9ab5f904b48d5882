"""A ForkServer imports torch once, and then starts one run after another as a fork of itself.

Those imports take longer than a small run trains. The server is only for CPUs, since CUDA does not survive a fork.
The caller writes a run's environment and log file as one line. The server answers with a line for the run's process
id, and another for its exit status.
"""

import gc
import importlib
import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

from torchtitan_mini.config.files import PACKAGE
from torchtitan_mini.utils.collector import reduce_full_collections

CHILD_MODULE = "torchtitan_mini.launch.child"
# A rank would import the last two only once it needs them.
PRELOADED = (CHILD_MODULE, "torchtitan_mini.launch.rank", "torch.distributed.checkpoint", "torch.utils.tensorboard")
POLL_SECONDS = 0.02


def child_command(caller: int) -> list[str]:
    """Return the command that starts a run as a new program, for the process with that id."""
    return [sys.executable, "-P", "-m", CHILD_MODULE, str(caller)]


class ForkedProcess:
    """A ForkedProcess has the few methods of `subprocess.Popen` that a RunProcess uses."""

    def __init__(self, answers: IO[bytes], pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None
        self._answers = answers

    def poll(self) -> int | None:
        if self.returncode is None and select.select([self._answers], [], [], 0)[0]:
            self.wait()
        return self.returncode

    def wait(self) -> int:
        if self.returncode is None:
            # A server that was killed gives no answer. Its run then stops as it does on SIGTERM.
            self.returncode = int(self._answers.readline() or -signal.SIGTERM)
        return self.returncode

    def terminate(self) -> None:
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGTERM)


class ForkServer:
    """A ForkServer runs one run at a time."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        """Start the server. Its environment has to hold the variables that libraries read as they are imported."""
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )

    def start(self, environment: Mapping[str, str], log_file: Path) -> ForkedProcess | None:
        """Start a run, or return None if the server has exited. The caller then starts a new program."""
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps([dict(environment), str(log_file)]).encode() + b"\n")
        answer = self._process.stdout.readline()
        return ForkedProcess(self._process.stdout, int(answer)) if answer else None

    def close(self) -> None:
        with self._process:
            self._process.kill()


def _serve() -> tuple[dict[str, str], str]:
    """Answer requests until the caller exits. Return only in a forked process, with that process's request."""
    answers = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # A library may print as it is imported.
    sources = _source_times()
    reduce_full_collections()
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()  # Each run's first full collection would otherwise visit and copy all imported objects.
    for line in sys.stdin:
        if _source_times() != sources:  # A run must not mix modules from before and after an edit.
            break
        pid = os.fork()
        if not pid:
            os.close(answers)
            environment, log_file = json.loads(line)
            return environment, log_file
        os.write(answers, f"{pid}\n".encode())
        os.write(answers, f"{_wait_for(pid)}\n".encode())
    os._exit(0)


def _wait_for(pid: int) -> int:
    """Return the run's exit status. If the caller exits first, exit too, which makes the run save and stop."""
    while True:
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
        if select.select([sys.stdin], [], [], POLL_SECONDS)[0]:
            os._exit(0)


def _source_times() -> dict[Path, int]:
    return {file: file.stat().st_mtime_ns for file in PACKAGE.rglob("*.py")}


def _main() -> None:
    server = os.getpid()
    environment, log_file = _serve()
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    with open(os.devnull, "rb") as nothing, open(log_file, "ab") as log:
        os.dup2(nothing.fileno(), sys.stdin.fileno())
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    # A later phase or a restart replaces this process with this command.
    sys.orig_argv = child_command(server)
    importlib.import_module(CHILD_MODULE).main(server)


if __name__ == "__main__":
    _main()
