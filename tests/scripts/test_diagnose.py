"""diagnose.py: its intervals, its verdict and its page."""

import html
import json
import os
import re
import shlex
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import data
import diagnose
import report
import train_auto
from common import runs
from common.errors import UserError
from engine import alignment, cli, runner
from engine.inputs import Inputs
from engine.trainer import trainer_for

GRAPH = Path(__file__).parents[1] / "fixtures" / "graph"
QUICK = ["--experts", "mlp,gcn,link", "--epochs", "10", "--out", "runs"]
NASTY = "<img src=x onerror=document.title=1>"


@pytest.fixture(autouse=True)
def brief(tmp_path, monkeypatch):
    """Shorten what --epochs does not: the MLP that finds the OOC nodes."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(alignment, "MLP_SCHEDULE", replace(alignment.MLP_SCHEDULE, epochs=20))


def page_of(dataset, *flags, ranking=False):
    flags = flags if ranking else (*flags, "--no-importance")
    diagnose.main(["--dataset", str(dataset), *QUICK, "--html", "page.html", *flags])
    text = Path("page.html").read_text(encoding="utf-8")
    assert not re.search(r"\b(nan|inf|None)\b", text)
    return text


def commands_in(text, section):
    block = re.search("<code>(.*?)</code>", part_of(text, "section", section), re.DOTALL)[1]
    return [shlex.split(line)[1:] for line in html.unescape(block).splitlines()]


def scores_in(text, figure):
    pattern = r'<bdi>([^<]+)</bdi></th>.*?class="n strong">([\d.]+)<'
    return {name: float(x) for name, x in re.findall(pattern, part_of(text, "figure", figure), re.DOTALL)}


def part_of(text, tag, name):
    return re.search(rf'<{tag} id="{name}".*?</{tag}>', text, re.DOTALL)[0]


def folder(labels, edges, name="mine", splits=None, column="f"):
    rng, path = np.random.default_rng(0), Path(name)
    path.mkdir()
    rows = [
        f"{n},{label},{rng.random():.3f}" + (f",{splits[n]}" if splits else "")
        for n, label in enumerate(labels)
    ]
    (path / "nodes.csv").write_text("\n".join([f"id,label,{column}" + ",split" * bool(splits), *rows]) + "\n")
    (path / "edges.csv").write_text("\n".join(["source,target", *(f"{u},{v}" for u, v in edges)]) + "\n")
    return path


def ring(nodes):
    return [(n, (n + 2) % nodes) for n in range(nodes)]


def tags_of(text):
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(text)
    return tags


@pytest.mark.parametrize(("right", "nodes"), [(0, 5), (5, 5), (40, 50), (812, 1000)])
def test_with_one_seed_the_interval_is_wilsons(right, nodes):
    expected = stats.binomtest(right, nodes).proportion_ci(method="wilson")
    interval = diagnose.estimate([100 * right / nodes], nodes)
    assert (interval.low, interval.high) == pytest.approx((100 * expected.low, 100 * expected.high), abs=1e-4)


def test_with_endless_nodes_the_intervals_are_students():
    ours, theirs = [80, 82, 81, 85], [79, 80, 81, 81]
    score, gain = diagnose.estimate(ours, 1e14), diagnose.gain(ours, theirs, 1e14)
    assert (score.low, score.high) == pytest.approx(tuple(stats.ttest_1samp(ours, 0).confidence_interval()))
    assert (gain.low, gain.high) == pytest.approx(tuple(stats.ttest_rel(ours, theirs).confidence_interval()))


def test_small_classes_set_the_noise_of_class_averages():
    labels = np.repeat([0, 1], [990, 10])
    assert diagnose.effective_nodes(labels, "accuracy") == 1000
    assert diagnose.effective_nodes(labels, "macro-f1") == pytest.approx(39.6)
    assert diagnose.effective_nodes(np.repeat([0, 1], 500), "roc-auc") == pytest.approx(1000)


@pytest.mark.parametrize(("disputed", "lead", "nodes"), [(0.06, 0, 100), (0.1, 0.03, 500), (0.3, 0.1, 60)])
def test_a_paired_interval_covers_the_true_gain_and_is_narrower(disputed, lead, nodes):
    chances = [0.65, (disputed + lead) / 2, (disputed - lead) / 2, 0.35 - disputed]
    covered, widths = [], []
    for both, ours, theirs, _ in np.random.default_rng(0).multinomial(nodes, chances, 1500) / nodes:
        scores = [100 * (both + ours)], [100 * (both + theirs)]
        paired, unpaired = diagnose.gain(*scores, nodes, both), diagnose.gain(*scores, nodes)
        covered.append(paired.low <= 100 * lead <= paired.high)
        widths.append((paired.high - paired.low) / (unpaired.high - unpaired.low))
    assert 0.93 <= np.mean(covered) < 1 and max(widths) <= 1 and np.mean(widths) < 0.97


@pytest.mark.parametrize(
    ("gains", "choice", "clear", "words"),
    [
        ({"GCN": 9, "link": 5}, "Auto", True, "clearly ahead of link, the best"),
        ({"GCN": 9, "link": -1}, "Auto", True, "within noise of link, the best"),
        ({"link": 1, "GCN": 1}, "Auto", False, "within noise of GCN, the best"),
        ({"GCN": 9, "link": -5}, "link", False, "behind link"),
        ({"MLP": 30}, "Auto", False, "No comparison"),
    ],
)
def test_the_verdict(gains, choice, clear, words):
    verdict = diagnose.recommend({name: diagnose.Estimate(x, x - 2, x + 2) for name, x in gains.items()})
    assert (verdict["choice"], verdict["clear"]) == (choice, clear)
    assert words in " ".join([verdict["headline"], *verdict["reasons"]])


def test_each_kind_of_signal_must_beat_the_last_that_gained():
    scores = {diagnose.BLIND: [50], "MLP": [70], "GCN": [55], "far": [71], "mine": [85], "gat": [99]}
    methods = {"MLP": "mlp", "GCN": "gcn", "far": "tutor", "mine": "link", "gat": "gat"}
    steps = [
        (row["expert"], row["rival"], row["gain"].low > 0) for row in diagnose.signals(scores, methods, 500)
    ]
    assert steps == [("MLP", diagnose.BLIND, True), ("far", "MLP", False), ("mine", "MLP", True)]


def test_a_signal_planted_in_the_edges_is_found_there(capsys):
    """The one feature is noise, and the nodes of a class all link to the same two hubs."""
    edges = [(n, n % 2 + hub) for n in range(4, 200) for hub in (0, 2)]
    command = folder(["a", "b"] * 100, edges), "--experts", "mlp,link", "--epochs", "50", "--json"
    text, said = page_of(*command, "--trust-edges", ranking=True), json.loads(capsys.readouterr().out)
    lost = {row["shuffled"]: row["points lost"] for row in said["importance"]}
    assert lost["(the edges)"] > 35 and abs(lost["f"]) < 5
    assert f"{lost['(the edges)']:.1f}" in part_of(text, "figure", "importance")
    (record,) = runs.read_all(Path("runs"))
    assert not record["settings"]["refit"]  # one training served the page and the ranking
    assert [row["kind"] for row in said["signals"] if row["gain"]["low"] > 0] == ["the adjacency itself"]
    assert not said["clear"] and "No comparison" in said["headline"]


def test_the_page_shows_the_records_of_train_auto_and_trains_nothing(monkeypatch, capsys):
    cli.main(train_auto.TRAINER, "", ["--dataset", str(GRAPH), *QUICK, "--seeds", "2"])
    records = list(runs.read_all(Path("runs")))
    monkeypatch.setattr(runner, "train", lambda *_: pytest.fail("trained again"))
    capsys.readouterr()
    text, said = page_of(GRAPH, "--seeds", "2", "--json"), json.loads(capsys.readouterr().out)

    names = {"Auto": "training labels only", "GCN": "gcn", "MLP": "mlp", "link": "link"}
    tables = {"leaderboard": [record["details"]["val"]["scores"] for record in records]}
    for group in ("uc", "ooc"):
        tables[group] = [record["details"]["test"]["groups"][group]["parts"] for record in records]
    for figure, by_seed in tables.items():
        shown = scores_in(text, figure)
        means = {title: np.mean([table[names[title]] for table in by_seed]) for title in shown}
        assert len(shown) >= 3 and shown == pytest.approx(means, abs=0.051)
    assert said["validation"].keys() == names.keys() and said["synthetic"] and said["headline"] in text
    assert said["validation"]["Auto"]["mean"] == pytest.approx(np.mean([r["val_score"] for r in records]))


def test_a_refitted_run_is_ranked_by_experts_that_have_not_learned_the_validation_labels(monkeypatch):
    cli.main(train_auto.TRAINER, "", ["--dataset", str(GRAPH), *QUICK])
    refits, train = [], runner.train
    monkeypatch.setattr(runner, "train", lambda *given: refits.append(given[2].refit) or train(*given))
    assert page_of(GRAPH, ranking=True) == page_of(GRAPH, ranking=True)
    assert refits == [False]  # the second page finds the ranking in the cache

    (record,), text = runs.read_all(Path("runs")), Path("page.html").read_text(encoding="utf-8")
    cells = re.findall(r'--share:[\d.]+">(\d+)', part_of(text, "figure", "confusion"))
    matrix = np.array(cells, int).reshape(3, 3)
    assert 100 * matrix.trace() / matrix.sum() == pytest.approx(record["val_acc"], abs=0.001)
    error = record["details"]["val"]["calibration_error"]
    assert float(re.search(r"mean gap is ([\d.]+)", text)[1]) == pytest.approx(error, abs=0.06)


def test_the_census_counts_the_nodes_that_the_record_does():
    page_of(GRAPH)
    (record,), graph, census = runs.read_all(Path("runs")), data.load(GRAPH), diagnose.Census()
    census.add(Inputs(graph), 0)
    recorded = record["details"]["val"]
    assert sum(census.tallies["class"].values()).tolist() == [
        len(graph.val),
        recorded["groups"]["ooc"]["nodes"],
    ]
    by_degree, by_distance = (sum(census.tallies[by].values()).tolist() for by in ("degree", "distance"))
    assert by_degree == by_distance and by_degree[0] == graph.nodes - len(graph.train)
    right = {name: round(acc * len(graph.val) / 100) for name, acc in recorded["parts"].items()}
    mixture, both = right["training labels only"], recorded["both_right"]
    assert both["training labels only"] == mixture
    assert all(mixture + right[name] - len(graph.val) <= both[name] <= right[name] for name in right)


def test_test_labels_do_not_move_the_verdict():
    splits, labels = ["train"] * 20 + ["val"] * 20 + ["test"] * 20, ["a", "b"] * 30
    honest = page_of(folder(labels, ring(60), splits=splits))
    shutil.rmtree("mine")
    lying = page_of(folder(labels[:40] + ["a"] * 20, ring(60), splits=splits))
    assert part_of(honest, "figure", "all") != part_of(lying, "figure", "all")
    timeless = [re.sub(r'wide soft">[\d.]+', "", text).split("Does Auto help")[0] for text in (honest, lying)]
    assert timeless[0] == timeless[1]
    assert part_of(honest, "section", "papers") == part_of(lying, "section", "papers")


def test_a_tiny_graph_without_edges_has_an_empty_group_and_an_expert_that_fails():
    path = folder(["a", "b"] * 4, [(0, 0)])
    text = page_of(path, "--experts", "mlp,gcn,dagcn", "--expert-settings", "dagcn.method=dagcn")
    assert "No test node is UC" in text and "failed: mine has no edges" in text
    assert scores_in(text, "leaderboard").keys() == {"Auto", "GCN", "MLP"}
    assert "Some experts were cut short or left out" in text
    assert "With 2 validation nodes" in text and "synthetic" not in text


def test_without_test_nodes_it_shows_validation_nodes(monkeypatch):
    assert "Accuracy on OOC validation nodes" in page_of(GRAPH, "--no-test")
    assert all(record["test_acc"] is None for record in runs.read_all(Path("runs")))
    graph = data.load(GRAPH)
    monkeypatch.setattr(cli, "load_graph", lambda *_: replace(graph, test=graph.test[:0]))
    assert "No test node was scored" in page_of(GRAPH)


def test_unbalanced_classes():
    path = folder(["common"] * 72 + ["rare"] * 8, ring(80))
    text = page_of(path, "--experts", "mlp")
    assert "Validation balanced accuracy" in text and "blind guess, which scores 50.0%" in text
    text = page_of(path, "--metric", "accuracy")
    assert "--metric balanced-accuracy" in text and "blind guess, which scores 90.0%" in text


def test_the_suggested_commands_repeat_the_run_and_compare_the_papers_methods(capsys):
    flags = ["--drop", "age", "visits", "--metric", "macro-f1", "--first-seed", "4", "--no-refit"]
    text = page_of(GRAPH, *flags)
    ((script, *words),) = commands_in(text, "recommendation")
    cli.main(train_auto.TRAINER, "", words)
    (record,) = runs.read_all(Path("runs"))
    assert script == "train_auto.py" and Path("model.pt").is_file()

    *trainers, (_, *comparing) = commands_in(text, "papers")
    for method, (script, *words) in zip(comparing[-3:], trainers, strict=True):
        trainer, brief = trainer_for(method)[0], ["--cvae-steps", "3"] if method == "dagcn" else []
        assert script == f"{trainer.name}.py"
        cli.main(trainer, "", [*words, "--seeds", "1", "--epochs", "2", *brief])
    assert {other["task"] for other in runs.read_all(Path("runs"))} == {record["task"]}
    capsys.readouterr()
    report.main(comparing)
    compared = capsys.readouterr().out
    assert compared.count("no interval") >= 2 and "no seed in common" not in compared


def test_the_page_is_never_written_over_the_graph():
    with pytest.raises(UserError, match="would overwrite"):
        page_of(folder(["a", "b"] * 4, ring(8)), "--html", "mine/nodes.csv")


@pytest.fixture
def nasty_page():
    return page_of(
        folder([NASTY, "</table><script>x</script>{{7*7}}"] * 10, ring(20), NASTY, column=NASTY), ranking=True
    )


def assert_inert(text):
    for tag, attributes in tags_of(text):
        assert tag not in ("script", "img", "link", "iframe", "a")
        assert not {"src", "href", "onerror"} & set(attributes)
    assert text.count("&lt;img src=x") == 10  # title, heading, 3 of a class, a column, 4 commands
    assert "{{7*7}}" in text


def test_users_text_stays_text(nasty_page):
    assert_inert(nasty_page)
    assert "url(" not in nasty_page and "http" not in nasty_page.replace("http-equiv", "")


def test_the_page_in_a_browser(nasty_page, tmp_path):
    if not (browser := next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)):
        pytest.skip("Chromium is not installed")
    flags = (
        "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync dump-dom"
    )
    flags += " disable-component-update" + (" no-sandbox" if os.geteuid() == 0 else "")
    command = [browser, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    done = subprocess.run(
        [*command, (tmp_path / "page.html").as_uri()], capture_output=True, text=True, timeout=120
    )
    assert_inert(done.stdout)
    assert [tag for tag, _ in tags_of(done.stdout)].count("table") == nasty_page.count("<table")
