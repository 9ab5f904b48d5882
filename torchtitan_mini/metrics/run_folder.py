"""A RunFolder knows the names of the files in a run's dump folder, and reads them back."""

import fcntl
import json
import math
import os
import signal
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchtitan_mini.config.files import read_toml
from torchtitan_mini.config.keys import dotted_keys
from torchtitan_mini.config.load import config_from
from torchtitan_mini.config.schema import Config
from torchtitan_mini.config.translation import with_present_spellings
from torchtitan_mini.metrics import earlier_runs
from torchtitan_mini.storage.atomic import write_atomically
from torchtitan_mini.utils.errors import UserError, prefixed

if TYPE_CHECKING:
    import numpy as np

CONFIG_FILE = "config.toml"
METRICS_FILE = "metrics.jsonl"
SUMMARY_FILE = "run.json"
LOCK_FILE = ".lock"
# Only a run of a sweep has these three files.
PLANNED_CONFIG_FILE = "planned.toml"
LOG_FILE = "train.log"
HPARAMS_FILE = "hparams/events.out.tfevents.hparams"
# A job touches its lock file every few seconds. This limit allows for clocks that differ and for a file system's
# caches.
MAX_SILENCE_SECONDS = 300

Row = dict[str, Any]
Summary = dict[str, Any]


