"""Which column holds the labels, and whether they are classes."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pyarrow.compute as pc

from common.errors import UserError
from data.graph import UNLABELLED
from data.own.cells import GAPS, check_spelling
from data.own.columns import Column, Table, among, bare, codes, distinct, first, share
from data.own.flags import Options, quoted
from data.own.limits import within
from data.own.summary import listed, shown

LABELS = (
    "label",
    "labels",
    "nodelabel",
    "class",
    "classlabel",
    "target",
    "mltarget",
    "y",
)  # as `bare` spells
NO_LABEL = ("unknown", "unlabelled", "unlabeled", "missing")
MANY = 20  # classes


def find_labels(table: Table, free: list[Column], options: Options, notes: list[str]) -> Column | None:
    """The column that is called so, or else the only one among `free` that has a usual name."""
    if (named := table.get(options.label_column or "label")) or options.label_column:
        return named
    usual = [column for column in free if bare(column.name) in LABELS]
    if len(usual) != 1:
        return None
    notes.append(f"the labels are in {shown(usual[0].name)} (see --label-column)")
    return usual[0]


def read_labels(
    column: Column, order: Sequence[str], options: Options, known: Sequence[str]
) -> tuple[np.ndarray, list[str]]:
    """y and the class names, in `order` if the format gives one. `known` are a checkpoint's classes."""
    cells, as_written = column.without(options.unlabelled), column.is_in(options.categorical)
    if not as_written and all(re.fullmatch(r"-?\d+", name) for name in known):
        whole = column.without([*options.unlabelled, *GAPS])
        if share(pc.unique(whole), r"^-?\d+([.,]0+)?$") == 1:  # pandas writes 1.0 once a column has a gap
            cells = pc.replace_substring_regex(whole, r"[.,]0+$", "")
            cells = pc.if_else(among(cells, options.unlabelled), None, cells)
    within(pc.count_distinct(cells).as_py(), "classes", f"{column.path}, column {shown(column.name)},")
    places = {name: place for place, name in enumerate(order)}
    names = sorted(distinct(cells), key=lambda name: places.get(name, 0))
    y = codes(cells, names).astype(np.int64)
    if known:
        return y, names

    def fault(name: str, cause: str) -> UserError:
        return column.fault(first(among(cells, [name])), cause)

    if len(names) < 2:
        cause = "is the only class" if names else "is no label, and no row has one"
        raise column.fault(int(y.argmax()), f"{cause}. Label nodes of at least two classes.")
    if as_written:
        return y, names
    keep = f"--categorical {quoted(column.name)}"
    doubtful = [name for name in names if name in GAPS or name.casefold() in NO_LABEL]
    if len(names) > 2 and names[0] == "-1" and all(name.isdecimal() for name in names[1:]):
        doubtful.append("-1")
    if doubtful:
        advice = f"Say --unlabelled {quoted(*doubtful)}, or {keep} for a class."
        raise fault(doubtful[0], f"could be a class or a missing label. {advice}")
    if several := several_labels(names):
        raise fault(several, f"is several labels, but a node has one class. Keep one, or say {keep}.")
    if are_no_classes(names, sizes := np.bincount(y[y >= 0])):
        raise fault(
            names[0],
            f"is one of {len(names):,} different labels on {sizes.sum():,} nodes, which look like "
            f"measurements or names, not classes. Group them, choose another --label-column, or say {keep}.",
        )
    check_spelling(column, names)
    return y, names


def several_labels(names: Sequence[str]) -> str | None:
    """A label that lists several, if any. 'Europe, Western' and '$10,000' do not, nor does '(0, 5]'."""
    classes, positions = set(names), defaultdict(set)
    for name in names:
        if re.fullmatch(r"\(.*,.*\]|\[.*,.*\)", name):
            continue
        words = re.split(r"\s*[\s,+/&]\s*", name)
        is_list = re.search(r"[^;|][;|].|^[\[({].+(,.+|[\d']\s+[\d'].*)[\])}]$", name)
        if is_list or (len(words) > 1 and classes.issuperset(words)):
            return name
        for position, part in enumerate(re.split(r",(?!\d{3})", name)):
            positions[part.strip()].add(position)
            if len(positions[part.strip()]) > 1:  # the parts of a name keep their order, and a list's do not
                return name
    return None


def are_no_classes(names: Sequence[str], sizes: np.ndarray) -> bool:
    """Codes of classes are few, or count from 0 or 1, or lie far apart. Ages and amounts do otherwise."""
    if len(names) > max(MANY, sizes.sum() / 2):
        return True
    try:
        values = np.array([name.replace(",", ".") for name in names], dtype=np.float64)
    except ValueError:
        return False
    if not np.isfinite(values).all() or (values % 1).any():
        return len(values) > 6
    span = values.max() - values.min() + 1
    if len(values) <= MANY or (span == len(values) and values.min() in (0, 1)):
        return False
    return bool(span <= 2 * len(values) or np.count_nonzero(sizes == 1) >= 3)


def renumbered(y: np.ndarray, names: Sequence[str], known: Sequence[str], notes: list[str]) -> np.ndarray:
    """The labels as a checkpoint numbers its classes."""
    number = {name: place for place, name in enumerate(known)}
    if new := [name for name in names if name not in number]:
        notes.append(f"labels that the model never saw count as unlabelled: {listed(new)}")
    return np.array([*(number.get(name, UNLABELLED) for name in names), UNLABELLED])[y]
