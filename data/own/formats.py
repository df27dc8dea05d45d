"""Every format and Python object as a table of nodes and a table of edges.

Typed values become text, so that all tables are read by the same rules.
"""

import io
import re
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.errors import UserError
from data.own import array_files, arrays, ids, read_csv
from data.own.columns import PADDING, Table, fold, table_of
from data.own.edges import end_names
from data.own.files import all_in
from data.own.flags import Options
from data.own.limits import bounded_blocks, check_unpacked, within
from data.reading import reading

PYG_KEYS = "x edge_index adj_t edge_weight y train_mask val_mask valid_mask test_mask"
HEX_FLOAT = rb"\b0x[\da-f.]+p[-+]\d+"


def read(path: Path, kind: str, parts: list[Path], options: Options) -> tuple[Table, Table]:
    """The graph at `path`, whose format and parts `files.find` gave."""
    if kind == "tables":
        nodes = ids.joined([read_table(part, None, options) for part in parts[:-1]], options)
        return nodes, read_table(parts[-1], nodes, options)
    with reading(path):
        if kind in ("graphml", "gml", "gexf"):
            return read_graph_file(path, kind)
        return arrays.tables(array_files.read(path, kind, parts), path)


def read_table(path: Path, nodes: Table | None, options: Options) -> Table:
    """A table of nodes, or that of the edges between `nodes`."""
    if path.suffix.lower() == ".parquet":
        return read_parquet(path, "edges" if nodes else "nodes")
    if path.suffix.lower() == ".content":
        return read_csv.read_content(path, options)
    if not nodes:
        return read_csv.read_nodes(path, options.label_column or "label", options)
    if not next(bounded_blocks(path), b"").startswith(b"%%MatrixMarket"):
        return read_csv.read_edges(path, nodes, options)
    from scipy.io import mmread  # slow to import

    with reading(path):
        matrix = mmread(io.BytesIO(b"".join(bounded_blocks(path))), spmatrix=False)
        return arrays.matrix_table(matrix, nodes.rows, path)


# Parquet and DataFrames.


def read_parquet(path: Path, rows: str) -> Table:
    import pyarrow.parquet

    with reading(path):
        for file in all_in([path]):
            about = pyarrow.parquet.read_metadata(file)
            within(about.num_rows, rows, path)
            size = sum(about.row_group(group).total_byte_size for group in range(about.num_row_groups))
            check_unpacked(max(size, about.num_rows * about.num_columns), file.stat().st_size, file)
        return from_arrow(pyarrow.parquet.read_table(path), path)


def from_arrow(table: pa.Table, path: Path, unit: str = "row") -> Table:
    """An index of pandas becomes the first column, unless it only counts the rows."""
    for index in (table.schema.pandas_metadata or {}).get("index_columns", []):
        if isinstance(index, str):
            table = table.select([index, *(name for name in table.column_names if name != index)])
        elif index["name"] or (index["start"], index["step"]) != (0, 1):  # pandas stores no range's values
            numbers = index["start"] + index["step"] * np.arange(len(table))
            table = table.add_column(0, index["name"] or "", pa.array(numbers))
    columns, notes = {}, []
    batches = table.to_batches(max_chunksize=1 << 15)  # text of over 2 GB does not fit one array
    for name in table.column_names:
        try:
            columns[name] = pa.chunked_array([as_text(batch[name]) for batch in batches], pa.string())
        except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
            notes.append(f"left out, as neither numbers, text nor lists of them: {name[:40]!r}")
    if not columns:
        raise ValueError("it has no column of numbers or text")
    return table_of(path, columns, unit, notes=notes)


def as_text(values: pa.Array) -> pa.Array:
    if pa.types.is_timestamp(values.type):
        values = values.cast(pa.timestamp("us"), safe=False)
    if pa.types.is_float64(values.type):
        with suppress(pa.ArrowInvalid):  # ids stored as floats would be written as 1.0000000001e+10
            values = values.cast(pa.int64())
    if hasattr(values.type, "value_field"):  # any kind of list
        lists = values.cast(pa.list_(pa.string()))
        items = pc.replace_substring(lists.values, ",", " ").fill_null("nan")
        joined = pc.binary_join(pa.ListArray.from_arrays(lists.offsets, items), ",")
        values = pc.binary_join_element_wise("[", pc.if_else(lists.is_valid(), joined, None), "]", "")
    return pc.utf8_trim(pc.utf8_normalize(values.cast(pa.string()), "NFC"), PADDING).fill_null("")


# NetworkX, and the files that it reads.


def read_graph_file(path: Path, kind: str) -> tuple[Table, Table]:
    import networkx as nx  # slow to import

    content = b"".join(bounded_blocks(path))
    if kind == "gml":
        graph = nx.parse_gml(content.decode("utf-8-sig"), label=None)
        names = nx.get_node_attributes(graph, "label")
        are_ids = len(set(names.values())) == len(graph)  # as a rule; otherwise they may be classes
        return from_networkx(nx.relabel_nodes(graph, names) if are_ids else graph, path)
    if kind == "gexf":
        graph = nx.read_gexf(io.BytesIO(content))
    else:  # graph-tool writes types of its own, and floats in hexadecimal
        content = re.sub(rb'attr\.type="(vector_\w+|short)"', b'attr.type="string"', content)
        content = re.sub(HEX_FLOAT, lambda match: b"%r" % float.fromhex(match[0].decode()), content)
        graph = nx.read_graphml(io.BytesIO(content), force_multigraph=True)
    # NetworkX adds any node that an edge names. Here that is for --unknown-nodes to decide.
    listed = {node.get("id") for node in ElementTree.fromstring(content).iterfind(".//{*}node")}
    return from_networkx(graph, path, unlisted=set(graph) - listed)


