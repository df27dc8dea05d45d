"""attacks.py: what a list of flips guarantees, its cache, and what is refused."""

import importlib.util
import json
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import wraps
from pathlib import Path

import numpy as np
import pytest
import torch

import attacks
import data
import flips
import train_baseline
from attacks import Attack
from common.errors import Unavailable, UserError
from common.files import ROOT
from data import synthetic
from data.graph import adjacency
from engine import cli
from experiments import attack_cache


@pytest.fixture
def graph():
    return replace(synthetic.small(60, 3, 30), train=np.arange(15))


@pytest.fixture
def calls(monkeypatch):
    """Lists the flips that are really computed, and interrupts at number `calls.stop`."""

    class Calls(list):
        stop = None

    made, greedy = Calls(), attacks.greedy

    @wraps(greedy)
    def counting(graph, attack, next_flip, done=()):
        def counted(constraints, rng):
            if len(constraints.history) == made.stop:
                raise KeyboardInterrupt
            made.append(len(constraints.history))
            return next_flip(constraints, rng)

        return greedy(graph, attack, counted, done)

    monkeypatch.setattr(attacks, "greedy", counting)
    return made


def generate(graph, count, method="meta-self", **options):
    return attacks.generate(graph, Attack(method, **options), count)[0]


def ring(nodes):
    graph = synthetic.small(nodes, 2, 5)
    adj = adjacency(np.arange(nodes), np.roll(np.arange(nodes), 1), nodes)
    return replace(graph, adj=adj, train=np.arange(3))


def test_each_method_flips_exactly_its_budget_and_in_its_own_way(graph):
    lists = set()
    for method in (*flips.META, "dice", "random"):
        pairs = generate(graph, 6, method)
        adj = flips.apply(graph, pairs).adj.toarray()
        assert set(adj.ravel()) == {0, 1} and (adj == adj.T).all() and not adj.diagonal().any()
        assert (adj != graph.adj.toarray()).sum() == 2 * 6
        lists.add(pairs.tobytes())
    assert len(lists) >= 7  # on so small a graph, two losses may agree


def test_the_attack_hurts_the_surrogate_more_than_the_controls(graph):
    def agreement(pairs):
        known = attacks.attacker_data(graph)
        clean, attacked = (
            attacks.Surrogate(known, adj).pseudo_labels(np.random.default_rng(5))
            for adj in (graph.adj, flips.toggled(graph.adj, pairs))
        )
        return (clean == attacked).float().mean()

    controls = [agreement(generate(graph, 20, method)) for method in ("dice", "random")]
    assert agreement(generate(graph, 20)) < min(controls) - 0.1


def test_dice_cuts_within_classes_joins_across_and_leaves_unlabelled_nodes(graph):
    graph = replace(graph, y=np.where(np.arange(60) >= 50, -1, graph.y))
    pairs = generate(graph, 60, "dice")
    cut = flips.is_edge(graph.adj, pairs)
    assert (cut == (graph.y[pairs[:, 0]] == graph.y[pairs[:, 1]])).all()
    assert 15 < cut.sum() < 45 and pairs.max() < 50
    assert flips.apply(graph, pairs).degree[graph.degree > 0].min() > 0


@pytest.mark.parametrize("method", ["meta-self", "dice", "random"])
@pytest.mark.parametrize("degree_test", [False, True])
def test_an_interrupted_attack_goes_on_to_the_same_list(
    graph, method, degree_test, calls, monkeypatch, tmp_path
):
    whole = generate(graph, 7, method, degree_test=degree_test)
    monkeypatch.setenv("GRAPH_CACHE", str(tmp_path / "another"))
    calls.clear()
    calls.stop = 3
    with pytest.raises(KeyboardInterrupt):
        generate(graph, 5, method, degree_test=degree_test)
    calls.stop = None
    for count in (2, 7, 4):
        assert np.array_equal(generate(graph, count, method, degree_test=degree_test), whole[:count])
    assert calls == list(range(7))


