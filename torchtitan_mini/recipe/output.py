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
from torchtitan_mini.storage.atomic import errors_name
from torchtitan_mini.utils.amounts import format_amount
from torchtitan_mini.utils.divisors import divisors
from torchtitan_mini.utils.tables import aligned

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
            for folder in reversed(path.parents):
                if not folder.is_dir():
                    folder.mkdir(exist_ok=True)
                    undo.callback(folder.rmdir)
            with errors_name(path), path.open("xb") as file:
                undo.callback(path.unlink)
                file.write(content)
        undo.pop_all()


def summary(request: Request, machine: Machine, chosen: list[Chosen]) -> str:
    """Describe the runs, and give the command that starts them."""
    table = [*_table(chosen, machine), ""] if request.is_ladder else []
    lines = list(_ladder_lines(chosen, machine) if request.is_ladder else _run_lines(chosen[0], machine))
    data = chosen[0].recipe.data
    if data.longest_conversation > data.seq_len + 1:
        lines.append(
            f"Conversations of over {data.seq_len:,} tokens are cut into parts, which do not see each other. The "
            f"longest in a sample has {data.longest_conversation:,}, and that --seq-len would keep it whole."
        )
    vocabulary = data.vocabulary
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
    return "\n".join([*table, *wrapped, "", *_next_lines(request, machine)])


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
        yield f"  {_time_line(chosen.gpu_hours, machine)}"
    if recipe.timing:
        yield f"  The optimizer takes {recipe.timing.optimizer_share:.1%} of a step.{_optimizer_advice(chosen)}"
    if recipe.batch_size > rules.MAX_BATCH_GROWTH * recipe.best_batch_size:
        yield f"  The best batch has {recipe.best_batch_size:,} sequences, so fewer ranks would reach a lower loss."


def _is_optimizer_slow(recipe: Recipe) -> bool:
    return recipe.timing is not None and recipe.timing.optimizer_share > rules.MAX_OPTIMIZER_SHARE


def _optimizer_advice(chosen: Chosen) -> str:
    if not _is_optimizer_slow(chosen.recipe):
        return ""
    advice = " A larger batch would lower that share, but raise the loss."
    fewer = chosen.on_fewer_gpus
    if fewer and fewer.timing and fewer.choice:
        advice += (
            f" This run is too small for its GPUs: with --gpus {fewer.choice.layout.world_size}, the share is "
            f"{fewer.timing.optimizer_share:.1%}, at a batch of {fewer.batch_size:,}."
        )
    return advice


def _table(chosen: list[Chosen], machine: Machine) -> list[str]:
    """Return a row for each run of a ladder."""
    header = ["file", "layers", "width", "size", "all parameters", "tokens", "epochs", "batch", "steps"]
    rows = [[*header, "GPU-hours", "optimizer"] if machine.card.is_gpu else header]
    for file, recipe, gpu_hours, _ in chosen:
        args = recipe.model.args
        amounts = map(format_amount, (recipe.size, recipe.model.parameter_count, recipe.tokens))
        row = [str(file), str(args.n_layers), f"{args.dim:,}", *amounts, f"{rounded(recipe.epochs):,.10g}"]
        row += [f"{recipe.batch_size:,} x {recipe.data.seq_len:,}", f"{recipe.steps:,}"]
        if gpu_hours and recipe.timing:
            row += [format_predicted(gpu_hours), f"{recipe.timing.optimizer_share:.1%}"]
        rows.append(row)
    return list(aligned(rows, "<" + ">" * (len(rows[0]) - 1)))


def _ladder_lines(chosen: list[Chosen], machine: Machine) -> Iterator[str]:
    longest = max((each.recipe for each in chosen), key=lambda recipe: recipe.tokens)
    yield f"Each run trains a {longest.model_keys['name']} with {longest.optimizer}."
    yield _data_line(longest, "the longest run takes")
    if machine.card.is_gpu:
        yield _time_line(sum(each.gpu_hours or 0 for each in chosen), machine)
    if machine.gpus > 1 and any(_is_optimizer_slow(each.recipe) for each in chosen):
        yield (
            f"The optimizer takes over {rules.MAX_OPTIMIZER_SHARE:.0%} of some runs' steps. Small runs cost less with "
            "fewer --gpus, and `sweep --jobs` trains several at a time."
        )


def _time_line(gpu_hours: float, machine: Machine) -> str:
    time = format_duration(gpu_hours / machine.gpus / 24)
    price = machine.hardware.price
    cost = f" At {price:,g} a GPU-hour, it costs {price * gpu_hours:,.2f}." if price else ""
    return f"On {machine}, it is predicted to take {time} and {format_predicted(gpu_hours)} GPU-hours.{cost}"


def _data_line(recipe: Recipe, verb: str = "that makes") -> str:
    available = f"The data has about {format_amount(recipe.data.training_tokens)} tokens to train on"
    if recipe.epochs <= 1.05:
        return f"{available}."
    line = f"{available}, so {verb} {rounded(recipe.epochs):,.10g} epochs."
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
