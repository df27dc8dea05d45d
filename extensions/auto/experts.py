"""An expert's recipe, and the way from the list in train_auto.py to a run's settings and back."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from common import own_code, released, settings
from common.errors import UserError
from data.graph import Graph
from engine import presets
from engine.network import Builder, Network
from engine.trainer import trainer_for
from engine.training import TrainSettings, fit_network
from extensions.auto import signals
from extensions.auto.edge_trees import DirectionTrees, WeightTrees
from extensions.auto.kernels import Kernels, KernelSettings
from extensions.auto.networks import LabelledGNN, Link
from extensions.auto.reader import ExpertInputs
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
    "weight-trees": (WeightTrees, TreeSettings),
    "direction-trees": (DirectionTrees, TreeSettings),
    "kernels": (Kernels, KernelSettings),
}
FOR_ALL = {"select": "loss", "validate_every": 5, "epochs": 200, "patience": 50}
FOR_TRAITS: dict[str, dict[str, Any]] = {  # set where a method has them
    "words": {"unit_rows": True, "binarise": True},
    "large": {"dsknn_share": 0.0, "approximate": True},  # the search would take longer than Tutor's training
}


class Expert:
    """`method` is one of OURS, or any that a trainer has. Its other settings keep their released values."""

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
        own_defaults = getattr(self.settings_class, "own_defaults", {})  # of a user's mine.py:Net
        values = released.completed(self.method, own_defaults | self.given | selecting, self.settings_class)
        try:
            return settings.create(self.settings_class, values)
        except UserError as error:
            raise UserError(f"the expert {self.name}: {error}") from None

    @property
    def networks(self) -> list[Builder]:
        """Its networks, for the engine's memory estimate."""
        return [] if self.method in OURS else trainer_for(self.method)[0].networks(self.s)

    @property
    def reads_nodes(self) -> bool:
        """Must it know which nodes are those of training?"""
        return self.method in OURS

    @property
    def reads_labels(self) -> bool:
        """Does it read the training labels as it answers? It then reads the components and structure too."""
        return self.method in OURS and self.method != "link"

    @property
    def needs(self) -> str:
        """What the edges must have for it to take part: "weights", "direction" or nothing."""
        return getattr(OURS[self.method][0], "reads", "") if self.method in OURS else ""

    def build(self, g: ExpertInputs) -> Network:
        if self.method in OURS:
            return OURS[self.method][0](g, self.s).to(g.device)
        return trainer_for(self.method)[0].build(g, self.s)

    def train(self, g: ExpertInputs) -> tuple[Network, dict[str, Any]]:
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
    named = [entered(name.strip(), asked) for name in s.experts.split(",") if name.strip()]
    unsuited = {expert.name for expert in listed if expert.needs and not signals.has(expert.needs, graph)}
    names = dict.fromkeys(named or [name for name in (*known, *asked) if name not in unsuited])
    for name in (*names, *asked):
        if name not in known and "method" not in asked.get(name, ()):
            raise UserError(f"there is no expert {name[:60]!r}. Choose from {', '.join(known)}.")
    passed_on = [field.name for field in fields(TrainSettings) if field.name not in ("metric", "precision")]
    shared = {name: flags[name] for name in passed_on if name in flags}

    traits = {"words": s.words, "large": "large" in presets.traits(graph)}
    suited = {key: value for trait in traits if traits[trait] for key, value in FOR_TRAITS[trait].items()}

    words = []
    for name in names:
        expert = Expert(name, **known.get(name, {}) | shared | asked.get(name, {}))
        if expert.needs and not signals.has(expert.needs, graph):
            raise UserError(f"the edges of {graph.name} have no {expert.needs}. Leave the expert {name} out.")
        has = {field.name for field in fields(expert.settings_class)}
        usual = FOR_ALL | {key: value for key, value in suited.items() if key in has}
        if expert.given.get("select") == "score":
            usual["metric"] = s.metric
        expert.given = usual | expert.given
        values = {"method": expert.method, **expert.given}
        if code := identity(expert, graph):
            values["code"] = code
        words += [f"{name}.{key}={json.dumps(value)}" for key, value in values.items()]
    return " ".join(word.replace(" ", r"\u0020") for word in words)


def identity(expert: Expert, graph: Graph) -> str:
    """Check an expert's settings, and hash what else its run depends on: code, and the edges as listed."""
    s, code = expert.s, ""
    if expert.method not in OURS:
        trainer = trainer_for(expert.method)[0]
        unread = expert.given.keys() & trainer.ignored_settings(s)
        if unread and own_code.is_own(expert.method):
            raise UserError(f"{expert.method} has no keyword {min(unread)}. Add it there, or leave it out.")
        code = trainer.code(s)
    return code + (graph.arcs_hash or "") if expert.needs or expert.given.get("weighted") else code


def read(words: str) -> list[Expert]:
    """The experts of a text that `written` made."""
    return [Expert(name, **recipe) for name, recipe in recipes(words).items()]


def recipes(words: str) -> dict[str, dict[str, Any]]:
    """Each expert's settings, by its name."""
    by_name: dict[str, dict[str, Any]] = {}
    for name, key, value in assignments(words):
        by_name.setdefault(entered(name, by_name), {})[key] = value
    return by_name


def entered(name: str, by_name: dict[str, dict[str, Any]]) -> str:
    """An expert's name. A model such as mine.py:Net or pyg:GATv2Conv gets a recipe under its class's name."""
    if ":" not in name:
        return name
    short = name.rpartition(":")[2]
    if by_name.setdefault(short, {}).setdefault("method", name) != name:
        raise UserError(f"two experts are called {short}. Name one by --expert-settings NAME.method={name}.")
    return short
