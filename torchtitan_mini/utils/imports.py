"""This module imports a user's own code, which a config names as `package.module:name`."""

import pkgutil
import sys
import traceback
from pathlib import Path
from typing import Any

from torchtitan_mini.utils.errors import UserError


def import_named(key: str, name: str) -> Any:
    """Return the object that `name` refers to. A failure is reported under the config's `key`."""
    # The working directory comes last, so that a file there hides no installed package.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:
        raise UserError(
            f"{key}: cannot import {name}: {type(error).__name__}: {error}. "
            "Its module has to be installed, on PYTHONPATH or in the working directory"
        ) from None


def describe_constructor_error(error: Exception) -> str:
    """Describe an error that the caller has caught from a user's constructor, with the line that raised it."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    location = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{location}"
