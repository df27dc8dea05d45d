"""Predict nodes' classes with a model that a trainer saved, and see how good, how sure, and why.

    python train_auto.py --dataset example --save model.pt
    python predict.py --checkpoint model.pt --dataset example --csv predictions.csv --coverage 0.9
    python predict.py --checkpoint model.pt --dataset example --explain c017

The graph may have gained nodes and edges since training, and needs no labels. Any labels that the model did
not learn from are scored. docs/predictions.md explains each column.
With --routing, a Mowst runs its GNN only for the nodes that its MLP passes on: see docs/mowst.md.
"""

import argparse
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import checkpoints
import data
import flips
import routing
from checkpoints import ABSENT, Checkpoint
from common import csv_export, methods, own_code
from common.errors import Unavailable, UserError, note, printable, run_script
from common.files import atomic
from data import own
from data.graph import UNLABELLED, Graph, no_nodes
from engine import checkpoint, cli, runner
from engine.ops import tensor
from engine.predictor import Predictor, told_apart
from engine.scoring import METRICS, Prediction, accuracy
from predictions import quality
from predictions.thresholds import Decision, Rule


def load_graph(saved: Checkpoint, dataset: Any, given: dict[str, Any]) -> Graph:
    """The graph at a name or a path, or in a Python object, with the features and classes of training.

    `given` are the flags for users' files.
    """
    if given.get("directed") and not saved.record["directed"]:
        raise UserError(
            f"{saved.path} was trained on undirected edges. Leave --directed out, or train again."
        )
    given = given | {"directed": saved.record["directed"]}
    if isinstance(dataset, str) and (dataset in data.NAMES or not Path(dataset).expanduser().exists()):
        graph = data.load(dataset, **given)
        if not has_old_features(saved, graph) or list(graph.label_names) != saved.class_names:
            raise UserError(
                f"the features of {dataset} differ from the checkpoint's, which was trained on "
                f"{saved.record['dataset'][:60]!r}. Give that graph, or train on this one."
            )
        return graph

    for name in own.flags.FILE_FLAGS:
        if name in saved.reading and name not in given:
            note(f"warning: training read its files with {own.flag(name)} {saved.reading[name]!r}. "
                 "Give that flag again if these files are saved in the same way.")  # fmt: skip
    encoding = saved.encoding or named_encoding(saved)
    try:
        if isinstance(dataset, str):
            graph = data.load(dataset, encoding=encoding, for_prediction=True, **given)
        else:
            graph = own.from_memory(dataset, encoding, given)
    except (LookupError, TypeError, AttributeError, ValueError):  # the files' own faults are UserErrors
        raise saved.damaged("its feature encoding cannot be applied") from None
    if (graph.features, list(graph.label_names)) != (saved.features, saved.class_names):
        raise saved.damaged("its feature encoding does not match its model")
    if "columns" not in encoding and "matrix" not in encoding and not has_old_features(saved, graph):
        note(f"warning: the first {saved.nodes:,} rows of features are not those of training. Arrays "
             "have no column names, so check the columns' meaning, order and scale.")  # fmt: skip
    return graph


def named_encoding(saved: Checkpoint) -> dict[str, Any]:
    """An encoding for a named graph that was extended as arrays: its features are compared, not scaled."""
    encoding = {
        "version": own.VERSION,
        "layout": "arrays",
        "features": saved.features,
        "classes": saved.class_names,
        "directed": saved.record["directed"],
    }
    if saved.record["dataset"] in data.NAMES and not saved.record["own"]:
        with suppress(Unavailable):
            encoding |= own.as_stored_encoding(data.load(saved.record["dataset"]).x)
    return encoding


def has_old_features(saved: Checkpoint, graph: Graph) -> bool:
    same = checkpoint.hashes(graph, saved.nodes)["features"] == saved.hashes["features"]
    return same and graph.features == saved.features


def with_saved_split(saved: Checkpoint, graph: Graph) -> Graph:
    """With the split of training, wherever its rows now are. A fresh split would test on training nodes."""
    places = checkpoints.places_in(saved, graph)
    parts = (no_nodes() if places is None else places[saved.split[part].numpy()] for part in runner.PARTS)
    train, val, test = (rows[rows != ABSENT] for rows in parts)
    return replace(graph, train=train, val=val, test=test)


