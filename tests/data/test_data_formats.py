"""The formats that labs have, and the ordinary files that could be misread in silence."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from support.corpora import (
    BYTES,
    CODE,
    byte_tokens,
    jsonl,
    npy,
    open_data,
    prose,
    read_tokens,
    run_steps,
    write_files,
    write_megatron,
)

from torchtitan_mini.cli import tokenize
from torchtitan_mini.config.schema import Source
from torchtitan_mini.data import Catalog, source_problems
from torchtitan_mini.data.cache import packing, texts
from torchtitan_mini.data.legacy import FIRST_RULES
from torchtitan_mini.data.readers import arrow_rows, long_rows, tables
from torchtitan_mini.data.readers.documents import read_documents
from torchtitan_mini.data.sources.token_files import TokenFile
from torchtitan_mini.utils.errors import UserError

TEXTS = [CODE, 'a "quoted"\tword', *(prose(8, seed) for seed in range(20))]
DOCUMENTS, TOKENS = [byte_tokens([text]) for text in TEXTS], byte_tokens(TEXTS)
LINES = jsonl(TEXTS).encode()
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"


def llmc(tokens, magic=20240520, version=1, dtype="<u2"):
    return np.array([magic, version, len(tokens), *[0] * 253], "<i4").tobytes() + np.array(tokens, dtype).tobytes()


def arrow_stream(rows):
    file, table = io.BytesIO(), pyarrow.table({"text": rows})
    with pyarrow.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table, max_chunksize=5)
    return file.getvalue()


def table_file(write, rows, **options):
    file = io.BytesIO()
    write(pyarrow.table({"text": rows}), file, **options)
    return file.getvalue()


def joined(write, **options):
    """Two tables of one shape, so that the second's footer fits the first."""
    return b"".join(table_file(write, [row] * 3, **options) for row in "ab")


def tsv(rows):
    text = io.StringIO()
    csv.writer(text, delimiter="\t").writerows([("id", "text"), *enumerate(rows)])
    return text.getvalue().encode()


def long_window_zstd(content):
    parameters = zstandard.ZstdCompressionParameters(window_log=31, enable_ldm=False)
    # The size is not told, as from a pipe, so that the frame asks for the whole window.
    packer = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    packed = packer.compress(content) + packer.flush()
    assert zstandard.get_frame_parameters(packed).window_size == 2**31
    return packed


def refusal(path, **keys):
    with pytest.raises(UserError, match=r"^training\.dataset_path: ") as refused:
        open_data(dataset_path=str(path), seq_len=4, **keys)
    return str(refused.value)


