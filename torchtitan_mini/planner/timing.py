"""This module predicts the time of a step from the ledgers of its ranks and the speeds of a cluster."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from torchtitan_mini.config.parallelism import ZERO_BUBBLE_SCHEDULES
from torchtitan_mini.job.spec import RunSpec
from torchtitan_mini.model.mixers import MIXERS
from torchtitan_mini.planner.cluster import LINK_SHARE, Cluster
from torchtitan_mini.planner.float8 import with_float8
from torchtitan_mini.planner.ledger import CALL, WAIT, Collective, Entry, Ledger, Product, Unknown
from torchtitan_mini.runtime.cards import Rates
from torchtitan_mini.runtime.roofline import Kernel, kernel_seconds

# The host spends this long on one operator, with Python and autograd. No step is quicker than the sum of its calls.
CALL_SECONDS = 8e-6
# After the host has waited for the device, the device idles until the next kernels arrive.
WAIT_SECONDS = 200e-6
# A collective that runs beside kernels takes about this share of the GPU's multiprocessors and bandwidth from them.
CONTENTION = 0.2
# GPUs of one kind differ in speed by about this much, and every collective waits for the slowest.
CARD_SPREAD = 0.02
# Async tensor parallelism still costs this share of its collectives, in its first pieces and in smaller matmuls.
ASYNC_EXPOSED = 0.55
# FlexAttention's Triton kernels reach this share of the rate of cuDNN's.
FLEX_SHARE = 0.7
# Under offload, the update runs at these rates, which are one rank's share of a server's CPUs and memory.
HOST_RATES = Rates(bfloat16=1e12, float8=1e12, float32=1e12, memory=50e9, link=0, host_link=0)


class StepParts(NamedTuple):
    """The fields of this class are in seconds, and add up to the time of a step."""

    products: float
    attention: float
    other_kernels: float
    """`other_kernels` includes the time in which the device waits for its host."""
    exposed_communication: float
    pipeline_idling: float


@dataclass
class _PassTime:
    """A _PassTime holds the seconds of one forward pass, one backward pass or the update."""

    name: str
    repeats: int
    """A step runs the pass this many times."""
    kernels: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    fsdp_kernels: float = 0
    """`fsdp_kernels` is the part of `kernels` in which FSDP copies and casts."""
    blocking: float = 0
    """`blocking` is the time of the collectives whose results the next kernel needs."""
    background: float = 0
    """`background` is the time of FSDP's collectives, which overlap with the kernels."""
    longest_background: float = 0
    host: float = 0

    @property
    def busy(self) -> float:
        return sum(self.kernels.values()) + self.blocking


def step_parts(spec: RunSpec, ledgers: Mapping[int, Ledger], cluster: Cluster) -> StepParts:
    """Return the parts of a step on the slowest of the traced ranks."""
    ranks = [_pass_times(spec, ledger, cluster) for ledger in ledgers.values()]
    slowest = max((_rank_parts(spec, timings) for timings in ranks), key=sum)
    if not spec.stages:
        return slowest
    # A rank idles while the first micro-batch comes down the other stages, and while the last goes back up.
    passes = fmean(_pipelined_seconds(timings) for timings in ranks)
    stages_per_rank = len(spec.stages.ranks) // spec.layout.pipeline
    share = bubble(spec.stages.schedule, spec.layout.pipeline, stages_per_rank, spec.stages.micro_batches)
    return slowest._replace(pipeline_idling=share * passes)


def update_share(spec: RunSpec, ledgers: Mapping[int, Ledger], cluster: Cluster) -> float:
    """Return the share of a step that would be saved without the update, which is the clipping and the optimizer."""
    passes = {
        rank: {entry: count for entry, count in ledger.items() if entry.part != "update"}
        for rank, ledger in ledgers.items()
    }
    return 1 - sum(step_parts(spec, passes, cluster)) / sum(step_parts(spec, ledgers, cluster))


def unknown_operators(ledgers: Mapping[int, Ledger]) -> list[str]:
    entries = (entry for ledger in ledgers.values() for entry in ledger)
    return sorted({entry.work.name for entry in entries if isinstance(entry.work, Unknown)})


def bubble(schedule: str, degree: int, stages_per_rank: int, micro_batches: float) -> float:
    """Return a pipeline's idle time, as a share of a rank's work on its micro-batches."""
    share = (degree - 1) / (stages_per_rank * micro_batches)
    # Zero-bubble schedules fill the gaps with the weights' gradients. What remains is the wait for the first forward
    # pass, a third.
    return share / 3 if schedule in ZERO_BUBBLE_SCHEDULES else share


def exposed_seconds(background: float, edge: float, busy: float) -> float:
    """Return what FSDP's collectives add to a pass. The `edge`, a first gather or last reduction, is never hidden."""
    hidden = min(max(background - edge, 0), busy)
    return background - hidden + CONTENTION * hidden


def _pipelined_seconds(timings: list[_PassTime]) -> float:
    """Return a rank's time on its micro-batches, without FSDP's work, for which no other stage waits."""
    passes = [timing for timing in timings if timing.name != "update"]
    busy = sum(timing.repeats * (timing.busy - timing.fsdp_kernels) for timing in passes)
    return max(busy, sum(timing.repeats * timing.host for timing in passes))


