"""The lines that end a run say what ran, and for Mowst who answers."""

import re
import statistics

import pytest
import torch
from methods import TINY_CVAE

import api
import train_dagcn
import train_mowst
from engine import summary

NUMBER = r"\d+\.\d+"


@pytest.mark.parametrize(
    "flags", [*(f"--variant {name}" for name in train_mowst.VARIANTS), "--experts mlp,sgc,gcn"]
)
def test_every_mowst_run_ends_with_its_gate_and_experts(trainer, flags):
    command = train_mowst, *flags.split(), "--epochs", 2, "--rounds", 1, "--folds", 2, "--seeds", 2
    figures = [record["details"]["val"] for record in trainer(*command, "--json").records]
    _, gate, *experts = trainer(*command).out.splitlines()  # from the stored records
    experts = [line for line in experts if "is shut" not in line]
    confidence = statistics.mean(seed["confidence"] for seed in figures)
    assert float(re.search(f"mean confidence ({NUMBER})", gate)[1]) == pytest.approx(confidence, abs=1e-3)

    assert [line.split()[0] for line in experts] == [name[2:] for name in figures[0]["parts"]]
    shares, accuracies = zip(*(map(float, re.findall(NUMBER, line)) for line in experts), strict=True)
    own = [statistics.mean(seed["parts"][name] for seed in figures) for name in figures[0]["parts"]]
    assert sum(shares) == pytest.approx(100, abs=0.2) and accuracies == pytest.approx(own, abs=0.01)
    if flags == "--variant average":
        assert shares == (50, 50)


def test_those_figures_are_the_models_own():
    run = api.fit("mowst-joint", "synthetic", epochs=15, gate="fixed")
    with torch.no_grad():
        weak, strong = run.model.outputs(run.g, run.g.val)
    figures, leads = run.record["details"]["val"], (weak.c > 0.5).float().mean().item()
    assert 0 < leads < 1 and list(figures["answered"].values()) == pytest.approx([leads, 1 - leads], abs=1e-4)
    assert figures["confidence"] == pytest.approx(weak.c.mean().item(), abs=1e-4)
    right = [100 * (output.log_p.argmax(1) == run.g.y_val).float().mean().item() for output in (weak, strong)]
    assert list(figures["parts"].values()) == pytest.approx(right, abs=1e-3)


@pytest.mark.parametrize(
    ("script", "flags", "name"),
    [
        (train_dagcn, "", "dagcn"),
        (train_dagcn, "--floor 0.5", "dagcn + floor"),
        (train_dagcn, "--hops 2 --assembling held-out", "dagcn + hops + held-out weights"),
        (train_dagcn, "--oversample", "dagcn + oversampling"),
        (train_mowst, "", "mowst-gcn"),
        (train_mowst, "--variant in-turn --gate logistic", "mowst-gcn + logistic gate"),
        (train_mowst, "--gate-signals", "mowst-held-out-gcn + OOC signals"),
    ],
)
def test_a_run_with_an_option_of_ours_is_named_for_it(trainer, script, flags, name):
    brief = TINY_CVAE if script is train_dagcn else []
    done = trainer(script, *flags.split(), *brief, "--epochs", 1, "--json")
    assert re.search(f"^{re.escape(name)} on synthetic", done.err, re.M)
    if script is train_dagcn:  # and never stands beside the paper's figure
        on_cora = [done.records[0] | {"dataset": "cora"}]
        assert ("published" in summary.of(on_cora, standard=True)) == (name == "dagcn")
