"""Train one network on its own: the baselines of both papers.

python train_baseline.py --dataset cora --model gcn --seeds 3
"""

from dataclasses import dataclass
from typing import Any

import cli
from errors import run_script
from inputs import Inputs
from layers import Architecture, Network
from models import MODELS
from presets import Family
from runner import Trainer
from settings import setting
from training import Schedule, fit_network


@dataclass(frozen=True)
class Settings(Schedule, Architecture):
    model: str = setting("gcn", "the network", MODELS)


def build(g: Inputs, s: Settings) -> Network:
    return MODELS[s.model](g, s).to(g.device)


def train(g: Inputs, s: Settings) -> tuple[Network, dict[str, Any]]:
    network = build(g, s)
    if network.own_schedule:
        return network, network.own_schedule(g, s)
    result = fit_network(network, g, s)
    return network, {"best_epoch": result.best_epoch, "curve": result.curve()}


FAMILY = Family(Settings, "baselines.toml", ("model",), lambda s: s.model, lambda s: ["all", s.model])
TRAINER = Trainer(__file__, FAMILY, build, train, lambda s: [s.model])

if __name__ == "__main__":
    run_script(lambda: cli.main(TRAINER, __doc__))
