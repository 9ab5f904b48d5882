"""From a `dataset_path` to its data files, in the order in which they are read."""

import glob
import json
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import compress
from pathlib import Path
from typing import IO, Any, NamedTuple

from torchtitan_mini.config.schema import Source
from torchtitan_mini.data.archives import ARCHIVE_ERRORS, unpacked
from torchtitan_mini.data.formats import KNOWN_ENDINGS, TEXT_FORMATS, TOKEN_FORMATS, compression_of, format_of
from torchtitan_mini.data.remote_files import File, concurrently, matches_at
from torchtitan_mini.data.token_files import is_megatron_index
from torchtitan_mini.utils.errors import UserError
from torchtitan_mini.utils.paths import user_location
from torchtitan_mini.utils.urls import Url

# A folder with any of these is read for these alone, as the first release read it.
FIRST_FORMATS = (".txt", ".jsonl", ".json", ".csv", ".parquet", ".npy")
C4_SPLITS = {"c4": "train", "c4_validation": "validation"}
# What lies beside token files without being data: the tokenizer, and the indices that Megatron builds.
BESIDE_TOKENS = re.compile(
    r"(.*-)?(merges\.txt|vocab\.(json|txt))|(tokenizer|tokenizer_config|special_tokens_map|added_tokens|config)\.json"
    r"|.*[-_](doc|document|sample|shuffle|dataset)_(idx|index)\.npy|[0-9a-f]{32}-.*description\.txt"
)
RUN_MARKS = (("config.toml", "metrics.jsonl"), ("manifest.json", ".metadata"))  # A dump folder; a checkpoint.
RUN_OUTPUT = re.compile(r"metrics(\.\d+)?\.jsonl|wandb|profile_traces?")
BYTES_TO_COMPARE = 1 << 12
MANY_TOKEN_FILES = 64
MAP_OUTPUT = re.compile(r"cache-[0-9a-f]{16}.*\.arrow")  # What `datasets` computes from a saved table lies beside it.
# The files of `tokenize` and of `save_to_disk` say how many they are.
NUMBERED = {
    r"(tokens)-\d{7}-of-(\d{7})(\.npy)": "Let `torchtitan-mini tokenize` finish, on every shard",
    r"(data)-\d{5}-of-(\d{5})(\.arrow)": "Save or copy the data set again. A glob takes the files that are there",
}


class DataFiles(NamedTuple):
    paths: list[Any]
    """Each a Path, or at a URL a RemoteFile."""
    sizes: list[int]
    are_tokens: bool
    others: list[Path]
    """The files there that are not read."""


def token_file_name(index: int, count: int) -> str:
    """What `tokenize` calls its output. The names sort as the text files did, and show when one is missing."""
    return f"tokens-{index:07d}-of-{count:07d}.npy"


def find_data_files(source: Source, section: str = "training", by_first_rules: bool = False) -> DataFiles:
    """Of a file, folder, glob or Megatron prefix. `by_first_rules` gives those that the first release took."""
    assert source.dataset_path
    path = user_location(source.dataset_path)
    try:
        if isinstance(path, Url):
            return _find_at_url(path, source, by_first_rules)
        return _find_at_path(path, source, section, by_first_rules)
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from error


def are_plainly_tokens(source: Source) -> bool:
    """Whether that shows in names alone. Every rank asks, and only one should look at each file of a large corpus."""
    assert source.dataset_path
    if isinstance(path := user_location(source.dataset_path), Url):
        return True
    count = 0
    with suppress(OSError):
        for file in (file for match in _matches(path)[1] for file in _files_under(match)):
            kind = None if BESIDE_TOKENS.fullmatch(file.name) else format_of(file)
            if kind in TEXT_FORMATS and not source.token_dtype:
                return False
            count += kind in TOKEN_FORMATS
            # Bare .bin files decide nothing until the last name is seen, since they give way to any text.
            if count >= MANY_TOKEN_FILES and (source.token_dtype or kind == ".npy" or file.suffix == ".idx"):
                return True
    return count >= MANY_TOKEN_FILES


def _find_at_path(path: Path, source: Source, section: str, by_first_rules: bool) -> DataFiles:
    root, matches = _matches(path)
    found = _without_runs(root, {file for match in matches for file in _files_under(match)}, os.path.exists)
    if by_first_rules:
        chosen = _of_first_formats(found)
    elif not (chosen := _c4_files(root, found, source) if root == path else set()):
        saved, rest = _saved_data_sets(found, set(matches), source, section)
        indices = [file for file in rest if file.suffix == ".idx" and is_megatron_index(file)]
        chosen = _chosen(rest, set(matches), indices, source, path)
        chosen |= saved if indices or not source.token_dtype else set()
    files, others = _in_order(chosen, found, source, path)
    sizes, are_tokens = sizes_of(files), _are_tokens(files, path)
    if any(map(compression_of, files)):
        refuse_unpacked_copies(files, lambda file: file.open("rb"))
    if path.is_dir():
        _check_none_is_missing(files)
    return DataFiles(files, sizes, are_tokens, others)