def _rank_parts(spec: RunSpec, timings: list[_PassTime]) -> StepParts:
    kernels: dict[str, float] = defaultdict(float)
    communication = 0.0
    for timing in timings:
        for kind, seconds in timing.kernels.items():
            kernels[kind] += timing.repeats * seconds
        communication += timing.repeats * (timing.blocking + _exposed_background(spec, timing))
    computing = sum(kernels.values())
    # The largest of n normal values lies about sqrt(2 ln n) standard deviations above their mean.
    communication += computing * CARD_SPREAD * math.sqrt(2 * math.log(spec.layout.world_size))
    host = sum(timing.repeats * timing.host for timing in timings)
    waiting_for_host = max(0, host - computing - communication)
    products = kernels["product"] + kernels["grouped"]
    other = computing - products - kernels["attention"] + waiting_for_host
    return StepParts(products, kernels["attention"], other, communication, 0)


def _exposed_background(spec: RunSpec, timing: _PassTime) -> float:
    edge = timing.longest_background
    if spec.stages and spec.config.parallelism.fsdp_reshard_after_forward != "always":
        # A stage gathers before its first micro-batch and reduces after its last. Only the rank's other stages hide it.
        edge = timing.background * spec.layout.pipeline / len(spec.stages.ranks)
    return exposed_seconds(timing.background, edge, timing.busy)


def _pass_times(spec: RunSpec, traced: Ledger, cluster: Cluster) -> list[_PassTime]:
    ledger = with_float8(traced, spec)
    update = _PassTime("update", 1)
    _add_work(update, {entry: n for entry, n in ledger.items() if entry.part == "update"}, spec, cluster)
    timings = [update]
    for entries, repeats, is_first in _passes(ledger, spec.accumulation):
        for name in ("forward", "backward"):
            timing = _PassTime(name, repeats)
            own = {entry: ledger[entry] for entry in entries if entry.is_backward == (name == "backward")}
            _add_work(timing, own, spec, cluster)
            if spec.config.training.enable_cpu_offload:
                _add_offload(timing, is_first, spec, cluster)
            timings.append(timing)
    return timings


def _passes(ledger: Ledger, number: int) -> Iterator[tuple[list[Entry], int, bool]]:
    """Yield each kind of pass: its entries, how many the step has, and whether it is the first."""
    first = [entry for entry in ledger if entry.part == "first pass"]
    last = [entry for entry in ledger if entry.part == "last pass"]
    yield last, 1, number == 1
    if number > 1:
        yield first, 1, True
    if number > 2:
        # A pass in between adds to the gradients as the last does. Like the first, it does not meet the replicas.
        collectives = [entry for entry in first if isinstance(entry.work, Collective)]
        yield collectives + [entry for entry in last if not isinstance(entry.work, Collective)], number - 2, False


def _add_work(timing: _PassTime, ledger: Ledger, spec: RunSpec, cluster: Cluster) -> None:
    is_on_host = timing.name == "update" and spec.config.training.enable_cpu_offload
    for entry, count in ledger.items():
        work = entry.work.kernel if isinstance(entry.work, Product) else entry.work
        if isinstance(work, Kernel):
            seconds = count * _masked_seconds(work, spec, HOST_RATES if is_on_host else cluster.rates)
            timing.kernels[work.kind] += seconds
            timing.fsdp_kernels += seconds if entry.is_fsdp else 0
        elif isinstance(work, Collective):
            _add_collective(timing, entry, work, count, spec, cluster)
        elif work == CALL:
            timing.host += count * CALL_SECONDS
        elif work == WAIT:
            timing.kernels["idle"] += count * WAIT_SECONDS


def _add_collective(
    timing: _PassTime, entry: Entry, collective: Collective, count: float, spec: RunSpec, cluster: Cluster
) -> None:
    seconds = cluster.seconds(collective, spec.layout.world_size)
    if entry.is_fsdp:
        timing.background += count * seconds
        timing.longest_background = max(timing.longest_background, seconds)
        return
    is_tensor_parallel = entry.part != "update" and collective.kind in ("all_gather", "reduce_scatter")
    is_overlapped = is_tensor_parallel and spec.config.parallelism.enable_async_tensor_parallel
    timing.blocking += count * seconds * (ASYNC_EXPOSED if is_overlapped else 1)


def _masked_seconds(kernel: Kernel, spec: RunSpec, rates: Rates) -> float:
    """Return a kernel's time. The trace runs all attention as causal, so this averages over the layers' windows."""
    length = spec.config.training.seq_len
    if kernel.kind != "attention" or kernel.keys != length / 2:
        return kernel_seconds(kernel, rates)
    windows = [layer.window for layer in spec.args.layers if MIXERS[layer.mixer].uses_mask] or [None]
    total = 0.0
    for window, count in Counter(windows).items():
        if window and window < length:
            # The first queries have less than a whole window behind them.
            keys = window * (1 - window / (2 * length))
            windowed = kernel._replace(flops=kernel.flops * keys / kernel.keys, keys=keys)
            total += count * kernel_seconds(windowed, rates) / FLEX_SHARE
        else:
            total += count * kernel_seconds(kernel, rates)
    return total / len(windows)


def _add_offload(timing: _PassTime, is_first: bool, spec: RunSpec, cluster: Cluster) -> None:
    """Add the transfers of CPU offload. Float32 shards come from the host for each gather, while gradients go back."""
    shard_bytes = 4 * spec.model.parameter_count * spec.layout.replicate / spec.layout.world_size
    transfer = shard_bytes / (LINK_SHARE * cluster.rates.host_link)
    timing.background += transfer
    if timing.name == "backward" and not is_first:
        # The host waits for each gradient, and adds it to the one that it has.
        timing.kernels["idle"] += transfer + kernel_seconds(Kernel("eager", 3 * shard_bytes), HOST_RATES)
