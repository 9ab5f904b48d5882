"""A hub data set, read through `datasets` as it is needed, one shard at a time.

Of `datasets` this takes only the rows of a shard, in order. Its shuffling and its saved states are not used, because
they depend on the number of ranks and lose rows on a resume.
"""

import logging
import os
import threading
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from torchtitan_mini.config.schema import Source
from torchtitan_mini.data.cache import digest_of
from torchtitan_mini.data.corpus import check_ids, check_length
from torchtitan_mini.data.documents import checked_text, missing_column
from torchtitan_mini.data.packing import pack, split_document
from torchtitan_mini.data.sources import NAMED_STREAMS
from torchtitan_mini.data.tokenizer_files import first_line
from torchtitan_mini.data.tokenizers import Tokenizer
from torchtitan_mini.errors import UserError

logger = logging.getLogger(__name__)

RETRY_PAUSES_SECONDS = (1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0, 60.0)
ROWS_A_READ = 100


class Stream:
    def __init__(
        self, source: Source, section: str, tokenizer: Tokenizer | None, vocab_size: int, seq_len: int
    ) -> None:
        if tokenizer is None:
            raise UserError(f"{section}.dataset: {source.dataset} is text, and needs model.tokenizer_path")
        self.name, self.seq_len = source.dataset, seq_len
        self.where = f"{section}.dataset: {source.dataset}"
        self.closed = threading.Event()
        self._column, self._tokenizer, self._vocab_size = source.text_column, tokenizer, vocab_size
        repository, config, split = NAMED_STREAMS.get(source.dataset, (source.dataset, None, "train"))
        self._load(repository, source.dataset_config or config, source.dataset_split or split)

    def _load(self, repository: str, config: str | None, split: str) -> None:
        import datasets

        datasets.disable_progress_bars()
        try:
            builder = datasets.load_dataset_builder(repository, config)
            self._dataset = builder.as_streaming_dataset(split)
        except Exception as error:
            raise UserError(
                f"{self.where} cannot be opened ({' '.join(str(error).split())}). If it is gated, accept its terms on "
                f"its hub page, then log in with `hf auth login` or set HF_TOKEN. Local files go in dataset_path."
            ) from error
        self.shards: int = self._dataset.num_shards
        # The addresses name a revision, which an edit of the data set's README would change.
        files = [os.path.basename(file) for file in builder.config.data_files[split]]
        self._digest = digest_of(None if os.path.isdir(repository) else repository, config, split, files, self._column)

    def check_start(self) -> None:
        """Reads one sequence, so that a wrong column or an empty split shows before any model is built."""
        tokens = 0
        for text in (text for shard in range(self.shards) for text in self.rows(shard)):
            tokens += len(self.tokenize([text]))
            if tokens > self.seq_len:
                break
        check_length(tokens, self.seq_len, self.where)

    def rows(self, shard: int, start: int = 0) -> Iterator[str]:
        """The text of each row from `start` on. After a network error the shard is read again up to that row."""
        pauses = iter(RETRY_PAUSES_SECONDS)
        while True:
            try:
                for text in islice(self._read(shard), start, None):
                    yield checked_text(text, self._column, self.where)
                    start, pauses = start + 1, iter(RETRY_PAUSES_SECONDS)
                return
            except UserError:
                raise
            except Exception as error:
                pause = next(pauses, None) if _may_pass(error) else None
                if pause is None:
                    raise UserError(f"{self.where}: shard {shard} cannot be read ({first_line(error)})") from error
                logger.warning("%s: %s. Trying shard %d again in %g s", self.name, first_line(error), shard, pause)
                self.closed.wait(pause)

    def _read(self, shard: int) -> Iterator[Any]:
        self._stop_if_closed()
        for table in self._dataset.shard(self.shards, shard).with_format("arrow").iter(ROWS_A_READ):
            self._stop_if_closed()
            if self._column not in table.column_names:
                raise missing_column(self.where, self._column, table.column_names)
            yield from table[self._column].to_pylist()

    def _stop_if_closed(self) -> None:
        if self.closed.is_set():
            raise UserError(f"{self.where} is closed")

    def tokenize(self, texts: list[str]) -> np.ndarray:
        pieces = (piece for text in texts if text for piece in split_document(text, self._tokenizer))
        tokens = pack(pieces, self._tokenizer)
        check_ids(0, int(tokens.max(initial=0)), self._vocab_size, f"{self.where}, tokenized,")
        return tokens

    def identity(self) -> str:
        return f"a stream of {self.shards} shards, digest {self._digest[:16]}"

    def describe(self) -> str:
        return f"{self.name}: a stream of {self.shards:,} shards"


def _may_pass(error: Exception) -> bool:
    """The HTTP libraries share no base class, so this names what a second try cannot cure."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status is not None:
        return status >= 500 or status in (408, 429)
    return not isinstance(error, ValueError | TypeError | LookupError | FileNotFoundError | PermissionError)
