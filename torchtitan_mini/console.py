"""The help, the log, and which ranks it is shown for."""

import logging
import os
import sys

from torchtitan_mini.errors import UserError


def exit_on_help(argv: list[str]) -> None:
    if {"-h", "--help"} & set(argv):
        from torchtitan_mini.config.reference import help_text

        print(help_text())
        sys.exit()


def shown_ranks() -> set[int]:
    """Ranks on this node, as LOG_RANK lists them."""
    listed = os.environ.get("LOG_RANK") or "0"
    try:
        return {int(rank) for rank in listed.split(",")}
    except ValueError:
        raise UserError(f"LOG_RANK: should list ranks, such as 0,3, not {listed!r}") from None


def start_logging(shown: bool = True) -> None:
    rank = f"[rank{os.environ['RANK']}] " if "RANK" in os.environ and shown_ranks() != {0} else ""
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(logging.Formatter(f"{rank}%(asctime)s - %(levelname)s - %(message)s"))
    log = logging.getLogger("torchtitan_mini")
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO if shown else logging.ERROR)
