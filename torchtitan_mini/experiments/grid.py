"""This module expands a sweep's files, values and seeds into configs, and gives each of them a folder."""

import hashlib
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torchtitan_mini.config.files import parse_toml
from torchtitan_mini.config.flags import parse_flags
from torchtitan_mini.config.keys import dotted_keys
from torchtitan_mini.config.load import config_from, load_config, to_toml
from torchtitan_mini.config.schema import Config
from torchtitan_mini.experiments.runs import SEED_KEY, differing_keys, format_setting, run_folders_in, settings_of
from torchtitan_mini.metrics.run_folder import RunFolder
from torchtitan_mini.storage.paths import user_path
from torchtitan_mini.utils.errors import Problem, Problems, UserError, raise_if_any

MAX_RUNS = 1000
MAX_NAME_CHARS = 100
PROBLEMS_TO_NAME = 20
RESERVED_KEYS = {
    "job.dump_folder": "each run gets a folder of its own under --out",
    "job.config_file": "a sweep takes its files as arguments",
}
QUOTED = r"""  "(?:[^"\\]|\\.)*"  |  '[^']*'  """
# A quote opens a text only where a value begins, so that an apostrophe inside a word is just a character.
TOKEN = re.compile(rf"(?:^|(?<=[,\[{{=]))\s*(?:{QUOTED}) | .", re.VERBOSE | re.DOTALL)


class Axis(NamedTuple):
    """An Axis is one key of a sweep, with the values that it takes."""

    key: str
    values: list[Any]


class Variant(NamedTuple):
    """A Variant is one config of a sweep. Its label says how it came about, and becomes its folder's name."""

    label: str
    config: Config


@dataclass(frozen=True)
class SweepRun:
    """A SweepRun is a config together with its folder."""

    folder: RunFolder
    config: Config
    toml: str
    """`toml` is the config as a file that can be run from any directory."""
    note: str | None = None
    is_new: bool = False
    """`is_new` says whether the folder had no plan when this sweep chose it."""

    @property
    def name(self) -> str:
        return self.folder.path.name


def parse_axis(argument: str) -> Axis:
    """Parse KEY=A,B. Each value is read as a flag's would be. One in quotes or brackets may contain commas."""
    flag, equals, listed = argument.partition("=")
    flag = flag.strip().removeprefix("--")
    texts = _split_values(listed)
    if not (flag and equals and all(texts)):
        raise UserError(f"--vary: should be KEY=A,B with no empty value or unquoted space, not {argument!r:.200}")
    if len(texts) > MAX_RUNS:
        raise UserError(f"--vary: {flag} has {len(texts):,} values, and a sweep may have at most {MAX_RUNS:,} runs")
    values = []
    for text in texts:
        problems: Problems = []
        ((key, value),) = parse_flags([f"--{flag}={_unquoted(text)}"], problems).items()
        raise_if_any(problems)
        if value in values:
            raise UserError(f"--vary: {key} has the value {text} twice")
        values.append(value)
    return Axis(key, values)


def expand(files: Sequence[str], axes: Sequence[Axis], seeds: int | None, flags: Mapping[str, Any]) -> list[Variant]:
    """Return a checked config for each file, combination and seed. The flags apply to all of them."""
    raise_if_any(_key_problems([axis.key for axis in axes], seeds, flags))
    files = [file for name in files for file in _config_files(name)]
    count = len(files) * math.prod(len(axis.values) for axis in axes) * (seeds or 1)
    if count > MAX_RUNS:
        raise UserError(f"This sweep has {count:,} runs, and may have at most {MAX_RUNS:,}")
    variants = []
    problems: dict[Problem, str] = {}
    for file, *values in itertools.product(files, *(axis.values for axis in axes)):
        varied = {axis.key: value for axis, value in zip(axes, values, strict=True)}
        label = " ".join([Path(file).stem, *(f"{_short(key, axes)}={format_setting(varied[key])}" for key in varied)])
        try:
            variants.append(Variant(label, load_config(file, {**flags, **varied})))
        except UserError as error:
            for problem in error.problems:
                problems.setdefault(problem, label)
    raise_named(problems)
    if not seeds:
        return variants
    # All combinations get their first seed before any gets its second, so that a first comparison is ready early.
    return [_with_later_seed(variant, offset) for offset in range(seeds) for variant in variants]


