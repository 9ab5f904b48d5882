"""This module runs a config from Python, in child processes.

The caller's process imports no torch for this, and keeps its logging, its signal handlers and its environment.
"""

import codecs
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from torchtitan_mini.config.files import PACKAGE
from torchtitan_mini.config.schema import Config
from torchtitan_mini.launch.failures import ErrorReport
from torchtitan_mini.launch.fork_server import ForkServer, child_command
from torchtitan_mini.launch.pins import config_variables, user_code_names
from torchtitan_mini.metrics.run_folder import RunFolder
from torchtitan_mini.runtime import inherited
from torchtitan_mini.utils.errors import UserError, raise_if_any

POLL_SECONDS = 0.05
LOG_TAIL_BYTES = 4000
# The caller may itself be a rank or a node of some job. The run must not inherit that job's variables.
JOB_VARIABLES = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "NGPU", "NNODES", "NODE_RANK"),
    *(inherited.STARTS_VARIABLE, inherited.LAUNCHER_VARIABLE),
    *(inherited.HEARTBEATS_VARIABLE, inherited.ATTEMPT_VARIABLE),
)
JOB_PREFIXES = ("TORCHELASTIC_", inherited.PREFIX)


class RunFailedError(RuntimeError):
    """A run has failed after it was accepted. The message has the cause, and `folder` has what the run wrote."""

    folder: RunFolder


def train(config: Config, ranks: int = 1, *, log_file: str | os.PathLike[str] | None = None) -> RunFolder:
    """Run a config on this machine, and return its folder once it has finished, diverged or been stopped.

    The log goes to `sys.stdout`, or else is appended to `log_file`. A config that is refused raises UserError, and a
    run that fails raises RunFailedError. A KeyboardInterrupt lets the run save and stop, and is then raised again.
    """
    with RunProcess(config, ranks, log_file=log_file) as process:
        return process.wait()


class RunProcess:
    """A RunProcess is a run in the background. Leaving its `with` block stops the run, and waits for its save."""

    def __init__(
        self,
        config: Config,
        ranks: int = 1,
        *,
        log_file: str | os.PathLike[str] | None = None,
        environment: Mapping[str, str] | None = None,
        server: ForkServer | None = None,
    ) -> None:
        """Start the run. `environment` has further variables for it, such as CUDA_VISIBLE_DEVICES.

        A sweep passes a `server`, which has torch imported already.
        """
        _require_runnable(config, ranks)
        self.folder = RunFolder(config.dump_folder)
        self._earlier_summary = _version_of(self.folder.summary_file)
        self._scratch = tempfile.TemporaryDirectory(prefix="torchtitan-mini-")
        self._report_file = Path(self._scratch.name, "error.json")
        self._shows_log = log_file is None
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        # With a pipe in place of a file, the run would block whenever nobody reads, and fail once the caller exits.
        self._log = Path(log_file or Path(self._scratch.name, "log")).expanduser().absolute()
        self._log.parent.mkdir(parents=True, exist_ok=True)
        variables = base_environment(ranks) | config_variables(config) | dict(environment or {})
        variables[inherited.REPORT_VARIABLE] = str(self._report_file)
        with self._log.open("ab") as output:
            self._log_offset = output.tell()
            forked = server.start(variables, self._log) if server else None
            self._process = forked or subprocess.Popen(
                child_command(os.getpid()),
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C then reaches only the caller, which stops the run in order.
            )

    def __enter__(self) -> "RunProcess":
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.stop()
            self._wait_for_exit()
        finally:  # A second KeyboardInterrupt does not wait for the save.
            if self._process.poll() is None:
                os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()
            self._scratch.cleanup()

    def has_ended(self) -> bool:
        """Return whether the run's processes have exited, so that `wait` would not block."""
        return self._process.poll() is not None

    def stop(self) -> None:
        """Ask the run to save and stop after its current step. This does not wait, and any thread may call it."""
        self._process.terminate()

    def wait(self) -> RunFolder:
        """Wait for the run's end, and then return or raise as `train` does."""
        status = self._wait_for_exit()
        if status == 0 or (_stop_signal(status) and self.folder.has_run()):
            return self.folder
        has_begun = self._has_written_summary()
        if has_begun and self.folder.summary()["status"] == "diverged":
            return self.folder
        report = None if _stop_signal(status) else ErrorReport.read(self._report_file)
        mistake = UserError(*report.problems) if report and report.problems else None
        if mistake and not has_begun:
            raise mistake
        cause = report.message if report else self._describe_exit(status)
        if has_begun:
            self.folder.record_early_failure(report.reason if report else cause.partition("\n")[0])
        error = RunFailedError(f"The run in {self.folder.path} has failed. {cause}")
        error.folder = self.folder
        raise error from mistake

    def _wait_for_exit(self) -> int:
        while not self.has_ended():
            self._show_new_lines()
            time.sleep(POLL_SECONDS)
        self._show_new_lines()
        status = self._process.wait()
        stop = _stop_signal(status)
        if stop and self._has_written_summary():
            # A run that has nothing to save lets the signal end it at once, and so cannot record that itself.
            self.folder.record_stop(stop)
        return status

    def _show_new_lines(self) -> None:
        if not self._shows_log:
            return
        with self._log.open("rb") as file:
            file.seek(self._log_offset)
            new = file.read()
        self._log_offset += len(new)
        if new:
            print(self._decoder.decode(new), end="", flush=True)

    def _has_written_summary(self) -> bool:
        return _version_of(self.folder.summary_file) not in (None, self._earlier_summary)

    def _describe_exit(self, status: int) -> str:
        ending = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        if status == -signal.SIGKILL:
            ending += ", whose usual cause is that the machine ran out of memory"
        with self._log.open("rb") as file:
            file.seek(max(0, self._log.stat().st_size - LOG_TAIL_BYTES))
            tail = file.read().decode(errors="replace")
        return f"Its process {ending}\nThe end of its log:\n{tail}"


