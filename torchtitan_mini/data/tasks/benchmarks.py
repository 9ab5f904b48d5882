"""This module recognises each benchmark's rows, and builds the prompts that lm-eval builds with no examples."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from torchtitan_mini.data.tasks.files import MMLU_LETTERS, TaskRow, labels_file, task_rows, with_labels
from torchtitan_mini.utils.errors import UserError, prefixed

Columns = dict[str, Any]

NO_LABELS = (None, "", "-1")  # Test splits have one of these values in place of a label.
OPENBOOKQA_ID = re.compile(r"\d+(-\d+)?")


@dataclass(frozen=True)
class Prompt:
    """A Prompt is one question, with the index of its right answer."""

    pairs: list[tuple[str, str]]
    """Each choice is a context, and the text that is scored after that context and one space."""
    answer: int
    subject: str | None = None


@dataclass(frozen=True)
class Benchmark:
    """A Benchmark describes one format of rows. Its name is None for a user's own task."""

    name: str | None
    columns: tuple[str, ...]
    """A row that has these columns belongs to the benchmark."""
    labels: tuple[str, ...]
    """One of these columns holds the label."""
    prompt: Callable[[Columns], Prompt]
    second_score: Literal["acc_norm", "perplexity"] | None
    """lm-eval reports this score beside the accuracy."""


def _custom(row: Columns) -> Prompt:
    context = _text(row, "context")
    choices = _texts(row, "choices")
    answer = row["answer"]
    if not all(choices):
        raise UserError(f"choices should have no empty text, and is {choices!r:.60}")
    # pandas may write an index as 1.0. The text "1" is refused, since it could as well be one of the choices.
    if type(answer) not in (int, float) or answer not in range(len(choices)):
        raise UserError(f"answer should be an index from 0 to {len(choices) - 1}, not {answer!r:.60}")
    return _shared_context(context, choices, int(answer))


def _hellaswag(row: Columns) -> Prompt:
    context = f"{_text(row, 'activity_label')}: {_text(row, 'ctx_a')} {_text(row, 'ctx_b').capitalize()}"
    endings = [_without_markup(ending) for ending in _texts(row, "endings")]
    return _shared_context(_without_markup(context), endings, _answer(row, "label", range(len(endings))))


def _without_markup(text: str) -> str:
    """Remove WikiHow's tags, such as [header] and [step]. A title starts a new sentence."""
    untagged = re.sub(r"\[[^\]\n]*\]", "", text.strip().replace(" [title]", ". "))
    return untagged.replace("  ", " ")


def _arc(row: Columns) -> Prompt:
    stem, choices, answer = _labelled_question(row, "question")
    return _shared_context(f"Question: {stem}\nAnswer:", choices, answer)


def _openbookqa(row: Columns) -> Prompt:
    return _shared_context(*_labelled_question(row, "question_stem"))


def _labelled_question(row: Columns, stem_column: str) -> tuple[str, list[str], int]:
    """Return the stem, the choices and the answer, from the authors' nested form or the hub's flat one."""
    if isinstance(row.get("question"), dict):
        stem = _text(row["question"], "stem")
        choices = row["question"].get("choices")
    else:
        stem = _text(row, stem_column)
        choices = row["choices"]
    if isinstance(choices, list) and all(isinstance(choice, dict) for choice in choices):
        choices = {field: [choice.get(field) for choice in choices] for field in ("text", "label")}
    if not isinstance(choices, dict) or not isinstance(choices.get("label"), list):
        raise UserError(f"choices should have a text and a label for each choice, and is {choices!r:.60}")
    texts = _texts(choices, "text")
    labels = choices["label"]
    if len(labels) != len(texts) or len(set(map(_normalised, labels))) != len(texts):
        raise UserError(f"each of the {len(texts)} choices needs a label of its own, and they are {labels!r:.60}")
    return stem, texts, _answer(row, "answerKey", labels)


def _piqa(row: Columns) -> Prompt:
    solutions = [_text(row, "sol1"), _text(row, "sol2")]
    return _shared_context(f"Question: {_text(row, 'goal')}\nAnswer:", solutions, _answer(row, "label", [0, 1]))


