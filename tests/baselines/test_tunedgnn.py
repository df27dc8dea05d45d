"""tunedGNN's networks against the same ones made of PyG's layers, as the authors' are, and their presets."""

from dataclasses import replace

import pytest
import torch
from torch.func import functional_call
from toys import dense_of, same_with_gradients, shaken, toy

import train_baseline
from engine import presets
from engine.inputs import Inputs


@pytest.mark.parametrize(
    "changes", [{}, {"residual": True, "layer_norm": True}, {"batch_norm": True}], ids=str
)
@pytest.mark.parametrize("kind", ["gcn", "sage"])
def test_against_pyg(device, kind, changes):
    pyg = pytest.importorskip("torch_geometric.nn", reason="PyG, the peer, is in requirements-dev.txt")
    g = Inputs(toy(), device)
    s = train_baseline.Settings(model=f"tunedgnn-{kind}", hidden=8, layers=3, dropout=0.0, **changes)
    model = shaken(train_baseline.build(g, s))
    edges = torch.cat([g.edge_index, torch.arange(g.nodes, device=device).expand(2, -1)], 1)

    def convolved(layer, h):
        if kind == "gcn":
            conv, weights = pyg.GCNConv, {"lin.weight": layer.weight.T, "bias": layer.bias}
        else:
            conv, weights = pyg.SAGEConv, {"lin_l.weight": layer.weight.T, "lin_l.bias": layer.bias}
            weights["lin_r.weight"] = layer.own.T
        return functional_call(conv(*layer.weight.shape), weights, (h, edges))

    h, (*layers, last) = dense_of(g.graph.x, device), model.stack.layers
    for layer, norm in zip(layers, model.stack.norms, strict=True):
        z = (
            convolved(layer.layer, h) + h @ layer.skip.weight + layer.skip.bias
            if s.residual
            else convolved(layer, h)
        )
        h = norm(z).relu()
    expected = h @ last.linear.weight + last.linear.bias
    assert len(layers) == 3 and isinstance(norm, torch.nn.LayerNorm) == s.layer_norm
    same_with_gradients(model(g, g.val), expected[g.val], model.parameters(), 1e-4)


def test_photo_gets_the_published_settings_on_the_authors_split():
    photo = replace(toy(), name="photo", split="tunedgnn")
    chosen = presets.resolve(train_baseline.TRAINER, photo, None, {"model": "tunedgnn-gcn"})
    s = chosen.settings
    assert (chosen.preset, s.layers, s.hidden, s.layer_norm, s.residual) == ("released", 6, 256, True, True)
