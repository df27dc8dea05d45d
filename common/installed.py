"""Mowst and DaGCN as an installed package: `from mowst_dagcn import api, data`.

The wheel holds the checkout's files, with this one as their __init__.py. They import each other by bare names
such as `models`, which a user's own files may have too. So no folder is added to sys.path: each module is
loaded as `mowst_dagcn.models`, with an `import` that puts the package's name before the names of ours.
"""

import builtins
import importlib
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType

OURS = {module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])}


def qualified(name: str) -> str:
    """`engine.ops` becomes `mowst_dagcn.engine.ops`, and `torch` stays `torch`."""
    return f"{__name__}.{name}" if name.partition(".")[0] in OURS else name


class Importlib:
    """What our modules get for `importlib`, since they import trainers by name."""

    def import_module(self, name: str, package: str | None = None) -> ModuleType:
        return importlib.import_module(qualified(name), package)

    def __getattr__(self, name: str) -> object:
        return getattr(importlib, name)


def import_ours_first(
    name: str,
    globals: Mapping[str, object] | None = None,
    locals: Mapping[str, object] | None = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> ModuleType | Importlib:
    """What an import statement calls inside our modules, in place of `builtins.__import__`."""
    module = builtins.__import__(name if level else qualified(name), globals, locals, fromlist, level)
    if not (fromlist or level):  # `import engine.ops` binds `engine`
        module = sys.modules[qualified(name.partition(".")[0])]
    return Importlib() if module is importlib else module


class Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": import_ours_first}
        super().exec_module(module)


class Finder:
    """Has `Loader` load the modules of this package, and no others."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(f"{__name__}.") else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = Loader(name, spec.loader.path)
        return spec


sys.meta_path.insert(0, Finder())
