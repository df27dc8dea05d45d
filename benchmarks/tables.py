"""Benchmark records as Markdown: what bench.py prints, and results/bench/README.md.

A record's row has a `title`, a `graph`, and either paired `runs` or `contenders`: by name, each one's rounds
in `seconds` and its other figures. A table has a line for each contender, and the columns that any line has.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from statistics import fmean

from common.errors import UserError, printable
from common.runs import Record

FORMAT = 2
Line = dict[str, str]  # a table's cells, by heading
NAMES = {
    "ours": "Ours",
    "ours-bf16": "Ours in bf16",
    "pyg-best": "PyG at its best",
    "pyg-example": "PyG as in its examples",
    "pyg-autocast": "PyG at its best in bf16",
    "floor": "Floor",
    "deeprobust": "DeepRobust",
    "prbcd": "PyG's PRBCDAttack",
    "full": "Full GNN pass",
    "routed": "Routed",
    "served": "Routed, Â X kept",
}
COMPARED_WITH = dict.fromkeys(("pyg-best", "pyg-example", "floor", "deeprobust", "ours-bf16"), "ours") | {
    "pyg-autocast": "ours-bf16",
    "torch_sparse": "native",
    "prbcd": "ours",
    "routed": "full",
    "served": "full",
}


def duration(seconds: float) -> str:
    return f"{1000 * seconds:.3g} ms" if seconds < 0.9995 else f"{seconds:,.{2 if seconds < 10 else 1}f} s"


def size(mib: float) -> str:
    return f"{mib:,.0f} MiB" if mib < 1024 else f"{mib / 1024:.2f} GiB"


def graph_name(row: Record) -> str:
    name = "".join(c if c.isalnum() or c in " .,'-_" else "_" for c in row["graph"])  # it may be a user's
    return f"{name} (synthetic)" if row["synthetic"] and name != "synthetic" else name


def relative_time(row: Record) -> str:
    other = COMPARED_WITH[row["name"]]
    ratio = row["median"] / row["contenders"][other]["median"]
    return f"**{ratio:.{0 if ratio >= 100 else 1 if ratio >= 1 else 2}f}x** {NAMES.get(other, other)}"


def against_estimate(row: Record) -> str:
    if row.get("leaderboard"):  # each of Auto's experts has its own mode and estimate
        return ""
    mode, used = "low" if row["low_memory"] else "fast", row["peak_mib"] - row["loaded_mib"]
    return f"`{mode}`: {size(used)} beyond the graph, estimated at {size(row['estimate_mib'])}"


COLUMNS: dict[str, Callable[[Record], str]] = {  # each reads a row joined with one contender's figures
    "Work": lambda row: row["title"],
    "Graph": graph_name,
    "Nodes": lambda row: f"{row['nodes']:,}",
    "Query nodes": lambda row: str(row["query"] or "all"),
    "Contender": lambda row: NAMES.get(row["name"]) or row["name"],
    "Ours runs in": lambda row: row["precision"].replace("float32", ""),
    "Time": lambda row: duration(row["median"]),
    "Spread": lambda row: f"{row['spread']:.0%}" if len(row["seconds"]) > 1 else "",
    "Relative time": relative_time,
    "CPU time": lambda row: duration(row["cpu_seconds"]),
    "Peak": lambda row: size(row["peak_mib"]),
    "Our memory": against_estimate,
    "Test accuracy": lambda row: f"{row['test_acc']:.1f}",
    "Recall": lambda row: f"{row['recall']:.3f}",
    "Sent to the GNN": lambda row: f"{row['work']['share']:.0%}",
    "Edges read": lambda row: f"{row['work']['edges']:,.0f}",
    "Shortened": lambda row: "; ".join(
        f"{e['name']}, {e['remark']}" for e in row["leaderboard"] if e["remark"]
    ),
    "Not run": lambda row: row["unfit"][row["name"]],
}


def cells(row: Record) -> Line:
    line = dict.fromkeys(COLUMNS, "")
    for heading, cell in COLUMNS.items():
        with suppress(KeyError):  # this case has no such figure
            line[heading] = cell(row)
    return line


def lines_of(row: Record) -> Iterator[Line]:
    if "runs" in row:
        from reports import stats  # it needs pandas, which `run_all.sh gpu` does not

        scores = {name: [run["test_acc"] for run in runs] for name, runs in row["runs"].items()}
        gap = stats.difference([after - before for before, after in zip(*scores.values(), strict=True)])
        means = {f"Test accuracy, {name}": f"{fmean(scores[name]):.2f}" for name in scores}
        yield cells(row) | {"Pairs": str(gap.pairs), **means, "Difference [95 % interval]": gap.text()}
    else:
        for name in (*row["contenders"], *row.get("unfit", {})):
            yield cells(row | row["contenders"].get(name, {}) | {"name": name})


def from_format_1(row: Record) -> list[Record]:
    """In that format some cases had shapes of their own. This gives them `contenders` like the others."""

    def once(seconds: float, figures: Record) -> Record:
        return figures | {"seconds": [seconds], "median": seconds}

    match row:
        case {"contenders": _} | {"runs": _}:
            return [row]
        case {"seconds_per_flip": seconds}:
            flips = {"ours": once(seconds, row)}
            if "peer" in row:
                flips["deeprobust"] = once(row["peer_seconds_per_flip"], {})
            about = {
                "title": f"A flip; ours: mean of {row['flips']}",
                "graph": row["dataset"],
                "synthetic": False,
            }
            return [about | {"contenders": flips}, *(from_format_1(row["large"]) if "large" in row else [])]
    about = {key: row[key] for key in ("title", "graph", "synthetic", "nodes", "unfit") if key in row}
    contenders = {"exact": once(row["exact_seconds"], {})} if row.get("exact_seconds") else {}
    contenders["approximate" if "recall" in row else "ours"] = once(row["seconds"], row)
    return [about | {"contenders": contenders}]


def table(lines: list[Line]) -> str:
    headings = [*dict.fromkeys(heading for line in lines for heading in line)]
    headings = [heading for heading in headings if any(line.get(heading) for line in lines)]
    body = ([printable(line.get(heading, "")).replace("|", "/") for heading in headings] for line in lines)
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *body))


def origin(record: Record) -> str:
    hardware = record["hardware"]
    parts = hardware["gpu"], hardware["cpu"], f"{hardware['cores']} cores", f"{hardware['memory_gib']:g} GiB"
    versions = ", ".join(f"{name} {version}" for name, version in record["versions"].items())
    threads = f"threads: {record['threads']}, huge pages {'on' if record['huge_pages'] else 'off'}"
    return f"Commit {record['commit'] or 'unknown'}; {', '.join(filter(None, parts))}; {threads}; {versions}."


def markdown(record: Record) -> str:
    rows = record["rows"]
    if record["format"] == 1:
        rows = [new for row in rows for new in from_format_1(row)]
    lines = [line for row in rows for line in lines_of(row)]
    return f"## {record['case']}\n\n`{record['command']}`. {origin(record)}\n\n{table(lines)}"


def of_folder(folder: Path, cases: list[str]) -> str:
    """The tables of the stored records of these cases."""
    sections = []
    for path in sorted(folder.glob("*.json"), key=lambda path: path.stem):
        try:
            record = json.loads(path.read_bytes())
            if record["format"] not in (1, FORMAT):
                raise UserError(f"{path} has format {record['format']!r}, which is not known. Run it again.")
            if "steps" not in record and record["case"] in cases:  # 0.2.0's gpu.json has steps
                sections.append(markdown(record))
        except (ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError):
            raise UserError(f"{path} is damaged. Run its case again.") from None
    if not sections:
        raise UserError(f"{folder} holds no benchmark records. Make some with bench.py CASE --out {folder}.")
    return "\n\n".join(sections)
