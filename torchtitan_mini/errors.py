"""The one exception that reaches users without a traceback."""


class UserError(Exception):
    """A mistake that the user can mend. The message names the key or file, and what to change."""
