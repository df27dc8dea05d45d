"""What signal is in your graph, where does GCN fail, and does Auto beat it? The answer is one HTML page.

    python diagnose.py --dataset example

Its evidence is the run of train_auto.py with the same flags and --groups, which it makes if that is missing.
The verdict and the ranking of the columns read validation scores only. See docs/predictions.md.
"""

import argparse
import json
import math
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

import ooc
from common import fingerprint, runs, settings
from common.errors import note, printable, run_script
from common.files import ROOT, runs_dir, write_text
from data import own
from data.graph import Graph
from data.own.summary import homophily
from engine import alignment, cli, presets, runner, summary, tensor_files
from engine.inputs import Inputs
from engine.predictor import Predictor
from extensions.auto import experts
from extensions.auto.mixing import UNREFITTED
from predictions import causes, quality
from reports import stats
from train_auto import TRAINER, Settings

SIGNALS = {  # simplest first, with the methods that read them
    "the features alone": ("mlp",),
    "smoothing over neighbours": ("gcn", "tutor"),
    "the adjacency itself": ("link",),
    "the structure and labels around a node": ("labelled-gnn", "trees"),
    "many views at once": ("kernels",),
    "the edges' weights or direction": ("weight-trees", "direction-trees"),  # tried only where they help
}
# The mixture as it was before it learned from validation labels, which no single expert has had.
TITLES = {"mlp": "MLP", "gcn": "GCN", UNREFITTED: "Auto"}
BLIND = "a blind guess"
PRINTED = (
    "dataset synthetic metric commonest choice clear headline reasons cautions validation signals importance"
)
MOST_CLASSES = 10  # in the confusion matrix
Z = 1.959964  # the normal quantile of a 95% interval


# A score is uncertain twice over: another seed gives another model, and other nodes give another score.
# Each 95% interval adds Student's t and Wilson's interval in quadrature.


@dataclass(frozen=True)
class Estimate:
    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.mean:+z.1f} points (95% interval {self.low:+z.1f} to {self.high:+z.1f})"


def over_seeds(values: Sequence[float]) -> float:
    """Half the width of the t interval of the seeds' mean, or 0 for one seed."""
    return stats.difference(values).margin if len(values) > 1 else 0.0


def over_nodes(values: Sequence[float], nodes: float) -> tuple[float, float]:
    """How far Wilson's interval reaches below and above the mean percentage, of so many nodes."""
    p, weight = np.clip(np.mean(values) / 100, 0, 1), Z**2 / nodes
    centre, half = p + weight / 2, math.sqrt(weight * p * (1 - p) + weight**2 / 4)
    return 100 * (p - (centre - half) / (1 + weight)), 100 * ((centre + half) / (1 + weight) - p)


def estimate(values: Sequence[float], nodes: float) -> Estimate:
    mean = float(np.mean(values))
    below, above = (math.hypot(over_seeds(values), reach) for reach in over_nodes(values, nodes))
    return Estimate(mean, max(0, mean - below), min(100, mean + above))


def gain(ours: Sequence[float], theirs: Sequence[float], nodes: float, both: float | None = None) -> Estimate:
    """The difference of two scores, with Newcombe's interval.

    `both` is the share of nodes that both models get right. Without it the interval is unpaired, and wider.
    """
    gaps, p, q = np.subtract(ours, theirs).tolist(), np.mean(ours) / 100, np.mean(theirs) / 100
    covariance = 0 if both is None else max(0, both - p * q - 0.5 / nodes)  # less a continuity correction
    phi = covariance and covariance / math.sqrt(p * (1 - p) * q * (1 - q))
    reaches = zip(over_nodes(ours, nodes), reversed(over_nodes(theirs, nodes)), strict=True)
    below, above = (math.sqrt(over_seeds(gaps) ** 2 + a**2 - 2 * phi * a * b + b**2) for a, b in reaches)
    mean = float(np.mean(gaps))
    return Estimate(mean, max(-100, mean - below), min(100, mean + above))


def effective_nodes(labels: np.ndarray, metric: str) -> float:
    """The sample size behind a score. In a mean over classes the small ones set the noise: C² / Σ 1/n_c."""
    sizes = np.unique(labels, return_counts=True)[1]
    return float(len(labels) if metric == "accuracy" else len(sizes) ** 2 / (1 / sizes).sum())


