"""Measure how near `torchtitan-mini plan` comes to real runs, and how long it takes.

python benchmarks/planning.py [accuracy] [timings] [presets] [allocator] [--tiny]
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
from common import ROOT, flags, header, random_batch, row, spec_from

from torchtitan_mini.build import build
from torchtitan_mini.planner.estimate import estimate
from torchtitan_mini.planner.fake import fake_group
from torchtitan_mini.runtime import device as devices
from torchtitan_mini.runtime.device import GIB, Card

MIB = 2**20
CPU = Card("CPU", float("inf"), None)
SHAPE = {
    "model.dim": 256,
    "model.n_layers": 6,
    "model.n_heads": 8,
    "model.n_kv_heads": 4,
    "model.vocab_size": 4096,
    "training.seq_len": 256,
    "training.local_batch_size": 4,
}
TINY = SHAPE | {"model.dim": 64, "model.n_layers": 2, "model.vocab_size": 512, "training.seq_len": 64}

FULL = {"activation_checkpoint.mode": "full"}
PER_OP = {"activation_checkpoint.mode": "selective", "activation_checkpoint.selective_ac_option": "op"}
SECOND = {"activation_checkpoint.mode": "selective"}
TENSOR = {"parallelism.tensor_parallel_degree": 2}
CONTEXT = {"parallelism.context_parallel_degree": 2}
PIPELINE = {"parallelism.pipeline_parallel_degree": 2}
SCHEDULE = "parallelism.pipeline_parallel_schedule"
COMPILED = {"compile.enable": True}
SPARSE = {"model.moe.num_experts": 8, "model.moe.top_k": 2}
EXPERT = {"parallelism.expert_parallel_degree": 2}
HYBRID = {"model.name": "qwen3_5"}
# With so few tokens, the peak is in the backward pass or the update.
SHORT = {"training.seq_len": 32, "training.local_batch_size": 1}
CASES = {
    "One rank": (1, {}),
    "One rank, bfloat16, per-op recompute": (1, PER_OP | {"training.mixed_precision_param": "bfloat16"}),
    "One rank, tied, accumulation 3": (1, {"model.tie_embeddings": True, "training.global_batch_size": 12}),
    "One rank, short, foreach": (1, SHORT | {"optimizer.implementation": "foreach"}),
    "One rank, short, update in backward": (
        1,
        SHORT | {"optimizer.early_step_in_backward": True, "training.max_norm": 0},
    ),
    "One rank, torch.optim:RMSprop, masking": (
        1,
        {"optimizer.name": "torch.optim:RMSprop", "model.document_masking": True},
    ),
    "One rank, sparse": (1, SPARSE),
    "One rank, hybrid": (1, HYBRID),
    "One rank, compiled": (1, COMPILED),
    "One rank, compiled, bfloat16, per-op recompute": (
        1,
        COMPILED | PER_OP | {"training.mixed_precision_param": "bfloat16"},
    ),
    "FSDP 2, compiled, every 2nd layer, bfloat16 reduction": (
        2,
        COMPILED | SECOND | {"training.mixed_precision_reduce": "bfloat16"},
    ),
    "TP 2, compiled": (2, COMPILED | TENSOR),
    "Context 2, compiled": (2, COMPILED | CONTEXT),
    "Pipeline 2, compiled": (2, COMPILED | PIPELINE),
    "FSDP 2, full recompute": (2, FULL),
    "FSDP 2, short, Muon": (2, SHORT | {"optimizer.name": "Muon"}),
    "TP 2, every 2nd layer": (2, TENSOR | SECOND),
    "Context 2, per-op recompute": (2, CONTEXT | PER_OP),
    "Context 2, hybrid, masking, full recompute": (2, HYBRID | CONTEXT | FULL | {"model.document_masking": True}),
    "Pipeline 2, 1F1B": (2, PIPELINE),
    "Pipeline 2, GPipe, full recompute": (2, PIPELINE | FULL | {SCHEDULE: "GPipe"}),
    "Pipeline 2, ZBVZeroBubble": (2, PIPELINE | {SCHEDULE: "ZBVZeroBubble"}),
    "HSDP 2 x 2, accumulation 2": (
        4,
        {"parallelism.data_parallel_replicate_degree": 2, "training.global_batch_size": 32},
    ),
    "FSDP 2 x TP 2, per-op recompute": (4, TENSOR | PER_OP),
    "Pipeline 2 x FSDP 2, Interleaved1F1B": (4, PIPELINE | {SCHEDULE: "Interleaved1F1B"}),
}


def _exchange_and_await_release(
    incoming: torch.Tensor, outgoing: torch.Tensor, *rest: object, async_op: bool = False, **named: object
) -> object:
    """Run an exchange to its end. If gloo's thread held its buffers last, the profiler would miss their release."""
    buffers = (incoming, outgoing)

    def holders() -> list[int]:
        return [torch._C._storage_Use_Count(buffer.untyped_storage()._cdata) for buffer in buffers]

    before = holders()
    dist.distributed_c10d.all_to_all_single(incoming.detach(), outgoing.detach(), *rest, **named)
    while holders() != before:
        time.sleep(0.001)
    return SimpleNamespace(wait=lambda: True) if async_op else None


