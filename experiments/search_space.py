"""What a search starts from and what it varies: a method's name, NAME=VALUE words, and TOML files."""

import itertools
import random
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from baselines import MODELS
from common import methods, settings
from common.errors import UserError
from common.files import ROOT
from engine.trainer import Trainer, trainer_for
from extensions.frozen_experts import EXPERTS

Space = dict[str, Any]  # a setting's name: a list of choices, or {"low", "high", "log"}
SPACES = ROOT / "paper" / "spaces.toml"
GRID = ROOT / "paper" / "grid.toml"
KINDS = [script.removeprefix("train_") for script in methods.SCRIPTS]  # a trainer's table in those files
MOST_POINTS = 100_000  # of a grid


def is_method(name: str) -> bool:
    variant, experts = methods.mixture(name)
    return name == "auto" or all(expert in EXPERTS for expert in ([name] if variant is None else experts))


def trainer_named(method: str) -> tuple[Trainer, dict[str, str]]:
    """The trainer of a method that a user named, and the settings that select the method in it."""
    if not is_method(method):
        raise UserError(
            f"there is no method {method!r}. Choose dagcn, tutor, a network ({', '.join(MODELS)}), or "
            "mowst-NETWORK or mowst-VARIANT-NETWORK, such as mowst-star-gcn."
        )
    return trainer_for(method)


def kind_of(method: str) -> str:
    return methods.script_of(method)[0].removeprefix("train_")


def defaults_of(method: str) -> dict[str, Any]:
    return {field.name: field.default for field in fields(trainer_named(method)[0].settings_class)}


def assigned(flag: str, words: list[str], names: list[str], lists: bool = False) -> list[dict[str, Any]]:
    """For each method named, those of the NAME=VALUE words that it has a setting for.

    With `lists` the words are NAME=VALUE,VALUE, and every method must have the setting.
    """
    values: list[dict[str, Any]] = [{} for _ in names]
    for word in words:
        name, equals, text = word.partition("=")
        if not equals:
            example = "NAME=VALUE,VALUE, such as hidden=16,64" if lists else "NAME=VALUE, such as hidden=64"
            raise UserError(f"{flag} takes {example}, not {word!r}.")
        name = name.replace("-", "_")
        is_known = any(name in defaults_of(method) for method in names)
        for method, taken in zip(names, values, strict=True):
            trainer, defaults = trainer_named(method)[0], defaults_of(method)
            if name in trainer.method_fields:
                raise UserError(f"{flag} {name} would change the method. Choose it with --method.")
            if name in defaults and lists:
                taken[name] = [typed(choice, defaults[name]) for choice in text.split(",")]
            elif name in defaults:
                taken[name] = typed(text, defaults[name])
            elif lists or not is_known:
                try:
                    settings.create(trainer.settings_class, {name: text})
                except UserError as error:
                    raise UserError(f"{flag} {word}: for {method}, {error}") from None
    return values


def typed(text: str, default: Any) -> Any:
    """The text in the type of a setting's default, or else as it is, for the setting's check to refuse."""
    if isinstance(default, bool):
        return {"true": True, "false": False}.get(text.lower(), text)
    try:
        return type(default)(text.strip("\"'"))
    except ValueError:
        return text


def read(path: Path, kind: str, method: str, start: Any, held: Mapping[str, Any]) -> Space:
    """A method's space, less the settings that are `held` fixed and those that it would vary to no effect."""
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML: {error}. Correct that line.") from None
    for title, table in tables.items():
        if not (
            isinstance(table, dict)
            and all(name in ("all", *KINDS) or is_method(name) for name in title.split())
        ):
            raise UserError(f"{path}: {title} is not a table such as [all], [baseline], [mowst] or [gcn].")
    space: Space = {}
    for section, title in itertools.product(("all", kind, method), tables):
        if section in title.split():
            space |= tables[title]
    space = {name: values for name, values in space.items() if values != [] and name not in held}
    try:
        space = checked(space, method, start)
    except UserError as error:
        raise UserError(f"{path}, for {method}: {error}") from None
    if not space:
        raise UserError(f"{path} leaves nothing to vary for {method}. Use --vary, or another --space.")
    return space


def constants(space: Space) -> dict[str, Any]:
    """The settings that a list of one value holds fixed."""
    return {
        name: values[0] for name, values in space.items() if isinstance(values, list) and len(values) == 1
    }


def holds(values: Any, value: Any) -> bool:
    """Is the value among a setting's choices, or in its range?"""
    return value in values if isinstance(values, list) else values["low"] <= value <= values["high"]


def checked(space: Space, method: str, start: Any) -> Space:
    """The space in its settings' own types, less those with no effect. A mistake shows before any trial."""
    trainer, fixed = trainer_named(method)[0], constants(space)
    start = settings.create(trainer.settings_class, asdict(start) | fixed)
    if trainer.method_name(start) != method or (space.keys() - fixed.keys()) & set(trainer.method_fields):
        raise UserError(
            f"{' or '.join(trainer.method_fields)} would change the method. Use --method for that."
        )
    idle = set(trainer.ignored_settings(start))
    if getattr(start, "pretrain", "") == "none" and "pretrain" not in space.keys() - fixed.keys():
        idle |= {name for name in space if name.startswith("pretrain_")}

    def valid(name: str, value: Any) -> Any:
        return getattr(settings.create(trainer.settings_class, asdict(start) | {name: value}), name)

    def valid_range(name: str, values: Any) -> dict[str, Any]:
        if not (isinstance(values, dict) and {"low", "high"} <= values.keys() <= {"low", "high", "log"}):
            example = "{ low = 0.001, high = 0.1, log = true }"
            raise UserError(f"give {name} a list of choices, or a range such as {example}.")
        low, high, log = valid(name, values["low"]), valid(name, values["high"]), bool(values.get("log"))
        if type(low) not in (int, float) or low >= high or (log and low <= 0):
            raise UserError(f"the range of {name} needs numbers with low < high, and low > 0 if log = true.")
        return {"low": low, "high": high, "log": log}

    result: Space = {}
    for name, values in space.items():
        if name in idle and name not in fixed:
            continue
        if isinstance(values, list):
            result[name] = list(dict.fromkeys(valid(name, value) for value in values))
        else:
            result[name] = valid_range(name, values)
    return result


def grid(space: Space) -> list[dict[str, Any]]:
    """Every point, in a fixed random order: the first n are a fair sample."""
    if ranges := [name for name, values in space.items() if not isinstance(values, list)]:
        raise UserError(f"--grid needs lists of choices, but {ranges[0]} is a range. List its values.")
    points = list(itertools.islice(itertools.product(*space.values()), MOST_POINTS + 1))
    if len(points) > MOST_POINTS:
        raise UserError(f"this grid has over {MOST_POINTS:,} points. Sample it: use --space without --grid.")
    random.Random(0).shuffle(points)
    return [dict(zip(space, point, strict=True)) for point in points]
