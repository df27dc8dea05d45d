"""The answers for nodes that are far from all labels, as in a new city, site or batch.

Validation nodes lie among the labels, so they favour the experts that read labels, and those fail elsewhere.
Far nodes get a second mixture q, of the other experts, and then a vote of their neighbours:

    log p_i = a log q_i + b mean_j log(H q_j), less its normaliser

H says how much likelier than chance two classes are to be linked, so unlike neighbours serve as well as like
ones. A region may also have other shares of the classes, which `with_own_shares` estimates.
Shapes: M experts, N nodes, C classes.
"""

import numpy as np
import scipy.optimize
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data.graph import Graph
from extensions.auto import mixing, signals

CAUTION = 0.9  # scales a and b: even an expert that reads no label does better near its training nodes
MOST_HOPS = 8
TO_NO_VOTE = 0.5  # the weight of |(a, b) - (1, 0)|² beside the summed loss
TO_USUAL_SHARES = 5.0  # the same for t², in `with_own_shares`


def label_densities(graph: Graph) -> np.ndarray:
    """(MOST_HOPS, N) row k has the training nodes that a random walk expects to meet in k + 1 steps."""
    mean, walks = signals.neighbours_mean(graph.adj), [np.bincount(graph.train, minlength=graph.nodes)]
    for _ in range(MOST_HOPS):
        walks.append(mean @ walks[-1])
    return np.cumsum(walks[1:], 0)


class FarMixer(nn.Module):
    """Until `fit_farness` is called, it takes no node for far."""

    def __init__(self, experts: int, classes: int):
        super().__init__()
        self.mixer = mixing.Mixer(experts)
        self.affinity: Tensor = nn.Buffer(torch.ones(classes, classes))  # H
        self.strengths: Tensor = nn.Buffer(torch.tensor([1.0, 0.0]))  # a and b
        self.hops: Tensor = nn.Buffer(torch.tensor(2))  # within which labels are near
        self.usual_density: Tensor = nn.Buffer(torch.zeros(()))  # a node with less is partly far
        self.usual_shares: Tensor = nn.Buffer(torch.full((classes,), 1 / classes))  # of p, on validation

    @property
    def is_fitted(self) -> bool:
        return bool(self.usual_density > 0)

    def farness(self, graph: Graph) -> Tensor:
        """(N,) this mixer's share of each answer: 1 with no label near, 0 with the usual density."""
        if not self.is_fitted:
            return torch.zeros(graph.nodes)
        density = label_densities(graph)[int(self.hops.clamp(1, MOST_HOPS)) - 1]
        return (1 - torch.from_numpy(density).float() / self.usual_density).clamp(0, 1)

    def terms(self, z: Tensor, graph: Graph) -> Tensor:
        """(N, C, 2) each node's log q, and its neighbours' vote, from (M, N, C) logits."""
        log_q = self.mixer(z)
        votes = signals.neighbours_mean(graph.adj) @ (log_q.exp() @ self.affinity.T).log().numpy()
        return torch.stack([log_q, torch.from_numpy(votes)], 2)

    def forward(self, z: Tensor, graph: Graph) -> Tensor:
        """(N, C) log-probabilities."""
        return (self.terms(z, graph) @ self.strengths).log_softmax(1)

    def fit(self, z: Tensor, label_free: Tensor, graph: Graph, nodes: np.ndarray) -> "FarMixer":
        """Weigh the experts of the (M,) mask `label_free`, and then the vote, on these validation nodes."""
        y = torch.from_numpy(graph.y[nodes])
        self.mixer = mixing.fit(z[:, nodes][label_free], y, False).among(label_free)

        labels = signals.one_hot_labels(graph, graph.train)
        links = torch.from_numpy(labels.T @ (graph.adj @ labels)) + 1  # (C, C) among training nodes
        self.affinity = links * links.sum() / links.sum(1).outer(links.sum(0))
        terms, no_vote = self.terms(z, graph)[nodes], torch.tensor([1.0, 0.0])

        def loss(strengths: Tensor) -> Tensor:
            penalty = TO_NO_VOTE * (strengths - no_vote).square().sum()
            return F.cross_entropy(terms @ strengths, y, label_smoothing=1 / (len(y) + 1)) + penalty / len(y)

        self.strengths = CAUTION * mixing.minimise(loss, no_vote, [0.01, 0.0], [10.0])
        return self

    def fit_farness(self, graph: Graph) -> None:
        """Call far whatever has clearly fewer labels around it than nearly all validation nodes have."""
        densities = label_densities(graph)[:, graph.val]
        reached = np.count_nonzero(densities, axis=1)
        if reached[-1]:  # else the validation nodes are far themselves, and the first mixture suits
            self.hops.fill_(max(2, 1 + int(np.argmax(reached >= 0.98 * reached[-1]))))
            density = densities[int(self.hops) - 1]
            self.usual_density.fill_(np.quantile(density[density > 0], 0.1) / 2)

    def cross_fit(self, z: Tensor, label_free: Tensor, graph: Graph) -> Tensor:
        """Fit all, and return (N, C) log-probabilities that are cross-fitted on the validation nodes."""
        self.fit_farness(graph)
        log_p = self.fit(z, label_free, graph, graph.val)(z, graph)
        for held in mixing.folds(torch.from_numpy(graph.y[graph.val])):
            nodes, others = graph.val[held.numpy()], graph.val[~held.numpy()]
            log_p[nodes] = FarMixer(len(z), graph.classes).fit(z, label_free, graph, others)(z, graph)[nodes]
        return log_p

    def with_own_shares(self, log_p: Tensor, farness: Tensor) -> Tensor:
        """(N, C) log p, for the classes' shares that make the far nodes likeliest.

        The shares are usual^(1 - t), for a t from 0 (as on validation) to 1 (all equal). So a class that is
        rare among the labels can be found where it is common, and none is favoured beyond equality.
        """
        usual, is_far = self.usual_shares.double(), farness > 0
        p, counts = log_p[is_far].double().exp(), farness[is_far].double()

        def ratios(t: float) -> Tensor:
            return ((1 - t) * usual.log()).softmax(0) / usual

        def loss(t: float) -> float:
            return TO_USUAL_SHARES * t**2 - float(counts @ (p @ ratios(t)).log())

        t = scipy.optimize.fminbound(loss, 0, 1, xtol=1e-7, disp=0)
        return (log_p + ratios(t).log().float()).log_softmax(1)

    def blended(self, near: Tensor, far: Tensor, farness: Tensor) -> Tensor:
        """(N, C) the logarithm of (1 - farness) p_near + farness p_far, from the two log-probabilities."""
        far = self.with_own_shares(far, farness)
        return torch.logaddexp(near + (1 - farness).log()[:, None], far + farness.log()[:, None])


def described(share: float, accuracy: float | None) -> str:
    """A summary's sentence on the far nodes. With no `accuracy`, they have no mixture of their own."""
    if not share:
        return "Every node has labels nearby. A region added later will score less: predict.py says how much."
    far = f"{share:.1%} of the nodes outside training have few or no labels nearby."
    if accuracy is None:
        return f"{far} This model has no mixture for them: train again, with all experts, to trust it there."
    return f"{far} By the model's own probabilities, expect accuracy {accuracy:.1f} on them."
