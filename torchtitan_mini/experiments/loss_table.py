"""This module reads a table of parameters, tokens and losses, as a script or a spreadsheet has saved it."""

import codecs
import csv
import io
import math
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from torchtitan_mini.experiments.scaling_law import MAX_POINTS, Point
from torchtitan_mini.utils.amounts import parse_amount
from torchtitan_mini.utils.errors import UserError, raise_if_any
from torchtitan_mini.utils.tables import listed

COLUMNS = ("parameters", "tokens", "loss")
DELIMITERS = ",;\t|"
MAX_BYTES = 2**24
# This leaves room for the rows that are left out of a fit.
MAX_ROWS = 2 * MAX_POINTS
MAX_LINES_BEFORE_HEADER = 20
PROBLEMS_TO_NAME = 10
# No model or run is smaller, so a lower count is in other units, such as millions.
MIN_COUNT = 100
# A last row with one of these labels sums up the others, and is not a run.
SUMMARY_LABELS = {"total", "totals", "grand total", "sum", "average", "mean"}
GROUPED = re.compile(r"([1-9]\d{0,2}(?P<mark>[.,'’\s])(?:\d{2,3}(?P=mark))*\d{3})(?:(?!(?P=mark))[.,](\d+))?")

Rows = list[tuple[int, dict[str, str]]]


def read_loss_table(file: Path) -> tuple[list[Point], list[str]]:
    """Return a table's points, and notes on the rows that were left out."""
    rows = _rows(_text(file), file)
    notes = []
    if rows and SUMMARY_LABELS & {cell.lower().rstrip(":") for cell in rows[-1][1].values()}:
        line, _ = rows.pop()
        notes.append(f"Line {line} of {file} is left out, since it is labelled as a total or an average.")
    points = []
    problems = []
    unfinished = []
    for line, cells in rows:
        if cells.get("status", "finished").lower() != "finished":
            unfinished.append(str(line))
            continue
        values = {name: _number(cells.get(name, ""), is_count=name != "loss") for name in COLUMNS}
        problems += [f"{file}: line {line}: {problem}" for problem in _cell_problems(values, cells)]
        points.append(Point(**values))
    raise_if_any(problems[:PROBLEMS_TO_NAME])
    if unfinished:
        notes.append(f"These lines of {file} are left out, since their status is not finished: {listed(unfinished)}.")
    return points, notes


def _text(file: Path) -> str:
    if file.stat().st_size > MAX_BYTES:
        raise UserError(f"{file}: a table may hold at most {MAX_BYTES // 2**20} MiB")
    content = file.read_bytes()
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UserError(f"{file}: is a workbook or an archive. Save the sheet as CSV")
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Only the header and numbers are read, so the encoding of the other cells does not matter.
    return content.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")


def _rows(text: str, file: Path) -> Rows:
    """Return each row's line number and cells. The header is the first line that names all three columns."""
    for delimiter in DELIMITERS:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        lines = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
        try:
            for _, cells in islice(lines, MAX_LINES_BEFORE_HEADER):
                header = [cell.lower() for cell in cells]
                if set(COLUMNS) <= set(header):
                    return _named_cells(header, lines, file)
        except csv.Error as error:
            raise UserError(f"{file}: line {reader.line_num}: {error}") from None
    raise UserError(f"{file}: should be a CSV file whose header has the columns {', '.join(COLUMNS)}")


def _named_cells(header: list[str], lines: Iterator[tuple[int, list[str]]], file: Path) -> Rows:
    raise_if_any(f"{file}: has two columns called {name}" for name in COLUMNS if header.count(name) > 1)
    rows = []
    for line, cells in lines:
        if any(cells[len(header) :]):
            raise UserError(f"{file}: line {line}: has more cells than the header. Put numbers with commas in quotes")
        if any(cells):
            rows.append((line, dict(zip(header, cells, strict=False))))
        if len(rows) > MAX_ROWS:
            raise UserError(f"{file}: has over {MAX_ROWS:,} rows, and a fit takes at most {MAX_POINTS:,} runs")
    return rows


def _number(cell: str, is_count: bool) -> float:
    """Return a cell's value, or NaN. Counts are large and losses are small, which tells 1.234 from 1,234."""
    # An 8-bit encoding's no-break space arrives as the replacement character.
    text = cell.replace("\ufffd", " ")
    grouped = GROUPED.fullmatch(text) if is_count else None
    if grouped:
        text = re.sub(r"\D", "", grouped[1]) + f".{grouped[3] or 0}"
    try:
        return parse_amount(text.replace(",", "."))
    except ValueError:
        return math.nan


def _cell_problems(values: dict[str, float], cells: dict[str, str]) -> Iterator[str]:
    for name, value in values.items():
        cell = cells.get(name, "")[:40]
        if math.isnan(value):
            yield f"{name} should be a positive number, not {cell!r}"
        elif name != "loss" and value < MIN_COUNT:
            yield f"{name} should be the whole count, such as 150000000 or 150M, not {cell!r}"
