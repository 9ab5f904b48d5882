"""This package is the `torchtitan-mini` program. Each command is a module with a `main(argv)`."""

import importlib
import signal
import sys
from contextlib import suppress

from torchtitan_mini.utils.collector import reduce_full_collections
from torchtitan_mini.utils.console import start_logging
from torchtitan_mini.utils.errors import UserError, is_disk_full
from torchtitan_mini.utils.tables import aligned

COMMANDS = {
    "init": "write a complete config for your data and a size or a budget",
    "train": "train a model, as run_llama_train.sh does",
    "plan": "say whether a job fits a cluster, and find layouts that do",
    "sweep": "train one run for each combination of settings",
    "compare": "rank runs, and show the settings in which they differ",
    "fit": "fit a scaling law to runs, and predict larger ones",
    "check": "check a model's gradients in each parallel layout against a plain training loop",
    "inspect": "show the batch of any step, decoded",
    "tokenize": "turn text into token files ahead of a run",
    "train-tokenizer": "train a SentencePiece tokenizer on your own text",
    "average": "average the weights of several checkpoints",
    "export": "write a checkpoint as a Hugging Face model folder",
    "eval": "measure a model's loss and perplexity on text",
    "generate": "continue a prompt with a model",
}


def main() -> None:
    """Run the command that the first argument names, and print a user's mistake without a traceback."""
    command, *argv = sys.argv[1:] or ["--help"]
    if command not in COMMANDS:
        listing = "".join(f"\n  {line}" for line in aligned(list(COMMANDS.items()), "<<"))
        usage = f"usage: torchtitan-mini COMMAND [--help]\n{listing}"
        if command not in ("-h", "--help"):
            sys.exit(f"Error: there is no command {command!r}\n{usage}")
        print(usage)
        return
    reduce_full_collections()
    try:
        start_logging()
        # The import is late, so that no command waits for the libraries of another.
        importlib.import_module(f"torchtitan_mini.cli.{command.replace('-', '_')}").main(argv)
        sys.stdout.flush()  # At exit, Python would only warn if the output could not be written.
    except UserError as error:
        sys.exit(f"Error: {error}")
    except BrokenPipeError:  # The output's reader, such as `head`, has had enough.
        _close_output()
        sys.exit(128 + signal.SIGPIPE)
    except OSError as error:
        if error.filename:
            sys.exit(f"Error: {error.filename}: {error.strerror}")
        if not is_disk_full(error):
            raise
        _close_output()
        sys.exit(f"Error: could not write the output: {error.strerror}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _close_output() -> None:
    """Close standard output, so that Python does not try to write the rest of it at exit."""
    with suppress(OSError):
        sys.stdout.close()
