"""Options that are declared once: each field is a flag, a key of the config file and a keyword of the Python call."""

import difflib
import json
import math
import operator
import os
import re
import tomllib
import types
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self, get_args, get_origin

from chvit.errors import InputError, require

_BOUNDS = {"least": (operator.ge, "at least"), "most": (operator.le, "at most"), "below": (operator.lt, "below")}
_WANTED = {int: "a whole number", float: "a number", bool: "true or false", list: "a list", dict: "KEY=VALUE pairs"}
_TRUTHS = dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True)
_TRUTHS |= dict.fromkeys(("false", "f", "no", "n", "off", "0"), False)


def option(default: Any, section: str, help: str, **rules: Any) -> Any:
    """A config field. Rules: `choices`; `least`, `most` and `below`; `path`; `free`, if it may change on resume."""
    return field(default=default, metadata={"section": section, "help": help, **rules})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Options:
    """Fields that are converted to their types and checked, wherever they came from."""

    def __post_init__(self) -> None:
        for spec in fields(self):
            value, rules = convert(spec.name, getattr(self, spec.name), spec.type), spec.metadata
            if value is not None:
                if "choices" in rules and (value := value.lower()) not in rules["choices"]:
                    raise InputError(f"{flag(spec.name)} is {value!r}; it must be one of {', '.join(rules['choices'])}")
                for rule, (holds, words) in _BOUNDS.items():
                    if rule in rules and not (holds(value, rules[rule]) and value < math.inf):
                        raise InputError(f"{flag(spec.name)} is {value}; it must be {words} {rules[rule]}")
                if rules.get("path") and (rules["path"] == "always" or os.path.exists(os.path.expanduser(value))):
                    value = os.path.abspath(os.path.expanduser(value))  # a run may resume from another folder
            object.__setattr__(self, spec.name, value)

    def with_defaults(self, **values: Any) -> Self:
        """These values, for the options that are None."""
        return replace(self, **{name: value for name, value in values.items() if getattr(self, name) is None})

    @classmethod
    def build(cls, values: Mapping[str, Any]) -> Self:
        known = [spec.name for spec in fields(cls)]
        for name in values:
            if name not in known:
                close = difflib.get_close_matches(name, known, n=1)
                hint = f"did you mean `{close[0]}`?" if close else "the command's --help lists them"
                if "model_args" in known and not close:
                    hint += ", and a model's own keywords go under `model_args`"
                raise InputError(f"`{name}` is not an option; {hint}")
        return cls(**values)


def refuse_unused(config: Options, applies: bool, reason: str, *names: str) -> None:
    """If `applies`, refuse those of these options that were given, as they would have no effect."""
    for spec in fields(config) if applies else ():
        if spec.name in names and getattr(config, spec.name) != spec.default:
            raise InputError(f"{flag(spec.name)} has no effect, since {reason}; leave it out")


def base_type(annotation: Any) -> Any:
    """`list` for `list[str] | None`."""
    kind = get_args(annotation)[0] if isinstance(annotation, types.UnionType) else annotation
    return get_origin(kind) or kind


def _holds_text_pairs(annotation: Any) -> bool:
    """Its values are names, so 007 and NO stay as they were typed."""
    return annotation == dict[str, str] | None


def convert(name: str, value: Any, annotation: Any) -> Any:
    """`value`, which may be text from a flag or a file, as the field's type."""
    kind = base_type(annotation)
    if value is None and isinstance(annotation, types.UnionType):
        return None
    try:
        if kind is list:
            items = value.split(",") if isinstance(value, str) else value
            return [str(item).strip() for item in items if str(item).strip()]
        if _holds_text_pairs(annotation):
            items = [value] if isinstance(value, str) else value
            texts = (pair.split("=") for item in items for pair in item.split(",") if pair.strip())
            given = value.items() if isinstance(value, Mapping) else texts
            return {str(key).strip(): str(text).strip() for key, text in given}
        if kind is dict and not isinstance(value, Mapping):
            items = [value] if isinstance(value, str) else value
            pairs = (pair.split("=", 1) for item in items for pair in re.split(r",(?=\s*\w+=)", item))
            return {key.strip(): _literal(text) for key, text in pairs}
        if kind is bool:
            return _TRUTHS[str(value).lower()]
        if kind in (int, float):  # True is no number, and 1e3 is a whole one.
            if isinstance(value, bool) or (kind is int and not float(value).is_integer()):
                raise ValueError
            return kind(float(value))
        return kind(os.fspath(value) if kind is str else value)
    except (TypeError, ValueError, OverflowError, AttributeError, KeyError):
        raise InputError(f"{flag(name)} is {value!r}; it must be {_WANTED.get(kind, 'text')}") from None


def _literal(text: str) -> Any:
    yaml = require("yaml", "train")
    try:
        value = yaml.safe_load(text)
        return float(value) if isinstance(value, str) and value[:1].isdigit() else value  # YAML 1.1 misses 1e-3
    except (yaml.YAMLError, ValueError):
        return text


def read_config(path: str | Path, kind: type[Options]) -> dict[str, Any]:
    """The options in a YAML, JSON or TOML file. Its paths are relative to the file."""
    path, yaml = Path(path), require("yaml", "train")
    specs = {spec.name: spec for spec in fields(kind)}
    try:
        content = path.read_bytes()
        if path.suffix.lower() == ".toml":
            typed = texts = tomllib.loads(content.decode("utf-8-sig"))
        elif path.suffix.lower() == ".json":
            typed, texts = json.loads(content), json.loads(content, parse_int=str, parse_float=str)
        else:  # read as text too, so that a channel called 007 or NO keeps its name
            typed, texts = yaml.safe_load(content), yaml.load(content, yaml.BaseLoader)
    except OSError as error:
        raise InputError(f"the config {path} cannot be read: {error.strerror}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"the config {path} cannot be parsed: {' '.join(str(error).split())}") from None
    if not (typed and isinstance(typed, dict)):
        raise InputError(f"the config {path} must hold lines of the form `option: value`")
    values = {}
    for key, value in typed.items():
        name = str(key).lower().lstrip("-").replace("-", "_")
        if value is None:
            continue
        if name in specs and _holds_text_pairs(specs[name].type):
            value = texts[key]
        elif isinstance(value, dict):
            value = {k: _literal(v) if isinstance(v, str) and v[:1].isdigit() else v for k, v in value.items()}
        elif name in specs or name == "out":
            own = base_type(specs[name].type) if name in specs else str
            is_right = type(value) is own and (own in (bool, float) or str(value) == texts[key])  # YAML's 010 is 8
            value = value if is_right else texts[key]
            rule = "always" if name == "out" else specs[name].metadata.get("path")
            if rule and isinstance(value, str):
                beside = path.parent / os.path.expanduser(value)
                value = str(beside) if rule == "always" or beside.exists() else value
        values[name] = value
    return values