def test_flips_reach_the_disk_while_the_attack_runs(graph, monkeypatch, capsys):
    written, write = [], flips.write
    monkeypatch.setattr(attack_cache, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(flips, "write", lambda *args: written.append(len(args[2])) or write(*args))
    generate(graph, 3, "random")
    assert written == [1, 2, 3] and "2 of 3 flips" in capsys.readouterr().err


def test_the_cache_tells_apart_all_that_matters(graph, calls):
    generate(graph, 1, "dice")
    generate(graph, 1, "dice", seed=1)
    generate(graph, 1, "dice", degree_test=True)
    generate(replace(graph, train=np.arange(16)), 1, "dice")
    generate(replace(graph, y=np.r_[graph.y[:15], graph.y[:14:-1]]), 1, "dice")
    generate(flips.apply(graph, np.array([[0, 1]])), 1, "dice")
    generate(replace(graph, name="renamed"), 1, "dice")
    assert len(calls) == 6


def test_a_damaged_cache_is_made_again(graph):
    pairs = generate(graph, 4, "random")
    for path in flips.cache_folder(graph).iterdir():
        path.write_bytes(b"\xff\x00")
        assert np.array_equal(generate(graph, 4, "random"), pairs)


@pytest.mark.parametrize("method", ["meta-self", "random", "dice"])
def test_every_possible_flip_can_be_had_and_no_more(method):
    graph = ring(6)
    most = attacks.METHODS[method].pairs(graph)
    assert len(generate(graph, most - 2, method)) == most - 2
    with pytest.raises(UserError, match=f"impossible.* {most} pairs"):
        generate(graph, most + 1, method)


def test_running_out_of_allowed_flips_says_so_and_keeps_the_rest(calls):
    with pytest.raises(UserError, match="after 1 of 3 flips"):
        generate(ring(3), 3, "random")
    assert len(generate(ring(3), 1, "random")) == 1 and calls == [0, 1]


def test_refusals_come_before_any_work(graph, monkeypatch):
    monkeypatch.setattr(attacks, "attacker_data", None)
    with pytest.raises(UserError, match="directed"):
        generate(replace(graph, directed=True), 1)
    with pytest.raises(UserError, match="no training node"):
        generate(replace(graph, train=graph.train[:0]), 1)
    with pytest.raises(UserError, match="unknown method"):
        generate(graph, 1, "nettack")
    monkeypatch.setattr(attacks, "STEPS", 10**12)
    with pytest.raises(Unavailable, match="GiB"):
        generate(graph, 1)


def test_a_named_memory_mode_overrides_the_estimate(monkeypatch, capsys):
    monkeypatch.setattr(attack_cache.memory, "available", lambda device: 0)
    with pytest.raises(Unavailable, match="--memory fast"):
        attacks.main(["--dataset", "synthetic", "--flips", "1"])
    attacks.main(["--dataset", "synthetic", "--flips", "1", "--memory", "fast"])
    assert "1 flips" in capsys.readouterr().out


def test_features_that_make_training_diverge_are_named(graph):
    with pytest.raises(UserError, match="diverges.*standardise"):
        generate(replace(graph, x=graph.x * 1e4), 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--rate 5", "5 % is 0.05"),
        ("--rate nan", "from 0 to 1"),
        ("--rate 0.00001", "less than one flip"),
        ("--flips 999999", "impossible"),
        ("--flips 1 --method adaptive", "needs a victim"),
        ("--flips 1 --method adaptive --victim gnc", "no method 'gnc'"),
        ("--flips 1 --feature-flips 1", "are for --method adaptive"),
        ("--flips 1 --evasion model.pt", "needs --save"),
        ("--flips 1 --victim gcn", "are for --method adaptive"),
        ("--flips 1 --device cuda:99", "cuda"),
        ("--flips 1 --device abacus", "abacus"),
        ("--flips 1 --save .", "cannot be written"),
        ("--flips 1 --save edges.csv/flips.csv", "cannot be written"),
        ("--flips 1 --save edges.csv", "is not a list of flips"),
    ],
)
def test_bad_flags_get_a_clear_message(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "edges.csv").write_text("source,target\n1,2\n")
    with pytest.raises(UserError, match=message):
        attacks.main(["--dataset", "synthetic", *arguments.split()])
    assert (tmp_path / "edges.csv").read_text() == "source,target\n1,2\n"


def test_the_script_saves_a_list_that_perturb_takes_by_file_and_by_name(script, tmp_path):
    done = script("attacks.py", "--dataset", "synthetic", "--rate", "0.005", "--save", "out/flips.csv")
    graph, path = data.load("synthetic"), tmp_path / "out" / "flips.csv"
    count = flips.budget(graph, 0.005)
    lines = path.read_text().splitlines()
    assert lines[0] == "source,target,action" and len(lines) == count + 1 and f"{count} flips" in done.stdout
    assert json.loads(flips.sidecar(path).read_text())["attack"] == "meta-self"
    by_file, by_name = (flips.perturb(graph, spec)[0] for spec in (str(path), "meta-self:0.005"))
    assert by_file.content_hash == by_name.content_hash != graph.content_hash


@pytest.mark.parametrize("save", [[], ["--save", "my flips.csv"]])
def test_the_advised_flags_train_on_a_drawn_split(save, trainer, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    attacks.main(["--dataset", "synthetic", "--method", "random", "--rate", "0.005", "--seed", "2", *save])
    flags = shlex.split(capsys.readouterr().out.split(" with ")[-1])
    (record,) = trainer(train_baseline, "--seeds", 3, "--epochs", 1, "--json", *flags).records
    assert record["seed"] == 2 and record["perturb"] == (save or ["random:0.005"])[-1]


def test_a_name_is_not_advised_where_it_gives_another_seeds_list(graph, monkeypatch, capsys):
    monkeypatch.setattr(cli, "load_graph", lambda args, seed: graph)  # one split for all seeds
    for seed, said in (("0", "with --perturb random:0.1\n"), ("1", "add --save flips.csv to train")):
        attacks.main(["--method", "random", "--rate", "0.1", "--seed", seed])
        assert said in capsys.readouterr().out


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("full"), RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")]
)
def test_running_out_of_memory_gets_one_line(error, monkeypatch):
    def fail(*_):
        raise error

    monkeypatch.setattr(attacks, "best_flip", fail)
    with pytest.raises(Unavailable, match="ran out of memory"):
        attacks.main(["--dataset", "synthetic", "--flips", "1"])


