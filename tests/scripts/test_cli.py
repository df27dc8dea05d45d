"""The trainers' command line, and how presets and flags become settings."""

import json
import statistics
from dataclasses import asdict, fields, replace

import pytest
from methods import METHODS
from toys import toy

import data
import train_auto
import train_baseline
import train_dagcn
import train_mowst
import train_tutor
from common import published, settings
from common.errors import UserError
from engine import cli, presets

SCRIPTS = [train_baseline, train_mowst, train_dagcn, train_tutor, train_auto]


def named(name):
    """Presets go by a graph's name and split, so a stand-in serves."""
    return replace(toy(), name=name, split=data.describe(name).split)


@pytest.fixture
def resolve(tmp_path, monkeypatch):
    monkeypatch.setattr(presets, "COMMITTED", tmp_path / "checkout" / "results")  # with no tuned settings

    def run(script, graph, preset=None, **given):
        graph = named(graph) if isinstance(graph, str) else graph
        return presets.resolve(script.TRAINER, graph, preset, given, tmp_path / "out")

    return run


def picked(chosen, *names):
    return tuple(getattr(chosen.settings, name) for name in names)


@pytest.mark.parametrize("method", ["gcn", "mowst-gcn", "dagcn"])
def test_json_is_one_object_a_seed_and_nothing_else(trainer, method):
    done = trainer(*METHODS[method], "--json", "--seeds", 2, "--first-seed", 4, "--hidden", 6)
    assert [record["seed"] for record in done.records] == [4, 5] and "2 seeds" in done.err
    for record in done.records:
        assert (record["method"], record["dataset"], record["settings"]["hidden"]) == (method, "synthetic", 6)
        assert 1 < record["val_acc"] <= 100 and 1 < record["test_acc"] <= 100
        assert record["epochs"] >= 8 and record["seconds"] >= 0 and record["changed"]["hidden"] == 6


@pytest.mark.parametrize("method", ["gcn", "mowst-gcn", "dagcn"])
def test_no_test_leaves_no_trace_of_the_test_set(trainer, method):
    flags = [*METHODS[method], "--json", "--device", "cpu"]
    (scored,), done = trainer(*flags).records, trainer(*flags, "--no-test")
    (blind,) = done.records
    assert blind["test_acc"] is blind["test_score"] is None and "test" not in blind["details"]
    assert blind["details"]["val"] == scored["details"]["val"] and "test not scored" in done.err


def test_a_skipped_seed_says_so(trainer):
    trainer(train_baseline, "--epochs", 2)
    again = trainer(train_baseline, "--epochs", 2, "--seeds", 2).err.splitlines()
    assert ["stored earlier" in line for line in again if line.startswith("seed ")] == [True, False]


def test_the_summary_gives_mean_and_deviation(trainer):
    scores = [record["test_acc"] for record in trainer(*METHODS["gcn"], "--seeds", 3, "--json").records]
    (line,) = trainer(*METHODS["gcn"], "--seeds", 3).out.splitlines()
    assert f"test {statistics.mean(scores):.2f} ± {statistics.stdev(scores):.2f}" in line
    assert "(synthetic)" in line and "preset general, epochs 8" in line and "published" not in line


def test_a_published_figure_stands_beside_its_own_split_only(trainer, monkeypatch):
    for split, shown in [("public", True), ("fractional", False)]:
        monkeypatch.setattr(cli, "load_graph", lambda *_, split=split: replace(named("cora"), split=split))
        assert ("(published: 81.5" in trainer(*METHODS["gcn"]).out) == shown
    assert published.accuracy("dagcn", "cora").startswith("84.8")
    assert published.accuracy("dagcn", "cora", "mine.csv") is published.accuracy("dagcn", "synthetic") is None


def test_groups_add_up_and_leave_the_run_alone(trainer):
    flags = [*METHODS["gcn"], "--json", "--device", "cpu"]
    (plain,), (grouped,) = trainer(*flags).records, trainer(*flags, "--groups").records
    groups = grouped["details"]["test"].pop("groups")
    assert grouped["details"]["test"].pop("quality")["confusion"]
    assert grouped["details"]["test"] == plain["details"]["test"] and grouped["epochs"] == plain["epochs"]
    for pair in [("uc", "ooc"), ("uc_released", "ooc_released"), ("lpa_right", "lpa_wrong")]:
        right = sum(groups[name]["nodes"] * groups[name]["acc"] for name in pair)
        assert right / plain["details"]["test"]["nodes"] == pytest.approx(plain["test_acc"], abs=0.01)