def from_networkx(graph: Any, path: Path, unlisted: Container = ()) -> tuple[Table, Table]:
    def table(keys: dict[str, list], records: list[dict], unit: str) -> Table:
        defaults = graph.graph.get(f"{unit}_default", {})
        columns = {name: list(map(cell, values)) for name, values in keys.items()}
        for name in dict.fromkeys([*(name for record in records for name in record), *defaults]):
            cells = [cell(record.get(name, defaults.get(name))) for record in records]
            if cells != columns.get("id"):  # GML and GEXF repeat the id as a label
                columns[f"attribute {name}" if fold(str(name)) in keys else str(name)] = cells
        return from_arrow(pa.table(columns), path, unit)

    ids, edges = [node for node in graph if node not in unlisted], list(graph.edges(data=True))
    if not graph.is_directed():  # so that no direction is made up
        edges += [(target, source, record) for source, target, record in edges]
    sources, targets, records = ([edge[part] for edge in edges] for part in range(3))
    nodes = table({"id": ids}, [graph.nodes[node] for node in ids], "node")
    return nodes, table({"source": sources, "target": targets}, records, "edge")


def cell(value: Any) -> str:
    """An attribute as text. Dicts hold only drawing styles."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return "" if value is None or isinstance(value, dict) else str(value)


# Objects in memory.


def from_python(source: Any, name: str) -> tuple[Table, Table]:
    """A pair of DataFrames, a NetworkX graph, a PyG `Data`, or the arguments of `own.from_arrays`."""
    path = Path(name)
    with reading(name, "See docs/own-graph.md"):
        if isinstance(source, dict) and "ids" in source:
            return from_arrays(source, path)
        if isinstance(source, tuple | list) and [hasattr(one, "columns") for one in source] == [True, True]:
            nodes, edges = (pa.Table.from_pandas(frame.rename(columns=str), nthreads=1) for frame in source)
            return from_arrow(nodes, Path(f"{name}'s nodes")), from_arrow(edges, Path(f"{name}'s edges"))
        if hasattr(source, "adjacency"):
            return from_networkx(source, path)
        stored = {key: getattr(source, key, None) for key in PYG_KEYS.split()}
        if stored["edge_index"] is None and stored["adj_t"] is None:
            choices = "a PyG Data with an edge_index, a NetworkX graph, or two DataFrames as (nodes, edges)"
            raise UserError(f"cannot make a graph of this {type(source).__name__}. Give {choices}.")
        return arrays.tables(stored, path)


def from_arrays(stored: dict[str, Any], path: Path) -> tuple[Table, Table]:
    """The arguments of `own.from_arrays` as tables. A DataFrame's index gives ids, and orders any Series."""
    x, edges = stored["x"], stored["edges"]
    if hasattr(x, "iloc"):
        stored |= {key: aligned(stored[key], key, x.index) for key in ("y", "train", "val", "test")}
        if stored["ids"] is None and x.index.is_unique and not np.array_equal(x.index, np.arange(len(x))):
            stored["ids"] = x.index
        if np.asarray(x[:1]).dtype == object:  # as when booleans stand beside floats
            with suppress(ValueError, TypeError):
                stored["x"] = x.to_numpy(np.float64, na_value=np.nan)
    if hasattr(edges, "columns") and (ends := end_names(list(map(str, edges.columns)), Options())):
        stored["weight"], edges = edges.get("weight"), (edges[ends[0]], edges[ends[1]])
    if isinstance(edges, tuple) and len(edges) == 2 and np.shape(edges[0]) == np.shape(edges[1]):
        stored["edges"] = np.column_stack([arrays.plain(end) for end in edges])
    elif not hasattr(edges, "columns") and arrays.plain(edges).shape == (2, 2):
        raise UserError("edges of shape (2, 2) could be rows or columns: give a tuple, (sources, targets).")
    nodes, links = arrays.tables(stored, path)
    if stored["ids"] is not None and not nodes.get("id"):
        raise UserError(f"ids must hold {nodes.rows} different values, one for each node.")
    return nodes, links


def aligned(values: Any, key: str, index: Any) -> Any:
    """Labels or a mask in the order of `index`, or a part of that index as row numbers."""
    if key != "y" and hasattr(values, "get_indexer") and index.is_unique:
        return index.get_indexer(values)
    is_by_node = hasattr(values, "iloc") and (key == "y" or np.asarray(values).dtype == bool)
    if not is_by_node or values.index.equals(index):
        return values
    if not (index.is_unique and values.index.is_unique and values.index.isin(index).all()):
        raise UserError(f"the index of {key} is not that of x. Make them agree, or give {key}.to_numpy().")
    return values.astype(object).reindex(index) if key == "y" else values.reindex(index, fill_value=False)
