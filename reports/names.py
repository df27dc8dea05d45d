"""What methods, graphs and the conditions of a run are called in tables and figures."""

from collections.abc import Iterable
from dataclasses import dataclass

from common.errors import printable
from common.methods import mixture
from common.runs import Record
from data.catalogue import GRAPHS

METHODS = {"mlp": "MLP", "sgc": "SGC", "gcn": "GCN", "sage": "GraphSAGE", "gin": "GIN", "gat": "GAT",
           "appnp": "APPNP", "gcn-lpa": "GCN-LPA", "dagnn": "DAGNN", "wgcn": "ωGCN", "aero": "AERO-GNN",
           "gpr": "GPR-GNN", "adagcn": "AdaGCN", "moe-gcn": "GraphMoE-GCN", "moe-sage": "GraphMoE-SAGE",
           "jaccard": "GCN-Jaccard", "grand": "GRAND", "gcnii": "GCNII", "gcn-erl": "GCN + entropy loss",
           "tunedgnn-gcn": "tunedGNN GCN", "tunedgnn-sage": "tunedGNN SAGE",
           "dagcn": "DaGCN", "tutor": "Tutor", "deep": "Deep GNN", "auto": "Auto"}  # fmt: skip
VARIANTS = {"": "Mowst", "star-": "Mowst*", "joint-": "Mowst joint", "held-out-": "Mowst, held-out gate"}
DATASETS = {"cora": "Cora", "citeseer": "Citeseer", "pubmed": "Pubmed", "computers": "Computers",
            "photo": "Photo", "physics": "Physics", "cs": "CS", "amherst41": "Amherst41",
            "cornell5": "Cornell5", "johnshopkins55": "JohnsHopkins55", "twitch-de": "Twitch-DE",
            "actor": "Actor", "squirrel-filtered": "Squirrel-filtered",
            "chameleon-filtered": "Chameleon-filtered", "minesweeper": "Minesweeper", "tolokers": "Tolokers",
            "flickr": "Flickr", "ogbn-products": "ogbn-products",
            "ogbn-arxiv": "ogbn-arxiv", "penn94": "Penn94", "pokec": "pokec", "twitch-gamer": "twitch-gamer",
            "cora-lcc": "Cora-LCC", "citeseer-lcc": "Citeseer-LCC",
            "pubmed-prognn": "Pubmed-ProGNN"}  # fmt: skip


def known_first(name: str, known: Iterable[str]) -> tuple[int, str]:
    """A key that sorts known names in their own order, and the rest after them."""
    return [*known, name].index(name), name


def graph_name(dataset: str) -> str:
    return DATASETS.get(dataset, dataset)


def method_name(method: str) -> str:
    """Our controls for Mowst have no gate, so their names do not say Mowst."""
    variant, listed = mixture(method)
    if variant is None:
        return METHODS.get(method, printable(method))
    experts = [METHODS.get(expert, printable(expert)) for expert in listed]
    if variant == "alone-":
        return f"{experts[-1]}, trained as long"
    if variant == "average-":
        return f"Mean of {', '.join(experts[:-1]) or 'MLP'} and {experts[-1]}"
    return f"{VARIANTS[variant]} ({'+'.join(experts)})"


@dataclass(frozen=True, order=True)
class Condition:
    """A graph with a kind of split and a perturbation. Only runs under one condition can be compared."""

    order: tuple[int, str]
    dataset: str
    unusual: bool  # not a named graph under its usual split, which is what published figures are for
    graph: str
    split: str
    perturb: str
    own: bool
    directed: bool
    synthetic: bool

    @classmethod
    def of(cls, record: Record) -> "Condition":
        dataset, graph, split, perturb = (record[key] for key in ("dataset", "graph", "split", "perturb"))
        own, directed, synthetic = (bool(record.get(key)) for key in ("own", "directed", "synthetic"))
        unusual = own or dataset not in GRAPHS or split != GRAPHS[dataset].split
        order = known_first(dataset, DATASETS)
        return cls(order, dataset, unusual, graph, split, perturb, own, directed, synthetic)

    @property
    def name(self) -> str:
        remarks = {
            f"own files {self.graph[:6]}": self.own,  # the hash tells two versions of a folder apart
            "synthetic data": self.synthetic,
            f"{self.split} split": self.unusual,
            "directed": self.directed,
            f"under {self.perturb}": bool(self.perturb),
        }
        title = self.dataset if self.own else graph_name(self.dataset)
        said = ", ".join(remark for remark, holds in remarks.items() if holds)
        return printable(f"{title} ({said})" if said else title)