def assign_folders(variants: Sequence[Variant], out: Path, absolute: Callable[[Config], Config]) -> list[SweepRun]:
    """Give each config the folder under `out` that was planned for the same settings, or else a new one.

    `absolute` makes a config's paths absolute.
    """
    existing = run_folders_in(out)
    planned = {folder.path.name: folder.planned_config() for folder in existing if folder.planned_config_file.exists()}
    name_by_digest = {_digest(config): name for name, config in planned.items()}
    # Some file systems ignore case.
    taken = {folder.path.name.lower() for folder in existing}
    labels: dict[str, str] = {}
    runs = []
    for label, config in variants:
        raise_if_any(_shared_folder_problems(config))
        stored = config_from(dotted_keys(parse_toml(to_toml(absolute(config)), label)))
        digest = _digest(stored)
        if digest in labels:
            raise UserError(f"[{labels[digest]}] and [{label}] have the same settings. Leave one of them out")
        labels[digest] = label
        name = name_by_digest.get(digest)
        note = None
        if name is None:
            name = _folder_name(label, digest)
            if name in planned:
                changed = differing_keys([settings_of(planned[name]), settings_of(stored)])
                note = f"{name} was planned with another {', '.join(changed)}, so {name}-{digest} is a new run."
            if name.lower() in taken:
                name += f"-{digest}"
        taken.add(name.lower())
        folder = RunFolder(out / name)
        location = {"job.dump_folder": str(folder.path)}
        toml = to_toml(absolute(config.with_values(location)))
        runs.append(SweepRun(folder, config.with_values(location), toml, note, is_new=name not in planned))
    return runs


def raise_named(problems: Mapping[Problem, str]) -> None:
    """Raise the problems, each with the name of the first run that has it."""
    named = [problem.with_prefix(f"[{name}] ") for problem, name in problems.items()]
    raise_if_any(named[:PROBLEMS_TO_NAME])


def _config_files(name: str) -> list[str]:
    """Return the TOML files directly in a folder, such as a ladder from `init`, or else the name itself."""
    folder = user_path(name)
    files = sorted(folder.glob("[!.]*.toml")) if name and folder.is_dir() else []
    return list(map(str, files)) or [name]


def _split_values(text: str) -> list[str]:
    """Split at the commas that are outside quotes and brackets."""
    values = [""]
    depth = 0
    for token in TOKEN.findall(text):
        if token == "," and not depth:
            values.append("")
            continue
        if token in ("[", "{"):
            depth += 1
        elif token in ("]", "}") and depth:
            depth -= 1
        values[-1] += token
    if depth:
        raise UserError(f"--vary: a bracket is never closed in {text!r:.200}. Put a text with brackets in quotes")
    return [value.strip() for value in values]


def _unquoted(text: str) -> str:
    if re.fullmatch(QUOTED, text, re.VERBOSE):
        return str(parse_toml(f"value = {text}", "--vary")["value"])
    return text


def _key_problems(keys: Sequence[str], seeds: int | None, flags: Mapping[str, Any]) -> Iterator[Problem]:
    for key, reason in RESERVED_KEYS.items():
        if key in keys or key in flags:
            yield Problem(key, f"cannot be set here, since {reason}")
    for key in keys:
        if keys.count(key) > 1:
            yield Problem(key, "is varied twice", "List all of its values in one --vary")
        if key in flags:
            yield Problem(key, "is both varied and set by a flag")
    if seeds and SEED_KEY in keys:
        yield Problem(SEED_KEY, "is varied by --seeds already")


def _shared_folder_problems(config: Config) -> Iterator[Problem]:
    moved = config.with_values({"job.dump_folder": "/one/run"})
    folder = moved.checkpoint_folder
    if config.checkpoint.enable and not (isinstance(folder, Path) and folder.resolve().is_relative_to("/one/run")):
        yield Problem("checkpoint.folder", "would be shared by all runs", "Use a path inside each run's dump folder")


def _with_later_seed(variant: Variant, offset: int) -> Variant:
    seed = variant.config.training.seed + offset
    return Variant(f"{variant.label} seed={seed}", variant.config.with_values({SEED_KEY: seed}))


def _short(key: str, axes: Sequence[Axis]) -> str:
    """Return the shortest ending of a key that no other varied key has."""
    parts = key.split(".")
    endings = (".".join(parts[start:]) for start in reversed(range(len(parts))))
    return next((end for end in endings if sum(f".{axis.key}".endswith(f".{end}") for axis in axes) == 1), key)


def _folder_name(label: str, digest: str) -> str:
    """Return a name that every shell and file system takes as it is."""
    name = re.sub(r"[^A-Za-z0-9.=+-]+", "_", label).strip("._-=+") or "run"
    return name if len(name) <= MAX_NAME_CHARS else f"{name[:MAX_NAME_CHARS]}-{digest}"


def _digest(config: Config) -> str:
    return hashlib.sha256(repr(sorted(settings_of(config).items())).encode()).hexdigest()[:10]
