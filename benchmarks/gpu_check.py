"""All that needs a GPU, in named parts that are each meant to take under 8 minutes on an H100. No network is used.

    python benchmarks/gpu_check.py [PART ...] [--peer-python PYTHON] [--tiny]

--tiny shrinks every part so that it runs on a CPU, which proves the script and measures nothing.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time

import compare
import planning
import torch
import torch.distributed as dist
from common import ROOT, header, plan_from, random_batch, row, run_trainer

from torchtitan_mini import device as devices
from torchtitan_mini.build import build
from torchtitan_mini.model.llama import meta_llama
from torchtitan_mini.model.size import flops_per_token

OFFLINE = {"model.tokenizer_path": "bytes", "training.dataset": "builtin", "metrics.enable_tensorboard": False}
WIDTH_8B = {"job.config_file": "llama3_8b.toml", "model.n_layers": 8, "activation_checkpoint.mode": "none"}
MEASURES = ("wps", "MFU, %", "Peak GiB", "Loss")
TINY = {
    "model.dim": 64,
    "model.n_layers": 1,
    "model.n_heads": 8,
    "model.ffn_hidden_dim": 64,
    "model.vocab_size": 512,
    "training.seq_len": 16,
    "compile.backend": "eager",
}


def tests(options: argparse.Namespace) -> None:
    """The CUDA tests. With 2 or 4 GPUs, they include the layouts under NCCL."""
    selection = ["tests/test_devices.py", "-m", "not cuda", "-k", "eager"] if options.tiny else ["-m", "cuda"]
    subprocess.run([sys.executable, "-m", "pytest", "-q", *selection], cwd=ROOT, check=True)


def measure(options: argparse.Namespace, settings: dict) -> tuple[float, list[str]]:
    """A short run's median wps, and its cells under MEASURES."""
    run = OFFLINE | {"training.steps": 30, "metrics.log_freq": 5, "lr_scheduler.warmup_steps": 5} | settings
    lines = run_trainer(run | (TINY if options.tiny else {}))
    if not lines[-1]["loss"] < lines[0]["loss"]:
        raise RuntimeError(f"The loss did not fall with {settings}")
    typical = sorted(lines[2:], key=lambda line: line["wps"])[len(lines[2:]) // 2]
    mfu = f"{typical['mfu']:.1f}" if typical["mfu"] else "n/a"
    memory, losses = max(line["memory_gib"] for line in lines), f"{lines[0]['loss']:.2f} to {lines[-1]['loss']:.2f}"
    return typical["wps"], [f"{typical['wps']:,.0f}", mfu, f"{memory:.1f}", losses]


def speed_table(options: argparse.Namespace, settings: dict, cases: list[tuple[bool, str]]) -> None:
    header("Compiled", "Optimizer", *MEASURES)
    for compiled, implementation in cases[-1:] if options.tiny else cases:
        case = {"compile.enable": compiled, "optimizer.implementation": implementation}
        row(compiled, implementation, *measure(options, settings | case)[1])


def against_first(options: argparse.Namespace, cases: dict[str, dict]) -> dict[str, float]:
    """Each case's speed at the 8B's width, as a multiple of the first's. The tiny form runs the last case alone."""
    header("Case", *MEASURES, "Against the first")
    speeds: dict[str, float] = {}
    for name, case in list(cases.items())[-1 if options.tiny else 0 :]:
        speeds[name], cells = measure(options, WIDTH_8B | {"compile.enable": not options.tiny} | case)
        first = next(iter(speeds.values()))
        row(name, *cells, f"{speeds[name] / first:.2f}")
    return {name: speed / first for name, speed in speeds.items()}


def speed_1b(options: argparse.Namespace) -> None:
    """Llama 3.2 1B: eager and compiled, fused and foreach."""
    cases = [(compiled, kind) for compiled in (False, True) for kind in ("foreach", "fused")]
    speed_table(options, {"job.config_file": "llama3_1b.toml"}, cases)


def speed_8b_width(options: argparse.Namespace) -> None:
    """8 layers of the 8B at 8,192 tokens: fused against foreach."""
    speed_table(options, WIDTH_8B, [(True, "fused"), (True, "foreach")])


def float8(options: argparse.Namespace) -> None:
    """8 layers of the 8B in float8 against bfloat16. The target on an H100 is 1.2 times."""
    key = "quantize.linear.float8"
    on = {"model.converters": "float8", f"{key}.emulate": options.tiny}
    cast_once = {f"{key}.enable_fsdp_float8_all_gather": True, f"{key}.precompute_float8_dynamic_scale_for_fsdp": True}
    cases = {"rowwise": on | {f"{key}.recipe_name": "rowwise"}, "tensorwise": on, "all-gather": on | cast_once}
    # The head stays in bfloat16, so a quarter of the layers get a quarter of the vocabulary: the 8B's own proportion.
    quarter = {"model.vocab_size": 128256 // 4}
    ratios = against_first(options, {name: quarter | case for name, case in ({"bfloat16": {}} | cases).items()})
    if not options.tiny:
        best = max(cases, key=ratios.__getitem__)
        print(f"\nThe target of 1.2 is {'met' if ratios[best] >= 1.2 else 'missed'}: {ratios[best]:.2f}, by {best}")


def masking(options: argparse.Namespace) -> None:
    """8 layers of the 8B with document masking against without, on the built-in text."""
    against_first(options, {"causal": {}, "masked": {"model.document_masking": True}})


def first_rank(options: argparse.Namespace, preset: str, world_size: int) -> None:
    """Collectives move no data here, so the memory is real, the time is a floor, and the values mean nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    plan, device = (
        plan_from({"job.config_file": preset} | (TINY if options.tiny else {}), world_size),
        devices.local_device(),
    )
    os.environ.update(devices.process_environment(1))
    devices.activate(device)
    dist.init_process_group("fake", rank=0, world_size=world_size, store=FakeStore())
    step, seconds = build(plan, device), []
    for number in range(1, 6):
        start = time.perf_counter()
        step(number, random_batch(plan, device)).loss.item()
        seconds.append(time.perf_counter() - start)
    wps = plan.tokens_per_step / world_size / statistics.median(seconds[2:])
    peak, flops = (
        devices.peak_tflops(devices.name(device)),
        flops_per_token(meta_llama(plan.shape), plan.config.training.seq_len),
    )
    mfu = f"{wps * flops / peak / 1e10:.1f}" if peak else "n/a"
    header("Preset", "Layout", "wps without communication", "MFU, %", "Peak GiB")
    row(preset, plan.layout, f"{wps:,.0f}", mfu, f"{devices.memory_peaks(device).reserved / devices.GIB:.1f}")
    dist.destroy_process_group()


def sharded_8b(options: argparse.Namespace) -> None:
    """Rank 0 of the 8B on 8 GPUs, under torch's fake process group."""
    first_rank(options, "llama3_8b.toml", 8)


def sharded_70b(options: argparse.Namespace) -> None:
    """Rank 0 of the 70B on 64 GPUs, under torch's fake process group."""
    first_rank(options, "llama3_70b.toml", 64)


def plan(options: argparse.Namespace) -> None:
    """`torchtitan-mini plan` beside the allocator, for rank 0 of the 1B, the 8B and the 70B."""
    planning.allocator(options)


def beside_peer(options: argparse.Namespace, arguments: str) -> None:
    argv = f"--steps 30 --warmup 10 --log-freq 5 --same-allocator-only {arguments}".split()
    argv += ["--peer-python", options.peer_python] if options.peer_python else []
    tiny = ["--shape=tiny", "--layers=1", "--seq-len=16", "--precision=float32", "--eager"]
    compare.main(compare.parse(argv + (tiny if options.tiny else [])))


def peer_1b(options: argparse.Namespace) -> None:
    """The untied 1B beside the peer: at an equal batch, or with --our-batch each at its best."""
    ours = options.our_batch or options.peer_batch
    beside_peer(options, f"--shape 1B --seq-len 2048 --batch {options.peer_batch} --our-batch {ours}")


def peer_8b_width(options: argparse.Namespace) -> None:
    """8 layers of the 8B at 8,192 tokens, beside the peer."""
    beside_peer(options, "--shape 8B --layers 8 --seq-len 8192 --batch 1")


IN_ORDER = (tests, speed_1b, speed_8b_width, float8, masking, sharded_8b, sharded_70b, plan, peer_1b, peer_8b_width)
PARTS = {part.__name__: part for part in IN_ORDER}


def main() -> None:
    listing = "parts:\n" + "\n".join(f"  {name:16}{part.__doc__}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=listing, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help="default: all")
    parser.add_argument("--peer-python", help="a Python that has torchtitan 0.2.2")
    parser.add_argument("--peer-batch", type=int, default=8)
    parser.add_argument("--our-batch", type=int)
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part {', '.join(unknown)}")
    if not (options.tiny or devices.gpu_count()):
        parser.error("this machine has no GPU. --tiny runs on a CPU")
    if len(options.parts) == 1:
        (name,) = options.parts
        print(f"\n## {name} on {devices.name(devices.local_device())}, torch {torch.__version__}\n", flush=True)
        PARTS[name](options)
        return
    # A process for each, so that one part's memory or failure does not reach the next.
    rest = [word for word in sys.argv[1:] if word not in PARTS]
    failed = [
        name for name in options.parts or PARTS if subprocess.run([sys.executable, __file__, name, *rest]).returncode
    ]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
