"""Token files in an object store, against the same files on disk and against the server's log of requests."""

import threading
from collections import Counter

import numpy as np
import pytest
from support.corpora import (
    BYTES,
    chat_tokenizer,
    conversations,
    jsonl,
    npy,
    open_data,
    plain_sequences,
    prose,
    run_steps,
    write_files,
    write_megatron,
)

from torchtitan_mini.cli import tokenize
from torchtitan_mini.config.schema import Source
from torchtitan_mini.data import Catalog, ValidationData, load_tokenizer, source_problems
from torchtitan_mini.data.readers.discover import find_data_files
from torchtitan_mini.data.sources import corpus
from torchtitan_mini.data.tasks.files import task_file_problem
from torchtitan_mini.storage import listing, retries
from torchtitan_mini.storage.paths import REQUESTS_AT_ONCE, concurrently
from torchtitan_mini.utils.errors import UserError

TOKENS = np.random.default_rng(0).integers(0, 256, 40_000).astype("<u2")


@pytest.fixture(autouse=True)
def bucket(s3, monkeypatch):
    monkeypatch.setattr(retries, "PAUSES_SECONDS", (0.01, 0.01))
    monkeypatch.setattr(listing, "CHECK_EVERY_SECONDS", float("inf"))
    return s3.new_bucket()


def refusal(path, **keys):
    keys = {"dataset_path": str(path), **keys}
    with pytest.raises(UserError) as refused:
        if problems := source_problems(Source(**keys), "training"):
            raise UserError(*problems)
        open_data(seq_len=4, **keys)
    assert str(refused.value).startswith("training.")
    return str(refused.value)


@pytest.mark.slow
def test_every_format_gives_the_batches_and_the_identity_of_its_local_copy(s3, bucket, tmp_path):
    first, second = TOKENS[:99], TOKENS[99:]
    header = np.array([20240520, 1, len(TOKENS), *[0] * 253], "<i4").tobytes()
    files = {"npy/a.npy": npy(first), "npy/deep/b.npy": npy(second.astype("i8")), "llmc.bin": header + TOKENS.tobytes()}
    folder = write_files(tmp_path / "corpus", files | {"ids.raw": TOKENS.astype("<i4").tobytes()})
    write_megatron(folder / "pair.v1", np.array_split(TOKENS, 3000))
    s3.upload(folder, bucket)
    expected, state = run_steps(3, 4, dataset_path=str(folder / "npy"), seq_len=64)
    for name, dtype in {"npy/": None, "llmc.bin": None, "pair.v1": None, "ids.raw": "int32"}.items():
        batches, own = run_steps(3, 4, dataset_path=f"{bucket}/{name}", token_dtype=dtype, seq_len=64)
        [place] = own["history"][0]["places"]
        assert batches == expected and place["identities"] == state["history"][0]["places"][0]["identities"], name
        assert place["keys"]["dataset_path"] == f"{bucket}/{name}".rstrip("/")
    with open_data(4, dataset_path=f"{bucket}/npy", seq_len=64, shuffle=False) as data:
        assert data.next_batch().tolist() == plain_sequences(TOKENS.tolist(), 64)[:4]
        assert data.sources[0].files_of(1) == [f"{bucket}/npy/a.npy", f"{bucket}/npy/deep/b.npy"]


@pytest.mark.slow
def test_a_url_names_the_files_that_a_path_names(s3, bucket, tmp_path):
    names = "a.npy a-b.npy a/z.npy a/.hidden.npy .cache/c.npy b[1]/c.npy b[1]/d/e.npy weights.bin run/x.npy"
    files = {f"set/{name}": npy(TOKENS[:9]) for name in names.split()} | {"set/README.md": b"about"}
    files |= {"set/run/config.toml": b"", "set/run/metrics.jsonl": b"", "set-2/x.npy": npy(TOKENS[:9])}
    files |= {"raw/train.bin": b"ab", "raw/input.txt": b"text", "raw/train.idx": b"another program's"}
    folder = write_files(tmp_path / "corpus", files | {"pairs/merges.txt": b"a b", "pairs/a_shuffle_idx.npy": b"x"})
    write_megatron(folder / "pairs" / "a", [TOKENS[:9]])
    s3.upload(folder, bucket)
    paths = ["set", "set/*.npy", "set/*", "set/**", "set/**/*.npy", "set/b[1]", "set/b[1]/*.npy", "set/.c*", "s*/[ax]*"]
    paths += ["set/a.npy", "set/**/d", "pairs", "pairs/a.idx", "pairs/a.bin", "pairs/*.idx"]
    for path, dtype in (dict.fromkeys(paths) | {"raw": "uint16"}).items():
        local, remote = (
            find_data_files(Source(dataset_path=f"{top}/{path}", token_dtype=dtype)) for top in (folder, bucket)
        )
        assert list(map(str, remote.paths)) == [f"{bucket}/{file.relative_to(folder)}" for file in local.paths], path
        assert (remote.sizes, len(remote.others)) == (local.sizes, len(local.others)), path