@pytest.mark.slow
def test_the_same_tokens_in_every_format_give_the_same_run(tmp_path):
    import datasets

    raw = {dtype: np.array(TOKENS, dtype).tobytes() for dtype in ("uint16", "uint32", "int32")}
    files = {"clean.jsonl": LINES, "ndjson/a.ndjson": LINES, "tsv/a.tsv": tsv(TEXTS), "a.arrow": arrow_stream(TEXTS)}
    files |= {"llmc/0.bin": llmc(TOKENS[:99]), "llmc/1.bin": llmc(TOKENS[99:], 20240801, 7, "<u4")}
    files |= {"nano/train.bin": raw["uint16"], "nano/input.txt": b"its text", "ids.raw": raw["int32"]}
    files |= {"olmo/part-0.npy": raw["uint32"], "olmo/part-0.csv.gz": gzip.compress(b"0,9,id")}
    files |= {"megatron/merges.txt": b"a b", "megatron/a_train_indexmap_9ns_shuffle_idx.npy": npy(np.arange(9))}
    files |= {"long.jsonl.zst": long_window_zstd(LINES)}
    files |= {"padded.jsonl.xz": lzma.compress(LINES[:99]) + bytes(20_000) + lzma.compress(LINES[99:]) + bytes(4)}
    files |= {"indexed.parquet": table_file(pyarrow.parquet.write_table, TEXTS, write_page_index=True)}
    write_files(tmp_path, files)
    write_megatron(tmp_path / "megatron" / "a.v1_text_document", DOCUMENTS[:9])
    write_megatron(tmp_path / "megatron" / "b", DOCUMENTS[9:], "<i4")
    write_megatron(tmp_path / "whole.v1", DOCUMENTS, "<i8")
    pyarrow.feather.write_feather(pyarrow.table({"text": TEXTS}), tmp_path / "feather.arrow")
    table = datasets.Dataset.from_dict({"text": TEXTS})
    table.save_to_disk(tmp_path / "saved", num_shards=3)
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"text": "a cached table beside the data"})
    datasets.DatasetDict(test=table.select([0]), train=table).save_to_disk(tmp_path / "splits")

    plain = ["ndjson", "tsv", "a.arrow", "feather.arrow", "llmc", "megatron", "saved", "splits"]
    plain += ["whole.v1", "whole.v1.bin", "whole.v1.idx", "whole.*", "indexed.parquet"]
    plain += ["saved/*.arrow", "saved/*", "splits/**"]
    cases = dict.fromkeys([*plain, "long.jsonl.zst", "padded.jsonl.xz"])
    expected, state = run_steps(40, 3, dataset_path=str(tmp_path / "clean.jsonl"), seq_len=16)
    for name, dtype in (cases | {"nano": "uint16", "olmo": "uint32", "ids.raw": "int32"}).items():
        keys = {"dataset_path": str(tmp_path / name), "token_dtype": dtype}
        assert source_problems(Source(**keys), "training") == []
        assert run_steps(40, 3, seq_len=16, **keys)[0] == expected, name
    run_steps(1, 3, dataset_path=str(tmp_path / "megatron"), seq_len=16, state=state)
    assert read_tokens(tmp_path / "splits", dataset_split="train") == TOKENS
    assert read_tokens(tmp_path / "splits") == DOCUMENTS[0]
    next((tmp_path / "saved").glob("data-00001*")).unlink()
    assert "data-00001-of-00003.arrow: No such file" in refusal(tmp_path / "saved")
    (tmp_path / "saved" / "state.json").unlink()  # These two are written last.
    (tmp_path / "saved" / "dataset_info.json").unlink()
    assert "data-00001-of-00003.arrow is missing" in refusal(tmp_path / "saved")


def test_a_folder_is_read_in_all_its_formats_but_for_a_stray_binary(tmp_path):
    write_files(tmp_path, {"a.jsonl": jsonl("a").encode(), "b.tsv": b"text\nb\n", "c.ndjson": jsonl("c").encode()})
    (tmp_path / "weights.bin").write_bytes(b"no tokens")
    assert read_tokens(tmp_path) == read_tokens(tmp_path / "[a-c].*") == byte_tokens("abc")


def damaged_second(compress):
    return compress(LINES[:200]) + b"?" + compress(LINES[200:])[1:]


