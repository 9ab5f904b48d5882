"""The schema as a flat table of dotted keys, for flags, messages and help."""

import difflib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from torchtitan_mini.config.schema import Config
from torchtitan_mini.config.section import Section

# Under these, any name is a key, with a value of any type.
FREE_FORM = ("optimizer.kwargs.", "model.kwargs.")


@dataclass(frozen=True)
class Key:
    default: Any
    meaning: str
    types: frozenset[type]
    choices: tuple[str, ...] = ()
    item_types: frozenset[type] = frozenset()
    """Of a list."""


@cache
def all_keys() -> dict[str, Key]:
    return dict(_walk(Config, ""))


def flatten(config: Config) -> dict[str, Any]:
    """Every key's value, by dotted name."""
    sections = config.model_dump()
    values = {}
    for name in all_keys():
        value: Any = sections
        for part in name.split("."):
            value = value[part]
        values[name] = value
    return values


def changed_keys(config: Config) -> dict[str, Any]:
    """The keys that differ from their defaults."""
    return {name: value for name, value in flatten(config).items() if value != all_keys()[name].default}


def nearest(name: str, known: Iterable[str]) -> str:
    """The likeliest meant name: the same key in another section, else the closest spelling."""
    names = list(known)
    same_last_part = [other for other in names if other.split(".")[-1] == name.split(".")[-1]]
    close = difflib.get_close_matches(name, names, n=1, cutoff=0.9)
    return (close or difflib.get_close_matches(name, same_last_part or names, n=1, cutoff=0))[0]


def _walk(section: type[Section], prefix: str) -> Iterator[tuple[str, Key]]:
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from _walk(type(field.default), f"{prefix}{name}.")
        else:
            choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
            types, item_types = _types(field.annotation), _item_types(field.annotation)
            yield prefix + name, Key(field.default, field.description or "", types, choices, item_types)


def _types(annotation: Any) -> frozenset[type]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        return frozenset().union(*map(_types, arguments))
    if origin is Annotated:
        return _types(arguments[0])
    if origin is Literal:
        return frozenset(map(type, arguments))
    return frozenset([origin or annotation or NoneType])


def _item_types(annotation: Any) -> frozenset[type]:
    arguments = get_args(annotation)
    return _types(arguments[0]) if get_origin(annotation) is list else frozenset().union(*map(_item_types, arguments))
