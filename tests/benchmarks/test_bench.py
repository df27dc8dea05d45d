"""The benchmarks measure the right thing, and refuse to time what disagrees. Nothing here asserts a time."""

import json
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
from benchmarks import gpu_tables, precision, tables, timing, training
from benchmarks.timing import Disagreement, difference, summary
from benchmarks.training import ARXIV, PRODUCTS
from benchmarks.worker import Floor, Job, Ours, Worker
from common.errors import Unavailable, UserError
from common.files import ROOT
from engine import low_memory, memory, ops
from engine.inputs import Inputs
from extensions import serving

bench_pyg = pytest.importorskip("benchmarks.pyg", reason="PyG is not installed")

MACHINE = Namespace(device="cpu", threads=1, backend="auto", memory="auto", precision="float32")
TINY = ["--scale", "0.0001", "--rounds", "2", "--dataset", "synthetic", "--device", "cpu"]


class Local:
    """A contender in this process: a fresh one takes seconds to start."""

    def __init__(self, stack, job, machine):
        self.worker = Worker(job, machine)

    def __call__(self, method, *arguments):
        with memory.advising(self.worker.device, "auto"):
            return getattr(self.worker, method)(*arguments)


@pytest.fixture(autouse=True)
def in_process(monkeypatch):
    monkeypatch.setattr(training, "Remote", Local)
    monkeypatch.setattr(precision, "Remote", Local)
    monkeypatch.setattr(timing, "ROUND", 1e-9)
    monkeypatch.setattr(resource, "setrlimit", lambda *_: None)
    monkeypatch.setattr(bench.os, "environ", dict(bench.os.environ))


def records(capsys, *words):
    assert bench.main([*map(str, words), *TINY, "--json"]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_every_race_agrees_and_its_record_prints(capsys, tmp_path):
    found = records(capsys, *tables.RACES, "--out", tmp_path)
    assert [record["case"] for record in found] == list(tables.RACES)
    for record in found:
        (row,) = record["rows"]
        assert set(row["contenders"]) == {"ours", "pyg-example", "pyg-best", "floor"}
        assert all(len(one["seconds"]) == 2 for one in row["contenders"].values())
        assert len(row["difference"]) == 2 and max(row["difference"].values()) < 1e-5
        assert record["command"] == f"python bench.py {record['case']} {' '.join(TINY)} --json"
        assert record["versions"]["torch_geometric"] and record["hardware"]["cores"]
        assert json.loads((tmp_path / f"{record['case']}.json").read_text()) == record

    bench.main(["--tables", str(tmp_path)])
    text = capsys.readouterr().out
    assert text == f"{tables.markdown(found)}\n\n{gpu_tables.UNMEASURED}\n"
    assert "| 3 x 256 SAGE step | size of ogbn-arxiv x 0.0001 (synthetic) |" in text


@pytest.fixture
def bf16_pays(monkeypatch):
    monkeypatch.setattr("engine.precision.MIN_ENTRIES", 1)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)


def test_a_step_in_both_precisions(capsys, bf16_pays):
    (record,) = records(capsys, "bf16-mowst")
    (row,) = record["rows"]
    assert set(row["contenders"]) == {"ours-bf16", *tables.BESIDE_BF16}
    assert 1e-4 < row["difference"]["pyg-best"] != row["difference"]["pyg-autocast"]  # both sides did round
    assert tables.markdown([record]).count("x**") == 3


def test_accuracy_is_paired_by_seed(capsys, bf16_pays, monkeypatch):
    monkeypatch.setattr(precision, "LARGE", {"gcn": training.LARGE["gcn"]})
    (record,) = records(capsys, "bf16-accuracy")
    runs = record["rows"][0]["runs"]
    assert [[run["seed"] for run in runs[name]] for name in ("float32", "bf16")] == [[0, 1], [0, 1]]
    for run, score in zip([*runs["float32"], *runs["bf16"]], [70, 80, 71, 83], strict=True):
        run["test_acc"] = score
    assert "| 2 | 75.00 | 77.00 | +2.00 [-10.71, +14.71] |" in tables.markdown([record])


