"""Predict nodes' classes with a model that a trainer saved.

    python train_mowst.py --dataset example --save model.pt
    python predict.py --checkpoint model.pt --dataset example --csv predictions.csv
    python predict.py --checkpoint model.pt --dataset example --nodes ID ID --routing threshold

The graph may have gained nodes and edges since training, and needs no labels. On the training graph itself,
the accuracy is printed beside the recorded one. docs/own-graph.md explains each column.
With --routing, a Mowst runs its GNN only for the nodes that its MLP passes on: see docs/mowst.md.
"""

import argparse
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import checkpoints
import data
import flips
import routing
from checkpoints import Checkpoint
from common import csv_export, methods
from common.errors import Unavailable, UserError, note, printable, run_script
from common.files import atomic
from data import own
from data.graph import Graph, no_nodes
from data.own import scaling
from engine import cli, runner
from engine.inputs import Inputs
from engine.network import Network
from engine.ops import tensor
from engine.scoring import METRICS, Prediction, accuracy

FILE_FLAGS = ("delimiter", "decimal", "text_encoding")  # they describe one file, so they do not carry over


def load_graph(saved: Checkpoint, dataset: Any, given: dict[str, Any]) -> Graph:
    """A name, a path, a `Graph` or a PyG `Data`, with the features and classes of training.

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

    for name in FILE_FLAGS:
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
    """So that a named graph can be extended as arrays. Its features are not scaled, but they are compared."""
    encoding = {
        "version": own.VERSION,
        "layout": "arrays",
        "features": saved.features,
        "classes": saved.class_names,
        "directed": saved.record["directed"],
    }
    if saved.record["dataset"] in data.NAMES and not saved.record["own"]:
        with suppress(Unavailable):
            x = scaling.by_column(data.load(saved.record["dataset"]).x)
            encoding |= {"matrix": scaling.fit_matrix(x, "none"), "left_out": []}
    return encoding


def has_old_features(saved: Checkpoint, graph: Graph) -> bool:
    same = runner.hashes(graph, saved.nodes)["features"] == saved.hashes["features"]
    return same and graph.features == saved.features


def with_saved_split(saved: Checkpoint, graph: Graph) -> Graph:
    """A split drawn afresh on other nodes would put training nodes in the test set, so they get none."""
    fits = graph.nodes == saved.nodes
    train, val, test = (saved.split[part].long().numpy() if fits else no_nodes() for part in runner.PARTS)
    return replace(graph, train=train, val=val, test=test)


def without_chance(prediction: Prediction) -> Prediction:
    """Algorithm 1 draws the expert that answers. For one firm answer, take the likeliest expert's."""
    if prediction.chances is None or not prediction.parts:
        return replace(prediction, chances=None)
    experts, chosen = (
        torch.stack(list(prediction.parts.values())),
        prediction.columns["expert"],
    )  # (M, N, C), (N,)
    theirs = experts[chosen, torch.arange(len(chosen), device=chosen.device)]
    return Prediction(theirs, columns=prediction.columns, parts=prediction.parts)


def query(graph: Graph, args: argparse.Namespace) -> np.ndarray | None:
    """The numbers of the nodes asked about, in the order given. None: all."""
    ids = args.nodes
    if args.nodes_file:
        try:
            ids = [line for line in args.nodes_file.read_text("utf-8-sig").split("\n") if line.strip()]
        except (OSError, UnicodeError):
            raise UserError(
                f"--nodes-file {args.nodes_file} cannot be read. Give a UTF-8 file with one id a line."
            ) from None
    if ids is None:
        return None
    numbers = {one: number for number, one in enumerate(graph.node_ids.tolist())}
    ids = [one if one in numbers else one.strip() for one in ids]
    if unknown := [one for one in ids if one not in numbers]:
        raise UserError(
            f"{graph.name} has no node {unknown[0][:60]!r} ({len(unknown):,} of the ids are unknown). "
            f"Give ids such as {str(graph.node_ids[0])[:60]!r}, separated by spaces or one a line in a file."
        )
    if not ids:
        raise UserError(f"--nodes-file {args.nodes_file} is empty. Write one id a line.")
    return np.array([numbers[one] for one in ids])


