"""This module finds held-out data that is also trained on. It compares files by content, not by name."""

import filecmp
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from torchtitan_mini.data.readers.rows import DEFAULT_COLUMN
from torchtitan_mini.data.sequences import ids_of
from torchtitan_mini.data.sources.base import TokenSource
from torchtitan_mini.data.sources.corpus import Corpus
from torchtitan_mini.data.sources.corpus_files import MIN_DUPLICATE_TOKENS, FileSpan
from torchtitan_mini.data.sources.stream import Stream

# A few short files, such as licences, are often equal by chance. They matter only as a share of a small set.
MIN_DUPLICATE_SHARE = 0.01
SAMPLES = 16
SAMPLE_TOKENS = 1 << 12


class Overlap(NamedTuple):
    """An Overlap names a held-out file or source, and a trained one with the same content."""

    held: str
    trained: str


def find_overlap(held: TokenSource, trained: TokenSource, is_holdout: bool) -> Overlap | None:
    """Compare a validation set, or else a source's holdout, with the part of a source that is trained on."""
    if isinstance(held, Corpus) and isinstance(trained, Corpus):
        return _overlap_of_tokens(held, held.cut if is_holdout else 0, trained)
    if held.identities == trained.identities:
        return Overlap(held.name, trained.name)
    # One config may name the column of conversations that the other finds by itself.
    may_be_same_column = held.is_chat and trained.is_chat and DEFAULT_COLUMN in (held.column, trained.column)
    return _overlap_of_files(held, trained, is_holdout) if held.column == trained.column or may_be_same_column else None


def _overlap_of_tokens(held: Corpus, first_held: int, trained: Corpus) -> Overlap | None:
    # The same tokens may be cut into other files.
    if first_held < trained.cut and not set(held.whole_identities).isdisjoint(trained.whole_identities):
        return Overlap(held.name, trained.name)
    threshold = min(MIN_DUPLICATE_TOKENS, MIN_DUPLICATE_SHARE * (held.tokens - first_held))
    shared = 0
    for own, other in _likely_copies(held, first_held, trained):
        # Count only the part of the file that is held out in one corpus and trained on in the other.
        tokens = min(trained.cut - other.start, own.length) - max(first_held - own.start, 0)
        if tokens > 0 and _have_same_tokens(held, own, trained, other):
            shared += tokens
            if shared >= threshold:
                return Overlap(own.file, other.file)
    return None


def _likely_copies(held: Corpus, first_held: int, trained: Corpus) -> Iterator[tuple[FileSpan, FileSpan]]:
    """Pair each held-out file with the first trained one that has its length and its hash, or else its first tokens."""
    own_spans = [span for span in held.files.spans() if span.length and span.start + span.length > first_held]
    lengths = {span.length for span in own_spans}
    other_spans = [span for span in trained.files.spans() if span.length in lengths and span.start < trained.cut]
    by_hash = all(span.sha256 for span in own_spans + other_spans)

    def key(corpus: Corpus, span: FileSpan) -> tuple[int, str | None]:
        return span.length, span.sha256 if by_hash else corpus.digest_of_start(span)

    others = defaultdict(list)
    for span in other_spans:
        others[key(trained, span)].append(span)
    other_lengths = {span.length for span in other_spans}
    for own in own_spans:
        if own.length in other_lengths:
            copies = others[key(held, own)]
            yield from ((own, other) for other in (copies[:1] if by_hash else copies))


def _have_same_tokens(held: Corpus, own: FileSpan, trained: Corpus, other: FileSpan) -> bool:
    if own.sha256 and other.sha256:
        return own.sha256 == other.sha256
    for offset in range(0, own.length, max(SAMPLE_TOKENS, own.length // SAMPLES)):
        count = min(SAMPLE_TOKENS, own.length - offset)
        own_ids = ids_of(held.read(own.start + offset, count))
        if not np.array_equal(own_ids, ids_of(trained.read(other.start + offset, count))):
            return False
    return True


def _overlap_of_files(held: TokenSource, trained: TokenSource, is_holdout: bool) -> Overlap | None:
    """Compare files by their bytes, since a stream has no tokens yet. Hub shards match by name and size."""
    by_size = defaultdict(list)
    for file, size in _text_files(trained, held_out_only=False):
        by_size[size].append(file)
    for file, size in _text_files(held, held_out_only=is_holdout):
        for other in by_size[size] if size else []:
            if isinstance(file, Path) and isinstance(other, Path):
                is_same = filecmp.cmp(file, other, shallow=False)
            else:
                is_same = Path(file).name == Path(other).name
            if is_same:
                return Overlap(str(file), str(other))
    return None


def _text_files(source: TokenSource, held_out_only: bool) -> list[tuple[Path | str, int]]:
    """Return each text file with its size. A local file is a Path, and a file on the hub is a string."""
    if isinstance(source, Corpus):
        if not source.is_text or not source.files.found.sizes:
            return []
        files = zip(source.files.found.paths, source.files.found.sizes, source.files.spans(), strict=True)
        return [
            (path, size) for path, size, span in files if not held_out_only or span.start + span.length > source.cut
        ]
    assert isinstance(source, Stream)
    listing = source.listing
    if not listing.has_sizes:
        return []
    paths = [f"{listing.repository}/{file}" for file in listing.files]
    return [(path if listing.revision else Path(path), size) for path, size in zip(paths, listing.sizes, strict=True)]
