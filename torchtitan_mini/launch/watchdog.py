"""This module lets the launcher detect a rank that hangs, from the ranks' heartbeats."""

import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from torchtitan_mini.launch.failures import Failure, Kind, rank_on_host
from torchtitan_mini.runtime.heartbeat import STARTING, Beat, read_beat

# A rank that waits for a hung one is silent too, until its own timeout. This margin lets that timeout come first.
MARGIN_SECONDS = 5


class SilenceTimer:
    """A SilenceTimer measures how long each of several signs of life has stayed the same.

    It counts only the time in which its own process ran, so that a suspended job is not mistaken for a hung one.
    """

    def __init__(self) -> None:
        self._signs: Mapping[int, object] = {}
        self._seconds: dict[int, float] = {}
        self._last_call = time.monotonic()

    def measure(self, signs: Mapping[int, object]) -> dict[int, float]:
        """Take the current signs, and return the seconds for which each has not changed."""
        now = time.monotonic()
        passed = min(now - self._last_call, 1)
        self._last_call = now
        same = {key for key in signs.keys() & self._signs.keys() if signs[key] == self._signs[key]}
        self._seconds = {key: self._seconds[key] + passed if key in same else 0 for key in signs}
        self._signs = signs
        return self._seconds


class Watchdog:
    """A Watchdog finds the ranks that hang, from their heartbeat files. It knows the ranks by their process ids."""

    def __init__(self, folder: Path, starting_limit: float) -> None:
        self._folder = folder
        self._starting_limit = starting_limit
        self._silences = SilenceTimer()
        self._suspects: dict[int, Failure] = {}

    def activity_of(self, pid: int) -> str:
        """Return what the rank last said it was doing, such as "in step 5"."""
        beat = self._beat(pid)
        return beat.activity if beat else ""

    def find_hang(self, pids: Iterable[int]) -> Failure | None:
        """Return the earliest hang, if a rank has been silent beyond its limit. Call this several times a second."""
        beats = {pid: self._beat(pid) for pid in pids}
        hangs = []
        for pid, seconds in self._silences.measure(beats).items():
            beat = beats[pid]
            limit = (beat and beat.limit) or self._starting_limit
            if seconds <= limit / 2:
                continue
            activity = beat.activity if beat else STARTING
            who = rank_on_host(beat.rank if beat else None)
            what = f"{who} hung {activity}: it had no heartbeat for {seconds:.0f} s"
            self._suspects[pid] = Failure(Kind.SILENCE, time.time() - seconds, what, activity)
            if seconds > limit + MARGIN_SECONDS:
                hangs.append(self._suspects[pid]._replace(kind=Kind.HANG))
        return min(hangs, default=None)

    def suspects(self) -> list[Failure]:
        """Return a failure for each rank that fell silent in its last activity and never reported an error."""
        found = []
        for pid, silence in self._suspects.items():
            beat = self._beat(pid)
            if beat and beat.activity == silence.activity and not beat.has_failed:
                found.append(silence)
        return found

    def has_diverged(self) -> bool:
        """Return whether the run had diverged when its ranks last looked at the loss."""
        beats = [read_beat(file) for file in self._folder.iterdir() if file.name.isdecimal()]
        return any(beat.has_diverged for beat in beats if beat)

    def _beat(self, pid: int) -> Beat | None:
        return read_beat(self._folder / str(pid))
