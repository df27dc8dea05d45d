"""Shared fixtures. Every test gets a private cache, one thread and no upstream downloads."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

ROOT = Path(__file__).resolve().parent.parent
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GRAPH_OFFLINE"] = "1"

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPH_CACHE", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def process_restored():
    """A script's `main` flushes denormals, which Hypothesis refuses, and ignores Ctrl-C after the first."""
    on_interrupt = signal.getsignal(signal.SIGINT)
    yield
    signal.signal(signal.SIGINT, on_interrupt)
    if "torch" in sys.modules:
        sys.modules["torch"].set_flush_denormal(False)
    if "engine.onednn" in sys.modules:
        sys.modules["engine.onednn"].use(False)


@pytest.fixture
def script(tmp_path):
    """Run one of the scripts as a user would: its own process, another directory, no standard input."""

    def run(name, *arguments, status=0, root=ROOT):
        command = [sys.executable, str(root / name), *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr
        return done

    return run


@pytest.fixture
def real():
    """Load a real graph from GRAPH_MIRROR. Without one the test skips, except in CI."""
    import data
    from common.errors import Unavailable

    def load(name, **options):
        try:
            return data.load(name, **options)
        except Unavailable:
            if os.environ.get("CI") and os.environ.get("GRAPH_MIRROR"):
                raise
            pytest.skip(f"{name} is not at hand: set GRAPH_MIRROR to run the tests on real graphs")

    return load


@pytest.fixture
def device():
    """The GPU where there is one, so that the same tests check it."""
    import torch

    torch.manual_seed(0)
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def all_experts_count(monkeypatch):
    """Auto's mixer drops no expert, so that each is refitted and stored. Two folds are quicker."""
    from extensions.auto import mixing

    def fit(*given, fit=mixing.fit):
        mixer = fit(*given)
        mixer.weights = mixer.weights + 0.05
        return mixer

    monkeypatch.setattr(mixing, "fit", fit)
    monkeypatch.setattr(mixing, "FOLDS", 2)


@pytest.fixture
def trainer(tmp_path, capsys):
    """Run a trainer's command line in this process, which saves importing torch again.

    Unless the flags say otherwise, it trains one seed on `synthetic` and writes to tmp_path/out.
    """
    from common.errors import run_script
    from engine import cli

    def run(module, *flags, status=0):
        usual = ["--dataset", "synthetic", "--seeds", 1, "--out", tmp_path / "out"]
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            run_script(lambda: cli.main(module.TRAINER, module.__doc__, [*map(str, [*usual, *flags])]))
        out, err = capsys.readouterr()
        assert stop.value.code == status, err
        records = [json.loads(line) for line in out.splitlines()] if "--json" in flags else []
        return SimpleNamespace(out=out, err=err, records=records)

    return run
