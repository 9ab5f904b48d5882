"""The values of one column of a table.

Tables are parsed row by row and only that column is looked at, so the other columns may be anything, no text is taken
for a number, a date or a missing value, and an error can name its line.
"""

import codecs
import io
import json
import tempfile
from typing import IO, Any

from torchtitan_mini.data.csv_tables import csv_values
from torchtitan_mini.data.formats import format_of
from torchtitan_mini.data.long_rows import parse_long_row
from torchtitan_mini.data.text_source import (
    BLOCK_CHARS,
    MAX_ROW_CHARS,
    TextSource,
    Values,
    missing_column,
    without_zeros,
)
from torchtitan_mini.utils.errors import UserError

LONG_ROW_CHARS = 1 << 22
ROWS_TO_FIND_COLUMN = 1000
ROWS_A_BATCH = 16  # Few, since a table does not say how large they are once decoded.
JOINED = "it is several files joined into one, of which only the first would be read. Keep them apart"
INDEX_BYTES = 1 << 20  # As much as may lie between a table's data and its footer.


def table_values(source: TextSource, column: str) -> Values:
    readers = {".csv": csv_values, ".tsv": csv_values, ".parquet": _parquet_values, ".arrow": _arrow_values}
    return readers.get(format_of(source.path) or "", _json_values)(source, column)


def _json_rows(source: TextSource, column: str) -> Values:
    """One value a line, whatever the ending (C4's shards are .json.gz), or the items of one array."""
    is_first = True
    with source.text() as text:
        for number, line in enumerate(iter(lambda: text.readline(LONG_ROW_CHARS), ""), 1):
            if without_zeros(line).isspace():
                continue
            try:
                if is_first and line.lstrip().startswith("["):
                    items = json.loads(_whole_array(line, text))
                    yield from ((f"item {index}", item) for index, item in enumerate(items, 1))
                elif len(line) == LONG_ROW_CHARS and not line.endswith("\n"):
                    with tempfile.TemporaryFile() as spool:
                        yield f"line {number}", parse_long_row(line, text, column, spool, MAX_ROW_CHARS)
                else:
                    yield f"line {number}", json.loads(line.rstrip("\n"))
            except json.JSONDecodeError as error:
                raise UserError(
                    f"{source.path}, line {number + error.lineno - 1}: malformed JSON ({error.msg}: column "
                    f"{error.colno}). The file must hold one object a line, or one array of objects"
                ) from error
            is_first = False


def _whole_array(start: str, rest: IO[str]) -> str:
    if len(whole := start + rest.read(max(0, MAX_ROW_CHARS + 1 - len(start)))) > MAX_ROW_CHARS:
        raise ValueError(f"it is one JSON array of over {MAX_ROW_CHARS:,} characters. Write one object a line")
    return whole


def _json_values(source: TextSource, column: str) -> Values:
    # Some writers leave a null out, so a row without the key is empty, provided that an early row has it.
    columns: dict[str, Any] = {}
    name = str(source.path)
    for index, (place, row) in enumerate(_json_rows(source, column)):
        if not isinstance(row, dict):
            raise UserError(f"{name}, {place}: a row must be a JSON object, and this is {row!r:.60}")
        if column not in columns:
            if index == ROWS_TO_FIND_COLUMN:
                break
            columns |= dict.fromkeys(row)
        yield f"{name}, {place}", row.get(column)
    if columns and column not in columns:
        raise missing_column(name, column, columns)


def _refuse_joined_tables(file: IO[bytes], unread: int, magic: bytes) -> None:
    """After `cat`, the last file's footer points into the first, and as many bytes go unread as lie before the last."""
    if unread > 2 * len(magic):
        file.seek(start := max(0, unread - INDEX_BYTES))
        if 2 * magic in file.read(unread + len(magic) - start):
            raise ValueError(JOINED)


def _parquet_values(source: TextSource, column: str) -> Values:
    import pyarrow.parquet

    with source.seekable() as file:
        table = pyarrow.parquet.ParquetFile(
            file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        if column not in table.schema_arrow.names:
            raise missing_column(source.path, column, table.schema_arrow.names)
        if table.num_row_groups:
            _refuse_joined_tables(file, file.seek(0, io.SEEK_END) - _parquet_bytes(table.metadata), b"PAR1")
        for group in range(table.num_row_groups):  # One at a time, or the reader keeps what it has passed.
            for batch in table.iter_batches(ROWS_A_BATCH, [group], [column], use_threads=False):
                yield from arrow_cells(batch.column(0), str(source.path))


def _parquet_bytes(metadata: Any) -> int:
    """Of its data and its footer."""
    last = metadata.row_group(metadata.num_row_groups - 1)
    chunks = map(last.column, range(last.num_columns))
    end = max((each.dictionary_page_offset or each.data_page_offset) + each.total_compressed_size for each in chunks)
    return end + metadata.serialized_size + 8


def _arrow_values(source: TextSource, column: str) -> Values:
    import pyarrow

    with source.seekable() as file:
        # A stream that is cut between two batches would read as a whole one, but for the mark at its end.
        file.seek(max(0, (size := file.seek(0, io.SEEK_END)) - 10))
        end = file.read()
        file.seek(0)
        if end.endswith(b"ARROW1"):
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        elif end.endswith(b"\xff\xff\xff\xff\0\0\0\0"):
            batches = reader = pyarrow.ipc.open_stream(file)
        else:
            raise ValueError("it does not end as Arrow files do, so it is cut short or of another kind")
        if column not in reader.schema.names:
            raise missing_column(source.path, column, reader.schema.names)
        for batch in batches:
            cells = batch.column(column)
            cells.validate(full=True)
            for start in range(0, len(cells), ROWS_A_BATCH):
                yield from arrow_cells(cells.slice(start, ROWS_A_BATCH), str(source.path))
        if end.endswith(b"ARROW1"):
            _refuse_joined_tables(file, size - 10 - int.from_bytes(end[:4], "little") - file.tell(), b"ARROW1")
        elif file.tell() < size:
            raise ValueError(JOINED)


def arrow_cells(cells: Any, where: str) -> Values:
    import pyarrow

    if cells.type in (pyarrow.string(), pyarrow.large_string()) and cells.nbytes > ROWS_A_BATCH * LONG_ROW_CHARS:
        for cell in cells:  # Python would take up to four bytes a character.
            content = memoryview(cell.as_buffer() or b"")
            blocks = (bytes(content[start : start + BLOCK_CHARS]) for start in range(0, len(content), BLOCK_CHARS))
            yield where, codecs.iterdecode(blocks, "utf-8") if len(content) > LONG_ROW_CHARS else cell.as_py()
        return
    # `datasets` stores messages as JSON if their fields differ.
    has_json = getattr(getattr(cells.type, "value_type", None), "extension_name", None) == "arrow.json"
    for value in cells.to_pylist():
        yield where, list(map(json.loads, value)) if has_json and value else value