WRONG = {
    "bz2": ("a.jsonl.bz2", damaged_second(bz2.compress), "cannot be read"),
    "xz": ("a.txt.xz", damaged_second(lzma.compress), "cannot be read"),
    "zst": ("a.txt.zst", damaged_second(zstandard.compress), "cannot be read"),
    "gz": ("a.txt.gz", damaged_second(gzip.compress), "cannot be read"),
    **{f"empty{end}": (f"a{end}", b"", "has 0 bytes") for end in (".txt.gz", ".json.zst", ".csv.xz", ".parquet")},
    **{f"lfs{end}": (f"a{end}", LFS, "Git LFS pointer") for end in (".txt", ".csv", ".json.gz", ".parquet")},
    "utf-16-le": ("a.txt", "plain text".encode("utf-16-le"), "UTF-16"),
    "utf-16-cyrillic": ("a.txt", "это просто текст из шести слов".encode("utf-16-be"), "UTF-16"),
    "utf-16-jsonl": ("a.jsonl", jsonl("ab").encode("utf-16-le"), "UTF-16"),
    "utf-32-csv": ("a.csv", "text\na\n".encode("utf-32-le"), "UTF-16"),
    "zeroed": ("a.txt", b"a start" * 999 + bytes(4096), "zero bytes"),
    "lacking": ("a.jsonl", (jsonl("a") + jsonl("bcdef", "content")).encode(), "5 of 6 rows have nothing"),
    "lacking-csv": ("a.csv", b"text,content\na,\n" + b",b\n" * 5, "5 of 6 rows have nothing"),
    "lacking-arrow": ("a.arrow", arrow_stream(["a", *[None] * 5]), "5 of 6 rows have nothing"),
    "merged-tsv": ("a.tsv", b'id\ttext\n1\t"It was\n2\tall of 5"\n', "line 2: a quote opens here"),
    "merged-csv": ("a.csv", b'id\ttext\n0\ta\n1\t"It was\n2\tb\n3\tall of 5"\n', "line 3: a quote opens here"),
    "merged-beside-a-short-row": (
        "a.tsv",
        b'id\ttext\tu\n0\ta\n1\t"It\tu\n2\t5"\tu\n3\t"b\tu\n4\tc"\n',
        "line 3: a quote",
    ),
    "merged-over-a-short-row": ("a.tsv", b'id\ttext\n1\t"It was\n2\n3\tb\n4\tall of 5"\n', "line 2: a quote"),
    "cut-inside-quotes": ("a.tsv", b'id\ttext\n1\t"Two\nlin', "line 2: a quote"),
    "cut-between-columns": ("a.tsv", b"text\turl\nwhole\tu\nhal", "line 3: malformed CSV (it ends in the middle"),
    "cut-before-the-text": ("a.csv", b"id,text\n1,a\n2", "cut short"),
    "two-text-columns": ("a.csv", b"text,text\na,b\n", "2 columns named 'text'"),
    "joined-arrow-streams": ("a.arrow", arrow_stream(TEXTS[:5]) + arrow_stream(TEXTS[5:]), "several files joined"),
    "joined-arrow-files": ("a.arrow", joined(pyarrow.feather.write_feather), "several files joined"),
    "joined-parquet": ("a.parquet", joined(pyarrow.parquet.write_table), "several files joined"),
    "joined-indexed": ("a.parquet", joined(pyarrow.parquet.write_table, write_page_index=True), "several files joined"),
    "arrow-cut-at-a-batch": ("a.arrow", arrow_stream(TEXTS)[:-8], "cut short"),
}


@pytest.mark.parametrize("case", WRONG)
def test_a_bad_file_among_good_ones_is_refused_by_name(tmp_path, case):
    name, content, cause = WRONG[case]
    write_files(tmp_path, {name: content, "good.jsonl": LINES})
    message = refusal(tmp_path / "*")
    assert name in message and cause in message


WRONG_TOKENS = {
    "two-arrays": ("a.npy", npy(np.arange(9), np.arange(9)), None, "a second array"),
    "cut-npy": ("a.npy", npy(np.arange(9))[:-8], None, "cut short"),
    "raw-npy": ("a.npy", np.arange(9, dtype="u4").tobytes(), None, "set token_dtype"),
    "raw-bin": ("a.bin", np.arange(9, dtype="u2").tobytes(), None, "set token_dtype"),
    "odd-size": ("a.bin", bytes(19), "uint16", "cut short"),
    "too-narrow": ("a.bin", np.array(TOKENS, "u4").tobytes(), "uint16", "wider than token_dtype"),
    "too-wide": ("a.bin", np.array(TOKENS[:20], "u2").tobytes(), "uint32", "holds token id"),
    "contradiction": ("a.bin", llmc(TOKENS), "uint32", "says that it holds uint16"),
    "cut-llmc": ("a.bin", llmc(TOKENS)[:-2], None, "cut short"),
    "doubled-llmc": ("a.bin", llmc(TOKENS) * 2, None, "a second array"),
    "llmc-hellaswag": ("a.bin", llmc(TOKENS, 20240522), "uint16", "not a token file"),
    "mask": ("a.npy", (np.arange(2000) % 90 > 40).tobytes(), "uint16", "like a mask"),
    "zip": ("a.bin", b"PK\3\4" + bytes(60), "uint16", "is a zip file"),
    "lfs": ("a.bin", LFS + b"\n", "uint16", "Git LFS pointer"),
    "text": ("a.txt", b"some text!", "uint16", "token_dtype"),
}


