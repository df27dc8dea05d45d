"""Which files a path stands for, and their format."""

import re
from pathlib import Path

from common.errors import UserError
from data.own.flags import Options
from data.own.summary import shown

FORMATS = (
    "a folder with nodes.csv and edges.csv (or .parquet), GraphML, GML, GEXF, .npz, PyG's .pt, .mat, "
    "or OGB's or GraphSAINT's folder"
)
ENDING = r"((\.csv|\.tsv|\.txt|\.edgelist|\.mtx){1,2}(\.gz)?|\.parquet)"  # Windows doubles endings
NODE_TABLE, EDGE_TABLE = rf"nodes{ENDING}|.*\.content", rf"edges{ENDING}|.*\.cites"
GRAPHLAND = (f"features{ENDING}", f"(targets|labels){ENDING}", f"split_masks.*{ENDING}")
GRAPHSAINT = ("adj_full.npz", "feats.npy", "class_map.json", "role.json")
STARTS = {  # how a file of each format starts
    "mat": rb"MATLAB 5",
    "pt": rb"\x80\x02\x8a\x0a",  # before version 1.6; later ones are zips
    "zip": rb"PK",
    "graphml": rb".*<graphml",
    "gexf": rb".*<gexf",
    "gml": rb"(.*\n)?\s*graph\s*\[",
}
SIGNATURES = {  # how other files start
    b"PK\x03\x04": "an Excel workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1\x15": "a Parquet file",
    b"ARROW1": "a Feather file",
    b"\x93NUMPY": "a single NumPy array",
    b"\x89HDF": "an HDF5 file",
    b"MATLAB 7.3": "a MATLAB 7.3 file, which is HDF5 (save it with -v7)",
    b"SQLite format 3": "an SQLite database",
    b"BZh91AY": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    **dict.fromkeys([b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"], "a pickle, which could run code"),
}


def all_in(parts: list[Path]) -> list[Path]:
    """These files, with each Parquet table that Spark wrote as a folder replaced by the files in it."""
    return [f for part in parts for f in (sorted(part.rglob("[!._]*.parquet")) if part.is_dir() else [part])]


def find(path: Path, options: Options) -> tuple[str, list[Path]]:
    """The format (tables, ogb, graphsaint, or a key of STARTS) and its parts: of tables, the edges last."""
    if not path.is_dir():
        if options.node_tables or options.edge_table:
            raise UserError(f"--node-tables and --edge-table name files in a folder, and {path} is none.")
        return format_of(path), [path]

    nodes = [named(path, name) for name in options.node_tables] or matching(path, NODE_TABLE, "--node-tables")
    if not nodes and matching(path, GRAPHLAND[0], "--node-tables"):
        nodes = [table for pattern in GRAPHLAND for table in matching(path, pattern, "--node-tables")]
    edges = [named(path, options.edge_table)] if options.edge_table else []
    for pattern in (EDGE_TABLE, f"edgelist{ENDING}"):
        edges = edges or matching(path, pattern, "--edge-table")
    if nodes and edges:
        return "tables", nodes + edges
    if (path / "raw").is_dir():
        return "ogb", sorted([*path.glob("raw/*.csv*"), *path.glob("split/*/*.csv*")])
    if all((path / name).is_file() for name in GRAPHSAINT):
        return "graphsaint", [path / name for name in GRAPHSAINT]
    held = ", ".join(sorted(file.name for file in path.iterdir())[:6]) or "nothing"
    raise UserError(
        f"{path} has no {'edges' if nodes else 'nodes'}.csv (it holds {held}). Name the tables with "
        f"--node-tables and --edge-table. These are read: {FORMATS}."
    )


def named(folder: Path, name: str) -> Path:
    for path in (folder / name, Path(name).expanduser()):
        if path.exists():
            return path
    raise UserError(f"there is no table {name}, in {folder} or here. Check its name.")


def matching(folder: Path, pattern: str, flag: str) -> list[Path]:
    """The table whose name matches, if any. Of two, either may be stale."""
    tables = sorted(path for path in folder.iterdir() if re.fullmatch(pattern, path.name, re.IGNORECASE))
    if len(tables) > 1:
        raise UserError(
            f"{folder} holds both {tables[0].name} and {tables[1].name}. Keep only one of them there, "
            f"or name all that are to be read with {flag}."
        )
    return tables


def format_of(path: Path) -> str:
    """The format of a graph in one file. Its content decides, unless it is compressed."""
    if not path.is_file():
        raise UserError(f"{path} is neither a file nor a folder. Check the path.")
    with path.open("rb") as file:
        start = file.read(4096)
    if re.search(rf"({ENDING}|\.content|\.cites)$", path.name, re.IGNORECASE) and b"<graphml" not in start:
        raise UserError(f"{path} is one table. Give the folder that holds the nodes and the edges.")
    if ending := re.search(r"\.(graphml|gml|gexf)(\.gz|z)?$", path.name.lower()):
        return ending[1]
    for name, pattern in STARTS.items():
        if re.match(pattern, start, re.DOTALL):
            return name
    beginning = f"a file that begins {shown(start.decode(errors='replace'))}" if start else "empty"
    raise unknown_format(path, seems_to_be(start) or beginning)


def seems_to_be(start: bytes) -> str | None:
    return next((kind for signature, kind in SIGNATURES.items() if start.startswith(signature)), None)


def unknown_format(path: Path, kind: str) -> UserError:
    return UserError(f"{path} seems to be {kind}. Give {FORMATS}; docs/own-graph.md describes them.")
