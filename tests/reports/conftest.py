import pytest

from common.files import ROOT
from reports import cells


@pytest.fixture(scope="session")
def committed():
    """The runs in results/."""
    return cells.arrange(cells.read(ROOT / "results"))
