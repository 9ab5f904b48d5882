"""Opens a job's sources. A corpus is read, and a stream is listed, only once."""

from dataclasses import dataclass, field

from torchtitan_mini.config.schema import Source
from torchtitan_mini.data.corpus import Corpus
from torchtitan_mini.data.listing import Listings
from torchtitan_mini.data.sources import is_stream
from torchtitan_mini.data.stream import Stream
from torchtitan_mini.data.tokenizers import Tokenizer


@dataclass
class Catalog:
    tokenizer: Tokenizer | None
    vocab_size: int
    document_end: int | None = None
    """The token by which the model masks documents, if it does."""
    holdout: float = 0.0
    """The last share of each local training source, which is not trained on."""
    listings: Listings = field(default_factory=Listings)
    corpora: dict[tuple[object, ...], Corpus] = field(default_factory=dict)

    def open(self, source: Source, section: str, seq_len: int, by_first_rules: bool = False) -> Corpus | Stream:
        shared = source, section, self.tokenizer, self.vocab_size, seq_len, self.document_end
        if is_stream(source):
            return Stream(*shared, self.listings)
        if (key := (source, section, seq_len, by_first_rules)) not in self.corpora:
            self.corpora[key] = Corpus(*shared, by_first_rules, self.holdout * section.startswith("training"))
        return self.corpora[key]
