"""Multiple-choice tasks, tokenized as lm-eval tokenizes them: each choice follows its context and one space."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from torchtitan_mini.config.validation import Task
from torchtitan_mini.data.cache_folder import digest_of
from torchtitan_mini.data.documents import checked_text
from torchtitan_mini.data.formats import NESTING_FORMATS, format_of
from torchtitan_mini.data.tables import table_values
from torchtitan_mini.data.text_source import TextSource
from torchtitan_mini.data.tokenizers import Tokenizer
from torchtitan_mini.utils.errors import UserError
from torchtitan_mini.utils.paths import user_path
from torchtitan_mini.utils.urls import is_url

COLUMNS = ("context", "choices", "answer")
MOST_MIB = 256  # Every rank holds all of it.


@dataclass(frozen=True)
class Question:
    answer: int
    characters: list[int]
    """Of each choice."""


class TaskData:
    def __init__(self, task: Task, tokenizer: Tokenizer, vocab_size: int, seq_len: int) -> None:
        self.questions: list[Question] = []
        self.sequences: list[np.ndarray] = []
        """Of all questions' choices in a row, with `~id` for the context, which is no target."""
        self._cut_contexts, path = 0, user_path(task.dataset_path)
        for number, (context, choices, answer) in enumerate(_rows(path), 1):
            where = f"{path}, row {number}"
            _check_row(context, choices, answer, where)
            # Space at the end of a context counts as the choice's, where a tokenizer would put it.
            alone, *joined = tokenizer.encode_batch([context.rstrip(), *(f"{context} {choice}" for choice in choices)])
            before = [*tokenizer.prefix, *alone.tolist()] or [tokenizer.eos_id]
            continuations = [ids[len(alone) :].tolist() for ids in joined]
            for index, ids in enumerate(continuations):
                if not 0 < len(ids) <= seq_len:
                    raise UserError(
                        f"{where}: choice {index} has {len(ids):,} tokens, and training.seq_len is {seq_len}"
                    )
                if (largest := max(before + ids)) >= vocab_size:
                    raise UserError(f"{where}: has token id {largest}, and model.vocab_size is {vocab_size}")
                self.sequences.append(np.array([*(~token for token in before), *ids][-seq_len - 1 :]))
            self._cut_contexts += len(before) + max(map(len, continuations)) > seq_len + 1
            self.questions.append(Question(answer, list(map(len, choices))))
        if not self.questions:
            raise UserError(f"{path} has no rows")

    def identity(self) -> str:
        return f"rows with digest {digest_of(repr(self.questions), np.concatenate(self.sequences).tolist())[:16]}"

    def describe(self) -> str:
        cut = f", of which {self._cut_contexts:,} have their context cut from the left" if self._cut_contexts else ""
        return f"{len(self.questions):,} questions{cut}"


def task_file_problem(name: str) -> str | None:
    if is_url(name):
        return "a task is read from a file on this machine, not from a URL. Copy it to each node"
    if not (path := user_path(name)).is_file():
        return f"there is no file {path}"
    if format_of(path) not in NESTING_FORMATS:
        return f"{path} should end in {', '.join(NESTING_FORMATS)}, since its choices are lists"
    return f"{path} is over {MOST_MIB} MiB" if path.stat().st_size > MOST_MIB << 20 else None


def _rows(path: Path) -> list[tuple[Any, ...]]:
    columns = []
    try:
        for column in COLUMNS:
            with path.open("rb") as file:
                columns.append([value for _, value in table_values(TextSource(path, file), column)])
    except UserError as error:
        raise UserError(str(error).replace(" (text_column)", "")) from None
    except Exception as error:  # Each reader and each kind of archive has errors of its own.
        raise UserError(f"{path} cannot be read: {error}") from None
    return list(zip(*columns, strict=True))


def _check_row(context: Any, choices: Any, answer: Any, where: str) -> None:
    if not isinstance(context, str):
        raise UserError(f"{where}: context should be text, not {context!r:.60}")
    if not (isinstance(choices, list) and len(choices) > 1 and all(isinstance(each, str) and each for each in choices)):
        raise UserError(f"{where}: choices should be a list of two or more texts, none empty, not {choices!r:.60}")
    if type(answer) is not int or not 0 <= answer < len(choices):
        raise UserError(f"{where}: answer should be an index from 0 to {len(choices) - 1}, not {answer!r:.60}")
    checked_text("".join([context, *choices]), "context", where)
