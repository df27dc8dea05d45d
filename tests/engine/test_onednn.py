"""oneDNN's products beside float64 ones. They are switched on here whoever made the CPU."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import api
from engine import onednn

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")

LAYOUTS = {
    "rows": lambda n, m: torch.randn(n, m),
    "columns": lambda n, m: torch.randn(m, n).T,
    "gaps": lambda n, m: torch.randn(n, 2 * m)[:, :m],
    "repeated": lambda n, m: torch.randn(1, m).expand(n, m),
}


@pytest.fixture
def served(monkeypatch):
    """The shapes of the left factors that oneDNN got."""
    shapes, by_rows = [], onednn.by_rows
    monkeypatch.setattr(onednn, "LEAST_WORK", 1000)
    monkeypatch.setattr(onednn, "by_rows", lambda a, b: shapes.append(a.shape) or by_rows(a, b))
    onednn.use(True)
    return shapes


def near(ours, exact):
    assert_close(ours, exact.float(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("left", "right"), list(product(LAYOUTS, LAYOUTS)))
def test_a_product_and_its_gradients_in_any_layout(served, left, right):
    a, b = LAYOUTS[left](50, 20).requires_grad_(), LAYOUTS[right](20, 9).requires_grad_()
    out, grad = a @ b, torch.randn(50, 9)
    d_a, d_b = torch.autograd.grad(out, [a, b], grad)
    assert len(served) == 3 and out.is_contiguous()
    near(out, a.double() @ b.double())
    near(d_a, grad.double() @ b.double().T)
    near(d_b, a.double().T @ grad.double())


@pytest.mark.parametrize(("beta", "alpha"), [(1, 1), (0, 2.0), (1, -0.5), (0.3, 1)])
def test_added_products(served, beta, alpha):
    a, b, c = torch.randn(50, 20), torch.randn(20, 9), torch.randn(50, 9)
    exact = beta * c.double() + alpha * a.double() @ b.double()
    near(c.addmm(a, b, beta=beta, alpha=alpha), exact)
    target = c if beta else c.fill_(torch.nan)  # which beta = 0 must not read
    assert target.addmm_(a, b, beta=beta, alpha=alpha) is c
    near(c, exact)
    near(F.linear(a, b.T, c[0]), a.double() @ b.double() + c[0])
    assert served


def test_other_products_and_mistakes_are_left_to_pytorch(served):
    a = torch.randn(200, 20)
    for left, right in [(a.double(), a.double().T), (a, a[:1].T), (a[:3], a[:3].T), (a[:0], a.T)]:
        assert (left @ right).shape == (len(left), right.shape[1])
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        a @ a
    assert not served


def test_the_api_gives_pytorchs_kernels_back(served, monkeypatch):
    monkeypatch.setattr(onednn, "pays", lambda: True)
    api.fit("gcn", "synthetic", epochs=1, device="cpu")
    during = len(served)
    torch.randn(50, 20) @ torch.randn(20, 9)
    assert len(served) == during > 0
