"""The kernels against dense arithmetic, in output and gradient."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st
from toys import close, dense_of, same_with_gradients

from engine import ops
from engine.ops import Sparse


def random_matrix(rows, columns, density=0.3, seed=0):
    """Its first row is empty."""
    matrix = sp.random_array((rows, columns), density=density, rng=seed, dtype=np.float32).toarray()
    matrix[0] = 0
    return sp.csr_array(matrix)


@pytest.mark.parametrize("width", [1, 16, 17, 40])  # a CPU changes kernel after 16
@pytest.mark.parametrize("by_column", [False, True])
def test_product_and_both_gradients(device, width, by_column):
    matrix = Sparse.of(random_matrix(9, 13), device)
    values = matrix.values.requires_grad_()
    leaf = torch.randn((width, 13) if by_column else (13, width), device=device, requires_grad=True)
    dense = leaf.T if by_column else leaf
    same_with_gradients(matrix @ dense, matrix.dense() @ dense, [values, leaf])


@given(st.integers(1, 12), st.integers(1, 12), st.integers(1, 24), st.sampled_from([0, 0.1, 1]))
def test_any_shape_even_without_entries(rows, columns, width, density):
    host, dense = random_matrix(rows, columns, density), torch.randn(columns, width)
    torch.use_deterministic_algorithms(True)  # fills new arrays with NaN, so an unwritten row would show
    try:
        matrix = Sparse.of(host, torch.device("cpu"))
        out = matrix @ dense
    finally:
        torch.use_deterministic_algorithms(False)
    close(out, dense_of(host) @ dense)
    close(matrix.T.dense(), dense_of(host).T)


def test_dropping_entries_ends_symmetry(device):
    host = random_matrix(9, 9)
    dropped = ops.dropout(Sparse.of(sp.csr_array(host + host.T), device, symmetric=True), 0.5, True)
    assert not torch.equal(dropped.dense(), dropped.dense().T)
    dense = torch.randn(9, 4, device=device, requires_grad=True)
    same_with_gradients(dropped @ dense, dropped.dense() @ dense, [dense])


def test_repeated_pattern_is_block_diagonal(device):
    matrix = Sparse.of(random_matrix(4, 6), device)
    repeated = Sparse(matrix.pattern.repeated(3), matrix.values.repeat(3))
    close(repeated.dense(), torch.block_diag(*[matrix.dense()] * 3))


@pytest.mark.parametrize("offset", [0, 500])  # exp(500) overflows
def test_segment_softmax(device, offset):
    host = random_matrix(8, 10)
    scores = (torch.randn(host.nnz, device=device) + offset).requires_grad_()
    expected = torch.cat([row.softmax(0) for row in scores.split(np.diff(host.indptr).tolist())])
    same_with_gradients(ops.segment_softmax(scores, Sparse.of(host, device).pattern), expected, [scores])


@pytest.mark.parametrize("width", [3, 40])
def test_column_major_helpers(device, width):
    z = torch.randn(7, width, device=device, requires_grad=True)
    same_with_gradients(ops.softmax(z), z.softmax(1), [z])
    same_with_gradients(ops.log_softmax(z), z.log_softmax(1), [z])
    same_with_gradients(ops.by_column(z), z, [z])


@pytest.mark.parametrize("shapes", [[(6, 3)], [(6, 3), (9, 4)], [(6, 40), (90, 40)]])
def test_propagated_products_in_any_order(device, shapes):
    p = Sparse.of(sp.random_array((8, 8), density=0.4, format="csr", dtype=np.float32, rng=0), device)
    pairs = [
        tuple(
            torch.randn(shape, device=device).div(3).requires_grad_()
            for shape in [(8, inputs), (inputs, outputs)]
        )
        for inputs, outputs in shapes
    ]
    expected = torch.cat([p.dense() @ h @ weight for h, weight in pairs], 1)
    same_with_gradients(ops.propagated(p, *pairs), expected, [leaf for pair in pairs for leaf in pair])


@pytest.mark.parametrize(("rows", "width"), [(1200, 3), (1200, 9), (10, 3)])
def test_a_tall_product_in_either_order(device, rows, width):
    h, weight = (torch.randn(shape, device=device, requires_grad=True) for shape in [(rows, 5), (5, width)])
    same_with_gradients(ops.times(h, weight), h @ weight, [h, weight])


@pytest.mark.parametrize("p", [0.1, 0.5, 0.6, 0.99])
def test_dropout_rate_and_mean(device, p):
    ones = torch.ones(50_000, 8, device=device)
    out, rate = ops.dropout(ones, p, True), round(256 * p) / 256
    assert ones.min() == 1
    assert out.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    error = (rate * (1 - rate) / len(ones)) ** 0.5
    assert ((out == 0).float().mean(0) - rate).abs().max() < 4.5 * error  # each byte of a random word
    assert ops.dropout(ones, p, False) is ones and ops.dropout(ones, 0, True) is ones


@pytest.mark.parametrize("by_column", [False, True])
def test_relu_dropout_is_relu_then_dropout(device, by_column):
    leaf = torch.randn(11, 7, device=device, requires_grad=True)
    x = leaf.T if by_column else leaf
    torch.manual_seed(1)
    fused = ops.relu_dropout(x, 0.4, True)
    torch.manual_seed(1)
    same_with_gradients(fused, ops.dropout(x.relu(), 0.4, True), [leaf])
    close(ops.relu_dropout(x, 0.4, False), x.relu())
