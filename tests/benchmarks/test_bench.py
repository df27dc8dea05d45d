"""The benchmarks measure the right thing, and refuse to time what disagrees. Nothing here asserts a time."""

import json
import re
import resource
from argparse import Namespace
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import bench
import data
import train_baseline
from baselines import MODELS
from benchmarks import tables, timing, training
from benchmarks.contenders import Floor, Ours, Workload
from benchmarks.timing import difference, summary
from benchmarks.training import ARXIV, PRODUCTS
from common.errors import Unavailable, UserError
from common.files import ROOT
from engine import low_memory, memory, ops
from engine.inputs import Inputs
from extensions import serving

bench_pyg = pytest.importorskip("benchmarks.pyg", reason="PyG is not installed")

MACHINE = Namespace(device="cpu", threads=1, backend="auto", memory="auto", precision="float32")
TINY = ["--scale", "0.0001", "--rounds", "2", "--dataset", "synthetic", "--device", "cpu"]
RACES = ("gcn", "sage", "gat", "step-gcn", "step-sage", "step-mowst")
STORED = ROOT / "results" / "bench"


@pytest.fixture(autouse=True)
def in_process(monkeypatch):
    """Contenders are made in this process, since a fresh one takes seconds to start."""
    monkeypatch.setattr(training, "Remote", lambda stack, kind, *arguments: kind(*arguments))
    monkeypatch.setattr(timing, "ROUND", 1e-9)
    monkeypatch.setattr(resource, "setrlimit", lambda *_: None)
    monkeypatch.setattr(bench.os, "environ", dict(bench.os.environ))