@pytest.mark.parametrize("case", WRONG_TOKENS)
def test_a_bad_token_file_is_refused_by_name(tmp_path, case):
    name, content, dtype, cause = WRONG_TOKENS[case]
    path = write_files(tmp_path, {name: content}) / name
    [message] = source_problems(Source(dataset_path=str(path), token_dtype=dtype), "") or [
        refusal(path, token_dtype=dtype)
    ]
    assert name in message and cause in message


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("b.bin", lambda content: content[:-2], "b.bin has .* cut short"),
        ("b.bin", lambda content: content * 2, "b.bin has .* more after"),
        ("b.bin", None, "b.bin: No such file"),
        ("b.idx", None, "b.bin has no numpy or llm.c header"),
        ("b.idx", lambda content: content[:-8], "b.idx has .* bytes"),
        ("b.idx", lambda content: content[:34] + bytes(4) + content[38:], "b.idx is damaged"),
        ("b.idx", lambda content: LFS, "b.idx is a Git LFS pointer"),
        ("c.jsonl", lambda content: LINES, "both text and tokens"),
    ],
)
def test_a_bad_megatron_pair_is_refused_by_name(tmp_path, name, change, cause):
    for prefix in "ab":
        write_megatron(tmp_path / prefix, DOCUMENTS)
    (path := tmp_path / name).touch()
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(UserError, match=cause):
        read_tokens(tmp_path)


@pytest.mark.parametrize("index", [LFS, b"", bytes(99), b"TNTIDX\0\0" + bytes(99)], ids=["lfs", "empty", "zero", "old"])
def test_an_unreadable_index_never_leaves_a_readme_to_be_trained_on(tmp_path, index):
    write_files(tmp_path, {"a.idx": index, "README.txt": b"about the data"})
    assert "found no data file" in refusal(tmp_path)
    write_files(tmp_path, {"a.bin": np.array(TOKENS, "u2").tobytes()})
    assert "a.idx" in refusal(tmp_path)
    assert "a.idx" in refusal(tmp_path / "a")


@pytest.mark.parametrize("ids", [[60_000, 308, 17, 42], [1] * 64, [257] * 64 + [2]], ids=["date", "ones", "257"])
def test_ids_that_only_resemble_a_header_or_a_mask_are_read(tmp_path, ids):
    file = TokenFile(write_files(tmp_path, {"a.bin": np.array(ids, "<u2").tobytes()}) / "a.bin", "uint16")
    assert file.read(0, file.length).tolist() == ids


@pytest.mark.parametrize("content", ["text,id\na,1\nb,2", "text,id\na,1\nb\n", "text,id\na\nb", "text\na\nb"])
def test_a_last_row_that_shows_no_cut_is_read(tmp_path, content):
    assert read_tokens(write_files(tmp_path, {"a.csv": content.encode()})) == byte_tokens("ab")


@pytest.mark.parametrize("name", ["a.tsv", "a.csv"])
@pytest.mark.parametrize(
    "rows", [['"Hi," she said', "plain"], ['"All of it"', 'a 5" nail'], ['"Never closed', "b", "c"], ['"a', '"b', 'c"']]
)
@pytest.mark.parametrize("uneven_row", ["", "9\n", "9\t\t\n"])
def test_bare_quotes_between_tabs_are_text(tmp_path, name, rows, uneven_row):
    lines = "".join(f"{number}\t{row}\n" for number, row in enumerate(rows))
    (tmp_path / name).write_text(f"id\ttext\n{uneven_row}{lines}")
    assert read_tokens(tmp_path / name) == byte_tokens(rows)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.lists(st.text('a"\t\n', min_size=1, max_size=6), min_size=1, max_size=4))
def test_a_table_that_csv_wrote_with_tabs_gives_its_rows_or_a_question(rows):
    def read(rows):
        return list(read_documents(Path("a.tsv"), io.BytesIO(tsv(rows)), "text"))

    assert read([*rows, "two\nlines"]) == [*rows, "two\nlines"]
    try:
        assert read(rows) == rows
    except UserError as error:
        assert "a quote opens here" in str(error)


def test_joined_csv_files_are_each_read_by_their_own_header(tmp_path):
    write_files(tmp_path, {"a.csv": 'id,text\n1,a\nid,text\n2,text\n\ufeff"text","id"\nb,3\n'.encode()})
    assert read_tokens(tmp_path) == byte_tokens(["a", "text", "b"])
    with (tmp_path / "a.csv").open("rb") as raw:
        rows = list(read_documents(tmp_path / "a.csv", raw, "text", FIRST_RULES))
    assert rows == ["a", "text", "text", "id", "3"]


