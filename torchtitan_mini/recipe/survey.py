"""This module estimates what a source holds and how many tokens it has, from a sample of limited size."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import numpy as np

from torchtitan_mini.config.schema import Source
from torchtitan_mini.data import Tokenizer
from torchtitan_mini.data.cache.packing import TextChunk, check_kind, pack
from torchtitan_mini.data.readers.discover import DataFiles, find_data_files
from torchtitan_mini.data.readers.documents import Document, builtin_documents, read_documents
from torchtitan_mini.data.readers.rows import Ids, Row, characters_in, has_own_targets
from torchtitan_mini.data.sequences import conversation_spans, ids_of
from torchtitan_mini.data.sources.sidecar_files import open_token_file
from torchtitan_mini.data.sources.token_files import CONVERSATION_TOKEN, TokenFile
from torchtitan_mini.data.tokenizer_training import chunks_of_document
from torchtitan_mini.utils.errors import UserError

# These two limits are in characters, or in tokens if the source holds ids.
READ_LIMIT = 1 << 25
TOKENIZED_LIMIT = 1 << 19
# The limit is spread over at least this many files, if there are as many, and at most that many are opened.
MIN_FILES = 16
MAX_FILES = 1 << 14
MAX_TOKEN_FILES = 64


@dataclass
class Survey:
    """A Survey holds a sample of a source, and the size of the whole."""

    name: str
    files: DataFiles | None = None
    rows: list[Row] = field(default_factory=list)
    """`rows` is the sample, in random order. A long text is cut into several rows."""
    documents: int = 0
    """`documents` counts the texts that the sample is from."""
    characters: int = 0
    """`characters` counts all that was read, which may be more than the sample."""
    share_read: float = 1.0
    token_file: TokenFile | None = None

    @property
    def is_chat(self) -> bool:
        """Return whether the rows choose their own targets, as conversations do."""
        return has_own_targets(self.rows[0])

    @property
    def holds_ids(self) -> bool:
        return isinstance(self.rows[0], Ids)

    @property
    def largest_id(self) -> int:
        return max((int(row.ids.max(initial=0)) for row in self.rows if isinstance(row, Ids)), default=0)

    def first_rows(self, characters: int) -> list[Row]:
        """Return a part of the sample that has about this many characters."""
        ends = np.cumsum([characters_in(row) for row in self.rows])
        return self.rows[: int(np.searchsorted(ends, characters)) + 1]

    def tokenized(self, tokenizer: Tokenizer | None) -> "TokenCount":
        """Tokenize a part of the sample, and scale its count to the whole source."""
        rows = self.first_rows(TOKENIZED_LIMIT)
        for row in rows:
            check_kind(row, self.is_chat, tokenizer, self.name)
        tokens = pack([TextChunk(row, is_first=False, is_last=False) for row in rows], tokenizer).tokens
        total = len(tokens) * self.characters / sum(map(characters_in, rows))
        if tokenizer and isinstance(rows[0], str):
            total += self.documents * (len(tokenizer.prefix) + 1)
        return TokenCount(total / self.share_read, tokens if self.is_chat else None, int(ids_of(tokens).max(initial=0)))


@dataclass(frozen=True)
class TokenCount:
    """A TokenCount is the estimated length of a source."""

    tokens: float
    conversations: np.ndarray | None
    """`conversations` has the tokens of a sample, if the source holds conversations."""
    largest_id: int
    """`largest_id` is that of the sample."""

    @property
    def longest_conversation(self) -> int:
        if self.conversations is None:
            return 0
        starts = np.flatnonzero(self.conversations["first"])
        return int(np.diff(starts, append=len(self.conversations)).max())

    def with_padding(self, seq_len: int) -> float:
        """Return the tokens that an epoch takes. Conversations stay whole, so their sequences are padded."""
        if self.conversations is None:
            return self.tokens
        sequences = sum(1 for _ in conversation_spans([self.conversations], seq_len))
        return self.tokens * sequences * seq_len / len(self.conversations)


def survey(source: Source) -> Survey:
    """Read a sample from files all over a source. The sample is the same each time."""
    found = Survey(source.dataset_path or source.dataset)
    if source.dataset_path:
        found.files = find_data_files(source)
        _read_files(found, found.files, source)
    else:
        for text in builtin_documents():
            found.documents += 1
            found.rows += _rows_of(text)
        found.characters = sum(map(characters_in, found.rows))
    found.rows = [row for row in found.rows if characters_in(row)]
    if not any(row.strip() if isinstance(row, str) else True for row in found.rows):
        raise UserError(f"{found.name} is empty")
    if len({isinstance(row, Ids) for row in found.rows}) > 1:
        raise UserError(f"{found.name} holds both text and input_ids. Choose one kind with a glob")
    random.Random(0).shuffle(found.rows)
    return found


def _read_files(found: Survey, files: DataFiles, source: Source) -> None:
    order = list(zip(files.paths, files.sizes, strict=True))
    random.Random(0).shuffle(order)
    order = order[: MAX_TOKEN_FILES if files.are_tokens else MAX_FILES]
    limit = READ_LIMIT // min(len(order), MIN_FILES)
    bytes_read = 0.0
    for path, size in order:
        if files.are_tokens:
            bytes_read += size * _read_tokens(found, open_token_file(path, source.token_dtype), limit)
        else:
            with path.open("rb") as raw:
                bytes_read += size * _read_text(found, path, raw, source.text_column, limit)
        if found.characters >= READ_LIMIT:
            break
    found.share_read = bytes_read / max(sum(files.sizes), 1)


def _read_tokens(found: Survey, file: TokenFile, limit: int) -> float:
    """Add the start of a token file to the sample, and return the share of the file that it is."""
    if not file.length:
        return 1.0
    found.token_file = file
    tokens = file.read(0, min(file.length, limit))
    if tokens.dtype == CONVERSATION_TOKEN:
        parts = np.split(np.array(tokens[:TOKENIZED_LIMIT]), np.flatnonzero(tokens["first"][:TOKENIZED_LIMIT]))
        found.rows += [Ids(part["id"], part["target"]) for part in parts]
    else:
        found.rows.append(Ids(np.array(ids_of(tokens)), None))
    found.characters += len(tokens)
    return len(tokens) / file.length


def _read_text(found: Survey, path: Path, raw: IO[bytes], column: str, limit: int) -> float:
    """Add the start of a text file or table to the sample, and return the share of the file that was read."""
    stop = found.characters + limit
    position = 0
    for number, document in enumerate(read_documents(path, raw, column)):
        found.documents += 1 if document else 0
        for row in _rows_of(document):
            if found.characters < stop:
                found.rows.append(row)
                position = raw.tell()
            elif path.suffix.lower() == ".parquet":  # Its columns are not read in the order of its bytes.
                return (number or 1) / _parquet_rows(path)
            elif raw.tell() != position:  # All that the reader had buffered has been counted now.
                return position / path.stat().st_size
            found.characters += characters_in(row)
    return 1.0


def _rows_of(document: Document) -> Iterator[Row]:
    return chunks_of_document(document) if isinstance(document, str | Iterator) else iter([document])


def _parquet_rows(path: Path) -> int:
    from pyarrow import parquet

    return parquet.read_metadata(path).num_rows
