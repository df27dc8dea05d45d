"""The cells of our table files and stages."""

from dataclasses import replace

import attacks
import data
import flips
import ooc
from common import settings
from engine import presets
from experiments import commands, plan, reproduce
from experiments.commands import FlipList
from reports import table_files
from reports.table_files import FULL, items, ours, stages


def test_every_cell_is_a_valid_command_for_the_method_it_names(tmp_path):
    for cell in {cell for name in table_files.our_names() for cell in ours(name).cells.values()}:
        if cell.method == "ooc":
            assert ooc.parse(commands.training(cell, tmp_path)[1:]).dataset == cell.dataset
            continue
        trainer, args = commands.trainer_of(cell), commands.parsed(cell, tmp_path)
        given = settings.given(args, trainer.settings_class)
        values = presets.from_tables(trainer, ["general"], given) | given
        assert trainer.method_name(settings.create(trainer.settings_class, values)) == cell.method
        assert args.preset != "tuned"  # which a user's search would change
        if wanted := FlipList.of(cell):
            args = attacks.parser().parse_args(wanted.command[1:])
            name = flips.Attack(args.method, victim=args.victim).name
            assert (args.dataset, f"{name}:{args.rate}") == (cell.dataset, cell.perturb)


def test_the_stages_make_every_cell_of_every_table_and_none_twice():
    made = [cell for name in stages() for cell in reproduce.distinct(reproduce.cells_of(name))]
    everything = [cell for name in table_files.our_names() for cell in ours(name).cells.values()]
    assert len(set(made)) == len(made) and set(made) == set(reproduce.distinct(everything))
    for name, item in items().items():
        assert name.partition("-")[0] in stages()  # the installed command knows an item by this
        assert set(item.tables) <= set(table_files.our_names())


def test_what_gains_nothing_is_not_in_the_full_reproduction():
    def held_out(names):
        return [cell for name in names for cell in reproduce.cells_of(name) if "held-out" in cell.method]

    assert not held_out(FULL) and held_out(["extras"]) == reproduce.cells_of("extras")


def test_the_papers_graphs_follow_the_authors_recipe(tmp_path):
    toy = data.load("synthetic")
    for cell in ours("mowst-table1-paper").cells.values():
        trainer, args = commands.trainer_of(cell), commands.parsed(cell, tmp_path)
        graph = replace(toy, name=cell.dataset, split="public")
        chosen = presets.resolve(trainer, graph, args.preset, settings.given(args, trainer.settings_class))
        s = chosen.settings
        assert (chosen.preset, s.optimiser, s.patience) == ("released", "adamw", 100), cell
        assert s.batch_norm == (cell.method not in ("gat", "adagcn"))
        assert bool(args.directed) == (cell.dataset in ("pokec", "twitch-gamer"))
        assert cell.seeds == (5 if cell.dataset in ("penn94", "pokec", "twitch-gamer") else 10)
        if cell.method.startswith("mowst"):
            assert s.hidden == presets.tables("mowst.toml")[s.strong][cell.dataset]["hidden"]
        else:
            points = {"gpr": 60, "adagcn": 12, "moe-gcn": 30, "moe-sage": 30}
            assert plan.search_runs(cell) == points.get(cell.method, 15)


def test_the_attacks_that_each_victim_meets():
    stage = reproduce.cells_of("attack")

    def met(method, graph):
        return {cell.perturb for cell in stage if (cell.method, cell.dataset) == (method, graph)}

    published = {"", "prognn:0.05", "prognn:0.1", "prognn:0.15", "prognn:0.2", "prognn:0.25"}
    assert (
        met("mlp", "cora-lcc") == {"", "adaptive+features:0.2"} and met("gat", "pubmed-prognn") == published
    )
    assert met("gat", "citeseer-lcc") == met("gcn", "citeseer-lcc")
    assert met("dagcn", "pubmed-prognn") == published | {"meta-self:0.05", "dice:0.05", "random:0.05"}
    assert met("dagcn", "citeseer-lcc") - met("dagcn", "cora-lcc") == {"dagcn:0.2", "dagcn:0.25"}
    assert met("dagcn", "cora-lcc") - met("gcn", "cora-lcc") == set()
    assert {"adaptive:0.05", "evasion:0.2", "adaptive+features:0.2"} <= met("auto", "cora-lcc")
