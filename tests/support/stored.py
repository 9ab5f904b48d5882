"""This module copies the runs that earlier releases stored."""

import os
import shutil

from support.ranks import ROOT

FIXTURES = ROOT / "tests" / "fixtures"


def copy_stored_run(name, folder):
    """Copy a fixture into the folder. Its locks are aged, since in a fresh clone they look like a live job's."""
    copy = shutil.copytree(FIXTURES / name, folder / name)
    for lock in copy.rglob(".lock"):
        os.utime(lock, (0, 0))
    return copy