@pytest.mark.parametrize(
    ("spell", "cause"), [(json.dumps, "1 is a conversation"), (repr, "1: column 'messages' holds a")]
)
def test_a_conversation_saved_as_one_text_is_not_taken_for_text(tmp_path, spell, cause):
    row = spell([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}])
    write_files(tmp_path, {"a.jsonl": json.dumps({"messages": row, "text": row}).encode()})
    assert cause in refusal(tmp_path, text_column="messages")
    assert read_tokens(tmp_path) == byte_tokens([row])


def test_a_file_that_is_there_twice_is_refused_or_named(tmp_path, caplog):
    write_files(tmp_path / "packed", {"a.jsonl": LINES, "a.jsonl.gz": gzip.compress(LINES)})
    assert "hold the same text" in refusal(tmp_path / "packed")
    for link in (os.symlink, os.link):
        folder = write_files(tmp_path / link.__name__, {"a.jsonl": LINES})
        link(folder / "a.jsonl", folder / "b.jsonl")
        assert "are one file" in refusal(folder)
    other = write_files(
        tmp_path / "other", {"a.jsonl": jsonl("a").encode(), "a.jsonl.gz": gzip.compress(jsonl("b").encode())}
    )
    assert read_tokens(other) == byte_tokens("ab") and not caplog.text
    read_tokens(write_files(tmp_path / "copied", {"a.jsonl": LINES * 2, "a (1).jsonl": LINES * 2}))
    assert "hold the same text" in caplog.text


def test_a_copy_of_c4s_repository_gives_the_split_that_is_named(tmp_path):
    sizes = {"en/c4-train.00000-of-00001": 100, "en/c4-validation.00000-of-00001": 20, "realnewslike/c4-train.0": 50}
    write_files(
        tmp_path, {f"{name}.json.gz": gzip.compress(jsonl(["a"] * rows).encode()) for name, rows in sizes.items()}
    )
    for path in (tmp_path, tmp_path / "en"):
        assert [len(read_tokens(path, dataset=name)) for name in ("c4", "c4_validation")] == [40, 40]
        assert len(read_tokens(path, dataset="c4", dataset_split="train")) == 200
        assert Catalog(BYTES, 257).open(Source(dataset="c4", dataset_path=str(path)), "training", 4).tokens == 200
    assert Catalog(BYTES, 257).open(Source(dataset_path=str(tmp_path)), "training", 4).tokens == 300


@pytest.mark.parametrize("dump", ["", "outputs/first/"])
def test_a_runs_own_files_are_no_part_of_its_corpus(tmp_path, dump):
    names = ["config.toml", "metrics.jsonl", "metrics.1.jsonl", "profile_traces/iteration_1/rank0_trace.json"]
    names += [f"checkpoint/step-1/{name}" for name in ("manifest.json", ".metadata", "tokenizer/merges.txt")]
    write_files(tmp_path, {"a.jsonl": LINES} | {dump + name: b'{"step": 1}' for name in names})
    assert read_tokens(tmp_path) == read_tokens(tmp_path / "**" / "*.jsonl") == TOKENS


@pytest.mark.parametrize("start", [0, 200])
def test_a_zeroed_cache_entry_is_made_again(tmp_path, token_cache, start):
    read_tokens(write_files(tmp_path, {"a.jsonl": LINES}))
    (entry,) = token_cache.rglob("*.npy")
    entry.write_bytes(entry.read_bytes()[:start].ljust(entry.stat().st_size, b"\0"))
    assert read_tokens(tmp_path) == TOKENS