def ask(
    model: Network, g: Inputs, nodes: np.ndarray | None, args: argparse.Namespace
) -> tuple[Prediction, routing.Work | None]:
    rows = None if nodes is None else tensor(nodes, g.device)
    if args.routing:
        threshold = routing.THRESHOLD if args.threshold is None else args.threshold
        return routing.Router(model, g, args.routing, threshold, args.seed or 0)(rows)
    with torch.no_grad():
        return model.predict(g, rows), None


def table(
    graph: Graph, prediction: Prediction, nodes: np.ndarray | None = None, experts: list[str] | None = None
) -> dict[str, np.ndarray]:
    """The CSV's columns. A routed answer has no `parts` that name the experts, so it needs `experts`."""
    ids = graph.node_ids if nodes is None else graph.node_ids[nodes]
    experts = experts or told_apart([one.partition("-")[2] for one in prediction.parts])
    prediction = without_chance(prediction)
    answer = prediction.choices()
    probability = prediction.probabilities.gather(1, answer[:, None])[:, 0]
    columns = {"id": ids, "prediction": np.array(graph.label_names, object)[answer.cpu().numpy()]}
    for name, values in {"probability": probability, **prediction.columns}.items():
        if name == "expert":
            columns[name] = np.array(experts)[values.cpu().numpy()]
        else:
            columns[name] = values.cpu().double().numpy().round(6)
    return columns


def class_columns(graph: Graph, prediction: Prediction) -> dict[str, np.ndarray]:
    """Every class's probability, from the same answer as the columns of `table`."""
    probabilities = without_chance(prediction).probabilities.cpu().double().numpy().round(6)
    return {f"probability_{name}": probabilities[:, c] for c, name in enumerate(graph.label_names)}


@torch.no_grad()
def write_embeddings(
    path: Path, model: Network, g: Inputs, ids: np.ndarray, nodes: np.ndarray | None
) -> None:
    """What the last layer reads, a row for each of `ids`: an array if the name ends in .npy, else CSV."""
    embeddings = model.embeddings(g).cpu().numpy()
    if nodes is not None:
        embeddings = embeddings[nodes]
    if path.suffix.lower() == ".npy":
        with atomic(path) as partial, partial.open("wb") as file:
            np.save(file, embeddings)
    else:
        csv_export.write_csv(path, {"id": ids} | {f"e{n}": column for n, column in enumerate(embeddings.T)})
    print(f"wrote {len(embeddings):,} embeddings of width {embeddings.shape[1]:,} to {path}")


def told_apart(names: list[str]) -> list[str]:
    """mlp and gcn, but 1-gcn and 2-gcn."""
    return names if len(set(names)) == len(names) else [f"{m + 1}-{name}" for m, name in enumerate(names)]


def work_line(experts: list[str], work: routing.Work) -> str:
    shares = (
        f"{name} {asked:,} ({asked / work.asked[0]:.0%})"
        for name, asked in zip(experts, work.asked, strict=True)
    )
    done = f"{work.nodes:,} nodes computed, {work.edges:,} edges read"
    if not work.counted:
        done = "not counted, since an expert reads the edges in a way of its own"
    return f"nodes asked of each expert: {', '.join(shares)}; GNN work: {done}"


