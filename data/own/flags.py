"""The command-line flags that describe a user's own files."""

import argparse
import codecs
import io
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any

from common.errors import UserError

# These describe particular files, or the split. A checkpoint keeps all other flags, so prediction needs none.
FILE_FLAGS = ("node_tables", "edge_table", "delimiter", "decimal", "text_encoding")
FORGOTTEN = (*FILE_FLAGS, "date_order", "scaling", "split_file", "split_by", "trust_columns")


def text(help: str, metavar: str | None = "NAME", default: Any = None, **for_argparse: Any) -> Any:
    return field(default=default, metadata={"help": help, "metavar": metavar, **for_argparse})


def choice(help: str, *choices: str, default: str | None = None) -> Any:
    return text(help, None, default, choices=choices)


texts = partial(text, default=(), nargs="+", action="extend")
switch = partial(text, default=False, action="store_const", const=True)


@dataclass(frozen=True)
class Options:
    """How to read a graph. All but the first two fields are flags. A column of None has its usual names."""

    known: dict[str, Any] | None = None  # a checkpoint's encoding, to be applied; otherwise one is fitted
    predicting: bool = False  # labels and the split may be missing
    node_tables: Sequence[str] = texts("the folder's tables of nodes, joined by id (default: nodes)", "FILE")
    edge_table: str | None = text("its table of edges (default: edges)", "FILE")
    id_column: str | None = text("the node table's column of ids (default: id)")
    label_column: str | None = text("its column of classes (default: label)")
    split_column: str | None = text("its column of train, val or test (default: split)")
    source_column: str | None = text("the edge table's column of origins (default: source)")
    target_column: str | None = text("its column of destinations (default: target)")
    weight_column: str | None = text("its column of weights, or none (default: weight)")
    edge_header: str | None = choice("whether an edge table's first line 0,1 is a header", "yes", "no")
    count_from: str | None = choice("the edges name rows, not ids, and the first row is this", "0", "1")
    drop: Sequence[str] = texts("columns that are not features; those of an array go by number, from 0")
    keep: Sequence[str] = texts("columns that are features, though they look like ids, a split or the labels")
    categorical: Sequence[str] = texts("columns whose cells are categories as written, even numbers")
    missing: Sequence[str] = texts("further marks of a gap in a feature", "TEXT")
    unlabelled: Sequence[str] = texts("labels that mean no label, such as NA or -1", "TEXT")
    scaling: str = choice("of numbers (default: robust)", "robust", "standard", "none", default="robust")
    negative_edges: str | None = choice("edges of negative weight (default: refused)", "keep", "drop")
    unknown_nodes: str | None = choice("drop edges to unlisted nodes, or add the nodes", "drop", "add")
    split_file: str | None = text("a table of id and split, such as check_graph.py exports", "CSV")
    split_by: str | None = text("a column of dates or numbers: train on the oldest nodes, test on the newest")
    directed: bool = switch("messages pass one way, from source to target")
    delimiter: str | None = text("between cells: one character, or tab (default: detected)", "CHAR")
    decimal: str | None = choice("the decimal mark (default: detected)", "point", "comma")
    date_order: str | None = choice("of 01/02/2024 (default: detected)", "day-first", "month-first")
    text_encoding: str | None = text("such as cp1251 (default: UTF-8, else Windows-1252)")
    trust_edges: bool = switch("accept edges that look misread, as those of a star do")
    trust_columns: bool = switch("predict although the columns' values are unlike those of training")

    @property
    def trained_columns(self) -> list[str]:
        return [recipe["name"] for recipe in (self.known or {}).get("columns", ())]

    def remembered(self) -> dict[str, Any]:
        return checked({name: getattr(self, name) for name in FLAGS if name not in FORGOTTEN})


FLAGS = {option.name: option.metadata for option in fields(Options) if option.metadata}


def checked(given: dict[str, Any]) -> dict[str, Any]:
    """Keywords from Python, held to what the flags allow. Those that are None or empty are left out."""
    given = {name: value for name, value in given.items() if value or type(value) is int}
    given |= {name: str(value) for name, value in given.items() if type(value) in (int, type(Path()))}
    for name, value in given.items():
        if name not in FLAGS:
            raise UserError(f"there is no option {name}: choose from {', '.join(FLAGS)}.")
        if value not in FLAGS[name].get("choices", [value]):
            raise UserError(f"{flag(name)} is {' or '.join(FLAGS[name]['choices'])}, not {value}.")
        if "nargs" in FLAGS[name]:
            given[name] = [value] if isinstance(value, str) else list(map(str, value))
    if given.get("delimiter") in ("tab", "\\t"):
        given["delimiter"] = "\t"
    mark = given.get("delimiter")
    if mark and (len(mark) > 1 or not mark.isascii() or mark.isalnum() or mark in '"\r\n\0'):
        raise UserError(f"--delimiter {mark!r} cannot separate cells: give one punctuation mark, or tab.")
    if name := given.get("text_encoding", ""):
        try:
            given["text_encoding"] = codecs.lookup(io.TextIOWrapper(io.BytesIO(), name).encoding).name
        except (LookupError, ValueError):
            raise UserError(f"--text-encoding {name} is not an encoding. Try utf-8 or cp1251.") from None
    return given


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def quoted(*names: str) -> str:
    """A user's names as they would be typed after a flag."""
    return " ".join(shlex.quote(name) if name.isprintable() and len(name) <= 40 else "..." for name in names)


def add_flags(parser: argparse.ArgumentParser, predicting: bool = False) -> None:
    group = parser.add_argument_group("your own graph (--dataset PATH; see docs/own-graph.md)")
    for name, settings in FLAGS.items():
        if predicting or name != "trust_columns":
            group.add_argument(flag(name), **settings)


def options(args: argparse.Namespace) -> dict[str, Any]:
    """The flags that were given, as keywords for `data.load`, in JSON types."""
    return {name: getattr(args, name) for name in FLAGS if getattr(args, name, None) is not None}
