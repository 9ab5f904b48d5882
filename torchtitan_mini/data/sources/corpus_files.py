"""This module finds and opens the token files of a corpus. For text, it tokenizes what the cache lacks."""

import bisect
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, NamedTuple

from torchtitan_mini.config.schema import Source
from torchtitan_mini.data import legacy
from torchtitan_mini.data.cache.cache_folder import digest_of, stamp_of
from torchtitan_mini.data.cache.texts import BuiltinText, texts_of
from torchtitan_mini.data.cache.tokenize import CacheEntry, are_tokenized, read_entry, tokenize_texts
from torchtitan_mini.data.readers.discover import DataFiles, find_data_files, names_show_tokens
from torchtitan_mini.data.readers.versions import READER, ReaderRules
from torchtitan_mini.data.sequences import (
    check_ids,
)
from torchtitan_mini.data.sources.kinds import is_at_url
from torchtitan_mini.data.sources.sidecar_files import check_document_end, open_token_file
from torchtitan_mini.data.sources.token_files import TokenFile
from torchtitan_mini.data.sources.tokenize_note import check_tokenizer_of
from torchtitan_mini.storage.paths import concurrently
from torchtitan_mini.tokenizer.tokenizers import Tokenizer
from torchtitan_mini.utils.errors import UserError

log = logging.getLogger(__name__)

STAMPED_FILES = 64
MIN_DUPLICATE_TOKENS = 1000  # Shorter files are often equal by chance.


class FileSpan(NamedTuple):
    """A FileSpan says which tokens of a corpus come from one file."""

    file: str
    start: int
    length: int
    sha256: str | None
    """`sha256` is the hash of all of the file's tokens. It is known only if they were tokenized here."""


