"""The tables of the robustness study. robustness.py picks the runs."""

from itertools import product

from common import published
from data.prognn import DAGCN_OWN, RATES
from experiments.stages import ADAPTIVE, OWN_RATES, VICTIMS
from reports import robustness
from reports.cells import Cell, Results, method_name
from reports.robustness import ALL_RATES, ATTACKS, GRAPHS, LEANS, Study, percent, spec
from reports.table import Entry, Row, Table, minus, number, score, shortfalls, spread, theirs

PAIRED = "Differences are paired by seed, with a 95 % interval."


def published_attacks(results: Results) -> Table:
    study, rows = Study(results), []
    columns = {percent(rate): ("prognn", rate) for rate in ALL_RATES}
    columns |= {f"{percent(rate)}, DaGCN's": ("dagcn", rate) for _, rate in sorted(DAGCN_OWN)}
    for graph, name in GRAPHS.items():
        points = [(a, rate) for a, rate in columns.values() if a == "prognn" or (graph, rate) in DAGCN_OWN]
        for method in (*VICTIMS, "pro-gnn"):
            ours = [score(study.run(method, graph, *point)) for point in points if method in VICTIMS]
            printed = [theirs(published.accuracy(method, graph, spec(*point))) for point in points]
            label = method_name(method) if method in VICTIMS else "Pro-GNN"
            rows.append(Row(label, ours, printed, name, rival=True))
        if any(auto := [study.run("auto", graph, "prognn", rate) for rate in ALL_RATES]):
            rows.insert(-1, Row(robustness.AUTO, [*map(score, auto)], group=name, rival=True))
    about = (
        "Test accuracy in %, by the share of edges flipped, on Pro-GNN's attacked graphs. The MLP reads no "
        "edge, so its clean run stands in every column. On Citeseer at 20 and 25 %, DaGCN's published "
        "figures are for two graphs of its own. The published rows are the data behind DaGCN's plots; "
        "Pro-GNN's is second-hand, and it is not run here." + shortfalls(study.cells.values(), 1.5)
    )
    if any(row.label == robustness.AUTO for row in rows):
        about += " Auto is in neither paper, and has its one recipe for all graphs."
    return Table("Accuracy under Metattack", about, ["Victim", *columns], rows, groups="Graph")


def own_attacks(study: Study) -> list[tuple[str, float, str]]:
    """(graph, rate, attack), where some victim has met an attack of ours."""
    points = []
    for graph, rate in product(GRAPHS, OWN_RATES):
        attacks = [attack for attack in study.attacks(graph, rate) if attack != "dagcn"]
        if any(study.run(m, graph, a, rate) for m in VICTIMS[1:] for a in attacks if a != "prognn"):
            points += [(graph, rate, attack) for attack in attacks]
    return points


def own(results: Results) -> Table:
    study, rows = Study(results), []
    for graph, rate, attack in own_attacks(study):
        entries = [score(study.due(method, graph, attack, rate)) for method in VICTIMS[1:]]
        if attack in ("meta-self", ADAPTIVE["gcn"]):
            entries.append(
                minus(study.due("gcn", graph, attack, rate), study.run("gcn", graph, "prognn", rate))
            )
        rows.append(Row(ATTACKS.get(attack, attack), entries, group=f"{GRAPHS[graph]}, {percent(rate)}"))
    about = (
        "Test accuracy in %. DICE and random flips are controls; an adaptive attack follows one victim's own "
        "gradients. The last column is GCN under our attack minus GCN on Pro-GNN's graph: below zero, ours "
        f"is stronger. Pro-GNN's Pubmed graphs come from the approximate Metattack. {PAIRED}"
    )
    header = ["Attack", *map(method_name, VICTIMS[1:]), "Against Pro-GNN's"]
    return Table("Our own attacks and the controls", about, header, rows, groups="Graph, rate")


def worst(results: Results) -> Table:
    study, rows = Study(results), []
    for graph, rate in dict.fromkeys(point[:2] for point in own_attacks(study)):
        gcn = study.worst_case("gcn", graph, rate)
        for method in VICTIMS[1:]:
            run, met = study.worst_case(method, graph, rate), study.met(method, graph, rate)
            attack = next((attack for attack in met if met[attack] is run), "")
            leads: list[Entry] = [None, None]
            if method != "gcn":
                ours, base = (study.run(one, graph, "prognn", rate) for one in (method, "gcn"))
                leads = [minus(ours, base), minus(run, gcn)]
            count = number(sum(map(bool, met.values())) or None)
            entries = [score(run), ATTACKS.get(attack, attack), count, *leads]
            entries.append(minus(run, study.run("mlp", graph)))
            rows.append(Row(method_name(method), entries, group=f"{GRAPHS[graph]}, {percent(rate)}"))
    about = (
        "The lowest mean test accuracy over the attacks that were run. A further attack can only lower it, "
        "and only GCN, Mowst* and DaGCN have one aimed at them. Then the victim minus GCN, on Pro-GNN's "
        f"graph and with each under its own worst attack, and its worst case minus the MLP. {PAIRED}"
    )
    header = ["Victim", "Worst case", "Under", "Attacks", "Lead on Pro-GNN's", "Lead at worst", "Minus MLP"]
    return Table("The worst case over all attacks", about, header, rows, groups="Graph, rate")


def routing(results: Results) -> Table:
    study, rows = Study(results), []
    points = {percent(rate): ("prognn", rate) for rate in ALL_RATES}
    for (graph, name), (label, (method, layer)) in product(GRAPHS.items(), LEANS.items()):
        runs = [study.due(method, graph, *point) for point in points.values()]
        runs += [study.due(method, graph, ADAPTIVE.get(method, ADAPTIVE["gcn"]), r) for r in OWN_RATES]
        shares = [spread(robustness.lean(r, layer), 2, r.preset) if isinstance(r, Cell) else r for r in runs]
        if any(study.run(method, graph, "prognn", rate) for rate in RATES):
            rows.append(Row(label, shares, group=name))
    about = (
        "Means over the test nodes, on Pro-GNN's graphs and under the adaptive attack: Mowst's confidence c, "
        "and the DSKNN view's share of DaGCN's weights λ. A method that turns away from the attacked edges "
        "shows a rising share."
    )
    header = ["Share", *points, *(f"{percent(rate)}, adaptive" for rate in OWN_RATES)]
    return Table("Routing and assembling weights under attack", about, header, rows, groups="Graph")


TABLES = {
    "dagcn-attack": published_attacks,
    "attack-own": own,
    "attack-worst": worst,
    "attack-routing": routing,
}
