"""Cora, Citeseer and Pubmed as Yang et al. (2016) released them: Python 2 pickles and a test index."""

from pathlib import Path

import numpy as np
import scipy.sparse as sp

from data.graph import UNLABELLED
from data.reading import Parsed, assemble, reading, unpickle

PICKLED = ("allx", "ally", "tx", "ty", "y", "graph")
VALIDATION_NODES = 500


def files(name: str) -> tuple[str, ...]:
    return tuple(f"planetoid/ind.{name}.{part}" for part in (*PICKLED, "test.index"))


def read(*paths: Path) -> Parsed:
    """The graph and its public split, from paths in the order of `files`."""
    contents = []
    for path in paths[:-1]:
        with reading(path), path.open("rb") as file:
            contents.append(unpickle(file))
    allx, ally, tx, ty, train_y, neighbours = contents

    with reading(paths[-1]):
        test = np.loadtxt(paths[-1], dtype=np.int64)  # unsorted: row j of tx and ty is node test[j]
        node_of_row = np.concatenate([np.arange(len(ally)), test])
        nodes = node_of_row.max() + 1  # 15 of Citeseer's nodes have no row: no features, and no label
        rows = sp.vstack([allx, tx]).tocoo()
        x = sp.csr_array((rows.data, (node_of_row[rows.row], rows.col)), shape=(nodes, rows.shape[1]))
        y = np.full(nodes, UNLABELLED)
        y[node_of_row] = np.vstack([ally, ty]).argmax(1)

        edges = np.array([(node, other) for node, others in neighbours.items() for other in others]).T
        train = np.arange(len(train_y))
        val = len(train) + np.arange(VALIDATION_NODES)
        return assemble(paths[0].name.split(".")[1], x, edges, y, [(train, val, test)])
