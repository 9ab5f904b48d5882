"""This module prints the tables of the log and of the commands."""

from collections.abc import Sequence

from tabulate import tabulate

ALIGNMENTS = {"<": "left", ">": "right"}
MAX_LISTED = 20


def aligned(rows: Sequence[Sequence[str]], sides: str) -> list[str]:
    """Return the rows as lines with aligned columns. `sides` has a < or a > for each column, as in a format string."""
    alignments = [ALIGNMENTS[side] for side in sides]
    return tabulate(rows, tablefmt="plain", colalign=alignments, disable_numparse=True).splitlines()


def listed(names: Sequence[str]) -> str:
    """Join names with commas. Of a long list, give the first names and count the rest."""
    more = f" and {len(names) - MAX_LISTED:,} more" if len(names) > MAX_LISTED else ""
    return ", ".join(names[:MAX_LISTED]) + more
