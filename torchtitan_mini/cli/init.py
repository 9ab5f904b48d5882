"""`torchtitan-mini init` writes a complete config for some data and a size, a budget or a model to start from."""

import argparse
import os
from contextlib import suppress

from torchtitan_mini.cli.arguments import (
    add_data_arguments,
    add_eos_argument,
    errors_use_flag_names,
    not_empty,
    positive,
    source_of,
)
from torchtitan_mini.cli.plan import Amount, add_hardware_arguments, check_hardware_arguments
from torchtitan_mini.config.schema import Source
from torchtitan_mini.config.section import MAX_COUNT
from torchtitan_mini.recipe import rules
from torchtitan_mini.storage.paths import output_path
from torchtitan_mini.utils.amounts import parse_amount
from torchtitan_mini.utils.console import start_logging
from torchtitan_mini.utils.errors import UserError

MAX_FILES = 64
MAX_SEQ_LEN = 2**24
GPU_HOURS = Amount("H", "the budget, for which the best size and length are chosen", 1e-12, 1e9, "100 GPU-hours")


def main(argv: list[str]) -> None:
    parser = _parser()
    arguments = parser.parse_args(argv)
    _check(parser, arguments)
    try:
        " ".join(argv).encode()
    except UnicodeEncodeError:
        raise UserError("A path is not UTF-8, and so cannot be written into a config. Rename it") from None
    is_builtin = arguments.data == "builtin" and not os.path.lexists("builtin")
    source = source_of(arguments)
    if is_builtin:
        source = Source(**source.model_dump(exclude={"dataset_path"}))

    from torchtitan_mini.planner.request import Hardware
    from torchtitan_mini.recipe.choose import Request, choose
    from torchtitan_mini.recipe.layout import find_machine
    from torchtitan_mini.recipe.output import summary, write_files
    from torchtitan_mini.runtime.device import gpu_count

    request = Request(
        out=output_path("OUT", arguments.out),
        source=source,
        sizes=arguments.size,
        gpu_hours=arguments.gpu_hours,
        start=arguments.start,
        lengths=arguments.tokens,
        tokenizer=arguments.tokenizer,
        eos_id=arguments.eos_id,
        seq_len=arguments.seq_len,
        family=arguments.family,
        optimizer=arguments.optimizer,
    )
    arguments.gpus = arguments.gpus or gpu_count() or 1
    check_hardware_arguments(parser, arguments)
    machine = find_machine(Hardware.from_flags(vars(arguments)))
    start_logging(shown=False)
    with errors_use_flag_names():
        chosen = choose(request, machine)
        write_files(chosen)
    print(summary(request, machine, chosen))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torchtitan-mini init",
        description="Write a complete config, with a comment on each choice. No file is overwritten.",
        allow_abbrev=False,
    )
    parser.add_argument("out", type=not_empty, metavar="OUT", help="the TOML file to write, or a folder for several")
    add_data_arguments(parser, allows_tokens=True)
    model = parser.add_mutually_exclusive_group(required=True)
    model.add_argument(
        "--size",
        type=_counts,
        default=(),
        metavar="N",
        help="the parameters outside the embedding and the head, such as 150M, or a ladder such as 20M,60M,200M",
    )
    model.add_argument("--gpu-hours", type=GPU_HOURS.parse, metavar=GPU_HOURS.metavar, help=GPU_HOURS.help)
    model.add_argument(
        "--from",
        dest="start",
        type=not_empty,
        metavar="MODEL",
        help="continue or fine-tune a run, a checkpoint or a Hugging Face model",
    )
    parser.add_argument(
        "--tokens",
        type=_counts,
        default=(),
        metavar="N",
        help="the run's length, such as 3B, or several lengths for each size (default: compute-optimal)",
    )
    parser.add_argument(
        "--tokenizer",
        type=not_empty,
        metavar="T",
        help="a tokenizer's file, folder or hub name, or bytes (default: the model's or the data's, else a new one)",
    )
    add_eos_argument(parser)
    parser.add_argument("--seq-len", type=positive, metavar="N", help="the tokens in a sequence (default: by size)")
    parser.add_argument("--family", type=not_empty, metavar="NAME", help=f"the architecture (default: {rules.FAMILY})")
    parser.add_argument(
        "--optimizer",
        type=_optimizer,
        metavar="NAME",
        help=f"{' or '.join(rules.OPTIMIZERS)} (default: {rules.OPTIMIZERS[0]}, but AdamW with --from)",
    )
    parser.add_argument("--gpus", type=positive, metavar="N", help="the GPUs in all nodes (default: this machine's)")
    add_hardware_arguments(parser, without=["--mfu"])
    return parser


def _check(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    if arguments.gpu_hours and arguments.tokens:
        parser.error("--gpu-hours chooses the tokens. Leave --tokens out, or give --size in place of the budget")
    if arguments.start and arguments.family:
        parser.error("--from brings its own family. Leave --family out")
    if arguments.eos_id is not None and not (arguments.tokenizer or arguments.start):
        parser.error("--eos-id is one of a tokenizer's ids. Name that with --tokenizer")
    runs = max(len(arguments.size), 1) * max(len(arguments.tokens), 1)
    if runs == 1 and (arguments.out.endswith(os.sep) or os.path.isdir(arguments.out)):
        parser.error(f"OUT is a folder. For one run, name a file, such as {os.path.join(arguments.out, 'run.toml')}")
    if runs > MAX_FILES:
        parser.error(f"--size and --tokens may give at most {MAX_FILES} runs")
    if (arguments.seq_len or 0) > MAX_SEQ_LEN:
        parser.error(f"--seq-len can be at most {MAX_SEQ_LEN:,}")


def _counts(text: str) -> tuple[int, ...]:
    """Parse a list of different counts, such as 20M,60M."""
    with suppress(ValueError):
        amounts = [parse_amount(part.strip()) for part in text.split(",")]
        counts = tuple(map(round, amounts))
        if len(set(counts)) < len(counts):
            raise argparse.ArgumentTypeError(f"names the same number twice in {text!r}")
        if min(amounts) >= 1 and max(amounts) <= MAX_COUNT:
            return counts
    raise argparse.ArgumentTypeError(f"should be a count such as 150M, or several such as 20M,60M, not {text!r}")


def _optimizer(text: str) -> str:
    for name in rules.OPTIMIZERS:
        if name.lower() == text.lower():
            return name
    raise argparse.ArgumentTypeError(f"should be {' or '.join(rules.OPTIMIZERS)}, not {text!r}")
