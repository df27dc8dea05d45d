"""The cells of the stages and the items; and Mowst's own graphs, on a small mock of pokec's files."""

import json
from dataclasses import replace

import numpy as np
import pytest
import scipy.io
from processes import in_this_process

import attacks
import data
import flips
import ooc
from common import runs, settings
from common.files import cache_dir
from data.catalogue import GRAPHS
from engine import cli, presets
from experiments import jobs, plan, progress, reproduce, search_space, stages
from experiments.stages import ITEMS, STAGES
from reports import archive
from reports.cells import read


def by_part(stage, out):
    return runs.grouped(stage(out), key=lambda cell: cell.part)


def resolved(cell, graph):
    trainer, args = progress.parsed(cell)
    return presets.resolve(trainer, graph, args.preset, settings.given(args, trainer.settings_class))


def test_every_cell_is_a_valid_command_for_the_method_it_names(tmp_path):
    cells = [cell for stage in STAGES.values() for cell in stage(tmp_path)]
    assert len({tuple(cell.command) for cell in cells}) == len(cells)
    for cell in cells:
        data.describe(cell.graph)
        if cell.method == "ooc":
            assert ooc.parse(cell.command[1:]).dataset == cell.graph
            continue
        trainer, args = progress.parsed(cell)
        given = settings.given(args, trainer.settings_class)
        values = presets.from_tables(trainer, ["general"], given) | given
        assert trainer.method_name(settings.create(trainer.settings_class, values)) == cell.method
        assert args.preset != "tuned"  # which a user's search would change


def test_the_dagcn_stage_has_the_whole_table(tmp_path):
    main = by_part(stages.dagcn, tmp_path)["main"]
    assert len({(cell.method, cell.graph) for cell in main}) == len(main) == 8 * 7
    assert {cell.seeds for cell in main} == {10}


def test_the_mowst_stage_gives_every_row_the_same_graphs_and_seeds(tmp_path):
    parts = by_part(stages.mowst, tmp_path)
    for part in ("main", "paper"):
        assert len({(cell.method, cell.graph) for cell in parts[part]}) == 18 * 6
        assert len({(cell.graph, cell.seeds) for cell in parts[part]}) == 6
    for cell in parts["main"] + parts["figures"]:
        assert (data.describe(cell.graph).split == "fractional") != ("--split fractional" in cell.flags)
    pair = [cell for cell in parts["figures"] if "star" in cell.method and cell.graph == "pubmed"]
    assert len(pair) == 2 and pair[0].flags == pair[1].flags


def test_the_papers_graphs_follow_the_authors_recipe(tmp_path):
    toy = data.load("synthetic")
    for cell in by_part(stages.mowst, tmp_path)["paper"]:
        chosen = resolved(cell, replace(toy, name=cell.graph, split="public"))
        s = chosen.settings
        assert (chosen.preset, s.optimiser, s.patience) == ("released", "adamw", 100), cell
        assert s.batch_norm == (cell.method not in ("gat", "adagcn"))
        assert ("--directed" in cell.command) == (cell.graph in ("pokec", "twitch-gamer"))
        assert cell.seeds == (5 if cell.graph in ("penn94", "pokec", "twitch-gamer") else 10)
        if cell.method in stages.MIXED:
            assert s.hidden == presets.tables("mowst.toml")[s.strong][cell.graph]["hidden"]
        else:
            assert plan.trials(cell) == {"gpr": 60, "adagcn": 12, "moe-gcn": 30, "moe-sage": 30}.get(
                cell.method, 15
            )


@pytest.fixture
def pokec(monkeypatch):
    """A directed ring of 24 nodes with five splits, in the upstream formats."""
    rng, nodes, facts = np.random.default_rng(0), np.arange(24), GRAPHS["pokec"]
    graph_file, split_file = (cache_dir() / name for name in facts.files)
    split_file.parent.mkdir(parents=True)
    arrays = {
        "edge_index": [nodes, (nodes + 1) % 24],
        "node_feat": rng.normal(size=(24, 3)),
        "label": nodes % 2,
    }
    scipy.io.savemat(graph_file, arrays | {"num_nodes": 24})
    orders = (np.split(rng.permutation(nodes), [12, 18]) for _ in range(5))
    np.save(
        split_file,
        [dict(zip(("train", "valid", "test"), map(np.ndarray.tolist, o), strict=True)) for o in orders],
    )
    monkeypatch.setitem(GRAPHS, "pokec", replace(facts, nodes=24, edges=24, arcs=24, features=3))
    monkeypatch.delenv("GRAPH_MIRROR", raising=False)