def _mmlu(row: Columns) -> Prompt:
    choices = _texts(row, "choices")
    if len(choices) != len(MMLU_LETTERS):
        raise UserError(
            f"rows of question, choices and answer are MMLU's, which has 4 choices, and this has {len(choices)}. A "
            "task of your own has a column 'context' in place of 'question'"
        )
    subject = _text(row, "subject") if row.get("subject") else None
    lines = []
    if subject:
        lines += [f"The following are multiple choice questions (with answers) about {subject.replace('_', ' ')}.", ""]
    lines.append(_text(row, "question").strip())
    lines += [f"{letter}. {choice}" for letter, choice in zip(MMLU_LETTERS, choices, strict=True)]
    context = "\n".join([*lines, "Answer:"])
    answer = _answer(row, "answer", range(len(choices)), MMLU_LETTERS)
    return Prompt([(context, letter) for letter in MMLU_LETTERS], answer, subject)


def _winogrande(row: Columns) -> Prompt:
    """Fill the blank with each option, and score the rest of the sentence after it."""
    start, blank, rest = _text(row, "sentence").partition("_")
    if not blank:
        raise UserError(f"sentence should have a blank, _, and is {start!r:.60}")
    pairs = [(start + _text(row, option), rest.strip()) for option in ("option1", "option2")]
    return Prompt(pairs, _answer(row, "answer", [1, 2]))


def _boolq(row: Columns) -> Prompt:
    given = [column for column in BOOLQ.labels if _normalised(row.get(column)) not in NO_LABELS]
    answers = {_answer(row, column, [False, True], [0, 1], ["no", "yes"]) for column in given}
    if len(answers) > 1:
        raise UserError(f"label is {row['label']!r} and answer is {row['answer']!r}, which contradict each other")
    context = f"{_text(row, 'passage')}\nQuestion: {_text(row, 'question')}?\nAnswer:"
    return _shared_context(context, ["no", "yes"], answers.pop())


def _lambada(row: Columns) -> Prompt:
    context, _, last_word = _text(row, "text").rpartition(" ")
    if not context.strip():
        raise UserError(f"text should be a passage and its last word, not {row['text']!r:.60}")
    return _shared_context(context, [last_word], 0)


CUSTOM = Benchmark(None, ("context", "choices"), ("answer",), _custom, "acc_norm")
HELLASWAG = Benchmark("HellaSwag", ("activity_label", "ctx_a", "ctx_b", "endings"), ("label",), _hellaswag, "acc_norm")
ARC = Benchmark("ARC", ("question", "choices"), ("answerKey",), _arc, "acc_norm")
OPENBOOKQA = Benchmark("OpenBookQA", ("question_stem", "choices"), ("answerKey",), _openbookqa, "acc_norm")
PIQA = Benchmark("PIQA", ("goal", "sol1", "sol2"), ("label",), _piqa, "acc_norm")
MMLU = Benchmark("MMLU", ("question", "choices"), ("answer",), _mmlu, None)
WINOGRANDE = Benchmark("WinoGrande", ("sentence", "option1", "option2"), ("answer",), _winogrande, None)
BOOLQ = Benchmark("BoolQ", ("passage", "question"), ("label", "answer"), _boolq, None)
LAMBADA = Benchmark("LAMBADA", ("text",), (), _lambada, "perplexity")
BENCHMARKS = (CUSTOM, HELLASWAG, ARC, OPENBOOKQA, PIQA, MMLU, WINOGRANDE, BOOLQ, LAMBADA)


def read_prompts(path: Path) -> tuple[Benchmark, list[tuple[str, Prompt]]]:
    """Detect which benchmark a file holds, and return it with each row's location and prompt."""
    unread = task_rows(path)
    first = next(unread, None)
    if first is None:
        raise UserError(f"{path} has no rows")
    with prefixed(f"{first.where}: "):  # A large file that is no task is refused before the rest of it is read.
        benchmark = _benchmark_of(first.columns, path)
    rows = [first, *unread]
    if not any(_has_label(row.columns, benchmark) for row in rows):
        rows = _labelled_from_file(rows, benchmark, path)
    prompts = []
    for where, columns in rows:
        with prefixed(f"{where}: "):
            if _benchmark_of(columns, path) is not benchmark:
                raise UserError("is of another kind than the first row. Keep each task in a file of its own")
            if not _has_label(columns, benchmark):
                raise UserError(f"has no {' or '.join(benchmark.labels)}, so it cannot be scored")
            prompts.append((where, benchmark.prompt(columns)))
    return benchmark, prompts


