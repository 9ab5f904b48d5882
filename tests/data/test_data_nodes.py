"""What the start reads on each of several nodes. Every rank here is the first of its node, unless a test says not."""

import os
import shutil
import sys
import threading
import time
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
from support.corpora import BYTES, open_data, prose
from support.plain import preflight
from support.ranks import flags, on_ranks
from support.runs import curve, run, run_until, saving_run, write_tokens

from torchtitan_mini.config.schema import Source
from torchtitan_mini.data import Catalog, needs_tokenizer, source_problems
from torchtitan_mini.data.cache import cache_folder
from torchtitan_mini.data.cache import texts as cache_texts
from torchtitan_mini.data.cache.texts import TextFiles
from torchtitan_mini.data.cache.tokenize import tokenize_texts
from torchtitan_mini.data.sources.corpus_files import needs_tokenizing
from torchtitan_mini.launch.consistency import require_same_data
from torchtitan_mini.parallel.mesh import process_group
from torchtitan_mini.runtime.hosts import HostGroup
from torchtitan_mini.utils.errors import UserError

FILES = 300


def start(settings, paths, ranks_a_node=1):
    """Gives the data files that this rank opened before its first batch, and that batch."""
    rank, opened = int(os.environ["RANK"]), set()
    os.environ["LOCAL_RANK"] = str(rank % ranks_a_node)
    cache_folder.CLOCK_TICK_SECONDS = 0
    sys.addaudithook(lambda event, arguments: event == "open" and opened.add(str(arguments[0])))
    job = preflight(flags(settings | {"training.dataset_path": paths[rank]}), len(paths), 1)
    with process_group(120, False):
        require_same_data(HostGroup(), job)
        with closing(job.training_data()) as data:
            return sum(name.endswith(".npy") for name in opened), data.next_batch().tolist()


@pytest.fixture
def settings(tmp_path):
    return saving_run(tmp_path) | {"training.global_batch_size": 12, "training.local_batch_size": 2}


@pytest.fixture
def shards(tmp_path):
    (folder := tmp_path / "shards").mkdir()
    for number in range(FILES):
        write_tokens(folder / f"{number:03}.npy", 50, number)
    return folder


@pytest.mark.slow
def test_only_rank_0_and_a_node_with_a_copy_open_the_files(settings, shards, tmp_path):
    copy = shutil.copytree(shards, tmp_path / "copy")
    opened, batches = zip(*on_ranks(3, start, settings, [shards, shards, copy]), strict=True)
    assert opened == (FILES, 0, FILES) and batches[0] == batches[1] == batches[2]


def test_the_checks_of_every_rank_look_at_no_file_of_a_large_corpus_and_miss_no_problem(shards, monkeypatch):
    source, looked_at, stat = Source(dataset_path=str(shards)), [], os.stat
    with monkeypatch.context() as patched:
        patched.setattr(os, "stat", lambda path, **more: looked_at.append(str(path)) or stat(path, **more))
        assert source_problems(source, "training") == [] and not needs_tokenizer(source, "training")
    assert looked_at and not [name for name in looked_at if name.endswith(".npy")]
    (shards / "notes.txt").write_text("some text")
    with pytest.raises(UserError, match="both text and tokens"):
        open_data(dataset_path=str(shards), seq_len=8)
    for file in list(shards.glob("*.npy")):
        file.rename(file.with_suffix(".bin"))
    assert "both text and tokens" in source_problems(source, "training")[0]


def start_in(folders, settings):
    os.chdir(folders[int(os.environ["RANK"])])
    return start(settings, ["shards"] * len(folders))


def test_a_copy_at_the_same_path_that_differs_in_one_token_is_refused(settings, shards, tmp_path):
    copy = shutil.copytree(shards, tmp_path / "node" / "shards")
    tokens = np.load(copy / "101.npy")
    tokens[7] ^= 1
    np.save(copy / "101.npy", tokens)
    with pytest.raises(UserError, match=r"training\.dataset_path: must be the same on all nodes"):
        on_ranks(2, start_in, [tmp_path, tmp_path / "node"], settings)