def test_the_table_holds_every_method_and_imports_no_trainer():
    assert tuple(attacks.METHODS) == flips.GREEDY
    code = "import attacks, sys; print([name for name in sys.modules if name.startswith('train_')])"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "[]\n"


# ---- An edit never returns the old flips ----


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Makes an edited attacks.py the one that Python imports, as the next process would find it."""

    def edited(old, new):
        text = (ROOT / "attacks.py").read_text(encoding="utf-8")
        assert text.count(old) == 1
        path = Path(tempfile.mkdtemp(dir=tmp_path), "attacks.py")
        path.write_text(text.replace(old, new), encoding="utf-8")
        spec = importlib.util.spec_from_file_location("attacks", path)
        monkeypatch.setitem(sys.modules, "attacks", module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module

    return edited


EDITS = [
    ("LEARNING_RATE = 0.1", "LEARNING_RATE = 0.001"),
    ("h = a @ (x @ w1)", "h = (a @ (x @ w1)).tanh()"),
    ("* (1 - 2 * adj)\n", "* (1 - 2 * adj) * adj\n"),
    ("device), pseudo_labels(graph, attack, device)", "device), torch.tensor(graph.y).flip(0)"),
    ("[attack.seed, k]", "[attack.seed, k + 5]"),
    ("Method(metattack,", "Method(random_flips,"),
]


@pytest.mark.parametrize(("old", "new"), EDITS)
def test_an_edit_to_metattack_retires_its_cached_flips(graph, edit, old, new):
    count = flips.budget(graph, 0.05)
    before, controls = generate(graph, count), generate(graph, count, "dice")
    edited = edit(old, new)
    with pytest.raises(Unavailable, match="other code.*--method meta-self --rate 0.05"):
        flips.perturb(graph, "meta-self:0.05")
    after = edited.generate(graph, Attack(), count)[0]
    assert not np.array_equal(after, before) and np.array_equal(flips.find(graph, "meta-self", 0.05), after)
    if "seed" not in old:  # the loop is every attack's
        assert np.array_equal(flips.find(graph, "dice", 0.05), controls)
    edit(old, old)
    assert np.array_equal(flips.find(graph, "meta-self", 0.05), before)


def test_the_dense_form_alone_chooses_the_same_flips(graph, edit, capsys):
    fast = generate(graph, 4)
    assert "slower" not in capsys.readouterr().err
    dense = edit("e = p - targets", "e = targets - p").generate(graph, Attack(), 4)[0]
    assert np.array_equal(np.sort(dense), np.sort(fast)) and "so that section runs" in capsys.readouterr().err


def test_an_edited_surrogate_is_refused_where_the_dense_form_cannot_follow(graph, edit, monkeypatch):
    edited = edit("return a @ (h @ w2)", "return h @ w2")
    with pytest.raises(UserError, match="only the meta methods"):
        edited.generate(graph, Attack("approx-self"), 1)
    monkeypatch.setattr(edited, "MOST_DENSE_NODES", 59)
    with pytest.raises(UserError, match="up to 59 nodes"):
        edited.generate(graph, Attack(), 1)


def test_an_edit_to_metattack_retires_its_committed_flips(real, edit):
    graph = real("cora-lcc")
    edit(*EDITS[0])
    with pytest.raises(Unavailable, match="other code"):
        flips.perturb(graph, "meta-self:0.05")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("# the loss is a mean", "# another comment"),
        ("one flip at a time:", "as the help says:"),
        ("DRAWS = (32,", "DRAWS = (33,"),
    ],
)
def test_an_edit_to_prose_or_to_another_attack_keeps_the_flips(graph, edit, old, new):
    before = generate(graph, flips.budget(graph, 0.05))
    edit(old, new)
    assert np.array_equal(flips.find(graph, "meta-self", 0.05), before)


def test_a_list_that_the_first_release_cached_is_used_and_continued(calls):
    graph = data.load("synthetic")
    flips.cache_folder(graph).mkdir(parents=True)
    for name in ("flips.csv", "flips.csv.json"):
        shutil.copy(ROOT / "tests" / "fixtures" / "9ec2f3b" / name, flips.cache_folder(graph))
    stored = flips.read(flips.cache_folder(graph) / "flips.csv", graph)
    assert np.array_equal(flips.find(graph, "meta-self", 20.5 / graph.edges), stored)
    calls.clear()  # of the replay, whose verdict is kept
    assert np.array_equal(generate(graph, 21)[:20], stored) and calls == [20]
