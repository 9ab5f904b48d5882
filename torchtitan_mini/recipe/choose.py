"""This module makes the choices for one call of `init`, in the order in which they depend on each other."""

import math
import os
from dataclasses import dataclass, replace
from functools import cache
from itertools import count, product
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from torchtitan_mini.config.schema import Source
from torchtitan_mini.convert.formats import open_weights
from torchtitan_mini.data import source_problems
from torchtitan_mini.data.readers.discover import find_data_files
from torchtitan_mini.model.definition import ModelDefinition
from torchtitan_mini.model.families import FAMILIES
from torchtitan_mini.planner.cost import phase_costs
from torchtitan_mini.planner.request import resolve_request
from torchtitan_mini.recipe import rules
from torchtitan_mini.recipe.budget import best_run, within_budget
from torchtitan_mini.recipe.layout import Machine, fit_to, on_fewer_gpus, require_room
from torchtitan_mini.recipe.recipe import Data, Recipe, Start, active_size, rounded
from torchtitan_mini.recipe.settings import document_of
from torchtitan_mini.recipe.shapes import MAX_SIZE, MIN_SIZE, define, shape_keys
from torchtitan_mini.recipe.survey import Survey, TokenCount, survey
from torchtitan_mini.recipe.vocabulary import Vocabulary, affordable_size, existing_vocabulary, trained_vocabulary
from torchtitan_mini.utils.amounts import format_amount
from torchtitan_mini.utils.errors import UserError, collect_problems, prefixed, raise_if_any

MIN_STEPS = 2
MIN_SEQ_LEN = 8
# By default, the data is cut into at least this many sequences.
MIN_SEQUENCES = 64
# The holdout is at most the usual share of the data. It may grow to the larger one, to have a few sequences.
USUAL_HOLDOUT = 0.05
MAX_HOLDOUT = 0.25
MIN_HELD_SEQUENCES = 4
# Long conversations are cut at this length.
CHAT_SEQ_LEN = 4096
# A trained model goes on with sequences of at least this length, if its context and the data allow.
CONTINUING_SEQ_LEN = 1024


@dataclass(frozen=True, kw_only=True)
class Request:
    """A Request holds the flags of `init`. It has exactly one of `sizes`, `gpu_hours` and `start`."""

    out: Path
    source: Source
    sizes: tuple[int, ...] = ()
    gpu_hours: float | None = None
    start: str | None = None
    lengths: tuple[int, ...] = ()
    """`lengths` has the values of --tokens. Each size is trained for each of them."""
    tokenizer: str | None = None
    eos_id: int | None = None
    seq_len: int | None = None
    family: str | None = None
    optimizer: str | None = None

    @property
    def runs(self) -> list[tuple[int | None, int | None]]:
        """Return each run's size and tokens, with None for what is yet to be chosen."""
        return list(product(self.sizes or [None], self.lengths or [None]))

    @property
    def is_ladder(self) -> bool:
        return len(self.runs) > 1

    @property
    def files(self) -> list[Path]:
        """Return the config file of each run. In a ladder, its name says what differs from the other runs."""
        if not self.is_ladder:
            return [self.out]
        sizes = [format_amount(size, 15) for size in self.sizes] or ["model"]
        lengths = [f"-{format_amount(tokens, 15)}" for tokens in self.lengths] if len(self.lengths) > 1 else [""]
        return [self.out / f"{size}{length}.toml" for size, length in product(sizes, lengths)]


class Chosen(NamedTuple):
    """A Chosen is a finished recipe, with the file that it is for."""

    file: Path
    recipe: Recipe
    gpu_hours: float | None
    """`gpu_hours` is what `plan` predicts for the file. A CPU's time is not predicted."""
    on_fewer_gpus: Recipe | None = None
    """`on_fewer_gpus` is the same run on fewer GPUs, if the optimizer would take much less of a step there."""


def choose(request: Request, machine: Machine) -> list[Chosen]:
    """Return the recipe for each of the request's files, or raise a UserError. Nothing is written."""
    _check(request, machine)
    raise_if_any(source_problems(request.source, "training"))
    with prefixed("--data: "):
        sample = survey(request.source)
    drafts = _continuing(request, sample) if request.start else _from_scratch(request, sample, machine)
    return [_finish(draft, file, request, machine) for draft, file in zip(drafts, request.files, strict=True)]