def test_show_prints_the_settings_and_trains_nothing(trainer, tmp_path):
    shown = json.loads(trainer(train_dagcn, "--show", "--no-erl", "--tau", 0.25).out)
    assert (shown["preset"], shown["erl"], shown["tau"]) == ("general", False, 0.25)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("script", "flags", "status", "cause"),
    [
        (train_baseline, "--seeds 0", 2, "--seeds"),
        (train_baseline, "--first-seed -1", 2, "--first-seed"),
        (train_baseline, "--threads many", 2, "--threads"),
        (train_baseline, "--epochs 1.5", 2, "--epochs"),
        (train_baseline, "--epoch 3", 2, "--epoch"),
        (train_baseline, "--preset best", 2, "released"),
        (train_baseline, "--epochs 0", 1, "--epochs must be at least 1"),
        (train_baseline, "--dropout 1", 1, "at most 0.99"),
        (train_baseline, "--lr nan", 1, "--lr"),
        (train_baseline, "--model gnc", 1, "gcn"),
        (train_baseline, "--model gat --heads 7", 1, "--heads"),
        (train_baseline, "--device cuda:99", 1, "--device cpu"),
        (train_baseline, "--dataset corra", 1, "Did you mean cora"),
        (train_baseline, "--preset tuned", 1, "search.py"),
        (train_baseline, "--preset committed", 1, "--preset"),
        (train_baseline, "--tuned-from . --preset released", 1, "Leave one of them out"),
        (train_baseline, "--log-dir file", 1, "--log-dir"),
        (train_baseline, "--hidden 1000000000", 3, "GiB"),
        (train_baseline, "--hidden 1000000000000000 --memory fast", 1, "ran out of memory"),
        (train_baseline, "--save .", 1, "--save"),
        (train_baseline, "--save file/model.pt", 1, "--save"),
        (train_baseline, "--out file", 1, "file"),
        (train_mowst, "--variant turns", 1, "in-turn"),
        (train_mowst, "--strong gnc", 1, "tutor"),
        (train_mowst, "--experts mlp,gnc", 1, "sage"),
        (train_mowst, "--gate soft", 1, "monotone"),
        (train_mowst, "--dispersion margin", 1, "entropy"),
        (train_tutor, "--metric f1", 1, "macro-f1"),
        (train_dagcn, "--likelihood poisson", 1, "bernoulli"),
        (train_mowst, "--experts mlp", 1, "--experts"),
        (train_mowst, "--gate fixed --gate-features", 1, "--gate network"),
        (train_dagcn, "--tau 0", 1, "--tau"),
        (train_dagcn, "--beta inf", 1, "at most"),
        (train_dagcn, "--hidden 1000000000000000000 --memory fast", 1, "ran out of memory"),
    ],
)
def test_a_bad_flag_gives_one_line(trainer, monkeypatch, tmp_path, script, flags, status, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    done = trainer(script, *flags.split(), status=status)
    (line,) = done.err.splitlines()
    assert line.startswith("error: ") and cause in line and done.out == ""


@pytest.mark.parametrize("script", SCRIPTS)
def test_every_flag_has_help(trainer, script):
    shown = trainer(script, "--help").out
    assert all(
        settings.flag(declared.name) in shown and declared.metadata["help"]
        for declared in fields(script.Settings)
    )
    assert all(action.help for action in cli.parser_for(script.TRAINER, "")._actions)


@pytest.mark.parametrize("script", SCRIPTS)
def test_every_table_names_real_graphs_and_resolves(resolve, script):
    levels, tables = (
        {"general", "words", "dense", "large", "own", "released", "paper"},
        presets.tables(script.TRAINER.preset_file),
    )
    for section, entries in tables.items():
        naming = {train_baseline: "model", train_mowst: "strong"}.get(script)
        naming = "variant" if section in train_mowst.VARIANTS else naming
        given = {naming: section} if naming and section != "all" else {}
        for level in " ".join(entries).split():
            name, _, split = level.partition("/")
            assert level in levels or (name in data.NAMES and split in ("", *data.splits.KINDS))
            graph = named("synthetic" if level in levels else name)
            graph = replace(graph, split=split or graph.split)
            for preset in ("general", "released", "paper"):
                assert resolve(script, graph, preset, **given).changed == {}


@pytest.mark.parametrize(
    ("graph", "expected"),
    [
        ("cora", (8, 0.01, 0.6, 0.5, 1.3, 1, 2000, True)),
        ("citeseer", (8, 0.01, 0.6, 0.5, 1.1, 1, 2000, False)),
        ("pubmed", (4, 0.02, 0.5, 0.6, 0.1, 0, 2000, True)),
        ("computers", (64, 0.01, 0.5, 0.4, 1.3, 0, 500, True)),
        ("photo", (64, 0.01, 0.6, 0.5, 0.1, 0, 500, True)),
        ("cs", (128, 0.01, 0.6, 0.5, 1.3, 0, 500, True)),
        ("physics", (128, 0.01, 0.6, 0.5, 1.3, 0, 500, True)),
    ],
)
def test_dagcns_released_settings_are_the_authors(resolve, graph, expected):
    chosen = resolve(train_dagcn, graph, "released")
    assert (
        picked(chosen, "hidden", "lr", "dropout", "tau", "beta", "agreement", "epochs", "sum_to_one")
        == expected
    )
    assert picked(chosen, "floor", "hops", "select", "patience", "weight_decay") == (0, 1, "loss", 0, 5e-4)


def test_mowsts_presets(resolve):
    choices = "gate", "detach", "mix", "pretrain", "optimiser"
    released, paper = resolve(train_mowst, "penn94"), resolve(train_mowst, "penn94", "paper")
    assert released.preset == "released" and picked(released, "variant", "select") == ("star", "loss")
    assert picked(released, *choices) == ("network", True, "logits", "strong", "adamw")
    assert picked(paper, *choices) == ("monotone", False, "probabilities", "none", "adam")
    assert picked(resolve(train_mowst, "flickr"), "variant", "select", "hidden") == ("in-turn", "score", 128)
    assert picked(resolve(train_mowst, "flickr", variant="star"), "variant", "select") == ("star", "loss")


def test_the_default_is_released_then_committed_then_general(resolve):
    cora, other = named("cora"), replace(named("cora"), split="fractional")
    assert [resolve(train_baseline, graph).preset for graph in (cora, other)] == ["released", "general"]
    for graph in (cora, other):
        presets.write_tuned(presets.COMMITTED, graph, "gcn", train_baseline.Settings(hidden=11), {})
    assert [resolve(train_baseline, graph).preset for graph in (cora, other)] == ["released", "tuned"]
    assert resolve(train_baseline, other).settings == train_baseline.Settings(hidden=11)
    assert resolve(train_baseline, cora, "tuned", lr=0.5).changed == {"lr": 0.5}
    assert resolve(train_baseline, other, model="sage").preset == "general"

    presets.tuned_path(presets.COMMITTED, other, "gcn").write_text('{"format": 1, "settings"')
    with pytest.raises(UserError, match="damaged"):
        resolve(train_baseline, other)


@pytest.mark.parametrize("committed", [False, True])
def test_a_users_search_changes_only_the_command_that_asks_for_it(resolve, tmp_path, committed):
    graph, file = replace(named("cora"), split="fractional"), "cora-fractional-gcn.json"
    others = [None, "general", "released", "paper"]
    if committed:
        presets.write_tuned(presets.COMMITTED, graph, "gcn", train_baseline.Settings(hidden=11), {})
        chosen = resolve(train_baseline, graph, "committed")
        assert (chosen.preset, chosen.tuned_file) == ("tuned", f"results/tuned/{file}")
        assert chosen == resolve(train_baseline, graph, "tuned") and chosen.settings.hidden == 11
        others.append("committed")
    before = [resolve(train_baseline, graph, preset) for preset in others]

    presets.write_tuned(tmp_path / "out", graph, "gcn", train_baseline.Settings(hidden=12), {})
    assert [resolve(train_baseline, graph, preset) for preset in others] == before
    chosen = resolve(train_baseline, graph, "tuned")
    assert (chosen.settings.hidden, chosen.tuned_file) == (12, f"tuned/{file}")
    if not committed:
        with pytest.raises(UserError, match="no tuned settings"):
            resolve(train_baseline, graph, "committed")


def test_the_summary_and_the_record_name_the_tuned_file(trainer, tmp_path):
    graph, file = data.load("synthetic"), "tuned/synthetic-per-class-gcn.json"
    for folder, hidden in [("out", 5), ("sweep", 6)]:
        presets.write_tuned(tmp_path / folder, graph, "gcn", train_baseline.Settings(hidden=hidden), {})
    for flags, hidden, name in [
        (["--preset", "tuned"], 5, file),
        (["--tuned-from", tmp_path / "sweep"], 6, f"sweep/{file}"),
    ]:
        done = trainer(*METHODS["gcn"], "--json", *flags)
        (record,) = done.records
        assert (record["preset"], record["tuned_file"], record["settings"]["hidden"]) == (
            "tuned",
            name,
            hidden,
        )
        assert f"preset tuned ({name})" in done.err
    (plain,) = trainer(*METHODS["gcn"], "--json").records
    assert (plain["preset"], plain["tuned_file"]) == ("general", "")


def test_tuned_from_reads_that_folder_alone(trainer, tmp_path):
    presets.write_tuned(tmp_path / "out", data.load("synthetic"), "gcn", train_baseline.Settings(), {})
    (line,) = trainer(train_baseline, "--tuned-from", tmp_path / "nowhere", status=1).err.splitlines()
    assert "no tuned settings" in line and "nowhere" in line


def test_tuned_settings_of_a_users_graph_go_by_its_content(resolve, tmp_path):
    presets.write_tuned(tmp_path / "out", toy(), "dagcn", train_dagcn.Settings(hidden=3), {})
    assert resolve(train_dagcn, toy(), "tuned").settings.hidden == 3
    with pytest.raises(UserError, match="no tuned settings"):
        resolve(train_dagcn, toy(seed=1), "tuned")


def test_only_real_differences_from_the_preset_count_as_changes(resolve):
    chosen = resolve(train_baseline, "cora", model="gcn", hidden=16, lr=1, normalise=False)
    assert chosen.changed == {"lr": 1.0, "normalise": False} and type(asdict(chosen.settings)["lr"]) is float


def test_a_misspelt_or_mistyped_setting_in_a_file_is_refused():
    with pytest.raises(UserError, match="Did you mean hidden"):
        settings.create(train_baseline.Settings, {"hiden": 3})
    with pytest.raises(UserError, match="--hidden must be of type int"):
        settings.create(train_baseline.Settings, {"hidden": True})
