"""This module fits a recipe to its devices: it chooses the layout and the local batch, and predicts a step's time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torchtitan_mini.job.checks import resolve_spec
from torchtitan_mini.job.initial_weights import with_args_of
from torchtitan_mini.job.machine import state_bytes
from torchtitan_mini.job.spec import RunSpec
from torchtitan_mini.parallel.layout import Layout
from torchtitan_mini.planner.bound import peak_bound
from torchtitan_mini.planner.cluster import Cluster
from torchtitan_mini.planner.estimate import Estimate, capacity
from torchtitan_mini.planner.layouts import Choice, choices
from torchtitan_mini.planner.request import Hardware, cluster_of, find_card
from torchtitan_mini.planner.rough import RoughRule
from torchtitan_mini.planner.search import Found, Search
from torchtitan_mini.planner.timing import update_share
from torchtitan_mini.recipe import rules
from torchtitan_mini.recipe.recipe import Recipe, Timing
from torchtitan_mini.recipe.settings import document_of
from torchtitan_mini.runtime import device as devices
from torchtitan_mini.runtime.device import CARDS, GIB, Card
from torchtitan_mini.utils.amounts import format_amount
from torchtitan_mini.utils.divisors import divisors
from torchtitan_mini.utils.errors import UserError

# Weights, gradients and optimizer state leave enough room for the rest if they take this share of the memory.
STATE_SHARE = 0.6
# A file suits more numbers of GPUs without other degrees than FSDP's, and with a small local batch. So each such
# degree, and each doubling of that batch, has to save this share of the time.
DEGREE_GAIN = 0.05
DOUBLING_GAIN = 0.01
MAX_LOCAL_TOKENS = 2**17
MAX_CPU_LOCAL_TOKENS = 2**12
# Once a trace does not fit, the next candidate must have at most this share of its lower bound on memory.
RETRY_SHARE = 0.9


class TooLarge(UserError):
    """The devices cannot hold the model."""


@dataclass(frozen=True)
class Machine:
    """A Machine holds the devices that a recipe is for."""

    hardware: Hardware
    card: Card
    cluster: Cluster

    @property
    def gpus(self) -> int:
        return self.hardware.gpus

    def __str__(self) -> str:
        if self.card.is_gpu:
            return f"{self.gpus:,} {self.card.name}"
        return "this machine's CPU" if self.gpus == 1 else f"{self.gpus:,} CPU ranks"


def find_machine(hardware: Hardware) -> Machine:
    """Return the devices that the flags describe. Without a card or its memory, they are this machine's kind."""
    if hardware.card is None and not hardware.gpu_memory_gib:
        hardware = _like_own_device(hardware)
    card = find_card("H100" if hardware.card is None else hardware.card, hardware.gpu_memory_gib, hardware.gpus)
    return Machine(hardware, card, cluster_of(card, hardware))


def _like_own_device(hardware: Hardware) -> Hardware:
    """Describe this machine's device as the known card of the nearest speed, with its own memory and peak."""
    own = devices.own_card(hardware.gpus)
    if not own.is_gpu:
        return replace(hardware, card="CPU")
    peak = devices.peak_tflops(own.name)

    def distance(card: Card) -> tuple[float, float]:
        return abs((devices.peak_tflops(card.name) or 0) - (peak or 0)), abs(card.memory - own.memory)

    nearest = min(CARDS, key=distance)
    return replace(
        hardware, card=nearest.name, gpu_memory_gib=own.memory / GIB, peak_tflops=hardware.peak_tflops or peak
    )


def spec_of(recipe: Recipe, machine: Machine) -> RunSpec:
    """Resolve a recipe's config for the machine. No tokenizer or data is opened."""
    config = with_args_of(recipe.start.weights if recipe.start else None, document_of(recipe).config())
    return resolve_spec(config, machine.gpus)


def state_share(spec: RunSpec, machine: Machine) -> float:
    """Return the share of all devices' memory that the weights, gradients and optimizer state take."""
    return state_bytes(spec) / (capacity(machine.card) * machine.gpus)


def require_room(recipe: Recipe, machine: Machine) -> None:
    """Refuse a model whose state alone is too large for the devices. This takes no trace."""
    spec = spec_of(recipe.batched_for(machine.gpus), machine)
    if state_share(spec, machine) > 1:
        raise _too_large(spec, machine)


def _too_large(spec: RunSpec, machine: Machine) -> TooLarge:
    size = spec.model.non_embedding_parameter_count
    excess = state_share(spec, machine) / STATE_SHARE
    problem = (
        f"A model of {format_amount(size)} does not fit {machine}: its weights, gradients and optimizer state need "
        f"{state_bytes(spec) / GIB:,.1f} GiB of {capacity(machine.card) * machine.gpus / GIB:,.1f} GiB"
    )
    if excess < 1:
        return TooLarge(f"{problem}, and its activations more than the rest. Lower --seq-len, or raise --gpus")
    card = machine.card if machine.card.is_gpu else find_card("H100", None, 1)
    gpus = 2 ** max(math.ceil(math.log2(state_bytes(spec) / STATE_SHARE / capacity(card))), 0)
    more = f"--gpus {gpus}" if machine.card.is_gpu else f"--gpus {gpus} --card {card.name}"
    return TooLarge(
        f"{problem}, before any activations. Give {more}, or a --size of about {format_amount(size / excess, 1)}"
    )