def test_a_race_says_the_precision_that_ran(capsys, bf16_pays):
    narrow, wide = records(capsys, "gcn", "step-sage", "--precision", "bf16")
    assert "| 2 x 16 GCN epoch |" in tables.markdown([narrow])
    assert "| 3 x 256 SAGE step, ours in bf16 |" in tables.markdown([wide])


@pytest.mark.parametrize("case", ["bf16-gcn", "bf16-accuracy"])
@pytest.mark.parametrize("has_bf16, message", [(False, "needs a CPU with"), (True, "too few")])
def test_float32_is_never_measured_as_bf16(monkeypatch, case, has_bf16, message):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    with pytest.raises(Unavailable, match=message):
        bench.main([case, *TINY])


def test_the_cases_without_a_peer(capsys, tmp_path):
    found = records(capsys, "products", "scaling", "dagcn", "dagcn-large")
    products, scaling, dagcn, large = (record["rows"][0] for record in found)
    assert products["edges"] // products["nodes"] == 25 and "estimate_mib" in products
    assert scaling["small"]["graph"] != scaling["large"]["graph"]
    assert (dagcn["epochs"], large["epochs"]) == (2, 4)
    assert not (tmp_path / "cache" / "derived").exists()  # DaGCN had an empty cache of its own
    assert tables.markdown(found).count("DaGCN, CVAE, DSKNN") == 2


def test_the_manuals_tables_are_those_of_the_committed_records(capsys):
    bench.main(["--tables", str(ROOT / "results" / "bench")])
    assert capsys.readouterr().out in (ROOT / "docs" / "speed.md").read_text(encoding="utf-8")


def test_contenders_take_turns_and_quick_work_is_repeated(monkeypatch):
    monkeypatch.setattr(timing, "ROUND", 1)
    calls = []

    def takes(seconds, count):
        calls.append((seconds, count))
        return seconds

    times = timing.in_turn({"quick": partial(takes, 0.25), "slow": partial(takes, 5)}, rounds=2)
    assert calls == [(0.25, 1), (0.25, 3), (5, 1), *[(0.25, 4), (5, 1)] * 2]
    assert times["quick"] == {"seconds": [0.25, 0.25], "median": 0.25, "spread": 0, "repeats": 4}


def test_every_case_has_a_table():
    assert set(bench.CASES) == {case for makers in tables.TABLES.values() for case in makers}


@pytest.mark.parametrize("best", [False, True])
@pytest.mark.parametrize(
    "graph", [partial(data.load, "synthetic"), ARXIV.times(1e-4).graph], ids=["sparse", "dense"]
)
@pytest.mark.parametrize("model", ["gcn", "sage", "gat", "appnp"])
def test_the_peer_trains_as_we_do(model, graph, best):
    """Equal outputs do not show that a peer does the whole backward pass. Equal losses after it do."""
    norm = model in ("gcn", "sage")
    settings = {"model": model, "hidden": 16, "dropout": 0.0, "batch_norm": norm, "weight_decay": 0.0}
    ours, peer = (Worker(Job(graph, "train_baseline", settings), MACHINE) for _ in range(2))
    ours.be_ours()
    peer.be_peer(ours.weights(), best)
    for worker in (ours, peer):
        worker.time("steps", 3)
    mine, theirs, g = ours.contender.model, peer.contender.model, ours.contender.g
    assert torch.allclose(theirs()[g.train], mine(g, g.train), atol=2e-3)


def test_a_peer_that_computes_something_else_is_not_timed(monkeypatch, tmp_path):
    monkeypatch.setattr(bench_pyg.Best, "aggregate", lambda self, h: self.edge_index.matmul(h))
    with pytest.raises(UserError, match="pyg-best's 2 x 16 GCN epoch and ours differ by"):
        bench.main(["gcn", *TINY, "--out", str(tmp_path / "out")])
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize(
    "theirs, ours", [([1, 2.001], [1, 2]), ([1, np.nan], [1, 2]), ([0], [0]), ([1], [1, 1])]
)
def test_outputs_that_do_not_agree(theirs, ours):
    with pytest.raises(Disagreement):
        difference(np.array(theirs), np.array(ours), "they")


