"""OLMo's ids with their masks, and datatrove's files, laid out as their own tools write them."""

import gzip
from itertools import pairwise

import numpy as np
import pytest
from support.corpora import npy, plain_sequences, write_files

from torchtitan_mini.config.schema import Source
from torchtitan_mini.data import Catalog, ValidationData, inputs_and_labels, needs_tokenizer
from torchtitan_mini.data.readers.versions import READER, SECOND_READER
from torchtitan_mini.utils.errors import UserError

EOS, SEQ_LEN = 9, 32
ENDS = np.cumsum([20, 7, 30, 12, 12, 25, 31, 9, 28, 26])
IDS = np.random.default_rng(0).integers(10, 60_000, ENDS[-1])
IDS[ENDS - 1] = EOS
MASK = np.concatenate([np.arange(length) >= length // 2 for length in np.diff(ENDS, prepend=0)])
PARTS = [(0, ENDS[3]), (ENDS[3], ENDS[-1])]


def olmo(dtype="<u4", boundaries=True):
    files = {"dataset_statistics.json": b"{}", "dataset_statistics.txt": b"Total", "tokenizer/tokenizer.json": b"{}"}
    for number, (start, stop) in enumerate(PARTS):
        files[f"token_ids_part_000{number}.npy"] = IDS[start:stop].astype(dtype).tobytes()
        files[f"labels_mask_part_000{number}.npy"] = MASK[start:stop].tobytes()
        edges = [0, *(end - start for end in ENDS if start < end <= stop)]
        if boundaries:
            lines = "".join(f"{first},{last}\n" for first, last in pairwise(edges))
            files[f"token_ids_part_000{number}.csv.gz"] = gzip.compress(lines.encode())
    return files


def datatrove(width=2, loss=False):
    files = {"00002_unshuffled.ds": b"", "00002_unshuffled.ds.metadata": f"gpt2|{width}\n0\n0.00 T".encode()}
    for number, (start, stop) in enumerate(PARTS):
        name = f"0000{number}_unshuffled.ds"
        files[name] = IDS[start:stop].astype(f"<u{width}").tobytes()
        files[f"{name}.index"] = (ENDS[(start < ENDS) & (stop >= ENDS)] - start).astype("<u8").tobytes()
        files[f"{name}.metadata"] = f"gpt2|{width}\n{stop - start}\n{stop - start} T".encode()
        if loss:
            files[f"{name}.loss"] = MASK[start:stop].tobytes()
    return files


def without(files, *endings):
    return {name: content for name, content in files.items() if not name.endswith(endings)}


def open_corpus(path, reader=READER, document_end=None, seq_len=SEQ_LEN, **keys):
    source = Source(dataset_path=str(path), **keys)
    return Catalog(None, 60_000, document_end).open(source, "training", seq_len, reader)


def rows_of(corpus):
    inputs, labels = inputs_and_labels(np.stack([corpus.sequence(index) for index in range(corpus.sequences)]))
    return inputs.tolist(), labels.tolist()


def as_text(mask=True, stop=None):
    labels = np.where(mask, IDS, -100)[:stop].tolist()
    inputs = [row[:-1] for row in plain_sequences(IDS[:stop].tolist(), SEQ_LEN)]
    return inputs, [row[1:] for row in plain_sequences(labels, SEQ_LEN)]


def as_conversations():
    """As many whole ones as fit, and then padding."""
    rows = [[0, 0]]
    for end in ENDS:
        if end - rows[-1][0] > SEQ_LEN + 1:
            rows.append([rows[-1][1], end])
        rows[-1][1] = end
    inputs = [[*IDS[start:stop], *[EOS] * SEQ_LEN][:SEQ_LEN] for start, stop in rows]
    return inputs, [[*np.where(MASK, IDS, -100)[start + 1 : stop], *[-100] * SEQ_LEN][:SEQ_LEN] for start, stop in rows]


EARLY_METADATA = {"a.ds": IDS.astype("<u2").tobytes(), "a.ds.metadata": b"gpt2\r\n200\r\n200 T"}
LAYOUTS = {
    "olmo": (olmo(), "", None, as_conversations()),
    "olmo, as uint16": (olmo("<u2"), "", None, as_conversations()),
    "olmo, with token_dtype": (olmo(), "", "uint32", as_conversations()),
    "olmo, a glob of the ids": (olmo(), "token_ids_part_*.npy", "uint32", as_conversations()),
    "olmo, a glob of all": (olmo(), "*", None, as_conversations()),
    "olmo, without boundaries": (olmo(boundaries=False), "*.npy", None, as_text(MASK)),
    "olmo, one file": (olmo(boundaries=False), "token_ids_part_0000.npy", None, as_text(MASK, ENDS[3])),
    "the first olmo, with headers": ({"input_ids.npy": npy(IDS), "label_mask.npy": npy(MASK)}, "", None, as_text(MASK)),
    "datatrove": (datatrove(), "", None, as_text()),
    "datatrove, 4 bytes": (datatrove(4), "*.ds", None, as_text()),
    "datatrove, one file": (datatrove(4, loss=True), "00000_unshuffled.ds", None, as_text(MASK, ENDS[3])),
    "datatrove, with losses": (datatrove(loss=True), "", "uint16", as_text(MASK)),
    "datatrove, by its index": (without(datatrove(4), "2_unshuffled.ds", ".metadata"), "", None, as_text()),
    "datatrove, bare": (without(EARLY_METADATA, ".metadata"), "", "uint16", as_text()),
    "datatrove, early": (EARLY_METADATA, "", None, as_text()),
}


@pytest.mark.parametrize("case", LAYOUTS)
def test_the_ids_are_read_in_place_and_the_mask_chooses_the_targets(tmp_path, s3, case):
    files, name, dtype, expected = LAYOUTS[case]
    bucket = s3.new_bucket()
    s3.upload(write_files(tmp_path, files), bucket)
    assert not needs_tokenizer(Source(dataset_path=str(tmp_path / name), token_dtype=dtype), "training")
    local, remote = (open_corpus(f"{folder}/{name}", token_dtype=dtype) for folder in (tmp_path, bucket))
    assert rows_of(local) == rows_of(remote) == expected
    assert local.identities == remote.identities


def test_another_mask_is_other_data(tmp_path):
    first = open_corpus(write_files(tmp_path, olmo()))
    write_files(tmp_path, {"labels_mask_part_0000.npy": bytes(ENDS[3])})
    second = open_corpus(tmp_path)
    assert first.identities != second.identities and second.sequences < first.sequences


def test_the_log_gives_the_share_of_targets_in_masked_text(tmp_path):
    assert (
        "51.0% targets among the first 200 tokens"
        in open_corpus(write_files(tmp_path, datatrove(loss=True))).describe()
    )


def test_validation_goes_on_after_sequences_without_targets(tmp_path):
    mask = np.arange(len(IDS)) >= 150
    write_files(tmp_path, {"token_ids.npy": npy(IDS), "labels_mask.npy": mask.tobytes()})
    data = ValidationData(Source(dataset_path=str(tmp_path)), Catalog(None, 60_000), seq_len=32, max_sequences=None)
    assert [int((inputs_and_labels(batch)[1] >= 0).sum()) for batch in data.batches(1)] == [11, 32]


def test_a_run_of_an_earlier_release_reads_what_it_read(tmp_path):
    write_files(tmp_path, olmo() | datatrove(loss=True))
    for name, dtype, stop in [("token_ids_*.npy", "uint32", None), ("00000_unshuffled.ds", "uint16", ENDS[3])]:
        assert rows_of(open_corpus(tmp_path / name, SECOND_READER, token_dtype=dtype)) == as_text(stop=stop)
    folder = write_files(tmp_path / "mixed", datatrove() | {"a.bin": IDS.astype("<u2").tobytes()})
    assert rows_of(open_corpus(folder, SECOND_READER, token_dtype="uint16")) == as_text()


IDS_0, MASK_0, DS_0 = "token_ids_part_0000.npy", "labels_mask_part_0000.npy", "00000_unshuffled.ds"
REFUSED = {
    "short ids": (olmo() | {IDS_0: olmo()[IDS_0][:-8]}, {}, f"not the 69 tokens of .*{MASK_0}"),
    "short mask": (olmo() | {MASK_0: olmo()[MASK_0][:-2]}, {"token_dtype": "uint32"}, "a mask of 67 tokens"),
    "no mask": (without(olmo(), MASK_0), {"token_dtype": "uint32"}, f"{IDS_0} has no such file"),
    "no ids": (without(olmo(boundaries=False), IDS_0), {}, f"{MASK_0} looks like a mask"),
    "no boundaries": (without(olmo(), "0.csv.gz"), {}, f"csv.gz, and .*{IDS_0} has no such file"),
    "labels as a mask": (olmo() | {MASK_0: bytes(range(69))}, {}, "a mask of 0 and 1"),
    "other boundaries": (olmo() | {"token_ids_part_0000.csv.gz": gzip.compress(b"0,20\n")}, {}, "should be contiguous"),
    "damaged boundaries": (olmo() | {"token_ids_part_0000.csv.gz": b"0,69\n"}, {}, "a start and an end"),
    "short ds": (datatrove(4) | {DS_0: datatrove(2)[DS_0]}, {}, "138 bytes, which are not the 69 tokens"),
    "another width": (datatrove(), {"token_dtype": "uint32"}, "holds uint16, and token_dtype is uint32"),
    "garbled metadata": (datatrove() | {f"{DS_0}.metadata": b"gpt2|3\n69"}, {}, r"a line of TOKENIZER\|2"),
    "only ids": ({DS_0: datatrove()[DS_0]}, {}, "Set token_dtype"),
    "another eos": (datatrove(), {"document_end": 3}, "lack token 3.*ends with 9"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_files_that_do_not_fit_each_other_are_refused(tmp_path, case):
    files, keys, message = REFUSED[case]
    with pytest.raises(UserError, match=message):
        open_corpus(write_files(tmp_path, files), **keys)