def _check(request: Request, machine: Machine) -> None:
    problems = [
        f"{file} exists, and init overwrites nothing. Choose another name, or delete it"
        for file in request.files
        if os.path.lexists(file)
    ]
    problems += [
        f"OUT: {folder} is a file, and not a folder" for folder in request.files[0].parents if os.path.isfile(folder)
    ]
    if request.family and request.family not in FAMILIES:
        problems.append(f"--family: should be one of {', '.join(FAMILIES)}, not {request.family!r}")
    if not all(MIN_SIZE <= size <= MAX_SIZE for size in request.sizes):
        problems.append(f"--size: should be from {format_amount(MIN_SIZE)} to {format_amount(MAX_SIZE)}, such as 150M")
    if not machine.card.is_gpu:
        hardware = machine.hardware
        timed = {"--gpu-hours": request.gpu_hours, "--price": hardware.price, "--peak-tflops": hardware.peak_tflops}
        timed |= {"--memory-tbps": hardware.memory_tbps, "--network-gbps": hardware.network_gbps}
        timed["--gpus-per-node"] = hardware.gpus_per_node
        problems += [
            f"{flag}: needs a GPU, since a CPU's time is not predicted. Name one, as in --card H100"
            for flag, value in timed.items()
            if value
        ]
    raise_if_any(problems)


def _from_scratch(request: Request, sample: Survey, machine: Machine) -> list[Recipe]:
    """Return the recipes for new models, without their batches and layouts."""
    family = request.family or rules.FAMILY
    known = existing_vocabulary(request.tokenizer, request.eos_id, sample, None)

    @cache
    def model_of(size: int, rows: int) -> ModelDefinition:
        return define(shape_keys(family, size) | {"tie_embeddings": False}, rows)

    def draft(size: int, tokens: int | None, vocabulary: Vocabulary | None = None) -> Recipe:
        """Return a recipe whose data is a stand-in. So is its vocabulary, until a tokenizer has been trained."""
        vocabulary = vocabulary or known or Vocabulary(affordable_size(sample, rules.vocab_size(size)), "")
        model = model_of(size, vocabulary.rows)
        length = tokens or int(rounded(rules.optimal_tokens(active_size(model), vocabulary.rows * model.args.dim)))
        seq_len = request.seq_len or rules.seq_len(active_size(model), length)
        reason = "You chose this length." if tokens else "For its compute, this length and size give the lowest loss."
        return Recipe(
            data=Data(request.source, vocabulary, seq_len, sample.is_chat, training_tokens=length),
            model_keys=shape_keys(family, size),
            model=model,
            optimizer=request.optimizer or rules.OPTIMIZERS[0],
            tokens=length,
            length_reason=reason,
        )

    runs: list[tuple[int, int | None]] = list(product(request.sizes, request.lengths or [None]))
    if request.gpu_hours:
        runs = [best_run(draft, request.gpu_hours, machine)]
    sizes = [size for size, _ in runs]
    require_room(draft(max(sizes), None), machine)
    wanted = rules.vocab_size(round(geometric_mean(sizes)))
    vocabulary = known or trained_vocabulary(sample, wanted, _tokenizer_path(request))
    drafts = [draft(size, tokens, vocabulary) for size, tokens in runs]
    with prefixed("--data: "):
        length = sample.tokenized(vocabulary.tokenizer)
    seq_len = request.seq_len or _fitting_seq_len(min(each.data.seq_len for each in drafts), length, CHAT_SEQ_LEN)
    data = _split(replace(drafts[0].data, seq_len=seq_len), sample, length, max(each.tokens for each in drafts))
    return [replace(each, data=data) for each in drafts]


def _continuing(request: Request, sample: Survey) -> list[Recipe]:
    """Return the recipes that start from a model, without their batches and layouts."""
    assert request.start
    with prefixed("--from: "):
        weights = open_weights(request.start)
        weights.require_healthy()
        if weights.class_name:
            raise UserError(f"{weights.name} is a model of your own class. Copy the config that trained it instead")
        if "n_heads" not in weights.model_keys:
            raise UserError(f"{weights.name} does not record its shape. Set checkpoint.initial_load_path in a preset")
    vocabulary = existing_vocabulary(request.tokenizer, request.eos_id, sample, weights)
    assert vocabulary
    with prefixed("--data: "):
        length = sample.tokenized(vocabulary.tokenizer)
    # Some published tokenizers have ids without a row, which no text uses. So only the data can call for new rows.
    if vocabulary.tokenizer and length.largest_id >= vocabulary.rows:
        reason = "The embedding grows, since the data uses tokens that were added to the model's tokenizer."
        vocabulary = replace(vocabulary, rows=vocabulary.tokenizer.vocab_size, reason=reason)
    keys = {"name": weights.family.name} | weights.model_keys | {"vocab_size": vocabulary.rows}
    model = define(keys, vocabulary.rows)
    context = weights.model_keys.get("context_length") or CHAT_SEQ_LEN
    if sample.is_chat:  # An answer that is cut off from its question does more harm than unseen positions.
        context = max(context, CONTINUING_SEQ_LEN)
    by_rule = rules.seq_len(active_size(model), max(request.lengths, default=length.tokens))
    usual = min(max(by_rule, CONTINUING_SEQ_LEN), context)
    seq_len = request.seq_len or _fitting_seq_len(usual, length, min(context, CHAT_SEQ_LEN))
    data = Data(request.source, vocabulary, seq_len, sample.is_chat, length.tokens)
    data = _split(data, sample, length, max(request.lengths, default=length.tokens))
    epochs = rules.continuing_epochs(round(length.tokens), sample.is_chat)
    recipe = Recipe(
        data=data,
        model_keys=keys,
        model=model,
        optimizer=request.optimizer or "AdamW",
        tokens=int(rounded(epochs * data.training_tokens, 3)),
        length_reason="Fine-tuning takes a few epochs." if sample.is_chat else "The run reads the text about once.",
        start=Start(request.start, weights),
    )
    reason = "You chose this length."
    return [replace(recipe, tokens=tokens, length_reason=reason) for tokens in request.lengths] or [recipe]


