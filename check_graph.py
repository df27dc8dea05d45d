"""Show how a graph is read, without training anything, and export the split that a seed draws.

python check_graph.py --dataset example --seed 0 --export-split split.csv
"""

from pathlib import Path

import data
from common.errors import run_script
from data import own
from data.own.summary import summary
from engine import cli


def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(__doc__)
    cli.add_graph_flags(parser)
    parser.add_argument("--seed", type=cli.natural, default=0, help="the split's number (default: 0)")
    parser.add_argument("--export-split", type=Path, metavar="CSV", help="write each node's id and split")
    args = parser.parse_args(argv)
    if args.export_split:
        cli.check_output(args.export_split, "--export-split", args)

    graph = cli.load_graph(args, args.seed)
    if args.dataset in data.NAMES:  # a user's files are summarised as they load
        print(summary(graph, [f"split: {graph.split}"]))
    if args.export_split:
        own.export_split(graph, args.export_split)
        print(f"wrote {args.export_split}: use it with --split-file")


if __name__ == "__main__":
    run_script(main)
