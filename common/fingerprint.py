"""A hash of the code that a result depends on, so that an edit never returns the old number.

From a script or a function, follow each name that it mentions through the project's modules and the user's,
and hash the top-level statements reached. What a module does on being imported counts too. A table of MODELS
counts only for the entries that are named, and a setting only if something reads it, so a new model or
setting leaves other runs alone. Comments, docstrings, help texts and layout never count.
"""

import ast
import inspect
import os
import re
import site
import sys
import sysconfig
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from common import own_code
from common.errors import UserError
from common.files import ROOT, digest

STARTED = time.time() - time.thread_time()  # Python was already running by then
LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
EVERYTHING = "*"
PLUMBING = ("common", "engine")  # they name models and read graphs on behalf of every method
# What the first two make of a command is in the record's other fields. The others only launch kernels.
NOT_TRAINING = ("engine.cli", "flips", "engine.cuda_graphs", "engine.side_by_side")
INERT_DECORATORS = {"dataclass", "cache", "lru_cache", "contextmanager", "torch"}  # they register nothing
OF_THE_SPLIT = {"y", "y_train", "y_val", "train", "val"}  # attributes of `Inputs` and `Graph`
# Code that may run what it does not name. Then every file nearby counts.
OPAQUE = re.compile(
    r"""(?<![\w.]) (globals | eval | exec | __import__) \( | import_module\( (?! '[\w.]+'\) )
    | __subclasses__ | __init_subclass__ | metaclass= | run_path | run_module | spec_from_file_location
    | (for [\w,()\ ]+ in\  | list\( | sorted\( ) [\w.]* MODELS | MODELS (\.keys | \.values | \.items)
    | MODELS\[ (?! [\w.'\[\]-]+ \] )""",
    re.VERBOSE,
)

Dotted = tuple[str, ...]  # ops.dropout is ("ops", "dropout")


@dataclass(frozen=True)
class Code:
    hash: str
    attributes: frozenset[str] | None  # all that it reads, of anything; None if that cannot be told
    reads_split: bool = True

    def reads(self, setting: str) -> bool:
        return self.attributes is None or setting in self.attributes


def of_run(script: str | Path, settings: Mapping[str, Any]) -> str:
    """Of a script that runs with these settings, which name its models."""
    return code_of_run(script, settings).hash


def code_of_run(script: str | Path, settings: Mapping[str, Any]) -> Code:
    forget_reloaded()
    texts = [value for value in settings.values() if isinstance(value, str)]
    codes = [code_from(Path(script), EVERYTHING, frozenset(words_in(*texts)))]
    for path, name in map(own_code.located, own_code.named_in(settings)):
        with suppress(OSError, SyntaxError):  # an old record's file may be gone
            statements_of(path, own_code.module_name(path))
            codes.append(code_from(path, name, frozenset()))
    read = [code.attributes for code in codes if code.attributes is not None]
    return Code(
        digest([code.hash for code in codes]), frozenset().union(*read) if len(read) == len(codes) else None
    )


def of(*definitions: Any) -> str:
    """Of some top-level functions and classes: the key of whatever they compute and cache."""
    hashes = [code_of(definition).hash for definition in definitions]
    script = running_script()
    if script.endswith(".py") and patches_the_project(Path(script)):
        hashes.append(of_run(script, {}))
    return digest(hashes)


def of_call(function: Any, g: Any, s: Any) -> str:
    """Of `function(g, s)`: its code, the graph, and as much of the settings and the split as it reads."""
    code = code_of(function)
    settings = {name: value for name, value in asdict(s).items() if code.reads(name)}
    split = g.graph.task_hash if code.reads_split else None
    return digest([of(function), g.graph.content_hash, settings, split])


def pin(script: str | Path) -> None:
    """Read a script's files now, so that an edit from here on counts for the next command, not for this."""
    known = set(PARSED)
    of_run(script, {})
    for path in sorted(PARSED.keys() - known) if str(script) == running_script() else ():
        if STARTED < path.stat().st_mtime <= time.time():  # Python may have read it before the edit, or after
            raise UserError(f"{path} was saved while the script was starting. Run the command again.")


def running_script() -> str:
    return getattr(sys.modules["__main__"], "__file__", None) or ""


def code_of(definition: Any) -> Code:
    forget_reloaded()
    definition = inspect.unwrap(definition)
    name = definition.__qualname__.partition(".")[0]
    return code_from(Path(inspect.getfile(definition)), name, frozenset())


