"""This module joins token files into one array with random access. They are the user's own, or the cache's."""

import bisect
import hashlib
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from functools import partial
from itertools import accumulate, chain
from typing import Any

import numpy as np

from torchtitan_mini.config.schema import Source
from torchtitan_mini.data.cache.cache_folder import cache_folder, digest_of, stamp_of, stamp_of_listed
from torchtitan_mini.data.order.state import Cursors, MixSegment
from torchtitan_mini.data.readers.rows import ignored_prompt_note
from torchtitan_mini.data.readers.versions import ReaderRules, is_training
from torchtitan_mini.data.sequences import (
    as_sequence,
    check_ids,
    check_length,
    check_masking,
    ids_of,
)
from torchtitan_mini.data.sources.chat_stats import ChatCounts, describe_chat_stats, pack_and_count
from torchtitan_mini.data.sources.corpus_files import CorpusFiles, FileSpan
from torchtitan_mini.data.sources.kinds import source_key
from torchtitan_mini.data.sources.token_files import CONVERSATION_TOKEN, FIRST_TOKENS, TokenFile, digest_of_ids
from torchtitan_mini.storage.atomic import atomic_file
from torchtitan_mini.tokenizer.tokenizers import Tokenizer
from torchtitan_mini.utils.errors import UserError

BLOCK_TOKENS = 1 << 20  # The first block is checked when a corpus is opened.
# The fingerprint hashes this many evenly spaced samples of this length. They cover all of a small corpus.
SAMPLES = 256
SAMPLE_TOKENS = 1 << 14
HOLDOUT_SUFFIX = " but for a validation.holdout of "


