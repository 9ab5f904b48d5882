"""This module reads the rows of a CSV or TSV file, and detects its separator and its quoting."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from torchtitan_mini.config.spelling import setting
from torchtitan_mini.data.readers.formats import format_of
from torchtitan_mini.data.readers.open_file import (
    MAX_ROW_CHARS,
    OpenFile,
    Rows,
    Select,
    Values,
    checked_lines,
    missing_column_error,
)
from torchtitan_mini.utils.errors import UserError

CSV_SEPARATORS = ",;\t"
# `|(?!)` matches nothing. Without it, Python before 3.11.5 keeps part of a possessive group's failed last repeat.
QUOTED_TSV_ROW = re.compile(r'(?:(?:"(?:[^"]++|""|(?!))*+"|[^"\t]*+)(?:\t|\n?\Z)|(?!))++')
ENDS_INSIDE_QUOTES = re.compile(r'(?:(?:"(?:[^"]++|""|(?!))*+"|(?!")[^\t]*+)\t|(?!))*+"(?:[^"]++|""|(?!))*+')
MAX_LINES_IN_ROW = 1000


def csv_values(source: OpenFile, column: str) -> Values:
    """Yield the location and the value of one column for each row."""
    return ((where, cells[column]) for where, cells in csv_rows(source, column, lambda names, _: []))


def has_column(source: OpenFile, column: str) -> bool:
    """Return whether the header has a column. Reading a TSV file's first row would cost a pass over all of it."""
    return any(name.lower() == column.lower() for names in _headers(source, column)[1].values() for name in names)


def _headers(source: OpenFile, column: str) -> tuple[int, dict[str, list[str]]]:
    """Return the header's line number, and its column names under each possible separator."""
    csv.field_size_limit(MAX_ROW_CHARS)
    with source.text() as text:
        lines = enumerate(checked_lines(text), 1)
        filled = ((number, line) for number, line in lines if line.strip(f"{CSV_SEPARATORS} \n"))
        header_line, top = next(filled, (0, column))
    # Spreadsheets write semicolons or tabs too. The separator is the one that sets the text column's name apart.
    separators = CSV_SEPARATORS[::-1] if format_of(source.path) == ".tsv" else CSV_SEPARATORS
    headers = {
        separator: [name.strip() for name in next(csv.reader([top], delimiter=separator))] for separator in separators
    }
    return header_line, headers


def _choose_columns(headers: dict[str, list[str]], column: str, select: Select) -> dict[str, str]:
    """Map each column that `select` chooses to its spelling in the header, which may differ in case."""
    names = [name for header in headers.values() for name in header]
    other_cases = {name for name in names if name.lower() == column.lower()}
    in_header = other_cases.pop() if column not in names and len(other_cases) == 1 else column
    spellings = {name.lower(): name for name in names if name.lower() != column.lower()}
    if in_header in names:
        spellings[column] = in_header
    return {key: spellings.get(key, in_header) for key in select(spellings, spellings) or [column]}


