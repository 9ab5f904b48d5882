"""From `model.tokenizer_path` to the bytes of the files that define a tokenizer."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from torchtitan_mini.data.hub import HOW_TO_LOG_IN, fetch, first_line, is_hub_name
from torchtitan_mini.errors import UserError

JSON_FILE = "tokenizer.json"
MODEL_FILE = "tokenizer.model"
CONFIG_FILES = ("tokenizer_config.json", "special_tokens_map.json")
BYTES_FILE = "tokenizer.bytes"
SEARCH_ORDER = (JSON_FILE, MODEL_FILE, "spiece.model", "original/tokenizer.model", BYTES_FILE)
MAX_FILE_MIB = 256


def tokenizer_problems(name: str) -> list[str]:
    """What can be known without the network."""
    if name == "bytes" or os.path.exists(os.path.expanduser(name)) or is_hub_name(name):
        return []
    return [f"model.tokenizer_path: there is no file or folder {name}"]


def read_tokenizer_files(name: str) -> dict[str, bytes]:
    """The files under the names that a folder is searched for, whatever they were called."""
    if name == "bytes":
        return {BYTES_FILE: b"Ids 0 to 255 are the bytes of UTF-8, and 256 ends a document.\n"}
    for problem in tokenizer_problems(name):
        raise UserError(problem)
    path = Path(os.path.expanduser(name))
    if not path.exists():
        find = partial(_download, name)
        main = next(filter(None, map(find, SEARCH_ORDER)), None)
        if main is None:
            raise _not_on_hub(name, f"found no {JSON_FILE} or {MODEL_FILE}")
    elif path.is_dir():
        find = partial(_find_in, path)
        models = list(path.glob("*.model"))
        main = next(filter(None, map(find, SEARCH_ORDER)), models[0] if len(models) == 1 else None)
        if main is None:
            raise UserError(f"model.tokenizer_path: {name} holds no {JSON_FILE}, and no single .model file")
    else:
        find, main = partial(_find_in, path.parent), path
    return _read(main, find)


def _find_in(folder: Path, file: str) -> Path | None:
    return folder / file if (folder / file).is_file() else None


def _read(main: Path, find: Callable[[str], Path | None]) -> dict[str, bytes]:
    if main.suffix.lower() == ".json":
        paths = {JSON_FILE: main} | {file: path for file in CONFIG_FILES if (path := find(file))}
    else:
        paths = {BYTES_FILE if main.name == BYTES_FILE else MODEL_FILE: main}
    try:
        if main.stat().st_size > MAX_FILE_MIB << 20:
            raise UserError(f"model.tokenizer_path: {main} is over {MAX_FILE_MIB} MiB, too large for a tokenizer")
        return {file: path.read_bytes() for file, path in paths.items()}
    except OSError as error:
        raise UserError(f"model.tokenizer_path: cannot read {error.filename}: {error.strerror}") from error


def _download(repo: str, file: str) -> Path | None:
    try:
        return fetch(repo, file)
    except Exception as error:  # The HTTP library behind it differs between versions.
        raise _not_on_hub(repo, first_line(error)) from error


def _not_on_hub(repo: str, reason: str) -> UserError:
    return UserError(
        f"model.tokenizer_path: {repo} is no local path, and the hub did not serve it ({reason}). "
        f"If it is gated, {HOW_TO_LOG_IN}. Without a network, give the path of a tokenizer file, or `bytes`."
    )
