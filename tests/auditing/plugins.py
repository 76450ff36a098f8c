"""An owner's own attack and defenses, which go wrong."""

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
