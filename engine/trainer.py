"""What a training script offers to the command line, to searches and to checkpoints: its `TRAINER`."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from common import fingerprint, methods, own_code, released
from common.errors import UserError
from common.runs import Record
from common.settings import flag
from data.graph import Graph
from engine.inputs import Inputs
from engine.network import Builder, Network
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
    networks: Callable[[Any], list[Builder]]  # for the memory estimate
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

    def settings_that_count(self, s: Any) -> dict[str, Any]:
        """The settings that tell a method's runs apart: all but those at their default and never read."""
        code = fingerprint.code_of_run(self.script, asdict(s))
        return {
            setting.name: value
            for setting in fields(s)
            if ((value := getattr(s, setting.name)) != setting.default or code.reads(setting.name))
            and setting.name not in self.method_fields
        }

    def with_own_models(self, values: Mapping[str, Any]) -> "Trainer":
        """This trainer, with the keywords of any mine.py:Net that `values` name among its settings."""
        names = own_code.named_in({key: values[key] for key in self.method_fields if key in values})
        if not names or hasattr(self.settings_class, "own_defaults"):
            return self
        kinds: list[Any] = [own_code.load(name) for name in names]
        extended = replace(self, settings_class=own_code.with_keywords(self.settings_class, *kinds))
        if "model" not in self.method_fields or issubclass(kinds[0], Network):
            return extended
        keywords = own_code.keywords(kinds[0])
        unread = tuple(name for name in released.NETWORKS if name not in (*keywords, "weighted"))

        def refuse_unread(s: Any, graph: Graph, given: Mapping[str, Any]) -> Any:
            for name in given.keys() & unread:
                flags = ", ".join(map(flag, keywords)) or "none"
                raise UserError(
                    f"{names[0]} has no keyword {name}. Add it there. Its own flags are: {flags}."
                )
            return self.finalise(s, graph, given)

        return replace(extended, finalise=refuse_unread, ignored_settings=lambda s: unread)


def trainer_for(method: str) -> tuple[Trainer, dict[str, str]]:
    """The trainer of a method such as mowst-star-gcn, and the settings that select the method in it.

    Imported by name, so that an edit to one trainer does not enter the fingerprints of the others.
    """
    script, selecting = methods.script_of(method)
    return importlib.import_module(script).TRAINER.with_own_models(selecting), selecting
