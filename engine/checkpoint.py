"""Writing a trained model to a file. checkpoints.py reads it back."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from data.graph import Graph, feature_matrix, hash_arrays
from engine import tensor_files
from engine.runner import PARTS, Trained
from engine.trainer import Trainer


def save(path: Path, trainer: Trainer, trained: Trained, reading: dict[str, Any]) -> None:
    """All that predict.py needs, in types that load under `weights_only` (docs/formats.md)."""
    graph = trained.graph
    content = {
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
    }
    tensor_files.save(path, "checkpoint", content)


def hashes(graph: Graph, nodes: int) -> dict[str, str]:
    """Of all edges, and of the first nodes' features, to tell what has changed since training."""
    x = feature_matrix(graph.x[:nodes])
    return {
        "edges": hash_arrays(
            graph.adj.indptr.astype(np.int64), graph.adj.indices.astype(np.int32, copy=False)
        ),
        "features": hash_arrays(*([x] if isinstance(x, np.ndarray) else [x.indptr, x.indices, x.data])),
    }