def records(capsys, *words):
    assert bench.main([*map(str, words), *TINY, "--json"]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def rows_in(text):
    """The lines of all Markdown tables in a text, each by heading."""
    parsed = []
    for table in re.findall(r"(?:^\|.*\n?)+", text, re.M):
        headings, _, *lines = (
            [cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()
        )
        parsed += [dict(zip(headings, line, strict=True)) for line in lines]
    return parsed


def column(record, heading):
    return [line[heading] for line in rows_in(tables.markdown(record))]


def test_every_race_agrees_and_its_record_prints(capsys, tmp_path):
    made = records(capsys, *RACES, "--out", tmp_path)
    assert [record["case"] for record in made] == list(RACES)
    for record in made:
        (row,) = record["rows"]
        assert set(row["contenders"]) == {"ours", "pyg-example", "pyg-best", "floor"}
        assert all(len(times["seconds"]) == 2 for times in row["contenders"].values())
        assert len(row["difference"]) == 2 and max(row["difference"].values()) < 1e-5
        assert record["command"] == f"python bench.py {record['case']} {' '.join(TINY)} --json"
        assert record["versions"]["torch_geometric"] and record["hardware"]["cores"]
        assert json.loads((tmp_path / f"{record['case']}.json").read_text()) == record

    bench.main(["--tables", str(tmp_path)])
    lines = rows_in(capsys.readouterr().out)
    assert len(lines) == 4 * len(RACES) and lines[-1]["Graph"] == "size of ogbn-arxiv x 0.0001 (synthetic)"


@pytest.fixture
def bf16_pays(monkeypatch):
    monkeypatch.setattr("engine.precision.MIN_ENTRIES", 1)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)


def test_bf16_is_compared_with_bf16_and_float32_with_float32(capsys, bf16_pays):
    (record,) = records(capsys, "bf16-mowst")
    (row,) = record["rows"]
    assert 1e-4 < row["difference"]["pyg-best"] != row["difference"]["pyg-autocast"]  # both sides did round
    for name, seconds in {"ours-bf16": 1, "ours": 2, "pyg-best": 6, "pyg-autocast": 5}.items():
        row["contenders"][name]["median"] = seconds
    assert column(record, "Relative time") == ["**0.50x** Ours", "", "**3.0x** Ours", "**5.0x** Ours in bf16"]


def test_accuracy_is_paired_by_seed(capsys, bf16_pays, monkeypatch):
    monkeypatch.setattr(training, "LARGE", {"gcn": training.LARGE["gcn"]})
    (record,) = records(capsys, "bf16-accuracy")
    runs = record["rows"][0]["runs"]
    assert [[run["seed"] for run in runs[name]] for name in ("float32", "bf16")] == [[0, 1], [0, 1]]
    for run, score in zip([*runs["float32"], *runs["bf16"]], [70, 80, 71, 83], strict=True):
        run["test_acc"] = score
    assert "| 2 | 75.00 | 77.00 | +2.00 [-10.71, +14.71] |" in tables.markdown(record)


def test_a_race_says_the_precision_that_ran(capsys, bf16_pays):
    narrow, wide = records(capsys, "gcn", "step-sage", "--precision", "bf16")
    assert "bf16" not in str(rows_in(tables.markdown(narrow)))
    assert column(wide, "Contender") == ["Ours in bf16", "Ours", "PyG at its best", "PyG at its best in bf16"]


@pytest.mark.parametrize("case", ["bf16-gcn", "bf16-accuracy"])
@pytest.mark.parametrize("has_bf16, message", [(False, "needs a CPU with"), (True, "too few")])
def test_float32_is_never_measured_as_bf16(monkeypatch, case, has_bf16, message):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    with pytest.raises(Unavailable, match=message):
        bench.main([case, *TINY])


def test_the_cases_without_a_peer(capsys, tmp_path):
    made = records(capsys, "products", "dagcn", "dagcn-large")
    products, dagcn, large = made
    assert "estimated at" in column(products, "Our memory")[0]
    assert "and 2 epochs" in column(dagcn, "Work")[0] and "and 4 epochs" in column(large, "Work")[0]
    assert not (tmp_path / "cache" / "derived").exists()  # DaGCN had an empty cache of its own


def test_the_committed_tables_are_those_of_the_committed_records(capsys):
    bench.main(["--tables", str(STORED)])
    text = capsys.readouterr().out
    assert text == (STORED / "README.md").read_text(encoding="utf-8")
    assert set(re.findall(r"^## (\S+)$", text, re.M)) == set(bench.CASES)


def test_each_figure_in_the_manuals_tables_is_in_the_table_of_its_case():
    sections = re.split(r"^## ", (STORED / "README.md").read_text(encoding="utf-8"), flags=re.M)[1:]
    by_case = {section.split()[0]: section for section in sections}
    lines = [line for line in rows_in((ROOT / "docs" / "speed.md").read_text("utf-8")) if "Case" in line]
    assert len(lines) >= 10
    for line in lines:
        stored = by_case[line["Case"].strip("`")]
        figures = re.findall(r"\d[\d.,]* (?:m?s|[MG]iB)\b|\*\*[\d.]+x\*\*", " ".join(line.values()))
        assert figures and all(f"| {figure}" in stored for figure in figures), line


def test_contenders_take_turns_each_warmed_up_and_quick_work_is_repeated(monkeypatch):
    monkeypatch.setattr(timing, "ROUND", 1)
    calls = []

    def takes(seconds, count):
        calls.append((seconds, count))
        return seconds

    times = timing.in_turn({"quick": partial(takes, 0.25), "slow": partial(takes, 5)}, rounds=2)
    assert calls == [(0.25, 1), (0.25, 3), (5, 1), *[(0.25, 1), (0.25, 4), (5, 1), (5, 1)] * 2]
    assert times["quick"] == {"seconds": [0.25, 0.25], "median": 0.25, "spread": 0, "repeats": 4}


@pytest.mark.parametrize("name", training.PEERS)
@pytest.mark.parametrize(
    "graph", [partial(data.load, "synthetic"), ARXIV.times(1e-4).graph], ids=["sparse", "dense"]
)
@pytest.mark.parametrize("model", ["gcn", "sage", "gat"])
def test_the_peer_trains_as_we_do(model, graph, name):
    """Equal outputs do not show that a peer does the whole backward pass. Equal losses after it do."""
    norm = model in ("gcn", "sage")
    settings = {"model": model, "hidden": 16, "dropout": 0.0, "batch_norm": norm, "weight_decay": 0.0}
    work = Workload(graph, "train_baseline", settings)
    ours = Ours(work, MACHINE)
    peer = bench_pyg.Peer(work, MACHINE, ours.weights(), name)
    for contender in (ours, peer):
        contender.steps(3)
    assert torch.allclose(peer.model()[ours.g.train], ours.model(ours.g, ours.g.train), atol=2e-3)


def test_a_peer_that_computes_something_else_is_not_timed(monkeypatch, tmp_path):
    monkeypatch.setattr(bench_pyg.Best, "aggregate", lambda self, h: self.edge_index.matmul(h))
    with pytest.raises(UserError, match="pyg-best's logits and ours differ by"):
        bench.main(["gcn", *TINY, "--out", str(tmp_path / "out")])
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize(
    "theirs, ours", [([1, 2.001], [1, 2]), ([1, np.nan], [1, 2]), ([0], [0]), ([1], [1, 1])]
)
def test_outputs_that_do_not_agree(theirs, ours):
    with pytest.raises(UserError, match="cannot be compared"):
        difference(np.array(theirs), np.array(ours), "they")


def test_median_and_spread():
    assert summary(2, 1, 4) == {"seconds": [2, 1, 4], "median": 2, "spread": 1.5}


def test_a_peer_that_does_not_fit_is_reported(monkeypatch, capsys):
    def fail(self, count):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    monkeypatch.setattr(Ours, "too_large_for", lambda self, peers: {"pyg-example": "needs 9 GiB"})
    monkeypatch.setattr(bench_pyg.Peer, "steps", fail)
    (record,) = records(capsys, "gcn")
    assert set(record["rows"][0]["contenders"]) == {"ours", "floor"}
    assert column(record, "Not run") == ["", "", "needs 9 GiB", "ran out of memory"]


def test_a_message_for_each_edge_can_make_a_peer_too_large(monkeypatch):
    ours = Ours(Workload(ARXIV.times(1e-4).graph, "train_baseline", training.OGB), MACHINE)
    monkeypatch.setattr(memory, "available", lambda device: 8 << 20)
    assert list(ours.too_large_for(training.PEERS)) == ["pyg-example"]


def test_the_floor_holds_every_product_of_a_step():
    """Of three layers: 3 dense and 2 sparse forwards, as Â X is kept, and 5 and 2 backwards."""
    floor = Floor(Workload(ARXIV.times(1e-4).graph, "train_baseline", training.OGB), MACHINE)
    dense = [product.func is torch.mm for product in floor.products]
    assert (dense.count(True), dense.count(False)) == (8, 4)


def test_large_layers_run_blockwise_on_a_cpu(monkeypatch):
    g, s = Inputs(PRODUCTS.times(1e-4).graph()), train_baseline.Settings(**training.OGB)
    monkeypatch.setattr(memory, "LARGE", g.nodes * s.hidden)
    for hidden, mode, low in [(256, "auto", True), (255, "auto", False), (256, "fast", False)]:
        memory.plan(g, [MODELS["gcn"]], replace(s, hidden=hidden), mode)
        assert g.low_memory == low


def test_huge_pages_can_be_refused():
    bench.os.environ["THP_MEM_ALLOC_ENABLE"] = "0"
    low_memory.use_huge_pages()
    assert not bench.about("gcn", "", MACHINE)["huge_pages"]


def test_the_backend_case(monkeypatch, capsys):
    if ops.use("torch_sparse") == "native":
        with pytest.raises(Unavailable, match="needs torch_sparse"):
            bench.main(["backend"])
    # Without the packages, both sides are native: that still runs the case and its table.
    monkeypatch.setattr(ops, "use", lambda name: name)
    (record,) = records(capsys, "backend")
    assert len(record["rows"]) == 7 and "| segment softmax |" in tables.markdown(record)


@pytest.mark.parametrize(
    "words, message",
    [
        (["gnc"], "no case 'gnc'"),
        (["--scale", "nan"], "--scale must"),
        (["--threads", "0"], "--threads must"),
        (["--rounds", "0"], "--rounds must"),
        (["--dataset", "kora"], "Did you mean cora"),
        (["--tables", "nowhere"], "no benchmark records"),
    ],
)
def test_bad_input(words, message):
    with pytest.raises(UserError, match=message):
        bench.main(words)


@pytest.mark.parametrize(
    "text, message", [("{", "damaged"), ('{"format": 1}', "damaged"), ('{"format": 3}', "format 3")]
)
def test_bad_records(tmp_path, text, message):
    (tmp_path / "gcn.json").write_text(text)
    with pytest.raises(UserError, match=message):
        bench.main(["--tables", str(tmp_path)])


def test_from_the_command_line_with_real_processes(script):
    assert "size of ogbn-products x 0.0001 (synthetic)" in script("bench.py", "products", *TINY).stdout


def test_the_routing_cases(capsys):
    query, large = records(capsys, "query", "all-nodes")
    assert [row["query"] for row in query["rows"]] == [1, 100, None]
    assert [row["contenders"]["routed"]["work"]["share"] for row in large["rows"]] == [0, 0.5, 1]
    assert large["rows"][0]["contenders"]["routed"]["work"]["edges"] == 0
    assert column(query, "Contender").count("Routed, Â X kept") == 2


def test_a_field_that_gives_other_outputs_is_not_timed(monkeypatch):
    monkeypatch.setattr(serving.FirstRows, "__matmul__", lambda self, h: 2 * h)
    with pytest.raises(UserError, match="served and full outputs differ"):
        bench.main(["query", *TINY])
