"""An attack aimed at one victim, from its name to its flips. adaptive_attack.py has the method."""

from dataclasses import asdict
from functools import cached_property
from typing import Any

import numpy as np
import torch

import flips
from common import fingerprint, methods, runs
from common.errors import UserError
from common.files import digest
from data.graph import Graph
from engine import presets, runner, side_by_side, training
from engine.constraints import FlipConstraints, first_allowed
from engine.inputs import Inputs
from engine.network import Network
from engine.trainer import Trainer, trainer_for
from extensions import adaptive_attack
from extensions.frozen_experts import EXPERTS
from flips import Attack

SHORT_NAMES = {"mowst": "mowst-gcn", "mowst-star": "mowst-star-gcn"}


class Aim:
    """The victim is the one that `attack` names, with its default settings, or else that of `run`."""

    def __init__(self, graph: Graph, attack: Attack, edges: int, run: tuple[Trainer, Any] | None = None):
        flips.require_undirected(graph)
        if attack.features:
            flips.require_binary_features(graph)
        if not edges + attack.features:
            raise UserError("the budget is no flip at all. Raise --rate, --flips or --feature-flips.")
        if attack.victim:
            run = default_victim(graph, attack.victim)
        if not run:
            raise UserError(
                f"{attack.method} needs a victim. Give attacks.py --victim METHOD, or write "
                f"--perturb {attack.method}-METHOD:RATE."
            )
        self.graph, self.attack, self.edges, (self.trainer, self.s) = graph, attack, edges, run
        self.poisons = attack.method == "adaptive"

    @cached_property
    def victim(self) -> str:
        return methods.recorded(self.trainer.method_name(self.s))

    @cached_property
    def key(self) -> str:
        """A hash of all that the flips depend on. The validation labels pick the victim's epoch."""
        attack = asdict(self.attack) | {"victim": self.victim, "edges": self.edges}
        victim = self.trainer.code(self.s), self.trainer.settings_that_count(self.s)
        return digest([attack, victim, self.graph.task_hash, fingerprint.of(Aim)])

    def stored_flips(self, device: torch.device) -> tuple[np.ndarray, dict[str, Any]]:
        """The flips and how they were made: from the cache, or against a victim that is trained now."""
        name = f"{self.attack.method}-{runs.safe(self.victim)}-{self.key}.csv"
        path = flips.cache_folder(self.graph) / "aimed" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with side_by_side.locked(path.with_suffix(".lock")):  # other runs may want the same list
            try:
                return flips.read(path, self.graph), flips.provenance(path)
            except UserError:  # it is missing or damaged
                with training.tracking(training.RunState()):
                    options = runner.Options(device=device)
                    g, model, _ = runner.train(self.trainer, self.graph, self.s, self.attack.seed, options)
                pairs = self.flips_against(model, g)
            about = {"attack": self.attack.name, "seed": self.attack.seed, "victim": self.victim}
            about |= {"victim_settings": asdict(self.s), "commit": runs.commit()}
            flips.write(path, self.graph, pairs, about)
        return pairs, about

    def evaded(self, model: Network, g: Inputs) -> Inputs:
        """The graph that a run's trained model is scored on."""
        pairs = self.stored_flips(g.device)[0] if self.attack.victim else self.flips_against(model, g)
        return g.with_graph(flips.apply(self.graph, pairs))

    def flips_against(self, model: Network, g: Inputs) -> np.ndarray:
        """(k, 2) the most flipped pairs that are allowed: edges, and then features."""
        features = self.attack.features
        target = adaptive_attack.Target(self.victim, model, g, self.s, self.edges, features, self.poisons)
        ranked = adaptive_attack.ranking(target, self.attack.seed)
        of_edges, constraints = ranked[:, 1] < g.nodes, FlipConstraints(g.graph.adj, self.attack.degree_test)
        for pair in ranked[of_edges]:
            if len(constraints.history) == self.edges:
                break
            if allowed := first_allowed(constraints, *pair[:, None]):
                constraints.flip(allowed)
        pairs = np.concatenate([flips.as_array(constraints.history), ranked[~of_edges][:features]])
        if len(pairs) < self.edges + features:
            raise UserError(
                f"only {len(pairs):,} of {self.edges + features:,} flips are allowed. Lower the budget."
            )
        return pairs


def default_victim(graph: Graph, name: str) -> tuple[Trainer, Any]:
    """A method's trainer, and the settings that it runs with. A user's own search never enters them."""
    name = SHORT_NAMES.get(name, name)
    if name != "auto" and not all(expert in EXPERTS for expert in methods.mixture(name)[1] or [name]):
        raise UserError(
            f"there is no method {name[:60]!r} to aim at. Name one as records do, such as mowst-gcn."
        )
    trainer, selecting = trainer_for(name)
    return trainer, presets.resolve(trainer, graph, None, selecting).settings
