"""Auto, our one command for any graph: train unlike experts, and mix them as the validation nodes say.

    python train_auto.py --dataset example/ --save model.pt
    python train_auto.py --dataset cora --time-limit 10

It is in neither paper, but is Mowst's lesson at a larger scale: unlike experts fail on different nodes.
Nothing is tuned. Edit EXPERTS to change who takes part. docs/auto.md has the method and the results.

Shapes: N nodes, C classes, M experts.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, ClassVar

import torch

from common.errors import UserError, run_script
from common.settings import setting
from data.graph import Graph
from engine import cli, low_memory, presets
from engine.inputs import Inputs
from engine.trainer import Trainer
from engine.training import TrainSettings
from extensions.auto import experts, leaderboard, mixing
from extensions.auto.experts import Expert
from extensions.auto.model import Mixture
from extensions.auto.schedule import Scheduler

# A name, a method, and any of that method's settings. The method may be any of a trainer's, such as gat.
# fmt: off
EXPERTS = [
    # The features alone
    Expert("mlp", "mlp", lr=0.02, input_dropout=0.3),
    # Smoothing. With BatchNorm, a GCN can find small differences between large neighbourhoods
    Expert("gcn", "gcn", lr=0.02, input_dropout=0.3),
    Expert("gcn-norm", "gcn", batch_norm=True, optimiser="adamw", lr=0.03, weight_decay=1e-3, select="score"),
    # Consistency training, for few labels: over near neighbours, and over far ones
    Expert("tutor-near", "tutor", hops=2, hidden_hops=1, dsknn_share=0.0, beta=0.3, tutoring=0.3,
           lr=0.1, weight_decay=2e-4, epochs=150),
    Expert("tutor-far", "tutor", hops=8, input_dropout=0.7, tutoring=0.7, tau=0.4,
           lr=0.03, weight_decay=2.5e-3, epochs=300, patience=60),
    # Residual GNNs that also read the structure and the training labels: a wide one, and a deep one
    Expert("wide", "labelled-gnn", hidden=64, layers=3, batch_norm=True, input_dropout=0.2,
           weight_decay=0.0, epochs=200, patience=40),
    Expert("deep", "labelled-gnn", hidden=32, layers=8, batch_norm=True, dropout=0.1,
           lr=0.02, weight_decay=0.0, epochs=300, patience=40),
    # The adjacency itself
    Expert("link", "link", input_dropout=0.5, weight_decay=1e-4, patience=40),
    # Boosted trees on the features of a node and its neighbours, and on the labels around it
    Expert("trees", "trees", lr=0.05, epochs=400, patience=20),
    # The same with the edges' weights, and with their direction: if your graph has them, and they help
    Expert("weights", "weight-trees", lr=0.1, epochs=200, patience=10),
    Expert("direction", "direction-trees", lr=0.1, epochs=200, patience=10),
    # A Gaussian process that weighs thirteen linear views of the graph
    Expert("kernels", "kernels", epochs=100),
]
# fmt: on


@dataclass(frozen=True)
class Settings(TrainSettings):
    """A flag that all trainers have, such as --epochs, goes to every expert. Without one, EXPERTS decides."""

    experts: str = setting("", "names from EXPERTS or models such as mine.py:Net, by commas (default: all)")
    expert_settings: str = setting("", "EXPERT.SETTING=VALUE words, as in 'trees.depth=4 new.method=gat'")
    time_limit: float = setting(0.0, "seconds that a seed may take, once the graph is read; 0 sets no limit")
    budget: float = setting(90.0, "estimated core-seconds for one expert's epochs; it binds on large graphs")
    gate: bool = setting(False, "let each expert's weight at a node rise with its confidence, as in Mowst")
    refit: bool = setting(False, "in the end, train again with the validation labels too (your own graphs)")
    words: bool = setting(False, "the features are a bag of words: give each node's length 1")
    hidden: ClassVar[int] = 64  # for --precision, which asks whether a layer is large enough to gain


def train(g: Inputs, s: Settings) -> tuple[Mixture, dict[str, Any]]:
    low_memory.keep_freed_memory()  # for speed
    scheduler, model = Scheduler(g, s), Mixture(g, s)
    signals = model.reader.fit(g.graph)

    # 1. Each expert learns from the training labels, and stops by the validation ones.
    outcomes = scheduler.train_experts(model.experts, signals)
    trained = [outcome for outcome in outcomes if outcome.network]
    if not trained:
        raise UserError(f"no expert could be trained: {outcomes[0].expert.name} {outcomes[0].remark}")

    # 2. The validation labels weigh the experts twice: for nodes near the labels, and for those far away.
    answers = model.fit_mixers(trained, g.graph)
    members = list(compress(trained, model.has_weight()))

    # 3. Those labels have done their work, so the experts with a weight can now learn from them too.
    before_refit = time.process_time()
    if s.refit:
        scheduler.refit(members, signals)
    refit_seconds = round(time.process_time() - before_refit, 2)
    model.keep(members, g.graph)

    # What the record scores. The validation nodes keep their cross-fitted answers, from before the refit.
    final = model.mixed(torch.stack([member.logits for member in members]), g.graph)
    final[g.graph.val] = answers[mixing.UNREFITTED][g.graph.val]
    parts = {name: log_p.exp().to(g.device) for name, log_p in answers.items()}
    model.assessed = replace(model.answering(final.to(g.device)), parts=parts)
    return model, {
        "leaderboard": leaderboard.rows(outcomes, model),
        "far": model.far_nodes(g.graph, model.assessed),
        "provisional": any(outcome.provisional for outcome in outcomes),
        "refit_cpu_seconds": refit_seconds,
    }


def finalise(s: Settings, graph: Graph, given: Mapping[str, Any]) -> Settings:
    """Write out the experts. Rare classes are not oversampled: that would spoil the probabilities."""
    words = experts.written(EXPERTS, s, graph, given)
    return replace(s, expert_settings=words, oversample=given.get("oversample", False))


def adds_groups(s: Settings, graph: Graph) -> bool:
    """Should the record hold the groups that diagnose.py reads? They cost an MLP, outside any time limit."""
    traits = presets.traits(graph)
    return "own" in traits and "large" not in traits and not s.time_limit


TRAINER = Trainer(
    script=__file__,
    settings_class=Settings,
    build=Mixture,
    train=train,
    method_name=lambda s: "auto",
    preset_file="auto.toml",
    preset_sections=lambda s: ["auto"],
    networks=lambda s: [],  # each expert's memory is checked in its turn
    finalise=finalise,
    nested_settings=lambda s: [expert.s for expert in experts.read(s.expert_settings)],
    figures=leaderboard.figures,
    adds_groups=adds_groups,
    summary=leaderboard.lines,
    saved_note=Mixture.stored_data,
    seeds=1,
)

if __name__ == "__main__":
    run_script(lambda: cli.main(TRAINER, __doc__))
