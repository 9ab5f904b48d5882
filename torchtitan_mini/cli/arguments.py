"""This module holds the arguments that several commands share.

The module imports no torch, so that `--help` is quick.
"""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager

from torchtitan_mini.config.schema import Source
from torchtitan_mini.config.spelling import keys_spelt_as
from torchtitan_mini.data import source_problems
from torchtitan_mini.data.readers.discover import DataFiles, find_data_files
from torchtitan_mini.utils.errors import UserError, prefixed, raise_if_any

SOURCE_FLAGS = {
    "dataset_path": "--data",
    "dataset_split": "--dataset-split",
    "text_column": "--text-column",
    "token_dtype": "--token-dtype",
}
FLAG_OF_KEY = {
    "model.tokenizer_path": "--tokenizer",
    "model.name": "--model-class",
    "model.eos_id": "--eos-id",
    "training.seq_len": "--seq-len",
    **{section + key: flag for section in ("", "training.", "validation.") for key, flag in SOURCE_FLAGS.items()},
}


@contextmanager
def errors_use_flag_names() -> Iterator[None]:
    """Make the block's errors name this command's flags in place of config keys. An OSError becomes a UserError."""
    try:
        with keys_spelt_as(FLAG_OF_KEY):
            yield
    except OSError as error:
        raise UserError(f"{error.filename}: {error.strerror}" if error.filename else str(error)) from error


def positive(text: str) -> int:
    """Parse an argument that must be a positive integer."""
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"should be a positive integer, not {text!r}")
    return int(text)


def not_empty(text: str) -> str:
    """Refuse an empty argument. An unset shell variable would otherwise name the whole working directory."""
    if not text:
        raise argparse.ArgumentTypeError("cannot be empty")
    return text


def add_data_arguments(parser: argparse.ArgumentParser, for_scoring: bool = False, allows_tokens: bool = False) -> None:
    """Add --data and the flags that say how to read it. Data for scoring is optional."""
    content = "text or tokens" if allows_tokens else "text"
    default_split = "validation, else test" if for_scoring else "train"
    parser.add_argument(
        "--data", required=not for_scoring, type=not_empty, metavar="PATH", help=f"a file, folder or glob of {content}"
    )
    parser.add_argument(
        "--text-column",
        default="text",
        type=not_empty,
        metavar="NAME",
        help="the column of a table that holds the text (default: text)",
    )
    parser.add_argument(
        "--dataset-split",
        type=not_empty,
        metavar="NAME",
        help=f"the split to read, if the folder has several (default: {default_split})",
    )
    if allows_tokens:
        parser.add_argument(
            "--token-dtype",
            choices=["uint16", "uint32", "int32"],
            help="the type of the ids in token files that have no header",
        )


def add_eos_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--eos-id", type=int, metavar="ID", help="the token that ends a document (default: the tokenizer's)"
    )


def source_of(arguments: argparse.Namespace) -> Source:
    """Return the source that --data and its flags name, unchecked."""
    return Source(
        dataset_path=arguments.data,
        dataset_split=arguments.dataset_split,
        text_column=arguments.text_column,
        token_dtype=getattr(arguments, "token_dtype", None),
    )


def data_source(arguments: argparse.Namespace) -> Source:
    """Return the checked source that --data names for scoring."""
    source = source_of(arguments)
    raise_if_any(source_problems(source, "validation"))
    return source


def text_files(arguments: argparse.Namespace) -> DataFiles:
    """Return the text files that --data names, and print which files are left out."""
    source = source_of(arguments)
    with prefixed("--data: "):
        files = find_data_files(source, "training")
    if files.are_tokens:
        raise UserError(f"--data: {arguments.data} holds tokens, not text")
    if source.text_column != "text":
        raise_if_any(source_problems(source, "training"))
    left_out = files.left_out()
    if left_out:
        print(f"{arguments.data}: {', '.join(left_out)}")
    return files


def model_parser(command: str, description: str, runs_model: bool = True) -> argparse.ArgumentParser:
    """Return the parser of a command that opens a stored model."""
    parser = argparse.ArgumentParser(prog=f"torchtitan-mini {command}", description=description)
    parser.add_argument(
        "model", metavar="MODEL", help="a checkpoint's folder, a run's dump folder, or a Hugging Face model"
    )
    parser.add_argument(
        "--tokenizer", metavar="T", help="a tokenizer's file, folder or hub name (default: the model's own)"
    )
    add_eos_argument(parser)
    if runs_model:
        parser.add_argument(
            "--model-class", metavar="package.module:Class", help="the model's class, if the run trained your own"
        )
        parser.add_argument("--device", choices=["auto", "cpu"], default="auto", help="auto uses a GPU if there is one")
    return parser
