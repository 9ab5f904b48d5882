"""This module makes sure that a job runs what was checked at its start.

Each rank, phase and restart is a new program, which would read the files again. So the job's first process puts the
config and a digest of each source file into the environment. Later ones use that config, and stop if the code changed.
"""

import hashlib
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from torchtitan_mini.config.files import PACKAGE
from torchtitan_mini.config.schema import Config
from torchtitan_mini.runtime import inherited
from torchtitan_mini.utils.errors import UserError

MAX_FILES_NAMED = 5
# The `name` or `teacher_class` in these sections may be a user's own code.
CODE_SECTIONS = ("model", "optimizer", "objective", "callbacks")


def pin_config(config: Config) -> None:
    """Put the config into the environment, for child processes and for this one after an exec."""
    inherited.put("config", config.to_json())


def config_variables(config: Config) -> dict[str, str]:
    """Return the environment variables that pin this config for a child process."""
    return inherited.variables_for("config", config.to_json())


def pinned_config() -> Config:
    """Return the config that the job's first process has pinned."""
    return Config.from_json(inherited.get("config"))


def user_code_names(config: Config) -> Iterator[tuple[str, str]]:
    """Yield each `package.module:name` that the config or one of its phases has, with its key."""
    for keys in [config.model_dump(), *(phase.model_extra or {} for phase in config.phases)]:
        for section in CODE_SECTIONS:
            tables = keys.get(section) or []
            for table in tables if isinstance(tables, list) else [tables]:
                for key in ("name", "teacher_class"):
                    if ":" in (table.get(key) or ""):
                        yield f"{section}.{key}", table[key]


def pin_code(configs: list[Config]) -> None:
    """Record digests of the trainer's source files and the user's. The checks have imported the user's by now."""
    if inherited.get("code") is None:
        inherited.put("code", {str(file): _digest(file) for file in _source_files(configs)})


def require_pinned_code() -> None:
    """Stop a later phase or a restart whose source files are not those that the job began with."""
    pinned = inherited.get("code") or {}
    changed = [file for file, digest in pinned.items() if _digest(Path(file)) != digest]
    if changed:
        others = f" and {len(changed) - MAX_FILES_NAMED} more" if len(changed) > MAX_FILES_NAMED else ""
        raise UserError(
            f"The code has changed since this job began: {', '.join(changed[:MAX_FILES_NAMED])}{others}. The job "
            "stops here, and its checkpoints are whole. Start it again to continue with the code as it then is"
        )


def _source_files(configs: list[Config]) -> Iterator[Path]:
    """Yield the trainer's files. If a config names a user's code, also yield imported files outside libraries."""
    yield from PACKAGE.rglob("*.py")
    names = [name for config in configs for _, name in user_code_names(config)]
    if not names:
        return
    named_modules = {name.partition(":")[0] for name in names}
    libraries = tuple({sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")})
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not (isinstance(file, str) and file.endswith(".py") and Path(file).is_absolute()):
            continue
        is_installed = file.startswith(libraries) or "site-packages" in Path(file).parts
        # torch writes modules of its own into temporary folders, under names that cannot be imported.
        is_generated = not name.partition(".")[0].isidentifier() or name.startswith(("_remote_module", "torch."))
        if name in named_modules or not (is_installed or is_generated):
            yield Path(file)


def _digest(file: Path) -> str | None:
    try:
        return hashlib.sha256(file.read_bytes()).hexdigest()[:16]
    except FileNotFoundError:
        return None
