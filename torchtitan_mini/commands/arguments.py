"""What the commands' parsers share. Imports nothing heavy, so that `--help` is quick."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager

from torchtitan_mini.errors import UserError

FLAG_OF_KEY = {
    "model.tokenizer_path:": "--tokenizer:",
    "needs model.tokenizer_path": "needs --tokenizer",
    "model.eos_id:": "--eos-id:",
    "(text_column)": "(--text-column)",
    "validation.dataset_path:": "--data:",
    "training.seq_len": "--seq-len",
}


@contextmanager
def speaking_of_flags() -> Iterator[None]:
    """The readers speak of config keys, and here the user has typed flags."""
    try:
        yield
    except OSError as error:
        raise UserError(f"{error.filename}: {error.strerror}" if error.filename else str(error)) from error
    except UserError as error:
        message = str(error)
        for key, flag in FLAG_OF_KEY.items():
            message = message.replace(key, flag)
        raise UserError(message) from error


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"should be a positive integer, not {text!r}")
    return int(text)


def model_parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"torchtitan-mini {command}", description=description)
    parser.add_argument("model", metavar="MODEL", help="a step's folder, a dump folder, or a Hugging Face model")
    parser.add_argument("--tokenizer", metavar="T", help="as model.tokenizer_path (default: the model's own)")
    parser.add_argument("--eos-id", type=int, metavar="ID", help="as model.eos_id")
    return parser