def _fitting_seq_len(usual: int, length: TokenCount, most: int) -> int:
    """Shorten the usual sequences if the data is short, and lengthen them up to `most` to keep conversations whole."""
    seq_len = min(usual, 2 ** int(math.log2(max(length.tokens / MIN_SEQUENCES, MIN_SEQ_LEN))))
    whole = 2 ** math.ceil(math.log2(max(length.longest_conversation, 1)))
    return max(seq_len, min(whole, most))


def _split(data: Data, sample: Survey, length: TokenCount, run_tokens: float) -> Data:
    """Return the data with its length, and with a validation set if it has one or can spare one."""
    data = replace(data, longest_conversation=length.longest_conversation)
    seq_len = data.seq_len
    tokens = length.with_padding(seq_len)
    if tokens < (seq_len if data.is_chat else 2 * seq_len):
        raise UserError(
            f"--data: {sample.name} has only about {length.tokens:,.0f} tokens to train on, which is too few for "
            f"sequences of {seq_len:,}. Give more data, or a lower --seq-len"
        )
    least = MIN_HELD_SEQUENCES * seq_len
    scored = seq_len * math.ceil(max(rules.validation_tokens(run_tokens), least) / seq_len)
    if _held_out_share(data.source, sample) * tokens >= least:
        return replace(data, training_tokens=tokens, validation_tokens=scored)
    # The share does not depend on the run's length, so that no run on this data trains on another's holdout.
    holdout = rounded(max(min(rules.validation_tokens(tokens) / tokens, USUAL_HOLDOUT), least / tokens))
    if holdout > MAX_HOLDOUT:
        return replace(data, training_tokens=tokens)
    scored = min(scored, seq_len * math.ceil(holdout * tokens / seq_len))
    return replace(data, training_tokens=tokens * (1 - holdout), validation_tokens=scored, holdout=holdout)


def _held_out_share(source: Source, sample: Survey) -> float:
    """Return the size of the data's own validation or test split over that of the training files, or else 0."""
    if source.dataset_split or not (sample.files and sample.files.other_splits):
        return 0
    held = collect_problems([], find_data_files, source, "validation")
    return sum(held.sizes) / sum(sample.files.sizes) if held else 0


def _finish(draft: Recipe, file: Path, request: Request, machine: Machine) -> Chosen:
    """Fit a recipe to the machine, and check its config as `plan` would."""
    require_room(draft, machine)
    dump_folder = _unused(file.parent / "outputs", file.stem, "")
    recipe, estimate = fit_to(replace(draft, dump_folder=dump_folder), machine)
    if request.gpu_hours:
        recipe = within_budget(recipe, request.gpu_hours, machine)
    if recipe.steps < MIN_STEPS:
        raise UserError(
            f"--tokens: {recipe.tokens:,} fill no more than one step of {recipe.tokens_per_step:,}. Give at least "
            f"{MIN_STEPS * recipe.tokens_per_step:,}, or a lower --seq-len"
        )
    planned = resolve_request(document_of(recipe).config(), machine.hardware)
    gpu_hours = phase_costs(planned, [(planned.specs[0], estimate)])[0]["gpu_hours"] if estimate else None
    return Chosen(file, recipe, gpu_hours, None if request.is_ladder else on_fewer_gpus(recipe, machine))


def _tokenizer_path(request: Request) -> Path:
    if request.is_ladder:
        return _unused(request.out, "tokenizer", ".model")
    return _unused(request.out.parent, f"{request.out.stem}-tokenizer", ".model")


def _unused(folder: Path, stem: str, suffix: str) -> Path:
    """Return a path in the folder that does not exist. If the plain name is taken, it gets a number."""
    paths = (folder / (f"{stem}-{number}{suffix}" if number > 1 else stem + suffix) for number in count(1))
    return next(path for path in paths if not os.path.lexists(path))
