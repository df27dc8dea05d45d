"""Our calls of the fused Adam beside PyTorch's own classes."""

import copy
import subprocess
import sys

import pytest
import torch

from common.files import ROOT
from engine.adam import Adam


def groups_of(model):
    first, *rest = model.parameters()
    return [
        {"params": first, "lr": 0.1, "maximize": True},
        {"params": iter(rest), "weight_decay": 0.0, "betas": (0.5, 0.9)},
    ]


def train(model, optimiser, steps):
    for step in steps:
        optimiser.zero_grad()
        used = model if step % 2 else model[0]  # a weight with no gradient does not count the step
        used(torch.linspace(-1, step, 40, device=model[0].weight.device)).square().sum().backward()
        optimiser.step()


@pytest.mark.parametrize("groups", [groups_of, torch.nn.Module.parameters])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_the_weights_are_pytorchs_to_the_bit_across_a_checkpoint(kind, groups, device):
    ours = torch.nn.Sequential(torch.nn.Linear(40, 9), torch.nn.Linear(9, 2)).to(device)
    theirs = copy.deepcopy(ours)
    train(theirs, kind(groups(theirs), lr=0.01, weight_decay=0.1, fused=True), range(6))
    stored = None
    for steps in (range(1), range(1, 4), range(4, 6)):
        optimiser = Adam(groups(ours), 0.01, 0.1, decoupled=kind is torch.optim.AdamW)
        if stored:
            optimiser.load_state_dict(stored)
        train(ours, optimiser, steps)
        stored = copy.deepcopy(optimiser.state_dict())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def test_training_does_not_import_the_compiler():
    code = "import sys, api; api.fit('gcn', 'synthetic', epochs=2); sys.exit('torch._dynamo' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_a_scheduler_takes_it():
    ours = torch.nn.Sequential(torch.nn.Linear(40, 9), torch.nn.Linear(9, 2))
    theirs = copy.deepcopy(ours)
    for model, kind in ((ours, Adam), (theirs, torch.optim.Adam)):
        optimiser = kind(model.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(optimiser, 1, 0.1)
        for step in range(3):
            train(model, optimiser, [step])
            scheduler.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_an_unknown_option_of_a_group_is_not_ignored():
    model = torch.nn.Sequential(torch.nn.Linear(40, 9))
    with pytest.raises(TypeError, match="weight_decy"):
        train(model, Adam([{"params": model.parameters(), "weight_decy": 0.1}], 0.01), [0])