@cache
def patches_the_project(script: Path) -> bool:
    """Does the script replace part of one of our modules, as `train_dagcn.CVAE = Mine` does?"""
    if not script.is_file() or (str(script).startswith(LIBRARIES) and not script.is_relative_to(ROOT)):
        return False
    walk = Walk(script)
    for statements in list(walk.modules.values()):
        patched = {name for statement in statements for name in statement.patches}
        imports = [pair for statement in statements for pair in statement.imports]
        if any(name in patched and walk.modules_along(target) for name, target in imports):
            return True
    return False


def words_in(*texts: str) -> set[str]:
    return {word for text in texts for word in re.split("[,+]", text.replace(" ", ","))} - {""}


# ---- Following names from statement to statement ----


@dataclass(eq=False)
class Statement:
    """A top-level statement, one entry of a table of models, or the declaration of one setting."""

    text: str
    binds: set[str] = field(default_factory=set)  # nothing, if it acts when its module is imported
    model: str = ""  # the entry's key
    setting: str = ""  # the setting's name
    mentions: set[Dotted] = field(default_factory=set)
    imports: list[tuple[str, Dotted]] = field(default_factory=list)  # a name, and what it stands for
    attributes: set[str] = field(default_factory=set)  # that it reads, of anything
    words: set[str] = field(default_factory=set)  # in its strings
    patches: set[str] = field(default_factory=set)  # the names of which it sets an attribute


@cache
def code_from(start: Path, name: str, words: frozenset[str]) -> Code:
    """All that `name` in the file `start` can run, if the models called `words` are asked for."""
    walk = Walk(start)
    walk.reach("", name)
    if name == EVERYTHING:  # a run is also trained and scored
        walk.follow(("engine", "runner", "Run"), "")
    walk.take_named_models(words)

    own = [statement for statement, module in walk.reached.items() if not module.startswith(PLUMBING)]
    attributes = {name for statement in walk.reached for name in statement.attributes}
    texts = {
        module: [
            statement.text
            for statement in statements
            if statement in walk.reached and (not statement.setting or statement.setting in attributes)
        ]
        for module, statements in walk.modules.items()
    }
    hashed = {module: lines for module, lines in texts.items() if lines}
    if any(OPAQUE.search(statement.text) for statement in own):
        return Code(digest([hashed, all_files_in(walk.start.parent), all_files_in(ROOT)]), None)
    reads_split = any(statement.attributes & OF_THE_SPLIT for statement in own)
    return Code(digest(hashed), frozenset(attributes), reads_split)


