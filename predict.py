"""Predict every node's class with a model that a trainer saved.

    python train_mowst.py --dataset example --save model.pt
    python predict.py --checkpoint model.pt --dataset example --csv predictions.csv

The graph may have gained nodes and edges since training, and needs no labels. On the training graph itself,
the accuracy is printed beside the recorded one. docs/predict.md explains each column.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import checkpoints
import cli
import data
import flips
import runner
import runs
import sheets
from checkpoints import Checkpoint
from data import own
from data.graph import Graph, no_nodes
from data.own_arrays import ENCODING_VERSION
from errors import UserError, note, run_script
from scoring import METRICS, Prediction, accuracy

FILE_FLAGS = ("delimiter", "decimal", "text_encoding")  # they describe one file, so they do not carry over


def load_graph(saved: Checkpoint, dataset: str, given: dict[str, Any]) -> Graph:
    """With the features and classes of training. `given` are the flags for users' files."""
    if given.get("directed") and not saved.record["directed"]:
        raise UserError(
            f"{saved.path} was trained on undirected edges. Leave --directed out, or train again."
        )
    given = given | {"directed": saved.record["directed"]}
    if dataset in data.NAMES or not Path(dataset).expanduser().exists():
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
    encoding = saved.encoding or {  # a named graph's, so that it can be extended as an .npz
        "version": ENCODING_VERSION,
        "layout": "arrays",
        "features": saved.features,
        "classes": saved.class_names,
        "directed": saved.record["directed"],
    }
    try:
        graph = data.load(dataset, encoding=encoding, for_prediction=True, **given)
    except (LookupError, TypeError, AttributeError, ValueError):  # the files' own faults are UserErrors
        raise saved.damaged("its feature encoding cannot be applied") from None
    if (graph.features, list(graph.label_names)) != (saved.features, saved.class_names):
        raise saved.damaged("its feature encoding does not match its model")
    if encoding["layout"] == "arrays" and not has_old_features(saved, graph):
        note(f"warning: the first {saved.nodes:,} rows of features are not those of training. Arrays "
             "have no column names, so check the columns' meaning, order and scale.")  # fmt: skip
    return graph


def has_old_features(saved: Checkpoint, graph: Graph) -> bool:
    same = runner.hashes(graph, saved.nodes)["features"] == saved.hashes["features"]
    return same and graph.features == saved.features


def with_saved_split(saved: Checkpoint, graph: Graph) -> Graph:
    """A split drawn afresh on other nodes would put training nodes in the test set, so they get none."""
    fits = graph.nodes == saved.nodes
    train, val, test = (saved.split[part].long().numpy() if fits else no_nodes() for part in runner.PARTS)
    return replace(graph, train=train, val=val, test=test)


def without_chance(said: Prediction) -> Prediction:
    """Algorithm 1 draws the expert that answers. For one firm answer, take the likeliest expert's."""
    if said.chances is None or "expert" not in said.columns:
        return Prediction(said.probabilities, columns=said.columns, parts=said.parts)
    experts, chosen = torch.stack(list(said.parts.values())), said.columns["expert"]  # (M, N, C), (N,)
    theirs = experts[chosen, torch.arange(len(chosen), device=chosen.device)]
    return Prediction(theirs, columns=said.columns, parts=said.parts)


def table(graph: Graph, said: Prediction) -> dict[str, np.ndarray]:
    """The CSV's columns."""
    said = without_chance(said)
    probability, answer = said.probabilities.max(1)
    columns = {"id": graph.node_ids, "prediction": np.array(graph.label_names, object)[answer.cpu().numpy()]}
    for name, values in {"probability": probability, **said.columns}.items():
        if name == "expert":
            numbered = list(said.parts)  # 1-mlp, 2-gcn: the numbers stay only if two experts share a name
            bare = [one.partition("-")[2] for one in numbered]
            columns[name] = np.array(bare if len(set(bare)) == len(bare) else numbered)[values.cpu().numpy()]
        else:
            columns[name] = values.cpu().double().numpy().round(6)
    return columns


def accuracies(saved: Checkpoint, graph: Graph, said: Prediction) -> list[str]:
    """A line for each part that training scored, with a warning where the figure is not the recorded one."""
    lines, device = [], said.probabilities.device
    for part, title in (("val", "validation"), ("test", "test")):
        nodes, recorded = getattr(graph, part), saved.record[f"{part}_acc"]
        if recorded is None:  # --no-test
            continue
        some, y = said.at(torch.tensor(nodes, device=device)), torch.tensor(graph.y[nodes], device=device)
        found, firm = (100 * accuracy(one, y).item() for one in (some, without_chance(some)))
        lines.append(f"{title} accuracy {found:.2f} (recorded: {recorded:.2f})")
        if said.chances is not None:
            lines[-1] += (
                f", expected under random routing; {firm:.2f} with the likeliest expert, as in the CSV"
            )
        if (metric := saved.record["settings"].get("metric", "accuracy")) != "accuracy":
            lines.append(f"{title} {metric} {100 * METRICS[metric](some, y).item():.2f}")
        if abs(found - recorded) > 0.005:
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
    add("--perturb", default="", metavar="FLIPS", help="a CSV from attacks.py, or a name such as prognn:0.2")
    add("--trainer", type=Path, metavar="SCRIPT", help="your own copy of a trainer, if one made the model")
    own.add_flags(parser)
    cli.add_machine_flags(parser)
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    device = cli.set_up_machine(args)
    if args.csv:
        cli.check_output(args.csv, "--csv", args, args.checkpoint, args.perturb, args.trainer)
    saved = checkpoints.read(args.checkpoint)
    trainer, record = checkpoints.trainer_of(saved, args.trainer), saved.record
    graph = with_saved_split(saved, load_graph(saved, args.dataset, own.options(args)))
    if args.perturb:
        graph, _ = flips.perturb(graph, args.perturb)
    elif record["perturb"]:
        note(f"training had --perturb {record['perturb'][:60]!r}; this is the graph without those flips.")

    g, model = checkpoints.rebuild(saved, trainer, graph, device, args.memory)
    if runs.fingerprint(trainer.script) != record["code"]:
        note(
            f"{Path(trainer.script).name}, or code that it imports, has changed since it trained this model."
        )
    with torch.no_grad():
        said = model.predict(g)
    if not said.probabilities.isfinite().all():
        raise UserError(
            f"the model gives NaN on {graph.name}. Look for features far beyond those of training."
        )

    method = trainer.family.method(checkpoints.settings_of(saved, trainer))
    print(f"{method} of seed {record['seed']} on {graph.name}{' (synthetic)' * graph.synthetic}")
    if graph.task_hash == record["task"]:
        print(*accuracies(saved, graph, said), sep="\n")
    else:
        print("no accuracy to compare: the nodes, features, edges or labels are not those of training")
    if args.csv:
        sheets.write_csv(args.csv, table(graph, said))
        print(f"wrote {graph.nodes:,} predictions to {args.csv}")
    else:
        note("no file written: add --csv FILE for the predictions.")


if __name__ == "__main__":
    run_script(main)