def measured_peak(settings: dict) -> int:
    """Return this rank's peak bytes of tensors from the build to the end of step 2, by the device's own allocator."""
    spec = spec_from(settings, dist.get_world_size())
    device = devices.local_device()
    cpu = torch.profiler.ProfilerActivity.CPU
    exchange = dist.all_to_all_single if devices.is_gpu(device) else _exchange_and_await_release
    with (
        patch.object(dist, "all_to_all_single", exchange),
        torch.profiler.profile(activities=[cpu], profile_memory=not devices.is_gpu(device)) as profile,
    ):
        step = build(spec, device)
        for number in (1, 2):
            step(number, random_batch(spec, device) * spec.accumulation)
    if devices.is_gpu(device):
        return devices.memory_peaks(device).active
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    memory = [event for event in events if event["name"] == "[memory]"]
    # gloo's own threads make flat copies for a gather, at moments that vary. NCCL makes none.
    own = [event for event in memory if event["args"]["Bytes"] < 0 or event["tid"] == threading.get_native_id()]
    changes = [(event["ts"], event["args"]["Addr"], max(event["args"]["Bytes"], 0)) for event in own]
    # gloo frees its staging copies on its own threads, which the profiler does not see. They end with the collective.
    for call in (event for event in events if event["name"].startswith("c10d::")):
        end = call["ts"] + call["dur"]
        changes += [(end, address, 0) for at, address, size in changes if size and call["ts"] <= at <= end]
    live = {}
    total = 0
    peak = 0
    for _, address, size in sorted(changes, key=lambda change: change[0]):
        total += size - live.get(address, 0)
        live[address] = size
        peak = max(peak, total)
    return peak


def _measure_on_rank(rank: int, ranks: int, folder: str, cases: list[dict]) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=ranks)
    Path(folder, f"{rank}.json").write_text(json.dumps([measured_peak(settings) for settings in cases]))
    dist.barrier()
    dist.destroy_process_group()


