"""`torchtitan-mini tokenize` turns text into .npy token files before a run."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from torchtitan_mini.cli.arguments import add_data_arguments, add_eos_argument, errors_use_flag_names, text_files
from torchtitan_mini.data import load_tokenizer
from torchtitan_mini.data.cache.cache_folder import STATE_FOLDER, TOKENIZE_NOTE, digest_of, write_json
from torchtitan_mini.data.cache.texts import TextFiles, first_row_kind, texts_of
from torchtitan_mini.data.cache.tokenize import ROW_RULES, tokenize_texts
from torchtitan_mini.data.readers.file_checks import token_file_name
from torchtitan_mini.data.readers.formats import format_of
from torchtitan_mini.data.sources.tokenize_note import tokenizer_facts
from torchtitan_mini.storage.paths import output_path, user_path
from torchtitan_mini.utils.errors import UserError


def main(argv: list[str]) -> None:
    arguments = _parser().parse_args(argv)
    with errors_use_flag_names():
        _tokenize(arguments)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torchtitan-mini tokenize",
        description="Write a .npy token file for each text file, or bundle of small files. Run it again to resume.",
    )
    add_data_arguments(parser)
    parser.add_argument("--tokenizer", required=True, metavar="T", help="a tokenizer's file, folder or hub name")
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder to write, for training.dataset_path")
    add_eos_argument(parser)
    parser.add_argument(
        "--shard",
        type=_shard,
        default=(0, 1),
        metavar="i/N",
        help="tokenize only every Nth file, starting at file i (from 0)",
    )
    return parser


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text} is not i/N with i from 0 to N - 1, such as 0/4")
    return int(match[1]), int(match[2])


def _tokenize(arguments: argparse.Namespace) -> None:
    files = text_files(arguments)
    out = output_path("--out", arguments.out)
    if out.resolve().is_relative_to(user_path(arguments.data).resolve()):
        raise UserError(f"--out: {out} is inside --data, which would then hold both text and tokens")
    tokenizer = load_tokenizer(arguments.tokenizer, arguments.eos_id)
    note = json.loads((out / TOKENIZE_NOTE).read_text()) if (out / TOKENIZE_NOTE).exists() else {}
    # The first release wrote a token file for every text file. A folder that it started is finished the same way.
    is_unbundled = note.get("list of files") == digest_of(*(file.name for file in files.paths))
    texts = texts_of(files, arguments.text_column, bundled=not is_unbundled)
    job = {
        "tokenizer": tokenizer.fingerprint,
        "text column": arguments.text_column,
        "list of files": _digest_of_names(texts),
    }
    if first_row_kind(texts).has_targets:
        # An earlier release chose other targets. A run may be reading its files, so they are not overwritten.
        job["rule for targets"] = ROW_RULES
        if note:
            note.setdefault("rule for targets", "an earlier release's")
    _claim_folder(out, job, note, tokenizer_facts(tokenizer, arguments.tokenizer, arguments.eos_id))

    shard, shards = arguments.shard
    own_texts = texts[shard::shards]
    paths = [out / token_file_name(index, len(texts)) for index in range(shard, len(texts), shards)]
    done = tokenize_texts(own_texts, tokenizer, paths)
    tokens = sum(text.entry.tokens for text in done)
    documents = sum(text.entry.documents for text in done)
    empty_rows = sum(text.entry.empty_rows for text in done)
    if tokens == 0 and shards == 1:
        raise UserError(f"--data: {arguments.data} is empty")
    print(
        f"{out}: {sum(len(text.paths) for text in own_texts):,} of {len(files.paths):,} files, {tokens:,} tokens, "
        f"{documents:,} documents, {empty_rows:,} empty rows skipped. The tokenizer has {tokenizer.vocab_size} ids, "
        f"and its EOS is {tokenizer.eos_id}."
    )


def _digest_of_names(texts: list[TextFiles]) -> str:
    return digest_of(*("/".join(path.name for path in text.paths) for text in texts))


def _claim_folder(out: Path, job: dict[str, str], note: dict[str, str], facts: dict[str, Any]) -> None:
    """Record this job in the folder, or refuse a folder with another job's files, since training would read both."""
    has_data = any(format_of(file) for file in out.glob("**/*") if STATE_FOLDER not in file.parts)
    if not has_data:
        write_json(out / TOKENIZE_NOTE, job | facts)
        return
    if not note:
        raise UserError(f"--out: {out} holds other data files. Choose a new folder")
    changed = [name for name, value in job.items() if note.get(name, value) != value]
    if changed:
        raise UserError(f"--out: {out} holds tokens made with another {' and '.join(changed)}. Choose a new folder")
