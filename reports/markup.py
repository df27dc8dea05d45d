"""The Markdown of a report. Text is escaped unless it is marked as `Markdown`, so a user's stays text."""

import re
from collections.abc import Iterable, Sequence

from common.errors import printable

SPECIAL = re.compile(r"[\\`*_|~$#@]|\](?=[(\[:])|:(?=//)|(?<=www)\.", re.IGNORECASE)  # the last 3 make links
ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


class Markdown(str):
    """Text that is already Markdown."""


def duration(seconds: float) -> str:
    if seconds >= 5400:
        return f"{seconds / 3600:,.1f} h"
    return f"{seconds / 60:.0f} min" if seconds >= 90 else f"{seconds:.0f} s" if seconds else "-"


def escape(text: object) -> Markdown:
    if isinstance(text, Markdown):
        return text
    return Markdown(SPECIAL.sub(r"\\\g<0>", printable(str(text))).translate(ENTITIES))


def italic(text: str | None) -> Markdown:
    return Markdown(f"*{escape(text)}*" if text else "")


def aligned(rows: Sequence[Sequence[str]]) -> list[list[str]]:
    """Each cell padded to the width of its column."""
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    return [[cell.ljust(width) for cell, width in zip(row, widths, strict=True)] for row in rows]


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Padded, so that it also reads in a terminal. Empty columns are left out, and so is an empty table."""
    body = [list(map(escape, row)) for row in rows]
    used = [n for n in range(len(header)) if any(row[n] for row in body)]
    if not used:
        return ""
    top, *rest = aligned([[row[n] for n in used] for row in [list(map(escape, header)), *body]])
    return "\n".join(f"| {' | '.join(row)} |" for row in [top, ["-" * len(cell) for cell in top], *rest])


def section(heading: str, about: str, *content: str) -> str:
    """A heading with its opening words and its content, or nothing if there is no content."""
    return blocks(heading, about, *content) if any(content) else ""


def blocks(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))
