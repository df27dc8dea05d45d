"""Loading a large synthetic folder of CSV files: the first time, and again from the parsed cache.

`python bench.py load` runs this module as a command: a child of bench.py would hold PyTorch, which
would count in its peak. For the same reason NumPy and `data` are imported late.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from common.files import ROOT
from common.runs import Record

COLUMNS = 20


def generate(folder: Path, nodes: int, edges: int) -> None:
    """Text ids in no order, edges between random nodes. Every fifth column is text; the rest have gaps."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.csv

    rng = np.random.default_rng(0)

    def words(stem: str, count: int) -> pa.Array:
        return pa.array([f"{stem}{number}" for number in rng.permutation(count)])

    def drawn(values: pa.Array, count: int, gaps: float = 0.0) -> pa.Array:
        return values.take(pa.array(rng.integers(len(values), size=count), mask=rng.random(count) < gaps))

    ids = words("user-", nodes)
    table = {"id": ids, "label": drawn(words("class-", 10), nodes, gaps=0.1)}
    for column in range(COLUMNS):
        if column % 5 == 4:
            table[f"text{column}"] = drawn(words("kind-", 12), nodes)
        else:
            numbers = rng.normal(50, 20, nodes).round(4)
            table[f"number{column}"] = pa.array(numbers, mask=rng.random(nodes) < 0.01)
    plain = pyarrow.csv.WriteOptions(quoting_style="none")
    pyarrow.csv.write_csv(pa.table(table), folder / "nodes.csv", plain)
    ends = {"source": drawn(ids, edges), "target": drawn(ids, edges)}
    pyarrow.csv.write_csv(pa.table(ends), folder / "edges.csv", plain)


def timed_load(folder: str) -> Record:
    """The load's time, with its imports, and this process's peak memory."""
    start = time.perf_counter()
    import data

    graph = data.load(folder)
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> (20 if sys.platform == "darwin" else 10)
    return {"seconds": [seconds], "median": seconds, "peak_mib": peak, "task_hash": graph.task_hash}


def measure(nodes: int) -> Record:
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh,
    ):
        os.environ["GRAPH_CACHE"] = f"{scratch}/cache"
        fresh.submit(generate, Path(scratch), nodes, 10 * nodes).result()
        loads = {name: fresh.submit(timed_load, scratch).result() for name in ("first", "again")}
    assert loads["first"]["task_hash"] == loads["again"]["task_hash"], "the cache returned another graph"
    return {"graph": f"{10 * nodes:,} edges", "synthetic": True, "nodes": nodes, "contenders": loads}


def run(args: Namespace) -> list[Record]:
    nodes = max(100, round(1_000_000 * args.scale))
    return [json.loads(subprocess.check_output([sys.executable, "-m", __name__, str(nodes)], cwd=ROOT))]


if __name__ == "__main__":
    print(json.dumps(measure(int(sys.argv[1]))))
