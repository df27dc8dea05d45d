"""Which column holds the labels, and whether they are classes."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pyarrow.compute as pc

from data.graph import UNLABELLED
from data.own.cells import GAPS, check_spelling
from data.own.columns import Column, Table, among, bare, codes, distinct, share
from data.own.flags import Options, quoted
from data.own.limits import within
from data.own.summary import listed, shown

LABELS = ("label", "labels", "nodelabel", "class", "classlabel", "target", "mltarget", "y")  # see `bare`
NO_LABEL = ("unknown", "unlabelled", "unlabeled", "missing")
MANY = 20  # classes


def find_labels(nodes: Table, free: list[Column], options: Options) -> Column | None:
    """The column that is called so, or else the only one among `free` that has a usual name."""
    if (named := nodes.get(options.label_column or "label")) or options.label_column:
        return named
    # Neptune's ~label is the kind of node, which is the class only if training took it so.
    usual = [c for c in free if bare(c.name) in LABELS and (options.known or not c.name.startswith("~"))]
    if len(usual) != 1:
        return None
    nodes.notes.append(f"the labels are in {shown(usual[0].name)} (see --label-column)")
    return usual[0]


def read_labels(column: Column | None, nodes: Table, options: Options) -> tuple[np.ndarray, list[str]]:
    """y and the names that it numbers, which are a checkpoint's if there is one."""
    known = options.known["classes"] if options.known else []
    if options.predicting and not (column and column.is_filled.any()):
        return np.full(nodes.rows, UNLABELLED, dtype=np.int64), known
    column = column or nodes.require(options.label_column or "label", "label_column")
    cells, as_written = column.without(options.unlabelled), column.is_in(options.categorical)
    if not as_written and all(re.fullmatch(r"-?\d+", name) for name in known):
        whole = column.without([*options.unlabelled, *GAPS])
        if share(pc.unique(whole), r"^-?\d+([.,]0+)?$") == 1:  # pandas writes 1.0 once a column has a gap
            cells = pc.replace_substring_regex(whole, r"[.,]0+$", "")
            cells = pc.if_else(among(cells, options.unlabelled), None, cells)
    within(pc.count_distinct(cells).as_py(), "classes", f"{column.path}, column {shown(column.name)},")
    order = {name: place for place, name in enumerate(nodes.classes)}
    names = sorted(distinct(cells), key=lambda name: order.get(name, 0))
    if known and (new := [name for name in names if name not in known]):
        if not options.predicting:
            cause = f"is not one of the checkpoint's classes ({listed(known)}). Train again."
            raise column.fault(int(np.argmax(among(cells, new))), cause)
        nodes.notes.append(f"labels that the model never saw count as unlabelled: {listed(new)}")
    y = codes(cells, known or names).astype(np.int64)
    if len(names) < 2 and not known:
        cause = "is the only class" if names else "is no label, and no row has one"
        raise column.fault(int(y.argmax()), f"{cause}. Label nodes of at least two classes.")
    if not (known or as_written):
        check_classes(column, y, names)
    return y, known or names


def check_classes(column: Column, y: np.ndarray, names: list[str]) -> None:
    """Ask about labels that may mean no label, several, or a measurement."""
    keep = f"--categorical {quoted(column.name)} if each is a class"
    doubtful = [name for name in names if name in GAPS or name.casefold() in NO_LABEL]
    if len(names) > 2 and names[0] == "-1" and all(name.isdecimal() for name in names[1:]):
        doubtful.append("-1")
    if doubtful:
        cause = f"could be a class or a missing label. Say --unlabelled {quoted(*doubtful)}, or {keep}."
        column.refuse(y == names.index(doubtful[0]), cause)
    if several := several_labels(names):
        column.refuse(y == names.index(several), f"is several labels. Keep one a node, or say {keep}.")
    if are_no_classes(names, np.bincount(y[y >= 0])):
        cause = f"is one of {len(names):,} different labels, which look like measurements or names"
        column.refuse(y == 0, f"{cause}. Group them, choose another --label-column, or say {keep}.")
    check_spelling(column, names)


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
