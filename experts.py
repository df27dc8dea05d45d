"""Experts of Mowst that train by a loss of their own: DaGCN, Tutor, GRAND and the like.

    python train_mowst.py --dataset cora --strong dagcn --expert-settings "dagcn.epochs=500"

Eq. 1 has no place for such a loss. So the expert's own trainer trains it, with the preset that it would use
on this graph, and it then stays frozen.
"""

import importlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

import presets
import runs
import settings
from data.graph import Graph
from errors import UserError
from inputs import Inputs
from layers import Network
from models import MODELS
from runner import Trainer

SHARED = ("epochs", "metric")  # flags of train_mowst.py that reach these experts too
EXPERTS = (*MODELS, "dagcn", "tutor")  # the last two have a script each, train_NAME.py


def trains_apart(name: str) -> bool:
    return name not in MODELS or getattr(MODELS[name], "loss", Network.loss) is not Network.loss


def trainer_of(name: str) -> tuple[Trainer, dict[str, Any]]:
    """And the settings that select this expert in it.

    Imported by name, so that an edit to DaGCN starts new runs only of the mixtures that hold it.
    """
    script, naming = ("train_baseline", {"model": name}) if name in MODELS else (f"train_{name}", {})
    return importlib.import_module(script).TRAINER, naming


def parsed(words: str, names: Sequence[str]) -> dict[str, dict[str, Any]]:
    """From EXPERT.SETTING=VALUE words, the values for each of these experts that trains apart."""
    values: dict[str, dict[str, Any]] = {name: {} for name in names if trains_apart(name)}
    for word in words.split():
        name, _, rest = word.partition(".")
        key, _, text = rest.partition("=")
        if name not in values or not text:
            raise UserError(
                f"--expert-settings cannot use {word[:60]!r}. Write EXPERT.SETTING=VALUE, for an expert with "
                "a loss of its own, as in --strong dagcn --expert-settings dagcn.hops=4."
            )
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            value = text
        if key != "code":  # which is there for a record's identity alone
            values[name][key.replace("-", "_")] = value
    return {name: given | trainer_of(name)[1] for name, given in values.items()}


def own_settings(words: str, names: Sequence[str]) -> dict[str, Any]:
    return {
        name: settings.create(trainer_of(name)[0].family.kind, given)
        for name, given in parsed(words, names).items()
    }


def spelled_out(words: str, names: Sequence[str], graph: Graph, flags: Mapping[str, Any], out: Path) -> str:
    """The words laid over each expert's preset, in full: a record or checkpoint then needs no preset."""
    shared, full = {name: flags[name] for name in SHARED if name in flags}, []
    for name, given in parsed(words, names).items():
        trainer, _ = trainer_of(name)
        chosen = presets.resolve(trainer.family, graph, None, shared | given, out).settings
        values = asdict(chosen) | {"code": runs.fingerprint(trainer.script)}
        full += [f"{name}.{key}={json.dumps(value)}" for key, value in values.items()]
    return " ".join(full)


class Apart(Network):
    def __init__(self, name: str, g: Inputs, s: Any):
        super().__init__()
        self.trainer, self.s = trainer_of(name)[0], s
        self.network = self.trainer.build(self.inputs(g), s).requires_grad_(False)

    def inputs(self, g: Inputs) -> Inputs:
        """Its preset may scale the features otherwise than Mowst's does."""
        if g.normalise == self.s.normalise:
            return g
        return g.keep("scaled otherwise", lambda: Inputs(g.graph, g.device, self.s.normalise))

    def learn(self, g: Inputs) -> None:
        self.network.load_state_dict(self.trainer.train(self.inputs(g), self.s)[0].state_dict())

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        return self.network.eval()(self.inputs(g), rows)

    def parameter_groups(self) -> list[dict[str, Any]]:
        return []
