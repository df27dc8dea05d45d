"""Other people's networks, which the papers compare with. MODELS names them, with those of models.py."""

from collections import ChainMap
from functools import partial
from typing import Any

import models
from baselines import own, pyg
from baselines.adagcn import AdaGCN
from baselines.aero import AERO
from baselines.deep import DeepGNN
from baselines.gcn_erl import SharpenedGCN
from baselines.gcn_lpa import GCNLPA
from baselines.grand import GRAND
from baselines.jaccard import JaccardGCN
from baselines.moe import MoEGCN, MoESAGE
from baselines.propagation import APPNP, DAGNN, GCNII, GPRGNN, OmegaGCN
from baselines.tunedgnn import TunedGCN, TunedSAGE
from common import own_code
from engine.network import Builder

BASELINE_MODELS: dict[str, Builder] = {
    "appnp": APPNP,
    "gcn-lpa": GCNLPA,
    "dagnn": DAGNN,
    "wgcn": OmegaGCN,
    "aero": AERO,
    "gpr": GPRGNN,
    "adagcn": AdaGCN,
    "moe-gcn": MoEGCN,
    "moe-sage": MoESAGE,
    "jaccard": JaccardGCN,
    "grand": GRAND,
    "gcnii": GCNII,
    "gcn-erl": SharpenedGCN,
    "deep": DeepGNN,
    "tunedgnn-gcn": TunedGCN,
    "tunedgnn-sage": TunedSAGE,
}


class WithPyG(ChainMap[str, Any]):
    """Tables of names that also answer to pyg:LAYER, and to a class in a user's file."""

    more = (f"{pyg.PREFIX}LAYER", "FILE.py:CLASS")

    def __contains__(self, name: Any) -> bool:
        return super().__contains__(name) or str(name).startswith(pyg.PREFIX) or own_code.is_own(str(name))

    def __missing__(self, name: str) -> Builder:
        if own_code.is_own(name):
            return own.network_named(name)
        if not name.startswith(pyg.PREFIX):
            raise KeyError(name)
        return partial(pyg.PyGNetwork, layer=pyg.layer_named(name.removeprefix(pyg.PREFIX)))


MODELS = WithPyG(models.MODELS, BASELINE_MODELS)
