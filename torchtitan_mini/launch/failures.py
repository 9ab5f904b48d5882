"""When one rank fails, all do. This tells the cause from what followed."""

import socket
from enum import IntEnum
from typing import NamedTuple


class Kind(IntEnum):
    """Of several failures, the one whose kind comes first here is the cause."""

    STOP = 0
    """By one of the four signals."""
    MISTAKE = 1
    """A UserError."""
    LOST_NODE = 2
    HANG = 3
    CRASH = 4
    """A rank ended with no chance to report."""
    ERROR = 5
    SILENCE = 6
    """A rank had no heartbeat while others gave up waiting."""
    LOST_CONTACT = 7
    BYSTANDER = 8


class Failure(NamedTuple):
    """The least of several is the first. It travels as JSON."""

    kind: int
    time: float
    what: str
    place: str = ""
    """Such as "in step 5", where that is known."""
    status: int = 1


def rank_on_host(rank: int | None) -> str:
    return f"{'a rank' if rank is None else f'rank {rank}'} on {socket.gethostname()}"