def test_a_baseline_on_pokec_is_searched_and_then_run_on_five_directed_splits(
    pokec, tmp_path, monkeypatch, capsys
):
    (grid := tmp_path / "grid.toml").write_text("[baseline]\nlr = [0.0, 0.1]\nepochs = [3]\n")
    monkeypatch.setattr(search_space, "GRID", grid)
    monkeypatch.setattr(jobs.Local, "execute", in_this_process)
    monkeypatch.setattr(jobs, "stop_like_ctrl_c", lambda: None)
    monkeypatch.setattr(reproduce, "write_up", lambda out, names: True)
    words = [
        "mowst-table1",
        "--only",
        "pokec",
        "gcn",
        "--long",
        "--workers=1",
        "--device=cpu",
        f"--out={tmp_path}",
    ]

    def left():
        capsys.readouterr()
        reproduce.main([*words, "--plan"])
        return {line.split()[1] for line in capsys.readouterr().out.splitlines() if line.startswith("python")}

    assert left() == {"search.py", "train_baseline.py"}
    assert reproduce.main(words) == 0
    (path,) = tmp_path.glob("paper-grid/tuned/*.json")
    winner, records = json.loads(path.read_text()), list(runs.read_all(tmp_path))
    assert (winner["search"]["trials"], winner["search"]["seeds"]) == (2, [0])
    assert len({record["task"] for record in records}) == len(records) == 5
    for record in records:
        assert (
            record["directed"]
            and record["settings"] == winner["settings"]
            and record["settings"]["batch_norm"]
        )
    assert records[0]["val_acc"] == pytest.approx(winner["search"]["val_score"], abs=1e-3)
    assert left() == set() and not (tmp_path / "tuned").exists()

    grid.write_text("[baseline]\nlr = [0.0, 0.2]\nepochs = [3]\n")
    assert left() == {"search.py", "train_baseline.py"}


def test_every_row_trains_on_a_directed_graph(pokec, tmp_path):
    for cell in stages.narrowed(list(stages.mowst(tmp_path)), {"pokec"}):
        trainer, _ = progress.parsed(cell)
        short = ["--epochs=2", "--seeds=1", "--device=cpu", f"--out={tmp_path}"]
        short += ["--rounds=1"] if cell.method in stages.MIXED else []
        cli.main(trainer, None, [*replace(cell, tuned_in=None).command[1:], *short])
    assert {(r["method"], r["directed"]) for r in runs.read_all(tmp_path)} == {
        (method, True) for method in (*stages.PLAIN, *stages.MIXED)
    }


def test_the_attack_stage(tmp_path):
    stage = list(stages.attack(tmp_path))

    def met(method, graph):
        return {cell.perturb for cell in stage if (cell.method, cell.graph) == (method, graph)}

    published = {"", "prognn:0.05", "prognn:0.1", "prognn:0.15", "prognn:0.2", "prognn:0.25"}
    assert met("mlp", "cora-lcc") == {""} and met("gat", "pubmed-prognn") == published
    assert met("gat", "citeseer-lcc") == met("gcn", "citeseer-lcc")
    assert met("dagcn", "pubmed-prognn") == published | {"meta-self:0.05", "dice:0.05", "random:0.05"}
    assert met("dagcn", "citeseer-lcc") - met("dagcn", "cora-lcc") == {"dagcn:0.2", "dagcn:0.25"}
    assert met("dagcn", "cora-lcc") - met("gcn", "cora-lcc") == {"adaptive-dagcn:0.05", "adaptive-dagcn:0.2"}
    for wanted in {cell.flip_list for cell in stage} - {None}:
        args = attacks.parser().parse_args(wanted.command[1:])
        assert attacks.Attack(args.method, victim=args.victim).name == wanted.attack
        assert flips.budget(data.describe(args.dataset), args.rate) == wanted.count


