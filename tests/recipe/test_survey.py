"""A sample of each format must give the length that tokenizing all of it does."""

import gzip
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from support.corpora import BYTES, chat_tokenizer, conversations, jsonl, prose

from torchtitan_mini.config.schema import Source
from torchtitan_mini.data import Catalog, load_tokenizer
from torchtitan_mini.recipe import survey as module

TEXTS = [prose(100 + 97 * n % 300, n) for n in range(1500)]
TABLE = pa.table({"id": [str(n) * 99 for n in range(len(TEXTS))], "text": TEXTS})


def write_arrow(path):
    with pa.ipc.new_stream(str(path), TABLE.schema) as writer:
        writer.write_table(TABLE, max_chunksize=100)


def write_many(path):
    path.mkdir()
    for number, text in enumerate(TEXTS[:400]):
        (path / f"{number}.txt").write_text(text, encoding="utf-8")


WRITERS = {
    "a.txt": lambda path: path.write_text("".join(TEXTS), encoding="utf-8"),
    "a.jsonl": lambda path: path.write_text(jsonl(TEXTS)),
    "a.jsonl.gz": lambda path: path.write_bytes(gzip.compress(jsonl(TEXTS).encode(), 1)),
    "a.json": lambda path: path.write_text(json.dumps([{"text": text} for text in TEXTS])),
    "a.parquet": lambda path: parquet.write_table(TABLE, path),
    "a.arrow": write_arrow,
    "a.npy": lambda path: np.save(path, np.frombuffer("".join(TEXTS).encode(), np.uint8)),
    "many": write_many,
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_sample_gives_the_length_of_the_whole(name, monkeypatch):
    monkeypatch.setattr(module, "READ_LIMIT", 300_000)
    WRITERS[name](Path(name))
    source = Source(dataset_path=name)
    sample = module.survey(source)
    assert sum(map(module.characters_in, sample.rows)) < 330_000
    assert sample.tokenized(BYTES).tokens == pytest.approx(Catalog(BYTES, 257).open(source, "training", 8).tokens, 0.1)


def test_conversations_count_with_their_template_and_padding(tmp_path):
    tokenizer = load_tokenizer(chat_tokenizer(tmp_path / "tokenizer"))
    Path("chat.jsonl").write_text(jsonl(conversations(300), "messages"))
    source = Source(dataset_path="chat.jsonl")
    sequences = Catalog(tokenizer, tokenizer.vocab_size).open(source, "training", 128).sequences
    assert module.survey(source).tokenized(tokenizer).with_padding(128) == pytest.approx(128 * sequences, rel=0.1)
