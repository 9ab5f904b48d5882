"""From `model.tokenizer_path` to the bytes of the files that define a tokenizer."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from torchtitan_mini.errors import UserError

JSON_FILE = "tokenizer.json"
MODEL_FILE = "tokenizer.model"
CONFIG_FILES = ("tokenizer_config.json", "special_tokens_map.json")
BYTES_FILE = "tokenizer.bytes"
SEARCH_ORDER = (JSON_FILE, MODEL_FILE, "spiece.model", "original/tokenizer.model", BYTES_FILE)
MAX_FILE_MIB = 256
HUB_TIMEOUT_SECONDS = 10


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)) and not name.lower().endswith((".model", ".json"))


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
        return _search(name, lambda file: _download(name, file))
    if not path.is_dir():
        return _read(path, _finder(path.parent))
    models = list(path.glob("*.model"))
    return _search(name, _finder(path), fallback=models[0] if len(models) == 1 else None)


def _finder(folder: Path) -> Callable[[str], Path | None]:
    return lambda file: folder / file if (folder / file).is_file() else None


def _search(name: str, find: Callable[[str], Path | None], fallback: Path | None = None) -> dict[str, bytes]:
    main = next(filter(None, map(find, SEARCH_ORDER)), fallback)
    if main is None:
        raise UserError(f"model.tokenizer_path: {name} holds no {JSON_FILE}, and no single .model file")
    return _read(main, find)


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
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        # What was fetched once is used from then on: a thousand ranks need not ask, and a resume sees no update.
        known = hub.try_to_load_from_cache(repo, file)
        if known is not None:
            return Path(known) if isinstance(known, str) else None
        try:
            # One attempt with a short limit, where the download would retry an absent network for long.
            hub.get_hf_file_metadata(hub.hf_hub_url(repo, file), timeout=HUB_TIMEOUT_SECONDS)
        except EntryNotFoundError:
            pass  # The download below fails alike, and notes the absence in the cache.
        return Path(hub.hf_hub_download(repo, file))
    except Exception as error:
        if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
            return None
        raise UserError(
            f"model.tokenizer_path: {repo} is no local path, and the hub did not serve it ({first_line(error)}). "
            f"If it is gated, accept its licence on its hub page, then log in with `hf auth login` or set HF_TOKEN. "
            f"Without a network, give the path of a tokenizer file, or `bytes`."
        ) from error


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip().splitlines()[0]
