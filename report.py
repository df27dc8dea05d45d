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
from common.errors import run_script
from common.files import runs_dir, write_text
from common.missing import Reason
from reports import archive, cells, compare, export, items, ledger
from reports.cells import Results
from reports.items import TABLES
from reports.markup import blocks, escape, section
from reports.table import Table

# The report's chapters: what their items' names start with, and their opening words.
CHAPTERS = {
    "Your runs": (("quick", "edits", "accuracy"), ""),
    "Mowst": (
        ("mowst",),
        'Mowst is trained in turns, and Mowst\\* on the mixed prediction. "Trained as long" is the GNN with '
        'Mowst\'s pretraining, turns and selection rule, but no MLP. "Mean of" averages experts that were '
        "trained apart. On a graph with drawn splits, `tuned` settings were chosen on one further split, "
        "whose validation nodes overlap these test nodes.",
    ),
    "DaGCN": (
        ("dagcn",),
        "Published figures are from the authors' talk, not the paper. Reading its wGCN as ωGCN is a guess.",
    ),
    "Robustness": (
        ("attack", "dagcn-attack"),
        "Each victim is trained afresh on the attacked graph. The graphs are Pubmed and the largest "
        "components of Cora and Citeseer, with Pro-GNN's split. Each attacked graph is one draw of its "
        "attack, so deviations and intervals cover the training alone. The victims are not tuned alike: a "
        "`tuned` one had a search on the clean graph, and a `released` one had none.",
    ),
    "Beyond the papers": (
        ("beyond",),
        "Auto is our mixture of unlike experts, with one recipe for all graphs. Tutor is our combined model. "
        "The held-out gate is Mowst's, fitted on nodes that its experts did not train on, and "
        "the cascade puts it between an MLP and DaGCN.",
    ),
    "Every cell": (("runs",), ""),
}


def chapter_of(name: str) -> str:
    """The last that fits. A table or figure of the user's goes in the first."""
    fitting = (title for title, (starts, _) in reversed(CHAPTERS.items()) if name.startswith(starts))
    return next(fitting, "Your runs")


def item_section(name: str, table: Table | None, drawn: bool, reasons: Sequence[Reason]) -> str:
    title, _, caption = (inspect.getdoc(plots.FIGURES[name]) or name if drawn else "").partition("\n")
    parts, files = [], []
    if table:
        title = table.title
        parts += [escape(table.about), export.markdown(table), escape(table.key(reasons))]
        files += [f"[LaTeX](tables/{name}.tex)", f"[CSV](tables/{name}.csv)"]
    if drawn:
        parts += [f"![{name}](figures/{name}.png)", escape(" ".join(caption.split()))]
        files += [f"[PDF](figures/{name}.pdf)"]
    return blocks(f"### {escape(title.removesuffix('.'))}", *parts, f"`{name}`: {', '.join(files)}")


def page(
    tables: Mapping[str, Table], drawn: Sequence[str], reasons: Sequence[Reason], remark: str = ""
) -> str:
    shown = cells.grouped(sorted(dict.fromkeys([*tables, *drawn]), key=items.position), key=chapter_of)
    chapters = []
    for title, (_, about) in CHAPTERS.items():
        found = (item_section(n, tables.get(n), n in drawn, reasons) for n in shown.get(title, []))
        chapters.append(section(f"## {title}", about, *found))
    lacking = {name for name in [*TABLES, *plots.FIGURES] if name.startswith(("mowst", "dagcn", "attack"))}
    lacking -= {*tables, *drawn}
    return blocks(
        "# Report",
        "Written by `report.py` from the records in this folder. ± is the standard deviation over seeds. "
        "[The ledger of claims](claims.md) gives each claim of both papers, and our own, a verdict.",
        remark,
        *chapters,
        f"{len(lacking)} more tables and figures on the papers have no runs in this folder."
        if lacking
        else "",
    )


def tables_of(results: Results, only: Sequence[str] = ()) -> dict[str, Table]:
    """Those that there are records for."""
    return {name: table for name in items.chosen(TABLES, only, results) if (table := TABLES[name](results))}


def write_ledger(results: Results, folder: Path, reasons: Sequence[Reason]) -> Path:
    text = ledger.page(ledger.measure(results, folder), reasons, results.on_devices())
    write_text(path := folder / "claims.md", text + "\n")
    return path


def write(folder: Path, only: Sequence[str] = ()) -> list[Path]:
    """The report, or else the files of the items in `only`. Figures are drawn afresh, so none is stale."""
    items.check(only, [*TABLES, *plots.FIGURES], "table or figure")
    results, reasons = items.read(folder, only), missing.read(folder)
    tables, drawn = tables_of(results, only), plots.draw(results, folder, only)
    written = [folder / "figures" / f"{name}.{kind}" for name in drawn for kind in ("pdf", "png")]
    for name, table in tables.items():
        written += export.write(table, folder / "tables" / name, reasons)
    if only:
        items.require(only, [*tables, *drawn], folder)
        return written
    items.remove_stale(folder / "tables", TABLES.keys() - tables.keys(), (".tex", ".csv"))
    write_ledger(results, folder, reasons)
    write_text(folder / "report.md", page(tables, drawn, reasons, results.on_devices()) + "\n")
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
        print(compare.report(cells.arrange(cells.read(folder)), args.compare))
    elif args.claims:
        print(write_ledger(cells.arrange(cells.read(folder)), folder, missing.read(folder)))
    else:
        print(*write(folder, args.only), sep="\n")


if __name__ == "__main__":
    run_script(main)