def _require_runnable(config: Config, ranks: int) -> None:
    if not isinstance(config, Config):
        raise TypeError(f"config should be a Config, as load_config returns it, not {type(config).__name__}")
    if isinstance(ranks, bool) or not isinstance(ranks, int) or ranks < 1:
        raise UserError(f"ranks: should be a whole number from 1 up, not {ranks!r}")
    if inherited.REPORT_VARIABLE in os.environ:
        raise UserError(
            "A run has imported a script that starts a run. Move the classes and functions that the config names "
            'into a module of their own, or start the run under `if __name__ == "__main__":`'
        )
    raise_if_any(
        f"{key}: a run has its own processes, which cannot import {name} from your script or notebook. "
        "Move that into a module, such as a file beside the script"
        for key, name in user_code_names(config)
        if name.startswith("__main__:")
    )


def base_environment(ranks: int) -> dict[str, str]:
    """Return the variables of a run on that many ranks, except those that name its config and its files."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if name not in JOB_VARIABLES and not name.startswith(JOB_PREFIXES)
    }
    # A single rank is the child itself, so no launcher sets these for it. It may run on either device.
    defaults = inherited.FOR_CPU_RANKS | inherited.FOR_GPU_RANKS if ranks == 1 else {}
    # The run imports whatever the caller can, such as a module beside the caller's script.
    import_path = [os.path.abspath(entry) for entry in [*sys.path, str(PACKAGE.parent)]]
    own = {
        "NGPU": str(ranks),
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(import_path)),
        "PYTHONSAFEPATH": "1",
        "PYTHONUNBUFFERED": "1",
    }
    return defaults | kept | own


def _stop_signal(status: int) -> signal.Signals | None:
    """Return the stop signal that a process died of, or after which it saved and exited."""
    return next((number for number in inherited.STOP_SIGNALS if status in (-number, 128 + number)), None)


def _version_of(file: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = file.stat()
        return status.st_ino, status.st_mtime_ns
    return None
