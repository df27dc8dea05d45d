"""What could be read in two ways is refused, and following the refusal's advice gives the right graph."""

import argparse
import re
import shlex
from itertools import cycle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from own_files import refusal
from planted import EDGES, PART, N, X, Y, frame

import data
from data import own

ROWS = np.arange(N)
STAR = np.column_stack([ROWS[1:] * 0, ROWS[1:]])
BIPARTITE = np.column_stack([ROWS[3:], ROWS[3:] % 3])
ALIKE = np.argwhere(Y[1:-1, None] == Y[1:-1])[::7] + 1  # inside classes, and not to the first or last node
KINDS = np.arange(len(EDGES)) % 4
DAYS = pd.to_datetime({"year": 2020, "month": ROWS % 12 + 1, "day": ROWS % 5 + 1})
NAMES = [f"n{node // 2 if node < 20 else node}" for node in ROWS]


def listed(edges=EDGES, header="source,target\n", row="{},{}\n", third=KINDS):
    return header + "".join(row.format(*edge, more) for edge, more in zip(edges, cycle(third)))


def nodes(rename=(), sep=",", **columns):
    return frame(**columns).rename(columns=dict(rename)).to_csv(index=False, sep=sep)


# The advice, as the refusal gives it; the files that differ from plain ones; and those of the right graph.
CASES = [
    ("--node-tables nodes.csv", {"nodes.parquet": ""}, {}),
    ("--edge-table edges.csv", {"edges.txt": ""}, {}),
    ("--id-column key", {"nodes.csv": nodes(id=[f"n{node}" for node in ROWS], key=ROWS)}, {}),
    (
        "--label-column verdict",
        {"nodes.csv": nodes({"id": "~id", "label": "verdict", "k": "~label"}, k="user")},
        {},
    ),
    ("--source-column a --target-column b", {"edges.csv": listed(header="k,a,b\n", row="{2},{0},{1}\n")}, {}),
    ("--source-column 1 --target-column 3", {"edges.csv": listed(header="", row="{0}\t{2}\t{1}\n")}, {}),
    ("--weight-column none", {"edges.csv": listed(header="", row="{} {} {}\n")}, {}),
    (
        "--weight-column 3",
        {"edges.csv": listed(header="", row="{} {} {}\n")},
        {"edges.csv": listed(EDGES[KINDS > 0])},
    ),
    ("--weight-column none", {"edges.csv": listed(header="source,target,weight\n", row="{},{},x{}\n")}, {}),
    ("--negative-edges keep", {"edges.csv": listed(header="source,target,weight\n", row="{},{},-1\n")}, {}),
    (
        "--negative-edges drop",
        {"edges.csv": listed(header="source,target,weight\n", row="{},{},{}\n", third=2 * KINDS - 1)},
        {"edges.csv": listed(EDGES[KINDS > 0])},
    ),
    ("--edge-header yes", {"edges.csv": listed(EDGES[2:], "0,1\n")}, {"edges.csv": listed(EDGES[2:])}),
    ("--edge-header no", {"edges.csv": listed(EDGES[1:], "")}, {"edges.csv": listed(EDGES[1:])}),
    ("--count-from 1", {"edges.csv": listed(EDGES + 1)}, {}),
    ("--count-from 1", {"edges.csv": listed(ALIKE + 1)}, {"edges.csv": listed(ALIKE)}),
    (
        "--count-from 0",
        {"nodes.csv": nodes(id=ROWS + 1), "edges.csv": listed(ALIKE)},
        {"edges.csv": listed(ALIKE)},
    ),
    (
        "--count-from 1",
        {"nodes.csv": nodes(id=None), "edges.csv": listed(ALIKE + 1)},
        {"edges.csv": listed(ALIKE)},
    ),
    ("--count-from 0", {"nodes.csv": nodes(id=ROWS + 1)}, {}),
    ("--count-from 0", {"nodes.csv": nodes(id=[f"n{node}" for node in ROWS])}, {}),
    ("--unknown-nodes drop", {"edges.csv": listed() + "5,999\n"}, {}),
    (
        "--unknown-nodes add",
        {"edges.csv": listed() + "5,999\n"},
        {"nodes.csv": nodes() + "999,,,,\n", "edges.csv": listed() + "5,999\n"},
    ),
    (
        "--unlabelled unknown",
        {"nodes.csv": nodes(label=np.where(ROWS % 4, Y, "unknown"))},
        {"nodes.csv": nodes(label=np.where(ROWS % 4, Y, ""))},
    ),
    ("--categorical label", {"nodes.csv": nodes(label=np.array(["EU", "MX", "NA"])[Y])}, {}),
    ("--categorical g", {"nodes.csv": nodes(g=["A", "a"] * 60)}, {"nodes.csv": nodes(g=["a", "b"] * 60)}),
    ("--drop row", {"nodes.csv": nodes(row=ROWS * ROWS)}, {}),
    ("--drop name", {"nodes.csv": nodes(name=NAMES)}, {}),
    ("--keep rank", {"nodes.csv": nodes(rank=ROWS)}, {"nodes.csv": nodes(rank=ROWS + 0.5)}),
    ("--drop g", {"nodes.csv": nodes(g=["1.5", *["0.5 2.5"] * 60, *["1.5 3.5"] * 59])}, {}),
    ("--drop code", {"nodes.csv": nodes(code=Y)}, {}),
    ("--missing lots", {"nodes.csv": nodes(g=["lots", *X[1:, 0]])}, {"nodes.csv": nodes(g=["", *X[1:, 0]])}),
    ("--missing inf", {"nodes.csv": nodes(g=["inf", *X[1:, 0]])}, {"nodes.csv": nodes(g=["", *X[1:, 0]])}),
    (
        "--decimal point",
        {"nodes.csv": nodes(sep=";", f0=None, f1=None, f2=[f"{n}.125" for n in ROWS + 1])},
        {"nodes.csv": nodes(f0=None, f1=None, f2=ROWS + 1.125)},
    ),
    (
        "--date-order day-first",
        {"nodes.csv": nodes(g=DAYS.dt.strftime("%d/%m/%Y"))},
        {"nodes.csv": nodes(g=DAYS)},
    ),
    (
        "--date-order month-first",
        {"nodes.csv": nodes(g=DAYS.dt.strftime("%m/%d/%Y"))},
        {"nodes.csv": nodes(g=DAYS)},
    ),
    ("--text-encoding shift_jis", {"nodes.csv": nodes(g="、").encode("shift_jis")}, {}),
    ("--split stratified", {"nodes.csv": nodes(split=np.where(PART, "train", "val"))}, {}),
]
YOUR_CHOICE = (
    r"--(node-tables|edge-table|label-column|source-column a|text-encoding)"  # the user has the name
)


