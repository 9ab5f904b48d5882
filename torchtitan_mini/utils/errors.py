"""This module defines the errors that reach users without a traceback, and says which ones a restart may fix."""

import errno
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

T = TypeVar("T")

# A config's top-level tables tell a key, such as model.dim, from a file name, such as data.txt.
SECTIONS = (
    "job|model|optimizer|lr_scheduler|training|parallelism|compile|activation_checkpoint|checkpoint|validation|metrics"
    "|profiling|comm|debug|quantize|objective|callbacks|phases"
)
LEADING_KEY = re.compile(rf"((?:{SECTIONS})(?:\.\w+|\[\d+\])*): (.*)", re.DOTALL)
# gloo and torch's store raise plain RuntimeErrors, which only their text tells apart.
LOST_CONTACT = re.compile(
    r"(Timed out waiting|Operation timed out|wait timeout|Application timeout|Failed to recv|Broken pipe"
    r"|Connection (closed|reset) by peer).*?(?=\. |$)",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Problem:
    """A Problem is one mistake that the user can fix. It prints as "phase 'name': context: key: message. fix"."""

    key: str | None
    """`key` is the dotted config key at fault, if there is one."""
    message: str
    """`message` says what is wrong."""
    fix: str | None = None
    """`fix` says what to do about it."""
    phase: str | int | None = None
    """`phase` is the name of the phase that has the problem, or its number if it has no name."""
    context: str = ""
    """`context` is printed before the key, such as a host name and a colon."""

    @classmethod
    def of(cls, problem: "Problem | str") -> "Problem":
        """Return a Problem as it is. The string "section.key: message" is short for a Problem with that key."""
        if isinstance(problem, Problem):
            return problem
        match = LEADING_KEY.fullmatch(problem)
        return cls(match[1], match[2]) if match else cls(None, problem)

    def with_prefix(self, prefix: str) -> "Problem":
        """Put text before the problem. If the text starts with a key, that key becomes the problem's key."""
        outer = Problem.of(prefix)
        if outer.key is None:
            return replace(self, context=prefix + self.context)
        inner = Problem(self.key, self.message, context=self.context)
        return replace(self, key=outer.key, message=f"{outer.message}{inner}", context="")

    def in_phase(self, phase: str | int | None) -> "Problem":
        return replace(self, phase=phase)

    def with_fix(self, fix: str) -> "Problem":
        """Add a sentence of advice after any advice that the problem has."""
        return replace(self, fix=f"{self.fix.rstrip('.')}. {fix}" if self.fix else fix)

    def __str__(self) -> str:
        phase = "" if self.phase is None else f"phase {self.phase!r:.200}: "
        key = f"{self.key}: " if self.key else ""
        text = f"{self.message.rstrip('.')}. {self.fix}" if self.fix else self.message
        return f"{phase}{self.context}{key}{text}"


Problems = list[Problem | str]
"""Problems are collected in such a list, so that the user sees all of them at once."""


class UserError(Exception):
    """A UserError holds one or more mistakes that the user can fix. Each names the key or file, and what to change."""

    def __init__(self, *problems: Problem | str) -> None:
        super().__init__(*problems)

    @property
    def problems(self) -> tuple[Problem, ...]:
        return tuple(map(Problem.of, self.args))

    @property
    def keys(self) -> list[str | None]:
        """Return the key of each problem."""
        return [problem.key for problem in self.problems]

    def __str__(self) -> str:
        lines = [str(problem) for problem in self.args]
        if len(lines) == 1:
            return lines[0]
        return "\n  ".join([f"{len(lines)} problems:", *lines])

    def __reduce__(self) -> Any:
        # Pickling drops an exception's cause, so the type must record that the cause was transient.
        return (TransientUserError, self.args) if is_transient(self) else super().__reduce__()


class DivergedError(UserError):
    """A run cannot continue, since its loss or its gradients are no longer finite."""


class TransientError(OSError):
    """A store, the hub or a disk kept failing until the retries ran out. A later attempt may succeed."""


class TransientUserError(UserError):
    """A TransientUserError is a UserError that a TransientError caused in another process."""


def is_transient(error: BaseException | None) -> bool:
    """Return whether the error, or any error in its chain of causes, is transient."""
    while error is not None:
        if isinstance(error, TransientError | TransientUserError):
            return True
        error = error.__cause__ or error.__context__
    return False


def is_disk_full(error: OSError) -> bool:
    """Return whether a write failed for lack of space, or at a quota or a limit on a file's size."""
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def raise_if_any(problems: Iterable[Problem | str]) -> None:
    """Raise one UserError with all of the problems, without duplicates. Do nothing if there are none."""
    by_text = {str(problem): problem for problem in problems}
    if by_text:
        raise UserError(*by_text.values())


def collect_problems(problems: Problems, function: Callable[..., T], *arguments: Any) -> T | None:
    """Call the function. On a UserError that is not transient, add its problems to the list and return None."""
    try:
        return function(*arguments)
    except UserError as error:
        if is_transient(error):
            raise
        problems += error.problems
        return None


@contextmanager
def changing_problems(change: Callable[[Problem], Problem]) -> Iterator[None]:
    """Apply `change` to each problem of a UserError that the block raises. The error keeps its class and its cause."""
    try:
        yield
    except UserError as error:
        error.args = tuple(map(change, error.problems))
        raise


@contextmanager
def prefixed(prefix: str) -> Iterator[None]:
    """Put text, such as "checkpoint.folder: ", before each problem that the block raises."""
    with changing_problems(lambda problem: problem.with_prefix(prefix)):
        yield


@contextmanager
def problems_in_phase(phase: str | None) -> Iterator[None]:
    """Mark each problem that the block raises as a problem of that phase."""
    with changing_problems(lambda problem: problem.in_phase(phase)):
        yield


def lost_contact(error: BaseException | None) -> str | None:
    """Return torch's message if this rank failed only because another rank did not answer, or else None."""
    if not isinstance(error, RuntimeError):
        return None
    found = LOST_CONTACT.search(str(error))
    # A pipeline stage wraps the error in one of its own.
    return found[0] if found else lost_contact(error.__cause__)
