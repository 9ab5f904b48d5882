"""Race the recipe of `init` against a tuned AdamW, and check that its rate is near the best at every width.

    python benchmarks/recipe.py race FOLDER --data corpus.jsonl [--runs 30K:600K,100K:1.2M,400K:2M]
    python benchmarks/recipe.py transfer FOLDER --data corpus.jsonl [--sizes 27K,200K,4M] [--tokens 200K]

The race's baseline is a Llama of the recipe's shape, with its tokenizer, sequence length and RoPE base. It trains with
AdamW, a warm-up of a tenth and a linear decay to 0. Its rate and batch are searched in factors of two, until no
neighbour is better. The recipe gets a share of the baseline's tokens and no tuning. The ratio is the share at which its
loss equals the baseline's, interpolated in the logarithm between two runs that lie on either side.

Every run is part of a sweep under FOLDER, so a second call trains only what is missing. `race --time` also times the
steps of both, one run at a time, and needs a quiet machine.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tomllib
from pathlib import Path

import tomli_w
from common import ROOT, header, row

from torchtitan_mini.metrics.run_folder import RunFolder
from torchtitan_mini.utils.amounts import format_amount, parse_amount

SEEDS = (0, 1)
FIRST_LR = 4e-3
SHARES = [0.5 * 2 ** (power / 2) for power in range(-4, 5)]
TIMED_STEPS = 100


class Lab:
    """A Lab writes configs into a folder, and trains them with `sweep`."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.folder = arguments.folder.absolute()
        self.data = arguments.data.absolute()
        self.tokenizer = self.folder / "tokenizer.model"
        (self.folder / "configs").mkdir(parents=True, exist_ok=True)
        if not self.tokenizer.exists():
            self.call("train-tokenizer", "--data", self.data, "--vocab-size", arguments.vocab, "--out", self.tokenizer)

    def call(self, *words: object) -> None:
        command = [sys.executable, "-m", "torchtitan_mini", *map(str, words)]
        variables = {"OMP_NUM_THREADS": "1"} | os.environ | {"PYTHONPATH": str(ROOT)}
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stdout[-2000:] + done.stderr[-2000:])

    def recipe(self, size: int, tokens: float) -> dict:
        """Return the config that `init` writes. Only settings that change no result are replaced."""
        file = self.folder / "configs" / f"init-{size}-{round(tokens)}.toml"
        if not file.exists():
            shared = ["--data", self.data, "--tokenizer", self.tokenizer, "--seq-len", self.arguments.seq_len]
            self.call("init", file, "--size", size, "--tokens", round(tokens), *shared)
        config = tomllib.loads(file.read_text())
        del config["job"]
        config["validation"]["freq"] = 10**9
        config["checkpoint"] = {"enable": False}
        config["compile"] = {"enable": True}
        return with_batch(config, config["training"]["global_batch_size"])

    def train(self, name: str, configs: dict[str, dict], jobs: int | None = None) -> dict[str, RunFolder]:
        """Train the configs in one sweep, and return each one's run by its label."""
        files = []
        for label, config in configs.items():
            files.append(self.folder / "configs" / f"{name}-{label}.toml")
            files[-1].write_text(tomli_w.dumps(config | {"job": {"description": label}}))
        self.call("sweep", *files, "--out", self.folder / name, "--jobs", jobs or self.arguments.jobs)
        runs = [RunFolder(file.parent) for file in (self.folder / name).glob("*/planned.toml")]
        by_label = {run.planned_config().job.description: run for run in runs}
        return {label: by_label[label] for label in configs}

    def losses(self, name: str, configs: dict[str, dict]) -> list[float]:
        """Return each config's final loss on the holdout, which is infinite if its run diverged."""
        summaries = [run.summary() for run in self.train(name, configs).values()]
        return [each["validation"]["val_loss"] if each["status"] == "finished" else math.inf for each in summaries]


def changed(config: dict, table: str, **keys: object) -> dict:
    return config | {table: config.get(table, {}) | keys}


def with_batch(config: dict, size: int) -> dict:
    return changed(config, "training", global_batch_size=size, local_batch_size=size)


def seeded(label: str, config: dict) -> dict[str, dict]:
    return {f"{label}-seed{seed}": changed(config, "training", seed=seed) for seed in SEEDS}


def baseline(recipe: dict, lr: float, batch_size: int) -> dict:
    """Return a Llama of the recipe's shape, with AdamW and the trainer's usual initial weights."""
    model = {key: value for key, value in recipe["model"].items() if "init" not in key}
    steps = recipe["training"]["tokens"] / batch_size / recipe["training"]["seq_len"]
    return with_batch(recipe, batch_size) | {
        "model": model | {"name": "llama3"},
        "optimizer": {"name": "AdamW", "lr": lr},
        "lr_scheduler": {"warmup_steps": round(steps / 10)},
    }


