"""The trainer's own checks of a config, for a card that is not here, and with nothing fetched."""

from dataclasses import dataclass, replace

from torchtitan_mini import data
from torchtitan_mini import device as devices
from torchtitan_mini.checkpoint.initial import contradictions, open_initial, with_shape_of
from torchtitan_mini.compiler import compile_problems
from torchtitan_mini.config.checks import idle_keys
from torchtitan_mini.config.load import load_config
from torchtitan_mini.config.schema import Config
from torchtitan_mini.device import CARDS, GIB, Card
from torchtitan_mini.errors import UserError, refuse
from torchtitan_mini.model.flavors import written_shape
from torchtitan_mini.model.llama import meta_llama
from torchtitan_mini.optim.groups import assign_groups
from torchtitan_mini.parallel.support import card_problems
from torchtitan_mini.paths import user_path
from torchtitan_mini.plan import BYTES_VOCAB_SIZE, Plan, attempt, masking_problems, resolve
from torchtitan_mini.planner.layouts import NODE, lanes_needed


@dataclass(frozen=True)
class Question:
    plan: Plan
    card: Card
    mfu: float | None
    peak_tflops: float | None
    notes: list[str]


def ask(argv: list[str], gpus: int, card_name: str | None, memory_gib: float | None, mfu: float | None) -> Question:
    card = _card(card_name or "H100", memory_gib, gpus)
    config, problems = load_config(argv)
    notes = list(idle_keys(config))
    if mfu and not card_name and not config.metrics.peak_tflops:
        notes.append("--mfu: of an H100's peak. --card names another GPU, and metrics.peak_tflops its peak.")
    if (first := config.checkpoint.initial_load_path) and not user_path(first).exists():
        if config.model.flavor == "debugmodel" and config.model.dim is None:
            problems.append(
                f"checkpoint.initial_load_path: {first} is not on this machine, and a plan downloads nothing. "
                "Give its folder, or model.flavor"
            )
        notes.append(f"checkpoint.initial_load_path: {first} is not on this machine, so [model] gives the shape.")
    elif first and (initial := attempt(problems, open_initial, first)):
        problems += contradictions(initial, config)
        config = with_shape_of(initial, config)
    plan = attempt(problems, resolve, config, gpus, attempt(problems, _vocabulary, config) or BYTES_VOCAB_SIZE)
    problems += card_problems(config, card.capability, min(gpus, NODE))
    problems += compile_problems(config.compile, for_cpu=False)
    # Without the tokenizer, only a written EOS is known.
    problems += masking_problems(replace(plan, eos_id=config.model.eos_id or 0), card.is_gpu) if plan else []
    peak = config.metrics.peak_tflops or devices.peak_tflops(card.name)
    if mfu and not peak:
        problems.append(f"--mfu: a {card.name} has no known peak. Set metrics.peak_tflops")
    refuse(problems)
    assert plan
    assign_groups(meta_llama(plan.shape), config.optimizer)
    if lanes := lanes_needed(plan, plan.global_batch_size, plan.layout.data_parallel):
        notes.append(f"training.lanes: set it to a multiple of {lanes}, or the trainer refuses this stream.")
    return Question(plan, card, mfu, peak, notes)


def _card(name: str, memory_gib: float | None, gpus: int) -> Card:
    cards = [*CARDS, Card("CPU", devices.host_memory() / gpus, None)]
    for card in cards:
        if card.name == name.upper().replace(" ", "-"):
            return replace(card, memory=memory_gib * GIB) if memory_gib else card
    known = ", ".join(card.name for card in cards)
    raise UserError(f"--card: {name!r} is none of {known}. For another, leave --card out and give --gpu-memory-gib")


def _vocabulary(config: Config) -> int | None:
    name = config.model.tokenizer_path
    if name in (None, "bytes") or "vocab_size" in written_shape(config.model):
        return None
    if not user_path(name).exists():
        raise UserError(f"model.vocab_size: set it, since {name} would decide it, and a plan downloads no tokenizer")
    return data.load_tokenizer(name, config.model.eos_id).vocab_size
