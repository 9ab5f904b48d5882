"""This module parses a line of JSON that is too long for memory.

The line's strings are spooled to a file, and `json` parses the skeleton that is left.
"""

import codecs
import json
import re
from collections.abc import Iterator
from typing import IO, Any

BLOCK = 1 << 16
# This pattern matches a string's characters up to an incomplete escape. It keeps the halves of a surrogate pair
# together. `|(?!)` matches nothing. Without it, Python before 3.11.5 keeps part of the failed last repeat.
STRING_PART = re.compile(
    r'(?:[^"\\]++|\\[^u]|\\u[dD][89abAB]..\\u....|\\u(?![dD][89abAB])....|\\u....(?=[^\\]|\\[^u])|(?!))*+'
)
LONGEST_ESCAPE = len(r"\ud83e\udda9")


def parse_long_row(start: str, rest: IO[str], column: str, spool: IO[bytes], max_chars: int) -> Any:
    """Parse the row that begins with `start` and continues in `rest`.

    A long text in `column` is returned as an iterator of blocks, which is valid while `spool` is open.
    """
    skeleton, strings = _spool_strings(start, rest, spool, max_chars)

    def blocks(index: str) -> Iterator[bytes]:
        first, stop = strings[int(index)]
        for offset in range(first, stop, BLOCK):
            spool.seek(offset)
            yield spool.read(min(BLOCK, stop - offset))

    def restored(value: Any) -> Any:
        if isinstance(value, dict):
            return {restored(key): restored(inner) for key, inner in value.items()}
        if isinstance(value, str):
            return b"".join(blocks(value)).decode(errors="surrogatepass")
        return list(map(restored, value)) if isinstance(value, list) else value

    row = json.loads(skeleton)
    if not isinstance(row, dict):
        return row
    row = {restored(key): value for key, value in row.items()}
    value = row.get(column)
    if isinstance(value, str):
        is_long = len(range(*strings[int(value)])) > BLOCK
        if is_long or column == "text":  # A plain text needs no other column.
            text = codecs.iterdecode(blocks(value), "utf-8") if is_long else restored(value)
            return dict.fromkeys(row) | {column: text}
    return {key: restored(value) for key, value in row.items()}


def _spool_strings(text: str, rest: IO[str], spool: IO[bytes], max_chars: int) -> tuple[str, list[tuple[int, int]]]:
    """Return the line with each string replaced by a number, and each string's byte range in the spool."""
    skeleton = []
    strings: list[tuple[int, int]] = []
    opened_at: int | None = None  # Inside a string, `opened_at` is where the string starts in the spool.
    chars = 0
    while True:
        at = 0
        while at < len(text):
            if opened_at is None:
                quote = text.find('"', at)
                end = quote if quote >= 0 else len(text)
                skeleton.append(text[at:end])
                opened_at = spool.tell() if quote >= 0 else None
                chars += end - at
                at = end + 1
                continue
            part = STRING_PART.match(text, at)
            assert part
            spool.write(json.loads(f'"{part[0]}"').encode(errors="surrogatepass"))
            at = part.end()
            if not text.startswith('"', at):
                break
            skeleton.append(f'"{len(strings)}"')
            strings.append((opened_at, spool.tell()))
            opened_at = None
            at = at + 1
        if chars > max_chars:
            raise ValueError(f"it has a line with over {max_chars:,} characters outside its strings")
        left = text[at:]
        more = "" if text.endswith("\n") else rest.readline(BLOCK)
        if not more or len(left) > LONGEST_ESCAPE:
            # The lone quote makes `json` report the unterminated string.
            unclosed_quote = "" if opened_at is None else '"'
            return "".join(skeleton).rstrip("\n") + unclosed_quote, strings
        text = left + more
