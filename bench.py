"""Speed and memory, beside PyTorch Geometric and other peers. docs/speed.md gives the method and figures.

    python bench.py                        # the first case; `all` takes about an hour and a half
    python bench.py step-gcn --scale 0.1
    python bench.py all --out runs/bench
    python bench.py --tables runs/bench

Run it on an otherwise idle machine. The cases:
"""

import json
import os
import shlex
import sys
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import attack, backend, dagcn, evasion, routing, tables, training
from benchmarks.machine import about
from benchmarks.timing import Rows
from common import runs
from common.errors import UNAVAILABLE, Unavailable, UserError, note, run_script
from common.files import write_text
from engine import cli, memory, ops
from engine.precision import PRECISIONS

bf16_step = partial(training.step, bf16=True)
CASES: dict[str, tuple[str, Callable[[Namespace], Rows]]] = {
    "gcn": ("2 x 16 GCN, an epoch with validation, Cora and Citeseer", partial(training.epoch, model="gcn")),
    "sage": ("the same for GraphSAGE", partial(training.epoch, model="sage")),
    "gat": ("8 x 8 GAT, an epoch on Cora", partial(training.epoch, model="gat")),
    "step-gcn": ("3 x 256 GCN, a step at ogbn-arxiv's size", partial(training.step, model="gcn")),
    "step-sage": ("the same for GraphSAGE", partial(training.step, model="sage")),
    "step-mowst": ("the same for Mowst*-GCN, beside PyG's plain GCN", partial(training.step, model="mowst")),
    "bf16-gcn": ("step-gcn in bf16, beside PyG under autocast too", partial(bf16_step, model="gcn")),
    "bf16-sage": ("the same for step-sage", partial(bf16_step, model="sage")),
    "bf16-mowst": ("the same for step-mowst", partial(bf16_step, model="mowst")),
    "bf16-accuracy": (
        "those three on real graphs in both precisions, paired by seed",
        training.bf16_accuracy,
    ),
    "dagcn": ("one DaGCN seed on Cora, from an empty cache", training.dagcn),
    "dagcn-large": ("its CVAE, DSKNN and 4 epochs at ogbn-arxiv's size", partial(training.dagcn, large=True)),
    "dsknn": ("DSKNN's approximate search beside the exact one: time and recall (CPU)", dagcn.search),
    "dsknn-scaling": ("that search on 100,000 and 1,000,000 nodes (CPU)", dagcn.scaling),
    "dsknn-accuracy": ("DaGCN with both searches on Cora and Citeseer, paired by seed", dagcn.accuracy),
    "auto-large": ("a whole run of Auto at ogbn-arxiv's size, with --refit", training.auto),
    "products": ("3 x 256 Mowst*-GCN at ogbn-products' size: peak memory", training.products),
    "query": ("routed Mowst on Pubmed: 1, 100 and all nodes", routing.query),
    "all-nodes": ("routed 3 x 256 Mowst at products' density", routing.all_nodes),
    "backend": ("our kernels beside torch_sparse and torch_scatter", backend.run),
    "attack": ("a Metattack flip beside DeepRobust's (CPU)", attack.run),
    "evasion": ("PR-BCD on a trained GCN, beside PyG's (CPU)", evasion.beside_pyg),
    "attack-large": ("Metattack, evasion and DICE at ogbn-arxiv's size (CPU)", evasion.large),
}


def parse(argv: list[str]) -> Namespace:
    listed = "".join(f"  {name:14} {text}\n" for name, (text, _) in CASES.items())
    parser = cli.Parser(f"{__doc__}{listed}")
    add = parser.add_argument
    add("cases", nargs="*", metavar="case", help="one or more of the above, or all")
    add("--json", action="store_true", help="print one JSON record a case, and nothing else")
    add("--out", type=Path, metavar="DIR", help="also store each record as DIR/CASE.json")
    add("--tables", type=Path, metavar="DIR", help="run nothing: print the records in DIR as Markdown")
    add("--scale", type=float, default=1.0, metavar="X", help="shrink generated graphs and long runs")
    add("--dataset", metavar="NAME|PATH", help="another graph in place of Cora, Citeseer or Pubmed")
    add("--rounds", type=int, metavar="N", help="timed rounds (default: 7, or 3 on large graphs), or seeds")
    add("--threads", type=int, default=1, metavar="N", help="for every contender (default: 1)")
    add("--device", default="auto", help="as for the trainers")
    add("--backend", choices=ops.BACKENDS, default="auto", help="ours, as for the trainers")
    add("--memory", choices=memory.MODES, default="auto", help="ours, as for the trainers")
    add("--precision", choices=PRECISIONS, default="float32", help="in the cases that time training")
    args = parser.parse_args(argv)

    for name in args.cases:
        if name not in (*CASES, "all"):
            raise UserError(f"there is no case {name!r}. Choose from {', '.join(CASES)} and all.")
    if not 0 < args.scale <= 1:
        raise UserError(f"--scale must be above 0 and at most 1, not {args.scale:g}.")
    if args.threads not in range(1, (cores := os.cpu_count() or 1) + 1):
        raise UserError(f"--threads must be from 1 to {cores}, the cores here.")
    if args.rounds is not None and args.rounds < 1:
        raise UserError("--rounds must be at least 1.")
    return args


def measure(case: str, args: Namespace, argv: list[str]) -> runs.Record:
    flags = [word for word in argv if word not in args.cases]
    for place, word in reversed(list(enumerate(flags))):  # where a record is stored is no part of it
        if word == "--out" or word.startswith("--out="):
            del flags[place : place + 1 + (word == "--out")]
    note(f"{case}: {CASES[case][0]}")
    record = about(case, shlex.join(["python", "bench.py", case, *flags]), args)
    return record | {"scale": args.scale, "rows": CASES[case][1](args)}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    args = parse(argv)
    if args.tables:
        print(tables.of_folder(args.tables, list(CASES)))
        return 0
    if args.out:
        cli.check_writable(args.out / "case.json", "--out")

    args.device = str(cli.set_up_machine(args))  # every contender's process inherits its huge pages
    args.backend = ops.backend
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(args.threads)

    cases = list(CASES) if "all" in args.cases else args.cases or ["gcn"]
    status = UNAVAILABLE
    for case in cases:
        try:
            record = measure(case, args, argv)
        except Unavailable as error:
            if len(cases) == 1:
                raise
            note(f"skipped {case}: {error}")
            continue
        if args.out:
            write_text(args.out / f"{case}.json", json.dumps(record, indent=1) + "\n")
        print(runs.line(record) if args.json else tables.markdown(record) + "\n", flush=True)
        status = 0
    return status


if __name__ == "__main__":
    run_script(main)
