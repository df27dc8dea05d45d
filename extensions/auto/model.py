"""The trained mixture: the experts that have any weight, what they read, and how they are mixed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from common.errors import UserError
from engine.inputs import Inputs, pick
from engine.network import Network
from engine.scoring import Prediction
from extensions.auto import experts
from extensions.auto.contest import Entry, logits_of
from extensions.auto.mixing import Mixer
from extensions.auto.reader import Reader, Seen, Signals

# These metrics weigh all classes alike. Their best answer is the class with the most p / count^power.
POWERS = {"balanced-accuracy": 1.0, "macro-f1": 0.5}
PRIOR_COUNT = 10  # added to each class's count, since a class of very few nodes cannot be learned


class Mixture(Network):
    """Built empty. Training fills it through `keep`, and a checkpoint through `load_state_dict`."""

    def __init__(self, g: Inputs, s: Any):
        super().__init__()
        self.experts, self.s, self.g = experts.read(s.expert_settings), s, g
        self.reader = Reader(g, s.words)
        self.used: Tensor = nn.Buffer(torch.zeros(len(self.experts), dtype=torch.bool))
        self.refitted: Tensor = nn.Buffer(torch.zeros(len(self.experts), dtype=torch.bool))
        self.networks: Any = nn.ModuleList()
        self.mixer = Mixer(1)
        self.assessed: Prediction | None = None  # see `assess`

    @property
    def members(self) -> list[experts.Expert]:
        return [expert for expert, used in zip(self.experts, self.used, strict=True) if used]

    def keep(self, entries: Sequence[Entry], mixer: Mixer) -> None:
        """`entries` are in the order of `experts`, and `mixer` is theirs."""
        refitted = {entry.expert.name: entry.refitted for entry in entries}
        self.used = torch.tensor([expert.name in refitted for expert in self.experts])
        self.refitted = torch.tensor([refitted.get(expert.name, False) for expert in self.experts])
        self.networks.extend(entry.network for entry in entries)
        self.mixer = mixer

    def load_state_dict(self, state_dict: Mapping[str, Any], *more: Any, **named: Any) -> Any:
        """The reader comes first, since the experts' shapes follow from it."""
        own = {
            key.removeprefix("reader."): state_dict[key] for key in state_dict if key.startswith("reader.")
        }
        self.reader.load_state_dict(own)
        self.used.copy_(state_dict.get("used", self.used))
        if not (self.used.any() and len(self.reader.keys)):
            raise RuntimeError("no expert is stored")
        found = self.read(self.g)
        self.networks = nn.ModuleList(one.build(Seen(found, self.g.device, one.s)) for one in self.members)
        self.mixer = Mixer(len(self.networks))
        return super().load_state_dict(state_dict, *more, **named)

    def read(self, g: Inputs) -> Signals:
        found = self.reader.read(g.graph)
        tied = [expert.name for expert in self.members if expert.method in experts.OURS]
        if tied and (kept := self.reader.share_kept(g.graph, found.places)) < 0.5:
            others = ",".join(expert.name for expert in self.experts if expert.method not in experts.OURS)
            raise UserError(
                f"{g.graph.name} has only {kept:.0%} of the nodes or edges of training, by id, and the "
                f"expert {tied[0]} needs them. Add the new nodes to that graph, or train a model for other "
                f"graphs with --experts {others or 'mlp,gcn'}."
            )
        return found

    def log_probabilities(self, g: Inputs) -> Tensor:
        """(N, C). Each expert reads the labels that it learned from."""
        found, logits, refits = self.read(g), [], self.refitted[self.used]
        for expert, network, refitted in zip(self.members, self.networks, refits, strict=True):
            seen = Seen(found.with_validation_labels() if refitted else found, g.device, expert.s)
            seen.low_memory = g.low_memory
            logits.append(logits_of(network, seen))
        return self.mixer(torch.stack(logits)).to(g.device)

    def forward(self, g: Inputs, rows: Tensor | None = None) -> Tensor:
        return pick(g.cached(self, lambda: self.log_probabilities(g)), rows)

    def answering(self, log_p: Tensor) -> Prediction:
        prediction = Prediction(log_p.exp())
        if power := POWERS.get(self.s.metric):
            counts = torch.stack([(self.reader.labels[0] == one).sum() for one in range(log_p.shape[1])])
            weights = (counts + PRIOR_COUNT) ** -power
            return replace(prediction, class_weights=weights.to(log_p))
        return prediction

    def predict(self, g: Inputs, rows: Tensor | None = None) -> Prediction:
        return self.answering(self(g, rows))

    def assess(self, g: Inputs) -> Prediction:
        """Training leaves this: its validation nodes' answers are cross-fitted, and all experts are parts."""
        return self.assessed or self.predict(g)
