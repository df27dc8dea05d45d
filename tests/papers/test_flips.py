"""Lists of flips: the file, what is refused, and what `--perturb` finds."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import attacks
import data
import flips
import train_baseline
from common.errors import Unavailable, UserError
from common.files import ROOT
from data import synthetic
from data.graph import adjacency

PAIRS = np.array([[0, 2], [2, 1], [4, 0]])  # on the path below: add, remove, add


@pytest.fixture
def graph():
    """The path 0 - 1 - ... - 10."""
    path = adjacency(np.arange(10), np.arange(1, 11), 11)
    return replace(synthetic.small(11, 2, 4), adj=path, train=np.arange(4))


def edges(graph):
    return set(zip(*np.triu(graph.adj.toarray()).nonzero(), strict=True))


def test_a_saved_list_is_plain_and_changes_just_its_pairs(graph, tmp_path):
    flips.write(path := tmp_path / "f.csv", graph, PAIRS, {})
    assert path.read_text() == "source,target,action\n0,2,add\n2,1,remove\n4,0,add\n"
    attacked, label = flips.perturb(graph, str(path))
    assert edges(attacked) == edges(graph) - {(1, 2)} | {(0, 2), (0, 4)} and label == "f.csv"
    rebuilt = adjacency(*attacked.adj.nonzero(), 11)  # nothing marks the graph as attacked, or is left over
    assert attacked.content_hash == replace(graph, adj=rebuilt).content_hash
    assert attacked.adj.dtype == np.float32 and attacked.edges == 11


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text("=+-@' \",;\n\r\té0", min_size=1, max_size=4), min_size=11, max_size=11, unique=True))
def test_any_node_ids_come_back(graph, tmp_path, ids):
    graph = replace(graph, ids=np.array(ids))
    flips.write(path := tmp_path / "f.csv", graph, PAIRS, {})
    assert np.array_equal(flips.read(path, graph), PAIRS)


def test_an_empty_list_and_one_from_a_spreadsheet(graph, tmp_path):
    flips.write(path := tmp_path / "none.csv", graph, PAIRS[:0], {})
    assert flips.perturb(graph, str(path))[0].content_hash == graph.content_hash
    (path := tmp_path / "f.csv").write_bytes(b"\xef\xbb\xbfSource, Target,Action\r\n0, 2, Add\r\n\r\n")
    assert flips.read(path, graph).tolist() == [[0, 2]]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("0,99,add", "line 2: synthetic has no node '99'"),
        ("0,2,toggle", "add or remove"),
        ("3,3,add", "itself"),
        ("0,2,add\n2,0,remove", "line 3: the pair is already flipped on line 2"),
        ("0,1,add", "already has"),
        ("0,5,remove", "does not have"),
        ("0,5", "found 2 cells"),
        ("0,5,\udcff", "UTF-8"),
    ],
)
def test_bad_lines_are_named(graph, tmp_path, lines, message):
    (path := tmp_path / "f.csv").write_text(f"source,target,action\n{lines}\n", errors="surrogateescape")
    with pytest.raises(UserError, match=message):
        flips.perturb(graph, str(path))


def test_a_list_for_another_graph_or_split_is_refused(graph, tmp_path):
    flips.write(path := tmp_path / "f.csv", graph, PAIRS, {"seed": 0})
    with pytest.raises(UserError, match="another graph"):
        flips.read(path, flips.apply(graph, np.array([[7, 9]])))
    with pytest.raises(UserError, match="another split"):
        flips.read(path, other_split := replace(graph, train=np.arange(5)))
    flips.sidecar(path).write_text("{")
    with pytest.raises(UserError, match="damaged"):
        flips.read(path, graph)
    flips.sidecar(path).unlink()
    assert np.array_equal(flips.read(path, other_split), PAIRS)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("missing.csv", "no such file"),
        (".", "folder"),
        ("nettack:0.1", "The attacks are"),
        ("dice:much", "as a number"),
        ("dice:20", "5 % is 0.05"),
        ("prognn:0.2", "published for cora-lcc"),
        ("dice+degree:0.2", "attacks.py --dataset synthetic --method dice --degree-test --rate 0.2"),
    ],
)
def test_bad_specs_say_what_to_do(graph, spec, message):
    with pytest.raises(UserError, match=message):
        flips.perturb(graph, spec)


def test_directed_graphs_are_refused_and_rate_zero_is_clean(graph):
    with pytest.raises(UserError, match="directed"):
        flips.perturb(replace(graph, directed=True), "dice:0.1")
    assert flips.perturb(graph, "meta-self:0") == (graph, "meta-self:0")


@pytest.mark.parametrize("attack", ["prognn", "meta-self", "adaptive-gcn"])
def test_a_rate_of_less_than_one_flip_never_trains_on_the_clean_graph(attack, trainer, tmp_path):
    done = trainer(train_baseline, "--dataset", ROOT / "example", "--perturb", f"{attack}:0.001", status=1)
    assert "less than one flip" in done.err and not list((tmp_path / "out").rglob("*.json"))


def test_every_name_of_an_attack_reads_back():
    names = [*flips.NAMES, "dice+degree", "evasion-mowst-star-gcn+features", "adaptive-mine.py:Net+degree"]
    assert all(flips.attack_named(name).name == name for name in names)


def test_the_budget_is_not_lost_to_rounding(graph):
    hundred = replace(graph, adj=adjacency(np.arange(100), np.arange(1, 101), 101))
    assert flips.budget(hundred, 0.29) == 29 and flips.budget(hundred, np.float64(0.299)) == 29


def test_which_stored_list_is_found(graph, tmp_path, monkeypatch):
    monkeypatch.setattr(flips, "COMMITTED", tmp_path / "committed")

    def store(folder, first, count, **about):
        pairs = np.array([(first, first + 2 + k) for k in range(count)])
        today = attacks.identity(graph, flips.Attack("dice"))
        flips.write(folder / f"{first}.csv", graph, pairs, today | about)

    store(flips.COMMITTED, 0, 4, seed=0)
    store(flips.cache_folder(graph), 1, 5, seed=0, code="since edited")
    store(flips.cache_folder(graph), 2, 1, seed=0)
    store(flips.cache_folder(graph), 3, 2, seed=1)
    (flips.cache_folder(graph) / "damaged.csv").touch()
    (flips.cache_folder(graph) / "damaged.csv.json").touch()
    found = [flips.find(graph, "dice", count / 10) for count in (1, 2, 3)]
    assert [(pairs[0, 0], len(pairs)) for pairs in found] == [(2, 1), (3, 2), (0, 3)]
    for other, attack, rate in (
        (graph, "dice", 0.5),
        (graph, "random", 0.1),
        (replace(graph, train=PAIRS[0]), "dice", 0.1),
        (replace(graph, y=np.r_[graph.y[:-1], 1 - graph.y[-1]]), "dice", 0.1),  # DICE reads every label
    ):
        with pytest.raises(Unavailable):
            flips.find(other, attack, rate)


def test_published_graphs_need_their_own_split(real):
    graph = real("citeseer-lcc")
    prognn, dagcn = (flips.perturb(graph, f"{source}:0.2")[0] for source in flips.PUBLISHED)
    assert [abs(one.adj - graph.adj).nnz // 2 for one in (prognn, dagcn)] == [flips.budget(graph, 0.2)] * 2
    assert prognn.content_hash != dagcn.content_hash
    with pytest.raises(UserError, match="Pro-GNN's split"):
        flips.perturb(data.load("citeseer-lcc", 0, "fractional"), "prognn:0.2")


@pytest.mark.parametrize("path", sorted(flips.COMMITTED.glob("*.csv")), ids=lambda path: path.stem)
def test_the_committed_lists_fit_their_graphs_and_stand_for_todays_attacks(real, path):
    about = flips.provenance(path)
    of_the_study = "-split" in path.stem and about["dataset"].endswith("-lcc")
    graph = real(about["dataset"], seed=about["seed"], split="nettack" if of_the_study else None)
    attacked, _ = flips.perturb(graph, f"{about['attack']}:{round(about['flips'] / graph.edges, 2)}")
    assert abs(attacked.adj - graph.adj).nnz == 2 * about["flips"] and attacked.degree.min() > 0


def test_a_list_of_other_code_counts_if_it_replays_and_is_no_edit_of_this_commit(tmp_path, monkeypatch):
    monkeypatch.setattr(flips, "COMMITTED", tmp_path / "committed")
    graph, path = data.load("synthetic"), flips.COMMITTED / "list.csv"
    pairs, about = attacks.generate(graph, flips.Attack("random"), flips.budget(graph, 0.02))
    monkeypatch.setenv("GRAPH_CACHE", str(tmp_path / "empty"))
    earlier = about | {"code": "other", "commit": "another"}

    flips.write(path, graph, pairs, earlier)
    assert np.array_equal(flips.find(graph, "random", 0.02), pairs)
    last_differs = np.r_[pairs[:-1], [[0, graph.nodes - 1]]]
    for stored, provenance in ((last_differs, earlier), (pairs, about | {"code": "other"})):
        flips.write(path, graph, stored, provenance)
        with pytest.raises(Unavailable, match="other code"):
            flips.find(graph, "random", 0.02)