def recommend(gains: Mapping[str, Estimate]) -> dict[str, Any]:
    """The verdict, from the mixture's gain over each expert."""
    best = min(gains, key=lambda name: (gains[name].mean, name != "GCN"))
    reasons = []
    for name in dict.fromkeys(name for name in ("GCN", best) if name in gains):
        lead, role = gains[name], ", the best single expert" if name == best else ""
        finding = "clearly ahead of" if lead.low > 0 else "behind" if lead.high < 0 else "within noise of"
        reasons.append(f"Auto is {finding} {name}{role}: {lead}.")
    choice, clear, headline = "Auto", False, "Auto does not clearly beat a plain GCN."
    if gains[best].high < 0:  # the best of many is often lucky, so this is never clear
        choice, headline = best, f"{best} alone is the best guess: it scores above Auto's mixture."
    elif "GCN" not in gains:
        headline = "No comparison with GCN, which was not trained."
    elif gains["GCN"].low > 0:
        clear, headline = True, "Use Auto: it clearly beats a plain GCN."
    return {"choice": choice, "clear": clear, "headline": headline, "reasons": reasons}


def signals(scores: dict[str, list[float]], methods: dict[str, str], nodes: float) -> list[dict[str, Any]]:
    """For each kind of signal, its best expert against that of the last simpler kind that gained clearly."""
    rows, rival = [], BLIND
    for kind, readers in SIGNALS.items():
        if names := [name for name in scores if methods.get(name) in readers]:
            best = max(names, key=lambda name: sum(scores[name]))
            lead = gain(scores[best], scores[rival], nodes)
            rows.append({"kind": kind, "expert": best, "rival": rival, "gain": lead})
            rival = best if lead.low > 0 else rival
    return rows


@dataclass
class Census:
    """Which nodes are OOC, over all seeds so far. No test label is read."""

    tallies: dict[str, dict[str, np.ndarray]] = field(default_factory=lambda: defaultdict(dict))
    seen: dict[tuple[str, str], np.ndarray] = field(default_factory=dict)  # (part, group): nodes of any seed
    guesses: list[float] = field(default_factory=list)  # validation accuracy of training's commonest class

    def add(self, g: Inputs, seed: int) -> None:
        graph, out = g.graph, ~alignment.align(g, seed).uc()
        y, others = graph.y[graph.val], np.setdiff1d(np.arange(graph.nodes), graph.train)
        tables: dict[str, dict[str, Any]] = {
            "degree": ooc.binned(graph.degree[others], ooc.DEGREES, out[others]),
            "distance": ooc.binned(alignment.label_distance(g)[others], ooc.DISTANCES, out[others]),
            "class": ooc.binned(y, tuple(range(g.classes)), out[graph.val]) | {"bins": graph.label_names},
        }
        for by, table in tables.items():
            for name, *counts in zip(table["bins"], table["nodes"], table["ooc"], strict=True):
                self.tallies[by][name] = self.tallies[by].get(name, 0) + np.array(counts)
        for part, nodes in (("val", graph.val), ("test", graph.test)):
            for group, some in (("all", nodes), ("uc", nodes[~out[nodes]]), ("ooc", nodes[out[nodes]])):
                self.seen[part, group] = np.union1d(self.seen.get((part, group), some), some)
        self.guesses.append(100 * float(np.mean(y == np.bincount(graph.y[graph.train]).argmax())))

    def shares(self, by: str) -> list[dict[str, Any]]:
        """A row for each bin that has nodes."""
        return [
            {"name": name, "nodes": nodes / len(self.guesses), "share": 100 * out / nodes}
            for name, (nodes, out) in self.tallies[by].items()
            if nodes
        ]


def by_title(cells: Sequence[Mapping[str, Any]], key: str) -> dict[str, list[float]]:
    """A figure a seed, for each expert that every seed trained. Seeds with no such node do not count."""
    tables = [cell[key] for cell in cells if cell["nodes"]]
    names = [name for name in (tables[0] if tables else ()) if all(name in table for table in tables)]
    return {TITLES.get(name, name): [table[name] for table in tables] for name in names}


def accuracy_on(records: Sequence[runs.Record], census: Census, part: str, group: str) -> dict[str, Any]:
    cells = [record["details"][part] for record in records]
    cells = cells if group == "all" else [cell["groups"][group] for cell in cells]
    sizes = [cell["nodes"] for cell in cells]
    nodes = max(len(census.seen[part, group]), *sizes)
    estimates = {name: estimate(values, nodes) for name, values in by_title(cells, "parts").items()}
    return {"nodes": np.mean(sizes), "estimates": estimates}