class CorpusFiles:
    """CorpusFiles holds a source's token files, and knows which of the user's files their tokens come from."""

    def __init__(
        self,
        source: Source,
        section: str,
        tokenizer: Tokenizer | None,
        *,
        vocab_size: int,
        document_end: int | None,
        rules: ReaderRules,
    ) -> None:
        name = source.dataset_path or source.dataset
        self.is_at_url = is_at_url(source)
        self._rules = rules
        self._vocab_size = vocab_size
        if source.dataset_path:
            self.found = find_data_files(source, section, rules)
        else:
            self.found = DataFiles([Path(name)], [], are_tokens=False, others=[])
        self.legacy_names = [] if rules.is_current else _files_only_legacy_reads(source, section, self.found)
        self.token_files: list[TokenFile] = []
        self.text_digest: str | None = None
        self.entries: list[CacheEntry] = []
        """For text, these are the cache entries of its token files."""
        self._entries_beside: list[CacheEntry | None] = []
        """For token files, these are the cache entries that `tokenize` left beside them."""
        if self.found.are_tokens:
            self._open_token_files(source, tokenizer, document_end)
        else:
            self._tokenize(source, tokenizer)
        _require_one_kind(self.token_files, name)

    def _open_token_files(self, source: Source, tokenizer: Tokenizer | None, document_end: int | None) -> None:
        paths = self.found.paths
        self.token_files = list(self.map(lambda path: open_token_file(path, source.token_dtype, self._rules), paths))
        for file in self.token_files:
            check_ids(*file.first_ids, self._vocab_size, file.path)
        one_of_each_folder = {file.path.parent: file for file in self.token_files if file.length}
        for file in one_of_each_folder.values():
            check_tokenizer_of(file, tokenizer, document_end, may_refuse=self._rules.checks_tokenizer)
            check_document_end(file, document_end if self._rules.reads_sidecars else None)
        self._found_ends = list(accumulate(file.length for file in self.token_files))
        first = read_entry(paths[0])
        rest = self.map(read_entry, paths[1:]) if first else [None] * (len(paths) - 1)
        self._entries_beside = [first, *rest]

    def _tokenize(self, source: Source, tokenizer: Tokenizer | None) -> None:
        texts = texts_of(self.found, source.text_column, rules=self._rules) if source.dataset_path else [BuiltinText()]
        tokenized = tokenize_texts(texts, tokenizer)
        for each in tokenized:
            check_ids(0, each.entry.largest_id, self._vocab_size, f"{each.text.name}, tokenized,")
        self.token_files = [TokenFile(each.path) for each in tokenized]
        self.entries = [each.entry for each in tokenized]
        self.text_digest = f"text with digest {digest_of(*(each.text.digest() for each in tokenized))[:16]}"
        self._found_ends = list(accumulate(chain(*(entry.file_tokens for entry in self.entries))))
        _warn_of_copies(self.found.paths, self.entries)

    @property
    def map(self) -> Callable[..., Iterator[Any]]:
        """Return the `map` to use for reads, which runs concurrently if the files are remote."""
        return concurrently if self.is_at_url else map

    @property
    def known_entries(self) -> list[CacheEntry]:
        """Return the cache entries of all token files that have one, whoever tokenized them."""
        return self.entries or list(filter(None, self._entries_beside))

    def paths_between(self, first_token: int, last_token: int) -> list[str]:
        """Return the user's files that these two tokens, and all between them, come from."""
        first, last = (bisect.bisect_right(self._found_ends, token) for token in (first_token, last_token))
        return list(map(str, self.found.paths[first : last + 1]))

    def spans(self) -> list[FileSpan]:
        """Return each file's range of tokens. A bundle that `tokenize` wrote counts as the files in it."""
        spans = []
        start = 0
        names = iter(self.found.paths)
        for file, entry in zip(self.token_files, self.entries or self._entries_beside, strict=True):
            parts: list[tuple[int, str | None]] = [(file.length, None)]
            if entry and entry.file_hashes and sum(entry.file_tokens) == file.length:
                parts = list(zip(entry.file_tokens, entry.file_hashes, strict=True))
            for length, sha256 in parts:
                spans.append(FileSpan(str(file.path if self.found.are_tokens else next(names)), start, length, sha256))
                start += length
        return spans

    def stamp(self) -> str | None:
        """Return a value that is equal for processes that see the very same files, but not for a copy.

        Only a few of the files are looked at.
        """
        if self.is_at_url:
            return str(self.found.paths[0].entry())
        found = self.found.paths
        read = [file.path for file in self.token_files]
        few: list[Any] = [path for paths in (found, read) for path in paths[:: -(-len(paths) // STAMPED_FILES)]]
        with suppress(OSError):
            return stamp_of(list(dict.fromkeys([*few, *(path.parent for path in few)])))[0]
        return None


def needs_tokenizing(source: Source, section: str, tokenizer: Tokenizer | None, reader: int = READER) -> bool:
    """Return whether opening a source's `dataset_path` would hash or tokenize any text."""
    if names_show_tokens(source):
        return False
    with suppress(UserError, OSError):  # Opening the source will report what is wrong.
        rules = legacy.rules_of(reader)
        found = find_data_files(source, section, rules)
        return not (found.are_tokens or are_tokenized(texts_of(found, source.text_column, rules=rules), tokenizer))
    return False


def _require_one_kind(files: list[TokenFile], name: str) -> None:
    kinds = {file.dtype.names: file for file in files}
    if len(kinds) == 1:
        return
    fewest, *_, most = sorted(kinds.values(), key=lambda file: len(file.sidecars))
    if most.sidecars:
        raise UserError(
            f"{most.path} comes with {most.sidecars[-1].name}, and {fewest.path} has no such file. Copy it too, or mix "
            "them as two sources"
        )
    raise UserError(f"{name} holds the tokens of both text and conversations. Mix them as two sources")


def _files_only_legacy_reads(source: Source, section: str, found: DataFiles) -> list[str]:
    """Name the files that an earlier reader takes, and the current one would not."""
    if len(found.paths) > 1 or found.others:
        with suppress(UserError):
            current = set(find_data_files(source, section).paths)
            return [path.name for path in found.paths if path not in current]
    return []


def _warn_of_copies(paths: list[Path], entries: list[CacheEntry]) -> None:
    """Warn if two files hold the same text. That is no error, since a corpus may repeat a file on purpose."""
    seen: dict[str, Path] = {}
    contents = chain(*(zip(entry.file_tokens, entry.file_hashes, strict=True) for entry in entries))
    for path, (tokens, content) in zip(paths, contents, strict=True):
        if tokens >= MIN_DUPLICATE_TOKENS and seen.setdefault(content, path) != path:
            log.warning("%s and %s hold the same text, which an epoch will read twice", seen[content], path)
            return
