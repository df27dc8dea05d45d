"""Whatever a file holds, its reader returns a sound graph or one line that names the file."""

import io
import json
import os
import pickle
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from loopback import place, saved, zipped
from own_files import BUGS
from test_data_paper import EDGES, MAKERS, SPLITS, SYMMETRIC, N, X, Y, csv, split_file

from common.errors import UserError
from data import fetch, linkx, npz, own, prognn, reading
from data.catalogue import GRAPHS

thoroughly = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 20)))


def parts_of(matrix, prefix):
    matrix = sp.csr_array(matrix)
    return {prefix + part: np.array(getattr(matrix, part)) for part in ("data", "indices", "indptr", "shape")}


def as_npz(arrays):
    return {"graph.npz": saved(np.savez, **arrays)}


def as_mat(arrays):
    return {"graph.mat": saved(scipy.io.savemat, arrays), "splits.npy": split_file()}


def as_own(path):
    graph = own.load(path, for_prediction=True)
    return graph, [(graph.train, graph.val, graph.test)] if len(graph.train) else []


def named(name):
    return dict(zip(GRAPHS[name].files, MAKERS[name]()[0], strict=True))


MASKS = {
    f"{key}_masks": np.isin(np.arange(N), nodes)[None]
    for key, nodes in zip(("train", "val", "test"), SPLITS[0].values(), strict=True)
}
BENCHMARK = {
    **parts_of(SYMMETRIC, "adj_"),
    **parts_of(X, "attr_"),
    "labels": Y,
    "class_names": np.array(["a", "b"]),
}
HETEROPHILOUS = {"node_features": X, "node_labels": Y, "edges": EDGES, **MASKS}
TABLES = {"raw/edge": EDGES, "raw/node-feat": X, "raw/node-label": Y, "raw/num-node-list": [N]}
TABLES |= {f"split/time/{part}": nodes for part, nodes in SPLITS[0].items()}
PROGNN = {
    f"idx_{key}": nodes.tolist()
    for key, nodes in zip(("train", "val", "test"), SPLITS[0].values(), strict=True)
}
TWITCH_DE = {
    "edges.csv": csv(EDGES, "from,to\n").encode(),
    "features.json": json.dumps({node: [node, 7] for node in range(N)}).encode(),
    "target.csv": csv([(90 + n, str(n % 2 == 1), n) for n in range(N)], "id,mature,new_id\n").encode(),
}

ARRAYS = {  # a reader, how its arrays are stored, and sound arrays
    "own gnn-benchmark": (as_own, as_npz, BENCHMARK),
    "own heterophilous": (as_own, as_npz, HETEROPHILOUS),
    "pokec": (linkx.read_pokec, as_mat, {"edge_index": EDGES.T, "node_feat": X, "label": Y}),
    "facebook": (linkx.read_facebook, as_mat, {"A": SYMMETRIC, "local_info": np.tile(Y[:, None] + 1, 7)}),
}
FILES = {  # a reader, and sound files
    "gnn-benchmark": (npz.read_gnn_benchmark, as_npz(BENCHMARK)),
    "heterophilous": (npz.read_heterophilous, as_npz(HETEROPHILOUS)),
    "prognn": (prognn.read_component, {"splits.json": json.dumps(PROGNN).encode(), **as_npz(BENCHMARK)}),
    "twitch-de": (linkx.read_twitch, TWITCH_DE),
    "ogb-folder": (
        lambda first, *_: as_own(first.parent.parent),
        {f"{stem}.csv": csv(rows).encode() for stem, rows in TABLES.items()},
    ),
    **{name: (GRAPHS[name].read, named(name)) for name in MAKERS if name != "ogbn-products"},
}


