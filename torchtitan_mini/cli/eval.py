"""`torchtitan-mini eval` measures a model's loss on text or tokens, and its accuracy on tasks."""

import argparse
import json
import math
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from torchtitan_mini.cli.arguments import add_data_arguments, data_source, errors_use_flag_names, model_parser, positive
from torchtitan_mini.config.flags import parse_flags
from torchtitan_mini.utils.console import start_logging
from torchtitan_mini.utils.errors import Problems, UserError, raise_if_any

TOKENS_AT_ONCE = 2048
FORMATS = {"perplexity": ".2f", "tokens": ","}
DESCRIPTION = """Score --data and each --task, in float32. With neither flag, score the sets and tasks in the
[validation] table of MODEL's run, or of --job.config_file. Flags such as --validation.tokens override that table."""


def main(argv: list[str]) -> None:
    parser = model_parser("eval", DESCRIPTION)
    add_data_arguments(parser, for_scoring=True, allows_tokens=True)
    parser.add_argument(
        "--task",
        action="append",
        default=[],
        metavar="FILE",
        help="a published benchmark, or a file of your own questions; may be repeated",
    )
    parser.add_argument("--seq-len", type=positive, metavar="N", help="tokens in a sequence (default: the run's)")
    parser.add_argument(
        "--max-sequences", type=positive, metavar="N", help="score only the first N sequences (default: all)"
    )
    parser.add_argument(
        "--document-masking",
        action=argparse.BooleanOptionalAction,
        help="keep tokens from attending to other documents (default: the run's setting)",
    )
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    arguments, flags = parser.parse_known_args(argv)
    with errors_use_flag_names(), redirect_stdout(sys.stderr):  # Standard output is for the result alone.
        start_logging()
        result = _evaluate(arguments, flags)
    if arguments.json:
        print(json.dumps(result))
    else:
        print("  ".join(f"{name}: {value:{FORMATS.get(name, '.4f')}}" for name, value in result.items()))


def _named_tasks(files: list[str]) -> list[tuple[str, str]]:
    """Return a name and a path for each task. The name is the file's, or the whole path if two files share a name."""
    names = [Path(file).name.partition(".")[0] for file in files]
    return [(name if name and names.count(name) == 1 else file, file) for name, file in zip(names, files, strict=True)]


def _evaluate(arguments: argparse.Namespace, flags: list[str]) -> dict[str, Any]:
    from tqdm import tqdm

    from torchtitan_mini.convert.stored import StoredModel, chosen_device
    from torchtitan_mini.data.tasks.files import task_file_problem
    from torchtitan_mini.evaluate.scorer import model_scorer
    from torchtitan_mini.evaluate.validation import figures, score_sets
    from torchtitan_mini.job.stored_run import Request, held_out_for
    from torchtitan_mini.model.definition import ModelDefinition
    from torchtitan_mini.model.own_forward import examine_forward

    raise_if_any(f"--task: {problem}" for problem in map(task_file_problem, arguments.task) if problem)
    tasks = _named_tasks(arguments.task)
    source = data_source(arguments) if arguments.data else None
    stored = StoredModel(arguments.model, arguments.tokenizer, arguments.eos_id)
    problems: Problems = []
    request = Request(
        source=source,
        tasks=tasks,
        seq_len=arguments.seq_len,
        max_sequences=arguments.max_sequences,
        document_masking=arguments.document_masking,
        overrides=parse_flags(flags, problems),
    )
    raise_if_any(problems)
    held_out, seq_len, document_end = held_out_for(stored, request, arguments.eos_id)
    print(f"Scoring {stored.weights.name}", *held_out.describe(), sep="\n")
    with chosen_device(arguments.device) as device:
        model = stored.load(arguments.model_class, device)
        model.document_end = document_end
        forward = examine_forward(ModelDefinition(stored.args, arguments.model_class, stored.weights.kwargs), seq_len)
        scorer = model_scorer(model, device, math.ceil(TOKENS_AT_ONCE / seq_len), seq_len, forward.has_own_loss)
        scores = score_sets(
            scorer, held_out, lambda batches: iter(tqdm(batches, unit="batch", leave=False, disable=None))
        )
        found = figures(scorer, held_out, scores)
    for name, value in found.items():
        if name.startswith("task_") and not math.isfinite(value):
            raise UserError(f"{arguments.model} has a {name} of {value}, so its weights are unusable")
    if not scores:
        return found
    loss = found["val_loss"]
    if math.isnan(loss) or loss >= math.log(sys.float_info.max):  # The perplexity would not be finite.
        raise UserError(f"{arguments.model} has a loss of {loss}, so its weights are unusable")
    overall = {"loss": loss, "perplexity": math.exp(loss), "tokens": sum(score.targets for score in scores.values())}
    return overall | found
