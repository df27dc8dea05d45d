"""Faster forms of plain `forward` methods, which stand in for them only while they are unedited.

A form gives what the plain code gives, but computes only the receptive field of the rows asked for, keeps
products of constant features, and works in low memory and in bf16. That speeds up training, and lets Mowst
really skip its GNN.

Each form names, by a digest, the one source text that it equals. Comments, docstrings, annotations and layout
are no part of that. A network gets its form only if every module in it has such a text, and no hook.
After changing a plain forward and its form alike, take the new digest from `source_digest(Class.forward)`.
"""

import ast
import dis
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.files import digest
from engine import precision
from engine.inputs import Hop, Inputs, pick, propagate, propagate_linear
from engine.low_memory import Deferred, activate, can_defer
from engine.network import Linear, Network, Stack
from engine.ops import Matrix, Sparse, dropout, segment_softmax, times
from engine.precision import lent, widened

Function = Callable[..., Tensor]

# What the global names in a plain forward must stand for. Any other, such as `zip`, must be Python's own.
NAMES = {
    "torch": torch,
    "F": F,
    "times": times,
    "pick": pick,
    "dropout": dropout,
    "segment_softmax": segment_softmax,
}
CONTAINERS = (Stack, nn.ModuleList, nn.Identity, nn.LayerNorm)


@dataclass(frozen=True)
class Form:
    run: Function  # of a network: (network, g, rows). Of a layer: (layer, h, hop, g if h is constant)
    holds: dict[str, type]  # the submodules that it reaches into
    defers: bool  # the layer takes a `Deferred` or a bf16 input


BY_DIGEST: dict[str, Form] = {}
BY_FORWARD: dict[Function, Form] = {}
GLOBALS_READ: dict[Function, tuple[dict[str, Any], set[str]]] = {}


# ---- Proving that code is unedited ----


def form(source: str, defers: bool = False, **holds: type) -> Callable[[Function], Function]:
    """Declare a function equal to the plain forward whose `source_digest` is `source`."""

    def declare(run: Function) -> Function:
        BY_DIGEST[source] = Form(run, holds, defers)
        return run

    return declare


def globals_read(function: Function) -> set[str]:
    return {step.argval for step in dis.get_instructions(function) if step.opname == "LOAD_GLOBAL"}


def source_digest(forward: Function) -> str:
    """A digest of a function's code, with that of `dropout` and `pick`, which its form partly replaces."""
    called = [helper for helper in (dropout, pick) if helper.__name__ in globals_read(forward)]
    texts = []
    for function in (forward, *called):
        tree: Any = ast.parse(inspect.getsource(function.__code__).lstrip()).body[0]
        tree.body, tree.returns = tree.body[ast.get_docstring(tree) is not None :], None
        for argument in tree.args.args:
            argument.annotation = None
        texts.append(ast.unparse(tree))
    return digest(texts)


def serve_unedited(module: str) -> None:
    """Pair a module's forwards with their forms. Called as it is imported, while its file is what was run."""
    for kind in vars(sys.modules[module]).values():
        if isinstance(kind, type) and issubclass(kind, nn.Module) and kind.__module__ == module:
            serve(kind)


def serve(kind: Any) -> None:
    try:
        plain = vars(kind)["forward"]
        matching = BY_DIGEST[source_digest(plain)]
    except Exception:  # it is inherited, edited, decorated, or without source: it runs as it is
        return

    @wraps(plain)
    def forward(network: Network, g: Inputs, rows: Tensor | None = None) -> Tensor:
        return (matching.run if is_unedited(network, forward) else plain)(network, g, rows)

    if issubclass(kind, Network):
        kind.forward = forward
    BY_FORWARD[kind.forward] = matching
    GLOBALS_READ[kind.forward] = plain.__globals__, globals_read(plain)