def _benchmark_of(row: Columns, path: Path) -> Benchmark:
    matches = [benchmark for benchmark in BENCHMARKS if all(column in row for column in benchmark.columns)]
    if CUSTOM in matches:
        return CUSTOM
    if isinstance(row.get("question"), dict):
        return _arc_or_openbookqa(row, path)
    if MMLU in matches:
        matches.remove(MMLU if "answerKey" in row or isinstance(row["choices"], dict) else ARC)
    # Many tables have a text. With other columns beside it, its last word is not what they ask for.
    if LAMBADA in matches and row.keys() - {"text", "domain"}:
        matches.remove(LAMBADA)
    if len(matches) > 1:
        raise UserError(f"has the columns of both {matches[0].name} and {matches[1].name}. Keep those of one")
    if not matches:
        raise UserError(
            f"has the columns {', '.join(row) or 'none':.200}. A task has context, choices and answer, or those of "
            + "; ".join(f"{each.name}: {', '.join(each.columns + each.labels[:1])}" for each in BENCHMARKS[1:])
            + " alone"
        )
    return matches[0]


def _arc_or_openbookqa(row: Columns, path: Path) -> Benchmark:
    """Tell ARC from OpenBookQA, whose rows have the same shape, by the file's name or the row's id."""
    words = re.findall("[a-z]+", path.name.lower())
    if {"openbookqa", "openbook", "obqa"} & set(words):
        return OPENBOOKQA
    if "arc" in words:
        return ARC
    if row.get("id") is None:
        raise UserError("could be of ARC or of OpenBookQA, and has no id. Put one of the two in the file's name")
    return OPENBOOKQA if OPENBOOKQA_ID.fullmatch(str(row["id"])) else ARC


def _has_label(row: Columns, benchmark: Benchmark) -> bool:
    return not benchmark.labels or any(_normalised(row.get(column)) not in NO_LABELS for column in benchmark.labels)


def _labelled_from_file(rows: list[TaskRow], benchmark: Benchmark, path: Path) -> list[TaskRow]:
    file = labels_file(path)
    if file.is_file():
        return with_labels(rows, benchmark.labels[0], file)
    problem = f"{path}: no row has its {' or '.join(benchmark.labels)}, and there is no {file.name} beside it"
    if benchmark in (HELLASWAG, PIQA, WINOGRANDE, BOOLQ):
        problem += f". The labels of {benchmark.name}'s test split are not published, so score its validation split"
    raise UserError(problem)


def _shared_context(context: str, choices: list[str], answer: int) -> Prompt:
    return Prompt([(context, choice) for choice in choices], answer)


def _text(row: Columns, column: str) -> str:
    value = row.get(column)
    if not isinstance(value, str):
        raise UserError(f"{column} should be text, not {value!r:.60}")
    return value


def _texts(row: Columns, column: str) -> list[str]:
    value = row.get(column)
    if not (isinstance(value, list) and len(value) > 1 and all(isinstance(each, str) for each in value)):
        raise UserError(f"{column} should be a list of two or more texts, not {value!r:.60}")
    return value


def _answer(row: Columns, column: str, *label_sets: Sequence[Any]) -> int:
    """Return the index of the choice that the row's label names. Each label set has one label for every choice."""
    for labels in label_sets:
        normalised = [_normalised(label) for label in labels]
        if _normalised(row[column]) in normalised:
            return normalised.index(_normalised(row[column]))
    raise UserError(f"{column} should be one of {', '.join(map(str, label_sets[0]))}, not {row[column]!r:.60}")


def _normalised(label: Any) -> str | None:
    """Return a label as lower-case text, whether it was saved as text or as a number."""
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    return None if label is None else str(label).strip().lower()
