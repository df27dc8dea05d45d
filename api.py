"""Train and predict from Python, with the command line's defaults and numbers.

    import api

    run = api.fit("mowst", "cora", seed=0, epochs=200)
    run.record["test_acc"], run.predictions(coverage=0.9), run.explain("17")
    run.save("model.pt")
    again = api.load("model.pt", "cora")

A graph is a name, a path, a `data.Graph`, a PyG `Data`, a NetworkX graph, or a pair of DataFrames (nodes,
edges). Bad input raises `api.UserError`. docs/python.md has more.
"""

import argparse
import importlib
import inspect
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import checkpoints
import data
import predict
from baselines import MODELS
from common import files, fingerprint, methods, own_code, runs
from common.errors import UserError, note
from data import own
from data.graph import Graph
from engine import checkpoint, cli, memory, onednn, presets, runner, summary
from engine.predictor import Predictor
from engine.trainer import Trainer, trainer_for
from predictions import quality
from predictions.thresholds import Rule

__all__ = ["Model", "UserError", "fit", "load"]

MOWST = {  # short names, which leave the experts to the settings
    "mowst": {},
    "mowst-in-turn": {"variant": "in-turn"},
    "mowst-joint": {"variant": "joint"},
    "mowst-star": {"variant": "star"},
    "mowst-held-out": {"variant": "held-out"},
}


@dataclass(frozen=True, repr=False)
class Model(Predictor):
    """A trained model on a graph. Arrays and tables have a row for each node, in the graph's order."""

    loaded_from: dict[str, bytes] = field(default_factory=dict)  # its files, by what follows the name

    def probabilities(self) -> np.ndarray:
        """(N, C), with the classes in the order of `graph.label_names`."""
        return self.prediction().firm().probabilities.cpu().numpy()

    def predictions(
        self, probabilities: bool = False, recalibrate: bool = False, **rule: Any
    ) -> pd.DataFrame:
        """The table that `predict.py --csv` writes. Its flags are keywords, such as `coverage=0.9`."""
        prediction = self.prediction()
        decision = self.decide(prediction, Rule(**rule), recalibrate)
        for line in decision.notes:
            note(line)
        return pd.DataFrame(self.table(prediction, decision, None, probabilities))

    def scores(self) -> pd.DataFrame:
        """Each class's precision and recall, on each group of labels that the model did not learn from."""
        answers, y, names = self.prediction().on_host(), self.graph.y, self.graph.label_names
        return pd.DataFrame(
            {"on": title} | row
            for title, rows in self.held_out().items()
            for row in quality.by_class([quality.figures(answers.at(rows), y[rows])], names)
        )

    def importance(self) -> pd.DataFrame:
        """The columns and the edges, ranked by the points that shuffling each costs."""
        title, rows = self.ranking()
        return pd.DataFrame(rows).assign(on=title)

    def explain(self, node_id: Any) -> dict[str, pd.DataFrame]:
        """Tables of the "experts", "columns" and "neighbours" behind a node's answer."""
        rows = self.rows_of([str(node_id)])
        tables = self.explanation(rows[0], self.prediction(rows).on_host().classes[0])
        return {name: pd.DataFrame(table) for name, table in tables.items()}

    def save(self, path: str | os.PathLike) -> None:
        """Write a checkpoint, for `api.load` or predict.py."""
        path = Path(path).expanduser()
        cli.check_writable(path, "the checkpoint")
        for ending, content in self.loaded_from.items():  # they describe the graph of training, not this one
            with files.atomic(Path(f"{path}{ending}")) as partial:
                partial.write_bytes(content)
        if not self.loaded_from:
            trained = runner.Trained(self.record, self.graph, self.g, self.model)
            if remarks := checkpoint.save(path, self.trainer, trained, reading={}):
                note(f"saved the model to {path}. {remarks}")

    def __repr__(self) -> str:
        return summary.with_details([self.record], self.graph, self.trainer)


