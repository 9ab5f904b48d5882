"""This module views the schema as a flat table of dotted keys, and converts between dotted keys and nested tables."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from torchtitan_mini.config.aliases import ALIASES
from torchtitan_mini.config.schema import Config
from torchtitan_mini.config.section import Section

SOURCES = "training.sources"


@dataclass(frozen=True)
class Key:
    """A Key describes one setting of the schema."""

    default: Any
    meaning: str
    """`meaning` is the key's help text."""
    types: frozenset[type]
    choices: tuple[str, ...] = ()
    """`choices` has the words that the value, or each of its items, must be one of."""
    item_types: frozenset[type] = frozenset()
    """`item_types` has the types of the items, if the value is a list."""

    @property
    def table_class(self) -> type[Section] | None:
        """Return the class of the items, if the value is a list of tables."""
        return next((kind for kind in self.item_types if issubclass(kind, Section)), None)


@cache
def all_keys() -> dict[str, Key]:
    """Return every key of the schema by its dotted name."""
    return dict(section_keys(Config))


def section_keys(section: type[Section], prefix: str = "") -> Iterator[tuple[str, Key]]:
    """Yield the dotted name and the description of each key of a section and of its subsections."""
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from section_keys(type(field.default), f"{prefix}{name}.")
            continue
        key = Key(
            default=field.default,
            meaning=" ".join((field.description or "").split()),
            types=_types(field.annotation),
            choices=_choices(field.annotation),
            item_types=_item_types(field.annotation),
        )
        yield prefix + name, key


@cache
def free_form_prefixes() -> tuple[str, ...]:
    """Return the prefixes, such as "optimizer.kwargs.", under which any name is a key with a value of any type."""
    return tuple(f"{name}." for name, key in all_keys().items() if dict in key.types)


def named_source_key(key: str) -> tuple[str, str] | None:
    """Split training.sources.NAME.KEY into NAME and KEY. Return None for any other key."""
    name, _, last = key.removeprefix(f"{SOURCES}.").rpartition(".")
    return (name, last) if name and key.startswith(f"{SOURCES}.") else None


def dotted_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten nested tables into dotted keys. Lists, and the values of free-form keys, stay whole."""
    return dict(_dotted(table, ""))


def nested_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    """Nest dotted keys into tables. This is the inverse of `dotted_keys`."""
    root: dict[str, Any] = {}
    for key, value in values.items():
        *sections, last = _parts(key)
        table = root
        for section in sections:
            table = table.setdefault(section, {})
        if f"{key}." in free_form_prefixes():
            table[last] = table.get(last, {}) | value
        else:
            table[last] = value
    return root


def flatten(config: Config) -> dict[str, Any]:
    """Return the value of every key by its dotted name."""
    sections = config.model_dump()
    values = {}
    for name in all_keys():
        value: Any = sections
        for part in name.split("."):
            value = value[part]
        values[name] = value
    return values


def source_values(config: Config) -> dict[str, Any]:
    """Return the value of every key of the form training.sources.NAME.KEY."""
    named = [source for source in config.training.sources if source.name]
    return {f"{SOURCES}.{source.name}.{key}": value for source in named for key, value in source}


def changed_keys(config: Config) -> dict[str, Any]:
    """Return the keys whose values differ from their defaults."""
    return {name: value for name, value in flatten(config).items() if value != all_keys()[name].default}


def is_set(config: Config, key: str) -> bool:
    """Return whether a dotted key was given a value, even if that value is its default."""
    if not (key in all_keys() or key.startswith(free_form_prefixes()) or named_source_key(key)):
        raise KeyError(f"{key} is not a config key. The nearest is {nearest(key, all_keys())}")
    table: Any = config.model_dump(exclude_unset=True, include={key.partition(".")[0]})
    for part in _parts(key):
        if isinstance(table, list):
            table = {source.get("name"): source for source in table}
        if part not in table:
            return False
        table = table[part]
    return True


def nearest(name: str, known: Iterable[str]) -> str:
    """Guess which known name was meant: a near spelling, else the same key in another section, else the closest."""
    names = list(known)
    close = difflib.get_close_matches(name, names, n=1, cutoff=0.9)
    if close:
        return close[0]
    same_last_part = [other for other in names if other.split(".")[-1] == name.split(".")[-1]]
    return difflib.get_close_matches(name, same_last_part or names, n=1, cutoff=0)[0]


def _dotted(table: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict) and _holds_keys(key, value):
            yield from _dotted(value, f"{key}.")
        else:
            yield key, value


def _holds_keys(key: str, table: dict[str, Any]) -> bool:
    """Return whether a table is a group of keys, as opposed to one value."""
    if not table:
        return key in _section_names()
    if key == SOURCES:
        return all(isinstance(value, dict) for value in table.values())
    if key in all_keys() and all_keys()[key].table_class:
        return False
    return not key.startswith(free_form_prefixes())


def _parts(key: str) -> list[str]:
    """Split a key at its dots, except for those inside a source's name or a free-form name."""
    source_key = named_source_key(key)
    if source_key:
        return [*SOURCES.split("."), *source_key]
    for prefix in free_form_prefixes():
        if key.startswith(prefix):
            return key.split(".", prefix.count("."))
    return key.split(".")


@cache
def _section_names() -> set[str]:
    return {key[:end] for key in [*all_keys(), *ALIASES] for end, char in enumerate(key) if char == "."}


def _types(annotation: Any) -> frozenset[type]:
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin in (Union, UnionType):
        return frozenset().union(*map(_types, arguments))
    if origin is Annotated:
        return _types(arguments[0])
    if origin is Literal:
        return frozenset(map(type, arguments))
    return frozenset([origin or annotation or NoneType])


def _choices(annotation: Any) -> tuple[str, ...]:
    """Return the words of a Literal, which may be optional or the item of a list."""
    origin = get_origin(annotation)
    arguments = [argument for argument in get_args(annotation) if argument is not NoneType]
    if origin is Literal:
        return tuple(argument for argument in arguments if isinstance(argument, str))
    if origin in (Union, UnionType, list) and len(arguments) == 1:
        return _choices(arguments[0])
    return ()


def _item_types(annotation: Any) -> frozenset[type]:
    arguments = get_args(annotation)
    if get_origin(annotation) is list:
        return _types(arguments[0])
    return frozenset().union(*map(_item_types, arguments))
