"""`torchtitan-mini plan` predicts whether a job fits a cluster and what it costs. It needs no GPU, download or data."""

import argparse
import json
import sys
from collections.abc import Collection
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass

from torchtitan_mini.cli.arguments import positive
from torchtitan_mini.config.load import config_from_flags
from torchtitan_mini.utils.console import start_logging

# A plan builds the device mesh's table of ranks in real memory.
MAX_RANKS = 2**17
MAX_GPUS_PER_NODE = 1024


@dataclass(frozen=True)
class Amount:
    """An Amount is a flag that takes a number. Its bounds are wide, and only catch a wrong unit, zero or NaN."""

    metavar: str
    help: str
    least: float
    most: float
    example: str

    def parse(self, text: str) -> float:
        with suppress(ValueError):
            if self.least <= float(text) <= self.most:
                return float(text)
        raise argparse.ArgumentTypeError(
            f"should be from {self.least:g} to {self.most:,.0f}, such as {self.example}, not {text!r}"
        )


AMOUNTS = {
    "--gpu-memory-gib": Amount("G", "one GPU's memory; without --card, the GPU is an H100", 0.0001, 100_000, "80 GiB"),
    "--peak-tflops": Amount(
        "T", "a GPU's dense bfloat16 peak, in place of the published figure", 0.01, 100_000, "989 TFLOP/s"
    ),
    "--memory-tbps": Amount("B", "a GPU's memory bandwidth, in place of the published figure", 0.01, 100, "3.35 TB/s"),
    "--network-gbps": Amount("G", "each GPU's bandwidth to other nodes (default: 400)", 0.01, 20_000, "400 Gbit/s"),
    "--price": Amount("D", "the price of a GPU-hour, to compute the run's cost", 0.001, 100_000, "2.50 a GPU-hour"),
    "--mfu": Amount("PERCENT", "assume this MFU in place of the predicted one", 1, 100, "40 per cent"),
}


def add_hardware_arguments(parser: argparse.ArgumentParser, without: Collection[str] = ()) -> None:
    """Add the flags that describe the GPUs, other than their number."""
    parser.add_argument("--card", metavar="NAME", help="the GPU model, such as A100 or H200, or cpu for CPU ranks")
    parser.add_argument("--gpus-per-node", type=positive, metavar="N", help="the number of GPUs in a node (default: 8)")
    for flag, amount in AMOUNTS.items():
        if flag not in without:
            parser.add_argument(flag, type=amount.parse, metavar=amount.metavar, help=amount.help)


def check_hardware_arguments(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if options.gpus > MAX_RANKS:
        parser.error(f"--gpus can be at most {MAX_RANKS:,}")
    node = options.gpus_per_node
    if node and node > MAX_GPUS_PER_NODE:
        parser.error(f"--gpus-per-node can be at most {MAX_GPUS_PER_NODE:,}")
    if node and options.gpus > node and options.gpus % node:
        parser.error(
            f"--gpus-per-node {node} does not divide --gpus {options.gpus}, and all nodes must be the same size"
        )


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="torchtitan-mini plan",
        description="Predict a job's size, peak memory, time and cost, by tracing a step on fake tensors.",
        epilog="All other flags are those of train: --job.config_file FILE, and --section.key value.",
        allow_abbrev=False,
    )
    parser.add_argument("--gpus", required=True, type=positive, metavar="N", help="the number of GPUs in all nodes")
    add_hardware_arguments(parser)
    parser.add_argument("--search", action="store_true", help="rank the layouts that fit, at the same global batch")
    parser.add_argument("--json", action="store_true", help="print the plan as one JSON object")
    options, config_flags = parser.parse_known_args(argv)
    if options.card is None and not options.gpu_memory_gib:
        parser.error("give --gpu-memory-gib, or a --card")
    check_hardware_arguments(parser, options)

    from torchtitan_mini.planner.report import make_report
    from torchtitan_mini.planner.request import Hardware, resolve_request
    from torchtitan_mini.planner.text import as_text

    hardware = Hardware.from_flags(vars(options))
    start_logging(shown=False)
    # A user's model or optimizer may print, and standard output is for the plan alone.
    with redirect_stdout(sys.stderr):
        config, problems = config_from_flags(config_flags)
        request = resolve_request(config, hardware, problems)
        report = make_report(request, options.search)
    print(json.dumps(report) if options.json else as_text(report))
