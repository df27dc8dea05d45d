"""Paired differences between methods or tags, for `report.py --compare A B`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from common.errors import UserError, printable
from reports import markup, stats
from reports.cells import Cell, Condition, Results, by_place, devices_of, grouped, measure, select
from reports.selection import likeness

UNTAGGED = "untagged"


@dataclass(frozen=True)
class Side:
    """The runs that a name stands for: those with that tag, or else those of that method."""

    name: str
    cells: dict[Condition, list[Cell]]
    is_method: bool


def side(results: Results, name: str) -> Side:
    found = [*results.tested, *results.design]
    if tagged := select(found, tag=name) or select(found, tag="" if name == UNTAGGED else name):
        return Side(printable(name) or UNTAGGED, by_place(tagged), is_method=False)
    if of_method := select(found, method=name):
        return Side(printable(name), by_place(of_method), is_method=True)
    methods = ", ".join(sorted({printable(cell["method"]) for cell in found})) or "none"
    tags = ", ".join(sorted({printable(cell["tag"]) or UNTAGGED for cell in found})) or "none"
    raise UserError(f"no run has the method or tag {name!r}. The methods here: {methods}. The tags: {tags}.")


def plainest(found: list[Cell]) -> Cell:
    """The nearest to the method as it comes. Of equals the first, which has the preferred preset."""
    return min(found, key=lambda c: (bool(c["tag"]), not c.values(), len(c["changed"]), len(c.additions)))


def matches(first: list[Cell], second: list[Cell]) -> Iterator[tuple[Cell, Cell]]:
    """In one place: each cell of the side with fewer, and the cells of the other that are most like it.

    Different methods are paired only if the two sides have no method in common.
    """
    if len(second) > len(first):
        yield from ((a, b) for b, a in matches(second, first))
        return
    common = {cell["method"] for cell in first} & {cell["method"] for cell in second}
    for b in (cell for cell in second if cell["method"] in common or not common):
        best = max(likeness(a, b) for a in first)
        yield from ((a, b) for a in first if likeness(a, b) == best)


def pairs(first: Side, second: Side, place: Condition) -> list[tuple[Cell, Cell]]:
    """A method brings one cell. Two methods bring cells with the same tag, if they have such."""
    a, b = first.cells[place], second.cells[place]
    if first.is_method and second.is_method and (tags := {c["tag"] for c in a} & {c["tag"] for c in b}):
        a, b = select(a, tag=min(tags)), select(b, tag=min(tags))
    a, b = ([plainest(here)] if one.is_method else here for one, here in ((first, a), (second, b)))
    return [(one, other) for one, other in matches(a, b) if one is not other]


def measures(a: Cell, b: Cell) -> dict[str, str]:
    paths = {"validation": "val_acc", "test": "test_acc"}
    if (metric := measure(a, b)[1]) != "accuracy":
        paths |= {f"validation {metric}": "val_score", f"test {metric}": "test_score"}
    return paths


def p_text(p: float | None) -> str:
    if p is None:
        return ""
    return f"{p:.4f}" if p >= 0.0001 else "<0.0001"


def report(results: Results, names: Sequence[str]) -> str:
    """Each later name minus the first, as plain text. Means are over the paired runs alone."""
    if len(set(names)) != len(names) or len(names) < 2:
        raise UserError("--compare takes two or more different methods or tags, as in --compare gcn dagcn.")
    first, *others = (side(results, name) for name in names)
    compared = []
    for other in others:
        places = sorted(first.cells.keys() & other.cells.keys())
        found = [(other, a, b) for at in places for a, b in pairs(first, other, at) if stats.shared(a, b)[0]]
        if not found:
            raise UserError(
                f"{first.name} and {other.name} have no run on the same graph, split and seed. "
                "Run both with the same --dataset, --split, --seeds and --first-seed."
            )
        compared += found

    gaps = {
        (n, name): gap
        for n, (_, a, b) in enumerate(compared)
        for name, path in measures(a, b).items()
        if (gap := stats.paired(b, a, path)).pairs
    }
    p_values = {key: gap.p_value for key, gap in gaps.items() if gap.pairs > 1}
    corrected: dict[tuple[int, str], float] = {}
    for family in grouped(p_values, key=lambda key: key[1]).values():  # a family is one measure's tests
        if family[1:]:
            corrected |= zip(family, stats.holm([p_values[key] for key in family]), strict=True)

    blocks = []
    for n, (other, a, b) in enumerate(compared):
        difference = f"{other.name} - {first.name} [95 % interval]"
        rows = [["", "pairs", first.name, other.name, difference, "p", "p (Holm)" if corrected else ""]]
        for name, path in measures(a, b).items():
            if (key := (n, name)) in gaps:
                means = (stats.spread(cell.values(path)) for cell in stats.shared(a, b))
                tests = p_text(p_values.get(key)), p_text(corrected.get(key))
                rows.append([name, str(gaps[key].pairs), *means, gaps[key].text(), *tests])
        lines = ["  " + "  ".join(row).rstrip() for row in markup.aligned(rows)]
        if len(devices_of(*(paired := stats.shared(a, b)))) > 1:
            lines.append(f"  Devices differ: {paired[1].devices} against {paired[0].devices}.")
        blocks.append("\n".join([f"{a.place.name}: {b.description} against {a.description}", *lines]))
    key_text = "p is from the two-sided paired t-test."
    if corrected:
        key_text += " Holm's correction is over all the comparisons above, on validation and on test apart."
    return "\n\n".join([*blocks, key_text])