@pytest.mark.slow
def test_a_run_moves_between_text_its_tokens_and_their_url_on_any_layout(s3, bucket, tmp_path):
    text = write_files(tmp_path / "text", {f"{n}.txt": prose(300, n).encode() for n in range(3)})
    tokenize.main(["--data", str(text), "--tokenizer", "bytes", "--out", str(tmp_path / "tokens")])
    s3.upload(tmp_path / "tokens", bucket)
    other = write_files(tmp_path, {"other.npy": npy(TOKENS)}) / "other.npy"

    def mix(path):
        return {"seq_len": 16, "sources": [{"dataset_path": str(path), "weight": 3}, {"dataset_path": str(other)}]}

    expected, unbroken = run_steps(8, 4, **mix(text))
    batches, state = [], None
    for path, degree in ((text, 1), (bucket, 2), (tmp_path / "tokens", 1), (f"{bucket}/*.npy", 1)):
        more, state = run_steps(2, 4, degree, state=state, **mix(path))
        batches += more
    assert batches == expected and len(state["history"][-1]["places"]) == 2
    assert set(state["history"][-1]["places"][0]["identities"]) == set(
        unbroken["history"][0]["places"][0]["identities"]
    )


@pytest.mark.slow
def test_a_set_its_first_documents_and_a_holdout_are_those_of_the_local_copy(s3, bucket, tmp_path):
    tokens = np.where(TOKENS == 0, 256, TOKENS)
    s3.upload(write_files(tmp_path / "corpus", {"a.npy": npy(tokens[:999]), "b.npy": npy(tokens[999:])}), bucket)
    catalog = Catalog(BYTES, 257, holdout=0.25)
    for more in ({}, {"documents": 9}, {"section": "training"}):
        keys = {"seq_len": 99, "max_sequences": 80, "dp_rank": 1, "dp_degree": 2, **more}
        local, remote = (
            [batch.tolist() for batch in ValidationData(Source(dataset_path=path), catalog, **keys).batches(7)]
            for path in (str(tmp_path / "corpus"), bucket)
        )
        assert remote == local and len(local) > 1


def test_the_start_reads_a_bounded_amount_and_a_step_only_its_own_ranges(s3, bucket, monkeypatch):
    for name, value in {"SAMPLES": 2, "SAMPLE_TOKENS": 100, "BLOCK_TOKENS": 1000}.items():
        monkeypatch.setattr(corpus, name, value)
    monkeypatch.setattr("torchtitan_mini.data.loader.Prefetcher", lambda batches, depth: batches)
    for number in range(10):
        s3.put(f"{bucket}/tokens/{number}.npy", npy(TOKENS))

    def ranges():
        """The lengths of those since the last call, and how many other requests there were."""
        spans = [span.removeprefix("bytes=").split("-") for _, _, span in s3.requests if span]
        others = len(s3.requests) - len(spans)
        s3.requests.clear()
        return Counter(int(last) - int(first) + 1 for first, last in spans), others

    ranges()
    assert source_problems(Source(dataset_path=f"{bucket}/tokens"), "training") == [] and not s3.requests
    with open_data(16, rank=1, degree=2, dataset_path=f"{bucket}/tokens", seq_len=64) as data:
        lengths, others = ranges()
        assert lengths == {8192 + 64: 10, 2000: 1, 200: 2} and others <= 4
        # No request is answered until all eight have come.
        all_eight = threading.Barrier(8, timeout=60)
        with s3.failing(lambda *_: all_eight.wait() and None):
            data.next_batch()
        assert ranges() == ({130: 8}, 0)


@pytest.mark.slow
def test_conversations_give_the_batches_of_their_text_and_are_read_through_only_once(s3, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "BLOCK_TOKENS", 101)
    chats = conversations(60)
    text = write_files(
        tmp_path / "text", {"a.jsonl": jsonl(chats[:25]).encode(), "b.jsonl": jsonl(chats[25:]).encode()}
    )
    chat = chat_tokenizer(tmp_path / "tokenizer")
    keys = {"tokenizer": load_tokenizer(chat), "vocab_size": 320, "seq_len": 48}

    def upload():
        tokenize.main(["--data", str(text), "--tokenizer", chat, "--out", str(tmp_path / "tokens")])
        s3.upload(tmp_path / "tokens", bucket)
        return run_steps(6, 4, dataset_path=str(text), **keys)[0]

    def requests_at_the_start():
        s3.requests.clear()
        with open_data(dataset_path=bucket, **keys):
            return len(s3.requests)

    expected = upload()
    assert requests_at_the_start() > requests_at_the_start() + 20
    first, state = run_steps(3, 4, 2, dataset_path=bucket, **keys)
    assert first + run_steps(3, 4, dataset_path=bucket, state=state, **keys)[0] == expected
    # Other conversations of the same length, at the same URL, must not get the packing that was kept.
    (text / "b.jsonl").write_text(jsonl(chats[:24:-1]))
    assert upload() == run_steps(6, 4, dataset_path=bucket, **keys)[0] != expected