def test_text_is_opened_by_those_who_tokenize_it_and_at_the_next_start_by_rank_0(settings, tmp_path):
    (text := tmp_path / "text").mkdir()
    for number in range(3):
        (text / f"{number}.txt").write_text(prose(200, number))
    cold, warm = (on_ranks(2, start, settings, [text] * 2, ranks_a_node) for ranks_a_node in (2, 1))
    assert [opened for opened, _ in cold + warm] == [3, 0, 3, 0]
    assert all(batch == cold[0][1] for _, batch in cold + warm)


def test_processes_that_share_a_cache_hash_each_text_once(tmp_path, monkeypatch):
    hashed, sha256, paths = [], cache_folder._sha256, [tmp_path / f"{number}.txt" for number in range(4)]
    for number, path in enumerate(paths):
        path.write_text(prose(20, number))
    monkeypatch.setattr(cache_folder, "CLOCK_TICK_SECONDS", 0)
    monkeypatch.setattr(cache_folder, "MIN_BYTES_TO_LOCK", 0)
    monkeypatch.setattr(cache_folder, "_sha256", lambda path: hashed.append(path) or time.sleep(0.1) or sha256(path))
    texts = [[TextFiles([path], 1, "text") for path in paths] for _ in range(5)]
    nodes = [threading.Thread(target=tokenize_texts, args=(own, BYTES)) for own in texts]
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, nodes))
    assert Counter(path for path in hashed if path in paths) == dict.fromkeys(paths, 1)


def test_a_start_on_a_cached_table_reads_its_first_row_once(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_folder, "CLOCK_TICK_SECONDS", 0)
    path = tmp_path / "a.jsonl"
    path.write_text('{"text": "some text"}\n')
    source = Source(dataset_path=str(path))
    Catalog(BYTES, 257).open(source, "training", 4)
    cache_texts._row_kinds.clear()  # A new process would start so.
    reads, read = [], cache_texts.read_documents
    monkeypatch.setattr(cache_texts, "read_documents", lambda *arguments: reads.append(1) or read(*arguments))
    assert needs_tokenizer(source, "training") and not needs_tokenizing(source, "training", BYTES)
    Catalog(BYTES, 257).open(source, "training", 4)
    assert len(reads) == 1
    path.write_text('{"input_ids": [1, 2, 3, 4, 5, 6]}\n')
    assert not needs_tokenizer(source, "training")


def test_a_local_file_whose_size_changes_under_the_run_is_noticed(tmp_path):
    with open_data(dataset_path=str(write_tokens(tmp_path / "a.npy")), seq_len=8) as data:
        write_tokens(tmp_path / "a.npy", 5000, seed=1)
        with pytest.raises(UserError, match="it has 10,128 bytes, and had 8,128 at the start"):
            data.next_batch()


def test_only_rank_0_lists_a_url_and_reads_its_headers(s3, settings, tmp_path):
    bucket = s3.new_bucket()
    for number in range(5):
        s3.put(f"{bucket}/{number}.npy", write_tokens(tmp_path / "a.npy", 5000, number).read_bytes())
    s3.requests.clear()
    (_, first), (_, second) = on_ranks(2, start, settings, [bucket] * 2)
    assert first == second and sum(str(span).startswith("bytes=0-") for _, _, span in s3.requests) == 5
    assert sum(method == "GET" and not span for method, _, span in s3.requests) == 1


@pytest.mark.slow
def test_a_run_that_moves_to_a_url_ends_on_the_unbroken_curve(s3, tmp_path):
    local = saving_run(tmp_path) | {"validation.enable": True, "validation.holdout": 0.1, "validation.freq": 3}
    run(unbroken := local | {"job.dump_folder": tmp_path / "unbroken"}, ranks=2)
    run_until(2, local, ranks=2)
    s3.put(url := f"{s3.new_bucket()}/tokens.npy", local["training.dataset_path"].read_bytes())
    local["training.dataset_path"].unlink()
    assert url in run(local | {"training.dataset_path": url}, ranks=2)
    assert curve(local) == curve(unbroken) and len(curve(local)) > 1
