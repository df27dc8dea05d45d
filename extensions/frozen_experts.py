"""Experts of Mowst that train by a loss of their own: DaGCN, Tutor, GRAND and the like.

    python train_mowst.py --dataset cora --strong dagcn --expert-settings "dagcn.epochs=500"

Eq. 1 has no place for such a loss. So the expert's own trainer trains it, with the preset that it would use
on this graph, and it then stays frozen.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, fields
from typing import Any

from torch import Tensor

from baselines import MODELS, WithPyG
from common import released, settings
from common.errors import UserError
from data.graph import Graph
from engine import presets
from engine.inputs import Inputs
from engine.network import Network
from engine.trainer import trainer_for

SHARED = ("epochs", "metric", "oversample", "weighted")  # flags of train_mowst.py that reach these experts
EXPERTS = WithPyG(dict.fromkeys(("dagcn", "tutor")), *MODELS.maps)  # the two have a script each


def has_own_loss(name: str) -> bool:
    return name not in MODELS or getattr(MODELS[name], "loss", Network.loss) is not Network.loss


def build_expert(name: str, g: Inputs, s: Any) -> Network:
    """The network of this name, such as models.GCN. `s` are Mowst's settings."""
    if has_own_loss(name):
        return FrozenExpert(name, g, own_settings(s.expert_settings, s.names)[name])
    return MODELS[name](g, s)


def assignments(words: str) -> Iterator[tuple[str, str, Any]]:
    """The expert, the setting and the value of each EXPERT.SETTING=VALUE word."""
    for word in words.split():
        target, _, text = word.partition("=")
        name, _, key = target.rpartition(".")  # the expert may be mine.py:Net
        if not (name and text):
            raise UserError(
                f"--expert-settings cannot use {word[:60]!r}. Write EXPERT.SETTING=VALUE, as in tutor.hops=2."
            )
        if key == "precision":
            raise UserError("all experts train in one precision. Give it with --precision.")
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            value = text
        if key != "code":  # which is there for a record's identity alone
            yield name, key.replace("-", "_"), value


def parsed(words: str, names: Sequence[str]) -> dict[str, dict[str, Any]]:
    """What `words` set, for each of these experts that has a loss of its own."""
    values: dict[str, dict[str, Any]] = {name: {} for name in names if has_own_loss(name)}
    for name, key, value in assignments(words):
        if name not in values:
            raise UserError(
                f"--expert-settings cannot use {name[:60]!r}. Write EXPERT.SETTING=VALUE, for an expert with "
                "a loss of its own, as in --strong dagcn --expert-settings dagcn.hops=4."
            )
        values[name][key] = value
    return {name: given | trainer_for(name)[1] for name, given in values.items()}


def own_settings(words: str, names: Sequence[str]) -> dict[str, Any]:
    """The settings of each of these experts that has a loss of its own, from the words of `in_full`."""
    return {
        name: settings.create(trainer_for(name)[0].settings_class, released.completed(name, given))
        for name, given in parsed(words, names).items()
    }


def in_full(words: str, names: Sequence[str], graph: Graph, flags: Mapping[str, Any]) -> str:
    """The words laid over each expert's preset, in full: a record or checkpoint then needs no preset.

    A setting that the expert never reads is left out, so that adding one to another network changes no run.
    """
    full = []
    for name, given in parsed(words, names).items():
        trainer, _ = trainer_for(name)
        keywords = getattr(trainer.settings_class, "own_defaults", {})  # of a user's model
        reaching = {declared.name for declared in fields(trainer.settings_class)} & {*SHARED, *keywords}
        shared = {key: flags[key] for key in reaching if key in flags}
        chosen = presets.resolve(trainer, graph, None, shared | given).settings
        read, implied = trainer.settings_that_count(chosen) | keywords, released.completed(name, {})
        for key, value in (asdict(chosen) | {"code": trainer.code(chosen)}).items():
            if key != "precision" and (key in (*read, "code") or value != implied.get(key, value)):
                full.append(f"{name}.{key}={json.dumps(value)}")
    return " ".join(full)


class FrozenExpert(Network):
    def __init__(self, name: str, g: Inputs, s: Any):
        super().__init__()
        self.trainer, self.s = trainer_for(name)[0], s
        self.network = self.trainer.build(self.inputs(g), s).requires_grad_(False)

    def inputs(self, g: Inputs) -> Inputs:
        """The graph as this expert's own settings prepare it: they may differ from Mowst's."""
        wanted = self.s.normalise, self.s.oversample
        if (g.normalise, g.oversample) == wanted:
            return g
        return g.cached(("prepared", *wanted), lambda: Inputs(g.graph, g.device, *wanted))

    def learn(self, g: Inputs) -> None:
        self.network.load_state_dict(self.trainer.train(self.inputs(g), self.s)[0].state_dict())

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        return self.network.eval()(self.inputs(g), rows)

    def embeddings(self, g: Inputs) -> Tensor:
        return self.network.eval().embeddings(self.inputs(g))

    def parameter_groups(self) -> list[dict[str, Any]]:
        return []
