"""Published benchmarks, against the requests that lm-eval made of the same rows.

`python benchmarks/lm_eval_scores.py --write-prompts` renews those.
"""

import csv
import gzip
import json
import math
from statistics import fmean, stdev
from types import SimpleNamespace

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from support.ecosystem import command, save_their_llama, their_model
from support.ranks import ROOT

from torchtitan_mini.config.validation import Task
from torchtitan_mini.convert.stored import StoredModel
from torchtitan_mini.data import load_tokenizer
from torchtitan_mini.data.tasks.benchmarks import read_prompts
from torchtitan_mini.data.tasks.files import task_file_problem
from torchtitan_mini.data.tasks.questions import TaskData
from torchtitan_mini.evaluate.scorer import model_scorer
from torchtitan_mini.evaluate.tasks import score_task
from torchtitan_mini.objectives.chunked import ChunkedLoss
from torchtitan_mini.utils.errors import UserError

RECORDS = list(map(json.loads, (ROOT / "tests/fixtures/lm_eval_prompts.jsonl").read_text("utf-8").splitlines()))
TASKS = list(dict.fromkeys(record["task"] for record in RECORDS))


def rows_of(task):
    return [record["row"] for record in RECORDS if record["task"] == task]


def theirs(task):
    return [(record["requests"], record["answer"]) for record in RECORDS if record["task"] == task]


def ours(path):
    assert task_file_problem(str(path)) is None
    prompts = [prompt for _, prompt in read_prompts(path)[1]]
    return [([[context, f" {choice}"] for context, choice in each.pairs], each.answer) for each in prompts]


def write(path, rows):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".arrow":
        table = pyarrow.Table.from_pylist(rows)
        with pyarrow.ipc.new_stream(path, table.schema) as writer:
            writer.write(table)
    else:
        content = "".join(json.dumps(row) + "\n" for row in rows).encode()
        path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def without(row, *columns):
    return {column: value for column, value in row.items() if column not in columns}


def nested(row):
    choices = [{"text": text, "label": label} for text, label in zip(*row["choices"].values(), strict=True)]
    question = {"stem": row.get("question") or row["question_stem"], "choices": choices}
    return {"id": row["id"], "question": question, "answerKey": row["answerKey"]}


def opened(path):
    return TaskData(Task(name="a", dataset_path=str(path)), load_tokenizer("bytes"), 257, 256)


@pytest.mark.parametrize("task", TASKS)
def test_the_hubs_rows_are_asked_as_lm_eval_asks_them(tmp_path, task):
    for ending in (".parquet", ".jsonl", ".jsonl.gz", ".arrow"):
        assert ours(write(tmp_path / f"validation{ending}", rows_of(task))) == theirs(task)


@pytest.mark.parametrize(
    ("task", "name", "as_published"),
    [
        ("hellaswag", "hellaswag_val.jsonl", lambda row: row | {"label": int(row["label"])}),
        ("arc_easy", "test.jsonl", nested),
        ("openbookqa", "test.jsonl", nested),
        ("arc_easy", "ARC-Easy-Test.jsonl", lambda row: nested(row) | {"id": "1"}),
        ("openbookqa", "openbookqa.jsonl", lambda row: without(nested(row), "id")),
        ("piqa", "valid.jsonl", lambda row: row | {"label": str(row["label"])}),
        ("mmlu", "test.jsonl", lambda row: row | {"answer": "ABCD"[row["answer"]]}),
        ("winogrande", "dev.jsonl", lambda row: row | {"answer": int(row["answer"]), "qID": "3F-1"}),
        ("boolq", "val.jsonl", lambda row: row | {"label": bool(row["label"])}),
        ("boolq", "dev.jsonl", lambda row: without(row, "label") | {"answer": bool(row["label"]), "title": "Ice"}),
    ],
)
def test_so_are_their_authors_rows(tmp_path, task, name, as_published):
    assert ours(write(tmp_path / name, map(as_published, rows_of(task)))) == theirs(task)


def test_piqas_labels_are_read_from_the_file_beside_it(tmp_path):
    path = write(tmp_path / "valid.jsonl", [without(row, "label") for row in rows_of("piqa")])
    (tmp_path / "valid-labels.lst").write_text("0\n1\n")
    assert ours(path) == theirs("piqa")
    for labels, message in [("0\n", "has 1 labels, and the file beside it has 2 rows"), ("0\n2\n", "line 2 of valid-")]:
        (tmp_path / "valid-labels.lst").write_text(labels)
        with pytest.raises(UserError, match=message):
            ours(path)