def is_unedited(module: nn.Module, forward: Function) -> bool:
    """Does this forward's form hold for this module? Asked at each call, as Python lets anything change."""
    if forward not in BY_FORWARD:
        return False
    namespace, names = GLOBALS_READ[forward]
    for name in names:
        if namespace.get(name) is not NAMES.get(name):
            return False
    for name, kind in BY_FORWARD[forward].holds.items():
        if type(module._modules.get(name)) is not kind:
            return False
    return all(map(is_known, module._modules.values()))


def is_known(part: Any) -> bool:
    """Is this submodule just what a form takes it for?"""
    kind = type(part)
    if kind.__call__ is not nn.Module.__call__ or "forward" in vars(part):
        return False
    if part._forward_hooks or part._forward_pre_hooks or part._backward_hooks or part._backward_pre_hooks:
        return False
    if kind in CONTAINERS:
        return all(map(is_known, part._modules.values()))
    if kind is nn.BatchNorm1d:
        return part.affine and part.track_running_stats and part.momentum is not None
    return not isinstance(part, Network) and is_unedited(part, kind.forward)


def is_served(network: Network) -> bool:
    """Does this network run in its lean form?"""
    return is_unedited(network, type(network).forward)


# ---- Networks ----


@form("22016ffae7defaba", stack=Stack)
def row_by_row(network: Any, g: Inputs, rows: Tensor | None) -> Tensor:
    return stacked(network, g, g.x_of(rows), [None] * len(network.stack.layers))


@form("11e965b4770f73b1", stack=Stack)
def message_passing(network: Any, g: Inputs, rows: Tensor | None) -> Tensor:
    stack, kind, depth = network.stack, network.operator, len(network.stack.layers)
    if not ((network.training and network.s.batch_norm) or takes_statistics(stack)):
        return stacked(network, g, *g.receptive_field(kind, rows, depth))
    # BatchNorm trains on the statistics of all nodes, so only a last layer without one can leave any out.
    if any(isinstance(part, Stack) for part in stack.layers[-1].modules()):
        return pick(stacked(network, g, *g.receptive_field(kind, None, depth)), rows)
    return stacked(network, g, *g.receptive_field(kind, rows, depth, cut=1))


def takes_statistics(part: Any) -> bool:
    if type(part) is nn.BatchNorm1d:
        return part.training
    return any(map(takes_statistics, part._modules.values()))


def stacked(network: Any, g: Inputs, x: Matrix, hops: list[Any]) -> Tensor:
    """Dropout, and then each layer of `network.stack` on its hop, with norm, ReLU and dropout between."""
    s, training = network.s, network.training
    layers, norms = list(network.stack.layers), [*network.stack.norms, None]
    defers = g.low_memory or precision.in_force == "bf16"
    defers = defers and can_defer(norms) and all(BY_FORWARD[type(layer).forward].defers for layer in layers)
    if defers:
        x = g.rounded(x, s.hidden)

    h = dropout(x, s.input_dropout, training)
    for layer, norm, hop in zip(layers, norms, hops, strict=True):
        layer = lent(layer, h.dtype, norm)
        h = on_features(layer, x, hop, g, network.recent) if h is x else on_hop(layer, h, hop)
        if norm is not None:
            h = activate(h, norm, s.dropout, training, defers and g.low_memory)
    return widened(h)


@form("5a925253a48c353e", linear=Linear)
def propagated_once(network: Any, g: Inputs, rows: Tensor | None) -> Tensor:
    """Dense features are propagated once. Sparse ones stay so, as Â^K (X W)."""
    linear, (x, hops) = network.linear, g.receptive_field("gcn", rows, network.hops)
    if isinstance(x, Tensor):
        return linear(g.cached(("Â^K X", network.hops), lambda: propagate(hops, x), rows))
    out = propagate(hops, x @ linear.weight)
    return out if linear.bias is None else out + linear.bias


@form("95120a0466587eb2")
def elu_between(network: Any, g: Inputs, rows: Tensor | None) -> Tensor:
    *layers, last = network.layers
    x, hops = g.receptive_field("loops", rows, len(network.layers))
    h = dropout(x, network.s.input_dropout, network.training)
    for layer, hop in zip(layers, hops, strict=False):
        h = dropout(F.elu(on_hop(layer, h, hop)), network.s.dropout, network.training)
    return on_hop(last, h, hops[-1])


