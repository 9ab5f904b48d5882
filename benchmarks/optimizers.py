"""Measure the optimizers' time, memory and losses: python benchmarks/optimizers.py {update,memory,muon}"""

import argparse
import statistics
import time

import torch
from common import header, row, run_trainer, spec_from

from torchtitan_mini.build import build
from torchtitan_mini.parallel.mesh import process_group

MODEL = {"model.dim": 512, "model.n_layers": 8, "model.n_heads": 8, "model.n_kv_heads": 2, "model.vocab_size": 32768}


def update(_: argparse.Namespace) -> None:
    """Time the norm, the clipping and the update of 57.7M parameters, on gradients that already exist."""
    header("Asked for", "Path taken", "ms")
    cases = [("AdamW", kind, compiled) for compiled in (False, True) for kind in ("fused", "foreach", "for-loop")]
    with process_group() as device:
        for name, kind, compiled in [*cases, ("Muon", "fused", False)]:
            settings = {"optimizer.name": name, "optimizer.implementation": kind, "compile.enable": compiled}
            step = build(spec_from(MODEL | settings), device)
            gradients = {p: torch.ones_like(p) for p in step.model.module.parameters()}
            seconds = []
            for gradient in gradients.values():
                gradient.to_local().normal_()
            for number in range(1, 11):
                for parameter, gradient in gradients.items():
                    parameter.grad = gradient.clone()
                start = time.perf_counter()
                step.schedule.apply(number)
                step.update(torch.ones((), device=device))
                next(iter(gradients)).to_local()[0, 0].item()
                seconds.append(time.perf_counter() - start)
            asked = f"{name}, {kind}, {'compiled' if compiled else 'eager'}"
            row(asked, step.path.partition(", with")[0], f"{1000 * statistics.median(seconds[2:]):.0f}")


def memory(_: argparse.Namespace) -> None:
    """Measure the peak memory with and without the update in backward. The batch is short, so gradients dominate."""
    header("early_step_in_backward", "Peak GiB")
    model = {"model.dim": 1024, "model.n_layers": 16, "training.local_batch_size": 1, "training.seq_len": 64}
    for early in (False, True):
        settings = model | {"training.steps": 3, "training.max_norm": 0, "optimizer.early_step_in_backward": early}
        row(early, f"{max(line['memory_gib'] for line in run_trainer(settings)):.2f}")


def muon(options: argparse.Namespace) -> None:
    """Compare AdamW and Muon on the small preset at equal tokens.

    No sequence is read twice, so the loss is held out.
    """
    header("Optimizer", "Rate", "Mean loss of the last tenth", "wps")
    for name in ("AdamW", "Muon"):
        for lr in options.rates:
            settings = {"optimizer.name": name, "optimizer.lr": lr, "metrics.log_freq": options.steps // 10}
            lines = run_trainer({"job.config_file": "small_model.toml", "training.steps": options.steps} | settings)
            row(name, lr, f"{lines[-1]['loss']:.3f}", f"{statistics.median(line['wps'] for line in lines):,.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["update", "memory", "muon"])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-3, 3e-3, 1e-2])
    options = parser.parse_args()
    globals()[options.part](options)
