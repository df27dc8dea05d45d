"""Invented records, for testing what reads them. Their numbers mean nothing."""

import itertools
import re
from datetime import datetime, timedelta

from common import runs
from data.catalogue import GRAPHS

BASE = (80.0, 81.0, 82.0)
RISING = (81.0, 83.0, 85.0)  # BASE plus 1, 2, 3
TWO = "+2.00 [-0.48, +4.48]"  # RISING minus BASE: 2 ± 4.303 / √3
TABLE1 = ("mlp", "gat", "gin", "gpr", "adagcn", "gcn", "moe-gcn", "mowst-gcn", "sage", "moe-sage",
          "mowst-sage")  # fmt: skip
clock = itertools.count()


def record(method="gcn", dataset="cora", seed=0, test=80.0, *, groups=False, changed=None, **more):
    """Each is newer than the last."""
    now, changed = next(clock), changed or {}
    curve = {"epoch": [1, 10, 100], "train_loss": [2, 1, 0.2], "val_loss": [2, 1.2, 0.7]}
    details = {"curve": curve, "val": {"nodes": 500}, "test": {"nodes": 1000}}
    if groups:
        gaps = {"uc": 5, "ooc": -10, "uc_released": 4, "ooc_released": -9, "lpa_right": 15, "lpa_wrong": -40}
        weights = {"graph_weight_1": 0.7, "dsknn_weight_1": 0.3, "graph_weight_2": 0.9, "dsknn_weight_2": 0.6}
        scores = {name: {"nodes": 500, "acc": test + gap, **weights} for name, gap in gaps.items()}
        details["val"]["groups"] = details["test"]["groups"] = scores
    return {
        "format": runs.FORMAT,
        "id": f"{now:016x}",
        "method": method,
        "dataset": dataset,
        "own": dataset not in GRAPHS,
        "synthetic": dataset == "synthetic",
        "split": GRAPHS[dataset].split if dataset in GRAPHS else "fractional",
        "perturb": "",
        "graph": "a1b2c3d4",
        "task": f"split {seed}",
        "seed": seed,
        "preset": "released",
        "changed": changed,
        "tag": "",
        "settings": {"metric": "accuracy", "tau": 0.5, "beta": 1.3, **changed},
        "code": "c0de",
        "device": "cpu",
        "threads": 1,
        "val_acc": 70.0 + seed,
        "test_acc": test,
        "test_score": test,
        "epochs": 100,
        "seconds": 12.0 + seed,
        "peak_mib": 300 + seed,
        "made": (datetime(2025, 1, 1) + timedelta(seconds=now)).isoformat(),
        "details": details,
    } | more


def seeds(method="gcn", dataset="cora", tests=BASE, **more):
    return [record(method, dataset, seed, test, **more) for seed, test in enumerate(tests)]


def plus(gain):
    return [test + gain for test in BASE]


def stand_in(method, tests=BASE, dataset="actor", **more):
    """Under the protocol of Mowst's tables on our graphs."""
    return seeds(method, dataset, tests, **{"split": "fractional", "preset": "tuned"} | more)


def attacked(method, perturb="", tests=BASE, dataset="cora-lcc", **more):
    return seeds(method, dataset, tests, **{"perturb": perturb, "task": f"under {perturb}"} | more)


def as_auto(run, best=-0.5, gate=0.0):
    """Give a record Auto's figures, relative to its score. With --refit, that score is 2 above them."""
    plain = run["test_score"] - 2 * run["settings"].get("refit", False)
    gaps = {"mlp": -20, "trees": best, "training labels only": 0, "without a gate": 0, "equal weights": -3}
    scores = {name: plain + gap for name, gap in (gaps | {"with a gate": gate}).items()}
    errors = dict.fromkeys(scores, 2.5)
    run["details"]["test"] |= {"scores": scores, "parts": scores, "calibration_errors": errors}
    weights = {"mlp": 0.25, "trees": 0.75, "failed": 0.0}
    run["details"]["leaderboard"] = [{"name": name, "weight": share} for name, share in weights.items()]
    run["details"]["refit_cpu_seconds"], run["cpu_seconds"] = 4.0, 14.0
    return run


def planned(cell):
    """Two seeds of a cell of a table file, as its flags would leave them."""
    given = {
        key: cell.flags[key] for key in ("preset", "tag", "split", "perturb", "directed") if key in cell.flags
    }
    if cell.search_folder or given.get("preset") == "committed":
        given |= {"preset": "tuned", "tuned_file": f"{cell.search_folder or 'results'}/tuned/any.json"}
    if cell.trials:
        given["search"] = {"trials": cell.trials, "cpu_seconds": 100.0}
    return seeds(cell.method, cell.dataset, (95.0, 96.0), groups=True, changed=cell.settings, **given)


def rows(text, heading, number=0):
    """The cells of a Markdown table under a heading."""
    table = re.findall(r"(?:^\|.*\n?)+", text.split(f"# {heading}\n")[1], re.MULTILINE)[number]
    header, _, *body = ([cell.strip() for cell in row[2:-2].split(" | ")] for row in table.splitlines())
    return [dict(zip(header, row, strict=True)) for row in body]


def store(folder, records):
    (folder / "records").mkdir(parents=True, exist_ok=True)
    for run in records:  # not runs.write: its fsync is slow
        (folder / "records" / f"{run['id']}.json").write_text(runs.line(run))
    return folder
