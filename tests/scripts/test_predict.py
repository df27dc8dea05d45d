"""Checkpoints and predict.py, as a user meets them."""

import csv
import json
import os
import re
import shutil
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import api
import checkpoints
import data
import predict
import routing
import train_baseline
import train_dagcn
import train_mowst
import train_tutor
from baselines import MODELS
from common import csv_export, own_code, runs
from common.errors import UserError
from engine import cli, runner, tensor_files
from engine.predictor import told_apart
from engine.scoring import Prediction

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
OLD = FIXTURES / "checkpoint-1.pt"
DAGCN = "--cvae-steps 5 --cvae-hidden 8 --rank 4 --neighbours 3"


@pytest.fixture(autouse=True)
def graph(tmp_path, monkeypatch):
    """A folder called graph, in the working directory."""
    monkeypatch.chdir(tmp_path)
    return Path(shutil.copytree(FIXTURES / "graph", "graph"))


def train(script, flags="", dataset="graph"):
    common = f"--dataset {dataset} --seeds 1 --epochs 6 --hidden 8 --lr 0.05 --out runs --save model.pt"
    cli.main(script.TRAINER, "", f"{common} {flags}".split())
    return checkpoints.read(Path("model.pt")).record


def rows_of(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def rewrite(path, change):
    rows = change(rows_of(path))
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def predicted(*flags, checkpoint="model.pt", dataset="graph"):
    predict.main(["--checkpoint", str(checkpoint), "--dataset", dataset, "--csv", "out.csv", *flags])
    return rows_of("out.csv")


def refused(match, *flags, **options):
    with pytest.raises(UserError, match=match) as error:
        predicted(*flags, **options)
    assert "\n" not in str(error.value) and not Path("out.csv").exists()


def assert_reproduced(capsys, record):
    out, err = capsys.readouterr()
    assert "warning" not in err
    for title, part in (("validation", "val"), ("test", "test")):
        found = re.search(rf"{title} accuracy ([\d.]+) ", out)
        assert float(found[1]) == pytest.approx(record[f"{part}_acc"], abs=0.0061)
    return out


def add_node(graph):
    rewrite(graph / "nodes.csv", lambda rows: [rows[5] | {"id": "new", "label": "", "region": "moon"}, *rows])
    rewrite(graph / "edges.csv", lambda rows: [*rows, {"source": "new", "target": "c001"}])


def altered(change):
    content = tensor_files.load(OLD, "checkpoint")
    change(content)
    tensor_files.save(Path("model.pt"), "checkpoint", content)


CASES = [
    *((train_baseline, f"--model {name}") for name in MODELS),
    (train_baseline, "--batch-norm --normalise --directed --first-seed 3 --split fractional"),
    *((train_mowst, f"--variant {variant} --rounds 2") for variant in ("in-turn", "joint", "star")),
    (train_mowst, "--preset released --variant star --gate-features --strong sage"),
    (train_mowst, "--variant joint --experts mlp,sgc,gcn --gate fixed"),
    *((train_dagcn, f"{DAGCN} {more}") for more in ("", "--virtual dense --draws 0", "--no-vng", "--no-rng")),
    (train_dagcn, f"{DAGCN} --assembling held-out"),
    (train_tutor, "--hidden-hops 1 --min-similarity 0.1 --balance 1 --directed"),
    (train_mowst, "--strong tutor --variant held-out --folds 2"),
]


@pytest.mark.parametrize(("script", "flags"), CASES, ids=[f"{one.__name__} {flags}" for one, flags in CASES])
def test_every_model_reproduces_its_record_and_takes_new_nodes(script, flags, graph, capsys, monkeypatch):
    trained, score = [], runner.score
    monkeypatch.setattr(
        runner, "score", lambda prediction, *rest: trained.append(prediction) or score(prediction, *rest)
    )
    record = train(script, flags)
    shutil.rmtree(os.environ["GRAPH_CACHE"], ignore_errors=True)  # as on another machine
    capsys.readouterr()
    rows, nodes = predicted(), rows_of(graph / "nodes.csv")
    out = assert_reproduced(capsys, record)
    assert [row["id"] for row in rows] == [node["id"] for node in nodes]
    expected = trained[0].firm().probabilities.max(1).values.tolist()
    assert [float(row["probability"]) for row in rows] == pytest.approx(expected, abs=1e-5)

    test = checkpoints.read(Path("model.pt")).split["test"].tolist()
    of_csv = 100 * np.mean([rows[node]["prediction"] == nodes[node]["label"] for node in test])
    if record["settings"].get("variant") in ("in-turn", "joint"):
        assert f"; {of_csv:.2f} with the likeliest expert" in out.split("test accuracy")[1]
    else:
        assert of_csv == pytest.approx(record["test_acc"], abs=0.001)

    add_node(graph)
    if "gcn-lpa" not in flags:
        roles = [(row["id"], row["role"]) for row in rows]
        assert [(row["id"], row["role"]) for row in predicted()] == [("new", "new"), *roles]


def test_the_files_of_format_1_still_open(capsys):
    record = runs.parse((FIXTURES / "record-1.json").read_bytes(), "the fixture")
    assert record["id"] == checkpoints.read(OLD).record["id"]
    assert torch.load(OLD, weights_only=True)["format"] == 1
    rows, expected = predicted(checkpoint=OLD), rows_of(FIXTURES / "predictions-1.csv")
    assert_reproduced(capsys, record)
    assert list(rows[0]) == ["id", "prediction", "probability", "confidence", "expert"]
    for row, old in zip(rows, expected, strict=True):
        for name, cell in old.items():
            number = name in ("probability", "confidence")
            assert float(row[name]) == pytest.approx(float(cell), abs=1e-4) if number else row[name] == cell
    assert {(row["expert"], float(row["confidence"]) > 0.5) for row in rows} == {
        ("mlp", True),
        ("gcn", False),
    }


def test_a_routed_answer_is_that_of_the_expert_named():
    """On node 0 the mixture prefers class 1, but the MLP answers, and it says 0."""
    mlp, gcn = torch.tensor([[0.6, 0.4], [0.6, 0.4]]), torch.tensor([[0.0, 1.0], [0.1, 0.9]])
    c = torch.tensor([[0.6], [0.2]])
    columns, parts = {"confidence": c[:, 0], "expert": torch.tensor([0, 1])}, {"1-mlp": mlp, "2-gcn-x": gcn}
    routed = Prediction(c * mlp + (1 - c) * gcn, torch.cat([c, 1 - c], 1), columns, parts).on_host()
    assert routed.classes.tolist() == [0, 1]
    assert routed.probability_of(routed.classes) == pytest.approx([0.6, 0.9])
    assert Prediction(c * mlp + (1 - c) * gcn, None, columns, parts).on_host().classes.tolist() == [1, 1]
    assert told_apart(["mlp", "gcn"]) == ["mlp", "gcn"] and told_apart(["mlp", "mlp"]) == ["1-mlp", "2-mlp"]


def test_dagcn_writes_its_view_weights():
    train(train_dagcn, DAGCN)
    rows = predicted()
    assert list(rows[0])[3:7] == [f"{view}_weight_{layer}" for layer in (1, 2) for view in ("graph", "dsknn")]
    sums = [float(row["graph_weight_1"]) + float(row["dsknn_weight_1"]) for row in rows]
    assert sums == pytest.approx([1] * len(rows), abs=1e-5)


def test_answers_follow_ids_not_the_order_of_rows_or_columns_and_need_no_labels(graph):
    def shuffled(rows):
        return [{name: row[name] for name in reversed(row) if name != "label"} for row in reversed(rows)]

    before = predicted(checkpoint=OLD)
    rewrite(graph / "nodes.csv", shuffled)
    for new, old in zip(reversed(predicted(checkpoint=OLD)), before, strict=True):
        assert (new["id"], new["prediction"]) == (old["id"], old["prediction"])
        assert float(new["probability"]) == pytest.approx(float(old["probability"]), abs=1e-5)


def test_no_cell_is_a_formula(graph):
    rewrite(
        graph / "nodes.csv", lambda rows: [r | {"id": f"={r['id']}", "label": f"@{r['label']}"} for r in rows]
    )
    rewrite(graph / "edges.csv", lambda rows: [{end: f"={node}" for end, node in r.items()} for r in rows])
    train(train_baseline)
    rows = predicted()
    assert all(row["id"].startswith("'=") and row["prediction"].startswith("'@") for row in rows)
    assert csv_export.unescape([rows[0]["id"]]).to_pylist() == ["=c001"]


def test_a_weight_for_each_edge_is_refused_on_as_many_other_edges(graph):
    train(train_baseline, "--model gcn-lpa")
    rewrite(graph / "edges.csv", lambda rows: [{"source": "c001", "target": "c120"}, *rows[1:]])
    refused("a weight for each edge")
    add_node(graph)
    refused("a weight for each edge")


@pytest.mark.parametrize(
    ("change", "match"),
    [
        (lambda row: {name: cell for name, cell in row.items() if name != "age"}, "features differ.*'age'"),
        (lambda row: row | {"height": row["visits"]}, "features differ.*'height'"),
        (lambda row: row | {"visits": "many"}, "visits"),
    ],
)
def test_other_columns_are_refused(graph, change, match):
    rewrite(graph / "nodes.csv", lambda rows: list(map(change, rows)))
    refused(match, checkpoint=OLD)


def test_a_named_graph_and_its_extension_as_arrays(capsys):
    record, named = train(train_baseline, "--first-seed 2", "synthetic"), data.load("synthetic")
    assert len(predicted(dataset="synthetic")) == named.nodes
    assert "(synthetic)" in assert_reproduced(capsys, record)

    x, edges = named.x.toarray(), np.transpose(named.adj.nonzero())
    np.savez("more.npz", node_features=np.vstack([x, x[:1]]), edges=np.vstack([edges, [0, named.nodes]]))
    assert len(predicted(dataset="more.npz")) == named.nodes + 1
    assert "warning" not in capsys.readouterr().err
    np.savez("swapped.npz", node_features=x[:, ::-1], edges=edges)
    predicted("--trust-columns", dataset="swapped.npz")
    Path("out.csv").unlink()
    refused("column 0 holds the values that column .* held in training", dataset="swapped.npz")
    np.savez("narrow.npz", node_features=x[:, 1:], edges=edges)
    refused("features differ", dataset="narrow.npz")
    refused("features of graph/nodes.csv differ")
    refused("features of synthetic differ", dataset="synthetic", checkpoint=OLD)
    refused("neither a graph's name nor", dataset="nowhere")


def test_an_npz(capsys):
    named = data.load("synthetic")
    np.savez(
        "g.npz", node_features=named.x.toarray(), node_labels=named.y, edges=np.transpose(named.adj.nonzero())
    )
    record = train(train_baseline, dataset="g.npz")
    predicted(dataset="g.npz")
    assert_reproduced(capsys, record)


def test_flips_must_be_given_again(capsys):
    Path("flips.csv").write_text("source,target,action\nc001,c120,add\n")
    record = train(train_baseline, "--perturb flips.csv")
    predicted("--perturb", "flips.csv")
    assert_reproduced(capsys, record)
    predicted()
    assert "without those flips" in capsys.readouterr().err


def test_an_unscored_test_set_stays_unscored(capsys):
    train(train_baseline, "--no-test --delimiter ,")
    capsys.readouterr()
    predicted()
    out, err = capsys.readouterr()
    assert "validation accuracy" in out and "test" not in out
    assert "training read its files with --delimiter" in err


def test_another_accuracy_is_a_warning(capsys):
    altered(lambda content: content["record"].update(test_acc=1.0))
    predicted()
    assert "warning: the test accuracy is not the recorded one" in capsys.readouterr().err


def test_an_edited_copy_of_a_trainer_runs_only_when_the_user_names_it(capsys):
    source = (ROOT / "train_baseline.py").read_text().replace("MODELS[s.model](g, s)", 'MODELS["sage"](g, s)')
    Path("mine.py").write_text(source)

    class Mine:
        TRAINER = own_code.module_at(Path("mine.py").resolve()).TRAINER

    record = train(Mine)
    refused("'mine'.*--trainer")
    refused("other names or shapes", "--trainer", str(ROOT / "train_baseline.py"))
    refused("there is no setting", "--trainer", str(ROOT / "train_dagcn.py"))
    refused("defines no TRAINER", "--trainer", str(ROOT / "common" / "errors.py"))
    refused("not a Python file", "--trainer", "model.pt")
    predicted("--trainer", "mine.py")
    assert_reproduced(capsys, record)


@pytest.mark.parametrize("name", ["planted", "../planted", "os"])
def test_a_checkpoint_cannot_choose_what_is_imported(name, monkeypatch):
    Path("planted.py").write_text("open('ran', 'w')")
    monkeypatch.syspath_prepend(".")
    altered(lambda content: content.update(trainer=name))
    refused("not one of the trainers")
    assert not Path("ran").exists()


def test_a_pickle_that_would_run_code_is_refused_in_one_line(script):
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    altered(lambda content: content.update(encoding=Payload()))
    done = script(
        "predict.py", "--checkpoint", "model.pt", "--dataset", "graph", "--csv", "out.csv", status=1
    )
    assert re.fullmatch(r"error: model.pt is damaged, or is not a checkpoint.*\n", done.stderr)
    assert not Path("ran").exists() and not Path("out.csv").exists()


def test_damaged_files_are_refused():
    whole = OLD.read_bytes()
    place = whole.index(max(checkpoints.read(OLD).weights.values(), key=torch.numel).numpy().tobytes())
    flipped = whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]
    for content in (b"", b"id,label\n", whole[: len(whole) // 2], flipped):
        Path("model.pt").write_bytes(content)
        refused("damaged, or is not a checkpoint")
    with zipfile.ZipFile("model.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data.pkl", bytes(1 << 20))
    refused("compressed archive")
    torch.save({"w": torch.ones(1)}, "model.pt")
    refused("not a checkpoint")
    altered(lambda content: content.update(format=2))
    refused("has format 2")
    refused("is not a file", checkpoint="absent.pt")
    refused("is not a file", checkpoint="graph")


@pytest.mark.parametrize("junk", ["absent", None, -1, "text", [None], {1: 2}])
def test_any_field_may_be_wrong(junk):
    """Each field in turn: refused in a line, or harmless. Nothing else may be raised."""
    original, refusals = tensor_files.load(OLD, "checkpoint"), set()
    places = [(None, key) for key in original]
    places += [(outer, key) for outer in ("encoding", "split", "hashes") for key in original[outer]]
    places += [("record", key) for key in ("method", "settings", "perturb", "directed", "test_acc", "task")]
    for outer, key in places:

        def change(content, outer=outer, key=key):
            holder = content[outer] if outer else content
            holder.pop(key) if junk == "absent" else holder.update({key: junk})

        altered(change)
        try:
            predicted()
        except UserError:
            refusals.add(key)
    assert refusals >= {
        "trainer",
        "weights",
        "features",
        "class_names",
        "record",
        "settings",
        "columns",
        "val",
    }


@pytest.mark.parametrize(
    ("setting", "match"),
    [
        ({"hidden": 10**9}, "far larger model"),
        ({"hidden": 10**18}, "far larger model"),
        ({"strong": "gin", "layers": 1000}, "far larger model"),
        ({"layers": 10**12}, "--layers is 1000000000000"),
        ({"strong": "appnp", "hops": 10**12}, "--hops"),
        ({"hidden": -1}, "--hidden must be"),
        ({"hidden": 9}, "other names or shapes"),
    ],
)
def test_absurd_sizes_are_refused_before_they_are_built(setting, match):
    altered(lambda content: content["record"]["settings"].update(setting))
    refused(match)


def test_nan_is_never_written():
    altered(lambda content: [weight.fill_(torch.nan) for weight in content["weights"].values()])
    refused("NaN")


def test_no_input_is_overwritten(graph):
    shutil.copy(OLD, "model.pt")
    Path("link.csv").symlink_to(graph / "edges.csv")
    before = {path: path.read_bytes() for path in (Path("model.pt"), *graph.iterdir())}
    for target in ("model.pt", "graph/nodes.csv", "graph/../graph/edges.csv", "link.csv"):
        refused("would overwrite", "--csv", target)
    with pytest.raises(UserError, match="would overwrite"):
        train(train_baseline, "--save graph/nodes.csv")
    assert before == {path: path.read_bytes() for path in before}


def test_the_record_is_the_one_in_the_runs_folder():
    record = train(train_baseline)
    assert json.loads(runs.path_of(Path("runs"), record).read_text()) == record


def test_the_metric_of_training_is_printed_too(capsys):
    record = train(train_baseline, "--metric roc-auc")
    capsys.readouterr()
    predicted()
    printed = re.search(r"test nodes: .* roc-auc (.*)", capsys.readouterr().out)[1]
    assert float(printed) == pytest.approx(record["test_score"], abs=0.006)


@pytest.mark.parametrize(
    ("script", "flags"), [(train_baseline, ""), (train_mowst, "--variant joint"), (train_dagcn, DAGCN)]
)
def test_a_query_gives_those_rows_of_the_whole_table(script, flags, capsys):
    train(script, flags)
    every = {row["id"]: row for row in predicted()}
    ids = [list(every)[place] for place in (9, 2, 9)]
    Path("ids.txt").write_bytes("\ufeff{}\r\n\r\n {}\r\n{}".format(*ids).encode())
    for rows in (predicted("--nodes", *ids), predicted("--nodes-file", "ids.txt")):
        assert [(row["id"], row["prediction"]) for row in rows] == [(i, every[i]["prediction"]) for i in ids]
        assert float(rows[1]["probability"]) == pytest.approx(float(every[ids[1]]["probability"]), abs=1e-5)
    capsys.readouterr()
    predict.main(["--checkpoint", "model.pt", "--dataset", "graph", "--nodes", ids[0]])
    _, header, line = capsys.readouterr().out.splitlines()
    assert header.split("\t") == list(rows[0]) and line.startswith(f"{ids[0]}\t{rows[0]['prediction']}\t")


def test_routing_from_the_command_line(capsys):
    record = train(train_mowst, "--variant joint --gate fixed")
    plain, routed = predicted(), predicted("--routing", "threshold")
    assert [(row["prediction"], row["expert"]) for row in routed] == [
        (row["prediction"], row["expert"]) for row in plain
    ]
    capsys.readouterr()
    predicted("--routing", "expected")
    assert_reproduced(capsys, record)

    curve = record["details"]["test"]["routing"]
    rows = predicted("--threshold", str(curve["threshold"][5]))
    out, asked = capsys.readouterr().out, sum(row["expert"] == "gcn" for row in rows)
    assert f"test accuracy {curve['acc'][5]:.2f} with" in out and f"gcn {asked} (" in out
    assert 0 < asked < len(rows)
    predicted("--threshold", "0", "--nodes", rows[0]["id"])
    assert "gcn 0 (0%); GNN work: 0 nodes computed, 0 edges read" in capsys.readouterr().out
    assert predicted("--routing", "sampled") == predicted("--seed", "0") != predicted("--seed", "1")


def test_bad_queries():
    train(train_baseline)
    Path("empty.txt").write_text("\n")
    Path("binary.txt").write_bytes(b"\xff\xfe\x00")
    refused("no node 'c001,c002' ", "--nodes", "c001", "c001,c002")
    refused("is empty", "--nodes-file", "empty.txt")
    for name in ("binary.txt", "absent.txt", "graph"):
        refused("cannot be read", "--nodes-file", name)
    refused("only a Mowst with a gate", "--routing", "sampled")
    refused("is for --routing threshold", "--routing", "sampled", "--threshold", "0.5")
    refused("from 0 to 1", "--threshold", "2", checkpoint=OLD)
    with pytest.raises(UserError):
        predicted("--nodes-file", "empty.txt", "--csv", "empty.txt")
    assert Path("empty.txt").read_text() == "\n"


@pytest.mark.parametrize("experts", ["mlp,grand", "grand,gcn"])
def test_an_expert_with_its_own_loss_is_named_in_the_csv(experts):
    train(train_mowst, f"--experts {experts} --variant held-out --folds 2")
    predict.main(["--checkpoint", "model.pt", "--dataset", "graph", "--csv", "out.csv"])
    for row in rows_of("out.csv"):
        assert row["expert"] == experts.split(",")[float(row["confidence"]) < 0.5]


def test_every_probability_and_the_embeddings():
    train(train_mowst, "--rounds 1")
    run = api.load("model.pt", "graph")
    rows = predicted("--probabilities", "--embeddings", "all.npy")
    written = [[float(row[f"probability_{name}"]) for name in run.graph.label_names] for row in rows]
    np.testing.assert_allclose(written, run.probabilities(), atol=1e-6)
    assert [max(row) for row in written] == [float(row["probability"]) for row in rows]
    np.testing.assert_allclose(np.load("all.npy"), run.embeddings(), atol=1e-6)

    predicted("--embeddings", "some.csv", "--nodes", rows[7]["id"])
    ((node, *values),) = (row.values() for row in rows_of("some.csv"))
    assert node == rows[7]["id"] and list(map(float, values)) == pytest.approx(run.embeddings()[7])
    Path("out.csv").unlink()
    refused("would overwrite", "--embeddings", "model.pt")
    refused("a file of its own", "--embeddings", "./out.csv")


def test_work_that_cannot_be_seen_is_not_called_nothing():
    assert "0 edges read" in predict.work_line(["mlp", "gcn"], routing.Work([4, 0]))
    assert "edges read" not in predict.work_line(["mlp", "gcn"], routing.Work([4, 2], counted=False))


def test_a_graph_in_memory_is_scaled_as_in_training():
    rng = np.random.default_rng(0)
    x, y, edges = rng.normal(500, 40, (70, 3)), np.arange(70) % 2, rng.integers(60, size=(2, 90))
    x[3, 0], x[60:] = -9999, x[60:] + 100
    x = np.column_stack([x, rng.permutation(70)])  # a row number, which is left out
    run = api.fit("mlp", data.own.from_arrays(x[:60], edges, y[:60], drop=[3]), epochs=3)
    run.save("model.pt")
    unlabelled = SimpleNamespace(x=torch.tensor(x), edge_index=torch.tensor(edges))
    for graph in (run.graph, data.own.from_arrays(x, edges, y, drop=[3]), unlabelled):
        np.testing.assert_allclose(api.load("model.pt", graph).graph.x[:60], run.graph.x, atol=1e-4)
    with pytest.raises(UserError, match="column 0 is mostly"):
        api.load("model.pt", data.own.from_arrays(x * [100, 1, 1, 1], edges, y, drop=[3]))
    with pytest.raises(UserError, match="Give the path"):
        api.load(OLD, data.load("graph", drop="age"))


@pytest.mark.parametrize("old", [False, True])
def test_a_column_in_other_units_writes_no_file(graph, old):
    shutil.copy(OLD, "model.pt") if old else train(train_baseline)
    rewrite(
        graph / "nodes.csv",
        lambda rows: [r | {"monthly_spend": 100 * float(r["monthly_spend"])} for r in rows],
    )
    refused(r"'monthly_spend' is mostly \d{4}.* but was mostly \d\d?\.", "--embeddings", "e.npy")
    assert not Path("e.npy").exists() and len(predicted("--trust-columns")) == 120


def test_a_score_is_rounded_once():
    """489 of 501 is 97.6048, which records used to hold as 97.605."""
    y = np.arange(501) % 2
    answers = torch.eye(2)[np.where(np.arange(501) < 12, 1 - y, y)]
    record = {"val_acc": 97.605, "test_acc": None, "settings": {}, "details": {}}
    graph = SimpleNamespace(val=np.arange(501), test=None, y=y)
    lines = predict.beside_record(
        SimpleNamespace(record=record, graph=graph, model=None), Prediction(answers)
    )
    assert lines == ["validation accuracy 97.60 (recorded: 97.60)"]
