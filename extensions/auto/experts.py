"""An expert's recipe, and the way from the list in train_auto.py to a run's settings and back."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from common import released, settings
from common.errors import UserError
from data.graph import Graph
from engine import presets
from engine.network import Network
from engine.trainer import trainer_for
from engine.training import TrainSettings, fit_network
from extensions.auto.kernels import Kernels, KernelSettings
from extensions.auto.networks import LabelledGNN, Link
from extensions.auto.reader import Seen
from extensions.auto.trees import Trees, TreeSettings
from extensions.frozen_experts import assignments
from models import Architecture


@dataclass(frozen=True)
class NetworkSettings(TrainSettings, Architecture):
    pass


# These read the nodes or the labels of training, so they serve only that graph, with any new nodes.
OURS: dict[str, tuple[Any, type]] = {
    "link": (Link, NetworkSettings),
    "labelled-gnn": (LabelledGNN, NetworkSettings),
    "trees": (Trees, TreeSettings),
    "kernels": (Kernels, KernelSettings),
}
FOR_ALL = {"select": "loss", "validate_every": 5, "epochs": 200, "patience": 50}
FOR_TRAITS: dict[str, dict[str, Any]] = {  # set where a method has them
    "words": {"unit_rows": True, "binarise": True},
    "large": {"dsknn_share": 0.0, "approximate": True},  # the search would take longer than Tutor's training
}


class Expert:
    """`method` is one of OURS, or any that a trainer has. Settings not given have their class's default."""

    def __init__(self, name: str, /, method: str = "", **given: Any):
        if not re.fullmatch(r"[\w+-]{1,60}", name):
            raise UserError(f"an expert cannot be called {name[:60]!r}. Use letters, digits, - and _.")
        if not isinstance(method, str) or method in ("", "auto"):
            raise UserError(f"the expert {name} needs a method other than auto, as in {name}.method=gat.")
        self.name, self.method, self.given = name, method, given

    @property
    def settings_class(self) -> type:
        return OURS[self.method][1] if self.method in OURS else trainer_for(self.method)[0].settings_class

    @property
    def s(self) -> Any:
        selecting = {} if self.method in OURS else trainer_for(self.method)[1]
        values = released.completed(self.method, self.given | selecting, self.settings_class)
        try:
            return settings.create(self.settings_class, values)
        except UserError as error:
            raise UserError(f"the expert {self.name}: {error}") from None

    @property
    def networks(self) -> list[str]:
        """For the engine's memory estimate."""
        return [] if self.method in OURS else trainer_for(self.method)[0].networks(self.s)

    @property
    def reads_signals(self) -> bool:
        """The components and the structure."""
        return self.method in OURS and self.method != "link"

    def build(self, g: Seen) -> Network:
        if self.method in OURS:
            return OURS[self.method][0](g, self.s).to(g.device)
        return trainer_for(self.method)[0].build(g, self.s)

    def train(self, g: Seen) -> tuple[Network, dict[str, Any]]:
        if self.method not in OURS:
            return trainer_for(self.method)[0].train(g, self.s)
        network = self.build(g)
        if network.own_schedule:
            return network, network.own_schedule(g, self.s)
        return network, fit_network(network, g, self.s).details()

    def changed(self, /, **given: Any) -> "Expert":
        return Expert(self.name, self.method, **self.given | given)


def written(listed: Sequence[Expert], s: Any, graph: Graph, flags: Mapping[str, Any]) -> str:
    """The chosen experts as EXPERT.SETTING=VALUE words, so that a checkpoint needs no list.

    The list's own settings come first, then the flags that all trainers have, then --expert-settings.
    """
    known = {expert.name: {"method": expert.method, **expert.given} for expert in listed}
    if len(known) < len(listed):
        raise UserError("two of EXPERTS have the same name. Give each its own.")
    asked = recipes(s.expert_settings)
    named = [name.strip() for name in s.experts.split(",") if name.strip()]
    names = dict.fromkeys(named or [*known, *asked])
    if unknown := [
        name for name in (*names, *asked) if name not in known and "method" not in asked.get(name, ())
    ]:
        raise UserError(f"there is no expert {unknown[0][:60]!r}. Choose from {', '.join(known)}.")
    passed_on = [one.name for one in fields(TrainSettings) if one.name not in ("metric", "precision")]
    shared = {name: flags[name] for name in passed_on if name in flags}

    traits = {"words": s.words, "large": "large" in presets.traits(graph)}
    suited = {key: value for trait in traits if traits[trait] for key, value in FOR_TRAITS[trait].items()}

    words = []
    for name in names:
        expert = Expert(name, **known.get(name, {}) | shared | asked.get(name, {}))
        has = {one.name for one in fields(expert.settings_class)}
        usual = FOR_ALL | {key: value for key, value in suited.items() if key in has}
        if expert.given.get("select") == "score":
            usual["metric"] = s.metric
        expert.given = usual | expert.given
        values, own = {"method": expert.method, **expert.given}, expert.s
        if expert.method not in OURS:
            values["code"] = trainer_for(expert.method)[0].code(own)
        words += [f"{name}.{key}={json.dumps(value)}" for key, value in values.items()]
    return " ".join(word.replace(" ", r"\u0020") for word in words)


def read(words: str) -> list[Expert]:
    """From what `written` gave."""
    return [Expert(name, **recipe) for name, recipe in recipes(words).items()]


def recipes(words: str) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for name, key, value in assignments(words):
        found.setdefault(name, {})[key] = value
    return found
