"""This module lists all keys, for `--help` and for docs/reference/config.md."""

import json
import sys
import textwrap

from torchtitan_mini.config.aliases import ALIASES, Alias, Shorthand
from torchtitan_mini.config.keys import Key, all_keys

USAGE = """\
usage: ./run_llama_train.sh [--job.config_file FILE] [--section.key value ...]

Flags override the file, and the file overrides the defaults.
Write a boolean as --a.b, --a.b false or --a.no-b. Write a list as --a.b x,y, or in TOML.
The environment variables are NGPU, CONFIG_FILE and LOG_RANK.
For several nodes, also set NNODES, NODE_RANK, MASTER_ADDR and MASTER_PORT.
"""


def exit_on_help(argv: list[str]) -> None:
    if {"-h", "--help"} & set(argv):
        print(help_text())
        sys.exit()


def help_text() -> str:
    lines = [USAGE]
    for name, key in all_keys().items():
        lines.append(f"--{name}  (default: {_default(key)})")
        lines += textwrap.wrap(_meaning(name, key), 110, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines)


def markdown_tables() -> str:
    """Return the tables that end docs/reference/config.md, one for each section."""
    lines = []
    section = ""
    for name, key in all_keys().items():
        prefix, _, last = name.rpartition(".")
        if prefix != section or not prefix:
            section = prefix
            title = f"[{section}]" if section else f"[[{name}]]"
            lines += ["", f"### {title}", "", "|Key |Default |Meaning", "|---|---|---"]
        lines.append(f"|`{last}` |`{_default(key)}` |{_meaning(name, key)}")
    return "\n".join(lines) + "\n"


def _default(key: Key) -> str:
    return "unset" if key.default is None else json.dumps(key.default)


def _meaning(name: str, key: Key) -> str:
    """Return the key's help text, followed by its choices and its other names."""
    aliases = [other for other, alias in ALIASES.items() if isinstance(alias, Alias) and alias.key == name]
    aliases += [
        other for other, alias in ALIASES.items() if isinstance(alias, Shorthand) and name == f"{alias.table}.factor"
    ]
    sentences = [key.meaning]
    if key.choices:
        sentences.append(f"Choices: {', '.join(key.choices)}.")
    if aliases:
        sentences.append(f"Also set by {', '.join(aliases)}.")
    return " ".join(sentences)


if __name__ == "__main__":
    print(markdown_tables(), end="")
