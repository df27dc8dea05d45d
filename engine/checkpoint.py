"""Writing a trained model to a file. checkpoints.py reads it back."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common.files import digest, write_text
from data.graph import Graph, adjacency, feature_matrix, hash_arrays
from engine import tensor_files
from engine.inputs import Inputs
from engine.runner import PARTS, Trained
from engine.trainer import Trainer
from predictions.thresholds import Thresholds

IDS = ".ids.json"  # ends the name of the file beside a checkpoint that lists the nodes' ids, in order


def save(path: Path, trainer: Trainer, trained: Trained, reading: dict[str, Any]) -> str:
    """Write all that predict.py needs (docs/formats.md), and return what the user should know of it.

    The ids go into a file of their own, so that the checkpoint can be shared without them.
    """
    graph = trained.graph
    content: dict[str, Any] = {
        "trainer": trainer.name,
        "weights": {name: value.cpu() for name, value in trained.model.state_dict().items()},
        "nodes": graph.nodes,
        "features": graph.features,
        "class_names": list(graph.label_names),
        "hashes": hashes(graph, graph.nodes),
        "split": {part: torch.tensor(getattr(graph, part), dtype=torch.int32) for part in PARTS},
        "encoding": graph.encoding,
        "reading": reading,
        "record": trained.record,
        "thresholds": {name: torch.tensor(array) for name, array in vars(thresholds_of(trained)).items()},
    }
    remarks = [trainer.saved_note(trained.model)]
    if graph.ids is not None:
        content["hashes"]["ids"] = digest(graph.ids.tolist())
        write_text(Path(f"{path}{IDS}"), json.dumps(graph.ids.tolist()))
        remarks.append(f"{path.name}{IDS}, beside it, lists your node ids, to tell old rows from new.")
    tensor_files.save(path, "checkpoint", content)
    return " ".join(filter(None, remarks))


@torch.no_grad()
def thresholds_of(trained: Trained) -> Thresholds:
    """From the validation answers that the record scored, which no fit to those nodes' labels has made."""
    answers = trained.model.eval().assess(trained.g).at(trained.g.val).on_host()
    return Thresholds.fit(answers, trained.graph.y[trained.graph.val])


def hashes(graph: Graph, nodes: int) -> dict[str, str]:
    """Of all edges, and of the first nodes' features, to tell what has changed since training."""
    x = feature_matrix(graph.x[:nodes])
    return {
        "edges": hash_arrays(
            graph.adj.indptr.astype(np.int64), graph.adj.indices.astype(np.int32, copy=False)
        ),
        "features": hash_arrays(*([x] if isinstance(x, np.ndarray) else [x.indptr, x.indices, x.data])),
    }


def is_tied(trainer: Trainer, g: Inputs, s: Any) -> bool:
    """Do the weights belong to edges or nodes? Then they take other shapes on a graph of two nodes."""
    first, second = np.array([0]), np.array([1])
    x, y = np.ones((2, g.features), np.float32), np.zeros(2, np.int64)
    pair = Inputs(Graph("pair", x, adjacency(first, second, 2), y, g.classes, first, second))
    here, there = (trainer.build(inputs, s).state_dict().values() for inputs in (g, pair))
    return [weight.shape for weight in here] != [weight.shape for weight in there]