def fit_to(recipe: Recipe, machine: Machine) -> tuple[Recipe, Estimate | None]:
    """Choose the batch and the layout. On GPUs, also return the estimate from a trace of that layout."""
    recipe = recipe.batched_for(machine.gpus)
    if not machine.card.is_gpu:
        return _on_cpu(recipe, machine), None
    largest = rules.MAX_BATCH_GROWTH * recipe.best_batch_size
    while True:
        recipe, estimate = _on_gpus(recipe, machine)
        assert recipe.timing
        share = recipe.timing.optimizer_share
        if share <= rules.MAX_OPTIMIZER_SHARE or 2 * recipe.batch_size > largest:
            return recipe, estimate
        size = 2 * recipe.batch_size
        if share > 2 * rules.MAX_OPTIMIZER_SHARE and 2 * size <= largest:
            size *= 2
        reason = f"It was raised from {recipe.best_batch_size:,} sequences, so that the optimizer takes less of a step."
        recipe = replace(recipe, batch_size=size, batch_reason=reason, choice=None)


def on_fewer_gpus(recipe: Recipe, machine: Machine) -> Recipe | None:
    """Return the recipe for so few GPUs that its optimizer takes little of a step, if that is needed and helps.

    It helps where the update waits for the host or the network. Its arithmetic is shared out just as the passes' is.
    """
    share = recipe.timing.optimizer_share if recipe.timing else 0
    if share <= rules.MAX_OPTIMIZER_SHARE or machine.gpus == 1:
        return None
    enough = machine.gpus * rules.MAX_OPTIMIZER_SHARE * (1 - share) / share
    gpus = 2 ** max(math.floor(math.log2(enough)), 0)
    try:
        fewer, _ = fit_to(replace(recipe, choice=None), replace(machine, hardware=replace(machine.hardware, gpus=gpus)))
    except TooLarge:
        return None
    assert fewer.timing
    return fewer if fewer.timing.optimizer_share <= max(rules.MAX_OPTIMIZER_SHARE, share / 2) else None


def _on_cpu(recipe: Recipe, machine: Machine) -> Recipe:
    """Choose the largest local batch that is sure to fit, and that leaves work for a second rank."""
    per_rank = recipe.batch_size // machine.gpus
    most = max(min(MAX_CPU_LOCAL_TOKENS // recipe.data.seq_len, recipe.batch_size // 2), 1)
    for local in reversed(divisors(per_rank, most)):
        recipe = replace(recipe, choice=Choice(Layout(shard=machine.gpus), local, recipe.batch_size, "none"))
        if peak_bound(spec_of(recipe, machine), machine.card) <= capacity(machine.card):
            break
    return recipe


def _on_gpus(recipe: Recipe, machine: Machine) -> tuple[Recipe, Estimate]:
    spec = spec_of(recipe, machine)
    search = Search(spec, machine.card, machine.cluster)
    found = _first_fitting(search, [choice for _, choice in ranked_choices(spec, machine)])
    if not found:
        raise _too_large(spec, machine)
    timing = Timing(search.seconds(found), update_share(found.spec, found.estimate.ledgers, machine.cluster))
    return replace(recipe, choice=found.choice, timing=timing), found.estimate


def ranked_choices(spec: RunSpec, machine: Machine) -> list[tuple[float, Choice]]:
    """Return the layouts with their rough seconds for a step, the most desirable first."""
    rough = RoughRule(spec, machine.cluster)

    def cost(timed: tuple[float, Choice]) -> float:
        seconds, choice = timed
        layout = choice.layout
        degrees = [layout.pipeline, layout.replicate, layout.context, layout.tensor, layout.expert]
        gain = DEGREE_GAIN * sum(degree > 1 for degree in degrees) + DOUBLING_GAIN * math.log2(choice.local_batch_size)
        return seconds * (1 + gain)

    return sorted(((rough.seconds(choice), choice) for choice in _usual_choices(spec, machine)), key=cost)


def _usual_choices(spec: RunSpec, machine: Machine) -> Iterator[Choice]:
    most = max(MAX_LOCAL_TOKENS // spec.config.training.seq_len, 1)
    for choice in choices(spec, machine.cluster.gpus_per_node):
        if choice.local_batch_size <= most or choice.layout.pipeline > 1:
            yield choice


def _first_fitting(search: Search, candidates: list[Choice]) -> Found | None:
    """Return the first candidate that fits, with few traces, or else the layout that needs least memory."""
    limit = capacity(search.card)
    for choice in candidates:
        floor = search.floor(choice)
        if floor > limit or not search.resolved(choice):
            continue
        found = search.fitting(choice)
        if found:
            return found
        limit = RETRY_SHARE * floor
    leanest = search.leanest(search.spec.layout.world_size)
    return search.fitting(replace(leanest, global_batch_size=search.spec.global_batch_size)) if leanest else None