class Corpus:
    """A Corpus is the `TokenSource` of local text, which is tokenized up front, and of token files."""

    def __init__(
        self,
        source: Source,
        section: str,
        tokenizer: Tokenizer | None,
        *,
        vocab_size: int,
        seq_len: int,
        document_end: int | None,
        rules: ReaderRules,
        holdout: float,
    ) -> None:
        self.name = source.dataset_path or source.dataset
        self.column = source.text_column
        self.rules = rules
        self._is_training = is_training(section)
        self._vocab_size = vocab_size
        self._seq_len = seq_len
        try:
            self.files = CorpusFiles(
                source, section, tokenizer, vocab_size=vocab_size, document_end=document_end, rules=rules
            )
            self.is_at_url = self.files.is_at_url
            self._token_files = self.files.token_files
            self._ends = list(accumulate(file.length for file in self._token_files))
            self.tokens = self._ends[-1]
            self.is_chat = self._token_files[0].dtype == CONVERSATION_TOKEN
            check_length(self.tokens, 0 if self.is_chat else seq_len, self.name)
            check_masking(self.first_tokens(), document_end, self.name, rules)
            self._spans: np.ndarray | None = None
            if self.is_chat:
                self._spans, self._counts = self._conversation_spans(seq_len)
            self.whole_identities = self._identities()
            """`whole_identities` holds the fingerprints of all tokens, including the holdout."""
        except (UserError, OSError) as error:
            raise UserError(f"{source_key(source, section)}: {error}") from error
        suffix = f"{HOLDOUT_SUFFIX}{holdout}" if holdout else ""
        self.identities = [identity + suffix for identity in self.whole_identities]
        self.text_identity = (self.files.text_digest or self.whole_identities[0]) + suffix
        # The holdout starts at this token, which no change of seq_len moves.
        self.cut = round((1 - Fraction(holdout)) * self.tokens)
        self.sequences = self.sequences_at(seq_len)
        if not self.sequences and holdout:
            raise UserError(f"validation.holdout: {holdout} leaves no sequence to train on in {self.name}")
        if not self.sequences:
            raise UserError(f"{source_key(source, section)}: {self.name} has no targets")

    def sequences_at(self, seq_len: int) -> int:
        """Count the training sequences of that length."""
        if self._spans is None:
            return max(self.cut - 1, 0) // seq_len
        spans = self._spans if seq_len == self._seq_len else self._conversation_spans(seq_len)[0]
        return int((spans.sum(1) <= self.cut).sum())

    def open_reader(self, segment: MixSegment, index: int, lanes: range, cursors: Cursors) -> "CorpusReader":
        return CorpusReader(self, segment, index)

    def sequence(self, index: int) -> np.ndarray:
        """Return sequence number `index` in file order."""
        return as_sequence(self.read(*self._span(index)), self._seq_len, self.rules)

    def _holdout_keys(self) -> Sequence[int]:
        """Return a key for each sequence of the holdout: the first token of text, or the index of conversations."""
        if self._spans is None:
            return range(self.cut - 1, self.tokens - self._seq_len, self._seq_len)
        return range(int((self._spans[:, 0] < self.cut).sum()), len(self._spans))

    def _holdout_sequence(self, key: int) -> np.ndarray:
        return self.read(key, self._seq_len + 1) if self._spans is None else self.sequence(key)

    def describe_validation(self) -> str:
        return f"its last {len(self._holdout_keys()):,} sequences" if self._is_training else self.describe()

    def validation_tokens(self) -> int:
        sequences = len(self._holdout_keys()) if self._is_training else self.sequences
        return sequences * self._seq_len

    def validation_sequences(self, share: slice) -> Iterator[np.ndarray]:
        if self._is_training:
            return self.files.map(self._holdout_sequence, self._holdout_keys()[share])
        return self.files.map(self.sequence, range(self.sequences)[share])

    def close(self) -> None:
        """Do nothing, because a corpus keeps no file open."""

    def first_tokens(self) -> np.ndarray:
        return self.read(0, min(self.tokens, BLOCK_TOKENS))

    def blocks(self) -> Iterator[np.ndarray]:
        """Yield all tokens in file order."""
        starts = range(0, self.tokens, BLOCK_TOKENS)
        return self.files.map(lambda start: self.read(start, min(BLOCK_TOKENS, self.tokens - start)), starts)

    @property
    def is_text(self) -> bool:
        return not self.files.found.are_tokens

    def digest_of_start(self, span: FileSpan) -> str:
        """Hash a file's first tokens. Those of a token file were read when it was opened."""
        index = bisect.bisect_right(self._ends, span.start)
        if self._token_files[index].length == span.length:
            return self._token_files[index].start_digest
        return digest_of_ids(ids_of(self.read(span.start, min(span.length, FIRST_TOKENS))))

    def files_of(self, index: int) -> list[str]:
        """Return the user's files that a sequence comes from."""
        start, count = self._span(index)
        return self.files.paths_between(start, start + count - 1)

    def _span(self, index: int) -> tuple[int, int]:
        """Return a sequence's first token and its length."""
        if self._spans is None:
            return index * self._seq_len, self._seq_len + 1
        return tuple(self._spans[index].tolist())

    def read(self, start: int, count: int) -> np.ndarray:
        """Return `count` tokens from `start` on, after checking that they are in the vocabulary."""
        parts = []
        for file, tokens in self._parts([(start, start + count)]):
            check_ids(int(ids_of(tokens).min()), int(ids_of(tokens).max()), self._vocab_size, file.path)
            parts.append(np.array(tokens) if self.is_chat else as_sequence(tokens))
        return np.concatenate(parts)

    def _parts(self, token_ranges: list[tuple[int, int]]) -> Iterator[tuple[TokenFile, np.ndarray]]:
        """Read the tokens of each (start, stop) range, file by file."""
        ranges = []
        for start, stop in token_ranges:
            while start < stop:
                index = bisect.bisect_right(self._ends, start)
                file = self._token_files[index]
                end = self._ends[index]
                ranges.append((file, start - (end - file.length), min(stop, end) - start))
                start = end

        def read(part: tuple[TokenFile, int, int]) -> tuple[TokenFile, np.ndarray]:
            file, offset, count = part
            return file, file.read(offset, count)

        return self.files.map(read, ranges) if len(ranges) > 1 else map(read, ranges)

    def _conversation_spans(self, seq_len: int) -> tuple[np.ndarray, ChatCounts]:
        """Pack the conversations into sequences. That reads every token, so the result is cached on disk."""
        paths: list[Any] = [path for file in self._token_files for path in (file.path, *file.sidecars)]
        stamp, is_settled = stamp_of_listed(paths) if self.is_at_url else stamp_of(paths)
        cache_file = cache_folder() / "spans" / f"{digest_of(stamp, seq_len)}.npz"
        with suppress(OSError, KeyError, ValueError, EOFError, zipfile.BadZipFile), np.load(cache_file) as archive:
            return archive["spans"], ChatCounts(*archive["counts"].tolist())
        spans, counts = pack_and_count(self.blocks(), seq_len)
        if is_settled:
            with suppress(OSError), atomic_file(cache_file) as file:
                np.savez(file, spans=spans, counts=counts)
        return spans, counts

    def _identities(self) -> list[str]:
        """Fingerprint the tokens by a sample, and also by their full hashes if those are known."""
        samples = hashlib.sha256()
        starts = range(0, self.tokens, max(SAMPLE_TOKENS, self.tokens // SAMPLES))
        for _, tokens in self._parts([(start, min(start + SAMPLE_TOKENS, self.tokens)) for start in starts]):
            samples.update(as_sequence(tokens).astype("<i8").tobytes())
        digests = [samples.hexdigest()]
        # All the tokens of a text have been hashed, and `tokenize` leaves those hashes beside its output.
        entries = self.files.known_entries
        if len(entries) == len(self._token_files):
            whole = digest_of(*chain(*(entry.file_hashes or [str(entry.sha256)] for entry in entries)))
            digests.insert(0 if self.files.entries else 1, whole)
        return [f"{self.tokens} tokens, digest {digest[:16]}" for digest in digests]

    def describe(self) -> str:
        facts = [f"{self.tokens:,} tokens", f"{self.sequences:,} sequences"]
        if self.cut < self.tokens:
            facts.insert(1, f"{self.tokens - self.cut:,} of them held out")
        if self.is_chat:
            facts[-1] += " of conversations"
            facts += self._chat_facts()
        elif self._token_files[0].sidecars:
            start = self.first_tokens()
            facts.append(f"{(start >= 0).mean():.1%} targets among the first {len(start):,} tokens, by their mask")
        elif self.is_text:
            facts += ignored_prompt_note(self.column)
        if len(self.files.found.paths) > 1:
            facts.append(f"{len(self.files.found.paths):,} files")
        if self.files.entries:
            facts.append(f"{sum(entry.documents for entry in self.files.entries):,} documents")
        if empty_rows := sum(entry.empty_rows for entry in self.files.entries):
            facts.append(f"{empty_rows:,} {'rows without a target' if self.is_chat else 'empty rows'} skipped")
        facts += self.files.found.left_out()
        if self.files.legacy_names:
            facts.append(
                f"and as when this run began, {len(self.files.legacy_names):,} files that a new run would leave out, "
                f"such as {self.files.legacy_names[0]}"
            )
        return ", ".join(facts)

    def _chat_facts(self) -> list[str]:
        assert self._spans is not None
        entries = self.files.known_entries
        dropped: Counter[str] = Counter()
        for entry in entries:
            dropped.update(entry.dropped)
        facts = describe_chat_stats(self._spans, self._counts, self._seq_len, dropped)
        if any(entry.tokens and entry.dropped is None for entry in entries):
            facts.append("by the rules of an earlier release, which leave out tools and some thoughts")
        return facts


class CorpusReader:
    """A CorpusReader is the `SequenceReader` of a corpus. It computes each sequence's index, and keeps no state."""

    def __init__(self, corpus: Corpus, segment: MixSegment, index: int) -> None:
        self.cursors: Cursors = {}
        self._corpus = corpus
        self._item_after = partial(segment.item_of, index, sequences=corpus.sequences)

    def request(self, position: int, taken: int) -> Callable[[], np.ndarray]:
        return partial(self._corpus.sequence, self._item_after(taken))

    def read_with_files(self, position: int, taken: int) -> tuple[np.ndarray, list[str]]:
        item = self._item_after(taken)
        return self._corpus.sequence(item), self._corpus.files_of(item)

    def epochs(self, taken: int, cursors: Cursors) -> float:
        return taken / self._corpus.sequences

    def close(self) -> None:
        """Do nothing, because a corpus keeps no file open."""


def holdout_of(identity: str) -> float:
    """Return the share that was held out of the corpus with that fingerprint."""
    return float(identity.partition(HOLDOUT_SUFFIX)[2] or 0)
