"""The one exception that reaches users without a traceback."""

from collections.abc import Iterable


class UserError(Exception):
    """Mistakes that the user can mend. Each message names the key or file, and what to change."""

    @property
    def problems(self) -> tuple[str, ...]:
        return self.args

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return "\n  ".join([f"{len(self.problems)} problems:", *self.problems])


def refuse(problems: Iterable[str]) -> None:
    """Raise all of the problems at once, if there are any."""
    if found := dict.fromkeys(problems):
        raise UserError(*found)