def restore(
    saved: Checkpoint,
    graph: Graph,
    device: torch.device,
    memory: str,
    script: Path | None = None,
    perturb: str = "",
) -> Predictor:
    """The saved model on a graph from `load_graph`. The last three are --memory, --trainer and --perturb."""
    trainer, thresholds = checkpoints.trainer_of(saved, script), checkpoints.thresholds_of(saved)
    places, graph = checkpoints.places_in(saved, graph), with_saved_split(saved, graph)
    if perturb:
        graph, _ = flips.perturb(graph, perturb)
    elif saved.record["perturb"]:
        note(f"training had --perturb {saved.record['perturb'][:60]!r}; this graph is without those flips.")
    s = checkpoints.settings_of(saved, trainer)
    g, model = checkpoints.rebuild(saved, trainer, graph, device, memory)
    with own_code.only(saved.own_models):
        if trainer.code(s) != saved.record["code"]:
            note(
                f"{Path(trainer.script).name}, or code that it uses, has changed since it trained this model."
            )
    if thresholds is None:
        note(
            f"{saved.path} is from an earlier release, so its table has no roles or labels, and --coverage, "
            "--target-accuracy, --precision and --recall need --recalibrate. Train again to have them."
        )
    if places is None:
        lacking = f"{saved.path}{checkpoint.IDS} is missing or another model's"
        note(
            "cannot tell which rows the model learned from: "
            + (lacking if "ids" in saved.hashes else "the first rows are not those of training")
            + "."
        )
    new = None if places is None else ~np.isin(np.arange(graph.nodes), places)
    return Predictor(saved.record, graph, g, model, trainer, s, thresholds, new)


def query(predictor: Predictor, args: argparse.Namespace) -> np.ndarray | None:
    """The rows of the nodes asked about, in the order given. None: all."""
    ids = args.nodes or args.explain
    if args.nodes_file:
        try:
            ids = [line for line in args.nodes_file.read_text("utf-8-sig").split("\n") if line.strip()]
        except (OSError, UnicodeError):
            raise UserError(
                f"--nodes-file {args.nodes_file} cannot be read. Give a UTF-8 file with one id a line."
            ) from None
        if not ids:
            raise UserError(f"--nodes-file {args.nodes_file} is empty. Write one id a line.")
    return None if ids is None else predictor.rows_of(ids)


def write_embeddings(path: Path, embeddings: np.ndarray, ids: np.ndarray) -> None:
    """A row for each of `ids`: an array if the name ends in .npy, else CSV."""
    if path.suffix.lower() == ".npy":
        with atomic(path) as partial, partial.open("wb") as file:
            np.save(file, embeddings)
    else:
        csv_export.write_csv(path, {"id": ids} | {f"e{n}": column for n, column in enumerate(embeddings.T)})
    print(f"wrote {len(embeddings):,} embeddings of width {embeddings.shape[1]:,} to {path}")


def work_line(experts: list[str], work: routing.Work) -> str:
    shares = (
        f"{name} {asked:,} ({asked / work.asked[0]:.0%})"
        for name, asked in zip(experts, work.asked, strict=True)
    )
    done = f"{work.nodes:,} nodes computed, {work.edges:,} edges read"
    if not work.counted:
        done = "not counted, since an expert reads the edges in a way of its own"
    return f"nodes asked of each expert: {', '.join(shares)}; GNN work: {done}"