def _find_at_url(url: Url, source: Source, by_first_rules: bool) -> DataFiles:
    """The rules for a path, on the names of a listing."""
    root, found, named, is_folder = matches_at(url)
    found = _without_runs(Path(), found, lambda name: (root / Path(name)).exists())
    if by_first_rules:
        chosen = _of_first_formats(found)
    else:
        indices = [name for name in found if name.suffix == ".idx"]
        are_megatrons = concurrently(is_megatron_index, (root / name for name in indices))
        chosen = _chosen(found, named, compress(indices, are_megatrons), source, Path(url.name))
    names, others = _in_order(chosen, found, source, url)
    files = [root / name for name in names]
    if not _are_tokens(files, url):
        raise UserError(
            f"{files[0]} is text, and only token files are read from a URL. Run `torchtitan-mini tokenize` on a local "
            "copy, and upload its output"
        )
    if source.dataset_split:
        raise _has_no_splits(source)
    if is_folder:
        _check_none_is_missing(files)
    return DataFiles(files, [file.size for file in files], True, others)


def _in_order(chosen: set[Path], found: set[Path], source: Source, path: Path | Url) -> tuple[list[Path], list[Path]]:
    """The files to read, and the others."""
    files, others = (sorted(files, key=lambda file: file.parts) for files in (chosen, found - chosen))
    if not files:
        there = f", such as {others[0].name}" if others and others != [path] else ""
        wanted = " or ".join(TOKEN_FORMATS) + ", since token_dtype is set" if source.token_dtype else KNOWN_ENDINGS
        raise UserError(f"found no data file at {path}, but {len(others)} other{there}. Names end in {wanted}")
    return files, [file for file in others if file.suffix != ".idx"]


def _are_tokens(files: Sequence[File], path: Path | Url) -> bool:
    kinds = {format_of(file) not in TEXT_FORMATS: file.name for file in reversed(files)}
    if len(kinds) > 1:
        raise UserError(f"{path} holds both text and tokens ({kinds[False]}, {kinds[True]}). Choose with a glob")
    if True in kinds and (packed := next(filter(compression_of, files), None)):
        raise UserError(f"{packed} is compressed, and token files are read in place. Unpack it")
    return True in kinds


def _matches(path: Path) -> tuple[Path, list[Path]]:
    """The deepest folder that is spelt out, and what the path names."""
    if os.path.lexists(path):
        return path if path.is_dir() else path.parent, [path]
    if os.path.lexists(index := Path(f"{path}.idx")):
        return path.parent, [index]
    # Folders that exist are taken as they are spelt, so that "corpus [v2]/*.txt" works.
    root = next(parent for parent in path.parents if parent.is_dir())
    matches = [root / match for match in glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)]
    if not matches:
        raise UserError(
            f"nothing matches {path}" if glob.has_magic(str(path)) else f"there is no file or folder {path}"
        )
    return root, matches


