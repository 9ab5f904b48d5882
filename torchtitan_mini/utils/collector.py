"""This module keeps Python's garbage collector from walking the objects of torch's import again and again."""

import atexit
import gc

# Python's own value is 10, with which full collections take about a seventh of the time that torch takes to import.
YOUNG_COLLECTIONS_PER_FULL = 200


def reduce_full_collections() -> None:
    """Make this process's full collections rare, and skip those at its exit. Young garbage goes as soon as before."""
    first, second, _ = gc.get_threshold()
    gc.set_threshold(first, second, YOUNG_COLLECTIONS_PER_FULL)
    atexit.register(gc.freeze)
