"""A class in a user's own file, named as mine.py:Net. The file runs only if the user has named it."""

import inspect
import math
import re
import sys
import traceback
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import fields, make_dataclass
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from itertools import product
from pathlib import Path
from types import ModuleType
from typing import Any

from common import released
from common.errors import UserError, printable
from common.files import digest
from common.settings import flag, setting

NAME = re.compile(r"(.+\.py):(\w+)")
NAMING = ("model", "strong", "experts")  # the settings that can name such a class
WIDTHS = ("in_channels", "out_channels")
SHARED = (*released.NETWORKS, "lr", "weight_decay", "epochs")  # our settings that a keyword may also be
ALLOWED: ContextVar[Collection[str] | None] = ContextVar("allowed", default=None)


class NotNamed(UserError):
    """A stored file asks for a class that the user has not named."""


def is_own(name: str) -> bool:
    """Is this meant as the name of a user's class, even if it is misspelt?"""
    return ".py:" in name or name.endswith(".py")


def named_in(settings: Mapping[str, Any]) -> list[str]:
    names = [name.strip() for key in NAMING for name in str(settings.get(key, "")).split(",")]
    return [name for name in dict.fromkeys(names) if is_own(name)]


def located(name: str) -> tuple[Path, str]:
    """The file, and the name of the class in it."""
    if not (parts := NAME.fullmatch(name)):
        raise UserError(f"{printable(name)} names no class. Write the file and the class, as in mine.py:Net.")
    return Path(parts[1]).expanduser().resolve(), parts[2]


@contextmanager
def only(names: Collection[str]) -> Iterator[None]:
    """While a stored file is read, no class but these, which the user named, may be loaded."""
    token = ALLOWED.set(names)
    try:
        yield
    finally:
        ALLOWED.reset(token)


def relocated(settings: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Stored settings, in which each of the user's `names` replaces the path that its file once had."""
    moved = dict(settings)
    for name, key in product(names, settings):
        if isinstance(moved[key], str):
            folders = "(?:[^,]*/)?" if key in NAMING else r'(?:[^\s="]*/)?'
            pattern = rf'(?<![^\s,="]){folders}{re.escape(Path(name).name)}(?!\w)'
            moved[key] = re.sub(pattern, name.replace("\\", r"\\"), moved[key])
    return moved


def load(name: str) -> type:
    if (allowed := ALLOWED.get()) is not None and name not in allowed:
        shown = printable(name)[:200]
        raise NotNamed(f"the stored model needs {shown}. If you trust that file, give --model {shown}")
    path, class_name = located(name)
    if not path.is_file():
        raise UserError(f"{name}: there is no file {path}. Give its path from the folder that you are in.")
    module = module_at(path)
    if not isinstance(kind := getattr(module, class_name, None), type):
        classes = [
            key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__
        ]
        raise UserError(
            f"{path.name} has no class {class_name}. It defines {', '.join(classes) or 'nothing'}."
        )
    return kind


def module_name(path: Path) -> str:
    """Its own, so that a user's models.py is not taken for ours."""
    return f"own_{digest(str(path))}"


@cache
def module_at(path: Path) -> ModuleType:
    """Run a file, once. It can import the files beside it."""
    spec = spec_from_file_location(module_name(path), path)
    assert spec
    sys.modules[spec.name] = module = module_from_spec(spec)
    sys.path.append(str(path.parent))
    try:  # not through a .pyc, which misses an edit made within a second
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        where = f", line {lines[-1]}," if lines else ""
        raise UserError(
            f"{path.name}{where} fails when it is imported: {type(error).__name__}: {error}. Mend that, or "
            'move what only a script should do under `if __name__ == "__main__":`.'
        ) from error
    return module


# ---- Its keyword defaults, as settings ----


def parameters_of(kind: type) -> dict[str, inspect.Parameter]:
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    _, *parameters = inspect.signature(kind.__init__).parameters.values()  # type: ignore[misc]
    return {parameter.name: parameter for parameter in parameters if parameter.kind not in variadic}


def sizes_of(kind: type) -> tuple[str, ...]:
    """The two parameters that we fill in: PyG's names for the widths, or else the first two."""
    parameters = parameters_of(kind)
    sizes = WIDTHS if parameters.keys() >= set(WIDTHS) else tuple(parameters)[:2]
    required = [name for name, parameter in parameters.items() if parameter.default is parameter.empty]
    if len(sizes) < 2 or set(required) - set(sizes):
        raise UserError(
            f"{kind.__name__} is built from ({', '.join(required)}). It must need only in_channels and "
            "out_channels: give the others defaults, which then become flags."
        )
    return sizes


@cache
def keywords(kind: type) -> dict[str, Any]:
    """The defaults that a flag can replace: numbers, texts and booleans."""
    sizes = sizes_of(kind)
    return {
        name: float(parameter.default) if parameter.annotation in (float, "float") else parameter.default
        for name, parameter in parameters_of(kind).items()
        if name not in sizes and type(parameter.default) in (bool, int, float, str)
    }


@cache
def with_keywords(settings_class: type, *kinds: type) -> type:
    """`settings_class`, with a field for each keyword of these classes. Its default beats any preset's."""
    ours = {field.name: field.default for field in fields(settings_class)}
    defaults = {name: default for kind in kinds for name, default in keywords(kind).items()}
    for name in defaults.keys() & ours.keys():
        if type(ours[name]) is float and type(defaults[name]) is int:
            defaults[name] = float(defaults[name])
        if name not in SHARED or type(defaults[name]) is not type(ours[name]):
            raise UserError(f"{flag(name)} means something else here. Rename your model's keyword {name}.")
    added = [
        (name, type(default), setting(default, f"of your model (default: {default})", least=-math.inf))
        for name, default in defaults.items()
    ]
    return make_dataclass(
        "Settings", added, bases=(settings_class,), namespace={"own_defaults": defaults}, frozen=True
    )