def beside_record(predictor: Predictor, prediction: Prediction, routed: str | None = None) -> list[str]:
    """On the graph of training: each recorded accuracy, with a warning if today's is another."""
    lines, record, graph, device = [], predictor.record, predictor.graph, prediction.probabilities.device
    for part, title in (("val", "validation"), ("test", "test")):
        nodes, recorded = getattr(graph, part), record[f"{part}_acc"]
        if recorded is None:  # --no-test
            continue
        if part == "val" and getattr(predictor.model, "fitted_on_validation", False):
            lines.append(f"validation accuracy as recorded, cross-fitted: {recorded:.2f}")
            continue
        scored, y = prediction.at(tensor(nodes, device)), tensor(graph.y[nodes], device)
        now = runner.percent(accuracy(scored, y))
        if not routed and abs(now - recorded) < 0.00051:  # a record has at least three places
            recorded = now  # or 97.6048, stored as 97.605, would be rounded a second time
        how = f" with --routing {routed}" if routed else ""
        lines.append(f"{title} accuracy {now:.2f}{how} (recorded: {recorded:.2f})")
        if not routed and prediction.chances is not None:
            firm = runner.percent(accuracy(scored.firm(), y))
            lines[-1] += (
                f", expected under random routing; {firm:.2f} with the likeliest expert, as in the CSV"
            )
        if not routed and abs(now - recorded) > 0.005:
            cause = "the kind of device" if device.type != record["device"] else "the code or a library"
            note(
                f"warning: the {title} accuracy is not the recorded one; {cause} has changed since training."
            )
    return lines