def accuracies(saved: Checkpoint, graph: Graph, prediction: Prediction, rule: str | None = None) -> list[str]:
    """A line for each part that training scored, with a warning where the figure is not the recorded one."""
    lines, device = [], prediction.probabilities.device
    for part, title in (("val", "validation"), ("test", "test")):
        nodes, recorded = getattr(graph, part), saved.record[f"{part}_acc"]
        if recorded is None:  # --no-test
            continue
        if part == "val" and "leaderboard" in saved.record["details"]:  # Auto has seen these nodes' labels
            lines.append(f"validation accuracy as recorded, cross-fitted: {recorded:.2f}")
            continue
        some, y = (
            prediction.at(torch.tensor(nodes, device=device)),
            torch.tensor(graph.y[nodes], device=device),
        )
        found, firm = (runner.percent(accuracy(one, y)) for one in (some, without_chance(some)))
        if not rule and abs(found - recorded) < 0.00051:  # a record has at least three places
            recorded = found  # or 97.6048, stored as 97.605, would be rounded a second time
        lines.append(f"{title} accuracy {found:.2f} (recorded: {recorded:.2f})")
        if rule:
            lines[-1] = f"{title} accuracy {found:.2f} with --routing {rule} (recorded: {recorded:.2f})"
        elif prediction.chances is not None:
            lines[-1] += (
                f", expected under random routing; {firm:.2f} with the likeliest expert, as in the CSV"
            )
        if (metric := saved.record["settings"].get("metric", "accuracy")) != "accuracy":
            lines.append(f"{title} {metric} {runner.percent(METRICS[metric](some, y)):.2f}")
        if not rule and abs(found - recorded) > 0.005:
            cause = "the kind of device" if device.type != saved.record["device"] else "the code or a library"
            note(
                f"warning: the {title} accuracy is not the recorded one; {cause} has changed since training."
            )
    return lines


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
    which = parser.add_mutually_exclusive_group().add_argument
    which("--nodes", nargs="+", metavar="ID", help="answer for these nodes only")
    which("--nodes-file", type=Path, metavar="FILE", help="the same, from a file with one id a line")
    add("--routing", choices=routing.RULES, help="Mowst: run the GNN only for the nodes that are passed on")
    add(
        "--threshold", type=float, metavar="C", help=f"keep nodes with c above (default: {routing.THRESHOLD})"
    )
    add("--seed", type=cli.natural, metavar="R", help="of the draws of --routing sampled (default: 0)")
    own.add_flags(parser, predicting=True)
    cli.add_machine_flags(parser)
    args = parser.parse_args(argv)
    for flag, rule in (("threshold", "threshold"), ("seed", "sampled")):
        if getattr(args, flag) is not None:
            if args.routing not in (None, rule):
                raise UserError(f"--{flag} is for --routing {rule}, not {args.routing}. Leave one out.")
            args.routing = rule
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    device = cli.set_up_machine(args)
    for flag, path in {"--csv": args.csv, "--embeddings": args.embeddings}.items():
        if path:
            cli.check_output(path, flag, args, args.checkpoint, args.perturb, args.trainer, args.nodes_file)
    if args.csv and args.embeddings and args.csv.resolve() == args.embeddings.resolve():
        raise UserError(f"--csv and --embeddings both name {args.csv}. Give each a file of its own.")
    saved = checkpoints.read(args.checkpoint)
    trainer, record = checkpoints.trainer_of(saved, args.trainer), saved.record
    graph = with_saved_split(saved, load_graph(saved, args.dataset, own.options(args)))
    if args.perturb:
        graph, _ = flips.perturb(graph, args.perturb)
    elif record["perturb"]:
        note(f"training had --perturb {record['perturb'][:60]!r}; this is the graph without those flips.")

    nodes = query(graph, args)
    s = checkpoints.settings_of(saved, trainer)
    g, model = checkpoints.rebuild(saved, trainer, graph, device, args.memory)
    if trainer.code(s) != record["code"]:
        note(
            f"{Path(trainer.script).name}, or code that it imports, has changed since it trained this model."
        )
    prediction, work = ask(model, g, nodes, args)
    if not prediction.probabilities.isfinite().all():
        raise UserError(
            f"the model gives NaN on {graph.name}. Look for features far beyond those of training."
        )

    method, experts = trainer.method_name(s), told_apart(getattr(s, "names", []))
    method = " + ".join([method, *methods.additions(method, record["settings"])])
    print(f"{method} of seed {record['seed']} on {graph.name}{' (synthetic)' if graph.synthetic else ''}")
    if work:
        print(work_line(experts, work))
    if nodes is None and graph.task_hash == record["task"]:
        print(*accuracies(saved, graph, prediction, args.routing), sep="\n")
    elif nodes is None:
        print("no accuracy to compare: the nodes, features, edges or labels are not those of training")
    columns = table(graph, prediction, nodes, experts)
    if args.probabilities:
        columns |= class_columns(graph, prediction)
    if args.embeddings:
        write_embeddings(args.embeddings, model, g, columns["id"], nodes)
    if args.csv:
        csv_export.write_csv(args.csv, columns)
        print(f"wrote {len(columns['id']):,} predictions to {args.csv}")
    elif nodes is not None:
        for row in (columns, *zip(*columns.values(), strict=True)):
            print(*(printable(str(cell)) for cell in row), sep="\t")
    elif args.probabilities or not args.embeddings:
        note("the predictions are not written: add --csv FILE.")


if __name__ == "__main__":
    run_script(main)
