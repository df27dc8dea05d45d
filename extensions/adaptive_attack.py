"""An adaptive poisoning attack: flips chosen by the victim's own gradients, through its own training loss.

    python attacks.py --dataset cora-lcc --rate 0.05 --method adaptive --victim dagcn

Each of a sample of pairs is flipped by a share p in [0, 1], with Σp within the budget, and p follows
projected gradient ascent (Geisler et al., NeurIPS 2021). The gradient of a frozen model would make an
evasion attack, which retraining mostly undoes. So two copies of the trained victim go on training as p moves:

    free    minimises T(p), the victim's own training loss
    nudged  minimises T(p) + β E(p), with E the cross-entropy of all nodes to the clean victim's answers

As β → 0, the difference of these two minima, divided by β, tends to the E of the retrained victim. Its
gradient in p needs no second derivative (equilibrium propagation, Scellier and Bengio 2017).

Only Â is relaxed. DaGCN's virtual neighbours and DSKNN graph stay those of the clean graph during the search.
"""

from collections import deque
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import asdict, replace
from itertools import islice
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from baselines.own import PlainModule
from common.errors import UserError
from data.graph import Graph
from engine import ops, presets, runner, training
from engine.inputs import Hop, Inputs, pick, with_loops
from engine.network import Network, cross_entropy
from engine.ops import Matrix, Pattern, Sparse
from engine.trainer import Trainer, trainer_for
from flips import Attack

VICTIM_METHODS = {"gcn": "gcn", "mowst-star": "mowst-star-gcn", "dagcn": "dagcn"}  # their names in records
# The two copies must minimise one loss. DaGCN's fit weight passes no gradient, and differs between them.
VICTIM_FLAGS = {"dagcn": {"fit_weight": False}}
STEPS = 200
WARM_UP = 10  # steps in which p waits, while the two copies part
RESAMPLE_EVERY = 10  # steps
LAST_SAMPLE = 160  # the step after which the sample stays
SAMPLE = 20_000  # new pairs in each sample, or four for each flip if that is more
NUDGE = 0.6  # β; it and the rates below were chosen by GCN's validation accuracy on cora-lcc
STEP_SIZE = 0.1  # of the p that move fastest
WEIGHT_RATE = 0.003  # the learning rate of the two copies


class Candidates:
    """A sample of pairs, and Â as a function of how far each is flipped."""

    def __init__(self, adj: sp.csr_array, codes: np.ndarray, device: torch.device):
        i, j = np.divmod(codes, adj.shape[0])
        number = sp.csr_array((np.arange(1, len(codes) + 1), (i, j)), adj.shape)
        both = (2 * (number + number.T) + with_loops(adj).astype(np.int64)).sorted_indices()
        self.pattern = Pattern(both.indptr, both.indices, adj.shape, device)
        self.number, self.present = (ops.tensor(part, device) for part in np.divmod(both.data, 2))

    def weights(self, p: Tensor) -> Tensor:
        """The entries of A + I."""
        flipped = torch.cat([p.new_zeros(1), p]).index_select(0, self.number)  # 0 numbers the other entries
        return self.present + (1 - 2 * self.present) * flipped

    def operator(self, p: Tensor) -> Sparse:
        rows, columns, weight = self.pattern.rows, self.pattern.columns, self.weights(p)
        scale = p.new_zeros(self.pattern.shape[0]).index_add(0, rows, weight).rsqrt()
        values = weight * scale.index_select(0, rows) * scale.index_select(0, columns)
        return Sparse(self.pattern, values, symmetric=True)


class Rows(Sparse):
    """Some rows of a matrix, as far as a product can tell."""

    def __init__(self, whole: Sparse, rows: Tensor | None):
        super().__init__(whole.pattern, whole.values.clone(), whole.symmetric)  # layers key caches by values
        self.rows = rows

    def __matmul__(self, dense: Tensor) -> Tensor:
        return pick(super().__matmul__(dense), self.rows)


class Relaxed(Inputs):
    """The clean inputs, with each candidate flipped by its share `p`: in Â, and as weighted edges."""

    def __init__(self, clean: Inputs, candidates: Candidates, p: Tensor):
        vars(self).update(vars(clean), x=clean.x)
        self.candidates, self.p = candidates, p
        self.relaxed, self.kept, self.low_memory = candidates.operator(p), {}, False

    @property
    def edge_index(self) -> Tensor:
        pattern = self.candidates.pattern
        return torch.stack([pattern.columns, pattern.rows])[:, pattern.rows != pattern.columns].long()

    @property
    def edge_weight(self) -> Tensor:
        pattern = self.candidates.pattern
        return self.candidates.weights(self.p)[pattern.rows != pattern.columns]

    def operator(self, kind: str = "gcn") -> Sparse:
        if kind != "gcn":
            raise UserError("the adaptive attack needs a victim that reads the graph through Â, as GCN does.")
        return self.relaxed

    def receptive_field(
        self, kind: str, rows: Tensor | None, depth: int, cut: int | None = None
    ) -> tuple[Matrix, list[Hop]]:
        whole = self.operator(kind)
        return self.x, [*[Hop(whole)] * (depth - 1), Hop(Rows(whole, rows), rows)]


def victim_of(graph: Graph, attack: Attack) -> tuple[Trainer, Any]:
    """Its trainer, and its default settings with VICTIM_FLAGS. A user's own search never enters them."""
    trainer, selecting = trainer_for(VICTIM_METHODS.get(str(attack.victim), str(attack.victim)))
    given = selecting | VICTIM_FLAGS.get(str(attack.victim), {})
    return trainer, presets.resolve(trainer, graph, None, given).settings