def accuracy(options: argparse.Namespace) -> None:
    """Compare the planned peak with that of real runs on gloo ranks."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The ranks are new processes, which inherit this variable.
    header("Run", "Measured MiB", "Planned MiB", "Error")
    for ranks in sorted({ranks for ranks, _ in CASES.values()}):
        cases = {name: SHAPE | case for name, (count, case) in CASES.items() if count == ranks}
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(_measure_on_rank, (ranks, folder, list(cases.values())), nprocs=ranks)
            peaks = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(ranks)]
        for (name, settings), *measured in zip(cases.items(), *peaks, strict=True):
            planned = estimate(spec_from(settings, ranks), CPU, whole=True).peak
            row(name, f"{max(measured) / MIB:.1f}", f"{planned / MIB:.1f}", f"{planned / max(measured) - 1:+.1%}")


def allocator(options: argparse.Namespace) -> None:
    """Compare `plan` with the allocator, for rank 0 under a fake process group."""
    device = devices.local_device()
    card = devices.CARDS[0] if devices.is_gpu(device) else CPU
    header("Preset", "GPUs", "Compiled", "Planned GiB", "Tensors GiB", "Error", "Reserved GiB")
    for preset, gpus in [("llama3_1b", 1), ("llama3_8b", 8), ("llama3_70b", 64)][-1 if options.tiny else 0 :]:
        for compiled in [False] if options.tiny else [False, True]:
            settings = {"job.config_file": preset, "compile.enable": compiled} | (FULL if gpus > 8 else PER_OP)
            settings |= TINY | {"model.n_kv_heads": 8, "model.dim": 512} if options.tiny else {}
            planned = estimate(spec_from(settings, gpus), card, whole=True).peak
            with torch.multiprocessing.get_context("spawn").Pool(1) as pool:
                tensors, reserved = pool.apply(_measure_alone, (settings, gpus))
            sizes = [f"{size / GIB:.3f}" for size in (planned, tensors)]
            row(preset, gpus, compiled, *sizes, f"{planned / tensors - 1:+.1%}", f"{reserved / GIB:.2f}")


def _measure_alone(settings: dict, gpus: int) -> tuple[int, int]:
    """Measure the peaks in a separate process, whose allocator starts empty and is set up as the launcher would."""
    os.environ.update(devices.process_environment(1))
    devices.activate(devices.local_device())
    with fake_group(0, gpus):
        tensors = measured_peak(settings)
    # The allocator keeps what it has reserved, so that peak outlasts the reading above.
    return tensors, devices.memory_peaks(devices.local_device()).reserved


def run_plan(preset: str, gpus: int, *more: str) -> tuple[dict, float, float]:
    """Run `plan` for GPUs of 80 GB. Return its report, its seconds, and its process's peak in GiB."""
    command = [sys.executable, "-m", "torchtitan_mini", "plan", "--json", "--card=H100", f"--gpus={gpus}", *more]
    start = time.perf_counter()
    with subprocess.Popen([*command, *flags({"job.config_file": preset})], cwd=ROOT, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, _, usage = os.wait4(process.pid, 0)
    return json.loads(output), time.perf_counter() - start, usage.ru_maxrss * 1024 / GIB


def timings(options: argparse.Namespace) -> None:
    """Time the whole `plan` command, from its start."""
    header("Preset", "GPUs", "Flags", "Seconds", "Process GiB")
    sparse = {"model.name": "deepseek_v3", "model.flavor": "671B", "parallelism.expert_parallel_degree": 64}
    sparse["activation_checkpoint.mode"] = "full"
    jobs = [("llama3_8b", 8), ("llama3_405b", 8192), ("qwen3_30b_a3b", 2048, *flags(sparse))]
    for preset, gpus, *more in [*jobs, ("llama3_70b", 64, "--search")]:
        _, seconds, memory = run_plan(preset, gpus, *more)
        row(preset, f"{gpus:,}", " ".join(more), f"{seconds:.1f}", f"{memory:.2f}")


def named_hardware() -> dict[str, int]:
    """Return the number of GPUs for each preset whose first line names one."""
    headers = {path.stem: path.read_text().splitlines()[0] for path in sorted(ROOT.glob("train_configs/*.toml"))}
    matches = {name: re.search(r"for (\d+) \w+ of 80 GB", line) for name, line in headers.items()}
    return {name: int(match[1]) for name, match in matches.items() if match}


def presets(options: argparse.Namespace) -> None:
    """Plan each preset on the hardware that it names."""
    header("Preset", "GPUs of 80 GB", "Peak GiB", "Fits")
    for preset, gpus in named_hardware().items():
        answer, _, _ = run_plan(preset, gpus)
        row(preset, gpus, f"{answer['peak_gib']:.1f}", "yes" if answer["fits"] else "no")


PARTS = {part.__name__: part for part in (accuracy, timings, presets, allocator)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="default: all but allocator, which is for a GPU")
    parser.add_argument("--tiny", action="store_true", help="shrink the models of allocator, so that it runs on a CPU")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"there is no part {', '.join(unknown)}")
    for name in arguments.parts or ["accuracy", "timings", "presets"]:
        print(f"\n## {name}, torch {torch.__version__}\n", flush=True)
        PARTS[name](arguments)