def folder_of(path, files):
    path.mkdir()
    for name, content in ({"nodes.csv": nodes(), "edges.csv": listed()} | files).items():
        (path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def parsed(advice):
    own.add_flags(parser := argparse.ArgumentParser(allow_abbrev=False))
    parser.add_argument("--split")
    args = parser.parse_args(shlex.split(advice))
    return own.options(args) | {"split": args.split}


@pytest.mark.parametrize("advice, files, right", CASES, ids=[case[0] for case in CASES])
def test_the_advice_gives_the_right_graph(tmp_path, advice, files, right):
    message = refusal(folder := folder_of(tmp_path / "in", files))
    assert (advice.split()[0] if re.match(YOUR_CHOICE, advice) else advice) in message
    assert (
        data.load(folder, **parsed(advice)).task_hash
        == data.load(folder_of(tmp_path / "right", right)).task_hash
    )


def test_the_advice_on_an_extra_column_gives_the_graph_of_training(tmp_path):
    trained = data.load(folder_of(tmp_path / "old", {}))
    folder = folder_of(tmp_path / "new", {"nodes.csv": nodes(more=X[::-1, 0])})
    assert "Say --drop more" in refusal(folder, encoding=trained.encoding)
    assert data.load(folder, encoding=trained.encoding, drop="more").task_hash == trained.task_hash


def test_every_flag_that_a_refusal_advises_is_followed_by_a_test():
    source = "".join(path.read_text("utf-8") for path in Path(own.__file__).parent.glob("*.py"))
    advised = {*re.findall(r"(?:ay|with|or|another) (--[a-z-]+)", source)}
    elsewhere = {"--trust-edges", "--trust-columns"}  # below, and in test_own_kinds.py
    assert advised - {word for case in CASES for word in case[0].split()} == elsewhere


@pytest.mark.parametrize(
    "edges, cause",
    [
        (EDGES[:20], "103 of the 120 nodes have no edge"),
        (STAR, "100% of the edges"),
        (BIPARTITE, "one of 3 nodes"),
    ],
)
def test_edges_that_look_misread_need_the_flag_in_any_format(tmp_path, edges, cause):
    np.savez(tmp_path / "g.npz", x=X, y=Y, edges=edges)
    for path in (folder_of(tmp_path / "in", {"edges.csv": listed(edges)}), tmp_path / "g.npz"):
        assert re.search(f"{cause}.*--trust-edges", refusal(path))
        graph = data.load(path, trust_edges=True)
        assert graph.edges == len(edges) == data.load(path, encoding=graph.encoding).edges


def test_unknown_nodes_does_not_hide_a_shift(tmp_path):
    np.savez(tmp_path / "g.npz", x=X, y=Y, edge_index=EDGES.T + 1)
    for path in (folder_of(tmp_path / "in", {"edges.csv": listed(EDGES + 1)}), tmp_path / "g.npz"):
        message = refusal(path, unknown_nodes="drop")
        assert "shifted by one. Say --count-from 1" in message and "--unknown-nodes" not in message
        assert data.load(path, count_from=1).content_hash == own.from_arrays(X, EDGES, Y).content_hash
        assert data.load(path, unknown_nodes="drop", trust_edges=True).edges == len(EDGES) - 4
    shuffled = folder_of(
        tmp_path / "shuffled", {"nodes.csv": nodes(id=ROWS[::-1]), "edges.csv": listed(EDGES + 1)}
    )
    assert "Subtract 1 from each" in refusal(shuffled)


def test_a_shift_that_names_no_unknown_node_shows_in_the_training_labels(tmp_path):
    np.savez(path := tmp_path / "g.npz", x=X, y=Y, edge_index=ALIKE.T + 1)
    assert "only when shifted by one. Say --count-from 1" in refusal(path)
    assert data.load(path, count_from=1).content_hash == own.from_arrays(X, ALIKE, Y).content_hash
    assert data.load(path, trust_edges=True).degree[1] == 0
    across = np.argwhere(Y[1:-1, None] != Y[1:-1])[::7] + 1  # heterophily is no sign of a shift
    assert own.from_arrays(X, across, Y).degree[0] == 0
    shifted_but_for_training = np.where(PART == 0, Y, np.roll(Y, -1))
    own.from_arrays(X, ALIKE, shifted_but_for_training, train=PART == 0, val=PART == 1, test=PART == 2)


def test_a_third_column_that_names_nodes_is_not_taken_for_weights(tmp_path):
    edges = listed(header="", row="{} {} {}\n", third=ROWS[1:])
    message = refusal(folder := folder_of(tmp_path / "in", {"edges.csv": edges}))
    assert re.search("lists a node's neighbours.*or --source-column 1 --target-column 2", message)
    graph = data.load(folder, **parsed("--source-column 1 --target-column 2"))
    assert graph.content_hash == own.from_arrays(X, EDGES, Y).content_hash


@pytest.mark.parametrize(
    "files, cause",
    [
        (
            {"edges.csv": "\n".join(",".join(map(str, row)) for row in np.eye(N, k=5, dtype=int))},
            "adjacency matrix",
        ),
        ({"edges.csv": pd.DataFrame(np.eye(N, k=5)).to_csv()}, "adjacency matrix"),
        ({"edges.csv": pd.DataFrame(EDGES.T).to_csv(header=False, index=False)}, "an edge_index"),
        (
            {"nodes.csv": "".join(f"{node} {Y[node]}\n" for node in ROWS)},
            "has no header. Add one, such as 'id label'",
        ),
        (
            {
                "nodes.csv": "".join(f"n{node},c{Y[node]}\n" for node in ROWS),
                "edges.csv": listed(row="n{},n{}\n"),
            },
            "taken for a header",
        ),
        ({"edges.csv": listed(row="{}.0,{}\n")}, "Write them alike"),
    ],
)
def test_no_flag_is_advised_where_it_would_give_a_wrong_graph(tmp_path, files, cause):
    message = refusal(folder_of(tmp_path / "in", files))
    assert cause in message and "--" not in message.removeprefix(str(tmp_path))