def test_median_and_spread():
    assert summary([2, 1, 4]) == {"seconds": [2, 1, 4], "median": 2, "spread": 1.5}


def test_a_peer_that_does_not_fit_is_reported(monkeypatch, capsys):
    def fail(self, count):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    monkeypatch.setattr(Worker, "peer_needs", lambda self, best: (0 if best else 9 << 30, 2 << 30))
    monkeypatch.setattr(bench_pyg.Peer, "steps", fail)
    (record,) = records(capsys, "gcn")
    assert set(record["rows"][0]["contenders"]) == {"ours", "floor"}
    wanted = "| does not fit: needs about 9 GiB, with 2 free | does not fit: ran out of memory |"
    assert wanted in tables.markdown([record])


def test_the_floor_holds_every_product_of_a_step():
    """Of three layers: 3 dense and 2 sparse forwards, as Â X is kept, and 5 and 2 backwards."""
    s = train_baseline.Settings(**training.OGB)
    ours = Ours(Inputs(ARXIV.times(1e-4).graph()), train_baseline.TRAINER, s, "fast")
    dense = [product.func is torch.mm for product in Floor(ours.steps).products]
    assert (dense.count(True), dense.count(False)) == (8, 4)


def test_large_layers_run_blockwise_on_a_cpu(monkeypatch):
    g, s = Inputs(PRODUCTS.times(1e-4).graph()), train_baseline.Settings(**training.OGB)
    monkeypatch.setattr(memory, "LARGE", g.nodes * s.hidden)
    for hidden, mode, low in [(256, "auto", True), (255, "auto", False), (256, "fast", False)]:
        memory.plan(g, ["gcn"], replace(s, hidden=hidden), mode)
        assert g.low_memory == low


def test_huge_pages_can_be_refused():
    bench.os.environ["THP_MEM_ALLOC_ENABLE"] = "0"
    low_memory.use_huge_pages()
    assert not bench.machine(MACHINE)["huge_pages"]


def test_the_backend_case(monkeypatch, capsys):
    if ops.use("torch_sparse") == "native":
        with pytest.raises(Unavailable, match="needs torch_sparse"):
            bench.main(["backend"])
    # Without the packages, both sides are native: that still runs the case and its table.
    monkeypatch.setattr(ops, "use", lambda name: name)
    (record,) = records(capsys, "backend")
    assert len(record["rows"]) == 7 and "| segment softmax |" in tables.markdown([record])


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
    "text, message", [("{", "damaged"), ('{"format": 1}', "damaged"), ('{"format": 2}', "format 2")]
)
def test_bad_records(tmp_path, text, message):
    (tmp_path / "gcn.json").write_text(text)
    with pytest.raises(UserError, match=message):
        bench.main(["--tables", str(tmp_path)])


def test_from_the_command_line_with_real_processes(script):
    assert "size of ogbn-products x 0.0001 (synthetic)" in script("bench.py", "products", *TINY).stdout


def test_the_load_case(capsys):
    assert "| from the cache | 100 nodes, 1,000 edges (synthetic) |" in tables.markdown(
        records(capsys, "load")
    )


def test_the_routing_cases(capsys):
    found = query, large = records(capsys, "query", "all-nodes")
    assert [row["query"] for row in query["rows"]] == [1, 100, None]
    assert [row["contenders"]["routed"]["work"]["share"] for row in large["rows"]] == [0, 0.5, 1]
    assert large["rows"][0]["contenders"]["routed"]["work"]["edges"] == 0
    assert tables.markdown(found).count("| Â X kept |") == 2


def test_a_field_that_gives_other_outputs_is_not_timed(monkeypatch):
    monkeypatch.setattr(serving.FirstRows, "__matmul__", lambda self, h: 2 * h)
    with pytest.raises(UserError, match="served and full outputs differ"):
        bench.main(["query", *TINY])