def cautions(graph: Graph, records: Sequence[runs.Record], auto: Estimate, blind: float) -> list[str]:
    """What could make the verdict mislead, from training and validation labels."""
    sizes = np.unique(graph.y[np.concatenate([graph.train, graph.val])], return_counts=True)[1]
    s, lines = records[0]["settings"], []
    if auto.low <= blind:
        lines.append(f"Auto is not clearly better than a blind guess, which scores {blind:.1f}%.")
    if s["metric"] == "accuracy" and sizes.max() >= 3 * sizes.min() and sizes.max() >= 1.5 * sizes.mean():
        lines.append("The classes are unbalanced. If the small ones matter, add --metric balanced-accuracy.")
    remarks = (row["remark"] for record in records for row in record["details"]["leaderboard"])
    if "epochs" in records[0]["changed"] or any(remark and "no gain" not in remark for remark in remarks):
        lines.append("Some experts were cut short or left out, so a kind of signal may have been missed.")
    if len(graph.val) < 50:
        lines.append(f"With {len(graph.val)} validation nodes a seed, only very large differences can show.")
    if dates := own.dates_ignored_by_split(graph):
        lines.append(f"The split is random, so newer nodes may score lower: try --split-by {dates[0]}.")
    return lines


def answers(graph: Graph, records: Sequence[runs.Record]) -> dict[str, Any]:
    """The confusion matrix of the largest classes, calibration and abstention, on the validation nodes."""
    seeds = [record["details"]["val"]["quality"] for record in records]
    classes = quality.by_class(seeds, graph.label_names)[:MOST_CLASSES]
    largest = [graph.label_names.index(row["class"]) for row in classes]
    bins = np.sum([seed["calibration"] for seed in seeds], 0)
    nodes, expected, right = bins[bins[:, 0] > 0].T
    _, answered, right_answers = np.sum([seed["answered"] for seed in seeds], 0).T
    return {
        "classes": classes,
        "confusion": quality.confusion(seeds, graph.classes)[largest][:, largest].toarray(),
        # Points for a plot: x and y in %, and the share of the nodes that the point stands for.
        "calibration": np.column_stack([100 * expected / nodes, 100 * right / nodes, nodes / nodes.sum()]),
        "calibration_error": quality.calibration_error(bins),
        "answered": np.column_stack([100 * answered / answered[0], 100 * right_answers / answered]),
    }


def importance(run: runner.Run, given: Mapping[str, Any]) -> list[quality.Row]:
    """The ranking of the columns and the edges, by a mixture that has not learned the validation labels."""
    models: list[runner.Trained] = []
    record = run.stored() or run.record(models.append)

    def rank() -> dict[str, Any]:
        if run.s.refit or not models:
            note("training the mixture's experts again, to rank the columns; --no-importance spares this")
            members = (row for row in record["details"]["leaderboard"] if row["weight"] or row["far_weight"])
            fewer = {**given, "refit": False, "experts": ",".join(row["name"] for row in members)}
            chosen = presets.resolve(TRAINER, run.graph, None, fewer, run.options.out)
            models.append(replace(run, chosen=chosen).train())
        return {"rows": Predictor.of(models[-1], TRAINER, run.s).ranking()[1]}

    key = [record["id"], record["made"], fingerprint.of(causes.importance)]
    return tensor_files.cached("importance", key, run.options.device, run.seed, rank)["rows"]


def flags(args: argparse.Namespace, given: Mapping[str, Any]) -> str:
    """The flags that run another script on the same graph and splits, with the settings `given`."""
    values = {"dataset": args.dataset, "split": args.split, **own.options(args), **given}
    values |= {"first_seed": args.first_seed or None, "no_test": args.no_test or None}
    values["out"], words = None if args.out == runs_dir() else args.out, []
    for name, value in values.items():
        if isinstance(value, bool):
            words.append(own.flag(name if value else f"no_{name}"))
        elif value is not None:
            words += [own.flag(name), *(value if isinstance(value, list) else [str(value)])]
    return shlex.join(words)