def test_the_stage_beyond_the_papers(tmp_path):
    parts = by_part(stages.beyond, tmp_path)
    tutor = {cell.graph: cell for cell in parts["combined"] if cell.method == "tutor"}
    for cell in parts["parts"]:  # an ablation pairs with the whole model, seed for seed
        whole = tutor[cell.graph]
        assert (cell.command[:-2], cell.command[-1], cell.seeds) == (whole.command, "0", whole.seeds)
    experts = {(cell.graph, cell.flags, cell.seeds) for cell in stages.mowst(tmp_path)}
    assert {(cell.graph, cell.flags, cell.seeds) for cell in parts["gate"]} <= experts
    assert len({(cell.flags, cell.seeds) for cell in parts["defaults"]}) == 1


def test_auto_and_its_rivals_get_the_same_graphs_seeds_and_metric(tmp_path):
    parts = by_part(stages.beyond, tmp_path)
    for graph, cells in runs.grouped(parts["untuned"] + parts["searched"], lambda cell: cell.graph).items():
        assert {cell.method for cell in cells} == {"auto", "gcn", "deep"}
        assert {(cell.seeds, "roc-auc" in cell.command) for cell in cells} == {(10, graph == "minesweeper")}
    victim = {(cell.graph, cell.flags, cell.seeds) for cell in stages.attack(tmp_path)}
    auto = [(cell.graph, cell.flags, cell.seeds) for cell in parts["attacked"] if cell.method == "auto"]
    assert len(auto) == 3 * 6 and set(auto) <= victim


def test_a_stage_makes_its_own_search_and_the_report_keeps_its_cost(tmp_path, monkeypatch, capsys):
    (space := tmp_path / "space.toml").write_text("[baseline]\nlr = [0.01, 0.1]\nepochs = [3]\n")
    monkeypatch.setattr(search_space, "SPACES", space)
    monkeypatch.setattr(stages, "SEARCHED_GRAPHS", ["synthetic"])
    monkeypatch.setattr(stages, "SEARCH_TRIALS", 2)
    monkeypatch.setattr(jobs.Local, "execute", in_this_process)
    monkeypatch.setattr(jobs, "stop_like_ctrl_c", lambda: None)
    monkeypatch.setattr(reproduce, "write_up", lambda out, names: True)
    words = ["beyond", "--only=searched", "--seeds=1", "--workers=1", "--device=cpu", f"--out={tmp_path}"]

    def left():
        capsys.readouterr()
        reproduce.main([*words, "--plan"])
        return {line.split()[1] for line in capsys.readouterr().out.splitlines() if line.startswith("python")}

    assert reproduce.main(words) == 0
    assert left() == set() and not (tmp_path / "tuned").exists()
    (path,) = tmp_path.glob("gcn-search/tuned/*.json")
    winner = json.loads(path.read_text())
    archive.archive([tmp_path], tmp_path / "kept")
    (record,) = runs.read_all(tmp_path / "kept")
    assert record["settings"] == winner["settings"] and record["cpu_seconds"] > 0
    assert record["search"] == {"trials": 2, "cpu_seconds": winner["search"]["cpu_seconds"]}

    monkeypatch.setattr(stages, "SEARCH_TRIALS", 3)
    assert left() == {"search.py", "train_baseline.py"}
    path.write_text(json.dumps(winner | {"settings": winner["settings"] | {"lr": 0.5}}))  # a later search's
    assert "search" not in read(tmp_path)[0]


def test_an_item_names_only_words_of_its_stage(tmp_path):
    for name, item in ITEMS.items():
        assert name.partition("-")[0] in STAGES  # the installed command knows an item by this
        cells = stages.cells_of(item.stage, tmp_path) if item.stage else []
        known = {word for words in stages.names_in(cells).values() for word in words}
        assert set(" ".join(item.selections).split()) <= known
        assert bool(stages.cells_of(name, tmp_path)) == bool(item.stage)


def test_an_item_needs_just_its_own_cells(tmp_path):
    ablation = stages.cells_of("dagcn-ablation", tmp_path)
    assert {cell.method for cell in ablation} == {"dagcn"} and len(ablation) == 3 * 4
    assert {cell.graph for cell in stages.cells_of("dagcn-sensitivity", tmp_path)} == {"cora"}
    assert {cell.method for cell in stages.cells_of("dagcn-counts", tmp_path)} == {"ooc"}
