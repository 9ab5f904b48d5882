"""This module runs `torchtitan-mini init` in the test's own process."""

import shlex
from unittest.mock import patch

from support.experiments import command
from torchtitan_mini.cli import init as module


def init(flags, *more):
    """Return what the command prints. `flags` is split as a shell would, and `more` is passed on as it is."""
    with patch.object(module, "start_logging", lambda shown: None):
        return command("init", *shlex.split(flags), *more)
