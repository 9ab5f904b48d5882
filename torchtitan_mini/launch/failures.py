"""This module describes failures. When one rank fails, all do, so failures are ordered to find the cause."""

import json
import os
import socket
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from torchtitan_mini.runtime.inherited import REPORT_VARIABLE
from torchtitan_mini.utils.errors import DivergedError, Problem, UserError, is_disk_full, is_transient, lost_contact


class Kind(IntEnum):
    """Of several failures, the cause is the one whose kind comes first in this list."""

    STOP = 0
    """A stop signal arrived."""
    MISTAKE = 1
    """A rank raised a UserError."""
    LOST_NODE = 2
    HANG = 3
    CRASH = 4
    """A rank ended with no chance to report."""
    ERROR = 5
    """A rank raised any other exception."""
    SILENCE = 6
    """A rank had no heartbeat when the others timed out waiting for it."""
    LOST_CONTACT = 7
    BYSTANDER = 8
    """The node's ranks were killed because another node had failed."""


class Failure(NamedTuple):
    """A Failure says why the job ended, as one node saw it. Of all nodes' failures, the minimum is the cause."""

    kind: int
    time: float
    what: str
    activity: str = ""
    """`activity` says what the rank was doing, such as "in step 5", where that is known."""
    status: int = 1
    has_given_up: bool = False
    """`has_given_up` says whether the ranks have ended the run because it has diverged."""


@dataclass(frozen=True, kw_only=True)
class ErrorReport:
    """An ErrorReport carries an error from the process that had it to the launcher, and on to a Python caller."""

    message: str
    """`message` is the whole text for the user, which may have a traceback."""
    kind: int = Kind.ERROR
    reason: str = ""
    """`reason` is the error in one line."""
    problems: tuple[Problem, ...] = ()
    """`problems` is empty unless the error is a user's mistake."""
    is_transient: bool = False
    has_given_up: bool = False
    """`has_given_up` says whether the error is a DivergedError."""
    rank: int = field(default_factory=lambda: int(os.environ.get("RANK", 0)))
    pid: int = field(default_factory=os.getpid)
    time: float = field(default_factory=time.time)

    @classmethod
    def of(cls, error: BaseException, who: str) -> "ErrorReport":
        """Describe an exception. `who` names the process that raised it, such as "Rank 3"."""
        kind = Kind.ERROR
        reason = f"{type(error).__name__}: {error}"
        problems: tuple[Problem, ...] = ()
        if isinstance(error, UserError):
            reason = str(error)
            message = f"Error: {error}"
            if not is_transient(error):
                kind = Kind.MISTAKE
                problems = error.problems
        elif isinstance(error, OSError) and error.filename:
            message = f"Error: {error.filename}: {error.strerror}"
        elif isinstance(error, OSError) and is_disk_full(error):
            message = f"Error: {who.lower()} could not write its files or its log: {error.strerror}"
        elif type(error).__name__ == "OutOfMemoryError":
            message = (
                f"Error: {who.lower()} ran out of memory. Lower training.local_batch_size, set "
                'activation_checkpoint.mode to "auto" or "full", or shard over more GPUs. `torchtitan-mini plan` '
                f"estimates what fits.\n{error}"
            )
        elif lost_contact(error):
            kind = Kind.LOST_CONTACT
            reason = "it lost contact with another rank"
            message = (
                f"Error: {who.lower()} lost contact with another rank. That one has died, or has kept it waiting "
                "longer than comm.train_timeout_seconds (in the first step, comm.init_timeout_seconds): "
                f"{lost_contact(error)}"
            )
        else:
            message = f"{who} failed:\n{''.join(traceback.format_exception(error))}"
        return cls(
            message=message,
            kind=kind,
            reason=reason.partition("\n")[0],
            problems=problems,
            is_transient=is_transient(error),
            has_given_up=isinstance(error, DivergedError),
        )

    @classmethod
    def read(cls, file: Path) -> "ErrorReport | None":
        """Return the report in that file, or None if there is none or it is still being written."""
        try:
            fields = json.loads(file.read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        fields["problems"] = tuple(Problem(**problem) for problem in fields["problems"])
        return cls(**fields)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def show(self) -> None:
        """Print the message, and leave the report for `mini.train` if that has started the job."""
        with suppress(OSError):  # The log may be on the disk whose lack of space is the error.
            print(self.message, file=sys.stderr)
        if REPORT_VARIABLE in os.environ:
            with suppress(OSError):  # The caller may have exited, and deleted the file's folder.
                Path(os.environ[REPORT_VARIABLE]).write_text(self.to_json(), encoding="utf-8")


def rank_on_host(rank: int | None) -> str:
    """Name a rank of this node for a message."""
    name = "a rank" if rank is None else f"rank {rank}"
    return f"{name} on {socket.gethostname()}"