# ---- Layers ----


def on_hop(layer: nn.Module, h: Matrix | Deferred, hop: Hop, g: Inputs | None = None) -> Tensor:
    """An unedited layer's output for the nodes that `hop` computes. Pass `g` if h is constant."""
    return BY_FORWARD[type(layer).forward].run(layer, h, hop, g)


def on_features(layer: nn.Module, x: Matrix, hop: Hop, g: Inputs, recent: Any) -> Tensor:
    """A first layer's output on constant features. `cached_first_layers` gives frozen networks `recent`."""
    if recent is None or layer._modules:  # inner modules may hold dropout
        return on_hop(layer, x, hop, g)
    for earlier_x, earlier_hop, out in recent:
        if earlier_x is x and earlier_hop is hop:
            return out.clone()
    recent.append((x, hop, out := on_hop(layer, x, hop, g)))
    return out.clone()


@form("183145a71f851c85", defers=True)
def linear_layer(layer: Linear, h: Matrix | Deferred, hop: None, g: Inputs | None) -> Tensor:
    return layer.forward(h)


@form("1c4f1bcc616d3aab", defers=True)
def convolution(layer: Any, h: Matrix | Deferred, hop: Hop, g: Inputs | None) -> Tensor:
    return propagate_linear(hop, h, layer.weight, g).add_(layer.bias)


@form("70d62b2168d43a21", defers=True)
def own_and_neighbours(layer: Any, h: Matrix | Deferred, hop: Hop, g: Inputs | None) -> Tensor:
    if isinstance(h, Tensor):
        return propagate_linear(hop, h, layer.weight, g).addmm_(hop.own(h), layer.own).add_(layer.bias)
    if isinstance(h, Sparse):  # one pass over h serves both weights
        own, others = (h @ torch.cat([layer.own, layer.weight], 1)).chunk(2, 1)
    else:
        own, others = h.times(layer.own, layer.weight)
    return (hop.matrix @ others).add_(hop.own(own)).add_(layer.bias)


@form("0e8f45fc70a53224", defers=True, mlp=Stack)
def mlp_of_sums(layer: Any, h: Matrix | Deferred, hop: Hop, g: Inputs | None) -> Tensor:
    first = lent(layer.mlp.layers[0], h.dtype)
    out = propagate_linear(hop, h, first.weight, g)
    return layer.mlp.after_first(out if first.bias is None else out.add_(first.bias))


@form("d50633c264281682", skip=Linear)
def with_skip(layer: Any, h: Matrix, hop: Hop, g: Inputs | None) -> Tensor:
    return on_hop(layer.layer, h, hop, g) + hop.own(layer.skip(h))


@form("dc36b462ba8f65dc")
def attention(layer: Any, h: Matrix, hop: Hop, g: Inputs | None) -> Tensor:
    """The heads stand along a diagonal, so that one softmax and one product serve them all."""
    z = (h @ layer.weight).unflatten(1, layer.u.shape).transpose(0, 1).contiguous()  # (heads, read, width)
    target, source = (torch.stack([layer.u, layer.v], 1) @ z.mT).unbind(1)  # (heads, read) each
    if hop.places is not None:
        target = target.index_select(1, hop.places)
    edges = hop.matrix.pattern.repeated(layer.heads)
    scores = pick(target.flatten(), edges.rows) + pick(source.flatten(), edges.columns)
    shares = dropout(segment_softmax(F.leaky_relu(scores, 0.2), edges), layer.edge_dropout, layer.training)
    out = (Sparse(edges, shares) @ z.flatten(0, 1)).unflatten(0, (layer.heads, -1))
    out = out.mean(0) if layer.average else out.transpose(0, 1).flatten(1)
    return out + layer.bias


serve(Linear)
