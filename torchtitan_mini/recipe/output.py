"""This module writes the files that `init` has chosen, and describes them to the user."""

import shlex
import textwrap
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from torchtitan_mini.planner.cost import ERROR
from torchtitan_mini.planner.text import WIDTH, format_duration, format_predicted
from torchtitan_mini.recipe import rules
from torchtitan_mini.recipe.choose import Chosen, Request
from torchtitan_mini.recipe.layout import Machine
from torchtitan_mini.recipe.recipe import Recipe, rounded
from torchtitan_mini.recipe.settings import document_of
from torchtitan_mini.runtime import device as devices
from torchtitan_mini.utils.amounts import format_amount
from torchtitan_mini.utils.divisors import divisors

# Up to this many epochs are about as good as new text (Muennighoff et al., "Scaling Data-Constrained Language Models").
HARMLESS_EPOCHS = 4


def write_files(chosen: list[Chosen]) -> None:
    """Write the configs and any new tokenizer. No file is replaced, and if one cannot be written, none stays."""
    contents = {each.file: document_of(each.recipe).text.encode() for each in chosen}
    vocabulary = chosen[0].recipe.data.vocabulary
    if vocabulary.path and vocabulary.content:
        contents[Path(vocabulary.path)] = vocabulary.content
    with ExitStack() as undo:
        for path, content in contents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                undo.callback(path.unlink)
                file.write(content)
        undo.pop_all()


def summary(request: Request, machine: Machine, chosen: list[Chosen]) -> str:
    """Describe the runs, and give the command that starts them."""
    lines = [line for each in chosen for line in _run_lines(each, machine)]
    vocabulary = chosen[0].recipe.data.vocabulary
    if vocabulary.content:
        lines.append(f"{vocabulary.path}: a tokenizer of {vocabulary.rows:,} ids, trained on the data.")
    elif not vocabulary.tokenizer:
        lines.append(vocabulary.reason)
    if machine.card.is_gpu:
        lines.append(f"A predicted speed may be off by {ERROR:.0%}, and leaves out start-up, compilation and saves.")
    else:
        lines.append("A CPU's time is not predicted. With --card, init plans for a GPU.")
    wrapped = (
        textwrap.fill(line, WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
        for line in lines
    )
    return "\n".join([*wrapped, "", *_next_lines(request, machine)])


def _run_lines(chosen: Chosen, machine: Machine) -> Iterator[str]:
    recipe = chosen.recipe
    args = recipe.model.args
    active = f", {format_amount(recipe.active_size)} of them active" if recipe.active_size < recipe.size else ""
    yield f"{chosen.file}: {recipe.model_keys['name']}, with {args.n_layers} layers of width {args.dim:,}."
    yield (
        f"  It has {format_amount(recipe.size)} parameters{active}, and "
        f"{format_amount(recipe.model.parameter_count)} with the embedding and the head."
    )
    yield (
        f"  It trains with {recipe.optimizer} on {format_amount(recipe.tokens)} tokens, in {recipe.steps:,} steps of "
        f"{recipe.batch_size:,} x {recipe.data.seq_len:,}."
    )
    yield f"  {_data_line(recipe)}"
    if chosen.gpu_hours:
        time = format_duration(chosen.gpu_hours / machine.gpus / 24)
        price = machine.hardware.price
        cost = f" At {price:,g} a GPU-hour, it costs {price * chosen.gpu_hours:,.2f}." if price else ""
        hours = format_predicted(chosen.gpu_hours)
        yield f"  On {machine}, it is predicted to take {time} and {hours} GPU-hours.{cost}"
    if recipe.timing:
        share = recipe.timing.optimizer_share
        advice = ", since each GPU has little else to do" if share > rules.MAX_OPTIMIZER_SHARE else ""
        yield f"  The optimizer takes {share:.1%} of a step{advice}."
    if recipe.batch_size > rules.MAX_BATCH_GROWTH * recipe.best_batch_size:
        yield f"  The best batch has {recipe.best_batch_size:,} sequences, so fewer ranks would reach a lower loss."


def _data_line(recipe: Recipe) -> str:
    available = f"The data has about {format_amount(recipe.data.training_tokens)} tokens to train on"
    if recipe.epochs <= 1.05:
        return f"{available}."
    line = f"{available}, so that makes {rounded(recipe.epochs):,.10g} epochs."
    if recipe.epochs > HARMLESS_EPOCHS:
        line += f" Beyond about {HARMLESS_EPOCHS}, a model starts to memorize: add data, or train on fewer tokens."
    return line


def _next_lines(request: Request, machine: Machine) -> Iterator[str]:
    files = [_argument(file) for file in request.files]
    per_node = divisors(machine.gpus, machine.cluster.gpus_per_node)[-1] if machine.card.is_gpu else machine.gpus
    nodes = machine.gpus // per_node
    commands = [["train", "--job.config_file", file] for file in files]
    if nodes > 1:
        variables = f"NGPU={per_node} NNODES={nodes} "
        yield "Next, run this on each node, with its NODE_RANK (from 0) and the first node's name in MASTER_ADDR:"
    else:
        variables = "" if machine.gpus == (devices.gpu_count() or 1) else f"NGPU={per_node} "
        yield "Next:"
    if request.is_ladder and nodes == 1:  # A sweep's runs have one node each.
        commands = [["sweep", *files, "--out", _argument(request.out / "runs")]]
    for words in commands:
        yield f"  {variables}torchtitan-mini {shlex.join(words)}"


def _argument(path: Path) -> str:
    """Return a path in a form that no command takes for a flag."""
    return f"./{path}" if str(path).startswith("-") else str(path)
