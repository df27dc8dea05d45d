"""A setting is declared once, as a dataclass field. Its flag, help text and checks follow from that."""

import argparse
import difflib
from collections.abc import Collection, Mapping
from dataclasses import Field, dataclass, field, fields, is_dataclass
from typing import Any

from common.errors import UserError


def setting(
    default: Any, help: str, choices: Collection[str] = (), least: float = 0, most: float = 1e18
) -> Any:
    """A field. `choices` limits text; `least` and `most` limit numbers."""
    return field(default=default, metadata={"help": help, "choices": choices, "least": least, "most": most})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def listed(choices: Collection[str]) -> str:
    """The choices as text for a message, with any pattern in their `more`, such as pyg:LAYER."""
    return ", ".join([*choices, *getattr(choices, "more", ())])


def type_of(declared: Field) -> type:
    """The type of a setting's values. A float may have a default that is written as a whole number."""
    return float if declared.type in (float, "float") else type(declared.default)


@dataclass(frozen=True)
class BaseSettings:
    """The base of all settings. Presets and checkpoints pass the same checks as flags."""

    def __init_subclass__(cls) -> None:
        """Let `lr: float = 0.03` give an inherited setting another default, and keep its help and limits."""
        for declared in (
            declared for base in cls.__bases__ if is_dataclass(base) for declared in fields(base)
        ):
            default = vars(cls).get(declared.name)
            if isinstance(default, int | float | str):
                setattr(cls, declared.name, field(default=default, metadata=declared.metadata))

    def __post_init__(self) -> None:
        for declared in fields(self):
            value, kind, limits = getattr(self, declared.name), type_of(declared), declared.metadata
            if kind is float and type(value) is int:
                object.__setattr__(self, declared.name, value := float(value))  # 1 and 1.0 are the same run
            if type(value) is not kind:
                wanted = f"of type {kind.__name__}"
            elif limits.get("choices") and value not in limits["choices"]:
                wanted = "one of " + listed(limits["choices"])
            elif kind in (int, float) and limits and not limits["least"] <= value <= limits["most"]:
                wanted = f"at least {limits['least']:g} and at most {limits['most']:g}"
            else:
                continue
            raise UserError(f"{flag(declared.name)} must be {wanted}, not {value!r}.")


def create(settings_class: type, values: Mapping[str, Any]) -> Any:
    names = [declared.name for declared in fields(settings_class)]
    for name in values.keys() - names:
        near = difflib.get_close_matches(name, names, 1)
        advice = f"Did you mean {near[0]}?" if near else f"The settings are {', '.join(sorted(names))}."
        raise UserError(f"there is no setting {name!r}. {advice}")
    return settings_class(**values)


def add_flags(parser: argparse.ArgumentParser, settings_class: type) -> None:
    group = parser.add_argument_group("settings (a flag overrides the preset; --show prints the result)")
    for declared in fields(settings_class):
        kind, text = type_of(declared), declared.metadata.get("help", "")
        if kind is bool:
            group.add_argument(flag(declared.name), action=argparse.BooleanOptionalAction, help=text)
        else:
            shown = "|".join(declared.metadata.get("choices", ())) or {int: "N", float: "X"}.get(kind, "TEXT")
            group.add_argument(flag(declared.name), type=kind, metavar=shown, help=text)


def given(args: argparse.Namespace, settings_class: type) -> dict[str, Any]:
    """The settings that were named on the command line."""
    values = {declared.name: getattr(args, declared.name) for declared in fields(settings_class)}
    return {name: value for name, value in values.items() if value is not None}