class Walk:
    """Collects the statements that can be reached from one file, whose module is called ""."""

    def __init__(self, start: Path):
        self.start = start.resolve()
        on_path = [Path(entry).absolute() for entry in sys.path if not entry.startswith(LIBRARIES)]
        self.folders = [ROOT, *(folder for folder in on_path if folder.name != "site-packages")]
        if not (self.start.is_relative_to(ROOT) and (self.start.parent / "__init__.py").is_file()):
            self.folders.insert(0, self.start.parent)  # as Python does for a script
        self.folders = [folder for folder in dict.fromkeys(self.folders) if folder.is_dir()]
        self.modules = {"": statements_of(self.start)}
        self.reached: dict[Statement, str] = {}  # with its module
        self.asked: set[tuple[str, str, Dotted]] = set()
        self.models: list[tuple[str, Statement]] = []  # entries of the tables reached
        self.run_import("")

    def modules_along(self, dotted: Dotted) -> dict[str, Dotted]:
        """Import the modules that a name such as engine.ops.dropout passes. With each, the name's rest."""
        along = {}
        for end in range(1, len(dotted) + 1):
            module = ".".join(dotted[:end])
            if module not in self.modules:
                stems = [os.path.join(folder, *dotted[:end]) for folder in self.folders]  # pathlib is slow
                paths = [stem + ending for stem in stems for ending in ("/__init__.py", ".py")]
                path = next(filter(os.path.isfile, paths), None) if module not in NOT_TRAINING else None
                self.modules[module] = statements_of(Path(path).resolve(), module) if path else []
                self.run_import(module)
            if self.modules[module]:
                along[module] = dotted[end:]
        return along

    def run_import(self, module: str) -> None:
        for statement in self.modules[module]:
            if not statement.binds:
                self.take(module, statement)
            for name, target in statement.imports:
                if name in statement.binds and target[0] != "data":
                    self.modules_along(target)

    def reach(self, module: str, name: str, rest: Dotted = ()) -> None:
        """Take whatever gives `name` its value in `module`. `rest` are the attributes asked of it."""
        if (module, name, rest) in self.asked:
            return
        self.asked.add((module, name, rest))
        for statement in self.modules[module]:
            if name == EVERYTHING and module:  # as in getattr(package, name), which finds its imports too
                for bound in statement.binds - {"__main__"}:
                    self.reach(module, bound)
            elif name == EVERYTHING or name in (statement.binds or dict(statement.imports)):
                if statement.model:
                    self.models.append((module, statement))
                    continue
                self.take(module, statement)
                for target in (target for bound, target in statement.imports if bound == name):
                    self.follow((*target, *rest)[:8], module)  # `from a.b import b` in a has no end

    def follow(self, dotted: Dotted, asker: str) -> None:
        if dotted[0] == "data" and asker.startswith(PLUMBING):  # what it read is in the graph's hash
            return
        for module, rest in self.modules_along(dotted).items():
            self.reach(module, rest[0] if rest else EVERYTHING, rest[1:])

    def take(self, module: str, statement: Statement) -> None:
        if statement in self.reached:
            return
        self.reached[statement] = module
        for bound, target in statement.imports:  # those inside a function too
            if bound == EVERYTHING:
                self.follow(target, module)
            elif target[0] != "data":
                self.modules_along(target)
        for name, *rest in statement.mentions:
            self.reach(module, name, tuple(rest))
            for target in (target for bound, target in statement.imports if bound == name):
                self.follow((*target, *rest), module)

    def take_named_models(self, asked: frozenset[str]) -> None:
        """Those that the settings or the code name: in full, or by a stem, as in f"moe-{kind}"."""
        while True:
            own = [statement for statement, module in self.reached.items() if not module.startswith(PLUMBING)]
            words = asked.union(*(statement.words for statement in own))
            named = [
                (module, entry)
                for module, entry in self.models
                if entry not in self.reached and {entry.model, entry.model.partition("-")[0] + "-"} & words
            ]
            if not named:
                return
            for module, entry in named:
                self.take(module, entry)


def all_files_in(folder: Path) -> str:
    paths = [*folder.glob("*.py"), *folder.glob("[!.]*/*.py"), *folder.glob("[!.]*/*/*.py")]
    return digest(
        {str(path.relative_to(folder)): path.read_bytes().hex() for path in paths if path.is_file()}
    )


# ---- From a file to its statements ----

PARSED: dict[Path, tuple[str, Any, list[Statement]]] = {}  # its module, that one's spec, and its statements


def spec_of(module: str) -> Any:
    return getattr(sys.modules.get(module), "__spec__", None)


def forget_reloaded() -> None:
    """A file is read once, as Python reads it, so that an edit during a run counts for the next."""
    for path in [path for path, (module, spec, _) in PARSED.items() if spec_of(module) is not spec]:
        del PARSED[path]
        code_from.cache_clear()


def statements_of(path: Path, module: str = "") -> list[Statement]:
    if path not in PARSED:
        if not module:
            in_root = path.is_relative_to(ROOT)
            module = ".".join(path.relative_to(ROOT).with_suffix("").parts) if in_root else path.stem
        package = tuple(module.split(".")[: None if path.stem == "__init__" else -1])
        tree = PlainStrings().visit(without_prose(ast.parse(path.read_bytes(), path)))
        read = {
            node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and type(node.ctx) is ast.Load
        }
        PARSED[path] = (
            module,
            spec_of(module),
            [part for node in tree.body for part in split(node, package, read)],
        )
    return PARSED[path][2]


