"""What Mowst reports of its gate: lines in a run's summary, and with --trace the paper's Figures 2 and 3."""

from statistics import mean
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from common.runs import Record
from engine.inputs import Inputs
from engine.network import Network

if TYPE_CHECKING:
    from train_mowst import Mowst

BINS = 25
SAMPLE = 1000  # nodes in the t-SNE


def gate_summary(records: list[Record]) -> list[str]:
    """Who answers, how good is each expert alone, and is the gate shut? Means over the seeds."""
    seeds, variant = [record["details"]["val"] for record in records], records[0]["settings"]["variant"]
    confidence, experts = mean(seed["confidence"] for seed in seeds), seeds[0]["parts"]
    lines = [f"  on validation nodes, mean confidence {confidence:.3f}"]
    for key in experts:  # 1-mlp, 2-gcn
        share = 1 / len(experts) if variant == "average" else mean(seed["answered"][key] for seed in seeds)
        name, accuracy = key.partition("-")[2], mean(seed["parts"][key] for seed in seeds)
        lines.append(f"  {name} answers {share:.1%} of them; its own accuracy is {accuracy:.2f}")
    if alone := [name for record in records if (name := record["details"].get("fell_back_to"))]:
        which = " or ".join(dict.fromkeys(alone))
        lines.append(
            f"  In {len(alone)} of {len(records)} seeds the pretrained {which} alone validated better."
        )
        lines.append(
            "  It answers there, whatever the gate and the loss are. --no-fall-back keeps the mixture."
        )
    if confidence < 0.1 and share > 0.9:  # the strong expert's share
        advice = " --variant star often keeps it open." if variant == "in-turn" else ""
        lines.append(f"  The gate is shut, so an edit to confidence.py will show little or nothing.{advice}")
    return lines


def confidence_histogram(model: "Mowst", g: Inputs) -> dict[str, list]:
    """How many of all nodes have the first expert's c in each of BINS equal parts of [0, 1]."""
    c = model.expert_output(0, g, None).c
    return {"confidence": torch.histc(c.clamp(0, 1).cpu(), BINS, 0, 1).long().tolist()}


@torch.no_grad()
def embedding(network: Network, g: Inputs) -> Tensor:
    return network.eval().embeddings(g)


@torch.no_grad()
def moves(model: "Mowst", g: Inputs, start: Tensor) -> dict[str, list]:
    """One t-SNE of the strong expert's embeddings at `start` and now: the quarter that moved farthest.

    `confident` marks the quarter of all nodes with the highest c.
    """
    from sklearn.manifold import TSNE

    c, end = model.eval().expert_output(0, g, None).c.cpu().numpy(), embedding(model, g)
    confident = c.argsort().argsort() >= 0.75 * len(c)
    nodes = np.random.default_rng(0).permutation(g.nodes)[:SAMPLE]
    both = np.concatenate([h.cpu().numpy()[nodes] for h in (start, end)])
    tsne = TSNE(perplexity=min(30, len(nodes) - 1), init="random", max_iter=500, random_state=0)
    before, after = np.split(tsne.fit_transform(both).astype(float), 2)
    far = np.linalg.norm(after - before, axis=1).argsort()[-max(1, len(nodes) // 4) :]
    return {
        "before": before[far].round(1).tolist(),
        "after": after[far].round(1).tolist(),
        "confident": confident[nodes][far].tolist(),
    }