def test_mmlus_folder_of_csv_files_has_the_subjects_in_their_names(tmp_path):
    for row in rows_of("mmlu"):
        with (tmp_path / f"{row['subject']}_test.csv").open("a", encoding="utf-8", newline="") as file:
            csv.writer(file).writerow([row["question"], *row["choices"], "ABCD"[row["answer"]]])
    assert ours(tmp_path) == theirs("mmlu")
    assert ours(tmp_path / "anatomy_test.csv") == theirs("mmlu")[:2]
    (tmp_path / "anatomy_dev.csv").write_text('"Two\nlines",a,b,c,d,A,\nquestion,A,B,C,D,answer\n')
    assert "Only one split of MMLU" in task_file_problem(str(tmp_path))
    with pytest.raises(UserError, match=r"anatomy_dev\.csv, line 3: .* no header"):
        ours(tmp_path / "anatomy_dev.csv")


def test_mmlus_rows_without_a_subject_are_read_and_the_log_says_so(tmp_path):
    path = write(tmp_path / "a.jsonl", [without(row, "subject") for row in rows_of("mmlu")])
    assert ours(path)[0][0][1] == [theirs("mmlu")[0][0][1][0].partition("\n\n")[2], " B"]
    assert "4 questions, asked as MMLU. 4 have no subject" in opened(path).describe()


def test_lambadas_text_file_has_a_passage_in_each_line(tmp_path):
    path = tmp_path / "lambada_test_plain_text.txt"
    path.write_text("".join(f"{row['text']} \n" for row in rows_of("lambada_standard")))
    assert ours(path) == theirs("lambada_standard")
    with pytest.raises(UserError, match="needs 'lambada' in its name"):
        ours(path.rename(tmp_path / "corpus.txt"))


@pytest.mark.parametrize(
    ("task", "column", "blank"),
    [("hellaswag", "label", ""), ("piqa", "label", -1), ("winogrande", "answer", ""), ("boolq", "label", -1)],
)
def test_a_test_split_without_labels_is_refused(tmp_path, task, column, blank):
    of_hub = write(tmp_path / "test.parquet", [row | {column: blank} for row in rows_of(task)])
    of_authors = write(tmp_path / "test.jsonl", [without(row, column) for row in rows_of(task)])
    for path in (of_hub, of_authors):
        with pytest.raises(UserError, match="test split are not published, so score its validation split"):
            ours(path)


def test_an_answer_that_pandas_wrote_with_a_point_is_an_index(tmp_path):
    row = {"context": "Bees make", "choices": ["milk", "honey"], "answer": 1.0}
    assert opened(write(tmp_path / "rows.jsonl", [row])).questions[0].answer_bytes == len(" honey")
    for answer in (0.5, True):
        with pytest.raises(UserError, match="answer should be an index"):
            opened(write(tmp_path / "rows.jsonl", [row | {"answer": answer}]))


@pytest.mark.parametrize("name", ["rows.jsonl.gz", "rows.parquet"])
def test_the_limit_on_size_holds_for_the_unpacked_rows(tmp_path, monkeypatch, name):
    monkeypatch.setattr("torchtitan_mini.data.tasks.files.MAX_MIB", 1)
    row = {"context": "word " * 1000, "choices": ["a", "b"], "answer": 0}
    assert len(ours(write(tmp_path / name, [row] * 200))) == 200
    with pytest.raises(UserError, match="is over 1 MiB once it is unpacked"):
        ours(write(tmp_path / name, [row] * 220))
    with pytest.raises(UserError, match="has the columns text, url"):
        ours(write(tmp_path / name, [{"text": row["context"], "url": ""}] * 220))


