"""This module has corpora and plain reference loops for the data tests."""

import gzip
import io
import json
import os
import random
import struct
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from torchtitan_mini.config.schema import Source, TrainingConfig
from torchtitan_mini.data import Catalog, TrainingData, ValidationData, load_tokenizer, merge_states

ROOT = Path(__file__).parents[2]
BYTES = load_tokenizer("bytes")
EOS = 256
CODE = "def f(x):\n\tif x:\n        return  'é 🦩'\n\n\n    # done \n"
CHATML = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
WORDS = [
    "the",
    "a",
    "model",
    "reads",
    "tokens",
    "naïve",
    "über",
    "of",
    "rank",
    "2024",
    "1234567",
    "it's",
    "(x)",
    "end.",
]


def prose(words: int, seed: int = 0) -> str:
    draw = random.Random(seed)
    return "".join(draw.choice(WORDS) + draw.choice([" "] * 12 + ["\n", "\n\n", "  ", "\n    "]) for _ in range(words))


def conversations(count: int) -> list[list[dict[str, str]]]:
    """Return conversations of one or two exchanges, and of many lengths."""
    roles = ("user", "assistant")
    return [
        [
            {"role": roles[turn % 2], "content": prose(1 + (n * 5 + turn) % 9, 9 * n + turn)}
            for turn in range(2 + n % 2 * 2)
        ]
        for n in range(count)
    ]


def chat_tokenizer(folder: Path, template: str | None = CHATML, adds_bos: bool = False) -> str:
    """Save a tokenizer that splits digits, as SmolLM2's does.

    Its special ids 0 to 3 are start, end, user and the end of a text.
    """
    import tokenizers

    bpe = tokenizers.ByteLevelBPETokenizer()
    steps = tokenizers.pre_tokenizers
    special = ["<|start|>", "<|end|>", "<|user|>", "<|endoftext|>"]
    bpe.train_from_iterator([prose(2000)], vocab_size=320, special_tokens=special, show_progress=False)
    bpe.pre_tokenizer = steps.Sequence([steps.Digits(individual_digits=True), bpe.pre_tokenizer])
    if adds_bos:
        bpe.post_processor = tokenizers.processors.TemplateProcessing("<|start|> $A", None, [("<|start|>", 0)])
    folder.mkdir()
    bpe.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<|start|>", "eos_token": "<|end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return str(folder)


def jsonl(texts, column="text") -> str:
    return "".join(json.dumps({column: text}) + "\n" for text in texts)


def npy(*arrays) -> bytes:
    file = io.BytesIO()
    for array in arrays:
        np.save(file, array)
    return file.getvalue()


def write_files(folder, files):
    """Write each content under its relative path, and return the folder."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def byte_tokens(texts) -> list[int]:
    return [token for text in texts for token in [*text.encode(), EOS]]


def plain_sequences(tokens, seq_len) -> list[list[int]]:
    return [list(tokens[i * seq_len : (i + 1) * seq_len + 1]) for i in range((len(tokens) - 1) // seq_len)]


def read_tokens(path, tokenizer=BYTES, **keys) -> list[int]:
    """Return every token of a local source, read as sequences of length 1."""
    source = Source(dataset_path=str(path), **keys)
    data = ValidationData(source, Catalog(tokenizer, tokenizer.vocab_size), seq_len=1, max_sequences=None)
    pairs = np.concatenate(list(data.batches(1000)))
    return [int(pairs[0, 0]), *pairs[:, 1].tolist()]


def open_data(batch=1, vocab_size=257, tokenizer=BYTES, rank=0, degree=1, state=None, catalog=None, **keys):
    training = TrainingConfig(**keys)
    return closing(
        TrainingData(
            training,
            catalog or Catalog(tokenizer, vocab_size),
            global_batch_size=batch,
            dp_rank=rank,
            dp_degree=degree,
            state=state,
        )
    )


def write_megatron(prefix, documents, dtype="<u2"):
    lengths = np.array([len(document) for document in documents], "<i4")
    code = {"<u2": 8, "<i4": 4, "<i8": 5}[dtype]
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(lengths) + 1)
    starts = np.arange(len(lengths) + 1, dtype="<i8")
    Path(f"{prefix}.idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + starts.tobytes())
    np.concatenate(documents).astype(dtype).tofile(f"{prefix}.bin")


def run_steps(steps, batch, degree=1, **keys):
    """Return each step's sorted rows from all ranks, and the state after them as a checkpoint would give it back."""
    with ExitStack() as stack:
        ranks = [stack.enter_context(open_data(batch, rank=rank, degree=degree, **keys)) for rank in range(degree)]
        batches = []
        for _ in range(steps):
            parts = [data.next_batch() for data in ranks]
            assert all(
                part.dtype == np.int64 and part.shape == (batch // degree, keys["seq_len"] + 1) for part in parts
            )
            batches.append(sorted(np.concatenate(parts).tolist()))
        return batches, json.loads(json.dumps(merge_states([data.state() for data in ranks])))


def write_c4(folder: Path, shards: int, rows: int, words: int = 0) -> dict[str, list[str]]:
    """Write a data set that is laid out as allenai/c4 is. Return the texts of each split, which are all different."""
    (folder / "en").mkdir(parents=True)
    (folder / "README.md").write_text(
        "---\nconfigs:\n- config_name: en\n  default: true\n  data_files:\n"
        "  - split: train\n    path: en/c4-train.*.json.gz\n"
        "  - split: validation\n    path: en/c4-validation.*.json.gz\n---\n"
    )
    texts = {"train": [], "validation": []}
    for split, count in (("train", shards), ("validation", 2)):
        for shard in range(count):
            own = [f"{split[0]}{shard}.{row}{'+' * (row % 5)}{prose(words, shard * rows + row)}" for row in range(rows)]
            lines = (json.dumps({"text": text, "timestamp": "2019-04-25T12:57:54Z", "url": "u"}) + "\n" for text in own)
            path = folder / "en" / f"c4-{split}.{shard:05d}-of-{count:05d}.json.gz"
            path.write_bytes(gzip.compress("".join(lines).encode()))
            texts[split] += own
    return texts


def start_python(code: str, *arguments, **environment) -> subprocess.Popen:
    path = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
    return subprocess.Popen(
        [sys.executable, "-c", code, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": path} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process: subprocess.Popen) -> tuple[str, str]:
    try:
        out, err = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return out, err
