"""Why: alter the graph, ask the model again, and see what changed. Any model can be asked in this way."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import scipy.sparse as sp
from scipy.special import expit, logit
from tqdm import tqdm

from data import own
from data.graph import Graph
from data.own import scaling
from data.own.encoding import column_recipes
from predictions.quality import Row

PASSES = 40  # over the graph, for one ranking of columns or of neighbours
FIRST_GROUPS = 8
FEW_NODES = 1000  # below this, a score is noisy enough to average over several shuffles
MOST_SHUFFLES = 3
SHOWN = 5  # columns, and neighbours, of one answer
NEGLIGIBLE = 0.005  # a change in its log-odds
SAMPLED = 10_000  # rows that tell a column's usual value
EDGES = "(the edges)"
Features: TypeAlias = np.ndarray | sp.csr_array


def ranked(count: int, effect: Callable[[range], float], title: str) -> list[tuple[range, float]]:
    """The effect of each of `count` items, the largest in size first.

    More than PASSES items are tried in groups, and the group with the largest effect is halved in turn.
    """
    size = 1 if count <= PASSES else -(-count // FIRST_GROUPS)
    waiting = [range(start, min(start + size, count)) for start in range(0, count, size)]
    effects: dict[range, float] = {}
    for _ in tqdm(range(min(count, PASSES)), title, leave=False, delay=2, disable=None):
        if not waiting:
            group = max((group for group in effects if len(group) > 1), key=lambda group: abs(effects[group]))
            del effects[group]
            waiting = [group[: len(group) // 2], group[len(group) // 2 :]]
        group = waiting.pop(0)
        effects[group] = effect(group)
    effects |= {group: effect(group) for group in waiting}
    return sorted(effects.items(), key=lambda pair: -abs(pair[1]))


def group_name(names: Sequence[str], group: range) -> str:
    first, last = names[group[0]], names[group[-1]]
    return first if len(group) == 1 else f"{len(group):,} together, {first} to {last}"


def with_columns(graph: Graph, places: Sequence[np.ndarray], source: Features) -> Graph:
    """The graph with these columns of x taken from `source`. Sparse features stay sparse."""
    taken = np.isin(np.arange(graph.features), np.concatenate(places))
    if isinstance(graph.x, np.ndarray):
        return replace(graph, x=np.where(taken, source, graph.x))
    return replace(graph, x=sp.csr_array(graph.x * ~taken + source * taken).sorted_indices())


def with_edges_shuffled(graph: Graph, order: np.ndarray) -> Graph:
    """Each node takes another's place among the edges, and keeps its own features and label."""
    adj, listed = (
        None if matrix is None else matrix[order][:, order].sorted_indices()
        for matrix in (graph.adj, graph.listed_edges)
    )
    return replace(graph, adj=adj, listed_edges=listed)