def tuned_baseline(lab: Lab, name: str, recipe: dict) -> tuple[dict, dict]:
    """Walk the grid of rates and batches downhill. Return the best config, and the loss at each point tried."""
    losses: dict[tuple[float, int], float] = {}
    best = FIRST_LR, max(recipe["training"]["global_batch_size"] // 2, 1)
    while True:
        lr, size = best
        around = [(lr, max(size // 2, 1)), best, (lr / 2, size), (lr * 2, size), (lr, size * 2)]
        new = [point for point in dict.fromkeys(around) if point not in losses]
        if not new:
            return baseline(recipe, *best), losses
        configs = {
            f"adamw-{lr:g}-{size}-seed0": changed(baseline(recipe, lr, size), "training", seed=0) for lr, size in new
        }
        losses |= zip(new, lab.losses(name, configs), strict=True)
        best = min(losses, key=losses.__getitem__)


def race(lab: Lab, size: int, tokens: int) -> dict:
    """Return the losses of both sides, and the share of the tokens with which the recipe equals the baseline."""
    name = f"race-{size}-{tokens}"
    full = lab.recipe(size, tokens)
    tuned, grid = tuned_baseline(lab, name, full)
    lr = tuned["optimizer"]["lr"]
    batch_size = tuned["training"]["global_batch_size"]
    targets = lab.losses(name, seeded(f"adamw-{lr:g}-{batch_size}", tuned))
    target = statistics.mean(targets)

    def recipe_at(share: float) -> dict:
        # Both sides score the same held-out tokens.
        return lab.recipe(size, share * tokens) | {"validation": full["validation"]}

    def losses_at(share: float) -> list[float]:
        return lab.losses(name, seeded(f"init-{share:.3f}", recipe_at(share)))

    at_half = losses_at(0.5)
    is_ahead = statistics.mean(at_half) <= target
    curve = {0.5: statistics.mean(at_half)}
    previous = 0.5
    half = SHARES.index(0.5)
    for share in reversed(SHARES[:half]) if is_ahead else SHARES[half + 1 :]:
        curve[share] = statistics.mean(losses_at(share))
        if (curve[share] <= target) != is_ahead:
            break
        previous = share
    else:
        sys.exit(f"{name}: the ratio is outside {SHARES[0]:g} to {SHARES[-1]:g}")
    ratio = previous * (share / previous) ** ((target - curve[previous]) / (curve[share] - curve[previous]))
    result = {"size": size, "tokens": tokens, "lr": lr, "batch_size": batch_size, "baseline": targets}
    result |= {"at_half": at_half, "ratio": ratio, "curve": curve, "grid": [[*key, grid[key]] for key in grid]}
    if lab.arguments.time:
        speeds = speeds_of(lab, f"time-{size}-{tokens}", {"adamw": tuned, "init": recipe_at(0.5)})
        result["time_ratio"] = ratio * speeds["adamw"] / speeds["init"]
    return result


def speeds_of(lab: Lab, name: str, configs: dict[str, dict]) -> dict[str, float]:
    """Return each config's median tokens a second, from a short run with nothing beside it."""
    short = {}
    for label, config in configs.items():
        training = config["training"]
        tokens = TIMED_STEPS * training["global_batch_size"] * training["seq_len"]
        untimed = {"validation": {"enable": False}, "lr_scheduler": {"warmup_steps": 1}}
        short[label] = changed(config, "training", tokens=tokens) | untimed
    runs = lab.train(name, short, jobs=1)
    return {label: statistics.median(each["wps"] for each in run.metrics()[2:]) for label, run in runs.items()}


def report_race(lab: Lab) -> None:
    results = []
    for run in lab.arguments.runs.split(","):
        size, tokens = (round(parse_amount(amount)) for amount in run.split(":"))
        results.append(race(lab, size, tokens))
        print(json.dumps(results[-1]), file=sys.stderr)
    header("Size", "Tokens", "AdamW's rate, batch", "AdamW's loss", "Recipe's at half", "Ratio in tokens", "In time")
    for each in results:
        losses = [", ".join(f"{loss:.3f}" for loss in each[side]) for side in ("baseline", "at_half")]
        amounts = map(format_amount, (each["size"], each["tokens"]))
        in_time = f"{each['time_ratio']:.2f}" if "time_ratio" in each else ""
        row(*amounts, f"{each['lr']:g}, {each['batch_size']}", *losses, f"{each['ratio']:.2f}", in_time)


def report_transfer(lab: Lab) -> None:
    """Print the loss at half, once and twice the recipe's rate, for each size."""
    header("Size", "Width", "Layers", "Half the rate", "The recipe", "Twice the rate", "Best gain")
    for size in (round(parse_amount(amount)) for amount in lab.arguments.sizes.split(",")):
        config = lab.recipe(size, parse_amount(lab.arguments.tokens))
        lr = config["optimizer"]["lr"]
        configs = {f"times-{factor}": changed(config, "optimizer", lr=factor * lr) for factor in (0.5, 1, 2)}
        half, own, twice = lab.losses(f"transfer-{size}", configs)
        shape = config["model"]["dim"], config["model"]["n_layers"]
        gain = 1 - min(half, twice) / own
        row(format_amount(size), *shape, f"{half:.3f}", f"{own:.3f}", f"{twice:.3f}", f"{gain:+.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["race", "transfer"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--runs", default="30K:600K,100K:1.2M,400K:2M", help="the race's sizes and baseline tokens")
    parser.add_argument("--sizes", default="27K,200K,4M", help="the sizes at which the rate is varied")
    parser.add_argument("--tokens", default="200K", help="the length of those runs")
    parser.add_argument("--vocab", type=int, default=1024)
    parser.add_argument("--seq-len", type=int, default=128)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--time", action="store_true")
    arguments = parser.parse_args()
    {"race": report_race, "transfer": report_transfer}[arguments.what](Lab(arguments))


if __name__ == "__main__":
    main()
