"""This module resolves what `plan` is asked: a config, and hardware that this machine need not have."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from torchtitan_mini.config.schema import Config
from torchtitan_mini.data.sources.kinds import is_stream, training_sources
from torchtitan_mini.job.phases import PhasePlan
from torchtitan_mini.job.plan import Resources
from torchtitan_mini.job.resolve import resolve_run
from torchtitan_mini.job.spec import RunSpec
from torchtitan_mini.planner.cluster import Cluster
from torchtitan_mini.planner.layouts import lanes_needed
from torchtitan_mini.runtime import device as devices
from torchtitan_mini.runtime.cards import RATES
from torchtitan_mini.runtime.device import CARDS, GIB, Card
from torchtitan_mini.utils.errors import Problem, UserError


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """Hardware describes the cluster to plan for. None stands for the GPU's own figure, or for the usual one."""

    gpus: int
    card: str | None = None
    gpu_memory_gib: float | None = None
    peak_tflops: float | None = None
    memory_tbps: float | None = None
    network_gbps: float | None = None
    gpus_per_node: int | None = None
    mfu: float | None = None
    price: float | None = None

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any]) -> "Hardware":
        """Take the fields from a command's parsed flags."""
        return cls(**{field.name: flags[field.name] for field in fields(cls) if field.name in flags})


@dataclass(frozen=True)
class PlanRequest:
    """A PlanRequest is a resolved run, with the cluster that it is planned for."""

    recipe: PhasePlan
    specs: list[RunSpec]
    """`specs` has one spec for each phase."""
    card: Card
    cluster: Cluster
    mfu: float | None
    peak_tflops: float | None
    """`peak_tflops` is the peak that the MFU refers to."""
    price: float | None
    notes: list[str]

    @property
    def has_time(self) -> bool:
        """Return whether the plan can give a time. The time of CPU ranks is not predicted, and so needs an MFU."""
        return self.card.is_gpu or self.mfu is not None


def resolve_request(config: Config, hardware: Hardware, problems: Sequence[Problem | str] = ()) -> PlanRequest:
    """Resolve the config for this hardware. `problems` are those that were found as the config was read."""
    gpus = hardware.gpus
    card = find_card("H100" if hardware.card is None else hardware.card, hardware.gpu_memory_gib, gpus)
    cluster = cluster_of(card, hardware)
    peak = hardware.peak_tflops or config.metrics.peak_tflops or devices.peak_tflops(card.name)
    if not card.is_gpu:
        problems = [*problems, *_cpu_problems(hardware, peak)]
    plan = resolve_run(config, Resources(gpus, min(gpus, cluster.gpus_per_node), card), problems)
    notes = plan.notes
    weights = config.checkpoint.initial_load_path
    if weights and not plan.current.initial:
        notes.append(f"checkpoint.initial_load_path: {weights} is not on this machine, so [model] gives the shape.")
    if card.is_gpu and not hardware.mfu and not math.isclose(peak or 0, cluster.rates.bfloat16 / 1e12):
        notes.append("metrics.peak_tflops: affects only the MFU. --peak-tflops changes the GPU's speed.")
    notes += _lane_notes(plan.specs)
    return PlanRequest(
        recipe=plan.current.recipe,
        specs=plan.specs,
        card=card,
        cluster=cluster,
        mfu=hardware.mfu,
        peak_tflops=peak,
        price=hardware.price,
        notes=notes,
    )


def _lane_notes(specs: list[RunSpec]) -> Iterator[str]:
    """Say which `training.lanes` a stream needs. The first phase with a stream fixes them for all later ones."""
    streaming = [spec for spec in specs if any(map(is_stream, training_sources(spec.config.training)))]
    if not streaming:
        return
    data_ranks = math.lcm(*(spec.layout.data_parallel for spec in streaming))
    lanes = lanes_needed(streaming[0], streaming[0].global_batch_size, data_ranks)
    if lanes:
        yield f"training.lanes: set it to a multiple of {lanes}, or the trainer refuses this stream."


def cluster_of(card: Card, hardware: Hardware) -> Cluster:
    """Return the speeds of the card and its network, with the figures that the flags override."""
    usual = Cluster()
    rates = RATES.get(card.name, usual.rates)
    if hardware.peak_tflops:
        # A power limit slows every type of number alike.
        factor = hardware.peak_tflops * 1e12 / rates.bfloat16
        rates = replace(
            rates, bfloat16=rates.bfloat16 * factor, float8=rates.float8 * factor, float32=rates.float32 * factor
        )
    if hardware.memory_tbps:
        rates = replace(rates, memory=hardware.memory_tbps * 1e12)
    network = hardware.network_gbps * 1e9 / 8 if hardware.network_gbps else usual.network
    return Cluster(rates, hardware.gpus_per_node or usual.gpus_per_node, network)


def _cpu_problems(hardware: Hardware, peak: float | None) -> Iterator[str]:
    if hardware.mfu and not peak:
        yield "--mfu: a CPU has no known peak. Set metrics.peak_tflops, or --peak-tflops"
    idle = {"--memory-tbps": hardware.memory_tbps, "--network-gbps": hardware.network_gbps}
    if not hardware.mfu:
        idle |= {"--peak-tflops": hardware.peak_tflops, "--price": hardware.price}
    for flag, value in idle.items():
        if value:
            yield f"{flag}: has no effect, since the time of CPU ranks is not predicted. Give --mfu for a time"


def find_card(name: str, memory_gib: float | None, gpus: int) -> Card:
    """Return the GPU that `--card` names."""
    cards = [*CARDS, Card("CPU", devices.host_memory() / gpus, None)]
    for card in cards:
        if card.name == name.upper().replace(" ", "-"):
            return replace(card, memory=memory_gib * GIB) if memory_gib else card
    known = ", ".join(card.name for card in cards)
    raise UserError(
        f"--card: {name!r} is not one of {known}. For another, name the nearest, and give --gpu-memory-gib, "
        "--peak-tflops and --memory-tbps"
    )
