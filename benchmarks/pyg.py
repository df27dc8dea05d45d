"""The peer: our networks rebuilt from PyTorch Geometric, in two ways.

example   as PyG's examples use it: `edge_index`, dense features, nothing cached, plain Adam
best      the fastest use of it that we found: a CSR `EdgeIndex` that keeps its transpose, normalised once;
          sparse features where the graph has them, with dropout on their entries only; fused Adam
"""

import re
import resource
import sys
from argparse import Namespace
from itertools import pairwise
from typing import Any

import numpy as np
import psutil
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric import EdgeIndex
from torch_geometric.nn import GATConv, GCNConv, SAGEConv
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import add_self_loops, degree, sort_edge_index

from benchmarks.contenders import Contender, Workload
from engine import memory
from engine.inputs import Inputs

NAMES = {  # PyG's names for our parameters
    "gcn": {"weight": "lin.weight"},
    "sage": {"weight": "lin_l.weight", "bias": "lin_l.bias", "own": "lin_r.weight"},
    "gat": {"weight": "lin.weight", "u": "att_dst", "v": "att_src"},
}


def entries(matrix: sp.csr_array, device: torch.device) -> Tensor:
    """(2, entries) rows and columns."""
    return torch.from_numpy(np.stack(matrix.tocoo().coords)).long().to(device)


def by_rows(index: Tensor, shape: tuple[int, int]) -> EdgeIndex:
    return EdgeIndex(index.contiguous(), sparse_size=shape, sort_order="row").fill_cache_()


class Example(nn.Module):
    """`weights` are those of our network of the same kind and settings."""

    def __init__(self, g: Inputs, kind: str, s: Any, weights: dict[str, np.ndarray]):
        super().__init__()
        self.kind, self.s = kind, s
        widths = [g.features, *[s.hidden] * (s.layers - 1), g.classes]
        self.layers: Any = nn.ModuleList(
            self.layer(*pair, last=number == s.layers) for number, pair in enumerate(pairwise(widths), 1)
        )
        self.norms: Any = nn.ModuleList(nn.BatchNorm1d(width) for width in widths[1:-1] if s.batch_norm)
        self.load_state_dict(dict(self.translated(*pair) for pair in weights.items()))
        self.edge_index: Any = entries(g.graph.adj, g.device).flip(0)  # source, target
        self.prepare(g)

    def layer(self, inputs: int, outputs: int, last: bool) -> nn.Module:
        if self.kind != "gat":
            return {"gcn": GCNConv, "sage": SAGEConv}[self.kind](inputs, outputs)
        heads = self.s.output_heads if last else self.s.heads
        width = outputs if last else outputs // heads
        return GATConv(inputs, width, heads, concat=not last, dropout=self.s.edge_dropout)

    def translated(self, name: str, array: np.ndarray) -> tuple[str, Tensor]:
        part, number, name = re.findall(r"(layers|norms)\.(\d+)\.(\w+)$", name)[0]
        value = torch.from_numpy(array)
        if part == "norms":
            return f"norms.{number}.{name}", value
        value = value[None] if name in ("u", "v") else value.t()
        return f"layers.{number}.{NAMES[self.kind].get(name, name)}", value

    def prepare(self, g: Inputs) -> None:
        self.x = g.x if isinstance(g.x, Tensor) else g.x.dense()

    def convolve(self, number: int, h: Tensor) -> Tensor:
        return self.layers[number](h, self.edge_index)

    def forward(self) -> Tensor:
        h = self.convolve(0, F.dropout(self.x, self.s.input_dropout, self.training))
        for number in range(1, len(self.layers)):
            h = self.norms[number - 1](h) if self.norms else h
            h = F.elu(h) if self.kind == "gat" else h.relu()
            h = self.convolve(number, F.dropout(h, self.s.dropout, self.training))
        return h


