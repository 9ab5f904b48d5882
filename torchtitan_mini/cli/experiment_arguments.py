"""This module has the argument types that `sweep`, `compare` and `fit` share."""

import argparse
from pathlib import Path

from torchtitan_mini.storage.paths import user_path
from torchtitan_mini.storage.urls import is_url
from torchtitan_mini.utils.amounts import parse_amount

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def local_path(text: str) -> Path:
    # An unset shell variable would otherwise name the working directory.
    if not text or is_url(text):
        raise argparse.ArgumentTypeError("should be a path on this machine")
    return user_path(text)


def plot_file(text: str) -> Path:
    path = local_path(text)
    if path.suffix.lower() not in PLOT_SUFFIXES:
        raise argparse.ArgumentTypeError(f"should end in one of {', '.join(PLOT_SUFFIXES)}, not {text!r}")
    return path


def amount(text: str) -> float:
    try:
        return parse_amount(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"should be a positive number, such as 1.5B or 3e19, not {text!r}") from None
