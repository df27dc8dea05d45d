"""The command-line flags that describe a user's own files."""

import argparse
from typing import Any

COLUMNS: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "NAME"}
FLAGS: dict[str, dict[str, Any]] = {
    "id_column": {"metavar": "NAME", "help": "the node table's column of ids (default: id)"},
    "label_column": {"metavar": "NAME", "help": "its column of classes (default: label)"},
    "split_column": {"metavar": "NAME", "help": "its column of train, val or test (default: split)"},
    "source_column": {"metavar": "NAME", "help": "the edge table's column of origins (default: source)"},
    "target_column": {"metavar": "NAME", "help": "its column of destinations (default: target)"},
    "drop": COLUMNS | {"help": "node columns that are not features"},
    "categorical": COLUMNS | {"help": "node columns to one-hot encode even though they hold numbers"},
    "missing": COLUMNS | {"metavar": "TEXT", "help": "further marks of a missing feature or label"},
    "scaling": {"choices": ["standard", "none"], "help": "for numeric columns (default: standard)"},
    "split_file": {"metavar": "CSV", "help": "a table of id and split, such as --export-split writes"},
    "directed": {"action": "store_const", "const": True, "help": "keep edges one-way, source to target"},
    "delimiter": {"metavar": "CHAR", "help": "between cells: one character, or tab (default: detected)"},
    "decimal": {"choices": ["point", "comma"], "help": "the decimal mark (default: detected)"},
    "text_encoding": {"metavar": "NAME", "help": "such as cp1251 or shift_jis (default: detected)"},
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("your own graph (--dataset PATH; see docs/own-graph.md)")
    for name, settings in FLAGS.items():
        group.add_argument("--" + name.replace("_", "-"), **settings)


def options(args: argparse.Namespace) -> dict[str, Any]:
    """The flags that were given, as keywords for `data.load`, in JSON types."""
    return {name: getattr(args, name) for name in FLAGS if getattr(args, name, None) is not None}