def fit(
    method: str,
    graph: Any,
    seed: int = 0,
    *,
    split: str | None = None,
    preset: str | None = None,
    perturb: str = "",
    test: bool = True,
    groups: bool = False,
    tag: str = "",
    out: str | os.PathLike | None = None,
    log_dir: str | os.PathLike | None = None,
    device: str = "auto",
    memory: str = "auto",
    **settings: Any,
) -> Model:
    """Train one seed of mowst, mowst-star, dagcn, auto, gcn, pyg:GATv2Conv, mine.py:Net or any other method.

    Each keyword is a trainer's flag, such as `epochs` or `drop`. It always trains, and stores the record only
    if given `out`.
    """
    own_code.module_at.cache_clear()  # so that an edit to the user's model counts
    trainer, selecting = find_trainer(method)
    trainer = trainer.with_own_models(selecting | settings)
    if contradicted := [name for name in selecting if settings.get(name, selecting[name]) != selecting[name]]:
        raise UserError(
            f"{method} already sets {contradicted[0]}={selecting[contradicted[0]]!r}. Leave it out."
        )
    if preset not in (None, *presets.PRESETS):
        raise UserError(f"there is no preset {preset!r}. Choose from {', '.join(presets.PRESETS)}.")
    if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**31:
        raise UserError(f"the seed must be a whole number from 0 to {2**31 - 1}, not {seed!r}.")
    seed = int(seed)
    reading = {name: settings.pop(name) for name in own.flags.FLAGS if name in settings}
    plain = {
        name: value.item() if isinstance(value, np.generic) else value for name, value in settings.items()
    }

    with machine(device, memory) as chosen_device:
        options = runner.Options(
            out=Path(out).expanduser() if out else files.runs_dir(),
            device=chosen_device,
            memory=memory,
            perturb=os.fspath(perturb),
            tag=tag,
            test=test,
            groups=groups,
            log_dir=Path(log_dir).expanduser() if log_dir else None,
        )
        clean = as_graph(graph, seed, split, reading)
        chosen = presets.resolve(trainer, clean, preset, selecting | plain, options.out)
        run = runner.Run(trainer, clean, chosen, seed, options)
        trained = run.train()
    if out:
        runs.write(options.out, trained.record)
    return Model.of(trained, trainer, run.s)


def load(
    path: str | os.PathLike,
    graph: Any,
    *,
    model: str | Sequence[str] = (),
    device: str = "auto",
    memory: str = "auto",
    **reading: Any,
) -> Model:
    """A saved model, on the graph of its training or on that graph with new nodes.

    `model` names a class of your own that it needs, such as mine.py:Net: no other file is run.
    `reading` are predict.py's flags for your own files, such as `delimiter`.
    """
    saved = checkpoints.read(Path(path).expanduser(), [model] if isinstance(model, str) else model)
    source = os.fspath(graph) if isinstance(graph, os.PathLike) else graph
    with machine(device, memory) as chosen_device:
        restored = predict.restore(saved, predict.load_graph(saved, source, reading), chosen_device, memory)
    paths = {ending: Path(f"{saved.path}{ending}") for ending in ("", checkpoint.IDS)}
    stored = {ending: file.read_bytes() for ending, file in paths.items() if file.is_file()}
    return Model(**vars(restored), loaded_from=stored)


def find_trainer(method: str) -> tuple[Trainer, dict[str, str]]:
    """The trainer of a method, and the settings that select the method in it."""
    if method in MOWST:
        return trainer_for("mowst-gcn")[0], MOWST[method]
    if (
        methods.script_of(method)[0] == "train_baseline"
        and method not in MODELS
        and not own_code.is_own(method)
    ):
        names = ", ".join([*MOWST, "dagcn", "tutor", "auto", *sorted(MODELS)])
        raise UserError(f"there is no method {method!r}. Choose from {names}, pyg:LAYER or FILE.py:CLASS.")
    return trainer_for(method)


def as_graph(graph: Any, seed: int, split: str | None, reading: dict[str, Any]) -> Graph:
    if isinstance(graph, str | os.PathLike):
        return data.load(os.fspath(graph), seed, split, **reading)
    if not isinstance(graph, Graph):
        return own.from_python(graph, seed, split, **reading)
    if reading or split:
        given = ", ".join(reading or ["split"])
        raise UserError(f"a Graph has been read already. Give {given} to data.load instead.")
    return graph


@contextmanager
def machine(device: str, mode: str) -> Iterator[torch.device]:
    """Set up as a script does, but leave the caller's arithmetic as it was."""
    if mode not in memory.MODES:
        raise UserError(f"memory must be one of {', '.join(memory.MODES)}, not {mode!r}.")
    try:
        yield cli.set_up_machine(argparse.Namespace(device=str(device), threads=None, backend="auto"))
    finally:
        torch.set_flush_denormal(False)
        onednn.use(False)


# Read now, as Python did: a script that is edited later must not lend its fingerprint to the code in memory.
for script in methods.SCRIPTS:
    fingerprint.pin(inspect.getfile(importlib.import_module(script)))
