"""A table as Markdown, LaTeX and CSV. In all three, a user's text stays text."""

import math
import re
import textwrap
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from common.csv_export import write_csv
from common.errors import printable
from common.files import write_text
from common.missing import Reason
from reports import markup
from reports.cells import Runs
from reports.markup import Markdown, escape
from reports.table import GAP, Entry, Number, Table

LONG = 45  # rows, beyond which a LaTeX table runs over pages
LINE = 92  # letters that fit the line of a LaTeX article, in a table that is shrunk by a fifth
WRAP = 26  # letters, beyond which a LaTeX cell takes several lines
SHRINK = r"\par\medskip\tabcolsep=4pt\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"

# Only what LaTeX has without a further package or font encoding.
TEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # after \\, these would start its options
    **{"\\": r"\textbackslash{}", "~": r"\~{}", "^": r"\^{}", "`": r"\`{}", "<": "$<$", ">": "$>$"},
    **{"|": "$|$", "±": r"$\pm$", "–": "--", "†": r"$\dagger$", "‡": r"$\ddagger$", "ß": r"\ss{}"},
    **{"§": r"$\mathsection$", "¶": r"$\mathparagraph$", "ø": r"\o{}", "ł": r"\l{}", "æ": r"\ae{}"},
    **{"α": r"$\alpha$", "β": r"$\beta$", "λ": r"$\lambda$", "τ": r"$\tau$", "ω": r"$\omega$"},
    **{"↑": r"$\uparrow$", "↓": r"$\downarrow$", "°": r"$\circ$"},
}
ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0304\u0308\u030a\u030c\u0327", "`'^~=\"rvc", strict=True))

Shown = tuple[Entry, str]  # an entry, and the marks that follow it


def text_of(entry: Entry) -> str:
    if isinstance(entry, Runs):
        return GAP
    return entry.text if isinstance(entry, Number) else entry or ""


def laid_out(table: Table) -> tuple[list[str], list[list[Shown]]]:
    """The heading, and the rows with their labels. A group is named in its first row alone."""
    rows, last_group = [], None
    for line, remarks in zip(table.lines, table.remarks(), strict=True):
        label = Number(line.label, {}, published=True) if line.published else line.label  # for its italics
        row: list[Shown] = [(label, ""), *zip(line.entries, remarks, strict=True)]
        rows.append([(line.group if line.group != last_group else "", ""), *row] if table.groups else row)
        last_group = line.group
    return [*filter(None, [table.groups]), table.header[0], *table.columns], rows


def markdown(table: Table) -> str:
    def cell(entry: Entry, remark: str) -> Markdown:
        text: str = escape(text_of(entry))
        if isinstance(entry, Number) and (entry.best or entry.published):
            text = f"**{text}**" if entry.best else f"*{text}*"
        return Markdown(f"{text} {escape(remark)}".strip())

    heading, rows = laid_out(table)
    return markup.table(heading, [[cell(*shown) for shown in row] for row in rows])


def tex(text: str) -> str:
    """Text for LaTeX. A character that it cannot set, such as 图, is written as its code: U+56FE."""

    def escaped(character: str) -> str:
        if character in TEX or character.isascii():
            return TEX.get(character, character)
        letter, *accents = list(unicodedata.normalize("NFD", character))
        if letter.isascii() and letter.isalpha() and len(accents) == 1 and accents[0] in ACCENTS:
            return f"\\{ACCENTS[accents[0]]}{{{letter}}}"
        return f"{{[}}U+{ord(character):04X}{{]}}"

    parts = ("".join(map(escaped, part)) for part in printable(text).split("--"))
    return "-{}-{}".join(parts)  # or -- would be a dash


def stacked(text: str, letters: int = WRAP) -> str:
    """Text for a LaTeX cell, in several lines if it is long."""
    lines = [tex(line) for line in textwrap.wrap(text, letters, break_on_hyphens=False)]
    return r"\shortstack[l]{" + r"\\".join(lines) + "}" if len(lines) > 1 else "".join(lines)


def tex_cell(entry: Entry, remark: str) -> str:
    text = stacked(text_of(entry))
    if isinstance(entry, Number):
        text = text.replace("-", "$-$") if entry.parts else text
        if entry.best or entry.published:
            text = rf"\textbf{{{text}}}" if entry.best else rf"\textit{{{text}}}"
    return rf"{text}\textsuperscript{{{tex(remark)}}}" if remark else text


def blocks_of_columns(widths: Sequence[int], labels: int) -> list[list[int]]:
    """The columns, in blocks that each fit a line. All blocks start with the first `labels` columns."""
    blocks: list[list[int]] = []
    for column in range(labels, len(widths)):
        if not blocks or sum(widths[n] + 2 for n in [*blocks[-1], column]) > LINE:
            blocks.append(list(range(labels)))
        blocks[-1].append(column)
    return blocks


def latex(table: Table, name: str, reasons: Sequence[Reason] = ()) -> str:
    """A table that is too wide for a line is set as several, one below the other."""
    heading, rows = laid_out(table)
    labels = len(heading) - len(table.columns)
    widths = []
    for title, column in zip(heading, zip(*rows, strict=True), strict=True):
        texts = [*title.split(), *(text_of(entry) + remark for entry, remark in column)]
        widths.append(min(WRAP, max(map(len, texts))))
    blocks = blocks_of_columns(widths, labels)
    is_long = len(rows) * len(blocks) > LONG
    caption = rf"\caption{{{tex(f'{table.title}. {table.about} {table.key(reasons)}')}}}\label{{tab:{name}}}"
    packages = "booktabs,longtable" if is_long else "booktabs,graphicx"
    lines = [rf"% Written by report.py. It needs \usepackage{{{packages}}}."]
    lines += [r"{\scriptsize\tabcolsep=2pt"] if is_long else [r"\begin{table}[t]\centering\small", caption]
    for block in blocks:
        head = r"\toprule " + " & ".join(stacked(heading[n], max(1, widths[n])) for n in block) + r" \\"
        body = []
        for number, (line, row) in enumerate(zip(table.lines, rows, strict=True)):
            if not number or line.group != table.lines[number - 1].group:
                body.append(r"\midrule")
            body.append(" & ".join(tex_cell(*row[n]) for n in block) + r" \\")
        columns = "l" * labels + "c" * (len(block) - labels)
        if is_long:
            top = caption + r"\\" if block is blocks[0] else r"\noalign{\addtocounter{table}{-1}}"
            lines += [rf"\begin{{longtable}}{{{columns}}}", top, head, r"\endfirsthead", head]
            lines += [r"\midrule\endhead", *body, r"\bottomrule\end{longtable}"]
        else:
            lines += [SHRINK, rf"\begin{{tabular}}{{{columns}}}", head, *body, r"\bottomrule\end{tabular}}"]
    return "\n".join([*lines, "}" if is_long else r"\end{table}", ""])


def csv_columns(table: Table) -> dict[str, list[str | float | None]]:
    """One number a cell: beside the column Cora stand "Cora sd", "Cora seeds" and "Cora preset"."""
    columns: dict[str, list[str | float | None]] = {}
    if table.groups:
        columns[table.groups] = [printable(line.group) for line in table.lines]
    columns[table.header[0]] = [printable(line.label) for line in table.lines]
    for n, name in enumerate(table.columns):
        entries = [line.entries[n] for line in table.lines]
        numeric = any(isinstance(entry, Number) for entry in entries)
        for row, entry in enumerate(entries):
            cells: dict[str, str | float | None] = {}
            if isinstance(entry, Number):
                cells = {part: round(v, 4) if math.isfinite(v) else None for part, v in entry.parts.items()}
                texts = {"preset": "" if table.listing else entry.preset, "mark": entry.mark}
                cells |= {part: text for part, text in texts.items() if text}
            elif entry:
                cells = {"note" if numeric else "": printable(text_of(entry))}
            for part, value in cells.items():
                columns.setdefault(f"{name} {part}".strip(), [None] * len(entries))[row] = value
    return columns


def captioned(table: Table, reasons: Sequence[Reason] = ()) -> str:
    """The table in Markdown, between its caption and its key."""
    return markup.blocks(escape(table.about), markdown(table), escape(table.key(reasons)))


def write(table: Table, stem: Path, reasons: Sequence[Reason] = ()) -> list[Path]:
    paths = [stem.with_name(f"{stem.name}.{kind}") for kind in ("tex", "csv", "md")]
    write_text(paths[0], latex(table, re.sub(r"[^A-Za-z0-9-]", "-", stem.name), reasons))
    write_csv(paths[1], csv_columns(table))
    write_text(paths[2], f"# {escape(table.title)}\n\n{captioned(table, reasons)}\n")
    return paths
