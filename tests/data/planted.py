"""A graph of 120 nodes whose features give the class, to be saved in every format."""

import numpy as np
import pandas as pd

N = 120
RNG = np.random.default_rng(0)
Y = RNG.permutation(N) % 3
X = (RNG.normal(size=(N, 3)) + 3 * np.eye(3)[Y]).round(3)
EDGES = np.array([(n, (n + step) % N) for n in range(N) for step in (7, 1)])
PART = RNG.permutation(np.repeat([0, 1, 2], [30, 30, 60]))
MASKS = {f"{name}_mask": number == PART for number, name in enumerate(("train", "val", "test"))}


def frame(**columns):
    columns = {"id": range(N), "label": Y, "f0": X[:, 0], "f1": X[:, 1], "f2": X[:, 2]} | columns
    return pd.DataFrame({name: cells for name, cells in columns.items() if cells is not None})