def scores(predictor: Predictor, prediction: Prediction, decision: Decision) -> list[str]:
    """How good the answers are, on each group of labels that the model did not learn from."""
    lines, graph, metric = [], predictor.graph, predictor.s.metric
    groups = predictor.held_out()
    if predictor.new is None and (graph.y != UNLABELLED).any():
        groups = {"labelled nodes, too hopeful if it learned from any": np.flatnonzero(graph.y != UNLABELLED)}
    for title, rows in groups.items():
        y, device = graph.y[rows], prediction.probabilities.device
        head, *tables = quality.lines(
            [quality.figures(decision.answers.at(rows), y)], graph.label_names, title
        )
        if metric != "accuracy" and len(set(y)) > 1:
            scored = prediction.at(tensor(rows, device))
            if metric != "roc-auc":  # the others judge the answers, which a threshold may have changed
                scored = Prediction(tensor(np.eye(graph.classes)[decision.answers.classes[rows]], device))
            head += f"; {metric} {runner.percent(METRICS[metric](scored, tensor(y, device))):.2f}"
        lines += [head, *decision.checked(rows, y), *tables]
    return lines or ["nothing to score: there is no label that the model did not learn from"]


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    add = parser.add_argument
    add("--checkpoint", type=Path, required=True, metavar="FILE", help="from a trainer's --save")
    add("--dataset", required=True, metavar="NAME|PATH", help="the graph of training, or it with new nodes")
    add("--csv", type=Path, metavar="FILE", help="write a row for each node")
    add("--probabilities", action="store_true", help="add a column for every class's probability")
    add("--embeddings", type=Path, metavar="FILE", help="write what the last layer reads, as .csv or .npy")
    add("--perturb", default="", metavar="FLIPS", help="a CSV from attacks.py, or a name such as prognn:0.2")
    add("--trainer", type=Path, metavar="SCRIPT", help="your own copy of a trainer, if one made the model")
    add("--model", nargs="+", default=[], metavar="FILE.py:CLASS", help="your own model, if it needs one")
    which = parser.add_mutually_exclusive_group().add_argument
    which("--nodes", nargs="+", metavar="ID", help="answer for these nodes only")
    which("--nodes-file", type=Path, metavar="FILE", help="the same, from a file with one id a line")
    which("--explain", nargs="+", metavar="ID", help="the experts, columns and neighbours behind an answer")
    add("--importance", action="store_true", help="rank the columns and the edges by what shuffling costs")
    add("--routing", choices=routing.RULES, help="Mowst: run the GNN only for the nodes that are passed on")
    add(
        "--threshold", type=float, metavar="C", help=f"keep nodes with c above (default: {routing.THRESHOLD})"
    )
    add("--seed", type=cli.natural, metavar="R", help="of the draws of --routing sampled (default: 0)")
    add = parser.add_argument_group("how sure (each level is a share, such as 0.9)").add_argument
    for flag, text in {
        "--coverage": "add a column of sets of classes, which hold the true class this often",
        "--abstain-below": "leave a row unanswered if its answer's probability is lower",
        "--target-accuracy": "answer only the surest rows, as many as have this accuracy",
        "--precision": "name the rarest class as often as this precision allows",
        "--recall": "name the rarest class often enough to find this share of it",
    }.items():
        add(flag, type=float, metavar="LEVEL", help=text)
    add("--of-class", metavar="CLASS", help="another class for --precision or --recall")
    add(
        "--recalibrate",
        action="store_true",
        help="set thresholds on the test and later labels of these files",
    )
    own.add_flags(parser, predicting=True)
    cli.add_machine_flags(parser)
    args = parser.parse_args(argv)
    for flag, rule in (("threshold", "threshold"), ("seed", "sampled")):
        if getattr(args, flag) is not None:
            if args.routing not in (None, rule):
                raise UserError(f"--{flag} is for --routing {rule}, not {args.routing}. Leave one out.")
            args.routing = rule
    args.rule = Rule(**{field.name: getattr(args, field.name) for field in fields(Rule)})
    if args.routing and (args.rule.needs_thresholds or args.explain or args.importance):
        raise UserError("thresholds and explanations are for the whole model's answers. Leave --routing out.")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    device = cli.set_up_machine(args)
    inputs = [
        args.checkpoint,
        f"{args.checkpoint}{checkpoint.IDS}",
        args.perturb,
        args.trainer,
        args.nodes_file,
    ]
    inputs += [own_code.located(name)[0] for name in args.model]
    for flag, path in {"--csv": args.csv, "--embeddings": args.embeddings}.items():
        if path:
            cli.check_output(path, flag, args, *inputs)
    if args.csv and args.embeddings and args.csv.resolve() == args.embeddings.resolve():
        raise UserError(f"--csv and --embeddings both name {args.csv}. Give each a file of its own.")
    saved = checkpoints.read(args.checkpoint, args.model)
    graph = load_graph(saved, args.dataset, own.options(args))
    predictor = restore(saved, graph, device, args.memory, args.trainer, args.perturb)
    s, record = predictor.s, saved.record

    nodes, work = query(predictor, args), None
    if args.routing:
        threshold = routing.THRESHOLD if args.threshold is None else args.threshold
        router = routing.Router(predictor.model, predictor.g, args.routing, threshold, args.seed or 0)
        prediction, work = router(None if nodes is None else tensor(nodes, device))
    else:
        prediction = predictor.prediction(nodes)
    decision = predictor.decide(prediction, args.rule, args.recalibrate)
    columns = predictor.table(prediction, decision, nodes, args.probabilities)

    method = " + ".join([record["method"], *methods.additions(record["method"], record["settings"])])
    print(f"{printable(method)} of seed {record['seed']} on {graph.name}{' (synthetic)' * graph.synthetic}")
    if work:
        print(work_line(told_apart(s.names), work))
    for line in decision.notes:
        print(printable(line))
    if nodes is None:
        same_task = predictor.graph.task_hash == record["task"]
        recorded = beside_record(predictor, prediction, args.routing) if same_task else []
        print(*recorded, *scores(predictor, prediction, decision), sep="\n")
    if args.embeddings:
        write_embeddings(
            args.embeddings, predictor.embeddings()[slice(None) if nodes is None else nodes], columns["id"]
        )
    if args.csv:
        csv_export.write_csv(args.csv, columns)
        print(f"wrote {len(columns['id']):,} predictions to {args.csv}")
    elif nodes is not None:
        for row in (columns, *zip(*columns.values(), strict=True)):
            print(*("" if cell is None else printable(str(cell)) for cell in row), sep="\t")
    elif args.probabilities or not (args.embeddings or args.importance):
        note("the predictions are not written: add --csv FILE.")

    if args.importance:
        title, rows = predictor.ranking()
        print(f"what shuffling each costs, in {s.metric} on {title}:", *quality.aligned(rows), sep="\n")
    if args.explain and nodes is not None:
        for node, answer in zip(nodes, decision.answers.classes, strict=True):
            print(printable(f"why {graph.node_ids[node]} is {graph.label_names[answer]}:"))
            for rows in predictor.explanation(node, answer).values():
                print(*quality.aligned(rows), "", sep="\n")


if __name__ == "__main__":
    run_script(main)