def findings(
    graph: Graph, records: Sequence[runs.Record], census: Census, args: argparse.Namespace
) -> dict[str, Any]:
    """All that the page shows."""
    s, cells = records[0]["settings"], [record["details"]["val"] for record in records]
    metric, commonest = s["metric"], float(np.mean(census.guesses))
    listed = {TITLES.get(expert.name, expert.name): expert for expert in experts.read(s["expert_settings"])}
    labels = graph.y[census.seen["val", "all"]]
    nodes, scores = effective_nodes(labels, metric), by_title(cells, "scores")
    blind = {"accuracy": commonest, "roc-auc": 50}.get(metric, 100 / len(set(labels)))
    both = by_title(cells, "both_right") if metric == "accuracy" else {}
    shares = {name: sum(counts) / sum(cell["nodes"] for cell in cells) for name, counts in both.items()}
    methods = {name: expert.method for name, expert in listed.items() if name in scores}
    estimates = {name: estimate(scores[name], nodes) for name in ("Auto", *methods)}
    gains = {name: gain(scores["Auto"], scores[name], nodes, shares.get(name)) for name in methods}
    verdict, given = recommend(gains), settings.given(args, Settings)
    kinds = signals(scores | {BLIND: [blind] * len(records)}, methods, nodes)
    if helpful := [row["kind"] for row in kinds if row["gain"].low > 0]:
        verdict["reasons"].append(f"There is clear signal in {', and more in '.join(helpful)}.")
    if verdict["choice"] != "Auto":
        given["experts"] = listed[verdict["choice"]].name
    part = "val" if records[0]["test_acc"] is None else "test"
    rows = zip(*(record["details"]["leaderboard"] for record in records), strict=True)
    return verdict | {
        "dataset": graph.name,
        "synthetic": graph.synthetic,
        "metric": metric,
        "commonest": commonest,
        "cautions": cautions(graph, records, estimates["Auto"], blind),
        "validation": estimates,
        "gains": gains,
        "signals": kinds,
        "untried": [kind for kind in list(SIGNALS)[:-1] if not set(SIGNALS[kind]) & set(methods.values())],
        "command": f"python train_auto.py {flags(args, given)} --save model.pt",
        "same_graph": flags(args, {"metric": metric, "seeds": 5}),
        "out_folder": shlex.quote("runs" if args.out == runs_dir() else str(args.out)),
        "leaderboard": dict(zip(listed, rows, strict=True)),
        "homophily": homophily(Inputs(graph).graph),  # without test labels
        "panels": {group: accuracy_on(records, census, part, group) for group in ("uc", "ooc", "all")},
        "answers": answers(graph, records),
        "on_ooc": accuracy_on(records, census, "val", "ooc")["estimates"],
    }


def page(**facts: Any) -> str:
    """Jinja escapes every value, and the figures are tables, so a user's text stays text in them too."""
    source = (ROOT / "reports" / "diagnose.html.jinja").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return template.render(facts).encode(errors="replace").decode()  # a path need not be Unicode


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    cli.add_graph_flags(parser)
    cli.add_seed_flags(parser, TRAINER.seeds)
    add = parser.add_argument
    add("--no-test", action="store_true", help="leave the test set unscored, and show validation nodes")
    add("--no-importance", action="store_true", help="do not rank the columns, which takes time")
    add("--html", type=Path, metavar="FILE", help="the page (default: diagnosis-GRAPH.html in --out)")
    settings.add_flags(parser, Settings)
    cli.add_machine_flags(parser)
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    device = cli.set_up_machine(args)
    options = runner.Options(args.out, device, args.memory, test=not args.no_test, groups=True)
    if args.html:
        cli.check_output(args.html, "--html", args)
    graph = cli.load_graph(args, args.first_seed)
    given = settings.given(args, Settings)
    chosen = presets.resolve(TRAINER, graph, None, given, args.out)
    first = runner.Run(TRAINER, graph, chosen, args.first_seed, options)
    if first.s.refit and not first.stored():  # the page would show nothing of a refit
        chosen = presets.resolve(TRAINER, graph, None, {"refit": False, **given}, args.out)
    ranking = [] if args.no_importance else importance(replace(first, chosen=chosen), given)
    records, census = [], Census()
    for seed in range(args.first_seed, args.first_seed + args.seeds):
        graph = graph if seed == args.first_seed else cli.load_graph(args, seed)
        records.append(runner.Run(TRAINER, graph, chosen, seed, options).record())
        census.add(Inputs(graph, device), seed)
    note(summary.with_details(records, graph, TRAINER))

    facts: dict[str, Any] = findings(graph, records, census, args) | {"importance": ranking}
    path = args.html or args.out / f"diagnosis-{runs.safe(graph.name)}.html"
    write_text(path, page(graph=graph, records=records, census=census, **facts))
    if args.json:
        print(json.dumps({key: facts[key] for key in PRINTED.split()} | {"page": str(path)}, default=asdict))
    else:
        print(f"{graph.name}{' (synthetic)' if graph.synthetic else ''}: {facts['headline']}")
        print(*(f"  {printable(line)}" for line in facts["reasons"] + facts["cautions"]), sep="\n")
        print(*(quality.aligned(ranking) if ranking else ()), f"wrote {path}", sep="\n")


if __name__ == "__main__":
    run_script(main)