def test_a_url_has_the_splits_of_its_local_copy(s3, bucket, tmp_path):
    names = ["a/web_train_000001.npy", "a/web_val_000000.npy", "b/train/0.npy", "b/test/0.npy", "b/LICENSE.txt"]
    s3.upload(write_files(tmp_path / "corpus", dict.fromkeys(names, npy(TOKENS[:9]))), bucket)
    for path, section, split, expected in [
        ("a", "training", None, names[:1]),
        ("a", "validation", None, names[1:2]),
        ("b", "training", "test", names[3:4]),
        ("[ab]", "training", None, [names[0], names[2]]),
        ("a/*", "training", None, names[:2]),
    ]:
        found = find_data_files(Source(dataset_path=f"{bucket}/{path}", dataset_split=split), section)
        assert list(map(str, found.paths)) == [f"{bucket}/{name}" for name in expected]


def test_reading_ahead_is_bounded():
    asked = []
    results = concurrently(str, (asked.append(number) or number for number in range(1000)))
    assert next(results) == "0" and len(asked) == 2 * REQUESTS_AT_ONCE
    assert list(results) == list(map(str, range(1, 1000)))


def test_a_failing_store_is_tried_again_and_then_ends_the_run_with_the_cause(s3, bucket, monkeypatch):
    monkeypatch.setattr("torchtitan_mini.data.loader.Prefetcher", lambda batches, depth: batches)
    s3.put(f"{bucket}/a.npy", npy(TOKENS))
    with open_data(2, dataset_path=bucket, seq_len=64, shuffle=False) as data:
        statuses = [403, 503]
        with s3.failing(lambda *_: statuses and statuses.pop()):
            assert data.next_batch().tolist() == plain_sequences(TOKENS.tolist(), 64)[:2] and not statuses
        with s3.failing(lambda *_: 403), pytest.raises(UserError, match=f"{bucket}/a.npy: AccessDenied on purpose"):
            data.next_batch()
        assert data.state()["step"] == 1


@pytest.mark.parametrize("content", [npy(TOKENS[::-1]), npy(TOKENS)[:200]], ids=["other ids", "cut"])
def test_a_file_that_is_replaced_under_the_run_is_noticed(s3, bucket, monkeypatch, content):
    s3.put(f"{bucket}/a.npy", npy(TOKENS))
    with open_data(dataset_path=bucket, seq_len=64, shuffle=False) as data:
        s3.put(f"{bucket}/a.npy", content)
        if len(content) > 200:
            monkeypatch.setattr(listing, "CHECK_EVERY_SECONDS", 0)
        with pytest.raises(UserError, match=r"a\.npy has changed since the job began"):
            data.next_batch()


@pytest.mark.slow
def test_what_cannot_be_read_at_a_url_is_refused_at_the_start(s3, bucket, tmp_path):
    files = {"text/a.jsonl": jsonl("ab").encode(), "cut/a.npy": npy(TOKENS)[:-2], "good/a.npy": npy(TOKENS)}
    files |= {"part/tokens-0000001-of-0000002.npy": npy(TOKENS), "both/a.npy": npy(TOKENS), "both/b.txt": b"text"}
    folder = write_files(tmp_path / "corpus", files | {"pair/a.txt.md": b""})
    write_megatron(folder / "pair" / "a", [TOKENS])
    (folder / "pair" / "a.bin").unlink()
    s3.upload(folder, bucket)
    causes = {
        "text": "Run `torchtitan-mini tokenize` on a local copy, and upload",
        "both": "holds both text and tokens",
        "cut": "cut short",
        "part": f"{bucket}/part/tokens-0000000-of-0000002.npy is missing",
        "pair": f"{bucket}/pair/a.bin: No such file",
        "absent/a.npy": f"there is no file or folder {bucket}/absent/a.npy",
        "good/*.bin": "nothing matches",
    }
    for path, cause in causes.items():
        assert cause in refusal(f"{bucket}/{path}"), path
    assert causes["text"] in refusal(f"{bucket}/text/a.jsonl", text_column="content")
    assert "has no splits" in refusal(f"{bucket}/good", dataset_split="train")
    for path in ("s3://no-such-bucket", "s3://no-such-bucket/tokens/*.npy"):
        assert "there is no bucket or folder s3://no-such-bucket" in refusal(path)
    assert "needs a package that is not installed" in refusal("abfs://container/tokens")
    assert "secret" not in refusal("s3://id:secret@bucket/tokens")
    with s3.failing(lambda method, path, environ: "HTTP_RANGE" in environ and 403):
        assert f"cannot read {bucket}/good/a.npy: AccessDenied" in refusal(f"{bucket}/good")
        assert f"cannot read {bucket}/pair/a.idx: AccessDenied" in refusal(f"{bucket}/pair")
    with s3.failing(lambda *_: 403):
        assert f"cannot read {bucket}/good" in refusal(f"{bucket}/good")


def test_tasks_and_the_output_of_tokenize_take_no_url(bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, {"text/a.txt": b"some text"}))
    assert "not from a URL" in task_file_problem(f"{bucket}/task.jsonl")
    with pytest.raises(UserError, match="--out: should be a path on this machine"):
        tokenize.main(["--data", "text", "--tokenizer", "bytes", "--out", f"{bucket}/tokens"])
    assert not (tmp_path / "s3:").exists()
