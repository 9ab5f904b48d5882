"""This module builds a TOML file in which each group of keys has a comment."""

import textwrap
from typing import Any

import tomli_w

from torchtitan_mini.config.files import parse_toml
from torchtitan_mini.config.keys import dotted_keys
from torchtitan_mini.config.load import config_from
from torchtitan_mini.config.schema import Config

WIDTH = 110


class Document:
    """A Document collects the lines of a config file."""

    def __init__(self) -> None:
        self._lines: list[str] = []

    def table(self, name: str) -> None:
        self._lines += ["", f"[{name}]"]

    def item(self, name: str) -> None:
        """Start another table in the list of that name."""
        self._lines += ["", f"[[{name}]]"]

    def add(self, comment: str, keys: dict[str, Any] | None = None) -> None:
        """Add a comment and the keys that it explains, which may be dotted. A key whose value is None is left out."""
        self._lines += textwrap.wrap(comment, WIDTH, initial_indent="# ", subsequent_indent="# ")
        self._lines += [f"{key} = {_as_toml(value)}" for key, value in (keys or {}).items() if value is not None]

    @property
    def text(self) -> str:
        return "\n".join(self._lines) + "\n"

    def config(self) -> Config:
        """Return the config that the text holds."""
        return config_from(dotted_keys(parse_toml(self.text, "the new config")))


def _as_toml(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_as_toml, value))}]"
    if isinstance(value, int) and value >= 10**6:
        return f"{value:_}"
    return tomli_w.dumps({"key": value}).removeprefix("key = ").removesuffix("\n")
