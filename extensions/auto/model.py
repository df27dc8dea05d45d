"""The trained mixture: the experts that have any weight, what they read, and how they are mixed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common.errors import UserError
from data.graph import UNLABELLED, Graph
from engine.inputs import Inputs, pick
from engine.network import Network
from engine.scoring import Prediction
from extensions.auto import experts, far, mixing, signals
from extensions.auto.far import FarMixer
from extensions.auto.mixing import Mixer
from extensions.auto.reader import ExpertInputs, Reader, Signals
from extensions.auto.schedule import Outcome, logits_of

# These metrics weigh all classes alike. Their best answer is the class with the most p / count^power.
POWERS = {"balanced-accuracy": 1.0, "macro-f1": 0.5}
PRIOR_COUNT = 10  # added to each class's count, since a class of very few nodes cannot be learned


class Mixture(Network):
    """Built empty. Training fills it by `fit_mixers` and `keep`, and a checkpoint by `load_state_dict`."""

    fitted_on_validation = True

    def __init__(self, g: Inputs, s: Any):
        super().__init__()
        self.experts, self.s, self.g = experts.read(s.expert_settings), s, g
        self.reader = Reader(g, s.words)
        self.used: Tensor = nn.Buffer(torch.zeros(len(self.experts), dtype=torch.bool))
        self.refitted: Tensor = nn.Buffer(torch.zeros(len(self.experts), dtype=torch.bool))
        self.class_counts: Tensor = nn.Buffer(torch.zeros(g.classes, dtype=torch.int64))  # of training
        self.networks: Any = nn.ModuleList()
        self.mixer, self.far = Mixer(1), FarMixer(1, g.classes)
        self.assessed: Prediction | None = None  # see `assess`

    @property
    def members(self) -> list[experts.Expert]:
        return [expert for expert, used in zip(self.experts, self.used, strict=True) if used]

    @property
    def learned_validation_labels(self) -> bool:
        return bool(self.refitted.any())

    def fit_mixers(self, trained: Sequence[Outcome], graph: Graph) -> dict[str, Tensor]:
        """Weigh the experts on the validation nodes.

        Returns (N, C) log-probabilities of each expert and of each way to mix them. Those of a fitted mixture
        are cross-fitted on the validation nodes.
        """
        z = torch.stack([outcome.logits for outcome in trained])  # (M, N, C)
        val, y = torch.from_numpy(graph.val), torch.from_numpy(graph.y[graph.val])
        self.class_counts.copy_(torch.from_numpy(np.bincount(graph.y[graph.train], minlength=graph.classes)))
        self.mixer, answers = mixing.with_ablations(z, val, y, self.s.gate)
        self.far = FarMixer(len(z), graph.classes)

        label_free = torch.tensor([not outcome.expert.reads_nodes for outcome in trained])
        if label_free.any() and self.mixer.weights[~label_free].any():
            everywhere = self.far.cross_fit(z, label_free, graph)
            if self.s.metric not in POWERS:  # those metrics' answers discount the classes' shares already
                self.far.usual_shares = everywhere[val].exp().mean(0)
            farness = self.far.farness(graph)
            blends = {name: self.far.blended(near, everywhere, farness) for name, near in answers.items()}
            answers = blends | {mixing.NEAR: answers[mixing.UNREFITTED], mixing.FAR: everywhere}
        names = [outcome.expert.name for outcome in trained]
        return dict(zip(names, mixing.tempered(z, self.mixer.sharpness), strict=True)) | answers

    def has_weight(self, far_nodes: bool = True) -> Tensor:
        """(M,) which experts count in some answer, on a graph with far nodes or on one without."""
        near, apart = self.shares()
        return (near > 0) | (far_nodes & (apart > 0))

    def keep(self, members: Sequence[Outcome], graph: Graph) -> None:
        """Keep the experts of `has_weight`, and of the graph's ids and labels only what they read."""
        chosen = self.has_weight()
        self.mixer, self.far.mixer = self.mixer.of(chosen), self.far.mixer.of(chosen)
        refitted = {member.expert.name: member.refitted for member in members}
        self.used = torch.tensor([expert.name in refitted for expert in self.experts])
        self.refitted = torch.tensor([refitted.get(expert.name, False) for expert in self.experts])
        self.networks.extend(member.network for member in members)

        if any(member.expert.reads_nodes for member in members):
            self.reader.remember_nodes(graph)
        if readers := [member for member in members if member.expert.reads_labels]:
            self.reader.remember_labels(graph, any(member.refitted for member in readers))

    def load_state_dict(self, state_dict: Mapping[str, Any], *more: Any, **named: Any) -> Any:
        """Load the reader first, since the experts' shapes follow from it."""
        of_reader = {
            key[len("reader.") :]: state_dict[key] for key in state_dict if key.startswith("reader.")
        }
        self.reader.load_state_dict(of_reader)
        self.used.copy_(state_dict.get("used", self.used))
        members, inputs = self.members, self.reader.read(self.g.graph)
        if not members or (any(expert.reads_nodes for expert in members) and not len(self.reader.keys)):
            raise RuntimeError("no expert is stored, or no node that it reads")
        self.networks = nn.ModuleList(
            expert.build(ExpertInputs(inputs, self.g.device, expert.s)) for expert in members
        )
        self.mixer, self.far = Mixer(len(members)), FarMixer(len(members), self.g.classes)
        if not any(key.startswith("far.") for key in state_dict):  # an older file has one mixture for all
            counts = torch.stack([(self.reader.labels[0] == label).sum() for label in range(self.g.classes)])
            state_dict = {**state_dict, **self.far.state_dict(prefix="far."), "class_counts": counts}
        return super().load_state_dict(state_dict, *more, **named)

    def mixed(self, z: Tensor, graph: Graph) -> Tensor:
        """(N, C) log-probabilities, from the members' (M, N, C) logits."""
        near, farness = self.mixer(z), self.far.farness(graph)
        return self.far.blended(near, self.far(z, graph), farness) if farness.any() else near

    def logits(self, g: Inputs, inputs: Signals) -> Tensor:
        """(M, N, C), with zeros for an expert that no node needs. Each reads the labels it learned from."""
        z = torch.zeros(len(self.networks), g.nodes, g.classes)
        members, refitted = self.members, self.refitted[self.used]
        for m in self.has_weight(bool(self.far.farness(inputs.graph).any())).nonzero()[:, 0].tolist():
            own = ExpertInputs(
                inputs.with_validation_labels() if refitted[m] else inputs, g.device, members[m].s
            )
            own.low_memory = g.low_memory
            z[m] = logits_of(self.networks[m], own)
        return z

    def parts(self, g: Inputs) -> tuple[dict[str, tuple[Network, ExpertInputs]], Callable[[Tensor], Tensor]]:
        """For an attack: the experts near the labels, their inputs, and what mixes their (M, N, C) logits."""
        inputs, near, parts = self.reader.read(g.graph), self.has_weight(far_nodes=False), {}
        members, refitted, mixer = self.members, self.refitted[self.used], self.mixer.of(near)
        for m in near.nonzero()[:, 0].tolist():
            shared = inputs.with_validation_labels() if refitted[m] else inputs
            parts[members[m].name] = self.networks[m], ExpertInputs(shared, g.device, members[m].s)
        return parts, lambda z: mixer(z.log_softmax(2).cpu()).to(g.device)

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        def for_all_nodes() -> Tensor:
            inputs = self.reader.read(g.graph)
            return self.mixed(self.logits(g, inputs), inputs.graph).to(g.device)

        return pick(g.cached(self, for_all_nodes), rows)

    def shares(self) -> tuple[Tensor, Tensor]:
        """(M,) each member's share of the weight near the labels, and far from them."""
        near, apart = (mixer.weights / mixer.weights.sum() for mixer in (self.mixer, self.far.mixer))
        return near, apart if self.far.is_fitted else near

    def votes(self, g: Inputs) -> dict[str, tuple[Tensor, Tensor]]:
        """Each expert's (N, C) probabilities, and its (N,) share of the weight at each node."""
        inputs = self.reader.read(g.graph)
        near, apart = self.shares()
        shares = near[:, None].lerp(apart[:, None], self.far.farness(inputs.graph))  # (M, N)
        p = mixing.tempered(self.logits(g, inputs), self.mixer.sharpness).exp()
        return {expert.name: (p[m], shares[m]) for m, expert in enumerate(self.members) if shares[m].any()}

    def answering(self, log_p: Tensor) -> Prediction:
        prediction = Prediction(log_p.exp())
        if power := POWERS.get(self.s.metric):
            return replace(prediction, class_weights=((self.class_counts + PRIOR_COUNT) ** -power).to(log_p))
        return prediction

    def predict(self, g: Inputs, rows: Tensor | None = None) -> Prediction:
        return self.answering(self(g, rows))

    def assess(self, g: Inputs) -> Prediction:
        """The answers that training left: cross-fitted on validation nodes, with all experts as parts."""
        return self.assessed or self.predict(g)

    def far_nodes(self, graph: Graph, prediction: Prediction) -> dict[str, Any]:
        """The far nodes' share of those outside training, and the mean probability of their answers, in %.

        Nothing, if no expert reads the nodes of training: far nodes are then like any other.
        """
        if not any(expert.reads_nodes for expert in self.members):
            return {}
        has_mixer = self.far.is_fitted
        is_far = self.far.farness(graph).numpy() > 0.5 if has_mixer else far.label_densities(graph)[-1] == 0
        is_far[graph.train] = False
        of_answers = prediction.probabilities.gather(1, prediction.choices()[:, None]).cpu().numpy()[is_far]
        return {
            "share": round(len(of_answers) / max(1, graph.nodes - len(graph.train)), 6),
            "accuracy": round(100 * float(of_answers.mean()), 2) if has_mixer and is_far.any() else None,
        }

    def remarks(self, graph: Graph) -> list[str]:
        """What a user should know of the answers on the graph that this was built for, given with all labels.

        A graph that cannot be served is refused here, and not in `forward`, which explanations call too.
        """
        for expert in self.members:
            if expert.needs and not signals.has(expert.needs, graph):
                raise UserError(
                    f"the edges of {graph.name} have no {expert.needs}, which the expert {expert.name} found "
                    "useful in training. List the edges as for training, or train on this graph."
                )
        inputs, lines = self.reader.read(graph), []
        if tied := [expert.name for expert in self.members if expert.reads_nodes]:
            if change := self.reader.why_another_graph(graph, inputs.places):
                others = ",".join(expert.name for expert in self.experts if not expert.reads_nodes)
                raise UserError(
                    f"{graph.name} {change}, and the expert {tied[0]} needs the nodes of training. "
                    "Keep their ids or rows and add the new nodes, or train a model for other graphs with "
                    f"--experts {others or 'mlp,gcn'}."
                )
            if (nodes := self.far_nodes(inputs.graph, self.predict(self.g)))["share"]:
                lines.append(far.described(**nodes))
        known = (inputs.graph.y != UNLABELLED) & (graph.y != UNLABELLED)
        corrected = np.count_nonzero(known & (inputs.graph.y != graph.y))
        if corrected and any(expert.reads_labels for expert in self.members):
            lines.append(
                f"warning: {corrected:,} labels in {graph.name} differ from those of training, and are not "
                "used: the model holds the old ones. Train again to use them."
            )
        return lines

    def stored_data(self) -> str:
        """A sentence on what a checkpoint holds of the user's nodes, or nothing."""
        if readers := [expert.name for expert in self.members if expert.reads_labels]:
            count = int((self.reader.labels != UNLABELLED).sum())
            return (
                f"It holds {count:,} of your labels, and hashes of your node ids, for {', '.join(readers)}."
            )
        return "It holds hashes of your node ids, but no labels." if len(self.reader.keys) else ""
