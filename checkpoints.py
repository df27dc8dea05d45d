"""From a file that `--save` wrote back to a model. Nothing in the file is trusted: it may be anyone's."""

import importlib
import json
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from common import methods, own_code, released, runs, settings
from common.errors import Unavailable, UserError, note
from common.files import digest
from data.graph import Graph
from engine import checkpoint, memory, runner, tensor_files
from engine.inputs import Inputs
from engine.network import Network
from engine.trainer import Trainer
from predictions.thresholds import Thresholds

REPEATS = ("layers", "gate_layers", "hops", "hidden_hops", "draws")  # settings that are the length of a loop
MOST_REPEATS = 1000
ABSENT = -1
RECORD = runs.REQUIRED | {"task": str, "directed": bool, "own": bool, "device": str}


@dataclass(frozen=True)
class Checkpoint:
    """The fields that `checkpoint.save` writes, and the file that they came from."""

    path: Path
    trainer: str
    weights: dict
    nodes: int
    features: int
    class_names: list
    hashes: dict
    split: dict
    encoding: dict | None
    reading: dict
    record: dict
    thresholds: dict | None  # older checkpoints have none
    own_models: tuple = ()  # the classes, such as mine.py:Net, that the user lets it load

    def is_sound(self) -> bool:
        def are_nodes(part: Any) -> bool:
            plain = isinstance(part, Tensor) and part.dtype == torch.int32 and part.ndim == 1
            fits = plain and part.layout == torch.strided and len(part) <= self.path.stat().st_size
            return fits and bool(((part >= 0) & (part < min(self.nodes, 2**31 - 1))).all())

        return (
            all(isinstance(getattr(self, field.name), field.type) for field in fields(self))  # type: ignore[arg-type]
            and all(key in self.record and isinstance(self.record[key], kind) for key, kind in RECORD.items())
            and all(isinstance(value, Tensor) for value in self.weights.values())
            and all(isinstance(name, str) for name in (*self.weights, *self.record["settings"]))
            and all(isinstance(name, str) for name in self.class_names)
            and min(len(self.class_names), self.nodes, self.features) > 0
            and self.hashes.keys() >= {"edges", "features"}
            and self.split.keys() == set(runner.PARTS)
            and all(map(are_nodes, self.split.values()))
        )

    def damaged(self, how: str) -> UserError:
        return UserError(f"{self.path} is damaged: {how}. Copy it again, or train again with --save.")


def read(path: Path, own_models: Sequence[str] = ()) -> Checkpoint:
    if not path.is_file():
        raise UserError(f"--checkpoint {path} is not a file. Give one that a trainer wrote with --save.")
    try:
        if is_packed(path):
            raise tensor_files.Unreadable(f"{path} is a compressed archive, not a checkpoint file")
        content = tensor_files.load(path, "checkpoint")
    except tensor_files.Unreadable as error:
        raise UserError(f"{error}. Give a file that a trainer wrote with --save.") from None
    saved = Checkpoint(path, *(content.get(field.name) for field in fields(Checkpoint)[1:-1]))  # type: ignore[arg-type]
    if not saved.is_sound():
        raise saved.damaged("a field is missing or of the wrong kind")
    record = saved.record | {"settings": own_code.relocated(saved.record["settings"], own_models)}
    return replace(saved, record=record, own_models=tuple(own_models))


def is_packed(path: Path) -> bool:
    """PyTorch compresses nothing, so an archive that unpacks to more than its size can only be a bomb."""
    # tensor_files.load reports what cannot be opened.
    with suppress(Exception), zipfile.ZipFile(path) as archive:
        return sum(entry.file_size for entry in archive.infolist()) > path.stat().st_size
    return False


def trainer_of(saved: Checkpoint, script: Path | None = None) -> Trainer:
    """One of our trainers, or the script that the user names. A checkpoint never chooses other code."""
    if script is None and saved.trainer not in methods.SCRIPTS:
        raise UserError(
            f"{saved.path} was made by a script called {saved.trainer[:60]!r}, which is not one of the "
            "trainers. If that is your own copy of one, give its path with --trainer."
        )
    if script and not (script.is_file() and script.suffix == ".py"):
        raise UserError(f"--trainer {script} is not a Python file. Give the script that trained the model.")
    module = own_code.module_at(script.resolve()) if script else importlib.import_module(saved.trainer)
    if not isinstance(getattr(module, "TRAINER", None), Trainer):
        raise UserError(f"--trainer {script} defines no TRAINER. Give the script that trained the model.")
    with own_code.only(saved.own_models):
        return module.TRAINER.with_own_models(saved.record["settings"])


