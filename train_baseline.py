"""Train one network on its own: the baselines of both papers.

python train_baseline.py --dataset cora --model gcn --seeds 3
"""

from dataclasses import dataclass

from baselines import MODELS
from baselines.settings import BaselineSettings
from common.errors import run_script
from common.settings import setting
from engine import cli
from engine.inputs import Inputs
from engine.network import Network, require_weights_read
from engine.trainer import Trainer
from engine.training import Details, TrainSettings, fit_network


@dataclass(frozen=True)
class Settings(TrainSettings, BaselineSettings):
    model: str = setting("gcn", "the network; also pyg:GATv2Conv, or your own as mine.py:Net", MODELS)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weighted:
            require_weights_read({self.model: MODELS[self.model]})


def build(g: Inputs, s: Settings) -> Network:
    return MODELS[s.model](g, s).to(g.device)


def train(g: Inputs, s: Settings) -> tuple[Network, Details]:
    network = build(g, s)
    if network.own_schedule:
        return network, network.own_schedule(g, s)
    return network, fit_network(network, g, s).details()


TRAINER = Trainer(
    script=__file__,
    settings_class=Settings,
    build=build,
    train=train,
    method_name=lambda s: s.model,
    method_fields=("model",),
    preset_file="baselines.toml",
    preset_sections=lambda s: ["all", s.model],
    networks=lambda s: [MODELS[s.model]],
)

if __name__ == "__main__":
    run_script(lambda: cli.main(TRAINER, __doc__))