def depends_on(graph: Graph, attack: Attack, budget: int) -> dict[str, Any]:
    """A list is optimised as a whole, for one budget and one victim. Validation picks the victim's epoch."""
    trainer, s = victim_of(graph, attack)
    return {
        "budget": budget,
        "task_hash": graph.task_hash,
        "victim_settings": asdict(s),
        "code": trainer.code(s),
    }


def ranking(graph: Graph, attack: Attack, budget: int, constraints: Any, device: torch.device) -> np.ndarray:
    """(pairs, 2) the last sample, the most flipped first. `constraints` are attacks.py's, before any flip."""
    trainer, s = victim_of(graph, attack)
    ((codes, p),) = deque(ascent(graph, attack, trainer, s, budget, constraints, device), maxlen=1)
    order = p.argsort(descending=True, stable=True).cpu().numpy()
    return np.stack(np.divmod(codes[order], graph.nodes), 1)


def probe(graph: Graph, attack: Attack, budget: int, constraints: Any) -> list[float]:
    """Numbers that tell whether the attack or its victim has changed.

    Another CPU's rounding gives other flips, so they come from the first steps, after brief training.
    """
    trainer, s = victim_of(graph, attack)
    brief = replace(s, **{name: 4 for name in ("epochs", "cvae_steps") if hasattr(s, name)})
    steps = ascent(graph, attack, trainer, brief, budget, constraints, torch.device("cpu"))
    *_, (_, p) = islice(steps, WARM_UP + 2)
    return [p.sum().item(), p.norm().item(), p.max().item(), STEPS, LAST_SAMPLE]


def ascent(
    graph: Graph,
    attack: Attack,
    trainer: Trainer,
    s: Any,
    budget: int,
    constraints: Any,
    device: torch.device,
) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Train the victim. Then give the sample's codes, and how far each is flipped, after each step."""
    rng = np.random.default_rng([attack.seed, 0])
    g, free, _ = runner.train(trainer, graph, s, attack.seed, runner.Options(device=device))
    with torch.no_grad():
        answers = free.eval()(g).argmax(1).index_copy(0, g.train, g.y_train)
    if isinstance(free, PlainModule):
        free.read_weights()
    nudged = deepcopy(free.train())
    groups = [{**group, "maximize": True} for group in free.parameter_groups()]  # its loss is subtracted
    optimiser = training.optimiser_for(groups + nudged.parameter_groups(), replace(s, lr=WEIGHT_RATE))

    codes, p = np.empty(0, dtype=np.int64), torch.zeros(0, device=device)
    for step in range(STEPS):
        if step % RESAMPLE_EVERY == 0 and step <= LAST_SAMPLE:
            codes, p = resample(codes, p, constraints, graph.train, max(SAMPLE, 4 * budget), rng)
            candidates = Candidates(graph.adj, codes, device)
        p.requires_grad_()
        optimiser.zero_grad()
        relaxed = Relaxed(g, candidates, p)
        loss_gap(free, nudged, relaxed, answers, seed=int(rng.integers(2**31))).backward()
        optimiser.step()
        if p.grad is None:
            raise UserError(
                f"{attack.victim} passes no gradient to the edges. It must read their weights, uncached."
            )
        gradient, p = p.grad, p.detach()
        if not gradient.isfinite().all():
            raise UserError(f"{attack.victim}'s gradient is NaN or infinite. Scale the features down.")
        if step >= WARM_UP:
            fastest = gradient.topk(min(budget, len(p))).values.abs().mean().clamp_min(1e-20)
            p = project(p + STEP_SIZE * gradient / fastest, budget)
        yield codes, p.detach()


def loss_gap(free: Network, nudged: Network, g: Inputs, answers: Tensor, seed: int) -> Tensor:
    """The nudged copy's loss minus the free one's. They share dropout masks, so that most noise cancels."""
    torch.manual_seed(seed)
    subtracted = free.loss(g)
    torch.manual_seed(seed)
    return nudged.loss(g) + NUDGE * cross_entropy(nudged(g), answers) - subtracted


def resample(
    codes: np.ndarray, p: Tensor, constraints: Any, train: np.ndarray, size: int, rng: np.random.Generator
) -> tuple[np.ndarray, Tensor]:
    """The pairs partly flipped so far, every edge that may go, and new pairs that have a training node."""
    nodes = len(constraints.degree)
    kept = p > 0
    edges = constraints.clean_edges[:-1]
    removals = edges[constraints.may_remove(*np.divmod(edges, nodes))]
    i, j = rng.choice(train, size), rng.integers(nodes, size=size)
    additions = constraints.code(i, j)[constraints.may_add(i, j)]
    new = np.r_[removals, additions]
    codes, first = np.unique(np.r_[codes[kept.cpu().numpy()], new], return_index=True)
    return codes, torch.cat([p[kept], p.new_zeros(len(new))])[ops.tensor(first, p.device)]


def project(p: Tensor, budget: int) -> Tensor:
    """The nearest point with entries in [0, 1] and a sum within the budget: p less a shift, clamped."""
    positive = p[p > 0]
    if positive.clamp(max=1).sum() <= budget:
        return p.clamp(0, 1)
    low, high = p.new_zeros(()), positive.max()
    for _ in range(24):
        middle = (low + high) / 2
        over = (positive - middle).clamp(0, 1).sum() > budget
        low, high = middle.where(over, low), high.where(over, middle)
    return (p - high).clamp(0, 1)
