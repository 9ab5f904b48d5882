"""The documents of a text file or a table, in constant memory."""

import re
import sys
import sysconfig
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple

from torchtitan_mini.data.archives import ARCHIVE_ERRORS
from torchtitan_mini.data.formats import format_of, refuse_stand_in
from torchtitan_mini.data.tables import table_values
from torchtitan_mini.data.text_source import TextSource, missing_column
from torchtitan_mini.utils.errors import UserError

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
CONVERSATION_COLUMNS = ("messages", "conversation", "conversations")
PRINTED_CONVERSATION = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']""")
ROWS_THAT_MAY_LACK_TEXT = 3  # In a file of any length. Beyond that, half of its rows may.
# Tables of characters, tests, and the parts that distributions package apart.
NOT_IN_BUILTIN = {"encodings", "idlelib", "lib2to3", "pydoc_data", "test", "tests", "tkinter", "turtledemo"}


class Conversation(NamedTuple):
    messages: list[dict[str, Any]]
    where: str


# A row's text or conversation, or the blocks of a text that may be larger than memory. An empty row is "".
Document = str | Conversation | Iterator[str]


def builtin_documents() -> list[str]:
    """The help topics and the standard library of the running Python."""
    from pydoc_data.topics import topics

    root = Path(sysconfig.get_path("stdlib"))
    names = sorted(sys.stdlib_module_names)
    paths = [path for name in names for path in (*root.glob(f"{name}.py"), *sorted(root.glob(f"{name}/**/*.py")))]
    wanted = [path for path in paths if NOT_IN_BUILTIN.isdisjoint(path.relative_to(root).parts)]
    texts = [topics[name] for name in sorted(topics)] + [path.read_text("utf-8", "replace") for path in wanted]
    return [text for text in texts if text]


def read_documents(path: Path, raw: IO[bytes], column: str, by_first_rules: bool = False) -> Iterator[Document]:
    """`raw` is the open file, whose position tells the caller how far the reading has come."""
    rows = lacking = 0
    for document in read_rows(path, raw, column, by_first_rules):
        rows, lacking = rows + 1, lacking + (document is None)
        yield document or ""
    check_lacking_rows(lacking, rows, column, path)


def read_rows(
    path: Path, raw: IO[bytes], column: str, by_first_rules: bool = False, by_lines: bool = False
) -> Iterator[Document | None]:
    """None for a row that lacks the column. With `by_lines`, a .txt file is a table with a row for each line."""
    ending, source = format_of(path), TextSource(path, raw, by_first_rules)
    refuse_stand_in(path, raw.read(64))
    raw.seek(0)
    if ending == ".txt" and by_lines:
        if column != "text":
            raise missing_column(path, column, ["text"])
        yield from _naming_errors(path, source.lines())
    elif ending == ".txt":
        blocks = _naming_errors(path, source.blocks())
        first = next(blocks, "")
        yield first and chain([first], blocks)
    else:
        for where, value in _naming_errors(path, table_values(source, column)):
            yield _naming_errors(path, value) if isinstance(value, Iterator) else checked_row(value, column, where)


def check_lacking_rows(lacking: int, rows: int, column: str, where: object) -> None:
    if lacking > max(ROWS_THAT_MAY_LACK_TEXT, rows / 2):
        raise UserError(
            f"{where}: {lacking:,} of {rows:,} rows have nothing to train on in column {column!r} (text_column): no "
            "value, or no turn of the assistant. If their text is in another column, split the file. Else drop them"
        )


def checked_row(value: Any, column: str, where: object) -> str | Conversation | None:
    if column in CONVERSATION_COLUMNS and isinstance(value, str) and PRINTED_CONVERSATION.match(value):
        raise UserError(
            f"{where}: column {column!r} holds a conversation that was saved as one text: {value!r:.60}. Save it as a "
            "list of messages, in JSON Lines or Parquet. To train on it as it is spelt, rename the column"
        )
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        return None if value is None else checked_text(value, column, where)
    for number, message in enumerate(value, 1):
        if message.get("role") not in ROLES or not isinstance(message.get("content"), str):
            raise UserError(
                f"{where}: message {number} of column {column!r} is {message!r:.100}. Each needs text as its "
                f"'content', and a 'role' of {', '.join(ROLES)}"
            )
        if message["role"] == "assistant" and message.get("weight") not in (None, 1):
            raise UserError(
                f"{where}: message {number} has the weight {message['weight']!r:.20}, and every turn of the assistant "
                "is trained on in full. Drop the conversation, or the weight"
            )
        checked_text(message["content"], column, where)
    # A table gives every message the fields that any of them has.
    messages = [{key: field for key, field in message.items() if field is not None} for message in value]
    return Conversation(messages, str(where)) if any(message["role"] == "assistant" for message in value) else None


def checked_text(value: Any, column: str, where: object) -> str:
    if not isinstance(value, str):
        raise UserError(f"{where}: column {column!r} holds {type(value).__name__}, not text or messages: {value!r:.60}")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise UserError(f"{where}: the text is not UTF-8: it has half a pair, {value[error.start]!r}") from error
    return value


def characters_in(document: str | Conversation) -> int:
    return len(document) if isinstance(document, str) else sum(len(each["content"]) for each in document.messages)


def _naming_errors(path: Path, items: Iterator[Any]) -> Iterator[Any]:
    try:
        yield from items
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 30) : error.end + 10]
        raise UserError(f"{path} is not UTF-8 text ({error.reason} in {near!r}). Save it as UTF-8") from error
    except (OSError, ValueError, RecursionError, *ARCHIVE_ERRORS) as error:
        raise UserError(f"{path} cannot be read: {error}") from error
