"""Write FOLDER/report.md from FOLDER's records, with its tables, its figures and the ledger of claims.

python report.py                            # your own runs/
python report.py results                    # the committed runs
python report.py --only dagcn-accuracy      # one item, in runs/tables/ and runs/figures/
python report.py --compare gcn dagcn        # the paired difference of two methods, or of two tags
python report.py --archive                  # merge runs/ into results/, and write its report
"""

import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path

import plots
from common import missing
from common.csv_export import write_csv
from common.errors import run_script
from common.files import runs_dir, write_text
from common.missing import Reason
from reports import archive, claims, compare, export, items, ledger, tables_runs
from reports.cells import Results
from reports.items import TABLES
from reports.markup import blocks, escape, section
from reports.table import Table


def item(name: str, table: Table | None, drawn: bool, reasons: Sequence[Reason]) -> str:
    """A table or figure as a section of the report, or as a line with links, as the outline says."""
    title, _, caption = (inspect.getdoc(plots.FIGURES[name]) or name if drawn else "").partition("\n")
    title = escape((table.title if table else title).removesuffix("."))
    files = {"table": "md", "LaTeX": "tex", "CSV": "csv"} if table else {}
    links = [f"[{text}](tables/{name}.{kind})" for text, kind in files.items()]
    links += [f"[figure](figures/{name}.png)", f"[PDF](figures/{name}.pdf)"] if drawn else []
    footer = f"`{name}`: {', '.join(links)}"
    if (show := items.OUTLINE.get(name, {}).get("show")) == "link":
        return f"- {title}, {footer}"
    shown = [export.captioned(table, reasons)] if table and not (drawn and show == "figure") else []
    if drawn and not (table and show == "table"):
        shown += [f"![{name}](figures/{name}.png)", escape(" ".join(caption.split()))]
    return blocks(f"### {title}", *shown, footer)


def page(tables: Mapping[str, Table], drawn: Sequence[str], reasons: Sequence[Reason] = ()) -> str:
    """The report's chapters. A table or figure that the outline lacks goes in the first."""
    unlisted = [name for name in dict.fromkeys([*tables, *drawn]) if name not in items.OUTLINE]
    chapters: list[str] = []
    for title, chapter in items.CHAPTERS.items():
        names = [name for name in (*chapter, *([] if chapters else unlisted)) if name in (*tables, *drawn)]
        texts = [item(name, tables.get(name), name in drawn, reasons) for name in names]
        shown = [text for text in texts if text.startswith("#")]
        more = section("### More", "", "\n".join(text for text in texts if text not in shown))
        chapters.append(section(f"## {title}", escape(chapter.get("about", "")), *shown, more))
    return blocks(*chapters)


def write_ledger(results: Results, folder: Path) -> str:
    """Write claims.md and its CSV, and return the summary for the report."""
    measured = [claims.measure(number, results, folder) for number in claims.CLAIMS]
    write_text(folder / "claims.md", ledger.page(measured, missing.read(folder), results.on_devices()) + "\n")
    write_csv(folder / "tables" / "claims.csv", export.csv_columns(ledger.findings(measured)))
    return ledger.summary(measured)


def write(folder: Path, only: Sequence[str] = ()) -> list[Path]:
    """Write the report, or else the files of the items in `only`. No figure is kept from before."""
    items.check(only, [*TABLES, *plots.FIGURES, items.EVERY_CELL], "table or figure")
    results, reasons = items.read(folder, only), missing.read(folder)
    tables, drawn = items.tables(results, only), plots.draw(results, folder, only)
    written = [folder / "figures" / f"{name}.{kind}" for name in drawn for kind in ("pdf", "png")]
    for name, table in tables.items():
        written += export.write(table, folder / "tables" / name, reasons)
    if items.chosen([items.EVERY_CELL], only, results):
        written.append(folder / "tables" / f"{items.EVERY_CELL}.csv")
        write_csv(written[-1], export.csv_columns(tables_runs.listing(results.trained)))
    if only:
        items.require(only, [path.stem for path in written], folder)
        return written
    items.remove_stale(folder / "tables", TABLES.keys() - tables.keys(), (".tex", ".csv", ".md"))
    items.remove_stale(folder / "tables", [items.EVERY_CELL], (".tex",))  # as earlier releases wrote it
    text = blocks(
        "# Report",
        results.on_devices(),
        write_ledger(results, folder),
        page(tables, drawn, reasons),
        results.effort(),
        "Written by `report.py` from the records in this folder. ± is the standard deviation over seeds. "
        "[runs.csv](tables/runs.csv) lists every cell, and [the ledger](claims.md) every claim.",
    )
    write_text(folder / "report.md", text + "\n")
    return [folder / "report.md"]


def main(argv: list[str] | None = None) -> None:
    parser = plots.parser_for(__doc__)
    job = parser.add_mutually_exclusive_group()
    job.add_argument("--only", nargs="+", default=[], metavar="NAME", help="write these tables and figures")
    job.add_argument("--claims", action="store_true", help="write the ledger of claims alone")
    job.add_argument(
        "--compare",
        nargs="+",
        metavar="NAME",
        help=f"print each later method or tag minus the first; runs with no tag are {compare.UNTAGGED}",
    )
    job.add_argument("--archive", nargs="*", type=Path, metavar="FOLDER", help="merge these into results/")
    parser.add_argument("--to", type=Path, metavar="DIR", help="archive into this folder instead")
    parser.add_argument("--replace", action="store_true", help="let an archived cell give way to fewer seeds")
    args = parser.parse_args(argv)

    folder = args.folder
    if args.archive is not None:
        folder = args.to or runs_dir().with_name("results")
        archive.archive(args.archive or [args.folder], folder, args.replace)
    elif args.to or args.replace:
        parser.error("--to and --replace go with --archive")
    if args.compare:
        print(compare.report(items.read(folder), args.compare))
    elif args.claims:
        write_ledger(items.read(folder), folder)
        print(folder / "claims.md")
    else:
        print(*write(folder, args.only), sep="\n")


if __name__ == "__main__":
    run_script(main)