def test_a_bad_row_is_refused_with_its_file_and_line(tmp_path):
    for task, changes, message in [
        ("hellaswag", {"label": "4"}, "label should be one of 0, 1, 2, 3, not '4'"),
        ("hellaswag", {"label": ""}, "has no label"),
        ("hellaswag", {"ctx_b": None}, "ctx_b should be text"),
        ("arc_easy", {"answerKey": "1"}, "answerKey should be one of A, B, C, D"),
        ("arc_easy", {"choices": {"text": ["a", "b"], "label": ["A", "A"]}}, "each of the 2 choices needs a label"),
        ("arc_easy", nested(rows_of("openbookqa")[0]), "is of another kind than the first row"),
        ("arc_easy", nested(rows_of("arc_easy")[0]) | {"id": None}, "could be of ARC or of OpenBookQA"),
        ("piqa", {"label": True}, "label should be one of 0, 1, not True"),
        ("piqa", {"goal": "\ud83e"}, "the text is not UTF-8"),
        ("piqa", rows_of("boolq")[0], "has the columns of both PIQA and BoolQ"),
        ("mmlu", {"choices": list("abcde")}, "rows of .* MMLU's, which has 4 choices, and this has 5"),
        ("winogrande", {"answer": "0"}, "answer should be one of 1, 2"),
        ("winogrande", {"sentence": "No blank."}, "sentence should have a blank"),
        ("boolq", {"answer": False}, "label is 1 and answer is False"),
        ("lambada_openai", {"text": "word"}, "text should be a passage"),
        ("lambada_openai", {"label": 1}, "has the columns text, label"),
    ]:
        good = rows_of(task)[0]
        with pytest.raises(UserError, match=rf"rows\.jsonl, line 2: {message}"):
            opened(write(tmp_path / "rows.jsonl", [good, good | changes]))
    good = rows_of("piqa")[0]
    with pytest.raises(UserError, match=r"rows\.parquet, row 41: sol1 should be text, not None"):
        opened(write(tmp_path / "rows.parquet", [*[good] * 40, good | {"sol1": None}]))


def test_a_miss_is_argmaxs_however_the_vocabulary_is_split():
    logits = torch.randint(3, (200, 6), generator=torch.Generator().manual_seed(0)).float()  # With many ties.
    labels = torch.arange(200) % 6
    whole = torch.stack([logits.logsumexp(1), logits[range(200), labels]])
    misses = torch.zeros(200, dtype=torch.bool)
    for first_id in (0, 2, 4):
        loss = ChunkedLoss(vocabulary=SimpleNamespace(first_id=first_id, combine=lambda _: whole))
        with loss.recording(misses=True) as recorded, torch.no_grad():
            loss(logits, torch.eye(6)[first_id : first_id + 2], labels)
        misses |= recorded.misses[0]
    assert torch.equal(misses, logits.argmax(1) != labels)


@pytest.mark.slow
def test_evals_scores_are_those_of_transformers_on_lm_evals_requests(tmp_path):
    length = 64
    model = their_model(save_their_llama(tmp_path / "model"))

    def loss_of(context, continuation):
        ids = torch.tensor(list((context + continuation).encode()))
        size = len(ids) - len(context.rstrip().encode())
        ids = ids[-length - 1 :]
        losses = torch.nn.functional.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="none")
        return losses[-size:].sum().item(), size

    files, expected = [], {}
    for task in ("hellaswag", "arc_easy", "piqa", "winogrande", "boolq", "mmlu"):
        path = write(tmp_path / task / "validation.parquet", rows_of(task))  # One name, as on the hub.
        files += ["--task", path]
        right, right_by_length, of_answers = [], [], []
        for requests, answer in theirs(task):
            scored = [loss_of(*request) for request in requests]
            losses = [loss for loss, _ in scored]
            lengths = [len(continuation) - 1 or 1e-9 for _, continuation in requests]
            right.append(float(np.argmin(losses) == answer))
            right_by_length.append(float(np.argmin(np.divide(losses, lengths)) == answer))
            of_answers.append(scored[answer])
        nats, size = np.sum(of_answers, axis=0)
        deviation = math.sqrt(fmean([stdev(right[:2]) ** 2, stdev(right[2:]) ** 2])) if task == "mmlu" else stdev(right)
        expected[f"task_acc/{path}"] = fmean(right)
        expected[f"task_acc_stderr/{path}"] = deviation / math.sqrt(len(right))
        expected[f"task_bpb/{path}"] = nats / math.log(2) / size
        if task in ("hellaswag", "arc_easy", "piqa"):
            expected[f"task_acc_norm/{path}"] = fmean(right_by_length)
    found = command("eval", tmp_path / "model", "--tokenizer", "bytes", "--seq-len", length, "--json", *files)
    assert json.loads(found) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("has_own_loss", [False, True])
def test_a_last_word_is_right_only_if_greedy_decoding_writes_all_of_it(tmp_path, has_own_loss):
    model = StoredModel(str(save_their_llama(tmp_path / "model")), "bytes").load()
    task = opened(write(tmp_path / "a.jsonl", [{"text": "One two ab"}] * 4))
    greedy = list(b"One two")
    for _ in range(3):
        greedy.append(model(torch.tensor([greedy]))[0, -1].argmax().item())
    for sequence in task.sequences:
        sequence[-3:] = greedy[-3:]
    task.sequences[3][-1] ^= 1
    assert score_task(model_scorer(model, torch.device("cpu"), 3, 16, has_own_loss), task)["task_acc"] == 0.75