class RunFolder:
    """A RunFolder reads a run's config, metrics and outcome from its dump folder, while it runs or afterwards."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.config_file = self.path / CONFIG_FILE
        self.metrics_file = self.path / METRICS_FILE
        self.summary_file = self.path / SUMMARY_FILE
        self.lock_file = self.path / LOCK_FILE
        self.planned_config_file = self.path / PLANNED_CONFIG_FILE
        self.log_file = self.path / LOG_FILE
        self.hparams_file = self.path / HPARAMS_FILE

    def __repr__(self) -> str:
        return f"RunFolder({str(self.path)!r})"

    def __fspath__(self) -> str:
        return str(self.path)

    def has_run(self) -> bool:
        """Return whether a run has begun in this folder."""
        return self.config_file.is_file() and self.metrics_file.is_file()

    def config(self) -> Config:
        """Return the config that repeats the run."""
        self._require_run()
        # A job that names this file is the run's own, and so may make it longer.
        return _read_config(self.config_file).with_values({"job.config_file": str(self.config_file)}, "derived")

    def planned_config(self) -> Config:
        """Return the config that a sweep has left for this run."""
        return _read_config(self.planned_config_file)

    def metrics(self) -> list[Row]:
        """Return the rows of metrics.jsonl in order. Each has `step`, `tokens` and `flops`.

        Earlier releases recorded no FLOPs. To count theirs, the model is built without storage, which imports torch.
        """
        rows = self.stored_rows()
        if any("flops" not in row for row in rows):
            earlier_runs.complete_rows(rows, self.config(), self.path)
        return rows

    def columns(self, names: Sequence[str], tail_bytes: int | None = None) -> dict[str, "np.ndarray"]:
        """Return these values of every row as arrays, with NaN where a row has none. It is faster than `metrics`.

        With `tail_bytes`, the rows before that many bytes from the file's end may be left out.
        """
        import numpy as np
        import pyarrow as pa
        from pyarrow.json import ParseOptions, read_json

        self._require_run()
        with self.metrics_file.open("rb") as file:
            if tail_bytes and os.fstat(file.fileno()).st_size > tail_bytes:
                file.seek(-tail_bytes, os.SEEK_END)
                file.readline()
            content = file.read()
        whole_lines = pa.BufferReader(pa.py_buffer(content)[: content.rfind(b"\n") + 1])
        schema = pa.schema(dict.fromkeys([*names, "flops"], pa.float64()))
        options = ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
        with suppress(pa.ArrowInvalid):  # The slower reader below says what is wrong.
            table = read_json(whole_lines, parse_options=options)
            if not table["flops"].null_count:
                return {name: table[name].to_numpy() for name in names}
        rows = self.metrics()
        return {name: np.array([_number(row.get(name)) for row in rows]) for name in names}

    def summary(self) -> Summary:
        """Return the content of run.json. A run whose processes have died has the status `failed`."""
        summary = self._stored_summary()
        if summary is None:
            summary = earlier_runs.reconstruct_summary(self.metrics(), self.config(), self.path)
        if summary["status"] != "running" or self.is_in_use():
            return summary
        # The run may have ended between the two looks.
        summary = self._stored_summary() or summary
        if summary["status"] == "running" and not self._is_restarting(summary):
            reason = summary.get("reason") or "it ended before its last step, and recorded no reason"
            summary |= {"status": "failed", "reason": reason}
        return summary

    def is_in_use(self) -> bool:
        """Return whether a live job holds this folder."""
        try:
            with self.lock_file.open(encoding="utf-8", errors="replace") as lock:
                holder = lock.readline().strip()
                if holder.endswith(f" on {socket.gethostname()}"):
                    with suppress(OSError):  # Not every file system has locks.
                        return not _try_shared_lock(lock.fileno())
                # Another host's lock may be invisible here, or may outlive that host.
                return time.time() - os.fstat(lock.fileno()).st_mtime < MAX_SILENCE_SECONDS
        except (FileNotFoundError, NotADirectoryError):
            return False

    def write_summary(self, summary: Summary) -> None:
        """Replace run.json in one step, so that a reader never sees a part of it."""
        write_atomically(self.summary_file, json.dumps(summary, indent=2, allow_nan=False) + "\n")

    def record_failure(self, reason: str, has_given_up: bool = False) -> None:
        """Record a failure that the ranks could not record, or its true cause. The launcher calls this afterwards.

        The run has diverged only if its ranks gave up on it. One that was killed during a loss spike may yet recover.
        """
        summary = self._summary_without_result()
        if summary and not self.is_in_use():
            # When all ranks give up on a diverged run, the first to exit may get rank 0 killed.
            status = "diverged" if has_given_up else "failed"
            self._amend(summary | {"status": status, "reason": reason})

    def record_restart(self, cause: str) -> None:
        """Record that the launcher is restarting the job, so that the run has not failed after all."""
        summary = self._summary_without_result()
        # Without a loss field, the file is only a sweep's note that the run could not start.
        if summary and "loss" in summary and not self.is_in_use():
            self._amend(summary | {"status": "running", "reason": f"it began a restart, since {cause}"})

    def record_early_failure(self, reason: str) -> None:
        """Record a failure that no rank has recorded, such as one in the set-up of a later phase."""
        summary = self._summary_without_result()
        if summary and summary["status"] == "running":
            self.record_failure(reason)

    def record_stop(self, signal_number: int) -> None:
        """Record a signal that has ended the ranks at once, as it does when they have nothing to save."""
        summary = self._summary_without_result()
        if summary and summary["status"] == "running" and not self.is_in_use():
            self._amend(summary | stopped_by(signal_number))

    def record_completion(self) -> None:
        """Record the end of a run whose last checkpoint exists, in case it was killed just after that save."""
        summary = self._summary_without_result()
        if summary and summary["step"] == summary.get("total_steps"):
            status = "finished" if summary["diverged_at"] is None else "diverged"
            self._amend(summary | {"status": status, "reason": None})

    def all_metrics_files(self) -> list[Path]:
        """Return metrics.jsonl, and the files of the earlier runs in this folder, such as metrics.1.jsonl."""
        return list(self.path.glob("metrics*.jsonl"))

    def _is_restarting(self, summary: Summary) -> bool:
        """Return whether a restart has just been recorded. No job holds the folder until its new ranks are up."""
        return bool(summary.get("reason")) and time.time() - self.summary_file.stat().st_mtime < MAX_SILENCE_SECONDS

    def _summary_without_result(self) -> Summary | None:
        with suppress(OSError, UserError):
            summary = self._stored_summary()
            if summary and summary["status"] in ("running", "failed"):
                return summary
        return None

    def _amend(self, summary: Summary) -> None:
        with suppress(OSError):  # A full disk must not hide what has ended the run.
            self.write_summary(summary)

    def _require_run(self) -> None:
        if not self.has_run():
            raise UserError(f"{self.path}: holds no run, which would have {CONFIG_FILE} and {METRICS_FILE}")

    def _stored_summary(self) -> Summary | None:
        try:
            summary = json.loads(self.summary_file.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ValueError as error:
            raise UserError(f"{self.summary_file}: broken JSON: {error}") from None
        if not (isinstance(summary, dict) and "status" in summary):
            raise UserError(f"{self.summary_file}: has no status, so no run has written it")
        return summary

    def stored_rows(self) -> list[Row]:
        """Return the rows of metrics.jsonl as they are stored, with nothing added for an earlier release."""
        self._require_run()
        rows = []
        lines = self.metrics_file.read_text(encoding="utf-8-sig", errors="replace").rstrip().split("\n")
        for number, line in enumerate(lines, 1):
            try:
                row = json.loads(line)
            except ValueError:
                row = None
            if isinstance(row, dict) and "step" in row:
                rows.append(row)
            elif line.strip() and number < len(lines):  # The last line may be in the middle of being written.
                raise UserError(f"{self.metrics_file}: line {number} is not a JSON object with a step")
        return rows


def stopped_by(signal_number: int) -> Summary:
    """Return the fields of run.json for a run that this signal has stopped."""
    name = signal.Signals(signal_number).name
    return {"status": "stopped", "reason": f"it received {name}", "signal": name}


def _read_config(file: Path) -> Config:
    values = with_present_spellings(dotted_keys(read_toml(file)))
    with prefixed(f"{file}: "):
        return config_from(values)


def _number(value: object) -> float:
    return float(value) if isinstance(value, int | float) else math.nan


def _try_shared_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
