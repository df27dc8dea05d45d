"""Benchmark records as Markdown: what bench.py prints, and the tables of docs/speed.md."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from common.errors import UserError
from reports import stats

FORMAT = 1
Record = dict[str, Any]
Lines = Iterator[dict[str, str]]  # a table's rows, by heading
NAMES = {"ours": "Ours", "pyg-example": "PyG as in its examples", "pyg-best": "PyG at its best"}
BESIDE_BF16 = {
    "ours": "Ours in float32",
    "pyg-best": "PyG at its best in float32",
    "pyg-autocast": "PyG at its best under autocast",
}


def duration(seconds: float) -> str:
    return f"{1000 * seconds:.3g} ms" if seconds < 0.9995 else f"{seconds:,.{2 if seconds < 10 else 1}f} s"


def size(mib: float) -> str:
    return f"{mib:,.0f} MiB" if mib < 1024 else f"{mib / 1024:.2f} GiB"


def timing(one: Record) -> str:
    return duration(one["median"]) + (f" ({one['spread']:.0%})" if len(one["seconds"]) > 1 else "")


def graph(row: Record) -> str:
    name = "".join(c if c.isalnum() or c in " .'-_" else "_" for c in row["graph"])  # it may be a user's
    return f"{name} (synthetic)" if row["synthetic"] and name != "synthetic" else name


def work(row: Record) -> dict[str, str]:
    return {"Work": titled(row, row), "Graph": graph(row)}


def titled(row: Record, contender: Record) -> str:
    used = contender.get("precision", "float32")
    return row["title"] + ("" if used == "float32" else f", ours in {used}")


def times(row: Record) -> Lines:
    contenders = row["contenders"]
    ours, line = contenders["ours"]["median"], work(row) | {"Ours": timing(contenders["ours"])}
    for peer in ("pyg-example", "pyg-best"):
        if one := contenders.get(peer):
            line[NAMES[peer]] = f"{timing(one)}, **{one['median'] / ours:.1f}x**"
        else:
            line[NAMES[peer]] = f"does not fit: {row['unfit'][peer]}"
    floor = contenders["floor"]
    yield line | {"Floor": timing(floor), "Ours / floor": f"{ours / floor['median']:.2f}"}


def peaks(row: Record) -> Lines:
    found = row["contenders"]
    yield work(row) | {
        title: size(found[name]["peak_mib"]) if name in found else "does not fit"
        for name, title in NAMES.items()
    }


def footprint(one: Record) -> dict[str, str]:
    return {
        "Mode": "low" if one["low_memory"] else "fast",
        "Peak": size(one["peak_mib"]),
        "Beyond the loaded graph": size(one["peak_mib"] - one["loaded_mib"]),
        "Estimate of that": size(one["estimate_mib"]),
    }


def steps(row: Record) -> Lines:
    ours = row["contenders"]["ours"]
    yield work(row) | {"Time": duration(ours["median"])} | footprint(ours)


def whole(row: Record) -> Lines:
    yield work(row) | {"Time": duration(row["seconds"])} | footprint(row)


def mixture(row: Record) -> Lines:
    short = [f"{one['name']}, {one['remark']}" for one in row["leaderboard"] if one["remark"]]
    times = {"Time": duration(row["seconds"]), "CPU time": duration(row["cpu_seconds"])}
    yield work(row) | times | {"Peak": size(row["peak_mib"]), "Shortened": "; ".join(short) or "none"}


def unfit(row: Record) -> Lines:
    for peer, reason in row["unfit"].items():
        yield {"Peer": f"{NAMES[peer]}, GCN alone", "Graph": graph(row), "Not run": reason}


def scaling(row: Record) -> Lines:
    small, large = row["small"], row["large"]
    used = [max(1, one["peak_mib"] - one["idle_mib"]) for one in (small, large)]
    yield {
        "Work": titled(row, large),
        "Nodes (synthetic)": f"{small['nodes']:,} to {large['nodes']:,}",
        "Mode": f"{footprint(small)['Mode']} to {footprint(large)['Mode']}",
        "Time": f"{timing(small)} to {timing(large)}, **{large['median'] / small['median']:.1f}x**",
        "Peak beyond an idle process": f"{size(used[0])} to {size(used[1])}, **{used[1] / used[0]:.1f}x**",
    }


def rounded_steps(row: Record) -> Lines:
    found = row["contenders"]
    ours = found["ours-bf16"]
    line = work(row) | {"Ours in bf16": timing(ours)}
    for name, heading in BESIDE_BF16.items():
        line[heading] = f"{timing(found[name])}, **{found[name]['median'] / ours['median']:.1f}x**"
    yield line | {"Our peak: bf16, float32": f"{size(ours['peak_mib'])}, {size(found['ours']['peak_mib'])}"}


def paired(row: Record) -> Lines:
    scores = {name: [run["test_acc"] for run in runs] for name, runs in row["runs"].items()}
    gap = stats.difference([after - before for before, after in zip(*scores.values(), strict=True)])
    yield work(row) | {
        "Pairs": str(gap.pairs),
        **{name: f"{fmean(some):.2f}" for name, some in scores.items()},
        "Difference [95 % interval]": gap.text(),
    }


def searches(row: Record) -> Lines:
    growth = f", **{row['growth']:.1f}x** the row above" if "growth" in row else ""
    yield {
        "Graph": graph(row),
        "Nodes": f"{row['nodes']:,}",
        "Features": f"{row['features']:,}",
        "Exact": "not run" if row["exact_seconds"] is None else duration(row["exact_seconds"]),
        "Approximate": duration(row["seconds"]) + growth,
        "Recall": f"{row['recall']:.3f}",
    }


def earlier(row: Record) -> Lines:
    ratio = f"**{row['now']['median'] / row['before']['median']:.2f}**"
    yield work(row) | {"Before": timing(row["before"]), "Now": timing(row["now"]), "Now / before": ratio}


def backends(row: Record) -> Lines:
    native, other = row["contenders"]["native"], row["contenders"]["torch_sparse"]
    ratio = f"**{other['median'] / native['median']:.1f}x**"
    yield work(row) | {"Native": timing(native), "torch_sparse, torch_scatter": f"{timing(other)}, {ratio}"}


def routed(row: Record) -> Lines:
    full = row["contenders"]["full"]
    for name, mode in (("routed", "plain"), ("served", "Â X kept")):
        if one := row["contenders"].get(name):
            done, ratio = one["work"], one["median"] / full["median"]
            yield work(row) | {
                "Query nodes": f"{row['query']:,}" if row["query"] else f"all {row['nodes']:,}",
                "Mode": mode,
                "Routed": f"{done['share']:.0%}",
                "Edges read": f"{done['edges']:,.0f} of {full['work']['edges']:,}",
                "Full GNN pass": timing(full),
                "Mowst": timing(one),
                "Ratio": f"**{1 / ratio:.1f}x** faster" if ratio < 1 else f"**{ratio:.2f}x** the time",
            }


def attack(row: Record) -> Lines:
    peer = f"{duration(row['peer_seconds_per_flip'])}, **{row['speedup']:.0f}x**"
    for one, theirs in ((row, peer), (row.get("large"), "not run")):
        if one:
            yield {
                "Graph": graph({"graph": one["dataset"], "synthetic": False}),
                "Ours": f"{duration(one['seconds_per_flip'])} (mean of {one['flips']})",
                "Peak": size(one["peak_mib"]) if "peak_mib" in one else "",
                row["peer"]: theirs,
            }


def load(row: Record) -> Lines:
    for key, title in (("first", "from CSV files"), ("again", "from the cache")):
        yield {
            "Work": title,
            "Graph": f"{row['nodes']:,} nodes, {row['edges']:,} edges (synthetic)",
            "Time": duration(row[key]["seconds"]),
            "Peak": size(row[key]["peak_bytes"] / 2**20),
        }


def sample(row: Record) -> Lines:
    cells, total = row["cells"], row["cpu_seconds"]
    parts = {
        f"{cell['method']} on {cell['graph']}, {len(cell['results']['now'])} seeds": cell["seconds"]
        for cell in cells
    }
    trained = {side: sum(cell["seconds"][side] for cell in cells) for side in total}
    parts |= {"These runs": trained, "The whole command, in CPU time": total}
    for name, one in parts.items():
        ratio = f"**{one['now'] / one['before']:.2f}**"
        yield {
            "Work": name,
            "Before": duration(one["before"]),
            "Now": duration(one["now"]),
            "Now / before": ratio,
        }


def hours(row: Record) -> Lines:
    by_method = row["whole"]["hours"]
    total = sum(by_method.values())
    large = {name: hours for name, hours in by_method.items() if hours > 0.03 * total}
    every = f"All, in about {row['whole']['jobs']} jobs"
    for name, part in (large | {"The others": total - sum(large.values()), every: total}).items():
        yield {"Method": name, "Core-hours": f"{part:.1f}", "Share": f"{part / total:.0%}"}


STEPS = ("step-gcn", "step-sage", "step-mowst")
BF16_STEPS = ("bf16-gcn", "bf16-sage", "bf16-mowst")
RACES = ("gcn", "sage", "gat", "appnp", *STEPS)
ROUTED = ("query", "all-nodes")
TABLES: dict[str, dict[str, Callable[[Record], Lines]]] = {  # title: {case: its lines}
    "Time: median (spread), and how many times ours": dict.fromkeys(RACES, times),
    "bf16: median (spread), and how many times ours in bf16": dict.fromkeys(BF16_STEPS, rounded_steps),
    "bf16: test accuracy, paired by seed": {"bf16-accuracy": paired},
    "Peak memory": dict.fromkeys(RACES, peaks),
    "Our memory beside its estimate": dict.fromkeys(STEPS, steps)
    | dict.fromkeys(("products", "dagcn", "dagcn-large"), whole),
    "Auto on a large graph": {"auto-large": mixture},
    "Peers that do not fit": {"products": unfit},
    "Ten times the nodes and edges": {"scaling": scaling},
    "DSKNN's search, in CPU time": dict.fromkeys(("dsknn", "dsknn-scaling"), searches),
    "DSKNN's search: test accuracy, paired by seed": {"dsknn-accuracy": paired},
    "A seed of DaGCN beside an earlier commit, in CPU time": {"dagcn-before": earlier},
    "Routed inference": dict.fromkeys(ROUTED, routed),
    "Back ends": {"backend": backends},
    "A Metattack flip": {"attack": attack},
    "Loading a graph": {"load": load},
    "A sample of the reproduction, beside an earlier commit": {"reproduction": sample},
    "The whole reproduction, at the pace of the committed records": {"reproduction": hours},
}


def origin(record: Record) -> dict[str, str]:
    hardware, threads = record["hardware"], record["threads"]
    parts = hardware["gpu"], hardware["cpu"], f"{hardware['cores']} cores", f"{hardware['memory_gib']:g} GiB"
    return {
        "Machine": ", ".join(filter(None, parts)),
        "Threads": f"{threads}, huge pages {'on' if record['huge_pages'] else 'off'}",
        "Versions": ", ".join(f"{name} {version}" for name, version in record["versions"].items()),
        "Commit": record["commit"] or "unknown",
    }


def origins(records: list[Record]) -> Lines:
    """One line for the cases that differ in nothing else."""
    groups: dict[Any, list[str]] = {}
    for record in records:
        flags = tuple(record["command"].split(" ", 3)[3:])
        groups.setdefault((flags, tuple(origin(record).items())), []).append(record["case"])
    for (flags, where), cases in groups.items():
        yield {"Command": f"`python bench.py {' '.join([*cases, *flags])}`", **dict(where)}


def table(title: str, lines: list[dict[str, str]]) -> str:
    rows = [list(lines[0]), ["---"] * len(lines[0]), *(list(line.values()) for line in lines)]
    return f"### {title}\n\n" + "\n".join(f"| {' | '.join(row)} |" for row in rows)


def markdown(records: list[Record]) -> str:
    tables = {
        title: [
            line
            for record in records
            if record["case"] in makers
            for row in record["rows"]
            for line in makers[record["case"]](row)
        ]
        for title, makers in TABLES.items()
    }
    tables["Where these come from"] = list(origins(records))
    return "\n\n".join(table(title, lines) for title, lines in tables.items() if lines)


def read(folder: Path, cases: list[str]) -> list[Record]:
    records = []
    for path in filter(Path.is_file, (folder / f"{case}.json" for case in cases)):
        try:
            record = json.loads(path.read_bytes())
            if record["format"] != FORMAT:
                raise UserError(f"{path} has format {record['format']!r}, not {FORMAT}. Run its case again.")
            markdown([record])
        except (ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError):
            raise UserError(f"{path} is damaged. Run its case again.") from None
        records.append(record)
    if not records:
        raise UserError(f"{folder} holds no benchmark records. Make some with bench.py CASE --out {folder}.")
    return records
