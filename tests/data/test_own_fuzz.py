"""Whatever a user's files hold, loading gives the right graph or one line. FUZZ_EXAMPLES=5000 digs deeper."""

import csv
import gzip
import io
import json
import os
import tempfile
import unicodedata
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from own_files import BUGS, EDGES, NODES, assert_same, dense, table, write

import data
from common.errors import UserError
from data.own import read_csv
from data.own.columns import PADDING
from data.own.flags import Options

thoroughly = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 60)))
PIECES = st.sampled_from(
    [
        *",;\t|\"\n\r \0.-+#'\\=%07e",
        "NA",
        "inf",
        "nan",
        "1e999",
        "1e-320",
        "1,234",
        "1.234",
        "2024-13-45",
        "id",
    ]
    + [
        "true",
        "é",
        "\ufeff",
        "\u2028",
        "\x85",
        "\x1a",
        "²",
        "٣",
        "−",
        "9" * 30,
        "0000-01-01 25:00",
        "[1, 2]",
        "[",
        "]",
        "a;b",
        "1/2/2024",
    ]
)
CELLS = st.lists(PIECES | st.characters(codec="utf-8"), max_size=4).map("".join)


def outcome(path, **options):
    """The graph, checked, or None if it was refused properly."""
    try:
        graph = data.load(path, **options)
    except UserError as error:
        assert len(str(error).splitlines()) == 1
        assert any(name in str(error) for name in (path.name, "nodes.csv"))
        assert "cannot read" not in str(error) or path.suffix or path.name == "packed"  # a bug, caught
        assert not isinstance(error.__context__, BUGS)
        return None
    graph.adj.check_format(full_check=True)
    assert graph.x.shape[0] == graph.nodes == len(graph.y) == len(set(graph.node_ids)) and graph.features
    assert np.isfinite(dense(graph.x)).all() and graph.y.min() >= -1 and graph.y.max() < graph.classes
    nodes = np.concatenate([graph.train, graph.val, graph.test])
    assert len(set(nodes)) == len(nodes) and (graph.y[nodes] >= 0).all()
    encoding = json.loads(json.dumps(graph.encoding, allow_nan=False))
    assert_same(data.load(path, **options | {"encoding": encoding}), graph)
    return graph


def damaged(content, draws):
    for _ in range(draws.draw(st.integers(1, 3))):
        start = draws.draw(st.integers(0, len(content)))
        removed = draws.draw(st.sampled_from([0, 0, 1, 1, 3, 10, 10**6]))
        inserted = draws.draw(PIECES.map(str.encode) | st.binary(max_size=2))
        content = content[:start] + inserted + content[start + removed :]
    return content


@thoroughly
@given(st.sampled_from(["nodes", "edges"]), st.sampled_from(["plain", "plain", "wide", "packed"]), st.data())
def test_damaged_tables(file, form, draws):
    content = {"nodes": NODES, "edges": EDGES}[file].encode("utf-16" if form == "wide" else "utf-8")
    content = damaged(gzip.compress(content, mtime=0) if form == "packed" else content, draws)
    with tempfile.TemporaryDirectory() as scratch:
        folder = write(Path(scratch, form))
        encoding = data.load(folder).encoding
        outcome(write(folder, **{file: content}))
        outcome(folder, encoding=encoding, for_prediction=True)


@thoroughly
@given(st.sampled_from(["label", "split", "a"]), st.lists(CELLS, min_size=1, max_size=3), st.data())
def test_any_cells_in_a_column(column, values, draws):
    cells = ['"' + values[row % len(values)].replace('"', '""') + '"' for row in range(7)]
    flags = [{}, {"decimal": "comma"}, {"categorical": [column]}, {"scaling": "none"}, {"missing": values}]
    with tempfile.TemporaryDirectory() as scratch:
        outcome(write(Path(scratch, "graph"), table(**{column: cells})), **draws.draw(st.sampled_from(flags)))


@thoroughly
@given(st.sampled_from([np.savez, np.savez_compressed]), st.data())
def test_damaged_npz(save, draws):
    save(file := io.BytesIO(), node_features=np.eye(8), node_labels=np.arange(8) % 2, edges=[[0, 1], [2, 5]])
    content = bytearray(file.getvalue())
    sound = bytes(content)
    for _ in range(draws.draw(st.integers(1, 3))):
        content[draws.draw(st.integers(0, len(content) - 1))] = draws.draw(st.integers(0, 255))
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "graph.npz")).write_bytes(sound)
        expected = data.load(path)
        assert expected.edges == 2 and np.array_equal(dense(expected.x), np.eye(8))
        path.write_bytes(content)
        if graph := outcome(path):  # the damage hit a date or a spare field, or hid the features
            assert_same(graph, expected)


def clean(text):
    return unicodedata.normalize(
        "NFC", text.replace("\0", "").replace("\r\n", "\n").replace("\r", "\n")
    ).strip(PADDING)


@thoroughly
@given(
    ids=st.lists(CELLS.map(clean).filter(bool), min_size=6, max_size=6, unique=True),
    values=st.lists(st.floats(-1e9, 1e9, width=32), min_size=5, max_size=5),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    line_end=st.sampled_from(["\n", "\r\n"]),
    codec=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    mark=st.sampled_from(".,"),
)
def test_any_ids_and_numbers_in_any_dialect(ids, values, delimiter, quoting, line_end, codec, mark):
    def saved(rows):
        csv.writer(
            out := io.StringIO(), delimiter=delimiter, quoting=quoting, lineterminator=line_end
        ).writerows(rows)
        return out.getvalue().encode(codec)

    values = [*values, 2.0**-11]
    numbers = [repr(value).replace(".", mark) for value in values]
    nodes = saved([("label", "n", "id"), *zip("ababab", numbers, ids, strict=True)])
    edges = saved([("source", "target"), *zip(ids, ids[1:], strict=False)])
    with tempfile.TemporaryDirectory() as scratch:
        graph = data.load(write(Path(scratch), nodes, edges), scaling="none", directed=True)
    assert graph.ids.tolist() == ids and dense(graph.x)[:, 0].tolist() == values
    np.testing.assert_array_equal(graph.adj.toarray(), np.eye(6, k=-1))


@thoroughly
@given(st.lists(st.sampled_from([*'a,,,"\n\n ', '""', "\\", "b,c\n"]), max_size=14).map("".join))
def test_cells_and_lines_are_those_of_the_csv_module(body):
    reader, expected, line = csv.reader(io.StringIO(body), skipinitialspace=True, strict=True), [], 2
    try:
        for row in reader:
            cells = [cell.strip(PADDING) for cell in row]
            if any(cells):
                expected.append((line, *cells[:2]) if len(cells) > 1 and not any(cells[2:]) else None)
            line = reader.line_num + 2
    except csv.Error:
        expected.append(None)
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "table.csv")).write_text("x,y\n" + body, "utf-8")
        try:
            x, y = read_csv.read_nodes(path, "y", Options(id_column="x")).columns
        except UserError:
            assert None in expected or '""' in body  # a surplus cell is refused if quoted, though empty
        else:
            assert list(zip(x.lines, x.cells.to_pylist(), y.cells.to_pylist(), strict=True)) == expected