def split(node: ast.stmt, package: Dotted, read: set[str]) -> Iterator[Statement]:
    """The statements that one top-level node counts as. `read` are the names that its module mentions."""
    match node:
        case ast.Import() | ast.ImportFrom():
            for alias in node.names:  # one for each name, so that importing another changes nothing
                node.names = [alias]
                statement = summarised(node, package)
                statement.binds = {name for name, _ in statement.imports} - {EVERYTHING}
                yield statement
        case ast.FunctionDef() | ast.ClassDef():
            for line in list(node.body):
                match line:
                    case ast.AnnAssign(ast.Name(name), _, ast.Call(ast.Name("setting"), [default, *_])):
                        node.body.remove(line)
                        yield summarised(default, package, binds={node.name}, setting=name)
            decorators = {re.split(r"[.(]", ast.unparse(decorator))[0] for decorator in node.decorator_list}
            yield summarised(node, package, binds={node.name} if decorators <= INERT_DECORATORS else set())
        case ast.Assign([ast.Name(name)], ast.Dict() as table) | ast.AnnAssign(
            ast.Name(name), _, ast.Dict() as table
        ) if name.endswith("MODELS") and all(isinstance(key, ast.Constant) for key in table.keys):
            for key, value in zip(table.keys, table.values, strict=True):
                yield summarised(value, package, binds={name}, model=str(getattr(key, "value", "")))
        case ast.If(ast.Name("TYPE_CHECKING"), _, []):  # it never runs
            return
        case ast.If() if ast.unparse(node.test) == "__name__ == '__main__'":
            yield summarised(node, package, binds={"__main__"})
        case _:
            names = assigned_names(node)
            for_its_effect = any(isinstance(inner, ast.Call) for inner in ast.walk(node)) and not names & read
            yield summarised(node, package, binds=set() if for_its_effect else names)


def assigned_names(node: ast.stmt) -> set[str]:
    """Of `a = ...` or `a, b = ...`. None for a statement that changes something else, as `a.b = ...` does."""
    targets = [node.target] if isinstance(node, ast.AnnAssign) else []
    targets += node.targets if isinstance(node, ast.Assign) else []  # type: ignore[arg-type]
    flat = [inner for target in targets for inner in getattr(target, "elts", [target])]
    return {target.id for target in flat} if all(isinstance(target, ast.Name) for target in flat) else set()


def summarised(node: ast.AST, package: Dotted, **kind: Any) -> Statement:
    statement = Statement("", **kind)
    statement.text = f"{statement.model}{statement.setting}: {ast.unparse(node)}"
    passed: set[ast.AST] = set()  # nodes that are no mention of their own
    for inner in ast.walk(node):  # outer nodes come first
        match inner:
            case ast.Import(aliases):
                for alias in aliases:
                    dotted = tuple(alias.name.split("."))
                    statement.imports.append(
                        (alias.asname, dotted) if alias.asname else (dotted[0], dotted[:1])
                    )
                    statement.imports.append((alias.name + ".", dotted))  # imported, and bound to no name
            case ast.ImportFrom(module, aliases, level):
                base = package[: len(package) - level + 1] if level else ()
                base += tuple(module.split(".")) if module else ()
                for alias in aliases:
                    target = base if alias.name == EVERYTHING else (*base, alias.name)
                    statement.imports.append((alias.asname or alias.name, target))
            case ast.Call(function, [ast.Constant(str(name)), *_]) if "import_module" in ast.unparse(
                function
            ):
                statement.imports.append((EVERYTHING, tuple(name.split("."))))
            case ast.Call(ast.Name("getattr"), [_, ast.Constant(str(name)), *_]):
                statement.attributes.add(name)
            case ast.AnnAssign(ast.Name() as declared):  # a field called `memory` is not engine.memory
                passed.add(declared)
            case ast.Constant(str(text)):
                statement.words |= words_in(text)
            case ast.Name() | ast.Attribute() if inner not in passed:
                is_set = isinstance(inner, ast.Attribute) and isinstance(inner.ctx, ast.Store)
                attributes: Dotted = ()
                while isinstance(inner, ast.Attribute):
                    attributes, inner = (inner.attr, *attributes), inner.value
                    passed.add(inner)
                statement.attributes.update(attributes)
                if isinstance(inner, ast.Name):
                    statement.mentions.add((inner.id, *attributes))
                    statement.patches.update([inner.id] * is_set)
    return statement


class PlainStrings(ast.NodeTransformer):
    """Makes an f-string a tuple of its parts, since each release of Python unparses it with other quotes."""

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.Tuple:
        return ast.Tuple([self.visit(part) for part in node.values if getattr(part, "value", 0) != ""])

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.Tuple:
        parts = [node.value, ast.Constant(node.conversion), node.format_spec or ast.Constant(None)]
        return ast.Tuple([self.visit(part) for part in parts])


def without_prose(tree: ast.Module) -> ast.Module:
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            del node.body[0]
        elif isinstance(node, ast.Call):
            node.keywords = [keyword for keyword in node.keywords if keyword.arg != "help"]
    return tree
