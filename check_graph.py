"""Show how a graph is read, without training anything, and export the split that a seed draws.

python check_graph.py --dataset example --seed 0 --export-split split.csv
"""

import argparse
from pathlib import Path

import data
from data import own
from data.own_summary import summary
from errors import UserError, run_script


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--dataset", required=True, help="a folder, an .npz file or a graph's name")
    parser.add_argument("--seed", type=int, default=0, help="the split's number (default: 0)")
    parser.add_argument("--split", choices=["public", *data.splits.DRAWN], help="(default: the graph's own)")
    parser.add_argument("--export-split", type=Path, metavar="CSV", help="write each node's id and split")
    own.add_flags(parser)
    args = parser.parse_args()

    graph = data.load(args.dataset, args.seed, args.split, **own.options(args))
    if args.dataset in data.NAMES:  # a user's files are summarised as they load
        print(summary(graph, [f"split: {graph.split}"]))
    if target := args.export_split:
        inputs = [] if args.dataset in data.NAMES else own.files_of(Path(args.dataset).expanduser()).values()
        if target.exists() and any(map(target.samefile, inputs)):
            raise UserError(f"{target} is one of the graph's own files. Export the split under another name.")
        own.export_split(graph, target)
        print(f"wrote {target}: use it with --split-file")


if __name__ == "__main__":
    run_script(main)