def outcome(read, files):
    """The graph, checked, or None if the files were refused properly."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        paths = [place(Path(folder, name), content) for name, content in files.items()]
        for name, path in zip(files, paths, strict=True):
            fetch.why_invalid(name, path, thorough=True)  # must not raise
        try:
            graph, shipped = read(*paths)
        except UserError as error:
            assert folder in str(error) and "\n" not in str(error)
            assert not isinstance(error.__context__, BUGS)  # `reading` turns any exception into a refusal
            return None
    graph.adj.check_format(full_check=True)
    x = sp.csr_array(graph.x)
    assert x.shape[0] == len(graph.y) == graph.nodes and x.dtype == np.float32 and np.isfinite(x.data).all()
    assert set(graph.y) - {-1} == set(range(graph.classes)) and len(graph.label_names) == graph.classes >= 2
    assert not (graph.adj != graph.adj.T).nnz and not graph.adj.diagonal().any()
    for nodes in map(np.concatenate, shipped):
        assert len(set(nodes)) == len(nodes) and nodes.min() >= 0 and (graph.y[nodes] >= 0).all()
    return graph


@pytest.mark.parametrize("name", FILES)
def test_the_undamaged_files_are_read(name):
    np.testing.assert_array_equal(outcome(*FILES[name]).adj.toarray(), SYMMETRIC)


@pytest.mark.parametrize("name", FILES)
@thoroughly
@given(draws=st.data())
def test_damaged_bytes(name, draws):
    read, files = FILES[name]
    file = draws.draw(st.sampled_from(list(files)))
    start = draws.draw(st.integers(0, len(files[file])))
    removed = draws.draw(st.sampled_from([0, 1, 2, 10**6]))
    inserted = draws.draw(
        st.binary(max_size=2) | st.sampled_from([b"-1", b"\n", b",", b"nan", b"1e99", b'"'])
    )
    outcome(read, files | {file: files[file][:start] + inserted + files[file][start + removed :]})


@pytest.mark.parametrize("name", ARRAYS)
@thoroughly
@given(draws=st.data())
def test_wrong_arrays(name, draws):
    read, store, sound = ARRAYS[name]
    arrays = dict(sound)
    key = draws.draw(st.sampled_from(list(arrays)))
    old = arrays.pop(key)
    kind = draws.draw(st.sampled_from(["missing", "one value", "another array"]))
    if kind == "one value":
        value = np.array(
            draws.draw(st.sampled_from([-1, -7, 0, N, 2**31, 2**62, 0.5, np.nan, np.inf, 1e300]))
        )
        spot = np.arange(old.size).reshape(old.shape) == draws.draw(st.integers(0, old.size - 1))
        arrays[key] = np.where(spot, value.astype(str) if old.dtype.kind == "U" else value, old)
    elif kind == "another array":
        dtypes = st.sampled_from(["?", "i1", "u1", ">i4", "u8", "f4", "f8", "c8"])
        arrays[key] = draws.draw(
            npst.arrays(dtypes, st.just(old.shape) | npst.array_shapes(min_dims=0, min_side=0))
        )
    outcome(read, store(arrays))


def test_a_matlab_file_that_crashes_scipy_is_refused(tmp_path):
    whole = saved(scipy.io.savemat, {"A": np.eye(3)})
    spot = whole.index(np.eye(3).tobytes()) - 8  # the type of the numbers, which SciPy looks up unchecked
    for kind in (0, 8, 200):
        path = place(tmp_path / "graph.mat", whole[:spot] + bytes([kind]) + whole[spot + 1 :])
        with pytest.raises(UserError, match="cannot read"):
            own.load(path)


class Runs:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


def test_a_pickle_cannot_run_code(tmp_path):
    payload = np.array([Runs(tmp_path / "ran")])
    with pytest.raises(pickle.UnpicklingError, match="only arrays are unpickled"):
        reading.unpickle(io.BytesIO(pickle.dumps(payload, protocol=3)))
    assert (
        outcome(linkx.read_pokec, as_mat(ARRAYS["pokec"][2]) | {"splits.npy": saved(np.save, payload)})
        is None
    )
    assert outcome(npz.read_gnn_benchmark, as_npz(BENCHMARK | {"labels": payload})) is None
    assert not (tmp_path / "ran").exists()


def test_a_pickle_with_a_damaged_length():
    with pytest.raises(pickle.UnpicklingError):
        reading.unpickle(io.BytesIO(pickle.BINBYTES8 + (2**62).to_bytes(8, "little")))


def test_twitch_gamer_rows_out_of_order_are_refused():
    users = "mature,numeric_id\n0,1\n1,0\n"
    bundle = zipped({"large_twitch_features.csv": users, "large_twitch_edges.csv": "a,b\n0,1\n"})
    with tempfile.TemporaryDirectory() as folder, pytest.raises(UserError, match="order of numeric_id"):
        linkx.read_twitch_gamer(place(Path(folder, "users.zip"), bundle), Path(folder))