def csv_rows(source: OpenFile, column: str, select: Select) -> Rows:
    """Yield each row's location, and its cells in the columns that `select` chooses."""
    path = str(source.path)
    header_line, headers = _headers(source, column)
    columns = _choose_columns(headers, column, select)
    chosen = list(columns.values())
    separator = next((separator for separator, header in headers.items() if chosen[0] in header), None)
    if separator is None:
        likeliest = max(headers.values(), key=len)
        raise UserError(f"{missing_column_error(path, chosen[0], likeliest)}. The first row names them")
    header = headers[separator]
    for name in chosen:
        if header.count(name) > 1:
            raise UserError(
                f"{path} has {header.count(name)} columns named {name!r} ({setting('text_column')}). Rename all but one"
            )
    indices = [header.index(name) for name in chosen]
    names = sorted(map(_column_name, header)) if source.rules.checks_csv else []
    is_unquoted = separator == "\t" and _has_bare_quotes(source, header_line, len(header))
    quoting: Any = csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL
    with source.text() as text:
        last_line = ""
        widths: set[int] = set()
        # Keep the last line that the reader has taken, to see whether it ended with a line break.
        body = (last_line := line for line in islice(checked_lines(text), header_line, None))
        reader = csv.reader(body, delimiter=separator, quoting=quoting, strict=True)
        try:
            for row in reader:
                if any(row[len(header) :]):
                    raise csv.Error(f"{len(row)} fields under {len(header)} columns; quote text that has {separator!r}")
                may_be_header = len(row) == len(names) > 1 and _column_name(row[0]) in names
                if may_be_header and sorted(map(_column_name, row)) == names:
                    # Files that were concatenated each bring their own header, perhaps in another order.
                    repeated_header = list(map(_column_name, row))
                    indices = [repeated_header.index(name) for name in chosen]
                elif len(row) > 1 or "".join(row).strip() or row == [""]:
                    if len(row) < len(names) and widths == {len(names)} and not last_line.endswith("\n"):
                        raise csv.Error("it ends in the middle of a row. If it is not cut short, add a line break")
                    widths.add(len(row))
                    # An empty cell beside a filled one is this format's null.
                    null = None if any(row) else ""
                    values = [(row[index] if index < len(row) else "") or null for index in indices]
                    yield f"{path}, line {header_line + reader.line_num}", dict(zip(columns, values, strict=True))
        except csv.Error as error:
            raise UserError(f"{path}, line {header_line + reader.line_num}: malformed CSV ({error})") from error


def _column_name(cell: str) -> str:
    return cell.strip('\ufeff" ')


def _has_bare_quotes(source: OpenFile, header_line: int, columns: int) -> bool:
    """Return whether the quotes in a TSV file are ordinary characters.

    Some writers quote as in CSV, and others never quote. Only the whole file shows which kind wrote it.
    """
    has_quoted_cell = False
    has_bare_quote = False
    spanning_line = 0
    broken_line = 0
    with source.text() as text:
        lines = islice(enumerate(checked_lines(text), 1), header_line, None)
        for number, line in lines:
            if '"' not in line:
                continue
            row, whole, broken = _row_by_quotes(line, lines, columns)
            has_quoted_cell |= line.startswith('"') or '\t"' in line
            if not QUOTED_TSV_ROW.fullmatch("".join(row)):
                has_bare_quote = True
            elif broken >= whole and len(next(csv.reader(row, delimiter="\t"))) == columns:
                return False  # Only its quotes make this line a row.
            if len(row) > 1:
                spanning_line = spanning_line or number
                if broken:
                    broken_line = broken_line or number
    doubtful_line = spanning_line if columns > 1 else 0
    if has_bare_quote:
        doubtful_line = broken_line
    if doubtful_line:
        raise UserError(
            f"{source.path}, line {doubtful_line}: a quote opens here and does not close, and the lines after it could "
            "be rows of their own or the rest of this one. Save the table as JSON Lines"
        )
    return has_quoted_cell and has_bare_quote and source.rules.checks_csv


def _row_by_quotes(line: str, rest: Iterator[tuple[int, str]], columns: int) -> tuple[list[str], int, int]:
    """Collect the lines that CSV quoting would join into one row.

    Also count those of them that have a field for each column, and those that do not.
    """
    row = []
    whole = 0
    broken = 0
    chars = 0
    while line:
        row.append(line)
        if line.strip():
            is_whole = line.rstrip("\t\n").count("\t") < columns <= line.count("\t") + 1
            whole += is_whole
            broken += not is_whole
            chars += len(line)
        is_endless = chars > MAX_ROW_CHARS or (columns > 1 and whole > broken + MAX_LINES_IN_ROW)
        is_open = ENDS_INSIDE_QUOTES.fullmatch(f'"{line}' if len(row) > 1 else line)
        line = next(rest, (0, ""))[1] if is_open and not is_endless else ""
    return row, whole, broken
