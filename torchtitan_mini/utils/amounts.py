"""This module reads and writes large amounts, such as 1.5B."""

SUFFIXES = {"K": 1e3, "M": 1e6, "B": 1e9, "T": 1e12}
MAX_AMOUNT = 1e40


def parse_amount(text: str) -> float:
    """Return the positive number that a text such as 3e19 or 1.5B stands for. Raise ValueError for any other text."""
    factor = SUFFIXES.get(text[-1:].upper())
    amount = float(text[:-1]) * factor if factor else float(text)
    if not 0 < amount <= MAX_AMOUNT:
        raise ValueError(f"{text!r} is out of range")
    return amount


def format_amount(amount: float, digits: int = 3) -> str:
    """Return an amount with that many significant digits, such as 20.5K or 1.5B."""
    rounded = float(f"{amount:.{digits}g}")
    for suffix, factor in reversed(SUFFIXES.items()):
        if factor <= rounded < 1000 * factor:
            return f"{rounded / factor:.15g}{suffix}"
    return f"{rounded:.{max(digits, 3)}g}"
