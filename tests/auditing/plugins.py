"""An owner's own attack and defenses, which go wrong, and an awkward model."""

import hashlib

import numpy as np
import torch

from gmlaas_attacker.attacks import Attack, Variant
from gmlaas_server.defenses import Defense
from gmlaas_server.evidence import Evidence, Watch, pack


class Crash(Attack, frozen=True):
    tasks = ("node", "link", "graph")

    def run(self, oracle, budget, pool):
        raise RuntimeError("<b>boom</b>")


class Probe(Attack, frozen=True):
    summary = "feels for the range"

    @classmethod
    def variants(cls, situation):
        if situation.checks_range:
            yield Variant()


class Fence(Defense, frozen=True):
    summary = "keeps to the range"
    checks_range = True

    height: int = 1

    @classmethod
    def as_candidate(cls, queries_per_key):
        return {"height": queries_per_key}


class Unfit(Defense, frozen=True):
    token: str = ""

    def fit(self, victim, pool):
        raise ValueError("no layers")


class Suspicious(Defense, frozen=True):
    """It flags every key at its second request with features."""

    action: str = "block"
    throttle_rate: float = 0.001

    def watch(self):
        return Watch(1e-4, self.action, self.throttle_rate, ("features",))

    def evidence(self, queries, secret):
        return [Evidence() if query.x is None else Evidence(self._item(query)) for query in queries]

    def _item(self, query):
        fingerprint = np.frombuffer(hashlib.sha256(query.x.tobytes()).digest()[:8], np.uint64)
        return pack(fingerprint, np.array([9.0]), np.array([0]))


class Unscaled(torch.nn.Module):
    """It standardises its inputs, and ignores edges."""

    def __init__(self):
        super().__init__()
        self.norm, self.out = torch.nn.BatchNorm1d(6, momentum=1), torch.nn.Linear(6, 3)

    def forward(self, x, edge_index):
        return self.out(self.norm(x))