def settings_of(saved: Checkpoint, trainer: Trainer) -> Any:
    try:
        with own_code.only(saved.own_models):
            stored = released.completed(
                saved.record["method"], saved.record["settings"], trainer.settings_class
            )
            s = settings.create(trainer.settings_class, stored)
            nested = trainer.nested_settings(s)
    except own_code.NotNamed:
        raise
    except UserError as error:
        raise misfit(saved, trainer, str(error).split(". ")[0].rstrip(".")[:200]) from None
    for holder, name in product([s, *nested], REPEATS):
        if (count := getattr(holder, name, 0)) > MOST_REPEATS:
            raise saved.damaged(f"{settings.flag(name)} is {count}, and the limit {MOST_REPEATS}")
    return s


def thresholds_of(saved: Checkpoint) -> Thresholds | None:
    if saved.thresholds is None:
        return None
    with suppress(TypeError, AttributeError, RuntimeError):
        thresholds = Thresholds(**{name: array.numpy() for name, array in saved.thresholds.items()})
        if thresholds.fits(len(saved.class_names)):
            return thresholds
    raise saved.damaged("its thresholds do not match its model")


def misfit(saved: Checkpoint, trainer: Trainer, how: str) -> UserError:
    return UserError(
        f"{saved.path} does not fit {Path(trainer.script).name}: {how}. "
        "If an edited script trained it, give that one with --trainer; otherwise train again."
    )


class AllocationLimit(TorchFunctionMode):
    """Raises `error` before new tensors come to hold more than so many numbers."""

    MAKERS = (torch.empty, torch.zeros, torch.ones, torch.full, torch.eye, torch.rand, torch.randn)

    def __init__(self, numbers: int, error: Exception):
        super().__init__()
        self.left, self.error = numbers, error

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in self.MAKERS:
            try:
                self.left -= 16 + func(*args, **kwargs | {"device": "meta"}).numel()
            except RuntimeError:  # the size overflows
                self.left = -1
            if self.left < 0:
                raise self.error
        return func(*args, **kwargs)


def rebuild(
    saved: Checkpoint, trainer: Trainer, graph: Graph, device: torch.device, mode: str = "auto"
) -> tuple[Inputs, Network]:
    """The trained model, ready for `graph`. `mode` is --memory."""
    s = settings_of(saved, trainer)
    g = Inputs(graph, device, s.normalise)
    # A model has fewer numbers than its file has bytes, but for any that follow this graph's size.
    numbers = saved.path.stat().st_size + 8 * (graph.nodes + graph.adj.nnz)
    too_large = misfit(saved, trainer, "its settings describe a far larger model than it holds")
    with own_code.only(saved.own_models), AllocationLimit(numbers, too_large):
        model = trainer.build(g, s)

    if checkpoint.hashes(graph, 1)["edges"] != saved.hashes["edges"] and checkpoint.is_tied(trainer, g, s):
        raise UserError(
            f"{trainer.method_name(s)} learns a weight for each edge, so it serves only the graph of its "
            f"training, and {graph.name} has other edges, nodes or node order. Train on this graph."
        )
    try:
        with own_code.only(saved.own_models), AllocationLimit(numbers, too_large):  # loading may build parts
            model.load_state_dict(saved.weights)
    except RuntimeError:
        raise misfit(saved, trainer, "its weights have other names or shapes") from None
    try:
        memory.plan(g, trainer.networks(s), s, mode)
    except Unavailable:  # its advice is for training
        raise Unavailable(
            f"{graph.name} and this model may not fit in the memory of {device}. "
            "Pass --memory low to try regardless, or use another --device."
        ) from None
    for remark in getattr(model, "remarks", lambda graph: ())(graph):
        note(remark)
    return g, model.eval()


def places_in(saved: Checkpoint, graph: Graph) -> np.ndarray | None:
    """The row in `graph` of each node of training, or ABSENT. None if there is no telling."""
    if "ids" not in saved.hashes:  # the rows have no names, or the checkpoint is older
        now = checkpoint.hashes(graph, saved.nodes)
        same_edges = graph.edges and now["edges"] == saved.hashes["edges"]
        unmoved = graph.nodes >= saved.nodes and (same_edges or now["features"] == saved.hashes["features"])
        return np.arange(saved.nodes) if unmoved else None
    ids = graph.node_ids.tolist()
    if digest(ids[: saved.nodes]) == saved.hashes["ids"] and graph.nodes >= saved.nodes:
        return np.arange(saved.nodes)
    with suppress(OSError, ValueError, TypeError):
        old_ids = json.loads(Path(f"{saved.path}{checkpoint.IDS}").read_bytes())
        if digest(old_ids) == saved.hashes["ids"] and len(old_ids) == saved.nodes:
            rows = {node: row for row, node in enumerate(ids)}
            return np.array([rows.get(node, ABSENT) for node in old_ids])
    return None
