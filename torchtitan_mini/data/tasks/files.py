"""This module reads the rows of a task's files, and the labels that some authors keep in a separate file."""

import csv
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from torchtitan_mini.data.readers.formats import NESTING_FORMATS, format_of, refuse_placeholder, stem_of
from torchtitan_mini.data.readers.open_file import OpenFile, checked_lines
from torchtitan_mini.data.readers.tables import table_rows
from torchtitan_mini.storage.paths import user_path
from torchtitan_mini.storage.urls import is_url
from torchtitan_mini.utils.errors import UserError

MAX_MIB = 256  # Every rank holds the whole task in memory.
MMLU_FILE = re.compile(r"(?P<subject>.+)_(?P<split>dev|val|test)")
MMLU_LETTERS = ("A", "B", "C", "D")
MMLU_CELLS = 6


class TaskRow(NamedTuple):
    """A TaskRow is a row's cells, with its location for error messages."""

    where: str
    columns: dict[str, Any]


def task_file_problem(name: str) -> str | None:
    """Return why no task can be read from a file or folder, as far as that shows without reading it."""
    if is_url(name):
        return "a task is read from a file on this machine, not from a URL. Copy it to each node"
    path = user_path(name)
    if path.is_dir():
        splits = {found["split"] if found else None for found in map(_mmlu_name, _files(path))}
        if len(splits) != 1 or None in splits:
            return (
                f"{path} is a folder, so name one file in it. Only one split of MMLU is read as a folder, with a "
                "file such as anatomy_test.csv for each subject"
            )
    elif not path.is_file():
        return f"there is no file {path}"
    elif format_of(path) not in (*NESTING_FORMATS, ".csv", ".txt"):
        return f"{path} should end in {', '.join(NESTING_FORMATS)}, or in .csv for MMLU, or in .txt for LAMBADA"
    return f"{path} is over {MAX_MIB} MiB" if task_bytes(path) > MAX_MIB << 20 else None


def task_bytes(path: Path) -> int:
    """Return the total size of a task's files."""
    return sum(file.stat().st_size for file in _files(path))


def task_rows(path: Path) -> Iterator[TaskRow]:
    """Yield all rows. Those of a CSV or text file get the columns that the hub's copy of their benchmark has."""
    readers = {".csv": _mmlu_rows, ".txt": _lambada_rows}
    characters = 0
    for file in _files(path):
        with _opened(file) as source:
            for row in readers.get(format_of(file) or "", _table_rows)(source):
                # The size of a compressed or a Parquet file says little about the size of its rows.
                characters += sum(len(str(cell)) for cell in row.columns.values())
                if characters > MAX_MIB << 20:
                    raise UserError(f"{path} is over {MAX_MIB} MiB once it is unpacked")
                yield row


def labels_file(path: Path) -> Path:
    """Return the path at which a file's labels would be, as PIQA and WinoGrande publish them."""
    return path.with_name(f"{stem_of(path)}-labels.lst")


def with_labels(rows: list[TaskRow], column: str, file: Path) -> list[TaskRow]:
    """Add to each row its line of a file of labels."""
    with _opened(file) as source:
        labels = [(number, line.strip()) for number, line in enumerate(source.lines(), 1) if line.strip()]
    if len(labels) != len(rows):
        raise UserError(f"{file} has {len(labels):,} labels, and the file beside it has {len(rows):,} rows")
    return [
        TaskRow(f"{row.where}, with line {number} of {file.name}", row.columns | {column: label})
        for row, (number, label) in zip(rows, labels, strict=True)
    ]


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(file for file in path.iterdir() if format_of(file) == ".csv" and not file.name.startswith("."))


def _mmlu_name(file: Path) -> re.Match[str] | None:
    return MMLU_FILE.fullmatch(stem_of(file))


@contextmanager
def _opened(path: Path) -> Iterator[OpenFile]:
    try:
        with path.open("rb") as file:
            refuse_placeholder(path, file.read(64))
            file.seek(0)
            yield OpenFile(path, file)
    except UserError:
        raise
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8") from None
    except Exception as error:  # Each reader and each kind of archive has errors of its own.
        raise UserError(f"{path} cannot be read: {error}") from None


def _table_rows(source: OpenFile) -> Iterator[TaskRow]:
    for where, columns in table_rows(source, "context", lambda names, _: list(names)):
        yield TaskRow(where, columns)


def _mmlu_rows(source: OpenFile) -> Iterator[TaskRow]:
    """Read one of MMLU's CSV files, which have no header and keep the subject in their name."""
    name = _mmlu_name(source.path)
    subject = name["subject"] if name else None
    with source.text() as text:
        reader = csv.reader(checked_lines(text), strict=True)
        while True:
            where = f"{source.path}, line {reader.line_num + 1}"
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                raise UserError(f"{where}: malformed CSV ({error})") from None
            while cells and not cells[-1].strip():  # Spreadsheets add empty cells and rows.
                cells.pop()
            if not cells:
                continue
            if len(cells) != MMLU_CELLS or cells[-1].strip() not in MMLU_LETTERS:
                raise UserError(
                    f"{where}: a task in CSV is read as MMLU's, with no header and commas between a question, four "
                    f"choices and a letter from A to D. This row is {cells!r:.100}. Other tasks need JSON Lines or "
                    "Parquet"
                )
            yield TaskRow(
                where, {"question": cells[0], "choices": cells[1:-1], "answer": cells[-1], "subject": subject}
            )


def _lambada_rows(source: OpenFile) -> Iterator[TaskRow]:
    # Any text file would look like passages, so the name has to say that it is LAMBADA.
    if "lambada" not in source.path.name.lower():
        raise UserError(f"{source.path}: a task in a text file is read as LAMBADA's, and needs 'lambada' in its name")
    for number, line in enumerate(source.lines(), 1):
        if line.strip():
            yield TaskRow(f"{source.path}, line {number}", {"text": line.strip()})