def test_an_entry_of_the_first_release_stands_only_if_its_file_reads_the_same(tmp_path, token_cache, monkeypatch):
    content = lzma.compress(jsonl("a").encode()) + bytes(4) + lzma.compress(jsonl("b").encode())
    write_files(tmp_path, {"a.jsonl.xz": content, "b.jsonl": LINES})
    with monkeypatch.context() as patch:  # It stopped at the padding.
        patch.setattr(texts, "read_documents", lambda *arguments: read_documents(*arguments[:3], FIRST_RULES))
        assert read_tokens(tmp_path) == byte_tokens("a") + TOKENS
    for record in token_cache.rglob("*.json"):
        record.write_text(json.dumps({k: v for k, v in json.loads(record.read_text()).items() if "file_" not in k}))
    encoded, pack = [], packing.pack
    monkeypatch.setattr(packing, "pack", lambda pieces, *rest: encoded.extend(pieces) or pack(pieces, *rest))
    assert read_tokens(tmp_path) == byte_tokens("ab") + TOKENS
    assert [piece.text for piece in encoded] == ["a", "b"]


def test_small_files_share_token_files_and_stay_the_same_source(tmp_path, token_cache, monkeypatch):
    rows = [f"file {number}" * (number % 3) for number in range(40)]
    corpus = write_files(tmp_path / "corpus", {f"{number:02}.txt": row.encode() for number, row in enumerate(rows)})
    source = Source(dataset_path=str(corpus))
    one_by_one = Catalog(BYTES, 257).open(source, "", 4).identities
    shutil.rmtree(token_cache)
    monkeypatch.setattr(texts, "MIN_FILES_TO_BUNDLE", 10)
    monkeypatch.setattr(texts, "FILES_PER_BUNDLE", 8)
    bundled = Catalog(BYTES, 257).open(source, "", 4)
    assert (bundled.identities, read_tokens(corpus)) == (one_by_one, byte_tokens(filter(None, rows)))
    assert bundled.files_of(1) == [str(corpus / "01.txt"), str(corpus / "02.txt")]
    entries = len(list(token_cache.rglob("*.npy")))
    assert 1 < entries < 12
    (corpus / "20.txt").write_text("edited")
    read_tokens(corpus)
    assert len(list(token_cache.rglob("*.npy"))) == entries + 1
    tokenize.main(["--data", str(corpus), "--tokenizer", "bytes", "--out", str(tmp_path / "out")])
    assert read_tokens(tmp_path / "out") == read_tokens(corpus) and len(list(tmp_path.glob("out/*.npy"))) == entries


json_text = st.text(st.sampled_from('a"\\\n\té🦩u{}'), max_size=60)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    st.dictionaries(st.sampled_from(["text", 'a"']), json_text | st.lists(json_text)), st.booleans(), st.integers(1, 9)
)
def test_a_long_row_is_parsed_as_json_parses_it(row, ensure_ascii, block):
    line = json.dumps(row, ensure_ascii=ensure_ascii)
    rest = io.StringIO(line[1:] + "\nnext\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(long_rows, "BLOCK", block)
        parsed = long_rows.parse_long_row(line[0], rest, "text", io.BytesIO(), 10**6)
        value = parsed.get("text")
        assert ("".join(value) if hasattr(value, "__next__") else value) == row.get("text")
    assert (parsed.keys(), rest.read()) == (row.keys(), "next\n")


@pytest.mark.parametrize("line", ['{"text": "cut', '{"text": "a\\u12"}', '{"text": "a"', '{"text": "a" "b"}'])
def test_a_malformed_long_row_is_refused(tmp_path, monkeypatch, line):
    monkeypatch.setattr(tables, "LONG_ROW_CHARS", 8)
    monkeypatch.setattr(arrow_rows, "LONG_ROW_CHARS", 8)
    assert "line 1: malformed JSON" in refusal(write_files(tmp_path, {"a.jsonl": f"{line}\n{jsonl('b')}".encode()}))


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_python_never_holds_a_huge_row(tmp_path, monkeypatch, name):
    monkeypatch.setattr(tables, "LONG_ROW_CHARS", 1 << 16)
    monkeypatch.setattr(arrow_rows, "LONG_ROW_CHARS", 1 << 16)
    text = "🦩" + "a line of text\n" * 400_000
    (tmp_path / "a.jsonl").write_text(jsonl([text, "b"]))
    pyarrow.parquet.write_table(pyarrow.table({"text": [text, "b"]}), tmp_path / "a.parquet")
    tracemalloc.start()
    with (tmp_path / name).open("rb") as raw:
        lengths = [sum(map(len, document)) for document in read_documents(tmp_path / name, raw, "text")]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert lengths == [len(text), 1] and peak < len(text) / 2
