"""Which cells to set against each other: for `report.py --compare A B`, and for a user's edits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from common.errors import UserError, printable
from common.runs import grouped
from reports import markup, stats, table_files
from reports.cells import REFIT, Results, Runs, by_condition, measure, select
from reports.names import Condition

UNTAGGED = "untagged"


def likeness(a: Runs, b: Runs) -> tuple[int, ...]:
    """A key that sorts the most similar pair of cells last."""
    differ = sum(a["changed"].get(name) != b["changed"].get(name) for name in a["changed"] | b["changed"])
    both_tested = bool(a.values()) == bool(b.values())
    return a["method"] == b["method"], a.preset == b.preset, -differ, both_tested


def edits(results: Results) -> Iterator[tuple[Runs, Runs]]:
    """Each cell with a user's tag, and its baseline: the most similar untagged cell of its method."""
    files = map(table_files.ours, table_files.our_names())
    our_tags = {cell.flags.get("tag", "") for file in files for cell in file.cells.values()}
    for cells in by_condition(results.trained).values():
        for runs in (runs for runs in cells if runs["tag"] not in our_tags):
            untagged = select(cells, tag="", method=runs["method"])
            if bases := [base for base in untagged if stats.shared_seeds(runs, base)]:
                yield runs, max(bases, key=lambda base: likeness(runs, base))


@dataclass(frozen=True)
class Side:
    """The runs that a name stands for: those with that tag, or else those of that method."""

    name: str
    cells: dict[Condition, list[Runs]]
    is_method: bool


def side(results: Results, name: str) -> Side:
    cells = results.trained
    if tagged := select(cells, tag=name) or select(cells, tag="" if name == UNTAGGED else name):
        return Side(printable(name) or UNTAGGED, by_condition(tagged), is_method=False)
    if of_method := select(cells, method=name):
        return Side(printable(name), by_condition(of_method), is_method=True)
    methods = ", ".join(sorted({printable(runs["method"]) for runs in cells})) or "none"
    tags = ", ".join(sorted({printable(runs["tag"]) or UNTAGGED for runs in cells})) or "none"
    raise UserError(f"no run has the method or tag {name!r}. The methods here: {methods}. The tags: {tags}.")


def plainest(cells: list[Runs]) -> Runs:
    """The cell nearest to the method as it comes. Of equals the first, which has the preferred preset."""
    return min(cells, key=lambda c: (bool(c["tag"]), not c.values(), len(c["changed"]), len(c.additions)))


def matches(first: list[Runs], second: list[Runs]) -> Iterator[tuple[Runs, Runs]]:
    """On one graph: each cell of the side with fewer, and the cells of the other that are most like it.

    Different methods are paired only if the two sides have no method in common.
    """
    if len(second) > len(first):
        yield from ((a, b) for b, a in matches(second, first))
        return
    common = {runs["method"] for runs in first} & {runs["method"] for runs in second}
    for b in (runs for runs in second if runs["method"] in common or not common):
        best = max(likeness(a, b) for a in first)
        yield from ((a, b) for a in first if likeness(a, b) == best)


def pairs(first: Side, second: Side) -> Iterator[tuple[Runs, Runs]]:
    """The cells to compare. A method brings one, and two methods bring the same tag if they can."""
    for condition in sorted(first.cells.keys() & second.cells.keys()):
        a, b = first.cells[condition], second.cells[condition]
        if first.is_method and second.is_method and (tags := {c["tag"] for c in a} & {c["tag"] for c in b}):
            a, b = select(a, tag=min(tags)), select(b, tag=min(tags))
        a, b = ([plainest(cells)] if named.is_method else cells for named, cells in ((first, a), (second, b)))
        yield from ((x, y) for x, y in matches(a, b) if x is not y and stats.shared_seeds(x, y))


def paths(a: Runs, b: Runs) -> dict[str, str]:
    """The figures to compare two cells by, under their names."""
    named = {"validation": "val_acc", "test": "test_acc"}
    if (metric := measure(a, b)[1]) != "accuracy":
        named |= {f"validation {metric}": "val_score", f"test {metric}": "test_score"}
    return named


def p_text(p: float | None) -> str:
    if p is None:
        return ""
    return f"{p:.4f}" if p >= 0.0001 else "<0.0001"


def report(results: Results, names: Sequence[str]) -> str:
    """Each later name minus the first, as plain text. Means are over the paired runs alone."""
    if len(set(names)) != len(names) or len(names) < 2:
        raise UserError("--compare takes two or more different methods or tags, as in --compare gcn dagcn.")
    first, *others = (side(results, name) for name in names)
    compared: list[tuple[str, Runs, Runs]] = []
    for other in others:
        if not (paired := [stats.shared(a, b) for a, b in pairs(first, other)]):
            raise UserError(
                f"{first.name} and {other.name} have no run on the same graph, split and seed. "
                "Run both with the same --dataset, --split, --seeds and --first-seed."
            )
        compared += [(other.name, a, b) for a, b in paired]

    gaps = {
        (n, figure): gap
        for n, (_, a, b) in enumerate(compared)
        for figure, path in paths(a, b).items()
        if (gap := stats.paired(b, a, path)).pairs
    }
    p_values = {key: gap.p_value for key, gap in gaps.items() if gap.pairs > 1}
    corrected: dict[tuple[int, str], float] = {}
    for family in grouped(p_values, key=lambda key: key[1]).values():  # the tests of one figure
        if len(family) > 1:
            corrected |= zip(family, stats.holm([p_values[key] for key in family]), strict=True)

    blocks = []
    for n, (name, a, b) in enumerate(compared):
        difference = f"{name} - {first.name} [95 % interval]"
        rows = [["", "pairs", first.name, name, difference, "p", "p (Holm)" if corrected else ""]]
        for figure, path in paths(a, b).items():
            if (key := (n, figure)) in gaps:
                means = stats.spread(a.values(path)), stats.spread(b.values(path))
                tests = p_text(p_values.get(key)), p_text(corrected.get(key))
                rows.append([figure, str(gaps[key].pairs), *means, gaps[key].text(), *tests])
        lines = ["  " + "  ".join(row).rstrip() for row in markup.aligned(rows)]
        if len(a.devices | b.devices) > 1:
            lines.append("  These runs are from both a CPU and a GPU.")
        if REFIT in (*a.additions, *b.additions):
            lines.append("  Auto is scored before its refit, which learns from the validation labels too.")
        blocks.append("\n".join([f"{a.condition.name}: {b.description} against {a.description}", *lines]))
    key_text = "p is from the two-sided paired t-test."
    if corrected:
        key_text += " Holm's correction is over all the comparisons above, on validation and on test apart."
    return "\n\n".join([*blocks, key_text])
