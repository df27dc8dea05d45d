"""Train and predict from Python, with the command line's defaults and numbers.

    import api

    run = api.fit("mowst", "cora", seed=0, epochs=200)
    run.record["test_acc"], run.probabilities(), run.predictions()
    run.save("model.pt")
    again = api.load("model.pt", "cora")

A graph is a name, a path, a `data.Graph` or a PyG `Data`. Bad input raises `api.UserError`.
"""

import argparse
import importlib
import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

import checkpoints
import data
import predict
from baselines import MODELS
from common import files, fingerprint, methods, runs
from common.errors import UserError
from data import own
from data.graph import Graph
from engine import cli, memory, presets, runner, summary
from engine.inputs import Inputs
from engine.network import Network
from engine.scoring import Prediction
from engine.trainer import Trainer, trainer_for

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["Run", "UserError", "fit", "load"]

MOWST = {  # short names, which leave the experts to the settings
    "mowst": {},
    "mowst-in-turn": {"variant": "in-turn"},
    "mowst-joint": {"variant": "joint"},
    "mowst-star": {"variant": "star"},
    "mowst-held-out": {"variant": "held-out"},
}


@dataclass(frozen=True, repr=False)
class Run:
    """A trained model on a graph. Arrays and tables have a row for each node, in the graph's order."""

    record: runs.Record  # of its training
    graph: Graph
    g: Inputs
    model: Network
    trainer: Trainer
    checkpoint: bytes = b""  # the file that it was loaded from, if any

    def probabilities(self) -> np.ndarray:
        """(N, C), with the classes in the order of `graph.label_names`."""
        return predict.without_chance(self.prediction()).probabilities.cpu().numpy()

    @torch.no_grad()
    def embeddings(self) -> np.ndarray:
        """(N, width) what the last layer reads. Mowst gives its strongest expert's."""
        return self.model.eval().embeddings(self.g).cpu().numpy()

    def predictions(self) -> "pd.DataFrame":
        """The table that `predict.py --csv` writes."""
        import pandas as pd  # slow to import

        return pd.DataFrame(predict.table(self.graph, self.prediction()))

    @torch.no_grad()
    def prediction(self) -> Prediction:
        return self.model.eval().predict(self.g)

    def save(self, path: str | os.PathLike) -> None:
        """Write a checkpoint, for `api.load` or predict.py."""
        path = Path(path).expanduser()
        cli.check_writable(path, "the checkpoint")
        if self.checkpoint:  # it describes the graph of training, which this one need not be
            with files.atomic(path) as partial:
                partial.write_bytes(self.checkpoint)
        else:
            trained = runner.Trained(self.record, self.graph, self.g, self.model)
            runner.save_checkpoint(path, self.trainer, trained, reading={})

    def __repr__(self) -> str:
        return summary.of([self.record], presets.standard(self.graph))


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
) -> Run:
    """Train one seed of mowst, mowst-star, dagcn, auto, gcn, pyg:GATv2Conv or any other method.

    Each keyword is a trainer's flag, such as `epochs` or `drop`. It always trains, and stores the record only
    if given `out`.
    """
    trainer, selecting = find_trainer(method)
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
        record, attacked = runner.planned(trainer, clean, chosen, seed, options)
        trained = runner.train_and_score(trainer, attacked, chosen.settings, record, options)
    if out:
        runs.write(options.out, trained.record)
    return Run(trained.record, trained.graph, trained.g, trained.model, trainer)


def load(
    path: str | os.PathLike, graph: Any, *, device: str = "auto", memory: str = "auto", **reading: Any
) -> Run:
    """A saved model, on the graph of its training or on that graph with new nodes.

    `reading` are predict.py's flags for your own files, such as `delimiter`.
    """
    saved = checkpoints.read(Path(path).expanduser())
    trainer = checkpoints.trainer_of(saved)
    source = os.fspath(graph) if isinstance(graph, os.PathLike) else graph
    with machine(device, memory) as chosen_device:
        loaded = predict.with_saved_split(saved, predict.load_graph(saved, source, reading))
        g, model = checkpoints.rebuild(saved, trainer, loaded, chosen_device, memory)
    return Run(saved.record, loaded, g, model, trainer, saved.path.read_bytes())


def find_trainer(method: str) -> tuple[Trainer, dict[str, str]]:
    """And the settings that select the method in it."""
    if method in MOWST:
        return trainer_for("mowst-gcn")[0], MOWST[method]
    if methods.script_of(method)[0] == "train_baseline" and method not in MODELS:
        names = ", ".join([*MOWST, "dagcn", "tutor", "auto", *sorted(MODELS)])
        raise UserError(f"there is no method {method!r}. Choose from {names}, or pyg:LAYER.")
    return trainer_for(method)


def as_graph(graph: Any, seed: int, split: str | None, reading: dict[str, Any]) -> Graph:
    if isinstance(graph, str | os.PathLike):
        return data.load(os.fspath(graph), seed, split, **reading)
    if split is not None:
        raise UserError("split is for a name or a path. A Graph or a Data brings its own: leave split out.")
    if not isinstance(graph, Graph):
        return own.from_pyg(graph, seed=seed, **reading)
    if reading:
        raise UserError(f"a Graph has been read already. Give {', '.join(reading)} to data.load instead.")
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


# Read now, as Python did: a script that is edited later must not lend its fingerprint to the code in memory.
for script in methods.SCRIPTS:
    fingerprint.of_run(inspect.getfile(importlib.import_module(script)), {})
