"""The named graphs: their sizes, their files, and the reader of those files."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from data import linkx, npz, ogbn, planetoid, prognn, synthetic
from data.graph import Graph
from data.reading import Parsed


@dataclass(frozen=True)
class Facts:
    nodes: int
    edges: int  # undirected pairs, counted once
    features: int
    classes: int
    split: str  # the default
    read: Callable[..., Parsed]  # takes the paths of `files`
    files: tuple[str, ...]
    verified: bool = True  # has the reader met the real files? If not, the counts are the published ones
    arcs: int | None = None  # the edges under directed=True, where the files give a direction
    synthetic: bool = False

    def mismatch(self, graph: Graph) -> str:
        """How a graph's counts differ. Published ones may include loops, repeats or a spare column."""
        counts = [
            ("nodes", graph.nodes, self.nodes, 0),
            ("edges", graph.edges, self.arcs if graph.directed and self.arcs else self.edges, 0.001),
            ("features", graph.features, self.features, 0.001),
            ("classes", graph.classes, self.classes, 0),
        ]
        return "; ".join(
            f"{count:,} {what}, not {published:,}"
            for what, count, published, slack in counts
            if abs(count - published) > slack * published
        )


shchur = partial(npz.read_gnn_benchmark, binary=True)  # Coauthor's word counts become 0 or 1, as in DaGCN

# fmt: off
GRAPHS = {
    "cora": Facts(2_708, 5_278, 1_433, 7, "public", planetoid.read, planetoid.files("cora")),
    "citeseer": Facts(3_327, 4_552, 3_703, 6, "public", planetoid.read, planetoid.files("citeseer")),
    "pubmed": Facts(19_717, 44_324, 500, 3, "public", planetoid.read, planetoid.files("pubmed")),
    "computers": Facts(13_752, 245_861, 767, 10, "per-class", shchur,
                       ("gnn-benchmark/amazon_electronics_computers.npz",)),
    "photo": Facts(7_650, 119_081, 745, 8, "per-class", shchur,
                   ("gnn-benchmark/amazon_electronics_photo.npz",)),
    "cs": Facts(18_333, 81_894, 6_805, 15, "per-class", shchur, ("gnn-benchmark/ms_academic_cs.npz",)),
    "physics": Facts(34_493, 247_962, 8_415, 5, "per-class", shchur, ("gnn-benchmark/ms_academic_phy.npz",)),
    "amherst41": Facts(2_235, 90_954, 1_193, 2, "fractional", linkx.read_facebook,
                       ("linkx/facebook100/Amherst41.mat",)),
    "cornell5": Facts(18_660, 790_777, 4_735, 2, "fractional", linkx.read_facebook,
                      ("linkx/facebook100/Cornell5.mat",)),
    "johnshopkins55": Facts(5_180, 186_586, 2_406, 2, "fractional", linkx.read_facebook,
                            ("linkx/facebook100/Johns Hopkins55.mat",)),
    "synthetic": Facts(600, 1_428, 200, 4, "per-class", lambda: (synthetic.small(), []), (), synthetic=True),
    "twitch-de": Facts(9_498, 153_138, 3_170, 2, "fractional", linkx.read_twitch, linkx.TWITCH_DE),
    "actor": Facts(7_600, 26_659, 932, 5, "fractional", npz.read_heterophilous, ("heterophilous/actor.npz",)),
    "tolokers": Facts(11_758, 519_000, 10, 2, "public", npz.read_heterophilous,
                      ("heterophilous/tolokers.npz",)),
    "minesweeper": Facts(10_000, 39_402, 7, 2, "public", npz.read_heterophilous,
                         ("heterophilous/minesweeper.npz",), synthetic=True),
    "squirrel-filtered": Facts(2_223, 46_998, 2_089, 5, "public", npz.read_heterophilous,
                               ("heterophilous/squirrel_filtered.npz",)),
    "chameleon-filtered": Facts(890, 8_854, 2_325, 5, "public", npz.read_heterophilous,
                                ("heterophilous/chameleon_filtered.npz",)),
    "cora-lcc": Facts(2_485, 5_069, 1_433, 7, "public", prognn.read_component, prognn.files("cora")),
    "citeseer-lcc": Facts(2_110, 3_668, 3_703, 6, "public", prognn.read_component, prognn.files("citeseer")),
    "pubmed-prognn": Facts(19_717, 44_324, 500, 3, "public", prognn.read_pubmed, prognn.files("pubmed")),
    "flickr": Facts(89_250, 449_878, 500, 7, "public", npz.read_flickr, npz.FLICKR, verified=False),
    "ogbn-arxiv": Facts(169_343, 1_157_799, 128, 40, "public", partial(ogbn.read_zip, "ogbn-arxiv"),
                        ("ogb/arxiv.zip",), verified=False, arcs=1_166_243),
    "ogbn-products": Facts(2_449_029, 61_859_140, 100, 47, "public", partial(ogbn.read_zip, "ogbn-products"),
                           ("ogb/products.zip",), verified=False),
    "penn94": Facts(41_554, 1_362_229, 4_814, 2, "public", linkx.read_facebook,
                    ("linkx/facebook100/Penn94.mat", "linkx/splits/fb100-Penn94-splits.npy"), verified=False),
    "pokec": Facts(1_632_803, 22_301_964, 65, 2, "public", linkx.read_pokec,
                   ("linkx/pokec.mat", "linkx/splits/pokec-splits.npy"), verified=False, arcs=30_622_564),
    "twitch-gamer": Facts(168_114, 6_797_557, 7, 2, "public", linkx.read_twitch_gamer,
                          ("linkx/twitch_gamers.zip", "linkx/splits/twitch-gamer-splits.npy"),
                          verified=False, arcs=6_797_557),
}
# fmt: on

# One 60 / 20 / 20 split each, under which Luo et al. (2024) report their tuned GNNs.
TUNEDGNN_SPLITS = {
    "computers": "tunedgnn/amazon-computer_split.npz",
    "photo": "tunedgnn/amazon-photo_split.npz",
    "cs": "tunedgnn/coauthor-cs_split.npz",
    "physics": "tunedgnn/coauthor-physics_split.npz",
}