def _files_under(path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    elif (real := path.resolve()) not in above:  # A link may lead back up.
        with os.scandir(path) as entries:
            for entry in entries:
                if not (name := entry.name).startswith("."):
                    yield from _files_under(path / name, (*above, real)) if entry.is_dir() else [path / name]


def _without_runs(root: Path, files: set[Path], exists: Callable[[str], bool]) -> set[Path]:
    """A run may write into its own corpus, and must then not find its metrics there."""

    def is_run(folder: str) -> bool:
        return any(all(exists(os.path.join(folder, name)) for name in marks) for marks in RUN_MARKS)

    @cache
    def lies_in_run(folder: tuple[str, ...]) -> bool:
        return len(folder) > depth and (is_run(os.path.join(*folder)) or lies_in_run(folder[:-1]))

    depth, root_is_run = len(root.parts), is_run(str(root))
    files = {file for file in files if not lies_in_run(file.parts[:-1])}
    return {file for file in files if not RUN_OUTPUT.fullmatch(file.parts[depth])} if root_is_run else files


def _c4_files(root: Path, found: set[Path], source: Source) -> set[Path]:
    """torchtitan's users name C4 and give a copy of its repository, which has other splits and languages too."""
    if source.dataset not in C4_SPLITS or source.dataset_split:
        return set()
    for folder in (root / "en", root):
        shards = {split: set(folder.glob(f"c4-{split}.*")) & found for split in C4_SPLITS.values()}
        if all(shards.values()) or (folder != root and any(shards.values())):
            if wanted := set(filter(format_of, shards[C4_SPLITS[source.dataset]])):
                return wanted
            raise UserError(f"{root} is a copy of C4 without en/c4-{C4_SPLITS[source.dataset]}.*. Name its files")
    return set()


def _of_first_formats(files: set[Path]) -> set[Path]:
    return {file for file in files if format_of(file) in FIRST_FORMATS}


def _chosen(found: set[Path], matches: set[Path], indices: Iterable[Path], source: Source, path: Path) -> set[Path]:
    """A file that is named or matched is read for its ending. In a folder, it depends on the company."""
    named, inside = found & matches, set(filter(format_of, found - matches))
    pairs = {file.with_suffix(".bin") for file in indices}
    data = {file for file in inside if not BESIDE_TOKENS.fullmatch(file.name)}
    first = _of_first_formats(inside)
    if source.token_dtype and not pairs:
        is_lone = named == {path}  # It may have any ending.
        return named if is_lone else {file for file in data | named if format_of(file) in TOKEN_FORMATS}
    if not pairs and (first & data or not data):
        data = first
    return pairs | data | set(filter(format_of, named))


def _has_no_splits(source: Source) -> UserError:
    return UserError(f"{source.dataset_path} has no splits, and is read whole. Leave dataset_split out")


def _saved_data_sets(found: set[Path], matches: set[Path], source: Source, section: str) -> tuple[set[Path], set[Path]]:
    """The tables of the folders that `save_to_disk` wrote, and the files outside those folders."""
    tables = set[Path]()
    arrows = {file for file in found if file.suffix == ".arrow"}
    notes = [
        file for file in (found if arrows else found - matches) if file.name in ("dataset_dict.json", "state.json")
    ]
    if len(matches) > 1:
        found = found - {file for file in arrows if MAP_OUTPUT.fullmatch(file.name)}
    if source.dataset_split and all(note.name == "state.json" for note in notes):
        raise _has_no_splits(source)
    for note in sorted(notes, key=lambda file: len(file.parts)):
        if note not in found or (note.name == "state.json" and note.with_name("dataset_info.json") not in found):
            continue
        folder = note.parent
        found = {file for file in found if not file.is_relative_to(folder)}
        try:
            if note.name == "dataset_dict.json":
                folder /= _split(folder, json.loads(note.read_bytes())["splits"], source, section)
            listed = json.loads((folder / "state.json").read_bytes())["_data_files"]
            tables |= {folder / Path(table["filename"]).name for table in listed}
        except (ValueError, LookupError, TypeError) as error:
            raise UserError(f"{folder} is no whole folder of `save_to_disk` ({error!r})") from error
    return tables, found


def _split(folder: Path, splits: list[str], source: Source, section: str) -> str:
    usual = splits[0] if len(splits) == 1 else "train" if section.startswith("training") else None
    if (split := source.dataset_split or usual) is None or split not in splits:
        raise UserError(f"{folder} has the splits {', '.join(splits)}. Name the folder of one, or set dataset_split")
    return split


def sizes_of(files: list[Path]) -> list[int]:
    sizes, seen = [], dict[tuple[int, int], Path]()
    for file in files:
        status = file.stat()
        if not stat.S_ISREG(status.st_mode):
            raise UserError(f"{file} is no file that can be read")
        # Some network file systems give every file the inode 0.
        if status.st_ino and status.st_size and seen.setdefault((status.st_dev, status.st_ino), file) != file:
            twin = seen[status.st_dev, status.st_ino]
            raise UserError(f"{twin} and {file} are one file, which would be read twice. Keep or choose one")
        sizes.append(status.st_size)
    return sizes


def refuse_unpacked_copies(files: list[Path], opened: Callable[[Path], IO[bytes]]) -> None:
    def start(file: Path) -> bytes:
        with suppress(OSError, *ARCHIVE_ERRORS), opened(file) as raw:  # Its reader will name what is wrong.
            return unpacked(raw, compression_of(file)).read(BYTES_TO_COMPARE)
        return b""

    seen: dict[Path, Path] = {}
    for file in files:
        twin = seen.setdefault(file.with_suffix("") if compression_of(file) else file, file)
        shorter, longer = sorted(map(start, (twin, file)), key=len) if twin != file else (b"", b"")
        if shorter and longer.startswith(shorter):
            raise UserError(f"{twin} and {file} hold the same text, which would be read twice. Keep or choose one")


def _check_none_is_missing(files: Sequence[File]) -> None:
    present = set(files)
    for pattern, advice in NUMBERED.items():
        sets = {(file.parent, match.groups()) for file in files if (match := re.fullmatch(pattern, file.name))}
        for folder, (stem, count, ending) in sorted(sets, key=str):
            for index in range(int(count)):
                if (file := folder / f"{stem}-{index:0{len(count)}}-of-{count}{ending}") not in present:
                    raise UserError(f"{file} is missing. {advice}")
