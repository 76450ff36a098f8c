"""An owner's own attack and defenses, which go wrong, and an awkward model."""

import torch

from gmlaas_attacker.attacks import Attack
from gmlaas_server.defenses import Defense


class Crash(Attack, frozen=True):
    tasks = ("node", "link", "graph")

    def run(self, oracle, budget, pool):
        raise RuntimeError("<b>boom</b>")


class Unfit(Defense, frozen=True):
    token: str = ""

    def fit(self, victim, pool):
        raise ValueError("no layers")


class Unscaled(torch.nn.Module):
    """It standardises its inputs, and ignores edges. With `ripples`, no smooth copy can follow it."""

    def __init__(self, ripples=0):
        super().__init__()
        self.norm, self.out, self.ripples = (
            torch.nn.BatchNorm1d(6, momentum=1),
            torch.nn.Linear(6, 3),
            ripples,
        )

    def forward(self, x, edge_index):
        logits = self.out(self.norm(x))
        return (self.ripples * logits).sin() if self.ripples else logits