def importance(graph: Graph, score: Callable[[Graph], float], nodes: int, edges: bool) -> list[Row]:
    """Permutation importance: the points of `score`, on so many nodes, that shuffling each column costs.

    With `edges`, the edges as a whole are ranked among the columns.
    """
    names, places = zip(*own.feature_columns(graph).items(), strict=True)
    shuffles = min(MOST_SHUFFLES, max(1, PASSES // len(names))) if nodes < FEW_NODES else 1
    orders = [np.random.default_rng(seed).permutation(graph.nodes) for seed in range(shuffles)]
    unshuffled = score(graph)

    def cost(shuffled: Callable[[np.ndarray], Graph]) -> float:
        return unshuffled - float(np.mean([score(shuffled(order)) for order in orders]))

    def of_columns(group: range) -> float:
        return cost(lambda order: with_columns(graph, [places[column] for column in group], graph.x[order]))

    costs = [(group_name(names, group), lost) for group, lost in ranked(len(names), of_columns, "columns")]
    if edges:
        costs.append((EDGES, cost(lambda order: with_edges_shuffled(graph, order))))
    return [
        {"shuffled": name, "points lost": lost} for name, lost in sorted(costs, key=lambda pair: -pair[1])
    ]


def with_usual_rows(x: Features, rows: np.ndarray) -> Features:
    """x with each column's interquartile mean in the rows of this mask.

    That clears a rare flag, category or word. A plain mean would leave a trace of it, which trees would see.
    """
    common = np.flatnonzero(np.mean(x != 0, axis=0) > 0.25)
    ordered = np.sort(sp.csr_array(x[:: 1 + len(rows) // SAMPLED][:, common]).toarray(), axis=0)
    quarter, usual = len(ordered) // 4, np.zeros(x.shape[1], np.float32)
    usual[common] = ordered[quarter : len(ordered) - quarter].mean(0)
    if isinstance(x, np.ndarray):
        return np.where(rows[:, None], usual, x)
    return sp.csr_array(x * ~rows[:, None] + sp.csr_array(rows[:, None]) @ sp.csr_array(usual[None]))


def without_edges(graph: Graph, node: int, neighbours: np.ndarray) -> Graph:
    cut = sp.csr_array(
        (np.ones(len(neighbours), bool), (np.full(len(neighbours), node), neighbours)), graph.adj.shape
    )
    return replace(graph, adj=(graph.adj - graph.adj * (cut + cut.T)).sorted_indices())


def values_of(graph: Graph, node: int) -> dict[str, str | None]:
    """A node's cells in the user's terms, decoded from its features. None is a gap, or a vector."""
    row = sp.csr_array(graph.x[[node]]).toarray()[0].astype(float)
    of_arrays = (graph.encoding or {}).get("matrix", {}).get("scales", {})

    def decoded(recipe: scaling.Recipe, z: np.ndarray) -> str | None:
        if "categories" in recipe:
            return ";".join(recipe["categories"][place] for place in z.nonzero()[0][:SHOWN]) or None
        recipe = {"scale": 1, "shift": 0, "fill": np.nan} | recipe | of_arrays.get(recipe["name"], {})
        value = scaling.unscaled(z, recipe)[0]
        if recipe["kind"] == "vector" or abs(value - recipe["fill"]) < 1e-6 * recipe["scale"]:
            return None
        if recipe["kind"] == "date":
            return str(np.datetime64(int(value + 0.01), "D"))
        return f"{round(value, 5 - int(np.log10(recipe['scale']))):z.9g}"  # x holds only so many digits

    return {recipe["name"]: decoded(recipe, row[places]) for recipe, places in column_recipes(graph)}


def of_answer(
    graph: Graph, node: int, probability: Callable[[Graph], float], edges: bool
) -> dict[str, list[Row]]:
    """Tables of the columns, and with `edges` the neighbours, that move an answer's `probability` most.

    A column is given its usual value on the node and its neighbours. A neighbour loses its edge to the node.
    """

    def log_odds(altered: Graph) -> float:
        return float(logit(np.clip(probability(altered), 1e-7, 1 - 1e-7)))

    def strongest(kind: str, names: Sequence[str], without: Callable[[range], Graph]) -> list[Row]:
        effects = ranked(len(names), lambda group: unaltered - log_odds(without(group)), f"{kind}s")
        return [
            {
                kind: group_name(names, group),
                "log-odds added": added,
                "probability without it": expit(unaltered - added),
            }
            for group, added in effects[:SHOWN]
            if abs(added) >= NEGLIGIBLE
        ]

    unaltered = log_odds(graph)
    neighbours = np.union1d(graph.adj[[node]].indices, graph.adj[:, [node]].nonzero()[0])
    usual = with_usual_rows(graph.x, np.isin(np.arange(graph.nodes), [node, *neighbours]))
    differs = abs(graph.x - usual).sum(0) > 0
    columns = {name: places for name, places in own.feature_columns(graph).items() if differs[places].any()}
    places = list(columns.values())
    by_column = strongest(
        "column", list(columns), lambda group: with_columns(graph, [places[c] for c in group], usual)
    )
    values = values_of(graph, node)

    ids = graph.node_ids[neighbours].tolist() if edges else []
    by_neighbour = strongest("neighbour", ids, lambda group: without_edges(graph, node, neighbours[group]))
    labels = dict(zip(ids, np.array([*graph.label_names, None])[graph.y[neighbours]], strict=False))
    return {
        "columns": [row | {"its value": values.get(row["column"])} for row in by_column],
        "neighbours": [row | {"its label": labels.get(row["neighbour"])} for row in by_neighbour],
    }