class Best(Example):
    """The layers' arithmetic in their own order, through `EdgeIndex.matmul`, which GCNConv and SAGEConv skip.

    Handed a `torch.sparse` matrix instead, they transpose it again in every backward pass.
    """

    def prepare(self, g: Inputs) -> None:
        self.pattern: EdgeIndex | None = None
        if sp.issparse(g.host_x):  # self.x then holds only the entries
            self.pattern = by_rows(entries(g.host_x, g.device), g.host_x.shape)
            self.x = torch.from_numpy(g.host_x.data).to(g.device)
        else:
            super().prepare(g)
        if self.kind == "gat":  # attention has no fused product
            self.edge_index, _ = add_self_loops(self.edge_index, num_nodes=g.nodes)
            self.projections: Any = nn.ModuleList(layer.lin for layer in self.layers)
            for layer in self.layers:
                layer.lin, layer.add_self_loops = nn.Identity(), False
            return
        index = self.edge_index
        if self.kind == "sage":
            values = 1 / degree(index[1], g.nodes)[index[1]]
        else:
            index, values = gcn_norm(index, num_nodes=g.nodes)
        index, self.values = sort_edge_index(index.flip(0), values, g.nodes)
        self.edge_index = by_rows(index, (g.nodes, g.nodes))

    def aggregate(self, h: Tensor) -> Tensor:
        if h.is_cpu and torch.is_autocast_enabled("cpu"):  # `matmul` has no backward pass in bf16 there
            with torch.autocast("cpu", enabled=False):
                return self.edge_index.matmul(h.float(), self.values)
        return self.edge_index.matmul(h, self.values.to(h.dtype))

    def convolve(self, number: int, h: Tensor) -> Tensor:
        layer, pattern = self.layers[number], None if number else self.pattern

        def times(weight: Tensor) -> Tensor:
            return h @ weight.T if pattern is None else pattern.matmul(weight.T.contiguous(), h)

        if self.kind == "gat":
            return layer(times(self.projections[number].weight), self.edge_index)
        if self.kind == "gcn":
            return self.aggregate(times(layer.lin.weight)) + layer.bias
        if pattern is None:
            return layer.lin_l(self.aggregate(h)) + layer.lin_r(h)
        own, others = times(torch.cat([layer.lin_r.weight, layer.lin_l.weight])).chunk(2, 1)
        return self.aggregate(others.contiguous()) + own + layer.lin_l.bias


class Peer(Contender):
    """pyg-example, pyg-best or pyg-autocast. It computes all nodes and picks rows, as PyG's users do."""

    def __init__(self, work: Workload, args: Namespace, weights: dict[str, np.ndarray], name: str):
        super().__init__(work, args)
        if self.device.type == "cpu" and sys.platform == "linux":  # fail, rather than swamp the machine
            limit = psutil.Process().memory_info().data + int(0.9 * memory.available(self.device))
            soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
            if soft == resource.RLIM_INFINITY or limit < soft:
                resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
        s, best = self.s, name != "pyg-example"
        kind = work.settings.get("model", "gcn")  # beside Mowst, its strong expert alone
        self.autocast = torch.autocast(self.device.type, torch.bfloat16, enabled=name == "pyg-autocast")
        with memory.advising(self.device, self.mode):
            self.g = Inputs(self.graph, self.device, s.normalise)
            self.model = (Best if best else Example)(self.g, kind, s, weights).to(self.device)
        self.optimiser = torch.optim.Adam(
            self.model.parameters(), lr=s.lr, weight_decay=s.weight_decay, fused=best or None
        )

    def forward(self, rows: Tensor) -> Tensor:
        with self.autocast:
            return self.model()[rows].float()

    def val_logits(self) -> Tensor:
        self.model.eval()
        return self.forward(self.g.val)

    def steps(self, count: int) -> None:
        self.model.train()
        for _ in range(count):
            self.optimiser.zero_grad()
            F.cross_entropy(self.forward(self.g.train), self.g.y_train).backward()
            self.optimiser.step()

    def epochs(self, count: int) -> None:
        for _ in range(count):
            self.steps(1)
            with torch.no_grad():
                (self.val_logits().argmax(1) == self.g.y_val).float().mean().item()
