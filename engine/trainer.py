"""What a training script offers to the command line, to searches and to checkpoints: its `TRAINER`."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from common import fingerprint, methods
from common.runs import Record
from data.graph import Graph
from engine.inputs import Inputs
from engine.network import Network
from engine.scoring import Prediction

Curve = tuple[dict[str, Any], Tensor]  # figures for the record, and (points, nodes) classes to score


@dataclass(frozen=True)
class Trainer:
    """Each function takes the settings of a run."""

    script: str  # its __file__
    settings_class: type
    build: Callable[[Inputs, Any], Network]  # untrained, for a checkpoint's weights
    train: Callable[[Inputs, Any], tuple[Network, dict[str, Any]]]  # the model, and details for the record
    method_name: Callable[[Any], str]  # in records
    preset_file: str  # in paper/
    preset_sections: Callable[[Any], list[str]]  # those of that file that apply, weakest first
    networks: Callable[[Any], list[str]]  # for the memory estimate
    method_fields: tuple[str, ...] = ()  # the settings that choose the method, rather than adjust it
    implied: Callable[[Mapping[str, Any]], Mapping[str, Any]] = dict  # the flags given, and those they imply
    # (settings, graph, the flags given) -> the settings, with any that follow from other trainers' presets
    finalise: Callable[[Any, Graph, Mapping[str, Any]], Any] = lambda s, graph, given: s
    nested_settings: Callable[[Any], list[Any]] = lambda s: []  # of the other trainers that it calls
    ignored_settings: Callable[[Any], tuple[str, ...]] = lambda s: ()  # a search does not vary these
    preliminary_phases: Callable[[Any], int] = lambda s: 0  # first calls of `fit`, too early to prune by
    routing: Callable[[Any, Inputs, np.ndarray], Curve | None] | None = None  # of a trained model, on nodes
    figures: Callable[[Prediction, Tensor, str], dict[str, Any]] | None = None  # (answers, labels, metric)
    adds_groups: Callable[[Any, Graph], bool] = lambda s, graph: False  # as if --groups had been given
    summary: Callable[[list[Record]], list[str]] = lambda records: []  # its own lines, under the scores
    saved_note: Callable[[Any], str] = lambda model: ""  # what of the user's data a checkpoint of it holds
    seeds: int = 3  # that a command runs, unless told

    @property
    def name(self) -> str:
        return Path(self.script).stem

    def code(self, s: Any) -> str:
        """The fingerprint of all that a run with these settings executes."""
        return fingerprint.of_run(self.script, asdict(s))


def trainer_for(method: str) -> tuple[Trainer, dict[str, str]]:
    """The trainer of a method such as mowst-star-gcn, and the settings that select the method in it.

    Imported by name, so that an edit to one trainer does not enter the fingerprints of the others.
    """
    script, selecting = methods.script_of(method)
    return importlib.import_module(script).TRAINER, selecting
